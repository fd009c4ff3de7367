"""What a recovery puts back, on real Redis and Kafka and on the simulator's stand-ins alike."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import pytest

from onceward.core import indexes
from onceward.core.history import history_of
from onceward.core.identity import KeyRule
from onceward.core.policy import Policy
from onceward.core.record import Release, Standing, Step, Terms
from onceward.core.rules import admission, endings
from onceward.core.states import State
from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.runtime.engine import Engine
from onceward.settings.model import Settings
from onceward.store.journal import Duties, JournalStore
from onceward.store.journal.checkpoint import checkpoint
from onceward.store.journal.frames import Frame, encode, stored_entry
from onceward.store.journal.protocols import Part
from onceward.store.protocol import Fact
from onceward.store.redis.restorable import RestorableRedis
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.journal import KafkaLog, MarkingPublisher
from tests.store.helpers import LONG_MS, PATIENCE_S, A, B, C, D, claim_ids, eventually, get, opened
from tests.store.test_redis_setups import SECRET, documented_acl
from tests.support.memory_journal import MemoryClient, MemoryLog, MemoryPublisher, MemoryServer
from tests.support.redis_server import RedisServer

POLICY = Policy(namespace="ns", where="test", lease_ms=LONG_MS, retention_ms=0)
HORIZON_S = 0.05


class InMemory:
    async def start(self, request):
        self.server, self._log = await MemoryServer().open(), MemoryLog()

    def inner(self):
        return MemoryClient(self.server)

    def log(self):
        return self._log

    def publisher(self):
        return MemoryPublisher(self._log)

    def lose(self):
        self.server.lose()


class OnServers:
    async def start(self, request):
        fixture = request.getfixturevalue
        self.server = fixture("start_redis")(RedisServer(appendonly="no"))
        self.settings = Settings(
            redis=self.server.url,
            kafka=fixture("kafka"),
            namespace=fixture("namespace"),
            kafka_partitions=1,
            redis_timeout=PATIENCE_S,
        )
        topics = self.settings.topics
        await ensure_topics(self.settings, [topics.journal, topics.outbox])

    def inner(self):
        return RestorableRedis(self.settings, self.settings.namespace, durability="journal")

    def log(self):
        return KafkaLog(self.settings)

    def publisher(self):
        return MarkingPublisher(self.settings, 0)

    def lose(self):
        self.server.call("FLUSHALL")


@pytest.fixture(params=[InMemory, pytest.param(OnServers, marks=pytest.mark.servers)])
async def world(request):
    world = request.param()
    await world.start(request)
    async with AsyncExitStack() as world.stack:
        world.inner_store, world.own_log = world.inner(), world.log()
        world.store = await join(world, world.inner_store, world.own_log)
        world.engine = Engine(world.store, POLICY)
        world.unjournaled = Engine(world.inner_store, POLICY)
        """As a process that dies between the store's answer and the journal's."""
        yield world


async def join(world, inner=None, log=None, *, recovers=True):
    duties = Duties(POLICY, f"holder-{id(inner)}") if recovers else None
    store = JournalStore(inner or world.inner(), log or world.log(), duties, horizon_s=HORIZON_S)
    return await world.stack.enter_async_context(opened(store))


async def lose_and_recover(world):
    world.lose()
    with pytest.raises(StoreLost):
        await world.store.ping()

    async def is_open():
        with suppress(Unavailable):
            return await world.store.ping() is None

    await eventually(is_open)


async def admit(engine, action_id, *, take=False, **rule):
    rule = KeyRule(type="pay", **rule)
    proposal = admission.Proposal(
        rule=rule,
        key=action_id,
        scope="customer",
        lane="lane",
        payload=b"{}",
        fingerprint=b"f" * 16,
        field_marks=b"",
        proposer="test",
    )
    delivery = admission.Delivery("test", "test", "1")
    answer, _ = await engine.submit(
        action_id, lambda c: admission.admit(c, proposal, delivery, take)
    )
    return answer


async def cancel(engine, action_id):
    await engine.submit(action_id, lambda change: endings.end(change, State.CANCELED))


async def relay(world):
    """Publish the outbox, without recording that in the store."""
    publisher = world.publisher()
    world.stack.push_async_callback(publisher.close)
    await publisher.open()
    batch = await world.store.read_outbox(0, 100)
    await publisher.publish(batch.events, batch.cursor)
    return batch.events


async def outbox(world):
    return (await world.store.read_outbox(0, 100)).events


async def shorten(world):
    await checkpoint(world.own_log, world.store._keeper.writer())


@pytest.mark.parametrize("checkpoints", [0, 2])
async def test_records_facts_tombstones_and_indexes_come_back(world, checkpoints):
    engine, store = world.engine, world.store
    await store.set_fact("rule", 0, b"one")
    await store.set_fact("rule", 1, b"two")
    await admit(engine, A)
    await admit(engine, B)
    await admit(engine, C, consequence="low")
    for action_id in (B, C):
        await cancel(engine, action_id)
        await engine.submit(action_id, endings.retire)
    for _ in range(checkpoints):
        await shorten(world)
    await lose_and_recover(world)

    assert await store.facts(0, ["rule"]) == [Fact(2, b"two")]
    assert await store.count([indexes.by_state(State.PENDING, "pay")]) == [1]
    assert [it.id for it in await store.scan(indexes.by_scope("customer"), limit=9)] == [A]
    assert await claim_ids(store) == [A]
    assert (await get(store, B)).tombstone
    assert await admit(engine, B) is admission.Answer.DUPLICATE
    assert await get(store, C) is None


async def test_an_id_that_was_deleted_and_used_again_comes_back_as_its_new_action(world):
    await admit(world.engine, A, consequence="low")
    await cancel(world.engine, A)
    await relay(world)
    await world.engine.submit(A, endings.retire)
    await asyncio.sleep(0.005)  # A real retention is a second or more.
    await admit(world.engine, A, consequence="low")
    await lose_and_recover(world)
    assert (await world.engine.record(A)).state is State.PENDING


async def test_leases_and_releases_are_voided_and_the_history_says_so(world):
    def release(change):
        change.record.release = Release(1, 0, "step", Standing("", {}), "gate", 0, 2**50)

    await admit(world.engine, A, take=True)
    _, before = await world.engine.submit(A, release)
    await lose_and_recover(world)
    after = await world.engine.record(A)
    assert (after.state, after.release) == (State.RUNNING, None)
    assert after.fence > before.fence
    assert [it.what for it in history_of(after)][-2:] == ["recovered", "release_voided"]
    assert await world.store.renew(0, [(A, "lane", before.stamp)], LONG_MS) == [False]
    assert await claim_ids(world.store) == [A]


async def test_a_queue_comes_back_in_its_order(world):
    engine = world.engine
    for action_id in (D, C, B):
        await admit(engine, action_id, ordered=True)
    for action_id in (C, B):
        await engine.submit(action_id, lambda change: change.park(State.PENDING, None))
    await cancel(engine, D)
    await lose_and_recover(world)
    await admit(engine, A, ordered=True)
    await engine.submit(A, lambda change: change.park(State.PENDING, None))
    for head in (C, B, A):
        assert await claim_ids(world.store) == [head]
        assert not (await get(world.store, head)).stamp.waiting
        await cancel(engine, head)


async def test_an_action_whose_ending_was_lost_sends_nothing_after_its_successor(world):
    for action_id in (A, B, C):
        await admit(world.engine, action_id, ordered=True)
    await cancel(world.unjournaled, A)
    await world.engine.submit(B, lambda it: it.put(Step("pay", "pay", "psp", Terms(1, 1), b"{}")))
    await lose_and_recover(world)
    stops = [record.stop for record in await world.engine.records([A, B, C])]
    assert [stop and stop.state for stop in stops] == [State.SUPERSEDED, None, None]


@pytest.mark.parametrize("checkpoints", [0, 3])
async def test_only_the_unpublished_receipt_is_published_again_with_its_bytes(world, checkpoints):
    for action_id in (A, B):
        await admit(world.engine, action_id)
    await cancel(world.engine, A)
    assert [event.action_id for event in await relay(world)] == [A]
    await cancel(world.engine, B)
    unpublished = (await outbox(world))[1:]
    await admit(world.engine, B)  # A later delivery must not change the receipt.
    for _ in range(checkpoints):
        await shorten(world)
    for _ in range(2):
        await lose_and_recover(world)
        assert await outbox(world) == unpublished


async def test_an_ending_that_only_the_relay_saw_is_not_forgotten(world):
    await admit(world.engine, A)
    await cancel(world.unjournaled, A)
    await relay(world)
    await lose_and_recover(world)
    assert (await world.engine.record(A)).state is State.CANCELED
    assert await outbox(world) == []


@pytest.mark.parametrize("seen_by", ["a read", "a failed guard"])
async def test_an_ending_that_was_only_read_keeps_its_receipt_and_compensation(world, seen_by):
    def apply_and_cancel(change):
        change.put(Step("pay", "pay", "psp", Terms(1, 1, undo=True), b"{}", matches=1))
        endings.end(change, State.CANCELED)

    await admit(world.engine, A)
    await world.unjournaled.submit(A, apply_and_cancel)
    await (world.engine.record(A) if seen_by == "a read" else admit(world.engine, A))
    await lose_and_recover(world)
    ((_, compensation),) = (await world.engine.record(A)).links
    assert await claim_ids(world.store) == [compensation]
    (receipt,) = await outbox(world)
    assert json.loads(receipt.value)["data"]["state"] == "canceled"


async def test_a_relay_from_before_the_loss_is_fenced(world):
    await admit(world.engine, A)
    await cancel(world.engine, A)
    publisher = world.publisher()
    world.stack.push_async_callback(publisher.close)
    await publisher.open()
    batch = await world.store.read_outbox(0, 100)
    await lose_and_recover(world)
    with pytest.raises(Unavailable):
        await publisher.publish(batch.events, batch.cursor)
    assert await outbox(world) == batch.events


async def test_an_entry_of_an_old_epoch_that_arrives_after_its_recovery_is_void(world):
    await admit(world.unjournaled, A)
    late = encode(Frame(1, [stored_entry(await get(world.inner_store, A))]))
    await lose_and_recover(world)
    await world.own_log.append(Part.FRAMES, [late])
    await lose_and_recover(world)
    assert await get(world.store, A) is None


async def test_a_checkpoint_leaves_one_copy_of_each_record(world):
    for _ in range(30):
        await admit(world.engine, A)
    await shorten(world)
    log = world.own_log
    left = [it async for page in log.read(Part.FRAMES, await log.end(Part.FRAMES)) for it in page]
    assert len(left) == 3


async def test_a_journal_that_lost_its_start_is_refused_and_the_store_is_not_emptied(world):
    await admit(world.engine, A)
    await admit(world.engine, B)
    await world.own_log.drop_frames_before(2)
    await world.store.close()
    world.lose()
    with pytest.raises(SetupError, match="discarded records"):
        await join(world)


async def test_a_command_waits_for_a_sidecar_to_recover_the_store(world):
    await world.store.close()
    world.lose()
    with pytest.raises(StoreLost, match="A running sidecar recovers it"):
        await join(world, recovers=False)


async def test_a_deposed_primary_that_still_answers_can_justify_nothing():
    old, log = await MemoryServer().open(), MemoryLog()

    def store_on(server):
        duties = Duties(POLICY, str(id(server)))
        return opened(JournalStore(MemoryClient(server), log, duties, horizon_s=HORIZON_S))

    async with store_on(old) as stale:
        await admit(Engine(stale, POLICY), A)
        async with store_on(await old.fork()):
            with pytest.raises(StoreLost):
                await admit(Engine(stale, POLICY), B)


async def test_an_append_that_is_acknowledged_after_a_recovery_justifies_nothing():
    class SlowLog(MemoryLog):
        hold = None

        async def append(self, part, values):
            if hold := self.hold:
                self.hold = None
                arrived.set()
                await hold.wait()
            return await super().append(part, values)

    server, log, arrived = await MemoryServer().open(), SlowLog(), asyncio.Event()
    slow, other = (
        JournalStore(MemoryClient(server), log, Duties(POLICY, name), horizon_s=HORIZON_S)
        for name in "ab"
    )
    async with opened(slow):
        log.hold = hold = asyncio.Event()
        admitting = asyncio.create_task(admit(Engine(slow, POLICY), A))
        await arrived.wait()
        server.lose()
        async with opened(other):
            hold.set()
            with pytest.raises(StoreLost):
                await admitting


@pytest.mark.parametrize("step", ["clear", "restore", "reopen"])
async def test_a_store_that_is_lost_again_while_it_is_recovered_is_recovered_again(world, step):
    await admit(world.engine, A)
    real, struck = getattr(world.inner_store, step), []

    async def after_a_loss(*args, **options):
        if not struck:
            struck.append(world.lose())
        return await real(*args, **options)

    setattr(world.inner_store, step, after_a_loss)
    await lose_and_recover(world)
    assert struck
    assert await claim_ids(world.store) == [A]


@pytest.mark.parametrize("flavor", ["redis-7.2", "valkey"])
async def test_other_servers_are_recovered_and_keep_their_other_keys(start_redis, flavor):
    server, log = start_redis(RedisServer(flavor, appendonly="no")), MemoryLog()
    server.call("MSET", "ow:nsx:{u0}:meta", "theirs", "other", "theirs")
    server.call(*documented_acl(), "+scan", "+unlink")
    url = server.url.replace("//", f"//onceward:{SECRET}@")
    redis = RestorableRedis(Settings(redis=url), "ns", durability="journal")

    def restart():
        server.restart()
        server.call(*documented_acl(), "+scan", "+unlink")

    async with opened(JournalStore(redis, log, Duties(POLICY, "me"), horizon_s=HORIZON_S)) as store:
        await admit(Engine(store, POLICY), A, ordered=True)
        await admit(Engine(redis, POLICY), B)
        server.call("SAVE")
        await lose_and_recover(SimpleNamespace(store=store, lose=restart))
        assert await claim_ids(store) == [A]
        assert await get(store, B) is None
    assert server.call("MGET", "ow:nsx:{u0}:meta", "other") == [b"theirs"] * 2


async def test_a_store_that_belongs_to_another_journal_is_left_untouched():
    server, other_server = await MemoryServer().open(), await MemoryServer().open()
    own_log, other_log = MemoryLog(), MemoryLog()

    def store(server, log):
        return opened(JournalStore(MemoryClient(server), log, Duties(POLICY, "me")))

    async with store(server, own_log) as first, store(other_server, other_log):
        await admit(Engine(first, POLICY), A)
    for wrong_log in (MemoryLog(), other_log):
        with pytest.raises(SetupError, match="another journal"):
            async with store(server, wrong_log):
                pass
    async with store(server, own_log) as again:
        assert await claim_ids(again) == [A]
