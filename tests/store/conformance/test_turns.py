"""The scopes of a lane take turns, and a record's parts are written once."""

from onceward.store.protocol import Due, LeaseOp, Retire
from tests.store.helpers import (
    LONG_MS,
    A,
    attempt,
    claim_ids,
    get,
    ident,
    listening,
    now_ms,
    outlive,
    put,
    write,
)


async def flood(store, scope, numbers):
    await store.commit(0, [write(ident(n), due_ms=n, scope=scope) for n in numbers])


async def test_a_scope_that_had_nothing_waiting_gets_the_next_slot(store):
    await flood(store, "big", range(1, 100))
    assert await claim_ids(store, 2) == [ident(1), ident(2)]
    await flood(store, "small", [500])
    assert await claim_ids(store, 1) == [ident(500)]
    assert (await store.depth(["lane"])).due == {"lane": 97}


async def test_scopes_that_flood_alternate(store):
    await flood(store, "a", range(1, 50))
    await flood(store, "b", range(101, 150))
    taken = []
    for _ in range(6):
        await outlive(store, await now_ms(store))
        taken += await claim_ids(store, 1)
    assert taken == [ident(n) for n in (1, 101, 2, 102, 3, 103)]


async def test_a_claim_fills_its_count_from_the_scopes_that_have_more(store):
    await flood(store, "big", range(1, 100))
    await flood(store, "small", [500, 501])
    assert sorted(await claim_ids(store, 20)) == [ident(n) for n in (*range(1, 19), 500, 501)]


async def test_a_scope_that_waits_for_a_time_holds_up_nothing_and_keeps_its_time(store):
    later_ms = await now_ms(store) + LONG_MS // 2
    stamp = await put(store, A, due_ms=later_ms, scope="a")
    assert (await store.claim(0, {"lane": 5}, LONG_MS)).due_ms == {"lane": later_ms}
    await flood(store, "a", [9])
    assert await claim_ids(store) == [ident(9)]
    await put(store, A, stamp, scope="a", terminal=1)
    assert (await store.claim(0, {"lane": 5}, 1)).next_due_ms > later_ms


async def test_a_claim_tells_every_worker_what_it_left(store):
    await flood(store, "a", [1, 2])
    async with listening(store, "due") as heard:
        await store.claim(0, {"lane": 1, "only asked": 0}, LONG_MS, "me")
        assert await heard() == [str(Due(0, 0, "me", "lane"))]
        await store.claim(0, {"empty lane": 1}, LONG_MS, "me")
        assert list(map(Due.read, await heard())) == [Due(0, None, Due.NOBODY, "empty lane")]


async def test_parts_come_with_every_reading_and_go_with_their_record(store):
    both = {"a": b"first", "b": b"second"}
    stamp = await put(store, A, parts={"a": b"first", "gone": b"soon"}, due_ms=1)
    stamp = await put(store, A, stamp, parts=both, stored_parts=["a", "gone"], due_ms=1)
    (claimed,) = (await store.claim(0, {"lane": 1}, LONG_MS)).records
    refused = (await attempt(store, A, stamp)).current
    assert [it.parts for it in (claimed, refused, await get(store, A))] == [both] * 3
    ending = {"terminal": 1, "lease": LeaseOp.DROP, "retire": Retire.DELETE}
    await put(store, A, claimed.stamp, stored_parts=both, **ending)
    await put(store, A, parts={"c": b"new"})
    assert (await get(store, A)).parts == {"c": b"new"}
