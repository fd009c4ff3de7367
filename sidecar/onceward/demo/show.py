"""The demo: the same orders, charged by a plain retry loop and by the sidecar."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onceward.demo.process import SidecarProcess, serve_console
from onceward.demo.provider import Booking, Provider, Script

ORDERS = {
    "A-101": (1200, Script()),
    "A-102": (4950, Script(lost_replies=1)),
    "A-103": (799, Script()),
    "A-104": (15000, Script(lost_replies=2)),
    "A-105": (2500, Script(declined=True)),
    "A-106": (3420, Script(lost_replies=1)),
    "A-107": (640, Script()),
    "A-108": (8900, Script(lost_replies=3)),
}
TRIES = 3
DELIVERIES = 2


@dataclass(frozen=True)
class Result:
    """What one caller was told about one order, beside the provider's ledger."""

    told: str
    charges: list[Booking]

    @property
    def excess(self) -> list[Booking]:
        return self.charges[1 if self.told == "succeeded" else 0 :]

    @property
    def right(self) -> bool:
        return len(self.charges) == {"succeeded": 1, "failed": 0}.get(self.told)

    @property
    def verdict(self) -> str:
        if self.right:
            return "once" if self.charges else "no charge"
        return f"{len(self.charges)} charges" if len(self.charges) > 1 else "misreported"


def run(console: bool, port: int) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # So that it cleans up, in the background too.
        signal.signal(number, signal.default_int_handler)
    out = Console(highlight=False)
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as folder, Provider() as provider:
        provider.scripts |= {order: script for order, (_, script) in ORDERS.items()}
        out.print(
            f"\n[bold]{len(ORDERS)} orders, and a payment provider that loses replies.[/]\n"
            f"First a plain loop tries each charge up to {TRIES} times. Then the sidecar is given\n"
            f"each order {DELIVERIES} times. The provider loses replies for the same orders.\n"
        )
        sidecar = SidecarProcess(
            Path(folder),
            handlers=["onceward.demo.payments", *(["onceward.demo.office"] if console else [])],
            plugins={"psp": provider.url("onceward")},
        )
        with out.status("Charging"):
            plain = _results(provider, "plain", _retry_loop(provider.url("plain")))
            receipts = {it["action"]["key"]: it for it in sidecar.run(_events())}
        told = {order: receipt["state"] for order, receipt in receipts.items()}
        ours = _results(provider, "onceward", told)
        out.print(_table(provider, plain, ours))
        out.print()
        out.print(_summary("Plain retry loop", plain))
        out.print(_summary("Onceward", ours))
        if lost := next(
            (it for it in ORDERS if it in receipts and provider.lost["onceward", it]), None
        ):
            out.print(_story(receipts[lost]))
        if not all(result.right for result in ours.values()):
            return 1
        if console:
            with suppress(KeyboardInterrupt):
                serve_console(sidecar, provider, port, out)
    return 0


def _retry_loop(url: str) -> dict[str, str]:
    told = dict.fromkeys(ORDERS, "failed")
    with httpx2.Client(base_url=url, trust_env=False, timeout=30) as client:
        for order, (cents, _) in ORDERS.items():
            for _ in range(TRIES):
                with suppress(httpx2.TransportError):
                    charge = {"reference": order, "order": order, "cents": cents}
                    if client.post("/charges", json=charge).is_success:
                        told[order] = "succeeded"
                    break
    return told


def _events() -> Iterator[dict[str, Any]]:
    for delivery in range(DELIVERIES):
        for order, (cents, _) in ORDERS.items():
            yield {
                "id": f"{order}/{delivery}",
                "source": "/demo/agent",
                "type": "shop.order.charge",
                "data": {"order": order, "cents": cents},
            }


def _results(provider: Provider, account: str, told: dict[str, str]) -> dict[str, Result]:
    return {it: Result(told.get(it, "no receipt"), provider.charges(account, it)) for it in ORDERS}


def _table(provider: Provider, plain: dict[str, Result], ours: dict[str, Result]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("\nOrder")
    table.add_column("\nAmount", justify="right")
    both = ("\nledger", "\nverdict")
    for title in ("Plain loop\nsaid", *both, "", "Onceward\nreceipt", *both):
        table.add_column(title)
    for order, (cents, _) in ORDERS.items():
        lost = provider.lost["plain", order] or provider.lost["onceward", order]
        name = f"{order} *" if lost else order
        table.add_row(name, _dollars(cents), *_cells(plain[order]), "", *_cells(ours[order]))
    table.caption, table.caption_justify = "* The provider charged, and its reply was lost.", "left"
    return table


def _cells(result: Result) -> list[Text]:
    ledger = [Text(it.id, "red" if it in result.excess else "") for it in result.charges]
    return [
        Text(result.told),
        Text("\n").join(ledger or [Text("-", "dim")]),
        Text(result.verdict, "green" if result.right else "bold red"),
    ]


def _summary(name: str, results: dict[str, Result]) -> Text:
    right = sum(result.right for result in results.values())
    excess = [booking for result in results.values() for booking in result.excess]
    return Text(
        f"{name + ':':<18}{right} of {len(results)} orders right, {len(excess)} charges too many "
        f"({_dollars(sum(it.cents for it in excess))})",
        "bold green" if right == len(results) else "bold red",
    )


def _story(receipt: dict[str, Any]) -> Text:
    effect = receipt["effects"][0]
    return Text(
        "\nAfter a lost reply, the sidecar looks its key up at the provider.\n"
        f"From the receipt of {receipt['action']['key']}:\n"
        f"  key {effect['key']}, sends {effect['sends']}, {effect['state']}: {effect['result']}\n"
    )


def _dollars(cents: int) -> str:
    return f"${cents // 100}.{cents % 100:02}"
