"""A checkout that charges and then ships. An order's `note` says what goes wrong with it."""

from onceward import Context, Rejected, effect, handler
from tests.support.shop import Order, shop


@effect(timeout=3, settle=0, provider="card")
async def pay(key: str, order: Order) -> dict:
    paid = await shop().charge("lookup", key, order)
    if order.note == "client retries":
        await shop().charge("lookup", key, order)
        raise TimeoutError
    return paid


@pay.lookup
async def find_payments(key: str, order: Order) -> list[dict]:
    return await shop().call("GET", "lookup", key)


@pay.undo
async def pay_back(key: str, order: Order, paid: dict) -> dict:
    if order.note == "no refund":
        raise Rejected("the card is closed")
    return await shop().charge("dedup", key, order)


@handler("shop.checkout", key="order", scope="customer")
async def check_out(ctx: Context, order: Order) -> dict:
    paid = await ctx.perform(pay, order)
    if order.note == "ask":
        await ctx.approval("Ship it", expires=86400)
    elif order.note in ("no stock", "no refund"):
        raise Rejected("it is out of stock")
    return paid
