import asyncio
import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from onceward import (
    Accepted,
    Context,
    NotApplied,
    Repair,
    Report,
    Subject,
    effect,
    handler,
    plugin,
    receiver,
    resource,
    verifier,
    verify,
)
from onceward.errors import BadInput, SetupError
from onceward.plugins.receivers import Incoming
from onceward.testing import Sidecar
from tests.testing.bank import Bank, Order, effect_of, handler_of

ORDER = {"order": "A-1", "cents": 500}


def losing_first_reply(bank, kind):
    async def send(key, order):
        booked = await bank.post(key, order)
        if len(bank.ledger) == 1:
            raise TimeoutError
        return booked

    return handler_of(effect_of(bank, kind, send=send))


async def test_an_action_delivered_twice_has_one_effect_and_one_receipt():
    bank = Bank()
    async with Sidecar(handler_of(effect_of(bank, "lookup"))) as sidecar:
        await sidecar.submit("shop.charge", ORDER | {"note": ""})
        done = await sidecar.run(await sidecar.submit("shop.charge", Order(**ORDER)))

        assert (done.state, done.result, len(bank.ledger)) == ("succeeded", [{"id": 0}], 1)
        assert done.receipt["effects"][0]["key"] == bank.ledger[0]["key"]
        assert [event["type"] for event in sidecar.events] == ["onceward.receipt"]
        assert "intent" in [entry["what"] for entry in done.history]
        with pytest.raises(BadInput, match="differs in cents"):
            await sidecar.submit("shop.charge", ORDER | {"cents": 1, "note": ""})


async def test_the_clock_skips_the_wait_for_a_lookup_that_lags():
    bank = Bank(lag_s=25)
    async with Sidecar(losing_first_reply(bank, "lookup"), clock=bank.clock) as sidecar:
        done = await sidecar.run(await sidecar.submit("shop.charge", ORDER))
    assert (done.state, len(bank.ledger)) == ("succeeded", 1)
    assert bank.clock.now() - time.time() > 20


async def test_the_clock_does_not_skip_while_a_thread_or_a_coroutine_is_at_work():
    @effect(timeout=60, settle=0)
    def slow_thread(key: str, order: Order) -> None:
        time.sleep(0.1)

    @effect(timeout=60, settle=0)
    async def slow_task(key: str, order: Order) -> None:
        await asyncio.sleep(0.1)

    async with Sidecar(handler_of(slow_thread, slow_task)) as sidecar:
        action = await sidecar.submit("shop.charge", ORDER)
        await sidecar.advance(timedelta(hours=1))
        done = await sidecar.get(action)
    assert (done.state, done.attempts) == ("succeeded", 1)


async def test_real_time_really_waits():
    asked_at = []

    async def send(key, order):
        asked_at.append(time.time())
        if len(asked_at) == 1:
            raise NotApplied(retry_after=0.3)
        return {}

    pay = handler_of(effect_of(Bank(), "lookup", send=send))
    async with Sidecar(pay, real_time=True, backoff=0.01) as sidecar:
        await sidecar.run(await sidecar.submit(pay, ORDER))
    assert asked_at[1] - asked_at[0] >= 0.29


async def test_advance_does_only_what_falls_due():
    bank = Bank()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    async with Sidecar(handler_of(effect_of(bank, "lookup"))) as sidecar:
        action = await sidecar.submit("shop.charge", ORDER, notbefore=tomorrow)
        await sidecar.advance(timedelta(hours=23))
        assert ((await sidecar.get(action)).state, bank.ledger) == ("pending", [])
        await sidecar.advance(timedelta(hours=2))
        assert (await sidecar.get(action)).state == "succeeded"


async def test_an_unknown_action_waits_for_the_operator():
    bank = Bank()
    async with Sidecar(losing_first_reply(bank, "write-only")) as sidecar:
        action = await sidecar.run(await sidecar.submit("shop.charge", ORDER))
        assert (action.state, action.receipt) == ("unknown", None)
        assert action.explanation["look_up"]["key"] == bank.ledger[0]["key"]
        with pytest.raises(BadInput, match="may still take effect"):
            await sidecar.resolve(action, "not_applied")
        done = await sidecar.resolve(action, "applied", {"id": 0})
    assert (done.state, done.result, len(bank.ledger)) == ("succeeded", [{"id": 0}], 1)


