"""The shop's charges as declared actions, whose intent shares admission's commit."""

from onceward import action, current_send
from tests.support.shop import TERMS, Order, shop


def _declare(kind, **terms):
    @action(f"declared.{kind}", key="order", scope="customer", provider=kind, **TERMS, **terms)
    async def charge(order: str, customer: str) -> dict:
        return await shop().charge(kind, current_send().key, Order(order=order, customer=customer))

    return charge


with_lookup, write_only = _declare("lookup"), _declare("writeonly")
with_key_window = _declare("dedup", key_window=3600)


@with_lookup.lookup
async def find_charges(key: str) -> list[dict]:
    return await shop().call("GET", "lookup", key)
