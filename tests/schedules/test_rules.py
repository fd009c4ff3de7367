"""One schedule for each clause of a rule that the other files leave to the seeds."""

import asyncio

from tests.schedules.stage import LOST_REPLY, SLOW, schedule
from tests.sim.links import Trip
from tests.sim.provider import Fate


@schedule
async def test_a_lookup_that_began_too_early_proves_nothing_however_late_it_ends(stage):
    stage.line_up(SLOW)
    stage.faults.lookups.append((0.8, "finds"))
    await stage.submit("lookup")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(max_attempts=20)
async def test_the_key_window_counts_from_the_first_send(stage):
    stage.line_up(*[Fate(reply="silence")] * 20)
    await stage.submit("keyed")
    assert await stage.outcome() == ("unknown", ["a/0"])


@schedule
async def test_a_replay_gets_the_remembered_value(stage):
    stage.line_up(LOST_REPLY)
    await stage.submit("lookup", "lookup", remember=True)
    assert await stage.outcome() == ("succeeded", ["a/0", "a/1"])


@schedule
async def test_a_cancel_after_the_ending_changes_nothing(stage):
    await stage.submit("blind")
    await stage.until("succeeded")
    await stage.cancel()
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert (stage.record.stop, stage.dead) == (None, [])


@schedule
async def test_another_payload_or_a_version_after_the_intent_is_a_conflict(stage):
    stage.line_up(SLOW)
    await stage.submit("lookup")
    await stage.until("reconciling")
    await stage.submit("lookup", variant=1)
    await stage.submit("lookup", version=1)
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert [letter.code for letter in stage.dead] == ["conflict", "conflict"]


@schedule
async def test_an_offset_is_not_committed_before_its_event_is_stored(stage):
    stage.faults.trips["commit"] = Trip(arrives=False, gives_up_s=0.05)
    committed = stage.submit("blind")
    await asyncio.sleep(1)
    assert not committed.done()
    stage.faults.trips.clear()
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule
async def test_a_receipt_stays_in_the_outbox_until_it_is_published(stage):
    stage.faults.trips["publish"] = Trip(arrives=False, gives_up_s=0.05)
    await stage.submit("blind")
    await asyncio.sleep(1)
    stage.faults.trips.clear()
    await stage.rest()
    assert stage.receipts[stage.id]["state"] == "succeeded"


@schedule(type="gated")
async def test_a_repair_that_succeeds_releases_nothing_until_it_is_verified(stage):
    stage.crm = "stale"
    await stage.incident("open", repair={"type": "repair", "data": {}})
    await stage.submit("blind")
    await stage.until("verification")
    await asyncio.sleep(1)
    assert stage.record.state == "quarantined"
    stage.crm = "sound"
    assert await stage.outcome() == ("succeeded", ['repair ["crm","sync",1]', "a/0"])


@schedule(type="gated")
async def test_an_incident_between_the_check_and_the_intent_holds_the_send(stage):
    stage.faults.thinks_s = 0.2  # The handler takes this long, and then the check.
    await stage.submit("lookup_checked")
    await asyncio.sleep(0.3)
    await stage.incident("open")
    await stage.until("quarantined")
    await stage.cancel()
    assert await stage.outcome() == ("canceled", [])
