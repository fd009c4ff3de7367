"""The handlers that `onceward run` serves."""

import os

from pydantic import BaseModel

from benchmarks.systems import provider
from onceward import Context, effect, handler


class Order(BaseModel):
    order: str
    cents: int
    currency: str
    note: str


@effect(timeout=float(os.environ.get("BENCH_TIMEOUT_S", 30)), settle=1)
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
