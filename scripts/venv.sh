# Sourced by the other scripts, from the project's root.

# use_venv FOLDER [uv pip install options]: make the environment if it is missing or older than
# pyproject.toml, and put it first on PATH. It needs nothing but Python 3.11 or later.
use_venv() {
  local folder=$PWD/$1 python
  shift
  if [[ ! -x $folder/bin/uv ]]; then
    for python in ${PYTHON:-python3 python3.11} ""; do
      if [[ -z $python ]]; then
        echo "Python 3.11 or later is needed. Put it on PATH, or set PYTHON to it." >&2
        return 1
      fi
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check uv
  fi
  unset PYTHONDONTWRITEBYTECODE # Tests start hundreds of processes, which must not each compile.
  export VIRTUAL_ENV=$folder PATH=$folder/bin:$PATH
  if ! cmp -s pyproject.toml "$folder/installed.toml"; then
    echo "Installing Onceward and its tools into ${folder##*/}. The first time takes minutes." >&2
    uv pip install --quiet --native-tls --compile-bytecode \
      --editable . --requirements pyproject.toml "$@"
    cp pyproject.toml "$folder/installed.toml"
  fi
}
