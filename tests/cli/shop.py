"""A plugin whose provider is a ledger file. The payload's `fate` says what befalls a send."""

import os
from pathlib import Path

from pydantic import BaseModel

from onceward import Context, Rejected, effect, handler


class Order(BaseModel):
    order: str
    fate: str = "fine"


@effect(timeout=5, settle=0, provider="psp")
async def charge(key: str, order: Order) -> dict:
    if order.fate == "declined":
        raise Rejected("card declined")
    with Path(os.environ["SHOP_LEDGER"]).open("a", encoding="utf-8") as ledger:
        ledger.write(f"{order.order}\n")
    if order.fate == "lost":
        raise ConnectionResetError
    return {"charge": order.order}


if os.environ.get("SHOP_LOOKUP"):

    @charge.lookup
    async def find_charges(key: str, order: Order) -> list[dict]:
        return [{"charge": order.order}]


@handler("shop.charge", key="order", depends_on=["psp"])
async def charge_order(ctx: Context, order: Order) -> dict:
    if order.fate == "large":
        await ctx.approval(f"Charge {order.order}", expires=3600)
    result = await ctx.perform(charge, order)
    if order.fate == "buggy" and not os.environ.get("SHOP_MENDED"):
        raise KeyError("total")
    return result


class Line(BaseModel):
    order: str
    line: int


@handler("shop.line", key=("order", "line"))
async def charge_line(ctx: Context, line: Line) -> dict:
    await ctx.approval(f"Charge line {line.line}", expires=3600)
    return await ctx.perform(charge, Order(order=line.order))


@handler("shop.twice", key="order")
async def charge_twice(ctx: Context, order: Order) -> list[dict]:
    return [await ctx.perform(charge, order, step=step) for step in ("first", "second")]


@handler("shop.in_turn", key="order", ordered=True)
async def charge_in_turn(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@handler("shop.receipt", key="order")
async def charge_and_read(ctx: Context, order: Order) -> str:
    return (await ctx.perform(charge, order))["charge"]
