"""A relay gets its own process's events without a read, and never other than a read would give."""

import asyncio

import pytest

from onceward.store.protocol import READ_BYTES
from onceward.store.redis.outbox import Cursor
from tests.store.helpers import A, B, C, D, event, ident, listening, put, redis_store, write
from tests.support.tcp_proxy import TcpProxy


class Follower:
    """Reads and advances as a relay does."""

    def __init__(self, store):
        self.store, self.cursor = store, ""

    async def next(self, limit=100):
        batch = await self.store.read_outbox(0, limit, self.cursor)
        self.cursor = batch.cursor
        await self.store.advance_outbox(0, batch.cursor)
        return batch.events


@pytest.fixture
async def proxy(own_redis):
    async with TcpProxy(own_redis.port) as proxy:
        yield proxy


@pytest.fixture
async def store(proxy):
    async with redis_store(f"redis://127.0.0.1:{proxy.port}") as store:
        yield store


@pytest.fixture
async def other(own_redis, store):
    async with redis_store(own_redis.url) as other:
        yield other


@pytest.fixture
async def relay(store):
    relay = Follower(store)
    assert await relay.next() == []
    return relay


def reads(redis):
    return redis.call("INFO", "commandstats")["cmdstat_xrange"]["calls"]


async def test_own_events_need_no_read_and_come_with_the_mark_of_their_commit(
    own_redis, store, other, relay
):
    await put(store, A, events=(event(A),))
    refused, accepted = write(A, events=(event(A, value=b"no"),)), write(B, events=(event(B),))
    await store.commit(0, [refused, accepted])
    stored, before = await other.read_outbox(0, 100), reads(own_redis)
    assert await relay.next() == stored.events == [event(A), event(B)]
    assert (relay.cursor, reads(own_redis)) == (stored.cursor, before)
    left = await other.read_outbox(0, 100)
    assert not (left.events or left.unmarked)


async def test_another_processes_events_keep_their_place(store, other, relay):
    for writer, id in ((store, A), (other, B), (store, C)):
        await put(writer, id, events=(event(id),))
    assert await relay.next() == [event(A)]
    assert await relay.next() == [event(B), event(C)]
    await put(store, D, events=(event(D),))
    assert [await relay.next(), await relay.next()] == [[event(D)], []]


async def test_a_relay_that_leads_again_gets_nothing_that_another_has_published(
    store, other, relay
):
    await put(store, A, events=(event(A),))
    assert await Follower(other).next() == [event(A)]
    assert await Follower(store).next() == []


async def test_a_commit_whose_reply_was_lost_is_given_once(proxy, store, relay):
    proxy.drop_reply_to(b"unanswered")
    await put(store, A, events=(lost := event(A, value=b"unanswered"),))
    await put(store, B, events=(event(B),))
    assert proxy.dropped == 1
    assert [await relay.next(), await relay.next()] == [[lost, event(B)], []]


async def test_the_events_of_a_writes_children_are_not_left_out(store, relay):
    await put(store, A, events=(event(A),), children=(write(B, events=(event(B),)),))
    assert await relay.next() == [event(A), event(B)]


async def test_what_waits_in_memory_is_bounded_and_the_rest_is_read(own_redis, store, relay):
    events = [event(ident(n), value=bytes(READ_BYTES // 2)) for n in range(4)]
    for it in events:
        await put(store, it.action_id, events=(it,))
    before = reads(own_redis)
    assert [await relay.next(limit=1), await relay.next()] == [events[:1], events[1:2]]
    assert reads(own_redis) == before
    assert await relay.next() == events[2:]


async def test_an_idle_relay_is_told_the_action_and_then_the_cursor_ahead(own_redis, store, relay):
    async with listening(store, "outbox") as heard:
        stamp = await put(store, A)
        assert (await heard())[0] == f"mark 0 {A}"
        before = reads(own_redis)
        ending = asyncio.create_task(put(store, A, stamp, events=(event(A),)))
        while not (told := [it for it in await heard() if A in it]):
            pass
        assert await relay.next() == [event(A)]
        await ending
    assert reads(own_redis) == before
    foretold = Cursor.read(told[0].removeprefix(f"mark 0 {A} "))
    real = Cursor.read(relay.cursor)
    # Redis names the entry itself if the commit was long on its way.
    was_late = int(real.last.partition("-")[0]) - int(foretold.last.partition("-")[0]) >= 100
    assert real == (foretold._replace(last=real.last) if was_late else foretold)
