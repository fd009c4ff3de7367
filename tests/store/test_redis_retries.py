"""Calls whose replies are lost, or whose requests come late."""

import asyncio
import signal

import pytest

from onceward.errors import Unavailable
from onceward.store.protocol import Due, Fact, Limit
from onceward.store.redis import servers
from onceward.store.redis import store as scripts
from onceward.store.redis.servers import MAX_LINKS
from onceward.store.redis.shard import Script
from tests.store.helpers import (
    LONG_MS,
    A,
    B,
    attempt,
    claim_ids,
    event,
    eventually,
    get,
    ident,
    listening,
    put,
    redis_store,
    use_everything,
    write,
)
from tests.support.redis_server import HOST, RedisServer
from tests.support.tcp_proxy import TcpProxy

SCRIPTS = {name: value for name, value in vars(scripts).items() if isinstance(value, Script)}


@pytest.fixture
async def proxy(redis_url, namespace):
    async with redis_store(redis_url, namespace + "-warm") as store:
        await use_everything(store)  # So that the reply that is dropped is never just NOSCRIPT.
    async with TcpProxy(int(redis_url.rpartition(":")[2])) as proxy:
        yield proxy


@pytest.fixture
async def store(proxy, namespace):
    async with redis_store(f"redis://{HOST}:{proxy.port}", namespace) as store:
        yield store


@pytest.mark.parametrize("name", SCRIPTS)
async def test_each_script_survives_a_dropped_reply(proxy, namespace, name):
    proxy.drop_reply_to(SCRIPTS[name].sha.encode())
    async with redis_store(f"redis://{HOST}:{proxy.port}", namespace) as store:
        await use_everything(store)
        assert await store.list_facts("") == {"rule": Fact(1, b"x")}
    assert proxy.dropped == 1


async def test_a_repeated_commit_has_the_answer_and_events_of_one(store, proxy):
    await put(store, B, body=b"first")
    proxy.drop_reply_to(b"EVALSHA")
    created, refused = await store.commit(0, [write(A, events=(event(A),)), write(B)])
    assert (created.verdict, created.stamp.version, proxy.dropped) == ("ok", 1, 1)
    assert (refused.verdict, refused.current.body) == ("stale", b"first")
    assert (await store.read_outbox(0, 5)).events == [event(A)]


@pytest.mark.parametrize(("flavor", "waits"), [("redis", 2), ("valkey", 2), ("redis-7.2", 1)])
async def test_a_repeated_commit_waits_for_the_disk_on_its_own_connection(
    start_redis, flavor, waits
):
    """The first try's WAITAOF goes with its script, except to 7.2, where that would be slow."""
    server = start_redis(RedisServer(flavor, rename_command='CONFIG ""'))
    async with TcpProxy(server.port) as proxy, redis_store(f"redis://{HOST}:{proxy.port}") as store:
        await put(store, B)
        proxy.sent.clear()
        proxy.drop_reply_to(b"EVALSHA")
        await put(store, A)
        assert (proxy.dropped, proxy.sent.count(b"WAITAOF")) == (1, waits)
        assert proxy.sent.rindex(b"WAITAOF") > proxy.sent.rindex(b"EVALSHA")


async def test_a_repeated_claim_takes_nothing_more(store, proxy):
    await store.commit(0, [write(A, due_ms=1), write(B, due_ms=2)])
    proxy.drop_reply_to(b"EVALSHA")
    claimed = await store.claim(0, {"lane": 1}, LONG_MS)
    assert (claimed.records, claimed.next_due_ms, proxy.dropped) == ([await get(store, A)], 2, 1)
    assert await claim_ids(store) == [B]


async def test_a_repeated_request_for_a_permit_takes_one(store, proxy):
    limits = [Limit("psp", interval_us=LONG_MS * 1000, burst=2)]
    proxy.drop_reply_to(b"EVALSHA")
    assert [await store.take_permit(h, limits, 1) == 0 for h in "abc"] == [True, True, False]


@pytest.mark.parametrize("later_calls", [False, True])
async def test_a_first_try_that_arrives_after_its_retry_does_nothing(
    store, proxy, redis_url, namespace, later_calls
):
    proxy.hold_request(b"EVALSHA")
    assert await claim_ids(store) == []
    async with redis_store(redis_url, namespace) as other:
        await put(store if later_calls else other, A, due_ms=1)
    assert (b"superseded" if later_calls else b"ok") in await proxy.deliver_held()
    assert await claim_ids(store) == [A]


async def test_cancelled_calls_mix_up_no_replies_and_leak_no_connections(store):
    for n in range(3 * MAX_LINKS):
        await store.ping()
        call = asyncio.create_task(attempt(store, ident(100 + n), terminal=1, not_after_ms=1))
        await asyncio.sleep(0)
        assert call.cancel()
        await asyncio.wait([call])
        await put(store, ident(n))


async def test_a_frozen_server_is_unavailable_and_then_used_again(own_redis):
    async with redis_store(own_redis.url, redis_timeout=4) as store:
        own_redis.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Unavailable, match="no answer in time"):
            await put(store, A)
        own_redis.process.send_signal(signal.SIGCONT)
        await put(store, B)


async def test_a_listener_is_told_that_it_may_have_missed_signals(store, proxy):
    async with listening(store, "due") as heard:
        await proxy.cut()
        assert await heard() == []
        await put(store, A, due_ms=1)
        assert await heard() == [str(Due(0, 1, "", "lane"))]


async def test_a_quiet_listener_checks_its_connection_and_still_hears(store, proxy, monkeypatch):
    async def pinged_twice():
        return proxy.sent.count(b"PING\r\n") >= 2

    monkeypatch.setattr(servers, "QUIET_S", 0.01)
    async with listening(store, "due") as heard:
        await eventually(pinged_twice)
        await put(store, A, due_ms=1)
        assert await heard() == [str(Due(0, 1, "", "lane"))]
