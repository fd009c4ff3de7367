"""Runs `python -m onceward` in a fork of a process that has already imported it.

The imports are most of what a short command or a test's sidecar costs. Each still has a process of
its own, with its own variables, streams, signals and exit status. A parent has one child at a time.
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
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing import connection
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORTED = (
    "cli.main",
    "cli.options",
    "app.sidecar",
    "api.server",
    "store.redis",
    "store.journal",
    "transport.kafka",
)
READ_LATER = ("ONCEWARD_", "SHOP_", "PYTEST_", "CRASH_", "DIE_")
"""Python or an import may read any other variable, so each set of those has its own parents."""

_idle: dict[frozenset, list[subprocess.Popen]] = {}
_choosing = threading.Lock()


class Process:
    """The part of `Popen` that tests use. Its stdout and stderr are added to two `files`."""

    def __init__(self, arguments, env, files, module="onceward", input=""):
        self.args, self.returncode, self._waiting = arguments, None, threading.Lock()
        early = {name: it for name, it in env.items() if not name.startswith(READ_LATER)}
        self._idle = _idle.setdefault(frozenset(early.items()), [])
        with _choosing:
            # A sidecar that takes the last one's place must not inherit its order of sets.
            spare = 1 if arguments == ["run"] else 0
            self._parent = self._idle.pop(0) if len(self._idle) > spare else _start_parent(early)
        request = [module, arguments, env, input, [*map(str, files)]]
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        self.pid = self._hear()

    def _hear(self):
        if not (line := self._parent.stdout.buffer.raw.readline()):
            raise RuntimeError("The process that forks commands has ended. See its stderr.")
        return int(line)

    def poll(self):
        with self._waiting:
            if self.returncode is None and connection.wait([self._parent.stdout], 0):
                self.returncode = self._hear()
                self._idle.append(self._parent)
        return self.returncode

    def wait(self, timeout_s):
        if self.returncode is None:
            connection.wait([self._parent.stdout], timeout_s)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout_s)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def run(arguments, env, input, timeout_s):
    """As `subprocess.run` from the project's root, with the output captured as text."""
    with tempfile.TemporaryDirectory(prefix="onceward-command-") as folder:
        files = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = Process(arguments, env, files, input=input)
        try:
            status = process.wait(timeout_s)
        finally:
            process.send_signal(signal.SIGKILL)
        said = [it.read_text(encoding="utf-8") for it in files]
    return subprocess.CompletedProcess(arguments, status, *said)


def _start_parent(env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    parent = subprocess.Popen([sys.executable, "-m", __name__], env=env, cwd=ROOT, **pipes)
    atexit.register(parent.stdin.close)
    return parent


def _serve():
    for name in IMPORTED:
        import_module(f"onceward.{name}")
    gc.freeze()
    for request in sys.stdin.buffer:
        module, arguments, env, input, files = json.loads(request)
        read_end, write_end = os.pipe()
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        streams = [read_end, *(os.open(it, flags) for it in files)]
        if not (child := os.fork()):
            os.close(write_end)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            os.environ.update(env)
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
        for stream in streams:
            os.close(stream)
        print(child, flush=True)
        with suppress(BrokenPipeError), os.fdopen(write_end, "wb") as pipe:
            pipe.write(input.encode())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
