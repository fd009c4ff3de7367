"""Schedules that break a careless reading of the rules. s1, s2 and s3 are sends of one effect."""

import asyncio

import pytest

from onceward.errors import BadInput
from tests.schedules.stage import DROPPED, LOST_REPLY, SLOW, schedule
from tests.sim.links import Trip
from tests.sim.provider import WINDOW_S, Fate


@pytest.mark.parametrize(("kind", "state"), [("keyed", "unknown"), ("keyed_lookup", "succeeded")])
@schedule
async def test_s1_applies_unanswered_and_s2_is_rejected(stage, kind, state):
    stage.line_up(Fate(reply="error", lag_s=0.4), Fate("rejected"))
    await stage.submit(kind)
    assert await stage.outcome() == (state, ["a/0"])
    assert len(stage.provider.sends) == 2


@schedule
async def test_s1_applies_unanswered_s2_is_not_applied_and_s3_would_miss_the_key_window(stage):
    stage.line_up(LOST_REPLY, Fate("not_applied"))
    await stage.submit("keyed")
    await stage.until("reply", "reply")
    stage.pods[0].pause(WINDOW_S)
    assert await stage.outcome() == ("unknown", ["a/0"])
    assert len(stage.provider.sends) == 2


@pytest.mark.parametrize("pause_s", [0.7, 3], ids=["within_its_lease", "past_its_lease"])
@schedule(pods=2)
async def test_a_worker_pauses_after_its_intent_and_wakes_to_send_s1(stage, pause_s):
    stage.line_up(SLOW)
    stage.faults.at("intent", lambda pod: pod.pause(pause_s))
    await stage.submit("lookup")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert (len(stage.record.steps[0].sends), len(stage.provider.sends)) == (2, 1)


@schedule
async def test_s2_would_start_inside_the_key_window_and_land_outside_it(stage):
    stage.line_up(LOST_REPLY, SLOW)
    stage.faults.at("reconciling", lambda pod: pod.pause(WINDOW_S - 0.35))
    await stage.submit("keyed")
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule(pods=2)
async def test_a_threads_send_outlives_its_timeout_and_a_lookup_finds_nothing(stage):
    stage.line_up(Fate(lands_s=2.2, reply="error", reply_s=2))
    await stage.submit("thread")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert stage.reached["lookup: False"]


@pytest.mark.parametrize("names_send", [True, False])
@schedule
async def test_s1_is_refused_s2_applies_and_s1s_negative_callback_arrives(stage, names_send):
    stage.line_up(
        Fate("not_applied", callbacks_s=(0.2,), names_send=names_send),
        Fate(reply="accepted", callbacks_s=(0.5,)),
    )
    await stage.submit("callback")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    await stage.until("intent", "intent", "callback", "callback")


@schedule
async def test_an_operator_sees_nothing_while_s1_is_in_flight_and_says_so(stage):
    stage.line_up(SLOW)
    await stage.submit("blind")
    await stage.until("unknown")
    assert not stage.provider.ledger
    with pytest.raises(BadInput, match="may still take effect"):
        await stage.resolve("not_applied", send=1)
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule
async def test_a_handler_catches_the_timeout_of_a_which_applied_and_tries_b(stage):
    stage.line_up(Fate(reply="silence"))
    await stage.submit("lookup", fallback="anything")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert [step.name for step in stage.record.steps] == ["step0"]


@schedule(pods=2)
async def test_a_is_rejected_b_applies_and_the_handler_replays_after_a_crash(stage):
    stage.line_up(Fate("rejected"))
    stage.faults.at("send", lambda _: stage.faults.at("send", lambda pod: pod.crash()))
    await stage.submit("lookup", fallback="rejected")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert (stage.record.attempts, len(stage.provider.sends)) == (2, 2)


@schedule
async def test_an_effect_is_renamed_in_a_deploy_while_its_action_is_open(stage):
    stage.faults.at("send", lambda pod: pod.crash())
    await stage.submit("lookup")
    await stage.start("renamed")
    assert await stage.outcome() == ("unknown", ["a/0"])
    assert "diverged" in stage.record.reason


@pytest.mark.parametrize("reply", ["answer", "silence"])
@schedule
async def test_a_cancel_follows_the_intent_and_the_only_send_applies(stage, reply):
    stage.line_up(Fate(lands_s=0.1, reply=reply, reply_s=0.15))
    stage.faults.at("intent", lambda _: stage.cancel())
    await stage.submit("lookup")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    await stage.until("intent", "stop", "reply")


@schedule
async def test_v2_replaces_a_claimed_v1_and_the_worker_retries_its_guard(stage):
    stage.faults.thinks_s = 0.2
    await stage.submit("lookup", version=1)
    stage.pods[0].ready = False  # v2 goes to another pod, so the worker learns of it from a guard.
    await stage.start(work=False)
    await stage.submit("lookup", version=2)
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert stage.provider.ledger[0]["version"] == 2


@schedule
async def test_an_approval_for_v1_arrives_after_v2(stage):
    await stage.submit("lookup", version=1, approval=True)
    await stage.until("awaiting_approval")
    digest = stage.record.approvals[0].digest
    await stage.submit("lookup", version=2, approval=True)
    await stage.until("replaced", "awaiting_approval")
    await stage.approve(digest)
    assert await stage.outcome() == ("expired", [])
    assert [letter.code for letter in stage.dead] == ["conflict"]


@schedule(type="gated")
async def test_a_resend_would_ride_on_a_consumed_release(stage):
    stage.line_up(DROPPED)
    await stage.incident("open")
    await stage.submit("keyed")
    await stage.until("quarantined")
    await stage.override()
    await stage.until("intent", "quarantined")
    assert len(stage.provider.sends) == 1
    await stage.incident("closed")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(type="gated")
async def test_a_send_would_ride_on_an_expired_release(stage):
    await stage.incident("open")
    await stage.submit("keyed")
    await stage.until("quarantined")
    stage.faults.thinks_s = stage.policy.release_ttl_ms / 1000 + 0.1
    await stage.override()
    await stage.until("released", "quarantined")
    assert not stage.provider.sends
    await stage.cancel()
    assert await stage.outcome() == ("canceled", [])


@schedule(retention_ms=1000)
async def test_the_retention_passes_and_the_same_key_arrives_again(stage):
    await stage.submit("blind")
    await asyncio.sleep(3)
    assert stage.reached["retired: tombstone"]
    await stage.submit("blind")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule
async def test_no_intent_is_stored_behind_a_beginning_that_failed(stage):
    def lose_commits(pod):
        stage.faults.trips["commit"] = Trip(arrives=False, gives_up_s=0.1)
        stage.later(0.01, stage.faults.trips.clear)
        stage.later(0.01, pod.pause, 0.3)  # The failure and the handler's step then come together.

    stage.faults.thinks_s = 0.02
    await stage.submit("lookup", key="z")
    await stage.rest()
    stage.faults.at("admitted", lose_commits)
    await stage.submit("blind", attributes={"supersedes": "z"})  # Admission does not lease it.
    assert await stage.outcome() == ("succeeded", ["z/0", "a/0"])
    assert [send.number for send in stage.record.steps[0].sends] == [1]
