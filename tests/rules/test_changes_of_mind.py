"""Versions, supersession, cancels, callbacks and compensation."""

import asyncio
import itertools

import pytest

from onceward import Accepted, NotApplied, Rejected, Report, handler
from onceward.audit.erasing import erase_scope
from onceward.core import indexes
from onceward.core.rules.operator import Decision
from onceward.core.view import explain
from onceward.errors import BadInput
from onceward.runtime import retention
from onceward.testing import Sidecar
from tests.rules.bank import lost, whats
from tests.rules.test_handlers import performing


async def test_a_new_version_voids_approval_and_memory_and_an_old_one_is_ignored(bank):
    charge, drafts = bank.effect("a"), itertools.count()

    @handler("t", key="k")
    async def handle(ctx, payload):
        draft = await ctx.remember("draft", lambda: next(drafts))
        await ctx.approval("the same words", expires=3600)
        await ctx.perform(charge, [payload["cents"], draft])

    async with Sidecar(handle) as sidecar:
        one = await sidecar.run(await sidecar.submit("t", {"k": 1, "cents": 1}, actionversion=1))
        two = await sidecar.run(await sidecar.submit("t", {"k": 1, "cents": 2}, actionversion=2))
        await sidecar.submit("t", {"k": 1, "cents": 1}, actionversion=1)
        assert one.explanation["approval"]["digest"] != two.explanation["approval"]["digest"]
        assert (await sidecar.approve(two)).state == "succeeded"
        with pytest.raises(BadInput, match="already has this key"):
            await sidecar.submit("t", {"k": 1, "cents": 3}, actionversion=3)
    assert [request for _, _, request in bank.ledger] == [[2, 1]]


async def test_a_new_version_is_a_conflict_while_an_effect_is_open(bank):
    async with Sidecar(performing(bank.effect("a", lost(), lookup=False))) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": 1, "v": 1}))
        with pytest.raises(BadInput, match="differs in v"):
            await sidecar.submit("t", {"k": 1, "v": 2}, actionversion=2)


async def test_a_new_version_replaces_a_request_that_was_refused(bank):
    async with Sidecar(performing(bank.effect("a", NotApplied(retry_after=600)))) as sidecar:
        await sidecar.submit("t", {"k": 1, "v": 1})
        await sidecar.advance(5)
        action = await sidecar.run(await sidecar.submit("t", {"k": 1, "v": 2}, actionversion=2))
    assert (action.state, action.effects[0]["sends"]) == ("succeeded", 2)
    assert [request["v"] for _, _, request in bank.ledger] == [2]


@pytest.mark.parametrize("arrives", ["before", "after"])
async def test_a_superseded_action_sends_nothing_whenever_it_arrives(bank, arrives):
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        if arrives == "before":
            await sidecar.submit("t", {"k": "old"}, notbefore="2099-01-01T00:00:00Z")
        new = await sidecar.run(await sidecar.submit("t", {"k": "new"}, supersedes="old"))
        old = await sidecar.run(await sidecar.submit("t", {"k": "old"}))
    assert (old.state, new.links) == ("superseded", [{"relation": "supersedes", "id": old.id}])
    assert [request for _, _, request in bank.ledger] == [{"k": "new"}]


@pytest.mark.parametrize("consequence", ["high", "low"])
async def test_a_cancel_before_its_action_is_remembered_past_retention(bank, consequence):
    handle = performing(bank.effect("a"), consequence=consequence)
    async with Sidecar(handle, retention=60) as sidecar:
        await sidecar._host.node.operations.cancel_by_name("t", 1, None, "agent", "")
        await sidecar.advance(600)
        await retention.sweep(sidecar._host.node.engine)
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(60)
        assert (action.state, len(sidecar.events)) == ("canceled", 1)
        await sidecar.advance(600)
        await retention.sweep(sidecar._host.node.engine)
        action = await sidecar.submit("t", {"k": 1})
        assert (action.state, action.history, len(sidecar.events)) == ("canceled", [], 1)
    assert bank.sends == 0


