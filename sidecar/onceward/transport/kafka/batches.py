"""Writes many records with one future for each batch, where aiokafka's `send` makes one each."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka import AIOKafkaProducer

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import REQUEST_TIMEOUT_S
from onceward.transport.kafka.internals import ignore_outcome
from onceward.transport.kafka.security import connection_options

Record = tuple[bytes | None, bytes | None, Sequence[tuple[str, bytes | None]]]
"""Key, value and headers."""

BATCH_BYTES = 256 << 10
"""Well under Kafka's usual limit. A larger record travels alone."""


def new_producer(settings: KafkaSettings, **options: Any) -> AIOKafkaProducer:
    codec = settings.kafka_compression
    return AIOKafkaProducer(
        **connection_options(settings),
        acks="all",
        enable_idempotence=True,
        compression_type=None if codec == "none" else codec,
        max_batch_size=BATCH_BYTES,
        request_timeout_ms=REQUEST_TIMEOUT_S * 1000,
        metadata_max_age_ms=60_000,
        **options,
    )


async def enqueue(
    producer: AIOKafkaProducer, records: Mapping[tuple[str, int], Sequence[Record]]
) -> dict[tuple[str, int], tuple[asyncio.Future[Any], int]]:
    """Queue records by (topic, partition).

    Returns the acknowledgement and record count of each partition's last batch. Its earlier
    batches are already acknowledged, so that nothing follows one that was refused.
    """
    now_ms = time.time_ns() // 1_000_000
    last = {}
    for (topic, partition), items in records.items():
        batch = producer.create_batch()
        for key, value, headers in items:
            listed = list(headers)
            while batch.append(timestamp=now_ms, key=key, value=value, headers=listed) is None:
                await (await producer.send_batch(batch, topic, partition=partition))
                batch = producer.create_batch()  # An empty one takes any record.
        acknowledged = await producer.send_batch(batch, topic, partition=partition)
        acknowledged.add_done_callback(ignore_outcome)
        last[topic, partition] = acknowledged, batch.record_count()
    return last
