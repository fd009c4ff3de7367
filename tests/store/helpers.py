"""Short ways to build writes and to drive any store."""

import asyncio
import secrets
from contextlib import aclosing, asynccontextmanager

from onceward.core.change import Policy
from onceward.core.record import Stamp
from onceward.settings.redis import RedisSettings
from onceward.store.journal import Duties, JournalStore
from onceward.store.protocol import (
    LeaseOp,
    Limit,
    OutboxEvent,
    Retire,
    Verdict,
    Write,
    shard_of,
)
from onceward.store.redis import RedisStore
from onceward.store.redis.restorable import RestorableRedis
from onceward.transport.kafka.journal import KafkaLog

LONG_MS = 3_600_000
PATIENCE_S = 60


def ident(number, slot=0):
    """Ids of one slot share a shard in every store. Slot 0 is in shard 0."""
    return f"{slot:x}{number:023x}"


A, B, C, D = (ident(n) for n in range(1, 5))


def write(action_id, expect=None, **fields):
    defaults = {"body": b"body", "lane": "lane", "due_ms": None}
    return Write(id=action_id, expect=expect or Stamp(), **{**defaults, **fields})


def event(action_id, kind="state", value=b"event"):
    return OutboxEvent(action_id, kind, value)


async def attempt(store, action_id, expect=None, **fields):
    shard = shard_of(action_id, store.shards)
    (outcome,) = await store.commit(shard, [write(action_id, expect, **fields)])
    return outcome


async def put(store, action_id, expect=None, **fields):
    """Commit one write that must be accepted, and return its stamp."""
    outcome = await attempt(store, action_id, expect, **fields)
    assert outcome.verdict is Verdict.OK
    return outcome.stamp


async def get(store, action_id):
    return (await store.load([action_id]))[0]


async def claim_ids(store, count=100, lane="lane"):
    return [record.id for record in (await store.claim(0, {lane: count}, LONG_MS)).records]


async def now_ms(store):
    await store.ping()
    return store.reading.store_ms


async def eventually(check):
    """Return the first true result of an async `check`."""
    async with asyncio.timeout(PATIENCE_S):
        while not (result := await check()):
            await asyncio.sleep(0.01)
    return result


async def outlive(store, moment_ms):
    async def passed():
        return await now_ms(store) > moment_ms

    await eventually(passed)


@asynccontextmanager
async def listening(store, signal):
    """Gives a function that returns the next names, once listening has begun."""
    async with aclosing(store.listen(signal)) as signals:

        async def heard():
            async with asyncio.timeout(PATIENCE_S):
                return await anext(signals)

        assert await heard() == []
        yield heard


@asynccontextmanager
async def opened(store):
    try:
        await store.open()
        yield store
    finally:
        await store.close()


def redis_store(url, namespace="ns", durability="fsync", **settings):
    """An open `RedisStore`, for `async with`."""
    settings = RedisSettings(redis=url, **{"redis_timeout": PATIENCE_S, **settings})
    return opened(RedisStore(settings, namespace, durability=durability))


def journaled(settings, **options):
    """An unopened `JournalStore` on Redis and Kafka, with a sidecar's duties."""
    redis = RestorableRedis(settings, settings.namespace, durability="journal")
    duties = Duties(Policy(namespace=settings.namespace, where="test"), secrets.token_hex(8))
    return JournalStore(redis, KafkaLog(settings), duties, **options)


async def use_everything(store, action_id=A):
    """Take one action through every operation and check the answers. Only a fact is left."""
    shard = shard_of(action_id, store.shards)
    follower = action_id[:-1] + "f"
    limits = [Limit("limit", interval_us=1, concurrency=1)]
    (fact,) = await store.facts(shard, ["rule"])
    assert (await store.set_fact("rule", fact.version, b"x"))[0]
    assert list(await store.list_facts("ru")) == ["rule"]
    async with listening(store, "due") as heard:
        await put(store, action_id, due_ms=1, queue="q", index_add=(("all", 1),), intake=True)
        assert await heard() in ([], [f"{shard} 1  lane"])
    await put(store, follower, queue="q", facts=(("rule", fact.version + 1),))
    (record,) = (await store.claim(shard, {"lane": 1}, LONG_MS)).records
    assert await store.renew(shard, [(action_id, "lane", record.stamp)], LONG_MS) == [True]
    assert await store.take_permit("me", limits, LONG_MS) == 0
    await store.return_permit("me", limits)
    receipt = event(action_id, "receipt")
    stamp = await put(
        store, action_id, record.stamp, terminal=1, lease=LeaseOp.DROP, events=(receipt,)
    )
    assert [position.id for position in await store.scan("all", limit=5)] == [action_id]
    assert await store.count(["all"]) == [1]
    assert await store.histogram(["all"], [0, 2]) == [1]
    depth = await store.depth(["lane"])
    assert (depth.due, depth.outbox) == ({"lane": 1}, 1)
    assert await store.lead("relay", "me", LONG_MS)
    batch = await store.read_outbox(shard, 10)
    assert batch.events == [receipt]
    await store.advance_outbox(shard, batch.cursor)
    assert not await store.lead("relay", "me", 0)
    await put(store, action_id, stamp, terminal=1, retire=Retire.DELETE, index_remove=("all",))
    await put(store, follower, (await get(store, follower)).stamp, terminal=1, retire=Retire.DELETE)
