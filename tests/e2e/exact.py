"""A handler that reports the values it was given, as Python writes them."""

from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from onceward import Context, handler


class Values(BaseModel):
    name: str
    count: int
    amount: Decimal
    anything: Any


@handler("exact.report", key="name")
async def report(ctx: Context, values: Values) -> str:
    return repr((values.count, values.amount, values.anything))
