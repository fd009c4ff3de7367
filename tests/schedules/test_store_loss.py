"""Under `journal`, the store forgets everything at the worst moments."""

import asyncio

from tests.schedules.stage import schedule
from tests.sim.journal import Journal
from tests.sim.links import Trip
from tests.sim.provider import Fate


@schedule(pods=0)
async def test_an_intent_survives_the_loss_of_the_store_and_of_its_worker(stage):
    journal = Journal(stage)
    await stage.start()
    await stage.start()
    stage.faults.at("send", lambda pod: (pod.crash(), journal.lose()))
    stage.submit("blind")
    await asyncio.sleep(0.5)
    await stage.submit("blind")
    assert await stage.outcome() == ("unknown", ["a/0"])
    assert journal.losses == 1


@schedule(pods=0)
async def test_a_published_ending_survives_although_its_worker_never_journaled_it(stage):
    journal = Journal(stage)
    await stage.start(relay=False)
    stage.faults.at("succeeded", lambda pod: pod.crash())
    await stage.submit("lookup")
    await stage.until("succeeded")
    await stage.start()
    await stage.rest()
    assert stage.receipts
    journal.lose()
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert (stage.record.attempts, len(stage.outbox)) == (1, 1)


@schedule(pods=0)
async def test_a_compensation_survives_the_loss_of_the_store_with_its_ending(stage):
    journal = Journal(stage)
    await stage.start()
    stage.line_up(Fate(), Fate("rejected"))
    stage.faults.at("failed", lambda _: stage.faults.trips.update(claim=Trip(out_s=0.1)))
    await stage.submit("blind", "blind")
    await stage.until("failed")
    await asyncio.sleep(0.05)
    journal.lose()
    assert await stage.outcome() == ("failed", ["a/0", "undo of line 1"])
