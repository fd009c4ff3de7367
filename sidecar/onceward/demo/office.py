"""More handlers for `onceward demo --console`. Each gives an operator something to do."""

from typing import Any

from onceward import Clear, Context, Repair, Stale, Subject, effect, handler, verifier, verify
from onceward.demo.payments import Order, psp

PRICE_LIST = ("basic", "plus", "team")


async def _book(kind: str, key: str, order: str, cents: int) -> str:
    response = await psp().post(f"/{kind}", json={"reference": key, "order": order, "cents": cents})
    return str(response.raise_for_status().json()["id"])


async def _find(kind: str, reference: str) -> list[dict[str, Any]]:
    response = await psp().get(f"/{kind}", params={"reference": reference})
    return list(response.raise_for_status().json())


@effect(timeout=5, settle=5, provider="bank")
async def pay_out(key: str, order: Order) -> str:
    """It has no lookup, so a lost reply leaves it unknown."""
    return await _book("payouts", key, order.order, order.cents)


@handler("shop.seller.payout", key="order")
async def pay_seller(ctx: Context, order: Order) -> dict[str, str]:
    """Pay a seller their share of an order."""
    return {"payout": await ctx.perform(pay_out, order)}


@effect(timeout=10, settle=30, provider="psp")
async def refund(key: str, order: Order) -> str:
    return await _book("refunds", key, order.order, order.cents)


@refund.lookup
async def find_refunds(key: str, order: Order) -> list[str]:
    return [found["id"] for found in await _find("refunds", key)]


@handler("shop.order.refund", key="order")
async def refund_order(ctx: Context, order: Order) -> dict[str, str]:
    """Refund an order. Above $100 a person must approve."""
    if order.cents > 10_000:
        await ctx.approval(f"Refund ${order.cents / 100:.2f} for {order.order}", expires=86_400)
    return {"refund": await ctx.perform(refund, order)}


async def _synced_prices() -> list[str]:
    return [found["order"] for found in await _find("prices", "list")]


@effect(timeout=10, settle=30, provider="psp")
async def invoice(key: str, order: Order) -> str:
    return await _book("invoices", key, order.order, order.cents)


@invoice.check
async def prices_are_complete(key: str, order: Order) -> Clear | Stale:
    synced = await _synced_prices()
    if set(PRICE_LIST) <= set(synced):
        return Clear(synced)
    repair = Repair("shop.prices.sync", list(PRICE_LIST[:-1]))  # It misses one, as repairs do.
    return Stale("prices", repair, "the provider's price list is incomplete")


@handler("shop.order.invoice", key="order")
async def invoice_order(ctx: Context, order: Order) -> dict[str, str]:
    """Send an invoice, unless the provider's price list is stale."""
    return {"invoice": await ctx.perform(invoice, order)}


@effect(timeout=10, settle=30, provider="psp")
async def put_price(key: str, plan: str) -> str:
    return await _book("prices", "list", plan, 0)


@handler("shop.prices.sync")
async def sync_prices(ctx: Context, plans: list[str]) -> list[str]:
    """Copy prices to the provider."""
    return [await ctx.perform(put_price, plan, step=plan) for plan in plans]


@verifier("prices", owner="billing")
async def verify_prices(subject: Subject) -> list[verify.Finding]:
    others = ("identity", "mapping", "authority", "order", "surface")
    return [
        verify.coverage(expected=PRICE_LIST, found=await _synced_prices()),
        *(verify.not_applicable(aspect, "a price list is a plain set") for aspect in others),
    ]
