"""What a recovery puts back."""

import asyncio
import json

import pytest

from onceward.core import indexes
from onceward.core.history import history_of
from onceward.core.record import Release, Standing, Step, Terms
from onceward.core.rules import admission, endings
from onceward.core.states import State
from onceward.store.protocol import Fact
from tests.store.helpers import LONG_MS, A, B, C, D, claim_ids, get
from tests.store.journal.worlds import (
    admit,
    cancel,
    lose_and_recover,
    outbox,
    relay,
    shorten,
)


@pytest.mark.parametrize("checkpoints", [0, 2])
async def test_records_facts_tombstones_and_indexes_come_back(world, checkpoints):
    engine, store = world.engine, world.store
    await store.set_fact("rule", 0, b"one")
    await store.set_fact("rule", 1, b"two")
    await admit(engine, A)
    await admit(engine, B)
    await admit(engine, C, consequence="low")
    for action_id in (B, C):
        await cancel(engine, action_id)
        await engine.submit(action_id, endings.retire)
    for _ in range(checkpoints):
        await shorten(world)
    await lose_and_recover(world)

    assert await store.facts(0, ["rule"]) == [Fact(2, b"two")]
    assert await store.count([indexes.by_state(State.PENDING, "pay")]) == [1]
    assert [it.id for it in await store.scan(indexes.by_scope("customer"), limit=9)] == [A]
    assert await claim_ids(store) == [A]
    assert (await get(store, B)).tombstone
    assert await admit(engine, B) is admission.Answer.DUPLICATE
    assert await get(store, C) is None


async def test_an_id_that_was_deleted_and_used_again_comes_back_as_its_new_action(world):
    await admit(world.engine, A, consequence="low")
    await cancel(world.engine, A)
    await relay(world)
    await world.engine.submit(A, endings.retire)
    await asyncio.sleep(0.005)  # A real retention is a second or more.
    await admit(world.engine, A, consequence="low")
    await lose_and_recover(world)
    assert (await world.engine.record(A)).state is State.PENDING


async def test_leases_and_releases_are_voided_and_the_history_says_so(world):
    def release(change):
        change.record.release = Release(1, 0, "step", Standing("", {}), "gate", 0, 2**50)

    await admit(world.engine, A, take=True)
    _, before = await world.engine.submit(A, release)
    await lose_and_recover(world)
    after = await world.engine.record(A)
    assert (after.state, after.release) == (State.RUNNING, None)
    assert after.fence > before.fence
    assert [it.what for it in history_of(after)][-2:] == ["recovered", "release_voided"]
    assert await world.store.renew(0, [(A, "lane", before.stamp)], LONG_MS) == [False]
    assert await claim_ids(world.store) == [A]


async def test_a_queue_comes_back_in_its_order(world):
    engine = world.engine
    for action_id in (D, C, B):
        await admit(engine, action_id, ordered=True)
    for action_id in (C, B):
        await engine.submit(action_id, lambda change: change.park(State.PENDING, None))
    await cancel(engine, D)
    await lose_and_recover(world)
    await admit(engine, A, ordered=True)
    await engine.submit(A, lambda change: change.park(State.PENDING, None))
    for head in (C, B, A):
        assert await claim_ids(world.store) == [head]
        assert not (await get(world.store, head)).stamp.waiting
        await cancel(engine, head)


async def test_an_action_whose_ending_was_lost_sends_nothing_after_its_successor(world):
    for action_id in (A, B, C):
        await admit(world.engine, action_id, ordered=True)
    await cancel(world.unjournaled, A)
    await world.engine.submit(B, lambda it: it.put(Step("pay", "pay", "psp", Terms(1, 1), b"{}")))
    await lose_and_recover(world)
    stops = [record.stop for record in await world.engine.records([A, B, C])]
    assert [stop and stop.state for stop in stops] == [State.SUPERSEDED, None, None]


@pytest.mark.parametrize("checkpoints", [0, 3])
async def test_only_the_unpublished_receipt_is_published_again_with_its_bytes(world, checkpoints):
    for action_id in (A, B):
        await admit(world.engine, action_id)
    await cancel(world.engine, A)
    assert [event.action_id for event in await relay(world)] == [A]
    await cancel(world.engine, B)
    unpublished = (await outbox(world))[1:]
    await admit(world.engine, B)  # A later delivery must not change the receipt.
    for _ in range(checkpoints):
        await shorten(world)
    for _ in range(2):
        await lose_and_recover(world)
        assert await outbox(world) == unpublished


async def test_an_ending_that_only_the_relay_saw_is_not_forgotten(world):
    await admit(world.engine, A)
    await cancel(world.unjournaled, A)
    await relay(world)
    await lose_and_recover(world)
    assert (await world.engine.record(A)).state is State.CANCELED
    assert await outbox(world) == []


@pytest.mark.parametrize("seen_by", ["a read", "a failed guard"])
async def test_an_ending_that_was_only_read_keeps_its_receipt_and_compensation(world, seen_by):
    def apply_and_cancel(change):
        change.put(Step("pay", "pay", "psp", Terms(1, 1, undo=True), b"{}", matches=1))
        endings.end(change, State.CANCELED)

    await admit(world.engine, A)
    await world.unjournaled.submit(A, apply_and_cancel)
    await (world.engine.record(A) if seen_by == "a read" else admit(world.engine, A))
    await lose_and_recover(world)
    ((_, compensation),) = (await world.engine.record(A)).links
    assert await claim_ids(world.store) == [compensation]
    (receipt,) = await outbox(world)
    assert json.loads(receipt.value)["data"]["state"] == "canceled"
