"""Our own failure is no outcome (R19)."""

import asyncio

import pytest

from tests.schedules.stage import DROPPED, LOST_REPLY, OPERATOR, schedule
from tests.sim.handlers import APPROVAL_S


async def retry(stage):
    stage.mended = True
    await stage.retry()


@schedule
async def test_a_bug_after_an_effect_stalls_and_two_retries_at_once_go_on_from_there(stage):
    await stage.submit("blind", "blind", bug=1)
    assert await stage.outcome() == ("stalled", ["a/0"])
    assert not stage.receipts
    stage.mended = True
    operators = [await stage.operations() for _ in range(2)]
    await asyncio.gather(*[it.retry(stage.id, OPERATOR) for it in operators])
    assert await stage.outcome() == ("succeeded", ["a/0", "a/1"])
    assert stage.reached["retried"] == 1


@schedule(max_attempts=1)
async def test_the_last_attempt_does_not_stall_with_its_effect_open(stage):
    stage.line_up(LOST_REPLY)
    await stage.submit("blind")
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule(max_attempts=1)
async def test_a_stall_that_follows_a_lookup_is_announced_once(stage):
    stage.line_up(DROPPED)
    await stage.submit("lookup")
    assert await stage.outcome() == ("stalled", [])
    assert [event["data"]["state"] for event in stage.outbox] == ["stalled"]


@schedule
async def test_a_cancel_ends_a_stalled_action_and_undoes_what_it_did(stage):
    await stage.submit("blind", "blind", bug=1)
    await stage.until("stalled")
    await stage.cancel()
    assert await stage.outcome() == ("canceled", ["a/0", "undo of line 1"])


@pytest.mark.parametrize("approval", [False, True])
@schedule(max_attempts=1)
async def test_a_retry_sends_nothing_on_an_expiry_or_an_approval_that_has_passed(stage, approval):
    stage.line_up(DROPPED)
    expiry = {} if approval else {"expirytime": stage.now_ms() + int(1000 * APPROVAL_S)}
    await stage.submit("lookup", approval=approval, attributes=expiry)
    if approval:
        await stage.until("awaiting_approval")
        stage.watch.granted.add((stage.id, 0))
        await stage.approve(stage.record.approvals[0].digest)
    await stage.until("stalled")
    await asyncio.sleep(APPROVAL_S)
    if approval:  # Its first send has used the approval, so no timer ends it.
        await retry(stage)
    assert await stage.outcome() == ("expired", [])


@schedule(type="gated", max_attempts=1, release_ttl_ms=60_000)
async def test_a_retry_does_not_use_the_release_from_before_the_stall(stage):
    await stage.incident("open")
    stage.mended = True
    await stage.submit("lookup", bug=0)
    await stage.until("quarantined")
    stage.mended = False
    await stage.override()
    await stage.until("stalled")
    await retry(stage)
    await stage.until("stalled", "quarantined")
    assert stage.provider.sends == []
    await stage.incident("closed")
    assert await stage.outcome() == ("succeeded", ["a/0"])
