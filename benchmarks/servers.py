"""The systems' servers, on 127.0.0.1. Each store syncs its disk before it answers a write."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import free_port
from tests.support.sidecars import ROOT, wait_for
from tests.support.tools import conda_tool


@contextmanager
def postgres() -> Iterator[str]:
    program = conda_tool("postgres", "postgresql", "ONCEWARD_TEST_POSTGRES").resolve()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root.
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="onceward-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        data = f"{folder}/data"
        create = [program.with_name("initdb"), data, "-Ubench", "-Atrust", "-EUTF8", "--no-sync"]
        subprocess.run(create, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        serve = [program, "-D", data, "-h127.0.0.1", f"-p{port}", "-k", folder, "-N200", "-B256MB"]
        with _serving(serve, folder, "ready to accept connections", user=user):
            yield f"postgresql://bench@127.0.0.1:{port}/postgres"


@contextmanager
def temporal() -> Iterator[str]:
    program = conda_tool("temporal", "temporalio-cli", "ONCEWARD_TEST_TEMPORAL")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="onceward-temporal-") as folder:
        serve = [
            *(program, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"),
            f"--db-filename={folder}/temporal.db",
            "--sqlite-pragma=journal_mode=WAL",
            "--sqlite-pragma=synchronous=FULL",
            "--dynamic-config-value=frontend.enableServerVersionCheck=false",
        ]
        env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with _serving(serve, folder, "Server:", env=env):
            yield f"127.0.0.1:{port}"


@contextmanager
def provider(ledger: Path) -> Iterator[str]:
    port = free_port()
    serve = [sys.executable, "-m", "uvicorn", "benchmarks.systems.provider_server:app"]
    serve += [f"--app-dir={ROOT}", "--host=127.0.0.1", f"--port={port}"]
    serve += ["--lifespan=off", "--no-access-log"]
    env = os.environ | {"BENCH_LEDGER": str(ledger)}
    with (
        tempfile.TemporaryDirectory(prefix="onceward-provider-") as folder,
        _serving(serve, folder, "Uvicorn running", env=env),
    ):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def _serving(command: list, folder: str, ready: str, **options) -> Iterator[None]:
    path = Path(folder) / "log"
    with (
        path.open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options) as process,
    ):
        try:
            wait_for(lambda: ready in path.read_text() or process.poll() is not None, command[0])
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited:\n{path.read_text()[-2000:]}")
            yield
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
