"""Schedules that once broke a guarantee: as scripts, since a seed shifts with the code."""

import asyncio

import pytest

from onceward.errors import BadInput
from tests.schedules.stage import DROPPED, LOST_REPLY, schedule
from tests.sim.journal import Journal
from tests.sim.links import Trip
from tests.sim.provider import Fate


@schedule
async def test_a_send_whose_acceptance_was_lost_still_gets_the_time_for_its_callback(stage):
    stage.line_up(Fate(lands_s=1, reply="error", callbacks_s=(0.01,)))
    await stage.submit("callback_lookup")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@pytest.mark.parametrize("step", ["step0", None])
@schedule
async def test_an_operators_finding_on_one_step_does_not_settle_the_next(stage, step):
    stage.line_up(Fate(reply="accepted", callbacks_s=(1,)), DROPPED)
    await stage.submit("callback", "blind")
    await stage.until("unknown")
    (found,) = stage.provider.shows(stage.key)
    await stage.until("callback", "unknown")
    with pytest.raises(BadInput, match="step"):
        await stage.resolve("applied", result=found, step=step)
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule(type="ordered")
async def test_a_delivery_just_after_its_turn_came_leaves_an_ordered_action_due(stage):
    stage.line_up(Fate(reply_s=0.15))
    await stage.submit("blind", key="first")
    await stage.submit("blind")
    await stage.start(work=False)
    stage.faults.at("succeeded", lambda pod: pod.pause(0.3))
    await asyncio.sleep(0.25)
    await stage.submit("blind")
    assert await stage.outcome() == ("succeeded", ["first/0", "a/0"])


@schedule(pods=0)
async def test_a_handler_overruns_while_the_store_is_away_and_its_lease_is_lost(stage):
    await stage.start(handler_timeout_s=0.3)
    stage.faults.thinks_s = 5
    await stage.submit("blind")
    await asyncio.sleep(0.01)
    stage.faults.thinks_s = 0
    stage.faults.trips["commit"] = Trip(arrives=False, gives_up_s=0.1)
    await asyncio.sleep(1)
    stage.faults.trips.clear()
    assert await stage.outcome() == ("succeeded", ["a/0"])
    await asyncio.sleep(3)


@schedule(lease_ms=3000)
async def test_a_slow_answer_from_the_store_does_not_shorten_a_threads_deadline(stage):
    stage.line_up(Fate(lands_s=1.85, reply="error", reply_s=1.6))
    await stage.submit("thread")
    stage.faults.trips["renew"] = Trip(back_s=0.5)
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(type="low", retention_ms=1000)
async def test_a_delivery_that_is_held_up_until_its_action_is_forgotten_is_too_old(stage):
    sent = {"sent_ms": stage.now_ms()}
    await stage.submit("blind", attributes=sent)
    await stage.until("succeeded")
    stage.pods[0].ready = False
    await stage.start(work=False, relay=False)
    stage.faults.trips["pod2", "commit"] = Trip(out_s=3)
    await stage.submit("blind", attributes=sent)
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert stage.reached["retired: delete"]
    assert {letter.code for letter in stage.dead} == {"too_old"}


@pytest.mark.parametrize("how", ["cancel", "supersedes"])
@schedule(type="low", retention_ms=1000)
async def test_a_fresh_stop_of_a_deleted_action_gets_no_receipt(stage, how):
    await stage.submit("blind")
    await asyncio.sleep(3)
    assert stage.reached["retired: delete"]
    if how == "cancel":
        await stage.cancel()
    else:
        await stage.submit("blind", key="b", attributes={"supersedes": "a"})
    await asyncio.sleep(3)
    assert stage.receipts[stage.id]["state"] == "succeeded"
    assert not stage.dead


@schedule(pods=0, type="low", retention_ms=1000)
async def test_an_early_stop_outlasts_the_store_and_ends_its_action_on_arrival(stage):
    journal = Journal(stage)
    await stage.start()
    await stage.cancel()
    journal.lose()
    await asyncio.sleep(5)
    assert not stage.outbox
    await stage.submit("blind")
    assert await stage.outcome() == ("canceled", [])
    assert len(stage.outbox) == 1


async def freeze_a_repeat_on_its_way_to_the_first_version(stage, seconds):
    """A second sidecar reads the waiting action, and its note of a duplicate arrives late."""
    await stage.submit("blind", attributes={"notbefore": stage.now_ms() + 200})
    slow = await stage.start(work=False, relay=False)
    stage.pods[0].ready = False
    stage.faults.trips["pod2", "commit"] = Trip(back_s=0.05)
    stage.submit("blind")
    await asyncio.sleep(0.02)
    stage.faults.trips["pod2", "commit"] = Trip(out_s=seconds)
    await asyncio.sleep(0.1)
    stage.pods[0].ready, slow.ready = True, False
    stage.faults.trips.clear()


@schedule(retention_ms=1000)
async def test_a_write_that_is_held_up_until_its_action_is_a_tombstone_is_only_stale(stage):
    await freeze_a_repeat_on_its_way_to_the_first_version(stage, 4)
    await asyncio.sleep(5)
    assert stage.reached["guard failed: tombstone"] == 1
    assert not stage.dead


@schedule(type="low", retention_ms=1000)
async def test_a_write_that_is_held_up_until_its_id_is_used_again_revives_nothing(stage):
    await freeze_a_repeat_on_its_way_to_the_first_version(stage, 4)
    await asyncio.sleep(3)
    await stage.cancel()
    assert stage.reached["a stop for a deleted action"]
    await asyncio.sleep(2)
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(pods=0)
async def test_an_operator_cannot_overwrite_a_result_that_the_handler_can_read(stage):
    first = await stage.start()
    stage.line_up(Fate(reply_s=0.05))
    stage.faults.at("send", lambda pod: pod.pause(3))
    await stage.submit("blind")
    await stage.start()
    await stage.until("unknown")
    stage.faults.trips["claim"] = Trip(out_s=1)
    first.thaw()
    await stage.until("unknown", "reply")
    with pytest.raises(BadInput, match="no effect is open"):
        await stage.resolve("applied", step="step0")
    stage.faults.trips.clear()
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(pods=0, type="low", retention_ms=1000)
async def test_a_late_reply_to_a_deleted_action_refutes_no_send_of_the_next_with_its_key(stage):
    first = await stage.start(relay=False)

    def cut_off(pod):
        for call in ("commit", "renew", "claim", "load"):
            stage.faults.trips[pod.name, call] = Trip(arrives=False, gives_up_s=0.1)
        first.ready = False

    stage.line_up(Fate("not_applied", reply_s=0.05))
    stage.faults.at("send", cut_off)
    await stage.submit("blind")
    await stage.start()
    await stage.until("unknown")
    await asyncio.sleep(1)
    await stage.resolve("not_applied", send=1)
    await asyncio.sleep(4)
    stage.begin_a_new_life()
    stage.line_up(LOST_REPLY)
    await stage.submit("blind")
    await asyncio.sleep(1)
    stage.faults.trips.clear()
    await asyncio.sleep(4)
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule(type="low", retention_ms=1000)
async def test_each_action_that_has_had_one_key_has_a_receipt_with_its_own_id(stage):
    await stage.submit("blind")
    await asyncio.sleep(3)
    (first,) = stage.outbox
    stage.begin_a_new_life()
    await stage.submit("blind")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    (second,) = stage.outbox
    assert first["id"] != second["id"]
