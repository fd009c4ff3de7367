"""A forgotten `await` neither skips an approval nor yields a receipt for what was not done."""

import asyncio

from onceward import handler
from tests.rules.test_handlers import outcome


async def test_no_step_passes_an_approval_that_was_not_awaited(bank):
    pay = bank.effect("pay")

    @handler("t", key="k")
    async def handle(ctx, payload):
        ctx.approval("Pay", expires=60).close()
        return await ctx.perform(pay, payload)

    action = await outcome(handle, max_attempts=2)
    assert (action.state, bank.names) == ("stalled", [])
    assert "await ctx.approval" in action.reason


async def test_no_step_overtakes_an_approval_in_another_task(bank):
    pay = bank.effect("pay")

    @handler("t", key="k")
    async def handle(ctx, payload):
        asking = asyncio.create_task(ctx.approval("Pay", expires=60))
        try:
            return await ctx.perform(pay, payload)
        finally:
            await asyncio.gather(asking, return_exceptions=True)

    assert ((await outcome(handle, max_attempts=2)).state, bank.names) == ("stalled", [])


async def test_a_step_that_was_not_awaited_is_no_success(bank):
    pay = bank.effect("pay")

    @handler("t", key="k")
    async def handle(ctx, payload):
        ctx.perform(pay, payload).close()

    action = await outcome(handle, max_attempts=2)
    assert (action.state, bank.names) == ("stalled", [])
    assert "without awaiting ctx.perform" in action.reason
