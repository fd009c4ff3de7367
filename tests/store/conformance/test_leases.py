import asyncio

from msgspec.structs import replace

from onceward.store.protocol import LeaseOp
from tests.store.helpers import (
    LONG_MS,
    A,
    B,
    C,
    D,
    attempt,
    claim_ids,
    get,
    ident,
    now_ms,
    outlive,
    put,
    write,
)


async def take(store, action_id, lease_ms=LONG_MS):
    return await put(store, action_id, lease=LeaseOp.TAKE, lease_ms=lease_ms, due_ms=1)


async def idle_until(claim):
    claimed = await claim
    assert claimed.records == []
    return claimed.next_due_ms


async def take_and_outlive(store, action_id):
    stamp = await take(store, action_id, lease_ms=1)
    await outlive(store, stamp.lease_until_ms)
    return stamp


async def test_a_taken_lease_makes_the_record_due_at_its_end(store):
    stamp = await take(store, A)
    assert (stamp.fence, stamp.lease_until_ms) == (1, store.reading.store_ms + LONG_MS)
    assert await idle_until(store.claim(0, {"lane": 1}, 1)) == stamp.lease_until_ms


async def test_keep_leaves_a_live_lease_alone(store):
    stamp = await take(store, A)
    assert await put(store, A, stamp, due_ms=1, needs_lease=True) == replace(stamp, version=2)
    assert await idle_until(store.claim(0, {"lane": 1}, 1)) == stamp.lease_until_ms


async def test_keep_revokes_a_lease_that_ran_out(store):
    stamp = await put(store, A, await take_and_outlive(store, A), due_ms=7)
    assert (stamp.fence, stamp.lease_until_ms) == (2, 0)
    assert await idle_until(store.claim(0, {"lane": 0}, 1)) == 7


async def test_drop_advances_the_fence_only_if_there_was_a_lease(store):
    stamp = await put(store, A, await take(store, A), lease=LeaseOp.DROP, due_ms=7)
    assert (stamp.fence, stamp.lease_until_ms) == (2, 0)
    assert (await put(store, A, stamp, lease=LeaseOp.DROP)).fence == 2
    assert await idle_until(store.claim(0, {"lane": 1}, 1)) is None


async def test_a_write_that_needs_a_lease_is_refused_without_a_live_one(store):
    for action_id, stamp in ((A, await put(store, A)), (B, await take_and_outlive(store, B))):
        assert (await attempt(store, action_id, stamp, needs_lease=True)).verdict == "no_lease"


async def test_a_claim_takes_the_earliest_due_of_each_lane(store):
    later_ms = await now_ms(store) + LONG_MS // 2
    for action_id, lane, due_ms in ((A, "x", 2), (B, "x", 0), (C, "y", 5), (D, "y", later_ms)):
        await put(store, action_id, lane=lane, due_ms=due_ms, body=action_id.encode())
    claimed = await store.claim(0, {"x": 1, "y": 5}, LONG_MS)
    assert ([record.id for record in claimed.records], claimed.next_due_ms) == ([B, C], 2)
    stamp = claimed.records[0].stamp
    assert (stamp.version, stamp.fence) == (2, 1)
    assert stamp.lease_until_ms == store.reading.store_ms + LONG_MS
    assert await store.load([B, C]) == claimed.records
    assert await idle_until(store.claim(0, {"y": 5}, LONG_MS)) == later_ms


async def test_a_claimed_record_is_next_due_when_its_lease_ends(store):
    await put(store, A, due_ms=1)
    claimed = await store.claim(0, {"lane": 1}, LONG_MS)
    assert claimed.next_due_ms == claimed.records[0].stamp.lease_until_ms


async def test_a_lapsed_lease_is_claimed_and_its_holder_is_fenced(store):
    old = await take_and_outlive(store, A)
    assert await store.renew(0, [(A, "lane", old)], LONG_MS) == [False]
    assert await claim_ids(store) == [A]
    assert await store.renew(0, [(A, "lane", old)], LONG_MS) == [False]
    assert (await attempt(store, A, old)).verdict == "stale"


async def test_racing_workers_never_claim_the_same_record(connect):
    stores = [await connect() for _ in range(3)]
    ids = [ident(n) for n in range(60)]
    await stores[0].commit(0, [write(action_id, due_ms=1) for action_id in ids])
    claims = await asyncio.gather(*(claim_ids(store, 4) for store in stores * 6))
    assert sorted(action_id for claim in claims for action_id in claim) == ids


async def test_a_renewal_moves_only_the_end_of_the_lease(store):
    first = await take(store, A)
    second = await put(store, A, first, body=b"newer")
    leases = [(B, "lane", first), (A, "lane", first)]
    assert await store.renew(0, leases, 2 * LONG_MS) == [False, True]
    until_ms = store.reading.store_ms + 2 * LONG_MS
    record = await get(store, A)
    assert (record.stamp, record.body) == (replace(second, lease_until_ms=until_ms), b"newer")
    assert await idle_until(store.claim(0, {"lane": 1}, 1)) == until_ms
    assert (await put(store, A, second)).lease_until_ms == until_ms


async def test_a_renewal_never_shortens_a_lease_or_crosses_epochs(store):
    stamp = await take(store, A)
    assert await store.renew(0, [(A, "lane", stamp)], 1) == [True]
    other_epoch = replace(stamp, epoch=stamp.epoch + 1)
    assert await store.renew(0, [(A, "lane", other_epoch)], 2 * LONG_MS) == [False]
    assert (await get(store, A)).stamp == stamp
