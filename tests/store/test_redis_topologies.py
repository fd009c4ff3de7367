"""Sentinel and Cluster."""

import pytest

from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.store.protocol import Fact
from onceward.store.redis.store import _set_fact
from tests.store.helpers import (
    A,
    B,
    eventually,
    get,
    ident,
    listening,
    put,
    redis_store,
    use_everything,
)
from tests.support.ports import free_port
from tests.support.redis_server import HOST, RedisCluster, RedisSentinel, wait_until


async def answers_again(store):
    async def answers():
        try:
            await store.ping()
        except StoreLost:
            raise
        except Unavailable:
            return False
        return True

    await eventually(answers)


def catch_up(replica, primary):
    offset = primary.call("INFO", "replication")["master_repl_offset"]
    wait_until(lambda: replica.call("INFO", "replication")["master_repl_offset"] >= offset, "sync")


async def refuses(url, message, **settings):
    with pytest.raises(SetupError, match=message):
        async with redis_store(url, **settings):
            pass


async def test_a_sentinel_failover_that_loses_nothing_is_followed(start_redis, tmp_path):
    group = start_redis(RedisSentinel(sentinel_password="watch"))
    (file := tmp_path / "password").write_text("watch")
    settings = {"durability": "none", "redis_sentinel_password_file": file}
    await refuses(group.url, "--durability journal")
    await refuses(group.url, "--redis-sentinel-password-file", durability="none")
    await refuses(group.url + "x", "monitors no service", **settings)
    await refuses(f"redis://:watch@{HOST}:{group.sentinel.port}", "is a Sentinel")
    url = group.url.replace("://", f"://{HOST}:{free_port()},")
    async with redis_store(url, **settings) as store, listening(store, "facts") as heard:
        stamp = await put(store, A)
        catch_up(group.replica, group.primary)
        group.fail_over()
        assert await heard() == []
        await answers_again(store)
        await put(store, A, stamp)
        await use_everything(store, B)


async def test_a_promoted_replica_that_lacks_a_write_closes_the_store(start_redis):
    group = start_redis(RedisSentinel())
    async with redis_store(group.url, durability="none") as store:
        catch_up(group.replica, group.primary)
        group.cut_replication()
        await put(store, A)
        group.fail_over()
        with pytest.raises(StoreLost, match="earlier state"):
            await answers_again(store)


async def test_a_cluster_with_replicas_is_refused_under_fsync_but_its_failover_is_followed(
    start_redis,
):
    cluster = start_redis(RedisCluster(replicas=True))
    await refuses(cluster.url, "--durability journal")
    async with redis_store(cluster.url, durability="none") as store:
        stamp = await put(store, A)
        catch_up(cluster.replicas[0], cluster.primaries[0])
        cluster.primaries[0].kill()
        await answers_again(store)
        await put(store, A, stamp)


async def test_a_cluster_is_found_from_one_node_and_shared_evenly(redis_cluster, namespace):
    async with redis_store(redis_cluster.nodes[1].url, namespace) as store:
        assert store.shards == 16
    shards = [len(node.call("KEYS", f"ow:{namespace}:*:meta")) for node in redis_cluster.nodes]
    assert sorted(shards) == [5, 5, 6]


async def test_a_cluster_node_killed_under_fsync_stops_only_its_shards_until_it_is_back(
    start_redis,
):
    cluster = start_redis(RedisCluster(cluster_require_full_coverage="no"))
    async with redis_store(cluster.nodes[0].url) as store:
        stamp = await put(store, A)
        cluster.nodes[0].kill()
        with pytest.raises(Unavailable):
            await put(store, A, stamp)
        await put(store, ident(1, slot=15))
        cluster.nodes[0].start()
        await answers_again(store)
        await put(store, A, stamp)


async def test_a_url_of_the_wrong_kind_is_refused(redis_cluster, redis_url):
    await refuses(redis_url.replace("redis:", "redis+cluster:"), "not a Cluster")
    await refuses(redis_cluster.nodes[0].url + "/1", "only database 0")
    sentinel_url = redis_url.replace("redis:", "redis+sentinel:") + "/main"
    await refuses(sentinel_url, "not a Sentinel", durability="none")


@pytest.mark.parametrize("lost", [0, 2])
async def test_a_newcomer_notices_that_one_node_lost_its_shards(redis_cluster, namespace, lost):
    async with redis_store(redis_cluster.url, namespace):
        pass
    node = redis_cluster.nodes[lost]
    for key in node.call("KEYS", f"ow:{namespace}:*"):
        node.call("DEL", key)
    with pytest.raises(StoreLost):
        async with redis_store(redis_cluster.url, namespace):
            pass


async def test_a_fact_whose_setter_died_is_copied_by_the_next_caller(redis_cluster, namespace):
    async with redis_store(redis_cluster.url, namespace) as store:
        fact = Fact(1, b"first")
        await _set_fact(store._shards[0], "rule", fact, copy=False)
        assert await store.facts(15, ["rule"]) == [Fact()]
        assert await store.set_fact("rule", 0, b"second") == (False, fact)
        assert await store.facts(15, ["rule"]) == [fact]


async def test_a_shard_is_unavailable_while_its_slot_moves_and_whole_afterwards(start_redis):
    cluster = start_redis(RedisCluster())
    source, target, _ = cluster.nodes
    source_id, target_id = (node.call("CLUSTER", "MYID") for node in (source, target))
    async with redis_store(cluster.url) as store:
        stamp = await put(store, A)
        (record,) = source.call("KEYS", "*#*")
        slot = source.call("CLUSTER", "KEYSLOT", record)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        migrate = ("MIGRATE", HOST, target.port, "", 0, 60_000, "KEYS")
        source.call(*migrate, record)
        with pytest.raises(Unavailable):
            await put(store, A)
        await put(store, ident(1, slot=1))
        source.call(*migrate, *source.call("CLUSTER", "GETKEYSINSLOT", slot, 100))
        for node in (target, source):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        await answers_again(store)
        assert (await get(store, A)).stamp == stamp