@pytest.mark.parametrize(
    ("answer", "state"),
    [("approve", "succeeded"), ("deny", "canceled"), ("cancel", "canceled"), (None, "expired")],
)
async def test_an_approval_is_answered_or_lapses(answer, state):
    bank = Bank()
    charge = effect_of(bank, "lookup")

    @handler("shop.charge", key="order")
    async def pay(ctx: Context, order: Order) -> dict:
        await ctx.approval("Pay?", expires=3600)
        return await ctx.perform(charge, order)

    async with Sidecar(pay) as sidecar:
        action = await sidecar.run(await sidecar.submit(pay, ORDER))
        assert action.state == "awaiting_approval"
        await (getattr(sidecar, answer)(action) if answer else sidecar.advance(3601))
        assert (await sidecar.get(action)).state == state
    assert len(bank.ledger) == (answer == "approve")


async def test_a_callback_goes_through_the_receiver():
    @effect(timeout=10, settle=0, callback_within=600)
    async def text(key: str, order: Order) -> str:
        raise Accepted

    @receiver("text")
    def status(request: Incoming) -> Report:
        return Report(json.loads(request.body), "applied", result="delivered")

    async with Sidecar(handler_of(text), status) as sidecar:
        action = await sidecar.run(await sidecar.submit("shop.charge", ORDER))
        assert action.state == "reconciling"
        body = json.dumps(action.effects[0]["key"]).encode()
        done = await sidecar.callback(Incoming("", {}, body), provider="text")
    assert (done.state, done.result) == ("succeeded", ["delivered"])


async def test_an_incident_holds_an_action():
    bank = Bank()
    charge = effect_of(bank, "lookup")

    @handler("shop.charge", key="order", depends_on=["prices"])
    async def pay(ctx: Context, order: Order) -> dict:
        return await ctx.perform(charge, order)

    async with Sidecar(pay) as sidecar:
        await sidecar.incident("prices")
        held = await sidecar.run(await sidecar.submit(pay, ORDER))
    assert (held.state, bank.ledger) == ("quarantined", [])
    assert held.explanation["blockers"][0]["dependency"] == "prices"


async def test_an_incident_with_a_repair_is_repaired_and_verified_before_the_send():
    bank, synced = Bank(), []
    charge = effect_of(bank, "lookup")

    @handler("shop.charge", key="order", depends_on=["prices"])
    async def pay(ctx: Context, order: Order) -> dict:
        return await ctx.perform(charge, order)

    @handler("prices.sync")
    async def sync(ctx: Context, plans: list[str]) -> None:
        synced.extend(plans)

    @verifier("prices")
    def complete(subject: Subject) -> list:
        others = ("identity", "mapping", "authority", "order", "surface")
        skipped = [verify.not_applicable(aspect, "it is a set") for aspect in others]
        return [verify.coverage(expected=["basic"], found=synced), *skipped]

    async with Sidecar(pay, sync, complete) as sidecar:
        await sidecar.incident("prices")
        action = await sidecar.run(await sidecar.submit(pay, ORDER))
        assert (action.state, bank.ledger) == ("quarantined", [])
        await sidecar.incident("prices", "reopened", repair=Repair("prices.sync", ["basic"]))
        assert (await sidecar.run(action)).state == "succeeded"
    assert (synced, len(bank.ledger)) == (["basic"], 1)


async def test_plugins_are_configured_and_resources_are_closed():
    class Config(BaseModel):
        greeting: str

    seen = []

    @plugin("greeter")
    def greeter(config: Config):
        @resource
        def client():
            yield config.greeting
            seen.append("closed")

        @handler("greet", consequence="low")
        async def greet(ctx: Context, name: str) -> str:
            return f"{client()} {name}"

        return [greet]

    async with Sidecar(greeter, plugins={"greeter": {"greeting": "Hello"}}) as sidecar:
        assert (await sidecar.run(await sidecar.submit("greet", "you"))).result == "Hello you"
    assert seen == ["closed"]
    with pytest.raises(SetupError, match="there is no handler"):
        Sidecar(greeter)
    with pytest.raises(SetupError, match="did you mean max_attempts"):
        Sidecar(handler_of(), max_atempts=3)


def test_the_fixture_needs_no_await(onceward_sidecar):
    bank = Bank()
    sidecar = onceward_sidecar(losing_first_reply(bank, "lookup"))
    assert sidecar.run(sidecar.submit("shop.charge", ORDER)).state == "succeeded"
    assert sidecar.events[-1]["type"] == "onceward.receipt"


def test_the_fixture_reports_a_refusal_without_the_runtimes_frames(onceward_sidecar):
    sidecar = onceward_sidecar(handler_of())
    with pytest.raises(BadInput, match="cents: Field required") as refusal:
        sidecar.submit("shop.charge", {"order": "A-1"})
    assert {it.path.name for it in refusal.traceback} == {"test_sidecar.py", "plugin.py"}
