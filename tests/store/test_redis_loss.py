"""R13: a store that lost acknowledged writes is closed, and one that lost none is not."""

import pytest

from onceward.errors import StoreLost, Unavailable
from onceward.settings.redis import RedisSettings
from onceward.store.redis.restorable import RestorableRedis
from tests.store.helpers import A, B, claim_ids, event, get, ident, listening, put, redis_store
from tests.support.redis_server import RedisServer, wait_until
from tests.support.tcp_proxy import SwitchingProxy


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
        go_back = own_redis.copy()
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
        go_back = own_redis.copy()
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
        go_back = own_redis.copy()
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


async def with_marks(url, cursors):
    async def read_cursor(shard):
        return cursors[-1]

    store = RestorableRedis(RedisSettings(redis=url), "ns", durability="fsync")
    store.check_marks(read_cursor)
    await store.open()
    return store


async def test_a_change_without_events_asks_once_for_a_mark(own_redis):
    async with redis_store(own_redis.url) as store, listening(store, "outbox") as heard:
        async with redis_store(own_redis.url) as relay:
            assert not (await relay.read_outbox(0, 5)).unmarked
        await put(store, A)
        assert await heard() == ["mark 0"]
        first = await store.read_outbox(0, 5)
        await store.set_fact("rule", 0, b"")
        await store.advance_outbox(0, first.cursor)
        second = await store.read_outbox(0, 5)
        await store.advance_outbox(0, second.cursor)
        assert first.unmarked and second.unmarked
        assert not (await store.read_outbox(0, 5)).unmarked
    assert (
        own_redis.call("INFO", "commandstats")["cmdstat_publish"]["calls"] == 2
    )  # And the fact's.


async def test_a_running_sidecar_that_saw_less_than_the_mark_notices_an_older_copy(own_redis):
    cursors = [None]
    idle = await with_marks(own_redis.url, cursors)
    try:
        async with redis_store(own_redis.url) as busy:
            go_back = own_redis.copy()
            await put(busy, A)
            cursors.append((await busy.read_outbox(0, 5)).cursor)
        own_redis.restart()
        await idle.facts(0, [])
        assert await get(idle, A)
        go_back()
        with pytest.raises(StoreLost, match="older copy"):
            await put(idle, A)
    finally:
        await idle.close()


@pytest.mark.parametrize("info_in_scripts", [True, False])
async def test_a_proxy_that_moves_to_a_replica_and_keeps_its_connections(
    start_redis, info_in_scripts
):
    config = {} if info_in_scripts else {"rename_command": "INFO XNFO"}
    primary = start_redis(RedisServer(repl_diskless_sync_delay=0, **config))
    replica = start_redis(RedisServer(replicaof=f"127.0.0.1 {primary.port}", **config))
    async with SwitchingProxy(primary.port) as proxy:
        if not info_in_scripts:
            proxy.rewrite = lambda it: it.replace(b"\r\nINFO\r\n", b"\r\nXNFO\r\n")
        url = f"redis://127.0.0.1:{proxy.port}"
        async with redis_store(url) as writer, redis_store(url) as reader:
            primary.call("SET", "copied", 1)
            wait_until(lambda: replica.call("GET", "copied"), "the replica")
            replica.call("REPLICAOF", "NO", "ONE")
            await put(writer, A)
            proxy.target_port = replica.port
            with pytest.raises(StoreLost, match="a replica has taken the place"):
                await get(reader, A)
