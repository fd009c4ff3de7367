import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.sidecars import ROOT, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def installed(program):
    found = shutil.which(program, path=Path(sys.executable).parent) or shutil.which(program)
    assert found, f"This test needs {program}. Run scripts/test, which installs it."
    return found


def run(*command, cwd=ROOT):
    """What the command prints. It must succeed, and cannot import from the checkout."""
    env = environment({}, {"UV_SYSTEM_CERTS": 1, "COLUMNS": 100})
    env.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
