"""A journaled store on real servers or on the simulator's stand-ins, and ways to drive it."""

from contextlib import suppress
from functools import partial

import pytest

from onceward.core.change import Policy
from onceward.core.identity import KeyRule
from onceward.core.rules import admission, endings
from onceward.core.states import State
from onceward.errors import StoreLost, Unavailable
from onceward.settings.model import Settings
from onceward.store.journal import Duties, JournalStore
from onceward.store.journal.keeper import checkpoint
from onceward.store.redis.restorable import RestorableRedis
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.journal import KafkaLog, MarkingPublisher
from tests.store.helpers import LONG_MS, PATIENCE_S, eventually, opened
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

    def copy(self):
        """Returns a function that restarts the server with the data as it is now."""
        return partial(self.server.lose, self.server.snapshot())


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

    def copy(self):
        return self.server.copy()


class OnRedis(OnServers):
    """Quicker, for what lies in Redis's scripts."""

    log, publisher = InMemory.log, InMemory.publisher

    async def start(self, request):
        self.server = request.getfixturevalue("start_redis")(RedisServer(appendonly="no"))
        self.settings, self._log = Settings(redis=self.server.url), MemoryLog()


async def join(world, inner=None, log=None, *, recovers=True):
    duties = Duties(POLICY, f"holder-{id(inner)}") if recovers else None
    store = JournalStore(inner or world.inner(), log or world.log(), duties, horizon_s=HORIZON_S)
    return await world.stack.enter_async_context(opened(store))


async def lose_and_recover(world, lose=None):
    (lose or world.lose)()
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
    await checkpoint(world.store, world.own_log, world.store._keeper.writer())
