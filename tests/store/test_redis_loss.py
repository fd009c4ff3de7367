"""R13: a store that lost acknowledged writes is closed, and one that lost none is not."""

import shutil

import pytest

from onceward.errors import StoreLost, Unavailable
from onceward.settings.redis import RedisSettings
from onceward.store.redis.restorable import RestorableRedis
from tests.store.helpers import A, B, claim_ids, event, get, ident, put, redis_store
from tests.support.redis_server import RedisServer


def take_snapshot(server):
    """Returns a function that restarts the server with the data as it is now."""
    live, saved = server.folder / "appendonlydir", server.folder / "saved"
    shutil.copytree(live, saved)

    def go_back():
        server.kill()
        shutil.rmtree(live)
        shutil.copytree(saved, live)
        server.start()

    return go_back


async def assert_closed_for_all(url):
    with pytest.raises(StoreLost, match=r"Stop every sidecar.*--durability journal"):
        async with redis_store(url):
            pass


@pytest.mark.parametrize("config", [{}, {"rename_command": 'CONFIG ""'}], ids=["always", "waitaof"])
async def test_a_kill_and_restart_is_no_loss(start_redis, config):
    server = start_redis(RedisServer(**config))
    async with redis_store(server.url) as busy, redis_store(server.url) as idle:
        stamp = await put(busy, A, events=(event(A),))
        server.kill()
        with pytest.raises(Unavailable) as caught:
            await put(busy, B)
        assert not isinstance(caught.value, StoreLost)
        for _ in range(2):
            server.restart()
            stamp = await put(busy, A, stamp)
        assert (await get(idle, A)).stamp == stamp
        assert (await idle.read_outbox(0, 5)).events == [event(A)]


@pytest.mark.parametrize(
    "call",
    [
        lambda store: put(store, A),
        lambda store: get(store, A),
        claim_ids,
        lambda store: store.ping(),
        lambda store: store.read_outbox(0, 1),
        lambda store: store.set_fact("rule", 0, b""),
    ],
    ids=["commit", "load", "claim", "ping", "read_outbox", "set_fact"],
)
async def test_flushall_closes_the_store(own_redis, call):
    async with redis_store(own_redis.url) as store:
        await put(store, A)
        own_redis.call("FLUSHALL")
        with pytest.raises(StoreLost, match="its data is gone"):
            await call(store)
    assert own_redis.call("DBSIZE") == 1
    own_redis.restart()
    await assert_closed_for_all(own_redis.url)


async def test_a_newcomer_cannot_hide_a_flush(own_redis):
    async with redis_store(own_redis.url) as old:
        own_redis.call("FLUSHALL")
        async with redis_store(own_redis.url) as new:
            for store in (old, new):
                with pytest.raises(StoreLost, match="replaced"):
                    await put(store, A)


@pytest.mark.parametrize("commits_since", [0, 20])
async def test_an_old_snapshot_is_noticed_however_much_is_written_since(own_redis, commits_since):
    async with redis_store(own_redis.url) as store:
        go_back = take_snapshot(own_redis)
        await put(store, A)
        go_back()
        async with redis_store(own_redis.url) as unaware:
            for n in range(commits_since):
                await put(unaware, ident(100 + n))
            with pytest.raises(StoreLost, match="earlier state"):
                await put(store, A)
            with pytest.raises(StoreLost):
                await unaware.ping()


async def test_a_snapshot_from_before_the_last_restart_is_noticed(own_redis):
    async with redis_store(own_redis.url) as store:
        go_back = take_snapshot(own_redis)
        own_redis.restart()
        await put(store, A)
        go_back()
        with pytest.raises(StoreLost):
            await store.ping()


async def test_a_rollback_without_a_restart_is_noticed(own_redis):
    async with redis_store(own_redis.url) as store:
        (key,) = own_redis.call("KEYS", "*:meta")
        old = own_redis.call("GET", key)
        await put(store, A)
        own_redis.call("SET", key, old)
        with pytest.raises(StoreLost, match="earlier state"):
            await store.ping()


async def test_accepting_a_loss_keeps_what_is_left(own_redis):
    async with redis_store(own_redis.url) as store:
        stamp = await put(store, A, events=(event(A),))
        go_back = take_snapshot(own_redis)
        await put(store, B, events=(event(B),))
        cursor = (await store.read_outbox(0, 5)).cursor
        go_back()
        with pytest.raises(StoreLost, match="onceward reopen --accept-loss"):
            await store.ping()
    closed = RestorableRedis(RedisSettings(redis=own_redis.url), "ns", durability="fsync")
    assert "earlier state" in (await closed.inspect()).problem
    await closed.accept_loss("another")
    await closed.close()
    async with redis_store(own_redis.url) as store:
        await put(store, A, stamp)
        await store.advance_outbox(0, cursor)
        assert (await store.read_outbox(0, 5)).events == [event(A)]
