import asyncio

import pytest
from msgspec.structs import replace

from onceward.core.record import Stamp
from onceward.errors import Unavailable
from onceward.store.protocol import TOMBSTONE_BYTES, LeaseOp, Outcome, Retire, Stored, Verdict
from tests.store.helpers import (
    LONG_MS,
    A,
    B,
    C,
    D,
    attempt,
    claim_ids,
    event,
    get,
    ident,
    now_ms,
    put,
    use_everything,
    write,
)


async def test_an_action_passes_through_every_operation(store):
    await use_everything(store, ident(1, slot=11))


@pytest.mark.parametrize("body", [b"", bytes(range(256)) * 4096], ids=["empty", "1MiB"])
async def test_a_body_comes_back_exactly(store, body):
    stamp = await put(store, A, body=body)
    assert stamp == Stamp(stamp.epoch, version=1)
    assert await store.load([B, A, A]) == [None, Stored(A, stamp, body), Stored(A, stamp, body)]


async def test_load_spans_shards_and_finds_nothing_under_a_malformed_id(store):
    ids = [ident(10, slot) for slot in range(16)]
    for action_id in ids:
        await put(store, action_id, body=action_id.encode())
    assert [record.body.decode() for record in await store.load(ids)] == ids
    assert await store.load(["", "nonsense", ids[0].upper(), ids[0] + "\n"]) == [None] * 4


async def test_empty_calls_have_empty_answers(store):
    assert await store.commit(0, []) == []
    assert await store.load([]) == await store.count([]) == await store.facts(0, []) == []
    assert await store.renew(0, [], 1) == (await store.claim(0, {}, 1)).records == []
    assert await store.take_permit("me", [], 1) == 0


@pytest.mark.parametrize("field", ["epoch", "version", "fence"])
async def test_a_wrong_stamp_is_refused_with_the_current_record(store, field):
    stamp = await put(store, A, body=b"first")
    wrong = replace(stamp, **{field: getattr(stamp, field) + 1})
    assert await attempt(store, A, wrong) == Outcome(
        Verdict.STALE, stamp, Stored(A, stamp, b"first")
    )


async def test_a_write_to_a_free_id_must_expect_it_free(store):
    assert await attempt(store, A, Stamp(version=1)) == Outcome(Verdict.STALE, Stamp(), None)


async def test_one_of_many_racing_clients_creates_a_record(connect):
    stores = [await connect() for _ in range(3)]
    outcomes = await asyncio.gather(*(attempt(store, A) for store in stores * 20))
    assert sorted(outcome.verdict for outcome in outcomes) == ["ok"] + ["stale"] * 59


async def test_a_refused_write_leaves_nothing_and_spares_its_batch(store):
    extras = {"due_ms": 1, "events": (event(B),), "index_add": (("all", 1),), "queue": "q"}
    refused = write(B, not_after_ms=1, children=(write(D),), **extras)
    outcomes = await store.commit(0, [write(A), refused, write(C, queue="q")])
    assert [outcome.verdict for outcome in outcomes] == ["ok", "late", "ok"]
    assert not outcomes[2].stamp.waiting
    assert await store.load([B, D]) == [None, None]
    assert await store.count(["all"]) == [0]
    assert (await store.read_outbox(0, 10)).events == await claim_ids(store) == []


@pytest.mark.parametrize("refused", [{0}, {1}, {3}, {1, 2}, {0, 2}, {0, 1, 2, 3}])
async def test_only_the_events_of_accepted_writes_reach_the_outbox(store, refused):
    writes = [
        write(id, events=(event(id, value=b"e" * n),) * (n + 1), not_after_ms=int(n in refused))
        for n, id in enumerate((A, B, C, D))
    ]
    await store.commit(0, writes)
    accepted = [it for n, w in enumerate(writes) if n not in refused for it in w.events]
    assert (await store.read_outbox(0, 100)).events == accepted


async def test_a_deadline_that_lies_ahead_passes(store):
    assert (await attempt(store, A, not_after_ms=await now_ms(store) + LONG_MS)).verdict == "ok"


async def test_a_fact_guard_holds_only_at_its_version(store):
    stamp = await put(store, A, facts=(("pause", 0),))
    await store.set_fact("pause", 0, b"on")
    assert (await attempt(store, A, stamp, facts=(("pause", 0),))).verdict == "fact_changed"
    both = (("pause", 1), ("other", 1))
    assert (await attempt(store, A, stamp, facts=both)).verdict == "fact_changed"
    await put(store, A, stamp, facts=(("pause", 1), ("other", 0)))


@pytest.mark.parametrize("other", [0, 1])
async def test_a_terminal_code_never_changes(store, other):
    stamp = await put(store, A, terminal=7)
    assert (await attempt(store, A, stamp, terminal=other)).verdict == "terminal"
    await put(store, A, stamp, terminal=7, body=b"late evidence")


