"""A provider in memory with its own ledger, and correct handlers for each kind of provider."""

import asyncio

from pydantic import BaseModel

from onceward import Context, effect, handler
from onceward.testing import Clock

SAMPLE = {"order": "A-{{fresh}}", "cents": 500}


class Order(BaseModel):
    order: str
    cents: int
    note: str = ""


class Bank:
    def __init__(self, *, deduplicates=False, lag_s=0):
        self.clock = Clock()
        self.ledger = []
        self._deduplicates = deduplicates
        self._lag_s = lag_s

    def book(self, key, order, kind="charge"):
        if self._deduplicates and (known := [it for it in self.ledger if it["key"] == key]):
            return {"id": known[0]["id"]}
        entry = {"id": len(self.ledger), "key": key, "order": order.order, "kind": kind}
        self.ledger.append(entry | {"at": self.clock.now()})
        return {"id": entry["id"]}

    async def post(self, key, order, kind="charge"):
        booked = self.book(key, order, kind)
        await asyncio.sleep(0)  # The reply is on its way.
        return booked

    def search(self, key):
        shown = [it for it in self.ledger if it["at"] + self._lag_s <= self.clock.now()]
        return [{"id": it["id"]} for it in shown if it["key"] == key]

    def count(self, payload):
        return sum(it["order"] == payload["order"] for it in self.ledger)


def effect_of(bank, kind, name="charge", send=None, find=None):
    @effect(timeout=10, settle=30, name=name, key_window=3600 if kind == "key" else None)
    async def post(key: str, order: Order) -> dict:
        return await (send(key, order) if send else bank.post(key, order, name))

    if kind == "lookup":

        @post.lookup
        async def search(key: str, order: Order) -> list[dict]:
            return (find or bank.search)(key)

    return post


def handler_of(*effects):
    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> list:
        return [await ctx.perform(step, order) for step in effects]

    return pay
