"""Handlers for `--handlers tests.support.shop`, which charge orders at `provider.Provider`.

The types are `shop.lookup`, `shop.dedup`, `shop.writeonly` and `shop.ordered`, each at a provider
named by its last word. Set `plugins.shop.url`. An effect's terms are fixed at import, so they
come from the variables SHOP_TIMEOUT and SHOP_SETTLE, in seconds.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from onceward import Context, NotApplied, Rejected, effect, handler, resource

TERMS = {
    "timeout": float(os.environ.get("SHOP_TIMEOUT", 10)),
    "settle": float(os.environ.get("SHOP_SETTLE", 1)),
}


class Order(BaseModel):
    order: str
    cents: int = 100
    customer: str = ""
    note: Any = None


class Config(BaseModel):
    url: str


class Client:
    """One connection a request and no HTTP library, so that the tests' CPU goes to the sidecar."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).hostname, urlsplit(url).port

    async def call(self, method: str, kind: str, key: str, body: bytes = b"") -> Any:
        try:
            reader, writer = await asyncio.open_connection(*self._address)
        except ConnectionRefusedError:
            raise NotApplied("the connection was refused") from None
        try:
            fields = f"Host: shop\r\nIdempotency-Key: {key}\r\nContent-Length: {len(body)}"
            writer.write(f"{method} /{kind} HTTP/1.1\r\n{fields}\r\n\r\n".encode() + body)
            head, _, answer = (await reader.read()).decode().partition("\r\n\r\n")
        finally:
            writer.close()
        if not head:
            raise ConnectionError("the provider closed the connection without a reply")
        first, *lines = head.split("\r\n")
        status, headers = int(first.split()[1]), dict(line.split(": ") for line in lines)
        if status == 429:
            raise NotApplied("too many requests", retry_after=float(headers.get("Retry-After", 0)))
        if status == 402:
            raise Rejected("the card was declined")
        if status != 200:
            raise RuntimeError(f"the provider answered {status}")
        return json.loads(answer)

    async def charge(self, kind: str, key: str, order: Order) -> dict:
        return await self.call("POST", kind, key, order.model_dump_json().encode())


@resource
async def shop(config: Config) -> AsyncIterator[Client]:
    yield Client(config.url)


@effect(**TERMS, provider="lookup")
async def charge(key: str, order: Order) -> dict:
    return await shop().charge("lookup", key, order)


@effect(**TERMS, provider="dedup", key_window=3600)
async def charge_by_key(key: str, order: Order) -> dict:
    return await shop().charge("dedup", key, order)


@effect(**TERMS, provider="writeonly")
async def charge_blindly(key: str, order: Order) -> dict:
    return await shop().charge("writeonly", key, order)


@effect(**TERMS, provider="ordered")
async def charge_in_turn(key: str, order: Order) -> dict:
    return await shop().charge("lookup", key, order)


@charge.lookup
@charge_in_turn.lookup
async def find_charges(key: str, order: Order) -> list[dict]:
    return await shop().call("GET", "lookup", key)


@handler("shop.lookup", key="order", scope="customer")
async def with_lookup(ctx: Context, order: Order) -> dict:
    """Charge an order at a provider that can list charges but does not deduplicate."""
    return await ctx.perform(charge, order)


@handler("shop.dedup", key="order", scope="customer")
async def with_key_window(ctx: Context, order: Order) -> dict:
    """Charge an order at a provider that deduplicates by key."""
    return await ctx.perform(charge_by_key, order)


@handler("shop.writeonly", key="order", scope="customer")
async def write_only(ctx: Context, order: Order) -> dict:
    """Charge an order at a provider that cannot be asked."""
    return await ctx.perform(charge_blindly, order)


@handler("shop.ordered", key="order", scope="customer", ordered=True)
async def in_order(ctx: Context, order: Order) -> dict:
    """Charge a customer's orders one at a time."""
    return await ctx.perform(charge_in_turn, order)
