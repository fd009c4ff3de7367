"""Reads a stretch of one partition, outside any group."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import connection
from onceward.transport.kafka.connection import connection_options
from onceward.transport.kafka.internals import InputConsumer, client_of, shut_down
from onceward.transport.kafka.topics import describe
from onceward.transport.message import Message


async def read_partition(
    settings: KafkaSettings,
    topic: str,
    partition: int,
    start: int = 0,
    end: int | None = None,
    *,
    timeout_s: float = 45,
    on_lost: Callable[[], None] | None = None,
    committed: bool = True,
) -> AsyncGenerator[list[Message], None]:
    """Yield the committed records that are left from `start` up to, but without, `end`.

    `end` defaults to the first offset that is unwritten or in an open transaction now. A later
    one is waited for. Raises `Unavailable` after `timeout_s` without progress, and `SetupError`
    if the partition is missing or denied. To leave early, use `contextlib.aclosing`. `on_lost` is
    called if Kafka has deleted `start`.
    """
    place = TopicPartition(topic, partition)
    consumer = (InputConsumer if topic in settings.input_topics else AIOKafkaConsumer)(
        **connection_options(settings),
        isolation_level="read_committed" if committed else "read_uncommitted",
        enable_auto_commit=False,
        auto_offset_reset="none",
        request_timeout_ms=connection.REQUEST_TIMEOUT_S * 1000,
    )
    try:
        async with asyncio.timeout(timeout_s):
            await connection.start(settings, consumer)
            state = (await describe(consumer, [topic]))[topic]
            if state.hidden:
                raise errors.TopicAuthorizationFailedError(topic)
            if partition >= state.partitions:
                raise SetupError(
                    f"Kafka has no topic {topic} with a partition {partition}. "
                    "Check the namespace, or start a sidecar so that it creates the topic."
                )
            await client_of(consumer).add_topic(topic)
            position = max(start, (await consumer.beginning_offsets([place]))[place])
            if on_lost and position > start:
                on_lost()
            if end is None:
                end = (await consumer.end_offsets([place]))[place]
            consumer.assign([place])
            consumer.seek(place, position)
        while position < end:
            async with asyncio.timeout(timeout_s):
                before = position
                while position == before:
                    found = await consumer.getmany(timeout_ms=50, max_records=1000)
                    position = await consumer.position(place)
            if messages := [it for it in found.get(place, ()) if it.offset < end]:
                yield messages
    except connection.FAILURES as error:
        kind = SetupError if isinstance(error, connection.DENIED) else Unavailable
        raise kind(f"Cannot read the Kafka topic {topic}: {connection.explain(error)}.") from None
    finally:
        await shut_down(consumer, grace_s=0)
