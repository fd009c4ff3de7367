"""Publishes one shard's outbox in Kafka transactions, each with the cursor that it reaches."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any
from zlib import crc32

from aiokafka import AIOKafkaProducer, errors
from aiokafka.client import CoordinationType

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka.connection import FAILURES, explain, start
from onceward.transport.kafka.internals import shut_down
from onceward.transport.kafka.producer import KafkaRecord, new_producer
from onceward.transport.kafka.transaction import Place, Transactions
from onceward.transport.kafka.wire import UNSTABLE_OFFSET, fetch_offset

Extra = tuple[str, int, bytes | None, bytes | None]
"""Topic, partition, key and value."""

_HEADERS = [("content-type", b"application/cloudevents+json; charset=utf-8")]


def relay_id(settings: KafkaSettings, shard: int) -> str:
    """The shard's transactional id, and the group whose offset metadata holds its cursor."""
    return f"{settings.namespace}.relay.{shard}"


class KafkaPublisher:
    """A `Publisher`. One call at a time; after any failure it must be opened again."""

    def __init__(self, settings: KafkaSettings, shard: int, *, timeout_s: float = 20) -> None:
        self._settings = settings
        self._topics = settings.topics
        self._id = relay_id(settings, shard)
        self._timeout_s = timeout_s
        self._producer: AIOKafkaProducer | None = None
        self._transactions: Transactions | None = None

    async def open(self) -> str | None:
        await self.close()
        async with self._or_close("open"):
            self._producer = producer = new_producer(
                self._settings,
                transactional_id=self._id,
                # How long a dead relay with no successor holds up the outbox's readers.
                transaction_timeout_ms=int(self._timeout_s * 1000) + 10_000,
            )
            # Starting fences the last publisher and settles its open transaction.
            await start(self._settings, producer)
            await producer.partitions_for(self._topics.outbox)
            self._transactions = Transactions(producer, self._id, self._topics.outbox)
            return await last_cursor(producer.client, self._id, self._topics.outbox, stable=True)

    def expect(self, action_id: str, cursor: str | None) -> None:
        if not (transactions := self._transactions):
            return
        outbox = self._topics.outbox
        if known := transactions.producer.client.cluster.partitions_for_topic(outbox):
            transactions.begin((outbox, crc32(action_id.encode()) % len(known)), cursor)

    async def publish(
        self,
        events: Sequence[OutboxEvent],
        cursor: str,
        *,
        also: Sequence[Extra] = (),
    ) -> None:
        """`also` holds more records for the same transaction."""
        if (transactions := self._transactions) is None:
            raise Unavailable(f"The publisher {self._id} is closed. Open it first.")
        async with self._or_close("publish as"):
            records = await self._place(transactions.producer, events, also)
            await transactions.commit(records, cursor)

    async def close(self) -> None:
        if self._transactions and self._transactions.beginning:
            self._transactions.beginning.cancel()
        producer, self._producer, self._transactions = self._producer, None, None
        if producer:
            # Nothing is worth a wait: the next `open` settles what is unfinished.
            await shut_down(producer, grace_s=0)

    @asynccontextmanager
    async def _or_close(self, doing: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout_s):
                yield
        except BaseException as error:
            await self.close()
            if isinstance(error, errors.ProducerFenced | errors.InvalidProducerEpoch):
                raise Unavailable(f"Another relay took over {self._id}.") from None
            if isinstance(error, (SetupError, *FAILURES)):
                raise Unavailable(f"Cannot {doing} {self._id}: {explain(error)}.") from None
            raise

    async def _place(
        self,
        producer: AIOKafkaProducer,
        events: Sequence[OutboxEvent],
        also: Sequence[Extra],
    ) -> dict[Place, list[KafkaRecord]]:
        placed: defaultdict[Place, list[KafkaRecord]] = defaultdict(list)
        counts: dict[str, int] = {}
        outbox, history = self._topics.outbox, self._topics.history
        for event in events:
            topic = history if event.kind == "history" else outbox
            if topic not in counts:
                counts[topic] = len(await producer.partitions_for(topic))
            key = event.action_id.encode()
            # CRC-32 is librdkafka's default. aiokafka's murmur2, in Python, would cost more than
            # all else that is done for an event.
            placed[topic, crc32(key) % counts[topic]].append((key, event.value, _HEADERS))
        for topic, partition, extra_key, value in also:
            if partition not in await producer.partitions_for(topic):
                raise errors.KafkaError(f"{topic} has no partition {partition}; add partitions")
            placed[topic, partition].append((extra_key, value, []))
        return placed


async def last_cursor(client: Any, group: str, outbox: str, *, stable: bool) -> str | None:
    """If `stable`, it waits for the end of an open transaction."""
    request = fetch_offset(group, outbox, 0, stable)
    while True:  # The caller has a deadline.
        try:
            node = await client.coordinator_lookup(CoordinationType.GROUP, group)
            response = await client.send(node, request)
            if response.error_code:
                raise errors.for_code(response.error_code)(group)
            [(_, [(_, offset, _, cursor, code)])] = response.topics
            if not code:
                return str(cursor) if offset >= 0 else None
            if code != UNSTABLE_OFFSET:
                raise errors.for_code(code)(outbox)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
        await asyncio.sleep(0.05)