async def test_a_stop_that_waits_for_its_action_says_so_is_no_work_and_can_be_erased(bank):
    handle = performing(bank.effect("a"), consequence="low", scope="c")
    async with Sidecar(handle) as sidecar:
        node = sidecar._host.node
        record = await node.operations.cancel_by_name("t", 1, "acme", "agent", "Ann left")
        told = explain(record, node.engine.policy)
        assert (record.state, told.owner) == ("pending", "nobody")
        assert told.summary.endswith("If it arrives, it is canceled and sends nothing.")
        assert await node.engine.store.count([indexes.by_state(record.state, "t")]) == [0]

        erased = await erase_scope(node.engine, b"secret", "acme", Decision("officer", "asked"))
        assert (erased.erased, erased.waiting) == (1, {})
        assert "Ann" not in repr(await node.engine.record(record.id))
        action = await sidecar.run(await sidecar.submit("t", {"k": 1, "c": "acme"}))
        assert (action.state, len(sidecar.events)) == ("canceled", 1)
    assert bank.sends == 0


def credit_then_deliver(bank, *delivery):
    debit = bank.effect("debit")
    deliver = bank.effect("deliver", *delivery, lookup=False, callback_within=600)

    @debit.undo
    async def refund(key, request, result):
        bank.ledger.append(("refund", key, [request, result]))
        raise ConnectionResetError

    refund.lookup(lambda key, request, result: [it[0] for it in bank.ledger if it[1] == key])
    return performing(debit, deliver)


async def test_a_debit_is_refunded_once_its_delivery_has_failed_and_not_before(bank):
    async with Sidecar(credit_then_deliver(bank, Accepted("queued"))) as sidecar:
        action = await sidecar.cancel(await sidecar.run(await sidecar.submit("t", {"k": 1})))
        await sidecar.advance(3600)
        assert ((await sidecar.get(action)).state, bank.names) == ("unknown", ["debit"])

        failed = Report(action.effects[1]["key"], "rejected", reason="no such number")
        for _ in range(2):
            action = await sidecar.callback(failed)
        (link,) = action.links
        refund = await sidecar.run(link["id"])
    assert (action.state, action.receipt["partial"]) == ("failed", True)
    assert (refund.state, refund.receipt["action"]["type"]) == ("succeeded", "t.undo")
    assert [it[2] for it in bank.ledger[1:]] == [[{"k": 1}, {"done": "debit"}]]


async def test_nothing_is_refunded_for_a_delivery_that_nobody_can_verify(bank):
    async with Sidecar(credit_then_deliver(bank, lost())) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(3600)
        action = await sidecar.resolve(action, "unverifiable")
        await sidecar.advance(3600)
    assert (action.state, action.links, bank.names) == ("unverifiable", [], ["debit", "deliver"])


async def test_a_cancel_between_steps_ends_partial_and_compensates(bank):
    async with Sidecar(credit_then_deliver(bank, NotApplied(retry_after=600))) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(5)
        action = await sidecar.cancel(action)
        await sidecar.advance(3600)
    assert (action.state, action.receipt["partial"]) == ("canceled", True)
    assert bank.names == ["debit", "refund"]


async def test_a_compensation_that_fails_raises_an_alarm(bank):
    debit = bank.effect("debit")

    @debit.undo
    async def refund(key, request, result):
        raise Rejected("the account is closed")

    async with Sidecar(performing(debit, bank.effect("deliver", Rejected()))) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (await sidecar.run(action.links[0]["id"])).alarms == ["compensation_failed"]


async def test_a_callback_that_beats_the_reply_settles_the_effect(bank):
    in_flight, answered = asyncio.Event(), asyncio.Event()

    async def hang():
        in_flight.set()
        await answered.wait()
        raise ConnectionResetError

    handle = performing(bank.effect("a", hang, lookup=False, callback_within=60))
    async with Sidecar(handle) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await in_flight.wait()
        key = (await sidecar.get(action)).effects[0]["key"]
        asyncio.get_running_loop().call_later(0.05, answered.set)
        action = await sidecar.callback(Report(key, "applied", result="early"))
    assert (action.result, bank.sends) == (["early"], 1)


async def test_callbacks_find_their_own_effect_and_a_late_contradiction_only_alarms(bank):
    sms = bank.effect("sms", Accepted(), Accepted(), lookup=False, callback_within=60)
    async with Sidecar(performing(sms, scope="c")) as sidecar:
        one, two = [await sidecar.run(await sidecar.submit("t", {"k": k, "c": 1})) for k in "12"]
        key = one.effects[0]["key"]
        done = await sidecar.callback(Report(key, "applied", result=1))
        assert (done.id, (await sidecar.get(two)).state) == (one.id, "reconciling")

        await sidecar.callback(Report(key, "applied", result=2))
        late = await sidecar.callback(Report(key, "rejected"))
    assert (late.state, late.result, late.alarms) == ("succeeded", [1], ["contradiction"])
    assert (late.receipt, len(whats(late, "callback"))) == (done.receipt, 3)
