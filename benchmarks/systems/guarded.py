"""FastStream with a `SET NX` guard, per message or, given the argument `batched`, per batch.

The guard's purpose is never to send twice, so an error is reported as a failure.
"""

import asyncio
import sys

import orjson
import uvloop
from faststream import AckPolicy, FastStream
from faststream.kafka import KafkaBroker
from redis.asyncio import Redis

from benchmarks.systems import common, provider
from benchmarks.systems.common import ACTIONS, CONCURRENCY, CONSUMER, OUTBOX, RETENTION_S


async def body_of(message) -> bytes | list[bytes]:
    return message.body


# No log line for each message, and no dependency injection, which costs more than a handler here.
broker = KafkaBroker(
    common.KAFKA, logger=None, apply_types=False, decoder=body_of, **common.PRODUCER
)
store = Redis.from_url(common.STORE, max_connections=CONCURRENCY + 1)


async def attempt(order: str) -> dict | None:
    try:
        return await provider.charge(order)
    except ConnectionError:
        return None


async def take_one(event: bytes) -> None:
    order = orjson.loads(event)["data"]["order"]
    if await store.set(order, b"begun", nx=True, ex=RETENTION_S):
        result = await attempt(order)
        await store.set(order, orjson.dumps(result), ex=RETENTION_S)
        await broker.publish(common.receipt(order, result), OUTBOX)


async def take_batch(events: list[bytes]) -> None:
    orders = [orjson.loads(it)["data"]["order"] for it in events]
    pipeline = store.pipeline(transaction=False)
    for order in orders:
        pipeline.set(order, b"begun", nx=True, ex=RETENTION_S)
    new = [order for order, won in zip(orders, await pipeline.execute(), strict=True) if won]
    results = await asyncio.gather(*map(attempt, new))
    for order, result in zip(new, results, strict=True):
        pipeline.set(order, orjson.dumps(result), ex=RETENTION_S)
    await pipeline.execute()
    if new:
        await broker.publish_batch(*map(common.receipt, new, results), topic=OUTBOX)


if __name__ == "__main__":
    if "batched" in sys.argv:
        options = {"batch": True, "max_records": CONCURRENCY, "ack_policy": AckPolicy.ACK}
        broker.subscriber(ACTIONS, batch_timeout_ms=10, **options, **CONSUMER)(take_batch)
    else:
        # Its fastest form. One that commits afterwards runs only one message for each partition.
        options = {"max_workers": CONCURRENCY, "ack_policy": AckPolicy.ACK_FIRST}
        broker.subscriber(ACTIONS, **options, **CONSUMER)(take_one)
    uvloop.run(FastStream(broker, logger=None, after_startup=[common.relax_collector]).run())
