"""The handlers that `onceward run` serves."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from benchmarks.systems import provider
from onceward import Context, effect, handler, verifier, verify

_FAILURES = Path(os.environ["BENCH_LEDGER"]).with_name("failures")


class Order(BaseModel):
    order: str
    cents: int
    currency: str
    note: str


@effect(timeout=provider.TIMEOUT_S, settle=1)
async def charge(key: str, order: Order) -> dict:
    return await provider.charge(order.order)


@charge.lookup
async def find_charges(key: str, order: Order) -> list[dict]:
    return provider.charges_of(order.order)


@handler("shop.order.charge", key="order")
async def charge_order(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@handler("shop.order.gated", key="order", depends_on=["stock"])
async def charge_if_stocked(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@verifier("stock")
async def verify_stock(subject: object) -> list[verify.Finding]:
    """It fails while the file of failures exists, and counts them there."""
    version = 2
    with suppress(FileNotFoundError):
        file, version = os.open(_FAILURES, os.O_WRONLY | os.O_APPEND), 1
        os.write(file, b"\n")
        os.close(file)
    others = ("identity", "authority", "order", "coverage", "surface")
    return [
        verify.mapping(expected=2, found=version),
        *(verify.not_applicable(it, "a benchmark") for it in others),
    ]
