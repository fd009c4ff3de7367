"""Handlers that both the release and this code can run. Each charge names its sidecar."""

import os

from onceward import Context, effect, handler
from tests.support.shop import Order, shop


def _signed(order: Order) -> Order:
    return order.model_copy(update={"note": os.environ["ONCEWARD_NAME"]})


@effect(timeout=3, settle=0.2, provider="psp")
async def pay(key: str, order: Order) -> dict:
    return await shop().charge("lookup", key, _signed(order))


@pay.lookup
async def find_payments(key: str, order: Order) -> list[dict]:
    return await shop().call("GET", "lookup", key)


@effect(timeout=120, settle=0.2, provider="post")
async def post(key: str, order: Order) -> dict:
    return await shop().charge("writeonly", key, _signed(order))


def _performing(type, chosen, **options):
    @handler(f"shop.{type}", key="order", scope="customer", **options)
    async def run(ctx: Context, order: Order) -> dict:
        return await ctx.perform(chosen, order)

    return run


with_lookup = _performing("lookup", pay)
in_order = _performing("ordered", pay, ordered=True)
paused = _performing("paused", pay)
gated = _performing("gated", pay, depends_on=["crm"])
write_only = _performing("writeonly", post)
