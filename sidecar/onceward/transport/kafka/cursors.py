"""Under `fsync`, a relay's cursor carries the store's mark, so it must never be forgotten.

Kafka drops a group's offsets after some idle days. So a cursor is also copied, now and then, to the
journal's first partition, which keeps its records and has no other use under `fsync`.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.journal.protocols import Part
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka.connection import administer
from onceward.transport.kafka.internals import client_of
from onceward.transport.kafka.producer import Producer
from onceward.transport.kafka.publisher import KafkaPublisher, last_cursor, relay_id
from onceward.transport.kafka.reader import read_partition

_COPY_AFTER_S = 600
_COPY_TIMEOUT_S = 3
"""Short, since a sidecar that stops waits for it."""


async def read_cursor(settings: KafkaSettings, shard: int) -> str | None:
    """What the shard's relay last committed. Unlike opening a publisher, this fences nobody."""
    name, topics = relay_id(settings, shard), settings.topics
    async with administer(settings) as admin:
        cursor = await last_cursor(client_of(admin), name, topics.outbox, stable=False)
    if cursor is None:
        async for page in read_partition(settings, topics.journal, Part.FRAMES.value):
            for copy in page:
                if copy.key == name.encode() and copy.value:
                    cursor = copy.value.decode()
    return cursor


class CopyingPublisher:
    """A `Publisher` that copies its latest cursor within minutes of a change, and at its close."""

    def __init__(self, settings: KafkaSettings, shard: int) -> None:
        self._settings = settings
        self._key = relay_id(settings, shard).encode()
        self._publisher = KafkaPublisher(settings, shard)
        self._uncopied: str | None = None
        self._copying: asyncio.Task[None] | None = None

    async def open(self) -> str | None:
        self._uncopied = await self._publisher.open()  # The last relay may have been killed.
        self._copying = self._copying or asyncio.create_task(self._keep_copying())
        return self._uncopied

    def expect(self, action_id: str, cursor: str | None) -> None:
        self._publisher.expect(action_id, cursor)

    async def publish(self, events: Sequence[OutboxEvent], cursor: str) -> None:
        await self._publisher.publish(events, cursor)
        self._uncopied = cursor

    async def close(self) -> None:
        copying, self._copying = self._copying, None
        if copying:
            copying.cancel()
        await self._publisher.close()
        await self._copy()

    async def _keep_copying(self) -> None:
        while True:
            await asyncio.sleep(_COPY_AFTER_S)
            await self._copy()

    async def _copy(self) -> None:
        if not (cursor := self._uncopied):
            return
        producer = Producer(self._settings, timeout_s=_COPY_TIMEOUT_S)
        try:
            with suppress(Unavailable, SetupError):  # The next try or the next relay has days.
                topic, record = self._settings.topics.journal, (self._key, cursor.encode(), ())
                await producer.send(topic, [record], partition=Part.FRAMES.value)
                if self._uncopied == cursor:
                    self._uncopied = None
        finally:
            await producer.close()
