"""R13: an older copy that comes into a running Redis is noticed before anyone acts on it."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from onceward.errors import StoreLost, Unavailable
from onceward.runtime.engine import Engine
from onceward.store.journal import Duties, JournalStore
from onceward.store.journal.keeper import checkpoint
from onceward.store.journal.protocols import Part
from onceward.store.redis import shard
from tests.store.helpers import LONG_MS, A, B, claim_ids, eventually, ident, opened
from tests.store.journal.test_replaying import on_redis
from tests.store.journal.worlds import HORIZON_S, POLICY, OnRedis, admit, join, lose_and_recover
from tests.support.memory_journal import MemoryLog
from tests.support.redis_server import RedisCluster

pytestmark = pytest.mark.servers
on_one_server = pytest.mark.parametrize("world", [OnRedis], indirect=True)


@pytest.fixture
def always_away(monkeypatch):
    monkeypatch.setattr(shard, "_IN_TOUCH_MS", -1000)


@on_one_server
async def test_a_process_that_was_away_does_not_act_on_an_older_copy(always_away, world):
    busy = await join(world)
    await admit(world.engine, A)
    load = world.server.copy_keys()
    await admit(Engine(busy, POLICY), B)
    await busy.close()
    load()
    with pytest.raises(StoreLost, match="went back"):
        await admit(world.engine, B)
    assert sorted(await claim_ids(await join(world))) == [A, B]


@on_one_server
async def test_a_copy_that_is_loaded_while_a_process_joins_is_noticed(world):
    await admit(world.engine, A)
    load = world.server.copy_keys()
    await admit(world.engine, B)
    await world.store.ping()
    await world.store.close()
    inner = world.inner()
    inspect = inner.inspect

    async def inspect_and_load():
        found = await inspect()
        load()
        return found

    inner.inspect = inspect_and_load
    with pytest.raises(StoreLost, match="went back"):
        await join(world, inner, recovers=False)
    assert sorted(await claim_ids(await join(world))) == [A, B]


@on_one_server
async def test_a_checkpoint_keeps_the_count_of_writes_that_its_maker_had_not_seen(
    world, monkeypatch
):
    monkeypatch.setattr(shard, "_IN_TOUCH_MS", LONG_MS)
    await admit(world.engine, A)
    maker = await join(world)
    load = world.server.copy_keys()
    await admit(world.engine, B)
    await checkpoint(maker, world.own_log, maker._keeper.writer())
    await maker.close()
    await world.store.close()
    load()
    assert sorted(await claim_ids(await join(world))) == [A, B]


@on_one_server
async def test_a_sidecar_with_nothing_to_do_notices_and_recovers(world):
    await admit(world.engine, A)
    load = world.server.copy_keys()
    await admit(world.engine, B)
    await world.store.close()
    duties = Duties(POLICY, "idle", ping_s=0.01)
    async with opened(JournalStore(world.inner(), world.log(), duties, horizon_s=HORIZON_S)):
        load()

        async def has_both():
            return len(world.server.call("KEYS", "*#*")) == 2

        await eventually(has_both)


async def test_in_a_cluster_only_a_copy_closes_the_store_for_those_who_were_away(
    always_away, start_redis
):
    cluster, log = start_redis(RedisCluster(appendonly="no")), MemoryLog()
    ids = [ident(n, n % 16) for n in range(48)]
    async with AsyncExitStack() as stack:
        one, other = [await on_redis(stack, cluster.url, log) for _ in range(2)]
        await asyncio.gather(
            *[admit(it.engine, id) for id in ids[:32] for it in (one, other)],
            one.store.checkpoint(),
        )
        load = cluster.primaries[2].copy_keys()
        await asyncio.gather(*[admit(other.engine, id) for id in ids[32:]])
        await other.store.close()
        assert len(log.parts[Part.MARKERS]) == 1
        await lose_and_recover(one, load)
        assert all(await one.store.load(ids))


@on_one_server
async def test_calls_that_wait_for_the_journal_share_its_failure(always_away, world):
    reads = []

    async def unreachable(part):
        reads.append(part)
        await asyncio.sleep(0.5)
        raise Unavailable("Kafka is down")

    world.own_log.end = unreachable
    calls = [world.inner_store.facts(0, ["x"]) for _ in range(10)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {str(it) for it in errors} == {"Kafka is down"}
    assert reads.count(Part.FRAMES) < 5


@on_one_server
async def test_a_call_is_not_run_again_once_its_reply_may_be_forgotten(always_away, world):
    (only,), end = world.inner_store._shards, world.own_log.end
    only._token_ms, tries = 200, []
    retry = only._retry

    async def slow(part):
        await asyncio.sleep(0.3)
        return await end(part)

    def counted(script, *call, **options):
        tries.append(script)
        return retry(script, *call, **options)

    world.own_log.end, only._retry = slow, counted
    with pytest.raises(Unavailable, match="in time"):
        await world.inner_store.set_fact("f", 0, b"mine")
    assert tries.count(tries[0]) == 1
