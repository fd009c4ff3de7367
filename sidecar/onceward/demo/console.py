"""`onceward demo --console`: a running sidecar with a day's troubles in it."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx2
from rich.console import Console

from onceward.demo.process import Embedded
from onceward.demo.provider import Provider, Script
from onceward.errors import SetupError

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


def serve(sidecar: Embedded, provider: Provider, port: int, out: Console) -> None:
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
