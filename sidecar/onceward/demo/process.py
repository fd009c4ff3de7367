"""The demo's sidecar, as a process of its own, and the day's troubles that `--console` shows."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
import orjson
from rich.console import Console

from onceward.demo.provider import Provider, Script
from onceward.errors import SetupError, Unavailable

_PATIENCE_S = 120
_FINISHED = (0, 1, 3)  # Also with bad lines, and with actions that wait for a person.
_START_S = 60
_SCRIPTS = {
    "B-213": Script(lost_replies=1, booked_twice=True),
    "B-227": Script(declined=True),
    "P-303": Script(lost_replies=1),
    **{f"B-{number}": Script(lost_replies=1) for number in range(205, 260, 10)},
}
_TOUR = """\
  P-303   a payout whose reply was lost, at a bank with no lookup: unknown
  A-104   a large refund that awaits approval
  B-201   an invoice in quarantine, whose repair failed verification
  B-213   a charge that the provider booked twice: a duplicate alarm
  and dead letters: a conflict, an invalid payload and an unknown type"""


class SidecarProcess:
    def __init__(self, folder: Path, **settings: Any) -> None:
        self._folder = folder
        self._settings = {"embedded": True, "namespace": "demo", "name": "demo", **settings}
        self._settings["entry_points"] = False  # The user's own plugins are no part of it.
        self._settings["data_dir"] = str(folder.absolute() / ".onceward")
        self._log = folder / "sidecar.log"

    def run(self, events: Iterable[Any]) -> list[dict[str, Any]]:
        """Process events to their end, and return the `data` of their receipts."""
        (self._folder / "events.jsonl").write_bytes(b"\n".join(map(orjson.dumps, events)))
        with self.running("--input", "events.jsonl") as process:
            try:
                printed, _ = process.communicate(timeout=_PATIENCE_S)
            except subprocess.TimeoutExpired:
                raise self.failure(f"did not finish within {_PATIENCE_S} s") from None
        if process.returncode not in _FINISHED or not printed:
            raise self.failure(f"exited with status {process.returncode}")
        return [orjson.loads(line)["data"] for line in printed.splitlines()]

    @contextmanager
    def running(self, *flags: str, **settings: Any) -> Iterator["subprocess.Popen[bytes]"]:
        (self._folder / "onceward.yaml").write_bytes(orjson.dumps(self._settings | settings))
        # The user's own settings must not point the demo at a real deployment, or at a proxy.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("ONCEWARD_") or name.lower().endswith("_proxy"))
        }
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "onceward", "run", "--config", "onceward.yaml", *flags],
                cwd=self._folder,
                env=environment | {"no_proxy": "*"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with process:
            try:
                yield process
            finally:
                process.terminate()
                process.wait()  # After Ctrl-C, leaving `with` waits only a quarter of a second.

    def failure(self, what: str) -> Unavailable:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
        return Unavailable(f"the demo's sidecar {what}. The end of its log:\n{tail}")


def serve_console(sidecar: SidecarProcess, provider: Provider, port: int, out: Console) -> None:
    """Returns only by an interrupt or an error."""
    address = _free_address(port)
    tokens = {role: secrets.token_hex(16) for role in ("operator", "approver")}
    provider.scripts |= _SCRIPTS
    credentials = {f"demo-{role}": {"role": role, "token": it} for role, it in tokens.items()}
    with out.status("Filling the console"):
        sidecar.run(_events())
    with sidecar.running(http=address, credentials=credentials) as process:
        until = time.monotonic() + _START_S
        with httpx2.Client(trust_env=False) as client:
            while not _ready(client, address):
                if process.poll() is not None or time.monotonic() > until:
                    raise sidecar.failure("did not start")
                time.sleep(0.1)
        out.print(f"[bold]Console:[/]         http://{address}/console/", soft_wrap=True)
        for role, token in tokens.items():
            out.print(f"[bold]{role.title()} token:[/]  {token}", soft_wrap=True)
        out.print(f"\n{_TOUR}\n\nCtrl-C stops the sidecar and removes its data.")
        raise sidecar.failure(f"exited with status {process.wait()}")


def _free_address(port: int) -> str:
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return f"127.0.0.1:{listener.getsockname()[1]}"
    except OSError as error:
        raise SetupError(f"cannot use port {port}: {error.strerror}; leave --port out") from None


def _ready(client: httpx2.Client, address: str) -> bool:
    with suppress(httpx2.TransportError):
        return client.get(f"http://{address}/readyz").is_success
    return False


def _events() -> Iterator[dict[str, Any]]:
    def event(type: str, order: str, cents: object) -> dict[str, Any]:
        return {"type": type, "source": "/demo/agent", "data": {"order": order, "cents": cents}}

    for number in range(201, 261):
        yield event("shop.order.charge", f"B-{number}", 500 + number * 37 % 90 * 100)
    for number in range(301, 307):
        yield event("shop.seller.payout", f"P-{number}", 4000 + number * 7)
    yield event("shop.order.refund", "A-103", 799)
    yield event("shop.order.refund", "A-104", 15000)
    yield event("shop.order.invoice", "B-201", 6200)
    yield event("shop.order.charge", "A-101", 120000)
    yield event("shop.order.charge", "B-299", "twelve dollars")
    yield event("shop.order.chrage", "B-298", 1500)
