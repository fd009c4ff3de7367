"""What the peers share: their settings, their receipts, and a batching aiokafka loop."""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

KAFKA, NAMESPACE, STORE = (os.environ[f"BENCH_{it}"] for it in ("KAFKA", "NAMESPACE", "STORE"))
CONCURRENCY = int(os.environ["BENCH_CONCURRENCY"])
ACTIONS, OUTBOX = f"{NAMESPACE}.actions", f"{NAMESPACE}.outbox"
RETENTION_S = 7 * 86400
TRIES = 10

PRODUCER = {"acks": "all", "enable_idempotence": True, "max_batch_size": 256 << 10}
CONSUMER = {
    "group_id": NAMESPACE,
    "group_instance_id": "pod",  # A restarted process need not wait for its old session to end.
    "auto_offset_reset": "earliest",
    "fetch_max_wait_ms": 50,  # A busy partition can wait behind an idle one's poll.
}


def receipt(order: str, result: dict | None) -> bytes:
    """No result means that the action failed."""
    state = "succeeded" if result else "failed"
    data = {"action": {"key": order}, "state": state, "result": result}
    head = {"specversion": "1.0", "id": order, "source": "/shop", "type": "shop.receipt"}
    return orjson.dumps(head | {"data": data})


def relax_collector() -> None:
    """The sidecar does the same after its start."""
    gc.freeze()
    gc.set_threshold(20_000)


async def consume(
    perform: Callable[[dict], Awaitable[dict | None]], batch_size: int = CONCURRENCY
) -> None:
    """At least once: run a batch side by side, publish its receipts, then commit its offsets."""
    async with (
        AIOKafkaProducer(bootstrap_servers=KAFKA, **PRODUCER) as producer,
        AIOKafkaConsumer(
            ACTIONS, bootstrap_servers=KAFKA, enable_auto_commit=False, **CONSUMER
        ) as consumer,
    ):
        relax_collector()
        while True:
            found = await consumer.getmany(timeout_ms=1000, max_records=batch_size)
            records = [it for part in found.values() for it in part]
            orders = [orjson.loads(it.value)["data"] for it in records]
            results = await asyncio.gather(*map(perform, orders))
            sent = [
                await producer.send(OUTBOX, receipt(order["order"], result), partition=it.partition)
                for it, order, result in zip(records, orders, results, strict=True)
            ]
            await asyncio.gather(*sent)
            if records:
                await consumer.commit()
