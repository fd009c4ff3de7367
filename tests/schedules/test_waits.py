"""Waiting costs nothing, always ends, and delays no neighbour (R20)."""

import asyncio

import pytest

from onceward.runtime.brakes import ProviderLimits
from onceward.runtime.operations import Operations
from tests.schedules.stage import DROPPED, OPERATOR, schedule
from tests.sim.links import Trip
from tests.sim.provider import Fate
from tests.sim.waiting import stand_still

SLOW = Trip(out_s=0.1)


async def pause(stage):
    operations = await stage.operations()
    await operations.pause("all", OPERATOR)
    await asyncio.sleep(0.05)
    return operations


@schedule(pods=2)
async def test_a_paused_action_is_not_written_while_it_waits(stage):
    operations = await pause(stage)
    await stage.submit("lookup")
    await stand_still(stage)
    assert stage.reached["waiting cost nothing"]
    await operations.resume("all", OPERATOR)
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(pods=2, type="gated")
async def test_a_held_action_is_not_written_while_its_incident_is_open(stage):
    await stage.incident("open")
    await stage.submit("lookup")
    await stand_still(stage)
    assert stage.reached["waiting cost nothing"]
    await stage.incident("closed")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule(lease_ms=60_000)
async def test_an_action_that_parks_just_after_its_list_was_woken_goes_on_at_once(stage):
    operations = await pause(stage)
    stage.faults.at("running", lambda pod: stage.faults.trips.update({(pod.name, "commit"): SLOW}))
    await stage.submit("lookup")
    await operations.resume("all", OPERATOR)
    stage.faults.trips.clear()
    await asyncio.sleep(1)  # No sweep comes so soon.
    assert stage.reached["an action parked after its list was woken"]
    assert stage.record.state == "succeeded"


@schedule
async def test_a_sweep_wakes_what_a_waker_left_when_it_died(stage):
    await pause(stage)
    await stage.submit("lookup")
    await asyncio.sleep(1)
    pod = await stage.command_line()
    stage.faults.trips[pod.name, "scan"] = SLOW
    pod.spawn(Operations(pod.engine).resume("all", OPERATOR))
    await asyncio.sleep(0.05)
    pod.kill()
    assert stage.record.wait
    assert await stage.outcome() == ("succeeded", ["a/0"])


@pytest.mark.parametrize("chain", ["b", "bc"])
@schedule
async def test_a_successor_waits_while_the_effect_of_a_predecessor_is_open(stage, chain):
    stage.line_up(DROPPED)
    await stage.submit("blind")
    await stage.until("unknown")
    for old, new in zip("ab", chain, strict=False):
        await stage.submit("lookup", key=new, attributes={"supersedes": old})
    await stand_still(stage)
    assert len(stage.provider.sends) == 1
    await stage.resolve("not_applied", send=1)
    assert await stage.outcome() == ("superseded", [f"{chain[-1]}/0"])


@schedule(pods=0, type="gated", release_ttl_ms=60)
async def test_each_action_of_a_backlog_is_verified_once(stage):
    await stage.start(concurrency=2)
    await stage.incident("open")
    await asyncio.gather(*[stage.submit("lookup", key=f"k{n}") for n in range(40)])
    await stand_still(stage)
    await stage.incident("closed")
    await stage.rest()
    assert (stage.reached["verification: True"], len(stage.provider.ledger)) == (40, 40)


@schedule(pods=0, type="scoped")
async def test_no_permit_is_spent_on_a_release_that_expired_while_it_waited(stage):
    await stage.start(limits={"*": ProviderLimits(scope_rate=0.2)})
    await stage.submit("lookup", key="b")
    stage.crm = "down"
    await stage.submit("lookup_checked")
    await stage.until("quarantined")
    stage.crm = "sound"
    assert await stage.outcome() == ("succeeded", ["b/0", "a/0"])


@schedule(pods=0, type="scoped")
async def test_a_release_that_expired_behind_a_limit_is_renewed_without_a_backoff(stage):
    await stage.start(limits={"*": ProviderLimits(scope_rate=0.2)})
    stage.crm = "down"
    await stage.submit("lookup_checked")
    await stage.until("quarantined")
    await stage.submit(*["blind"] * 8, key="b")
    await asyncio.sleep(1)  # Its reviews fail, and so their backoff grows.
    stage.crm = "sound"
    state, sent = await stage.outcome()
    assert state == "succeeded"
    assert sent.index("a/0") <= 1


@schedule(pods=0, type="scoped")
async def test_one_scope_does_not_wait_behind_the_flood_of_another(stage):
    await stage.start(concurrency=1)
    stage.line_up(*[Fate(reply_s=0.1)] * 20)
    await asyncio.gather(*[stage.submit("blind", key=f"k{n}") for n in range(20)])
    sent = len(stage.provider.sends)
    await stage.submit("blind", scope="globex")
    await stage.rest()
    assert [line["purpose"] for line in stage.provider.ledger].index("a/0") <= sent + 2
