"""The same work as in `shop`, as one declared action."""

from benchmarks.systems import provider
from onceward import action


@action("shop.order.charge", key="order", timeout=provider.TIMEOUT_S, settle=1)
async def charge(order: str, cents: int, currency: str, note: str) -> dict:
    return await provider.charge(order)


@charge.lookup
async def find_charges(key: str, order: str) -> list[dict]:
    return provider.charges_of(order)
