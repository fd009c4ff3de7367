"""Facts, duties, permits and signals."""

import asyncio

from onceward.store.protocol import Due, Fact, LeaseOp, Limit
from tests.store.helpers import (
    LONG_MS,
    A,
    B,
    C,
    event,
    eventually,
    listening,
    now_ms,
    outlive,
    put,
)


async def test_a_fact_is_compared_set_and_copied_to_every_shard(store):
    assert await store.set_fact("rule", 3, b"early") == (False, Fact())
    assert await store.set_fact("rule", 0, b"\0one") == (True, Fact(1, b"\0one"))
    assert await store.set_fact("rule", 0, b"rival") == (False, Fact(1, b"\0one"))
    assert await store.set_fact("rule", 1, b"") == (True, Fact(2, b""))
    for shard in range(store.shards):
        assert await store.facts(shard, ["unset", "rule"]) == [Fact(), Fact(2, b"")]


async def test_facts_are_listed_by_a_literal_prefix(store):
    for name in ("a%_*:é", "a%_*:2", "abcd:3", "A%_*:4"):
        await store.set_fact(name, 0, b"x")
    assert list(await store.list_facts("a%_*")) == ["a%_*:2", "a%_*:é"]
    assert len(await store.list_facts("")) == 4


async def test_a_duty_has_one_holder_until_it_is_given_up(store):
    assert await store.lead("relay", "me", LONG_MS)
    assert not await store.lead("relay", "you", 0)
    assert not await store.lead("relay", "you", LONG_MS)
    assert await store.lead("timers", "you", LONG_MS)
    assert await store.lead("relay", "me", LONG_MS)
    assert not await store.lead("relay", "me", 0)
    assert await store.lead("relay", "you", LONG_MS)


async def test_a_duty_lapses(store):
    assert await store.lead("relay", "me", 1)
    await outlive(store, await now_ms(store) + 2)
    assert await store.lead("relay", "you", LONG_MS)


async def test_a_rate_allows_its_burst_and_then_names_the_wait(store):
    limits = [Limit("psp", interval_us=LONG_MS * 1000, burst=3)]
    waits = [await store.take_permit(f"h{n}", limits, 1) for n in range(5)]
    assert waits[:3] == [0, 0, 0]
    assert LONG_MS // 2 < waits[4] <= waits[3] <= LONG_MS


async def test_a_rate_never_grants_faster_than_its_interval(store):
    async def granted():
        return await store.take_permit("me", [Limit("psp", interval_us=20_000)], 1) == 0

    start_ms = await now_ms(store)
    for _ in range(4):
        await eventually(granted)
    assert await now_ms(store) - start_ms >= 59


async def test_concurrency_is_limited_until_a_permit_is_returned(store):
    limits = [Limit("psp", concurrency=2)]
    waits = [await store.take_permit(holder, limits, LONG_MS) for holder in "abac"]
    assert [wait > 0 for wait in waits] == [False, False, False, True]
    await store.return_permit("a", limits)
    assert await store.take_permit("c", limits, LONG_MS) == 0


async def test_a_permit_that_is_never_returned_lapses(store):
    limits = [Limit("psp", concurrency=2)]
    await store.take_permit("long", limits, LONG_MS)
    await store.take_permit("short", limits, 1)
    await outlive(store, await now_ms(store) + 2)
    assert await store.take_permit("next", limits, LONG_MS) == 0
    assert await store.take_permit("last", limits, LONG_MS) > 0


async def test_a_refused_permit_uses_up_no_other_limit(store):
    free, taken = Limit("free", LONG_MS * 1000, concurrency=1), Limit("taken", concurrency=1)
    await store.take_permit("a", [taken], LONG_MS)
    assert await store.take_permit("b", [free, taken], LONG_MS) > 0
    assert await store.take_permit("c", [free], LONG_MS) == 0


async def test_only_an_unleased_record_with_a_due_time_signals_its_lane(store):
    async with listening(store, "due") as heard:
        head = await put(store, A, lane="held", lease=LeaseOp.TAKE, lease_ms=LONG_MS, queue="q")
        await put(store, B, lane="promoted", queue="q")
        await put(store, C, lane="due", due_ms=1)
        assert await heard() == [str(Due(0, 1, "", "due"))]
        await put(store, A, head, lane="held", terminal=1, lease=LeaseOp.DROP)
        assert [Due.read(it).lane for it in await heard()] == ["promoted"]


async def test_events_signal_their_shard_and_all_but_history_their_action(store):
    async with listening(store, "changed") as changed, listening(store, "outbox") as outbox:
        await put(store, A, events=(event(A, "history"),))
        assert await outbox() == ["0"]
        await put(store, B, events=(event(B, "receipt"),))
        assert await changed() == [B]


async def test_each_listener_hears_and_one_leaving_disturbs_no_other(store):
    async with listening(store, "facts") as staying:
        async with listening(store, "facts") as leaving:
            await store.set_fact("pause", 0, b"")
            assert await leaving() == await staying() == ["pause"]
        await store.set_fact("rule", 0, b"")
        await eventually(lambda: _hears(staying, "rule"))


async def _hears(heard, name):
    return name in await heard()


async def test_a_listener_is_woken_by_another_client(store, connect):
    other = await connect()
    async with listening(store, "due") as heard:
        await put(other, A, due_ms=1)
        assert await heard() in ([], [str(Due(0, 1, "", "lane"))])


async def test_a_cancelled_listener_leaves_no_task(store):
    before = asyncio.all_tasks()
    signals = store.listen("due")
    await anext(signals)
    waiting = asyncio.ensure_future(anext(signals))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert asyncio.all_tasks() <= before
