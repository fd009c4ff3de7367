"""A handler whose provider is a file, for runs too large for the provider on HTTP."""

import os

from pydantic import BaseModel

from onceward import Context, effect, handler

LEDGER = os.open(os.environ["BULK_LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class Order(BaseModel):
    order: str
    cents: int = 100


@effect(timeout=60, settle=1)
async def charge(key: str, order: Order) -> dict:
    os.write(LEDGER, f"{order.order}\n".encode())
    return {"charge": order.order}


@handler("shop.bulk", key="order")
async def pay(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)
