"""Whatever a lookup or a check raises is an error of that call, and so is bounded and shown."""

import asyncio

from onceward.testing import Sidecar
from tests.rules.bank import lost
from tests.rules.test_handlers import performing


async def awaits_a_cancelled_future(key, request):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def after_ten_minutes(effect):
    async with Sidecar(performing(effect), reconcile_budget=60) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(600)
        return await sidecar.get(action)


async def test_a_lookup_that_is_cancelled_from_within_spends_the_budget(bank):
    pay = bank.effect("pay", lost(), lookup=False)
    pay.lookup(awaits_a_cancelled_future)
    action = await after_ten_minutes(pay)
    assert (action.state, "CancelledError" in action.reason) == ("unknown", True)


async def test_a_check_that_is_cancelled_from_within_holds_the_action(bank):
    pay = bank.effect("pay")
    pay.check(awaits_a_cancelled_future)
    assert ((await after_ten_minutes(pay)).state, bank.names) == ("quarantined", [])
