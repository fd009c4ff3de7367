"""The journal's log on a Kafka topic, and the publisher that marks in it what was published.

The log's end must come from a leader that its replicas still stand behind, since a leader that is
cut off from its cluster goes on answering, with an old end. A write that its successor has
acknowledged is on `min.insync.replicas` replicas, which all know of that successor. So if fewer
than that do not name one leader, its answer covers every acknowledged write.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, cast

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import RecordsToDelete
from aiokafka.protocol.offset import OffsetRequest

from onceward.errors import BadInput, SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.journal.frames import published_mark
from onceward.store.journal.protocols import Part
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import connection
from onceward.transport.kafka.configs import JOURNAL_PARTITIONS, in_sync_of
from onceward.transport.kafka.connection import connection_options
from onceward.transport.kafka.internals import brokers_to_ask, client_of, ignore_outcome, shut_down
from onceward.transport.kafka.producer import Producer
from onceward.transport.kafka.publisher import Extra, KafkaPublisher
from onceward.transport.kafka.reader import read_partition
from onceward.transport.kafka.topics import describe
from onceward.transport.kafka.wire import describe_topics

_CONSUMER = _LATEST = -1


class Ends:
    """Finds where a topic's partitions end. One call at a time, under the caller's deadline."""

    def __init__(self, client: Any, topic: str, in_sync: int) -> None:
        self._client = client
        self._in_sync = in_sync
        self._topic = topic
        self._replicas: dict[int, list[int]] = {}
        self._asks: dict[int, asyncio.Task[Any]] = {}
        """The latest question to each broker. One that hangs is left to its own timeout."""

    async def of(self, partition: int) -> int:
        while True:
            if (leader := await self._leader(partition)) is not None:
                request = OffsetRequest(_CONSUMER, 0, [(self._topic, [(partition, _LATEST)])])
                try:
                    [(_, [(_, code, _, end, *_)])] = (
                        await self._client.send(leader, request)
                    ).topics
                    if not code:
                        return int(end)
                    raise errors.for_code(code)(self._topic)
                except errors.KafkaError as error:
                    if not error.retriable:
                        raise
            self._replicas.pop(partition, None)
            await asyncio.sleep(0.2)

    async def _leader(self, partition: int) -> int | None:
        listed, asked = brokers_to_ask(self._client), {}
        for node in listed:
            idle = node not in self._asks or self._asks[node].done()
            if idle and node in self._replicas.get(partition, listed):
                self._asks[node] = ask = asyncio.create_task(
                    self._client.send(node, describe_topics([self._topic]))
                )
                ask.add_done_callback(ignore_outcome)
                asked[ask] = node
        votes: Counter[tuple[int, int]] = Counter()
        while asked:
            done, _ = await asyncio.wait(asked, timeout=2, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                break
            for ask in done:
                node, parts = (
                    asked.pop(ask),
                    [] if ask.cancelled() or ask.exception() else ask.result().topics[0][3],
                )
                for _, number, leader, leader_epoch, replicas, *_ in parts:
                    if number == partition and leader >= 0 and node in (replicas or [leader]):
                        self._replicas[partition] = replicas or [leader]
                        votes[leader, leader_epoch] += 1
                        if len(replicas) - votes[leader, leader_epoch] < self._in_sync:
                            return int(leader)
        return None

    def close(self) -> None:
        for ask in self._asks.values():
            ask.cancel()


class KafkaLog:
    def __init__(self, settings: KafkaSettings, *, timeout_s: float = 20) -> None:
        self._settings = settings
        self._topic = settings.topics.journal
        self._timeout_s = timeout_s
        self._producer = Producer(settings, timeout_s=timeout_s)
        self._client: AIOKafkaConsumer | None = None
        self._ends: Ends | None = None
        self._asking = asyncio.Lock()

    async def append(self, part: Part, values: Sequence[bytes]) -> int:
        records = [(None, value, ()) for value in values]
        try:
            return await self._producer.send(self._topic, records, partition=part.value)
        except BadInput as error:  # The topic is at fault, not the action.
            raise Unavailable(str(error)) from None

    async def end(self, part: Part) -> int:
        async with self._asking:
            try:
                async with asyncio.timeout(self._timeout_s):
                    self._ends = self._ends or await self._start_client()
                    return await self._ends.of(part.value)
            except BaseException as error:
                await self._stop_client()
                if isinstance(error, connection.FAILURES):
                    why = connection.explain(error)
                    raise Unavailable(
                        f"Cannot read the Kafka topic {self._topic}: {why}."
                    ) from None
                raise

    async def _start_client(self) -> Ends:
        """A consumer that fetches nothing, and only keeps track of the brokers."""
        self._client = client = AIOKafkaConsumer(
            **connection_options(self._settings),
            enable_auto_commit=False,
            request_timeout_ms=connection.REQUEST_TIMEOUT_S * 1000,
            metadata_max_age_ms=5000,
        )
        await connection.start(self._settings, client)
        state = (await describe(client, [self._topic]))[self._topic]
        if state.hidden or state.missing or 0 < state.partitions < JOURNAL_PARTITIONS:
            raise SetupError(
                f"Kafka shows no topic {self._topic} with {JOURNAL_PARTITIONS} partitions. Check "
                "the namespace and the ACLs, or start a sidecar so that it creates the topic."
            )
        await client_of(client).add_topic(self._topic)
        in_sync = await in_sync_of(self._settings, self._topic, state.replicas)
        return Ends(client_of(client), self._topic, in_sync)

    async def _stop_client(self) -> None:
        if self._ends:
            self._ends.close()
        client, self._client, self._ends = self._client, None, None
        if client:
            await shut_down(client, grace_s=0)

    async def read(
        self, part: Part, end: int, start: int = 0, committed: bool = True
    ) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        place = self._topic, part.value, start, end
        reader = read_partition(self._settings, *place, committed=committed)
        async with aclosing(reader) as pages:
            async for page in pages:
                yield [(message.offset, message.value or b"") for message in page]

    async def frame_at(self, offset: int) -> bytes | None:
        if offset >= await self.end(Part.FRAMES):
            return b""
        dropped = asyncio.Event()
        place = self._topic, Part.FRAMES.value, offset, offset + 1
        pages = read_partition(self._settings, *place, on_lost=dropped.set, committed=False)
        found = [message.value or b"" async for page in pages for message in page]
        return None if dropped.is_set() else b"".join(found)

    async def drop_frames_before(self, offset: int) -> None:
        place = TopicPartition(self._topic, Part.FRAMES.value)
        async with connection.administer(self._settings) as admin:
            await admin.delete_records({place: RecordsToDelete(offset)})

    async def fence_relays(self, shards: int) -> list[str | None]:
        publishers = [KafkaPublisher(self._settings, shard) for shard in range(shards)]
        try:
            opened = await asyncio.gather(*[it.open() for it in publishers], return_exceptions=True)
        finally:
            await asyncio.gather(*[it.close() for it in publishers])
        for result in opened:
            if isinstance(result, BaseException):
                raise result
        return cast(list[str | None], opened)

    async def close(self) -> None:
        await self._stop_client()
        await self._producer.close()


class MarkingPublisher(KafkaPublisher):
    """A `Publisher` whose every transaction also tells the journal what it published."""

    def __init__(
        self, settings: KafkaSettings, shard: int, seal: Callable[[bytes], bytes] = bytes
    ) -> None:
        super().__init__(settings, shard)
        self._seal = seal

    async def publish(
        self, events: Sequence[OutboxEvent], cursor: str, *, also: Sequence[Extra] = ()
    ) -> None:
        mark = (self._topics.journal, Part.FRAMES.value, None, self._seal(published_mark(events)))
        await super().publish(events, cursor, also=[*also, mark])
