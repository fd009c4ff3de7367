"""A handler that is deployed after its first event has arrived."""

from onceward import Context, handler
from tests.support.shop import Order


@handler("shop.late", key="order")
async def late(ctx: Context, order: Order) -> None:
    return None
