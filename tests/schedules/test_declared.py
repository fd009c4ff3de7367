"""A declared action's first intent shares admission's commit, and no rule gives way for that."""

import asyncio

import pytest

from onceward.runtime.brakes import ProviderLimits
from tests.schedules.stage import LOST_REPLY, OPERATOR, schedule
from tests.sim.handlers import declared_catalog
from tests.sim.links import Trip
from tests.sim.provider import Fate

SHARED = "an intent shared admission's commit"
TAKEN_BACK = "an unconfirmed intent was taken back"


async def start(stage, kind, **limits):
    stage.catalog = declared_catalog("plain", kind)
    pod = await stage.start(limits={"*": ProviderLimits(ramp=0, **limits)})
    await stage.submit(kind, key="z")  # The sidecar learns that no older action waits.
    await stage.rest()
    stage.reached.clear()
    return pod


async def outcome(stage):
    state, ledger = await stage.outcome()
    return state, [it for it in ledger if it != "z/0"]


def job(stage, attributes=None, **changes):
    data = {"key": "a", "scope": "acme", "steps": ["blind"]} | changes
    return stage.record_of("plain", data, **attributes or {})


@schedule(pods=0)
async def test_a_duplicate_sends_nothing_although_its_write_had_an_intent(stage):
    await start(stage, "blind")
    for _ in range(3):
        await stage.submit("blind")
        await stage.rest()
    assert await outcome(stage) == ("succeeded", ["a/0"])
    assert (stage.reached[SHARED], stage.reached["guard failed: stale"]) == (1, 2)


@schedule(pods=0)
async def test_a_later_attempt_replays_the_step_that_admission_stored(stage):
    await start(stage, "lookup")
    stage.line_up(LOST_REPLY)
    await stage.submit("lookup")
    assert await outcome(stage) == ("succeeded", ["a/0"])
    assert (stage.reached[SHARED], stage.record.attempts) == (1, 2)


@schedule(pods=0)
async def test_a_rejection_fails_it(stage):
    await start(stage, "blind")
    stage.line_up(Fate("rejected"))
    await stage.submit("blind")
    assert await outcome(stage) == ("failed", [])
    assert stage.reached[SHARED]


@schedule(pods=0)
async def test_a_new_version_in_the_same_batch_still_replaces_it(stage):
    await start(stage, "blind")
    await stage.consume(job(stage), job(stage, version=1))
    assert await outcome(stage) == ("succeeded", ["a/0"])
    assert (stage.provider.ledger[-1]["version"], stage.dead) == (1, [])


@schedule(pods=0)
async def test_an_intent_whose_commit_was_not_answered_is_taken_back(stage):
    """Otherwise a provider that cannot be asked would leave it `unknown`."""
    await start(stage, "blind")
    stage.faults.trips["commit"] = Trip(gives_up_s=0.05)
    stage.submit("blind")
    await asyncio.sleep(0.02)
    stage.faults.trips.clear()
    assert await outcome(stage) == ("succeeded", ["a/0"])
    assert stage.reached[TAKEN_BACK] == 1


@schedule(pods=0)
async def test_it_does_not_take_back_the_intent_of_another_delivery(stage):
    pod = await start(stage, "blind")
    stage.line_up(Fate(reply="silence"))
    await stage.submit("blind")
    await stage.until("unknown")
    await asyncio.sleep(1)  # Its worker finds nothing more to claim, and so has a slot to offer.
    stage.faults.trips[pod.name, "commit"] = Trip(arrives=False, gives_up_s=0.05)
    stage.submit("blind")
    await asyncio.sleep(0.02)
    stage.faults.trips.clear()
    await asyncio.sleep(3)
    assert await outcome(stage) == ("unknown", ["a/0"])


@schedule(pods=0)
async def test_an_outage_leaves_one_intent_to_take_back_however_often_the_event_is_tried(stage):
    pod = await start(stage, "blind")
    stage.faults.trips["commit"] = Trip(arrives=False, gives_up_s=0.01)
    stage.submit("blind")
    await asyncio.sleep(5)
    assert next(pod.node.worker.first_intents._numbers) <= 3
    stage.faults.trips.clear()
    assert await outcome(stage) == ("succeeded", ["a/0"])


@schedule(pods=0)
async def test_a_pause_holds_it(stage):
    await start(stage, "blind")
    operations = await stage.operations()
    await operations.pause("all", OPERATOR)
    await asyncio.sleep(0.1)
    await stage.submit("blind")
    await asyncio.sleep(2)
    assert (stage.record.state, stage.record.steps) == ("pending", ())
    await operations.resume("all", OPERATOR)
    assert await outcome(stage) == ("succeeded", ["a/0"])


@pytest.mark.parametrize("limit", ["rate", "concurrency"])
@schedule(pods=0)
async def test_a_limit_sends_it_the_usual_way(stage, limit):
    await start(stage, "blind", **{limit: 1})
    await stage.submit("blind")
    assert await outcome(stage) == ("succeeded", ["a/0"])
    assert not stage.reached[SHARED]


@schedule(pods=0)
async def test_an_effect_that_kills_its_sidecar_is_counted(stage):
    await start(stage, "lookup")
    stage.exited = lambda pod: stage.later(0.1, lambda: stage.add_pod(**pod.options))
    await stage.submit("lookup", poison="kills")
    await stage.until("stalled")
    assert stage.reached[SHARED] == 1
    assert await outcome(stage) == ("stalled", [])


@schedule(pods=0)
async def test_a_store_too_slow_for_an_intent_still_admits_it(stage):
    await start(stage, "blind")
    stage.faults.trips["commit"] = Trip(out_s=1.5 * stage.policy.max_skew_ms / 1000)
    stage.submit("blind")
    await stage.until("admitted")
    stage.faults.trips.clear()
    assert await outcome(stage) == ("succeeded", ["a/0"])


@schedule(pods=0)
async def test_no_send_starts_once_a_stop_has_given_up_waiting(stage):
    """It would be cut off, and a provider that cannot be asked would leave it `unknown`."""
    pod = await start(stage, "blind")
    stage.line_up(Fate(reply="silence"))
    stage.faults.trips["commit"] = Trip(back_s=0.1)
    stage.submit("blind")
    await asyncio.sleep(0.02)
    stage.faults.trips.clear()
    pod.stop(0.095)
    await asyncio.sleep(0.3)
    assert (stage.reached[SHARED], len(stage.provider.ledger)) == (1, 1)
    stage.faults.fates.clear()
    await stage.start()
    assert await outcome(stage) == ("succeeded", ["a/0"])


@schedule(pods=0)
async def test_an_attempt_that_is_abandoned_before_it_begins_takes_its_intent_back(stage):
    worker = (await start(stage, "blind")).node.worker
    begin = worker.start
    worker.start = lambda *given: (begin(*given), worker.scheduler.stop(), worker.abandon())
    await stage.submit("blind")
    await asyncio.sleep(0.01)
    assert (stage.reached[SHARED], stage.record.open_step) == (1, None)
    stage.pods[0].crash()
    await stage.start()
    assert await outcome(stage) == ("succeeded", ["a/0"])
