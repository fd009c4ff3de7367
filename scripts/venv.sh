# Sourced by the other scripts, from the project's root.
#
# PYTHON chooses the interpreter: a program, a version such as 3.11, or `image` for the version
# that the Dockerfile ships. A version that is not on PATH is fetched from conda-forge.

# The first Python on PATH that is new enough.
usual_python() {
  local python
  for python in python3 python3.11; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
    echo "$python"
    return
  done
  return 1
}

# find_python [CHOICE]: print the program that a value of PYTHON stands for.
find_python() {
  local choice=${1:-} usual
  [[ $choice == image ]] && choice=$(sed -nE 's/^ARG BASE=python:([0-9.]+)-.*/\1/p' Dockerfile)
  if [[ $choice =~ ^3\.[0-9]+$ ]]; then
    if "python$choice" -c '' 2>/dev/null; then
      choice=python$choice
    elif usual=$(usual_python); then
      choice=$("$usual" -m tests.support.tools "$choice") || return
    fi
  fi
  [[ $choice ]] || choice=$(usual_python) || true
  if ! "$choice" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "Python 3.11 or later is needed. Put it on PATH, or set PYTHON to it." >&2
    return 1
  fi
  echo "$choice"
}

# same_python A B: whether both are one installation, or environments that were made from one.
same_python() {
  local home='import sys; print(sys.base_prefix)'
  [[ $("$1" -c "$home" 2>/dev/null) == "$("$2" -c "$home")" ]]
}

# use_venv FOLDER [uv pip install options]: make the environment if it is missing or older than
# pyproject.toml, and put it first on PATH. If PYTHON is not FOLDER's own, it gets FOLDER-VERSION.
use_venv() {
  local folder=$PWD/$1 python own
  shift
  python=$(find_python "${PYTHON:-}") || return
  own=$folder/bin/python
  [[ -x $own ]] || own=$(usual_python) || true
  if [[ ${PYTHON:-} ]] && ! same_python "$own" "$python"; then
    folder+=-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    same_python "$folder/bin/python" "$python" || "$python" -m venv --clear "$folder"
  fi
  if [[ ! -x $folder/bin/uv ]]; then
    [[ -x $folder/bin/pip ]] || "$python" -m venv "$folder"
    # A new minor version of uv can remove a flag.
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check 'uv==0.14.*'
  fi
  unset PYTHONDONTWRITEBYTECODE # Tests start hundreds of processes, which must not each compile.
  export VIRTUAL_ENV=$folder PATH=$folder/bin:$PATH
  unset PYTHON # It has been heeded, and other programs would take it for a path.
  if ! cmp -s pyproject.toml "$folder/installed.toml"; then
    echo "Installing Onceward and its tools into ${folder##*/}. The first time takes minutes." >&2
    uv pip install --quiet --system-certs --compile-bytecode \
      --editable . --requirements pyproject.toml "$@"
    cp pyproject.toml "$folder/installed.toml"
  fi
}
