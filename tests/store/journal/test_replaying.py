"""A store that still has data gets only what it lacks, and a journal that is behind is refused."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaProducer

from onceward.core import indexes
from onceward.core.history import history_of
from onceward.core.record import Step, Terms
from onceward.core.rules import endings
from onceward.core.states import State
from onceward.errors import BadInput, SetupError, StoreLost, Unavailable
from onceward.runtime.engine import Engine
from onceward.settings.model import Settings
from onceward.store.journal import copies, keeper
from onceward.store.journal.frames import Frame, encode, new_tag, record_entry
from onceward.store.journal.protocols import Part
from onceward.store.protocol import Fact, Verdict
from onceward.store.redis.restorable import RestorableRedis
from tests.store.helpers import LONG_MS, A, B, C, D, attempt, claim_ids, eventually, get, ident
from tests.store.journal.worlds import (
    POLICY,
    InMemory,
    OnRedis,
    OnServers,
    admit,
    cancel,
    join,
    lose_and_recover,
    outbox,
    relay,
    shorten,
)
from tests.support.memory_journal import MemoryLog, MemoryPublisher
from tests.support.redis_server import RedisCluster, RedisSentinel, RedisServer, wait_until

E = ident(5)
in_both = pytest.mark.parametrize(
    "world", [InMemory, pytest.param(OnRedis, marks=pytest.mark.servers)], indirect=True
)


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    """A recovery that fails is tried again when its lease has run out."""
    monkeypatch.setattr(keeper, "_LEASE_MS", 200)


def sends(name="pay", request=b"{}"):
    return lambda change: change.put(Step(name, "pay", "psp", Terms(1, 1), request))


def parks(change):
    change.park(State.PENDING, None)


async def was_restored(world, id):
    return "recovered" in [it.what for it in history_of(await world.engine.record(id))]


@in_both
async def test_what_the_copy_lacks_is_put_back_and_the_rest_is_left_alone(world):
    engine, store = world.engine, world.store
    await store.set_fact("rule", 0, b"one")
    for id in (A, B, D):
        await admit(engine, id)
    await admit(engine, C, consequence="low")
    await engine.submit(D, sends("first", b"1" * 9000))
    untouched, go_back = await get(store, A), world.copy()
    await store.set_fact("rule", 1, b"two")
    await admit(engine, E)
    await engine.submit(D, sends("second", b"2" * 9000))
    for id in (B, C):
        await cancel(engine, id)
        await engine.submit(id, endings.retire)
    unpublished = await outbox(world)
    await lose_and_recover(world, go_back)

    assert await get(store, A) == untouched
    assert (await get(store, B)).tombstone
    assert await get(store, C) is None
    assert [it.request[:1] for it in (await engine.record(D)).steps] == [b"1", b"2"]
    assert await store.facts(0, ["rule"]) == [Fact(2, b"two")]
    assert await outbox(world) == unpublished
    assert await store.count([indexes.by_state(State.PENDING, "pay")]) == [3]
    assert (await store.depth(["lane"])).due == {"lane": 3}
    assert sorted(await claim_ids(store)) == [A, D, E]


@in_both
async def test_a_lease_does_not_outlive_a_restart_that_lost_nothing(world):
    await admit(world.engine, A, take=True)
    await admit(world.engine, B)
    stamp = (await get(world.store, A)).stamp
    await lose_and_recover(world, world.copy())
    assert await world.store.renew(0, [(A, "lane", stamp)], LONG_MS) == [False]
    assert (await attempt(world.store, A, stamp, needs_lease=True)).verdict is Verdict.NO_LEASE
    (claimed,) = (await world.store.claim(0, {"lane": 9}, LONG_MS)).records
    assert (claimed.id, claimed.stamp.epoch) == (B, stamp.epoch + 1)


@in_both
async def test_a_queue_goes_on_past_endings_that_the_copy_lacks(world):
    engine = world.engine
    for id in (A, B, C, D):
        await admit(engine, id, ordered=True)
    for id in (B, C, D):
        await engine.submit(id, parks)
    waiting, go_back = await get(world.store, C), world.copy()
    await cancel(engine, A)
    await cancel(engine, B)
    await engine.submit(B, endings.retire)
    await admit(engine, E, ordered=True)
    await engine.submit(E, parks)
    await lose_and_recover(world, go_back)
    assert (await attempt(world.store, C, waiting.stamp)).verdict is Verdict.STALE
    for head in (C, D, E):
        assert await claim_ids(world.store) == [head]
        await cancel(engine, head)


@in_both
async def test_an_action_whose_ending_both_lack_sends_nothing_after_its_successor(world):
    for id in (A, B, C):
        await admit(world.engine, id, ordered=True)
    await world.store.ping()
    go_back = world.copy()
    await cancel(world.unjournaled, A)
    await world.engine.submit(B, sends())
    await lose_and_recover(world, go_back)
    stops = [record.stop for record in await world.engine.records([A, B, C])]
    assert [stop and stop.state for stop in stops] == [State.SUPERSEDED, None, None]


@in_both
async def test_each_receipt_is_published_once_with_its_bytes(world):
    for id in (A, B, C):
        await admit(world.engine, id)
    await cancel(world.engine, A)
    await relay(world)
    await cancel(world.engine, B)
    await world.store.ping()  # The anchor passes the mark of A's receipt.
    go_back = world.copy()
    await cancel(world.engine, C)
    for id in (A, B):
        await admit(world.engine, id)
    unpublished = (await outbox(world))[1:]
    await lose_and_recover(world, go_back)
    assert await outbox(world) == unpublished
    await lose_and_recover(world, world.copy())
    assert await outbox(world) == unpublished


@in_both
async def test_a_late_entry_does_not_bring_back_a_deleted_action(world):
    await admit(world.engine, A, consequence="low")
    late = encode(Frame(1, [record_entry(await get(world.store, A), 0)]))
    await cancel(world.engine, A)
    await world.engine.submit(A, endings.retire)
    await admit(world.engine, B)
    await world.store.ping()
    await world.own_log.append(Part.FRAMES, [late])
    await lose_and_recover(world, world.copy())
    assert await claim_ids(world.store) == [B]


@pytest.mark.parametrize("missed", ["a checkpoint", "an epoch"])
@in_both
async def test_a_copy_that_is_too_old_is_rebuilt_whole(world, missed):
    await admit(world.engine, A)
    await admit(world.unjournaled, B)
    go_back = world.copy()
    await (shorten(world) if missed == "a checkpoint" else lose_and_recover(world))
    await admit(world.engine, C)
    await lose_and_recover(world, go_back)
    assert sorted(await claim_ids(world.store)) == [A, C]


@pytest.mark.parametrize("since", ["a write", "a checkpoint"])
@pytest.mark.parametrize("world", [OnServers], indirect=True)
@pytest.mark.servers
async def test_a_new_process_notices_a_copy_that_was_loaded_without_a_restart(world, since):
    redis = world.server.call
    await admit(world.engine, A)
    copy = {key: redis("DUMP", key) for key in redis("KEYS", "*")}
    await admit(world.engine, B)
    if since == "a checkpoint":
        await shorten(world)
    await world.store.close()
    redis("FLUSHALL")
    for key, value in copy.items():
        redis("RESTORE", key, 0, value)
    with pytest.raises(StoreLost, match="went back"):
        await join(world, recovers=False)
    assert sorted(await claim_ids(await join(world))) == [A, B]


@pytest.mark.parametrize("world", [OnServers], indirect=True)
@pytest.mark.servers
async def test_a_new_process_joins_a_whole_store_past_an_open_publication(world):
    await admit(world.engine, A)
    await world.own_log.append(Part.FRAMES, [b"not a frame"])
    relay = AIOKafkaProducer(bootstrap_servers=world.settings.kafka, transactional_id=new_tag())
    async with relay, relay.transaction():
        await relay.send_and_wait(world.settings.topics.journal, encode(Frame(0)), partition=0)
        assert await claim_ids(await join(world, recovers=False)) == [A]


@in_both
async def test_a_copy_that_is_newer_than_a_checkpoint_is_kept(world):
    await admit(world.engine, A)
    await shorten(world)
    for _ in range(2):  # The second restart follows a recovery at once.
        await lose_and_recover(world, world.copy())
        assert not await was_restored(world, A)


@in_both
async def test_a_void_frame_stays_void_behind_an_anchor_in_a_checkpoint(world):
    await admit(world.unjournaled, A)
    void = encode(Frame(1, [record_entry(await get(world.inner_store, A), 0)]))
    await lose_and_recover(world)
    await admit(world.engine, B)
    await world.store._keeper.writer().append([Frame(2, copied=True)])
    await world.store.ping()
    await world.own_log.append(Part.FRAMES, [void])
    await lose_and_recover(world, world.copy())
    assert await claim_ids(world.store) == [B]


@pytest.mark.parametrize("calls", range(1, 6))
@in_both
async def test_a_replay_that_stops_after_any_write_is_finished_by_the_next(world, calls):
    engine, inner = world.engine, world.inner_store
    for id in (A, B, C):
        await admit(engine, id, ordered=True)
    await engine.submit(C, parks)
    await admit(engine, D, consequence="low")
    await admit(engine, E)
    go_back = world.copy()
    for id in (A, D):
        await cancel(engine, id)
    await engine.submit(D, endings.retire)
    await engine.submit(B, sends())
    unpublished, left = await outbox(world), [calls]
    await world.store.set_fact("rule", 0, b"one")

    def stopping(real):
        async def call(*arguments, **options):
            result = await real(*arguments, **options)
            left[0] -= 1
            if not left[0]:
                raise Unavailable("it stops here")
            return result

        return call

    inner.resume, inner.restore = stopping(inner.resume), stopping(inner.restore)
    await lose_and_recover(world, go_back)
    assert left[0] < 0
    assert await outbox(world) == unpublished
    assert (await engine.record(B)).steps
    assert sorted(await claim_ids(world.store)) == [B, E]
    assert not await was_restored(world, E)


@in_both
async def test_a_damaged_record_in_the_way_of_a_replay_is_mended_by_a_rebuild(world):
    await admit(world.engine, A)
    good = await get(world.store, A)
    await attempt(world.inner_store, A, good.stamp, body=b"damaged")
    go_back = world.copy()
    newer = record_entry(good, 0)
    newer.version += 2
    await world.own_log.append(Part.FRAMES, [encode(Frame(1, [newer]))])
    await lose_and_recover(world, go_back)
    assert await was_restored(world, A)


@pytest.mark.parametrize("refilled", [0, 30])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_journal_that_is_behind_is_refused_and_changes_nothing(
    start_redis, restarts, refilled
):
    server, log = start_redis(RedisServer(appendonly="no")), MemoryLog()
    async with AsyncExitStack() as stack:
        world = await on_redis(stack, server.url, log)
        for id in (A, B, C):
            await admit(world.engine, id)
        await world.store.ping()
        await world.store.close()
        log.parts[Part.FRAMES][-1:] = [encode(Frame(1))] * refilled
        if restarts:
            server.copy()()
        before = {key: server.call("DUMP", key) for key in server.call("KEYS", "*")}
        with pytest.raises(SetupError, match=r"behind the store.*reopen --accept-loss"):
            await on_redis(stack, server.url, log)
        assert {key: server.call("DUMP", key) for key in server.call("KEYS", "*")} == before
        assert len(log.parts[Part.MARKERS]) == 1


class CountingLog(MemoryLog):
    frames_read = 0

    async def read(self, part, *stretch):
        async for page in super().read(part, *stretch):
            self.frames_read += len(page) * (part is Part.FRAMES)
            yield page


async def on_redis(stack, url, log, namespace="ns"):
    inner = RestorableRedis(Settings(redis=url), namespace, durability="journal")
    world = SimpleNamespace(stack=stack, inner_store=inner)
    world.store = await join(world, inner, log)
    world.engine = Engine(world.store, POLICY)
    return world


def restart(start_redis):
    server = start_redis(RedisServer(appendonly="no"))
    return server.url, lambda: server.call("SAVE"), server.restart


def failover(url, primary, replica, promote):
    def lag():
        offset = primary.call("INFO", "replication")["master_repl_offset"]
        wait_until(
            lambda: replica.call("INFO", "replication")["slave_repl_offset"] >= offset,
            "the replica",
        )
        primary.call("ACL", "SETUSER", "default", "-psync", "-sync")
        primary.call("CLIENT", "KILL", "TYPE", "replica")

    def fail_over():
        primary.kill()
        promote()
        wait_until(lambda: replica.call("ROLE")[0] == b"master", "the replica's promotion")

    return url, lag, fail_over


def sentinel(start_redis):
    it = start_redis(RedisSentinel(appendonly="no"))
    return failover(it.url, it.primary, it.replica, it.fail_over)


def cluster(start_redis):
    it = start_redis(RedisCluster(replicas=True, appendonly="no"))
    replica = it.replicas[0]
    return failover(
        it.url, it.primaries[0], replica, lambda: replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
    )


@pytest.mark.parametrize("servers", [restart, sentinel, cluster])
async def test_a_recovery_reads_and_writes_as_much_at_ten_times_the_actions(start_redis, servers):
    url, lag, fail = servers(start_redis)
    lost = [ident(10_000 + n) for n in range(5)]

    def count(world, name):
        real = getattr(world.inner_store, name)

        async def call(records=(), *more, **options):
            world.costs[name] = world.costs.get(name, 0) + len(records)
            return await real(records, *more, **options)

        setattr(world.inner_store, name, call)

    async with AsyncExitStack() as stack:
        worlds = []
        for size in (64, 640):
            world = await on_redis(stack, url, log := CountingLog(), f"ns{size}")
            world.log, world.size, world.costs = log, size, {}
            for first in range(0, size, 32):
                await asyncio.gather(
                    *[admit(world.engine, ident(n, n % 16)) for n in range(first, first + 32)]
                )
            await admit(world.engine, ident(9999))
            await world.store.ping()
            worlds.append(world)
        lag()
        for world in worlds:
            for id in lost:
                await admit(world.engine, id)
            world.log.frames_read = 0
            count(world, "held")
            count(world, "restore")
        fail()
        for world in worlds:

            async def total(store=world.store):
                try:
                    return await store.count([indexes.by_state(State.PENDING, "pay")])
                except Unavailable:
                    return None

            assert await eventually(total) == [world.size + 1 + len(lost)]
            assert world.costs == {"held": 11, "restore": len(lost)}
            assert world.log.frames_read == len(lost) + 2


async def test_one_changed_record_is_reason_for_a_checkpoint_and_idleness_is_not(start_redis):
    server, log = start_redis(RedisServer(appendonly="no")), MemoryLog()
    async with AsyncExitStack() as stack:
        world = await on_redis(stack, server.url, log)
        await admit(world.engine, A)
        assert await world.store.checkpoint()
        writer, start = world.store._keeper.writer(), log.start
        if_due = partial(keeper.checkpoint_if_due, world.store, log, writer, "me", 0.001)
        assert await keeper._is_idle_since(log, await log.end(Part.FRAMES) - 1)
        await admit(world.engine, A)
        await eventually(if_due)
        assert log.start > start


async def test_checkpoints_go_on_in_a_new_topic_that_is_shorter_than_the_old(
    start_redis, monkeypatch
):
    monkeypatch.setattr(copies, "HORIZON_S", 0)
    server, log = start_redis(RedisServer(appendonly="no")), MemoryLog()
    async with AsyncExitStack() as stack:
        world = await on_redis(stack, server.url, MemoryLog())
        for _ in range(50):
            await admit(world.engine, A)
        assert await world.store.checkpoint()
        await world.store.close()
        await copies.refill(world.inner_store, log, "me")
        await world.inner_store.close()

        world = await on_redis(stack, server.url, log)
        for _ in range(20):
            await admit(world.engine, A)
        writer = world.store._keeper.writer()
        await eventually(lambda: keeper.checkpoint_if_due(world.store, log, writer, "me", 0.001))
        assert log.start > 20


@pytest.mark.parametrize("loss", ["topic", "start"])
async def test_the_store_refills_a_journal_that_lost_records(start_redis, monkeypatch, loss):
    monkeypatch.setattr(copies, "HORIZON_S", 0)
    server, log = start_redis(RedisServer(appendonly="no")), MemoryLog()
    async with AsyncExitStack() as stack:
        world = await on_redis(stack, server.url, log)
        world.publisher = lambda: MemoryPublisher(log)
        await world.store.set_fact("rule", 0, b"one")
        for id in (A, B, C, D):
            await admit(world.engine, id)
        for id in (A, B):
            await cancel(world.engine, id)
        await relay(world)
        await world.store.advance_outbox(0, log.cursors[0])
        await world.engine.submit(A, endings.retire)
        await cancel(world.engine, C)
        unpublished = await outbox(world)
        with pytest.raises(BadInput, match="has lost nothing"):
            await copies.refill(world.inner_store, log, "me")
        await world.store.close()
        if loss == "topic":
            log = MemoryLog()
        else:
            await log.drop_frames_before(5)
        await copies.refill(world.inner_store, log, "me")
        await world.inner_store.close()

        world = await on_redis(stack, server.url, log)
        await lose_and_recover(world, lambda: server.call("FLUSHALL"))
        assert await outbox(world) == unpublished
        assert (await get(world.store, A)).tombstone
        assert await claim_ids(world.store) == [D]
        assert await world.store.facts(0, ["rule"]) == [Fact(1, b"one")]
