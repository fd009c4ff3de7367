import pytest

from onceward.store.protocol import Depth, Position, shard_of
from tests.store.helpers import LONG_MS, A, B, C, event, ident, now_ms, outlive, put, write


@pytest.mark.parametrize("reverse", [False, True])
async def test_pages_of_an_index_cover_all_shards_in_order(store, reverse):
    scores = (-5, 0, 2**53 - 1)
    positions = [Position(scores[n % 3], ident(n * 37, slot=n % 4 * 5)) for n in range(24)]
    for position in positions:
        await put(store, position.id, index_add=(("all", position.score),))
    seen = []
    for _ in range(5):
        after = seen[-1] if seen else None
        seen += await store.scan("all", after=after, limit=5, reverse=reverse)
    assert seen == sorted(positions, reverse=reverse)
    assert await store.count(["all", "none"]) == [24, 0]
    assert await store.scan("all", limit=0) == []


async def test_a_histogram_sums_indexes_and_shards_and_leaves_out_each_upper_edge(store):
    for n, (index, score) in enumerate([("a", 9), ("a", 10), ("b", 19), ("b", 20), ("a", 30)]):
        await put(store, ident(n, slot=n * 3), index_add=((index, score),))
    assert await store.histogram(["a", "b", "none"], [10, 20, 30]) == [2, 1]
    assert await store.histogram([], [10, 20]) == [0]


async def test_a_page_may_start_past_a_position_that_is_not_in_the_index(store):
    for action_id in (A, C):
        await put(store, action_id, index_add=(("all", 7),))
    first, last = Position(7, A), Position(7, C)
    assert await store.scan("all", after=Position(7, B), limit=5) == [last]
    assert await store.scan("all", after=Position(7, B), limit=5, reverse=True) == [first]
    assert await store.scan("all", after=Position(7, ""), limit=5) == [first, last]


async def test_an_entry_is_moved_rescored_and_removed(store):
    stamp = await put(store, A, index_add=(("старый", 1), ("all", 1)))
    await put(store, A, stamp, index_add=(("all", 9), ("{new}", 2)), index_remove=("старый", "all"))
    assert await store.count(["старый", "{new}"]) == [0, 1]
    assert await store.scan("all", limit=5) == [Position(9, A)]


async def test_the_outbox_gives_whole_commits_in_order_until_advanced(store):
    first = [event(A, "history", b"\0\xff"), event(A, "receipt", b""), event(B)]
    await store.commit(0, [write(A, events=tuple(first[:2])), write(B, events=(first[2],))])
    await put(store, C, events=(event(C),))
    assert (await store.read_outbox(0, 100)).events == [*first, event(C)]
    batch = await store.read_outbox(0, 2)
    assert batch.events == first
    await store.advance_outbox(0, batch.cursor)
    assert (await store.read_outbox(0, 100)).events == [event(C)]


async def test_an_old_empty_or_foreign_cursor_drops_nothing(store):
    empty = await store.read_outbox(0, 1)
    await put(store, A, events=(event(A),))
    old = await store.read_outbox(0, 1)
    await store.advance_outbox(0, old.cursor)
    await put(store, B, events=(event(B),))
    foreign = "x" + (await store.read_outbox(0, 1)).cursor
    for cursor in (empty.cursor, old.cursor, foreign, "", "/"):
        await store.advance_outbox(0, cursor)
    assert (await store.read_outbox(0, 5)).events == [event(B)]


async def test_many_small_commits_are_read_in_one_batch(store):
    ids = [ident(n) for n in range(80)]
    for action_id in ids:
        await put(store, action_id, events=(event(action_id),))
    assert [e.action_id for e in (await store.read_outbox(0, 70)).events] == ids[:70]


async def test_depth_counts_what_waits_in_all_shards(store):
    assert await store.depth(["lane"]) == Depth({"lane": 0}, 0, 0)
    far = ident(1, slot=9)
    await put(store, A, due_ms=1, events=(event(A), event(A)))
    await put(store, far, due_ms=1, events=(event(far),))
    await put(store, B, due_ms=await now_ms(store) + LONG_MS, events=(event(B),))
    await outlive(store, store.reading.store_ms + 5)
    depth = await store.depth(["lane", "idle"])
    assert (depth.due, depth.outbox) == ({"lane": 2, "idle": 0}, 4)
    assert 5 <= depth.outbox_age_ms < LONG_MS
    await store.advance_outbox(0, (await store.read_outbox(0, 1)).cursor)
    assert (await store.depth([])).outbox == 2
    assert event(far) in (await store.read_outbox(shard_of(far, store.shards), 5)).events
