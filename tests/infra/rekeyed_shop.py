"""A release of the shop that names its orders differently."""

from onceward import Context, handler
from tests.support.shop import Order, charge, shop

__all__ = ["by_price", "shop"]


@handler("shop.lookup", key=("order", "cents"), scope="customer")
async def by_price(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)
