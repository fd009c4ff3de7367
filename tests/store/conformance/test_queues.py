from onceward.store.protocol import LeaseOp
from tests.store.helpers import LONG_MS, A, B, C, D, claim_ids, get, now_ms, put, write


async def line_up(store, *ids):
    return [outcome.stamp for outcome in await store.commit(0, [write(i, queue="q") for i in ids])]


async def test_turns_rise_and_all_but_the_head_wait(store):
    start_us = await now_ms(store) * 1000
    stamps = [*await line_up(store, C, A), *await line_up(store, B)]
    assert [stamp.waiting for stamp in stamps] == [False, True, True]
    assert start_us <= stamps[0].turn < stamps[1].turn < stamps[2].turn
    assert not (await put(store, D, queue="other")).waiting


async def test_a_later_write_keeps_the_place(store):
    _, stamp = await line_up(store, A, B)
    again = await put(store, B, stamp, queue="q")
    assert (again.turn, again.waiting) == (stamp.turn, True)


async def test_the_end_of_the_head_promotes_the_next_in_its_own_lane(store):
    (head,) = await line_up(store, A)
    await put(store, B, queue="q", lane="other", body=b"second")
    await line_up(store, C)
    await put(store, A, head, terminal=1)
    second, third = await store.load([B, C])
    assert (second.stamp.version, second.stamp.waiting, second.body) == (2, False, b"second")
    assert (third.stamp.version, third.stamp.waiting) == (1, True)
    assert await claim_ids(store, lane="other") == [B]


async def test_leaving_the_middle_promotes_nobody(store):
    head, middle, _ = await line_up(store, A, B, C)
    assert not (await put(store, B, middle, terminal=1)).waiting
    assert (await get(store, A)).stamp == head
    assert await claim_ids(store) == []
    await put(store, A, head, terminal=1)
    assert await claim_ids(store) == [C]


async def test_a_promoted_record_keeps_its_live_lease(store):
    (head,) = await line_up(store, A)
    leased = await put(store, B, queue="q", lease=LeaseOp.TAKE, lease_ms=LONG_MS)
    await put(store, A, head, terminal=1)
    stamp = (await get(store, B)).stamp
    assert (stamp.version, stamp.fence, stamp.waiting) == (2, leased.fence, False)
    assert await claim_ids(store) == []


async def test_a_promotion_is_seen_by_the_rest_of_its_batch(store):
    head, second = await line_up(store, A, B)
    outcomes = await store.commit(0, [write(A, head, terminal=1), write(B, second)])
    assert outcomes[1].verdict == "stale"
    assert not outcomes[1].current.stamp.waiting


async def test_a_queue_emptied_in_a_batch_has_a_new_head_in_it(store):
    head, second = await line_up(store, A, B)
    ends = [write(B, second, terminal=1), write(A, head, terminal=1)]
    outcomes = await store.commit(0, [*ends, write(C, queue="q"), write(D, queue="q")])
    assert [outcome.stamp.waiting for outcome in outcomes] == [False, False, False, True]


async def test_a_record_born_terminal_blocks_nobody(store):
    await put(store, A, queue="q", terminal=1)
    assert not (await put(store, B, queue="q")).waiting
