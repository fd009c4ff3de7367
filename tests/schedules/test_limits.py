"""Where the sidecar stops rather than guess, and what happens beyond the stated limit."""

import asyncio

import pytest

from tests.schedules.stage import DROPPED, LOST_REPLY, schedule
from tests.sim.links import Trip
from tests.sim.provider import Fate


@pytest.mark.parametrize("arrives", [True, False])
@schedule
async def test_nothing_is_sent_while_the_store_gives_no_answer(stage, arrives):
    stage.faults.thinks_s = 0.05
    await stage.submit("lookup")
    await stage.until("running")
    stage.faults.trips["commit"] = Trip(arrives=arrives, gives_up_s=0.05)
    await asyncio.sleep(2)
    assert not stage.provider.sends
    stage.faults.trips.clear()
    assert await stage.outcome() == ("succeeded", ["a/0"])


@pytest.mark.parametrize("ahead_s", [-0.2, 0.2])
@schedule
async def test_nothing_is_sent_while_the_clocks_disagree(stage, ahead_s):
    stage.pods[0].skew(ahead_s)
    await stage.submit("lookup")
    await asyncio.sleep(2)
    assert not stage.provider.sends
    stage.pods[0].skew(0)
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(pods=2)
async def test_a_worker_that_lost_its_lease_changes_no_state_and_keeps_its_evidence(stage):
    stage.faults.at("send", lambda pod: pod.pause(2))
    await stage.submit("blind", "blind")
    await stage.until("lease_lost", "unknown", "reply")
    assert await stage.outcome() == ("succeeded", ["a/0", "a/1"])
    assert stage.record.attempts == 2


@schedule
async def test_attempts_are_bounded(stage):
    stage.line_up(*[Fate("not_applied")] * 50)
    await stage.submit("blind")
    assert await stage.outcome() == ("stalled", [])
    assert len(stage.provider.sends) == stage.policy.max_attempts


@schedule
async def test_lookups_that_keep_failing_prove_nothing_and_are_bounded(stage):
    stage.line_up(LOST_REPLY)
    stage.faults.lookups.extend([(0.005, "fails")] * 1000)
    await stage.submit("lookup")
    assert await stage.outcome() == ("unknown", ["a/0"])


@pytest.mark.parametrize("role", [None, "approver", "monitor"])
@schedule
async def test_only_the_provider_can_report_an_outcome(stage, role):
    stage.line_up(DROPPED)
    await stage.submit("callback")
    await stage.until("reconciling")
    await stage.control("callback", {"key": stage.key, "outcome": "applied"}, role)
    assert await stage.outcome() == ("unknown", [])
    assert [letter.code for letter in stage.dead] == ["unauthorized"]


@schedule(breaks=["duplicate_effect", "alarm", "false_receipt"])
async def test_a_send_that_lands_later_than_settle_is_a_duplicate_with_an_alarm(stage):
    stage.line_up(Fate(lands_s=0.9, reply="error"))
    await stage.submit("lookup")
    assert await stage.outcome() == ("succeeded", ["a/0", "a/0"])
    assert stage.record.alarms == ("duplicate",)


@schedule(breaks=["unreported_effect", "alarm", "missing_compensation"])
async def test_evidence_that_contradicts_a_receipt_is_an_alarm_and_changes_no_state(stage):
    stage.line_up(Fate(lands_s=3, reply="error", callbacks_s=(0.01,)))
    await stage.submit("callback_lookup")
    await stage.until("reconciling")
    await stage.cancel()
    assert await stage.outcome() == ("canceled", ["a/0"])
    assert stage.record.alarms == ("contradiction",)


@schedule
async def test_an_action_whose_sends_never_arrive_stalls_with_their_cause(stage):
    stage.line_up(*[DROPPED] * 50)
    await stage.submit("lookup")
    assert await stage.outcome() == ("stalled", [])
    assert "the provider does not have it, after step0: " in stage.record.reason
    assert stage.record.reason.endswith("the connection was reset")


@schedule(pods=2)
async def test_two_retries_at_once_send_once(stage):
    stage.line_up(Fate(), *[Fate("not_applied")] * stage.policy.max_attempts)
    await stage.submit("blind", "blind")
    assert await stage.outcome() == ("stalled", ["a/0"])
    await asyncio.gather(stage.retry(), stage.retry())
    assert await stage.outcome() == ("succeeded", ["a/0", "a/1"])


@schedule
async def test_a_retry_after_the_expiry_time_sends_nothing_though_no_worker_saw_it_pass(stage):
    stage.line_up(*[Fate("not_applied")] * stage.policy.max_attempts)
    await stage.submit("blind", attributes={"expirytime": stage.now_ms() + 2000})
    await stage.until("stalled")
    stage.pods[0].crash()
    await asyncio.sleep(3)
    await stage.retry()
    await stage.start()
    assert await stage.outcome() == ("expired", [])


@schedule(type="ordered")
async def test_a_stalled_action_keeps_its_turn(stage):
    stage.line_up(*[Fate("not_applied")] * stage.policy.max_attempts)
    await stage.submit("blind")
    await stage.submit("blind", key="b")
    assert await stage.outcome() == ("stalled", [])
    await stage.retry()
    assert await stage.outcome() == ("succeeded", ["a/0", "b/0"])
