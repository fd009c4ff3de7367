"""Publishes one shard's outbox in Kafka transactions, each with the cursor that it reaches.

A transaction takes five requests: two name the partitions and the group, one stores the cursor, one
the records, and one commits. aiokafka's producer makes them all when the records are there. Here
the first three can go ahead, while the store is still committing those records.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from zlib import crc32

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    TxnOffsetCommitRequest,
)

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import internals
from onceward.transport.kafka.connection import FAILURES, REQUEST_TIMEOUT_S, explain, start
from onceward.transport.kafka.internals import shut_down
from onceward.transport.kafka.producer import KafkaRecord, new_producer
from onceward.transport.kafka.wire import UNSTABLE_OFFSET, fetch_offset

Place = tuple[str, int]
"""Topic and partition."""

_BUSY_S = 0.002
"""About how long a broker takes to finish one transaction, during which it refuses the next."""
_TRANSACTION = CoordinationType.TRANSACTION
_MOVED_S = 0.05
_UNANSWERED = (errors.KafkaConnectionError, errors.RequestTimedOutError, errors.CorrelationIdError)
_HARMLESS = (errors.NoError, errors.OperationNotAttempted, errors.DuplicateSequenceNumber)


class Transactions:
    """One at a time, and each under the caller's deadline. After any failure, make a new producer.

    A cursor or a commit that gets no answer is a failure, and is never sent again. It could still
    arrive during the next transaction, and only a new producer makes the broker refuse it.
    """

    def __init__(self, producer: AIOKafkaProducer, id: str, outbox: str) -> None:
        """The producer has been started with this transactional id, and sends nothing itself."""
        self.producer = producer
        self.beginning: asyncio.Task[None] | None = None
        self._adding = asyncio.Lock()
        self._id, self._outbox = id, outbox
        self._writer = internals.producer_id(producer)
        self._sequences: dict[Place, int] = {}
        self._added: set[Place] | None = None
        """The partitions of the open transaction, if there is one."""
        self._cursor: str | None = None
        """That of the open transaction. A later one takes its place."""

    def begin(self, place: Place, cursor: str | None) -> None:
        """Start what `commit` would do for these. It holds up no reader, and may be in vain."""

        async def prepare(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await self._add([place])
            if cursor is not None:
                await self._store(cursor)

        self.beginning = asyncio.create_task(prepare(self.beginning))
        self.beginning.add_done_callback(internals.ignore_outcome)

    async def commit(self, records: Mapping[Place, Sequence[KafkaRecord]], cursor: str) -> None:
        await self._add(records)
        await self._write(records)
        if self.beginning:
            await self.beginning
        # Not beside the records: of two writes that arrive together, a broker turns one away.
        await self._store(cursor)
        await self._ask(_TRANSACTION, EndTxnRequest(self._id, *self._writer, True))
        self.beginning = self._added = self._cursor = None

    async def _add(self, places: Collection[Place]) -> None:
        async with self._adding:
            requests = []
            if new := [place for place in places if place not in (self._added or ())]:
                topics = _by_topic({place: place[1] for place in new})
                requests.append(AddPartitionsToTxnRequest(self._id, *self._writer, topics))
            if self._added is None:
                requests.append(AddOffsetsToTxnRequest(self._id, *self._writer, self._id))
            await _together([self._ask(_TRANSACTION, it, repeatable=True) for it in requests])
            self._added = {*(self._added or ()), *new}

    async def _store(self, cursor: str) -> None:
        if cursor != self._cursor:
            offsets = [(self._outbox, [(0, 0, cursor)])]
            request = TxnOffsetCommitRequest(self._id, self._id, *self._writer, offsets)
            await self._ask(CoordinationType.GROUP, request)
            self._cursor = cursor

    async def _ask(self, coordinator: int, request: Any, *, repeatable: bool = False) -> None:
        client = self.producer.client
        for tries in itertools.count():
            try:
                node = await internals.find_coordinator(self.producer, coordinator, self._id)
                answer = await client.send(node, request, group=ConnectionGroup.COORDINATION)
                _check(getattr(answer, "error_code", 0), self._id)
                for topic, partitions in getattr(answer, "errors", ()):
                    for _, code in partitions:
                        _check(code, self._id, topic)
                return
            except errors.ConcurrentTransactions:
                await asyncio.sleep(_BUSY_S)
            except errors.KafkaError as error:
                if isinstance(error, _UNANSWERED) and not repeatable:
                    raise
                await self._pause_or_raise(error, tries)
                if tries:
                    internals.forget_coordinator(self.producer, coordinator)

    async def _write(self, records: Mapping[Place, Sequence[KafkaRecord]]) -> None:
        """A request takes one batch for each partition that its broker leads."""
        client = self.producer.client
        batches = {place: self._batches(place, items) for place, items in records.items()}
        waiting = {place: next(it) for place, it in batches.items()}

        async def write_to(node: int | None, places: list[Place], tries: int) -> None:
            topics = _by_topic({place: (place[1], waiting[place]) for place in places})
            request = ProduceRequest(self._id, -1, REQUEST_TIMEOUT_S * 1000, topics)
            try:
                if node is None or node < 0:
                    raise errors.LeaderNotAvailableError
                for topic, partitions in (await client.send(node, request)).topics:
                    for partition, code, *_ in partitions:
                        _check(code, self._id, topic)
                        del waiting[place := (topic, partition)]
                        if batch := next(batches[place], None):
                            waiting[place] = batch
            except errors.KafkaError as error:
                # A batch that is sent again is stored once.
                await self._pause_or_raise(error, tries)

        tries = 0
        while waiting:
            led: dict[int | None, list[Place]] = {}
            for place in waiting:
                leader = client.cluster.leader_for_partition(TopicPartition(*place))
                led.setdefault(leader, []).append(place)
            await _together([write_to(*it, tries) for it in led.items()])
            tries += 1

    def _batches(self, place: Place, records: Sequence[KafkaRecord]) -> Iterator[bytes]:
        while records:
            sequence = self._sequences.get(place, 0)
            batch, count = internals.build_batch(self.producer, sequence, records)
            self._sequences[place], records = (sequence + count) % 2**31, records[count:]
            yield batch

    async def _pause_or_raise(self, error: errors.KafkaError, tries: int) -> None:
        """Most first refusals are of a broker that was busy. Later ones mean that it has moved."""
        if not error.retriable:
            raise error
        await asyncio.sleep(_MOVED_S if tries else _BUSY_S)
        if tries:
            await self.producer.client.force_metadata_update()


def _check(code: int, id: str, topic: str = "") -> None:
    if code and (error := errors.for_code(code)) not in _HARMLESS:
        raise error(topic if error is errors.TopicAuthorizationFailedError else id)


def _by_topic(values: Mapping[Place, Any]) -> list[tuple[str, list[Any]]]:
    topics: dict[str, list[Any]] = {}
    for (topic, _), value in values.items():
        topics.setdefault(topic, []).append(value)
    return list(topics.items())


async def _together(calls: Sequence[Awaitable[None]]) -> None:
    """The first runs at once, in this task. A failure stops the rest."""
    others = [asyncio.ensure_future(call) for call in calls[1:]]
    try:
        for call in (*calls[:1], *others):
            await call
    finally:
        for task in others:
            task.cancel()
            task.add_done_callback(internals.ignore_outcome)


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
