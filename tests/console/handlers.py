"""A shop whose actions can come to need a person in every way."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel

from onceward import Context, Rejected, effect, handler
from tests.support.shop import Order, shop


class Job(BaseModel):
    job: str


def not_void(result: dict) -> dict:
    assert "void" not in result
    return result


@effect(timeout=3, settle=0, provider="acquirer")
async def charge(key: str, order: Order) -> dict:
    return await shop().charge("lookup", key, order)


@charge.lookup
async def find_charges(key: str, order: Order) -> list[dict]:
    return await shop().call("GET", "lookup", key)


@effect(timeout=3, settle=0, provider="bank")
async def transfer(key: str, order: Order) -> Annotated[dict, AfterValidator(not_void)]:
    return await shop().charge("writeonly", key, order)


@effect(timeout=3, settle=3600, provider="mailer")
async def mail(key: str, order: Order) -> dict:
    return await shop().charge("writeonly", key, order)


@handler("shop.order.charge", key="order", scope="customer")
async def charge_order(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@handler("shop.payout", key="order", scope="customer")
async def pay_out(ctx: Context, order: Order) -> dict:
    return await ctx.perform(transfer, order)


@handler("shop.invoice.mail", key="order", scope="customer")
async def mail_invoice(ctx: Context, order: Order) -> dict:
    return await ctx.perform(mail, order)


@handler("shop.order.refund", key="order", scope="customer")
async def refund(ctx: Context, order: Order) -> dict:
    await ctx.approval(f"Refund {order.cents / 100:.2f} EUR to {order.customer}", expires=86400)
    return await ctx.perform(transfer, order)


@handler(
    "crm.follow-up", key="order", scope="customer", depends_on=lambda it: [f"crm:{it.customer}"]
)
async def follow_up(ctx: Context, order: Order) -> dict:
    return await ctx.perform(mail, order)


@handler("crm.resync", key="job")
async def resync(ctx: Context, job: Job) -> dict:
    raise Rejected("the CRM refused the import")


@handler("shop.payout.note", key="order", scope="customer")
async def note_payout(ctx: Context, order: Order) -> str:
    """The bank's own answer has no `note`."""
    return (await ctx.perform(transfer, order))["note"]


class Wire(BaseModel):
    id: str
    cents: int
    status: Literal["booked", "pending"] = "booked"


@effect(timeout=3, settle=0, provider="bank")
async def wire(key: str, order: Order) -> Wire:
    await shop().charge("writeonly", key, order)
    return Wire(id=key, cents=order.cents)


@effect(timeout=3, settle=0, provider="bank")
async def book(key: str, order: Order) -> str:
    return str((await shop().charge("writeonly", key, order))["id"])


@handler("shop.wire", key="order", scope="customer")
async def send_wire(ctx: Context, order: Order) -> Wire:
    return await ctx.perform(wire, order)


@handler("shop.booking", key="order", scope="customer")
async def make_booking(ctx: Context, order: Order) -> str:
    return await ctx.perform(book, order)


@effect(timeout=3, settle=0, provider="bank")
async def statement(key: str, order: Order) -> str | None:
    """Its result is too large to store."""
    await shop().charge("writeonly", key, order)
    return "x" * 300_000


@handler("shop.statement", key="order", scope="customer")
async def send_statement(ctx: Context, order: Order) -> object:
    return await ctx.perform(statement, order) or await ctx.perform(transfer, order)
