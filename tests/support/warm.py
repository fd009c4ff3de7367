"""Runs `python -m onceward` in a fork of a process that has already imported it.

The imports are most of what a short command costs. Each command still has a process of its own,
with its own variables, streams and exit status.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORTED = ("cli.main", "cli.options", "app.backend", "store.redis", "transport.kafka")
READ_LATER = ("ONCEWARD_", "SHOP_", "PYTEST_")
"""Python or an import may read any other variable, so each set of those has its own parents."""

_idle: dict[frozenset, list[subprocess.Popen]] = {}


def run(arguments, env, input, timeout_s):
    """As `subprocess.run` from the project's root, with the output captured as text."""
    early = {name: it for name, it in env.items() if not name.startswith(READ_LATER)}
    idle = _idle.setdefault(frozenset(early.items()), [])
    try:
        parent = idle.pop()
    except IndexError:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        parent = subprocess.Popen([sys.executable, "-m", __name__], env=early, cwd=ROOT, **pipes)
        atexit.register(parent.communicate)
    with tempfile.TemporaryDirectory(prefix="onceward-command-") as folder:
        files = [f"{folder}/stdout", f"{folder}/stderr"]
        parent.stdin.write(json.dumps([arguments, env, input, timeout_s, files]).encode() + b"\n")
        parent.stdin.flush()
        if not (status := parent.stdout.readline()):
            raise RuntimeError("The process that forks commands has ended. See its stderr.")
        idle.append(parent)
        said = [Path(it).read_text(encoding="utf-8") for it in files]
    if int(status) == -signal.SIGALRM:
        raise subprocess.TimeoutExpired(arguments, timeout_s, *said)
    return subprocess.CompletedProcess(arguments, int(status), *said)


def _serve():
    for name in IMPORTED:
        import_module(f"onceward.{name}")
    gc.freeze()
    for request in sys.stdin.buffer:
        arguments, env, input, timeout_s, files = json.loads(request)
        read_end, write_end = os.pipe()
        if not (child := os.fork()):
            os.close(write_end)
            streams = [read_end, *(os.open(it, os.O_WRONLY | os.O_CREAT) for it in files)]
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            os.environ.update(env)
            sys.argv[1:] = arguments
            signal.alarm(timeout_s)
            runpy.run_module("onceward", run_name="__main__", alter_sys=True)
            return
        os.close(read_end)
        with suppress(BrokenPipeError), os.fdopen(write_end, "wb") as pipe:
            pipe.write(input.encode())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
