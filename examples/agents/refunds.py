"""The handler that every agent here uses. Its docstring and model become the tool's."""

from collections.abc import AsyncIterator

import httpx2
from pydantic import BaseModel, Field

from onceward import Context, effect, handler, resource


class Refund(BaseModel):
    order: str = Field(description="The order's number, such as A-1042.")
    cents: int = Field(gt=0)


class Config(BaseModel):
    url: str


@resource
async def payments(config: Config) -> AsyncIterator[httpx2.AsyncClient]:
    async with httpx2.AsyncClient(base_url=config.url, trust_env=False) as client:
        yield client


@effect(timeout=10, settle=5, provider="payments")
async def send_refund(key: str, refund: Refund) -> dict:
    response = await payments().post("/refunds", json={"reference": key, **refund.model_dump()})
    return response.raise_for_status().json()


@send_refund.lookup
async def find_refunds(key: str, refund: Refund) -> list[dict]:
    response = await payments().get("/refunds", params={"reference": key})
    # A server ignores a filter that it does not know, and then every refund would match.
    return [it for it in response.raise_for_status().json() if it["reference"] == key]


@handler("shop.refund", key="order")
async def refund_order(ctx: Context, refund: Refund) -> dict:
    """Refund an order. Each order can be refunded once."""
    return await ctx.perform(send_refund, refund)
