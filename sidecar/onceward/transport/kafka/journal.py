"""The journal's log on a Kafka topic, and the publisher that marks in it what was published."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import cast

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import RecordsToDelete

from onceward.errors import BadInput, SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.journal.frames import published_mark
from onceward.store.journal.protocols import Part
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import connection
from onceward.transport.kafka.configs import JOURNAL_PARTITIONS, in_sync_of
from onceward.transport.kafka.ends import Ends
from onceward.transport.kafka.internals import client_of, shut_down
from onceward.transport.kafka.producer import Producer
from onceward.transport.kafka.publisher import Extra, KafkaPublisher
from onceward.transport.kafka.reader import read_partition
from onceward.transport.kafka.security import connection_options
from onceward.transport.kafka.topics import describe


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
