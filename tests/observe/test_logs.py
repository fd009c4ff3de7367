from structlog.testing import capture_logs

from onceward import NotApplied, effect, handler
from onceward.runtime.telemetry import Logs
from onceward.testing import Sidecar


async def test_each_send_that_is_tried_again_is_logged_with_its_cause():
    refusals = ["401 from the bank", "503 from the bank"]

    @effect(timeout=1, settle=1)
    async def charge(key, order):
        if refusals:
            raise NotApplied(refusals.pop(0))

    @handler("bank.pay", key="n")
    async def pay(ctx, order: dict):
        await ctx.perform(charge, order)

    async with Sidecar(pay) as sidecar:
        sidecar._host.node.engine.observer.add(Logs())
        with capture_logs() as logs:
            action = await sidecar.run(await sidecar.submit(pay, {"n": 1}))
    assert action.state == "succeeded"
    assert [(it["event"], it["action"], it["reason"]) for it in logs] == [
        ("will try again", action.id, "charge: 401 from the bank"),
        ("will try again", action.id, "charge: 503 from the bank"),
    ]
