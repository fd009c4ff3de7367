"""Charge an order once, at a provider that does not deduplicate."""

from collections.abc import AsyncIterator

import httpx2
from pydantic import BaseModel, HttpUrl

from onceward import Context, NotApplied, Rejected, effect, handler, resource


class Order(BaseModel):
    order: str
    cents: int


@resource
async def psp(url: HttpUrl) -> AsyncIterator[httpx2.AsyncClient]:
    async with httpx2.AsyncClient(base_url=str(url)) as client:
        yield client


@effect(timeout=10, settle=30)
async def charge(key: str, order: Order) -> str:
    try:
        response = await psp().post("/charges", json={"reference": key, **order.model_dump()})
    except httpx2.ConnectError as error:  # Any other error may have come after the charge.
        raise NotApplied("the provider cannot be reached") from error
    if response.status_code == 402:
        raise Rejected("the card was declined")
    return str(response.raise_for_status().json()["id"])


@charge.lookup
async def find_charges(key: str, order: Order) -> list[str]:
    response = await psp().get("/charges", params={"reference": key})
    return [it["id"] for it in response.raise_for_status().json() if it["reference"] == key]


@handler("shop.order.charge", key="order")
async def charge_order(ctx: Context, order: Order) -> dict[str, str]:
    """Charge the customer's card for an order."""
    return {"charge": await ctx.perform(charge, order)}
