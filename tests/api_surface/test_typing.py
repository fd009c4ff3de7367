"""What a type checker says about code that uses the handler API."""

import re
import subprocess
import sys

import pytest

# A line that ends in `# wrong` must fail, and no other line may fail.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import assert_type

from pydantic import BaseModel

from onceward import (
    Clear, Context, Effect, Handler, NotApplied, Stale, effect, handler, resource,
)

class Order(BaseModel):
    cents: int

class Refund(BaseModel):
    charge: str

@resource
async def psp() -> AsyncIterator[bytes]:
    yield b""

@resource
def database(url: str) -> Iterator[float]:
    yield 0.0

@effect(timeout=10, settle=timedelta(minutes=1))
async def charge(key: str, order: Order) -> str:
    assert_type(psp(), bytes)
    raise NotApplied("busy", retry_after=timedelta(seconds=1))

@effect(timeout=0.5, settle=0, key_window=3600)
def refund(key: str, request: Refund) -> int:
    assert_type(database(), float)
    return 1

@charge.lookup
async def find_charges(key: str, order: Order) -> list[str]:
    return []

@refund.lookup(proves_absence=False)
def find_refunds(key: str, request: Refund) -> list[int]:
    return []

@charge.check
async def still_wanted(key: str, order: Order) -> Clear | Stale:
    return Clear()

@charge.undo
async def void(key: str, order: Order, result: str) -> None: ...

async def draft() -> list[str]:
    return []

@handler("shop.charge", key=("order",), consequence="low")
async def right(ctx: Context, order: Order) -> None:
    assert_type(await ctx.perform(charge, order), str)
    assert_type(await ctx.perform(refund, Refund(charge=""), step="first"), int)
    assert_type(await ctx.remember("draft", draft), list[str])
    assert_type(await ctx.remember("number", lambda: len(ctx.key)), int)
    assert_type(await ctx.approval("Pay?", expires=60), str)
    assert_type(await find_charges("", order), list[str])
    assert_type(find_refunds("", Refund(charge="")), list[int])

assert_type(charge, Effect[Order, str])
assert_type(refund, Effect[Refund, int])
assert_type(right, Handler)

@handler("shop.wrong")
async def wrong(ctx: Context, order: Order) -> int:
    await ctx.perform(charge, Refund(charge=""))  # wrong
    await ctx.perform(refund, order)  # wrong
    await ctx.perform(charge, {"cents": 1})  # wrong
    await ctx.perform(find_charges, order)  # wrong
    await ctx.approval("Pay?")  # wrong
    ctx.perform(charge, order)  # wrong
    return await ctx.perform(charge, order)  # wrong

@handler("shop.blocking")  # wrong
def blocking(ctx: Context, order: Order) -> None: ...

@effect(timeout=10, settle=30)  # wrong
async def without_key(order: Order) -> None: ...

effect(timeout=10)  # wrong
effect(timeout="10s", settle=30)  # wrong
handler("shop.charge", consequence="medium")  # wrong
"""


@pytest.mark.slow
def test_right_uses_pass_and_each_wrong_use_fails(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)

    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--config-file=", "shop.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    failed = {int(it) for it in re.findall(r"^shop\.py:(\d+): error", done.stdout, re.MULTILINE)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert failed == wrong, done.stdout + done.stderr
