"""Two releases of one handler. With RELEASE=dying, the new one is killed as it changes the keys."""

import itertools
import os
import signal

from onceward import Context, NotApplied, Rejected, handler
from onceward.runtime.engine import Engine
from tests.support.shop import Order, charge, charge_blindly, shop

__all__ = ["release", "shop"]
RELEASE = os.environ.get("RELEASE", "old")


class Invoiced(Order):
    invoice: str


@charge.undo
async def refund(key: str, order: Order, result: dict) -> dict:
    if RELEASE == "old":
        raise NotApplied("only the new release can refund")
    return await shop().charge("lookup", key, Order(order=f"refund of {order.order}"))


@refund.lookup
async def find_refunds(key: str, order: Order, result: dict) -> list[dict]:
    return await shop().call("GET", "lookup", key)


async def run(ctx: Context, given: Invoiced) -> dict:
    order = Order(order=given.order)
    if order.order == "awaiting_approval":
        await ctx.approval("charge it", expires=3600)
    is_blind = order.order in ("unknown", "unverifiable")
    result = await ctx.perform(charge_blindly if is_blind else charge, order)
    if order.order == "stalled" and RELEASE == "old":
        raise RuntimeError("a bug")
    if order.order == "failed":
        raise Rejected("out of stock")
    return result


def _depends_on(order: Invoiced) -> list[str]:
    return ["crm"] if order.order == "quarantined" else []


if RELEASE == "old":
    release = handler("shop.order.charge", key="order", depends_on=_depends_on)(run)
else:
    formerly = [{"type": "shop.order.charge", "key": "order"}]
    release = handler("shop.charge", key="invoice", depends_on=_depends_on, formerly=formerly)(run)

if RELEASE == "dying":
    _take_name, _taken = Engine.take_name, itertools.count()

    async def _dies(*arguments):
        owner = await _take_name(*arguments)
        if next(_taken) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return owner

    Engine.take_name = _dies
