"""More handlers for a real sidecar that runs `tests.audit.bank`."""

import time

from onceward import handler
from tests.audit import bank

bank.stale.add("held")
_stalls_s = [4]


@handler("bank.stall", key="ref")
async def stall(ctx, payment: bank.Payment) -> None:
    """Blocks the event loop once, for longer than a lease."""
    await ctx.perform(bank.pay, payment)
    time.sleep(_stalls_s.pop() if _stalls_s else 0)
