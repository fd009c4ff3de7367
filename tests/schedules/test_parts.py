"""A large record is a head and parts, and the journal has every part that a head names (R13)."""

import asyncio

from tests.schedules.stage import schedule
from tests.sim.journal import Journal

NOTE = "x" * 5000


@schedule(pods=0)
async def test_a_part_survives_although_its_writer_died_before_it_journaled(stage):
    journal = Journal(stage)
    await stage.start()
    stage.faults.at("intent", lambda pod: pod.crash())
    await stage.submit("blind", note=NOTE)
    await stage.until("intent")
    await stage.start()
    await stage.rest()
    before = stage.record
    assert before.state == "unknown"
    assert stage.reached["the writer of a part died before it journaled"]
    journal.lose()
    await stage.rest()
    assert stage.reached["a split record was restored"]
    assert (stage.record.payload, stage.record.steps) == (before.payload, before.steps)


@schedule(pods=0)
async def test_a_checkpoint_keeps_the_parts_that_later_entries_leave_out(stage):
    journal = Journal(stage, checkpoint_s=0.5)
    await stage.start()
    await stage.submit("blind", "blind", "blind", note=NOTE, bug=2)
    await asyncio.sleep(5)
    assert journal.log.start
    await stage.submit("blind", "blind", "blind", note=NOTE, bug=2)
    journal.lose()
    await stage.rest()
    await stage.cancel()
    state, done = await stage.outcome()
    assert (state, sorted(done)) == ("canceled", ["a/0", "a/1", "undo of line 1", "undo of line 2"])
