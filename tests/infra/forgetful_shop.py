"""A handler whose keys are forgotten after retention."""

from onceward import Context, handler
from tests.support.shop import Order, charge_blindly, shop

__all__ = ["shop", "tip"]


@handler("shop.tip", key="order", consequence="low")
async def tip(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge_blindly, order)