async def test_an_id_has_one_receipt_ever(store):
    receipt = event(A, "receipt")
    assert (await attempt(store, A, events=(receipt, receipt))).verdict == "second_receipt"
    stamp = await put(store, A, terminal=1, events=(receipt,))
    await put(store, A, stamp, terminal=1, due_ms=1)
    (record,) = (await store.claim(0, {"lane": 1}, LONG_MS)).records
    outcome = await attempt(store, A, record.stamp, terminal=1, events=(receipt,))
    assert outcome.verdict == "second_receipt"
    assert (await store.read_outbox(0, 10)).events == [receipt]


async def test_an_active_release_must_be_kept_or_closed(store):
    stamp = await put(store, A, release=1)
    for fields in ({}, {"release": 2}, {"release": 2, "closes_release": 3}):
        assert (await attempt(store, A, stamp, **fields)).verdict == "second_release"
    stamp = await put(store, A, stamp, release=1)
    stamp = await put(store, A, stamp, release=2, closes_release=1)
    stamp = await put(store, A, stamp, closes_release=2)
    await put(store, A, stamp, release=3)


async def test_children_are_written_with_their_parent_unless_they_exist(store):
    await put(store, B, body=b"old")
    children = (
        write(B, body=b"new", events=(event(B),)),
        write(C, lane="undo", due_ms=1, events=(event(C),), children=(write(D),)),
    )
    outcomes = await store.commit(0, [write(A, events=(event(A),), children=children), write(D)])
    assert [outcome.verdict for outcome in outcomes] == ["ok", "stale"]
    assert (await get(store, B)).body == b"old"
    assert await claim_ids(store, lane="undo") == [C]
    assert (await store.read_outbox(0, 10)).events == [event(A), event(C)]


async def test_a_tombstone_refuses_every_write_and_is_never_due(store):
    body = b"t" * TOMBSTONE_BYTES
    stamp = await put(store, A, terminal=1, due_ms=1)
    await put(store, A, stamp, terminal=1, due_ms=1, retire=Retire.TOMBSTONE, body=body)
    tombstone = Stored(A, Stamp(version=1), body, tombstone=True)
    assert await get(store, A) == tombstone
    assert await attempt(store, A) == Outcome(Verdict.STALE, tombstone.stamp, tombstone)
    outcome = await attempt(store, A, tombstone.stamp, terminal=1, retire=Retire.DELETE)
    assert (outcome.verdict, outcome.current) == ("terminal", tombstone)
    assert (await store.claim(0, {"lane": 1}, 1)).next_due_ms is None


async def test_an_overlong_tombstone_is_a_programming_error_that_writes_nothing(store):
    long = write(B, terminal=1, retire=Retire.TOMBSTONE, body=b"t" * (TOMBSTONE_BYTES + 1))
    with pytest.raises(ValueError, match="tombstone"):
        await store.commit(0, [write(A), long])
    assert await store.load([A, B]) == [None, None]


async def test_a_deleted_id_is_free_again(store):
    stamp = await put(store, A, terminal=1, lease=LeaseOp.TAKE, lease_ms=LONG_MS)
    assert await put(store, A, stamp, terminal=1, retire=Retire.DELETE) == Stamp()
    assert (await store.claim(0, {"lane": 1}, 1)).next_due_ms is None
    assert (await put(store, A)).version == stamp.version + 1
    assert (await attempt(store, A, stamp)).verdict == "stale"


@pytest.mark.parametrize("how", [Retire.TOMBSTONE, Retire.DELETE])
async def test_an_unfinished_record_cannot_be_retired(store, how):
    stamp = await put(store, A)
    assert (await attempt(store, A, stamp, retire=how)).verdict == "terminal"


async def test_a_batch_may_hold_more_values_than_lua_can_unpack(store):
    ids = [ident(n) for n in range(8200)]
    writes = [write(i, due_ms=1, index_add=(("all", 1),), events=(event(i),)) for i in ids]
    assert {outcome.verdict for outcome in await store.commit(0, writes)} == {"ok"}
    assert [record.id for record in await store.load(ids)] == ids
    assert await claim_ids(store, len(ids)) == ids


async def test_calls_refresh_the_reading(store):
    clock = asyncio.get_running_loop().time
    for call in (store.ping, lambda: put(store, A), lambda: claim_ids(store)):
        before = clock()
        await call()
        assert before <= store.reading.asked_at <= store.reading.answered_at <= clock()


async def test_a_closed_store_is_unavailable(store):
    await store.close()
    with pytest.raises(Unavailable, match="not open"):
        await put(store, A)
