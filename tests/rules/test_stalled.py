"""An action whose attempts ran out waits for an operator, with its key unspent (R19)."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from onceward import Clear, NotApplied, action, handler
from onceward.core.rules.operator import Decision
from onceward.errors import BadInput
from onceward.testing import Sidecar
from tests.rules.bank import lost, whats

ANA = Decision("ana", "the fix is deployed")


def with_a_bug(bugs, first, *rest, **options):
    """It raises after its first step for as long as `bugs` holds anything."""

    @handler("t", key="k", **options)
    async def handle(ctx, data: dict):
        await ctx.perform(first, data)
        if bugs:
            raise KeyError("total")
        return [await ctx.perform(it, data) for it in rest]

    return handle


async def stalled(sidecar, **attributes):
    action = await sidecar.run(await sidecar.submit("t", {"k": 1}, **attributes))
    assert (action.state, action.receipt) == ("stalled", None)
    return action


def published(sidecar, state):
    return [it["type"] for it in sidecar.events if it["data"].get("state") == state]


async def test_it_is_announced_once_waits_and_goes_on_from_its_steps(bank):
    bugs = [1]
    handle = with_a_bug(bugs, bank.effect("charge"), bank.effect("ship"))
    async with Sidecar(handle, max_attempts=2, retention=60) as sidecar:
        action = await stalled(sidecar)
        assert action.explanation["owner"] == "operator"
        assert "KeyError" in action.reason
        bugs.clear()
        await sidecar.advance(600)
        assert (await stalled(sidecar)).attempts == action.attempts
        assert published(sidecar, "stalled") == ["onceward.state"]

        assert (await sidecar.retry(action)).state == "succeeded"
        assert bank.names == ["charge", "ship"]
        assert published(sidecar, "succeeded") == ["onceward.receipt"]
        with pytest.raises(BadInput, match="only a stalled one"):
            await sidecar.retry(action)


async def test_a_retry_has_fresh_attempts_and_two_at_once_are_one(bank):
    async with Sidecar(with_a_bug([1], bank.effect("charge")), max_attempts=3) as sidecar:
        action, operations = await stalled(sidecar), sidecar._host.node.operations
        await asyncio.gather(operations.retry(action.id, ANA), operations.retry(action.id, ANA))
        action = await sidecar.run(action)
        assert (action.state, action.attempts) == ("stalled", 6)
        assert (whats(action, "retried"), bank.sends) == (["retried"], 1)


async def test_a_low_consequence_action_fails(bank):
    handle = with_a_bug([1], bank.effect("charge"), consequence="low")
    async with Sidecar(handle, max_attempts=2) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (action.state, action.receipt["partial"]) == ("failed", True)


async def test_an_open_effect_is_settled_before_it_stalls_and_that_is_announced_once(bank):
    handle = with_a_bug([], bank.effect("charge", ConnectionResetError()))
    async with Sidecar(handle, max_attempts=1) as sidecar:
        action = await stalled(sidecar)
        assert [it["state"] for it in action.effects] == ["not_applied"]
        assert published(sidecar, "stalled") == ["onceward.state"]
        assert ((await sidecar.retry(action)).state, bank.names) == ("succeeded", ["charge"])


def undone(bank, refusals):
    charge = bank.effect("charge")

    @charge.undo
    async def refund(key: str, request, result):
        if refusals:
            raise NotApplied("down")
        bank.ledger.append(("refund", key, request))

    return charge


@pytest.mark.parametrize("ending", ["canceled", "expired"])
async def test_a_cancel_or_an_expiry_ends_it_and_undoes_what_was_applied(bank, ending):
    async with Sidecar(with_a_bug([1], undone(bank, [])), max_attempts=1) as sidecar:
        action = await stalled(sidecar, expirytime=datetime.now(UTC) + timedelta(hours=1))
        await (sidecar.cancel(action) if ending == "canceled" else sidecar.advance(3700))
        action = await sidecar.get(action)
        assert (action.state, action.receipt["partial"]) == (ending, True)
        assert bank.names == ["charge", "refund"]


async def test_a_compensation_stalls_too_and_says_what_is_left_undone(bank):
    down = [1]
    async with Sidecar(with_a_bug([1], undone(bank, down)), max_attempts=1) as sidecar:
        (link,) = (await sidecar.cancel(await stalled(sidecar))).links
        undo = await sidecar.get(link["id"])
        assert (undo.state, undo.explanation["owner"]) == ("stalled", "operator")
        assert "is not undone" in undo.explanation["next"]
        down.clear()
        assert (await sidecar.retry(undo)).state == "succeeded"
        assert bank.names == ["charge", "refund"]


@pytest.mark.parametrize(("waited", "ending", "sends"), [(1, "succeeded", 2), (700, "expired", 1)])
async def test_a_retry_sends_only_while_its_approval_lasts(bank, waited, ending, sends):
    pay = bank.effect("pay", NotApplied())

    @handler("t", key="k")
    async def handle(ctx, data: dict):
        await ctx.approval("pay", expires=600)
        await ctx.perform(pay, data)

    async with Sidecar(handle, max_attempts=1) as sidecar:
        action = await sidecar.approve(await sidecar.run(await sidecar.submit("t", {"k": 1})))
        assert action.state == "stalled"
        await sidecar.advance(waited)
        assert ((await sidecar.retry(action)).state, bank.sends) == (ending, sends)


async def test_a_retry_is_held_by_an_incident_that_opened_meanwhile(bank):
    pay = bank.effect("pay", NotApplied())
    pay.check(lambda key, request: Clear())
    async with Sidecar(with_a_bug([], pay, depends_on=["crm"]), max_attempts=1) as sidecar:
        action = await stalled(sidecar)
        await sidecar.incident("crm")
        assert ((await sidecar.retry(action)).state, bank.sends) == ("quarantined", 1)


async def test_a_result_that_an_operator_gave_can_be_corrected(bank):
    charge = bank.effect("charge", lost(), lookup=False)

    @handler("t", key="k")
    async def handle(ctx, data: dict):
        return (await ctx.perform(charge, data))["id"]

    async with Sidecar(handle, max_attempts=2) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (await sidecar.resolve(action, "applied", {"di": 7})).state == "stalled"
        for finding in ("not_applied", "unverifiable", "recheck"):
            with pytest.raises(BadInput, match="retry it, or cancel it"):
                await sidecar.resolve(action, finding)
        assert ((await sidecar.resolve(action, "applied", {"id": 7})).result, bank.sends) == (7, 1)


async def test_a_result_that_the_provider_gave_cannot(bank):
    async with Sidecar(with_a_bug([1], bank.effect("charge")), max_attempts=1) as sidecar:
        with pytest.raises(BadInput, match="only a result that an operator gave"):
            await sidecar.resolve(await stalled(sidecar), "applied", {"done": "forged"})


@pytest.mark.parametrize("failing", [2, 12])
async def test_actions_that_always_fail_do_not_keep_a_breaker_open(failing):
    @action("pay", key="order")
    async def pay(order: str) -> str:
        if order.startswith("bad"):
            raise NotApplied("500")
        return order

    async with Sidecar(pay) as sidecar:
        bad = [await sidecar.submit(pay, {"order": f"bad{n}"}) for n in range(failing)]
        await sidecar.advance(60)
        good = [await sidecar.submit(pay, {"order": f"good{n}"}) for n in range(3)]
        await sidecar.advance(7200)
        history = [entry for it in bad + good for entry in (await sidecar.get(it)).history]
        assert any(entry.get("cause") == "breaker" for entry in history)
        assert [(await sidecar.get(it)).state for it in good] == 3 * ["succeeded"]


@pytest.mark.parametrize("scope", [{}, {"actionscope": "customer"}])
@pytest.mark.parametrize("retry_after", [300, 600])
async def test_a_probe_that_is_due_just_as_the_cooldown_ends_waits_its_turn(retry_after, scope):
    @action("pay", key="order")
    async def pay(order: str) -> str:
        if order.startswith("bad"):
            raise NotApplied("429", retry_after=retry_after)
        return order

    async with Sidecar(pay) as sidecar:
        for n in range(2):
            await sidecar.submit(pay, {"order": f"bad{n}"}, **scope)
        await sidecar.advance(11.5 * retry_after)
        good = await sidecar.submit(pay, {"order": "good"}, **scope)
        await sidecar.advance(1)
        assert "breaker is open" in (await sidecar.get(good)).reason
        await sidecar.advance(4 * retry_after)
        assert (await sidecar.get(good)).state == "succeeded"
