"""Finds or installs the programs that tests need."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


def cache_dir() -> Path:
    """Where installed servers are kept between runs."""
    path = Path(os.environ.get("ONCEWARD_TEST_CACHE") or Path.home() / ".cache" / "onceward")
    path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


@contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Keep two test runs from installing the same thing at once."""
    with (cache_dir() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def missing(what: str, remedy: str) -> NoReturn:
    """Fail under CI=true, else skip loudly. Outside pytest, exit with the message."""
    message = f"{what} is missing. {remedy}"
    if "PYTEST_VERSION" not in os.environ:
        sys.exit(message)
    import pytest

    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(message, pytrace=False)
    warnings.warn(f"Tests were not run: {message}", stacklevel=2)
    pytest.skip(message, allow_module_level=True)


def conda_tool(
    program: str, package: str, env_var: str, accept: Callable[[Path], bool] | None = None
) -> Path:
    """The program named by `env_var`, else the one on PATH, else conda-forge's.

    `package` is a conda spec such as "redis-server=7.2". `accept` can turn down the copy on PATH.
    """
    if named := os.environ.get(env_var):
        if not (found := shutil.which(named)):
            raise RuntimeError(f"{env_var}={named} is not a program. Correct it or unset it.")
        return Path(found)
    if (found := shutil.which(program)) and (accept is None or accept(Path(found))):
        return Path(found)

    name = re.sub(r"[^\w.]+", "-", package.replace(">", "-min-").replace("<", "-below-"))
    prefix = cache_dir() / name
    installed = prefix / ".installed"  # An interrupted install leaves a prefix without it.
    remedy = f"Put {program} on PATH, or set {env_var} to it"
    with cache_lock(name):
        if not installed.exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if conda is None:
                missing(package, f"{remedy}, or install micromamba so that tests can fetch it.")
            shutil.rmtree(prefix, ignore_errors=True)
            channel = ["--override-channels", "-c", "conda-forge"]
            done = subprocess.run(
                [conda, "create", "-y", "-q", "-p", str(prefix), *channel, package],
                capture_output=True,
                text=True,
                timeout=900,
            )
            if done.returncode:
                missing(package, f"{remedy}. Installing it failed:\n{done.stderr[-1500:]}")
            installed.touch()
    if not (prefix / "bin" / program).exists():
        missing(program, f"{remedy}. The package {package} does not hold it.")
    return prefix / "bin" / program


def pypi_tool(program: str, *requirements: str) -> Path:
    """A program from PyPI, in an environment of its own."""
    name = re.sub(r"[^\w.]+", "-", " ".join(requirements))
    prefix = cache_dir() / name
    with cache_lock(name):
        if not (prefix / ".installed").exists():
            make = [sys.executable, "-m", "venv", "--clear", prefix]
            for command in (make, [prefix / "bin/pip", "install", "-q", *requirements]):
                done = subprocess.run(command, capture_output=True, text=True, timeout=900)
                if done.returncode:
                    missing(program, f"Installing it failed:\n{done.stderr[-1500:]}")
            (prefix / ".installed").touch()
    return prefix / "bin" / program


if __name__ == "__main__":  # scripts/venv.sh asks for a version of Python that PATH lacks.
    print(
        conda_tool(
            f"python{sys.argv[1]}", f"python={sys.argv[1]}", "ONCEWARD_TEST_PYTHON", lambda _: False
        )
    )
