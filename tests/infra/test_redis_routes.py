"""Finding the primary when the first server that is asked answers, but knows no better."""

from tests.store.helpers import A, put, redis_store
from tests.support.ports import free_port
from tests.support.redis_server import HOST, RedisServer


async def test_a_cluster_node_that_lost_its_slots_is_passed_over(
    redis_cluster, start_redis, namespace
):
    blank = start_redis(RedisServer(cluster_enabled="yes", cluster_port=free_port()))
    url = redis_cluster.url.replace("://", f"://{HOST}:{blank.port},")
    async with redis_store(url, namespace) as store:
        await put(store, A)


async def test_a_sentinel_that_missed_a_failover_is_passed_over(own_redis, start_redis):
    sentinels = [
        start_redis(RedisServer(arguments=["--sentinel"], lines=[f"sentinel monitor s {at} 2"]))
        for at in (f"{HOST} {free_port()}", f"{HOST} {own_redis.port}")
    ]
    url = f"redis+sentinel://{','.join(f'{HOST}:{it.port}' for it in sentinels)}/s"
    async with redis_store(url, durability="none") as store:
        await put(store, A)
