"""Writes records to Kafka in batches, and within a deadline."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.partitioner import murmur2

from onceward.errors import BadInput, SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import (
    FAILURES,
    REQUEST_TIMEOUT_S,
    connection_options,
    explain,
    start,
)
from onceward.transport.kafka.internals import ignore_outcome, shut_down

KafkaRecord = tuple[bytes | None, bytes | None, Sequence[tuple[str, bytes | None]]]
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
    producer: AIOKafkaProducer, records: Mapping[tuple[str, int], Sequence[KafkaRecord]]
) -> dict[tuple[str, int], tuple[asyncio.Future[Any], int]]:
    """Queue records by (topic, partition), with a future a batch where `send` makes one a record.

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


class Producer:
    """An idempotent producer that connects on first use. Calls may overlap."""

    def __init__(self, settings: KafkaSettings, *, timeout_s: float = 20) -> None:
        self._settings = settings
        self._timeout_s = timeout_s
        self._producer: AIOKafkaProducer | None = None
        self._starting = asyncio.Lock()

    async def send(
        self, topic: str, records: Sequence[KafkaRecord], *, partition: int | None = None
    ) -> int:
        """Return the last record's offset (-1 for no records) once every replica has them all.

        Without `partition`, keys are placed as Java's client places them, and records without a
        key go to the first partition, so that they keep their order from one call to the next.

        After an error any of the records may have been written: it is `BadInput` if one is too
        large for the topic, and otherwise `Unavailable`.
        """
        if not records:
            return -1
        producer = None
        try:
            async with asyncio.timeout(self._timeout_s):
                producer = await self._started()
                return await _write(producer, topic, records, partition)
        except SetupError as error:
            raise Unavailable(str(error)) from None
        except FAILURES as error:
            await self._discard(producer)
            message = f"Cannot write to the Kafka topic {topic}: {explain(error)}."
            if isinstance(error, errors.MessageSizeTooLargeError):
                raise BadInput("too_large", message) from None
            raise Unavailable(message) from None
        except asyncio.CancelledError:
            await self._discard(producer)  # Or it would go on retrying, and write much later.
            raise

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await shut_down(producer, grace_s=1)

    async def _started(self) -> AIOKafkaProducer:
        async with self._starting:
            if self._producer is None:
                producer = new_producer(self._settings)
                try:
                    await start(self._settings, producer)
                except BaseException:
                    await shut_down(producer, grace_s=0)
                    raise
                self._producer = producer
            return self._producer

    async def _discard(self, producer: AIOKafkaProducer | None) -> None:
        """A failed batch leaves a gap in the producer's sequence numbers, which wedges it."""
        if producer is not None and producer is self._producer:
            self._producer = None
            await shut_down(producer, grace_s=0)


async def _write(
    producer: AIOKafkaProducer, topic: str, records: Sequence[KafkaRecord], partition: int | None
) -> int:
    count = len(await producer.partitions_for(topic))
    placed: dict[tuple[str, int], list[KafkaRecord]] = {}
    if partition is None:
        partition = 0
        for record in records:
            key = record[0]
            partition = 0 if key is None else (murmur2(key) & 0x7FFFFFFF) % count
            placed.setdefault((topic, partition), []).append(record)
    elif 0 <= partition < count:
        placed[topic, partition] = list(records)
    else:
        raise SetupError(f"The Kafka topic {topic} has no partition {partition}. Add partitions.")
    last = await enqueue(producer, placed)
    for acknowledged, _ in last.values():
        await acknowledged
    acknowledged, size = last[topic, partition]
    return int(acknowledged.result().offset) + size - 1
