"""Handlers that are deployed after their first events have arrived."""

from pathlib import Path

from onceward import Budget, Context, effect, handler
from tests.support.shop import Order, charge, shop


@effect(timeout=3, settle=0, provider="treasury")
async def pay(key: str, order: Order) -> dict:
    return await shop().charge("writeonly", key, order)


@pay.budgets
async def caps(key: str, order: Order) -> list[Budget]:
    return [Budget(f"cap:{order.customer}", amount=order.cents, limit=10_000, per=86_400)]


@handler("shop.late", key="order")
async def late(ctx: Context, order: Order) -> dict:
    return await ctx.perform(pay, order)


@handler("shop.shipment", key="order")
async def ship(ctx: Context, order: Order) -> dict:
    """After its charge it fails, until the file that its note names is there."""
    result = await ctx.perform(charge, order)
    if not order.note:
        raise KeyError("address")
    if not Path(order.note).exists():
        raise LookupError(f"no carrier takes {order.order} for {order.cents} cents")
    return result
