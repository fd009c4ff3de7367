"""One life of an aiokafka consumer in the group: its partitions, positions and commits."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import msgspec
import structlog
from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from onceward.core.identity import digest
from onceward.errors import Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import connection, internals
from onceward.transport.kafka.connection import connection_options
from onceward.transport.message import Left, Message, Stretches, size_of

log = structlog.get_logger()

BATCH_RECORDS = 500
FETCH_BYTES = 2 << 20
"""What is held from each broker at a time, however long the backlog."""
COMMIT_GAP_S = 0.2
COMMIT_TIMEOUT_S = 3
ISOLATION_S = 10
TOPIC_CHECK_GAP_S = 2
MAX_NOTE_BYTES = 4096
"""Of the metadata beside a committed offset. It is the broker's default limit."""


class _Note(msgspec.Struct, omit_defaults=True):
    """Committed beside an offset."""

    topic_id: str = ""
    """An offset means nothing in another topic of the same name."""
    read: int = 0
    """If the offset stays behind at what is `left`, the next owner need not start there."""
    left: Stretches = {}
    given_type: str = ""
    """What `kafka_intake` made of the topic's records when they were left."""


def _instance_id(settings: KafkaSettings) -> str | None:
    """A static member that comes back with other topics is given its old ones (KAFKA-12759)."""
    id = settings.kafka_instance_id
    if id and settings.kafka_intake:
        return f"{id[:240]}-{digest(id, *sorted(settings.kafka_intake))[:8]}"
    return id


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """Hands out one batch at a time, which must then be `finish`ed or put back by `rewind`."""

    def __init__(self, settings: KafkaSettings, alarm: Callable[[str, str], None]) -> None:
        self._settings = settings
        self._topics = settings.topics
        self._alarm = alarm
        session_ms = int(settings.kafka_session_timeout * 1000)
        self._consumer = internals.InputConsumer(
            **connection_options(settings),
            group_id=settings.group,
            group_instance_id=_instance_id(settings),
            isolation_level="read_committed",
            enable_auto_commit=False,
            auto_offset_reset="none",  # We go to the earliest ourselves, to see when it happens.
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(session_ms // 4, 2000),
            rebalance_timeout_ms=30_000,
            request_timeout_ms=40_000,  # A join may take the whole rebalance timeout.
            # Leaving the group cures no store outage. `Consumer.stalled` is the watchdog.
            max_poll_interval_ms=2**53,
            fetch_max_bytes=FETCH_BYTES,
            consumer_timeout_ms=2000,
            retry_backoff_ms=250,
            metadata_max_age_ms=30_000,
        )
        self.assigned: frozenset[TopicPartition] | None = None
        """None during a rebalance."""
        self._taken: dict[TopicPartition, tuple[int, int]] = {}
        self._between_batches = asyncio.Event()
        self._between_batches.set()
        self.left: dict[TopicPartition, Stretches] = {}
        self._topic_ids: dict[str, str] = {}
        """They outlast a rebalance, since Kafka deletes a topic's notes with the topic."""
        self._resumed = False
        """Whether this assignment's committed offsets have been read."""
        self._check_topics_at = 0.0
        self._read: dict[TopicPartition, int] = {}
        self._uncommitted: dict[TopicPartition, tuple[int, str]] = {}
        self._commit_wanted = asyncio.Event()
        self._committing = asyncio.Lock()
        self._suspect: set[TopicPartition] = set()
        self._isolated_until: dict[TopicPartition, float] = {}
        self._paused: set[TopicPartition] = set()
        self._waiter: asyncio.Future[None] | None = None

    async def join(self) -> None:
        self._consumer.subscribe(self._settings.input_topics, listener=self)
        async with asyncio.timeout(120):
            await connection.start(self._settings, self._consumer)
        internals.fetch_only_when_drained(self._consumer)

    async def leave(self, grace_s: float) -> None:
        try:
            await self.commit(grace_s / 2)
        finally:
            await internals.shut_down(self._consumer, grace_s / 2)

    @property
    def connected(self) -> bool:
        return internals.knows_coordinator(self._consumer)

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self.assigned = None
        # Only to spare the next owner some duplicates, so neither step may take long.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._between_batches.wait(), COMMIT_TIMEOUT_S)
        await self.commit(COMMIT_TIMEOUT_S)
        self._taken.clear()
        self._uncommitted.clear()
        self._read.clear()
        self.left = {}

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self.assigned, self._resumed = frozenset(assigned), False
        self._paused.clear()  # aiokafka has just forgotten every pause.
        self._isolated_until.clear()
        log.info("partitions assigned", partitions=sorted(f"{t}/{p}" for t, p in self.assigned))
        self.wake()

    async def _check_topics(self) -> bool:
        """Whether the positions belong to the topics as they are. Raises if one was replaced."""
        assigned, known, now = self.assigned, self._topic_ids, time.monotonic()
        if not assigned or (self._resumed and now < self._check_topics_at):
            return True
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                ids = await internals.topic_ids(self._consumer, self._settings.input_topics)
                commits = (
                    {} if self._resumed else await internals.commits(self._consumer, list(assigned))
                )
        except connection.FAILURES as error:
            if isinstance(error, connection.DENIED):
                raise
            log.debug("topics not checked", reason=connection.explain(error))
            await asyncio.sleep(0.25)
            return False
        if self.assigned is not assigned:
            return False
        if replaced := [topic for topic, id in ids.items() if known.setdefault(topic, id) != id]:
            for topic in replaced:
                self._report_replaced(topic)
            raise Unavailable("a topic was replaced")  # The next member finds the old id's notes.
        if not self._resumed:
            self._resumed = True
            for partition in assigned:
                self._resume(partition, *commits.get(partition, (-1, "")))
        self._check_topics_at = now + TOPIC_CHECK_GAP_S
        return True

    def _resume(self, partition: TopicPartition, offset: int, metadata: str | None) -> None:
        ids, position = self._topic_ids, internals.position(self._consumer, partition)
        if offset < 0:
            if position:  # It may be from an offset that Kafka has since deleted with its topic.
                internals.start_from_earliest(self._consumer, partition)
            return
        try:
            note = msgspec.json.decode(metadata or "", type=_Note)
        except msgspec.DecodeError:
            note = _Note()
        if note.given_type != self._given_type(partition):
            note.left = {}  # Its records now have another type, so going back would skip them.
        if note.topic_id and note.topic_id != ids.setdefault(partition.topic, note.topic_id):
            self._report_replaced(partition.topic)
            self._read[partition] = offset = 0
            self.checkpoint(partition)
        elif offset == min([it.first for it in note.left.values()], default=None):
            for stretch in note.left.values():
                stretch.inherited = True
            self._read[partition] = offset = note.read
            self.left[partition] = note.left
        if position != offset:
            self._consumer.seek(partition, offset)

    def _given_type(self, partition: TopicPartition) -> str:
        intake = self._settings.kafka_intake.get(partition.topic)
        return intake.type if intake else ""

    def _report_replaced(self, topic: str) -> None:
        self._alarm(
            "offsets_lost",
            f"The topic {topic} was deleted and created again, and is read from its start. Have "
            "producers send again what the old one held unread.",
        )

    async def take(self) -> list[Message]:
        """What has been fetched already, control events first. It waits for no fetch."""
        internals.raise_background_error(self._consumer)
        if not await self._check_topics() or self.assigned is None:
            return []
        self._set_pauses()
        batch: list[Message] = []
        waiting, size = internals.fetched(self._consumer), 0
        for partition in sorted(waiting, key=lambda p: p.topic != self._topics.control):
            if partition in self.assigned:
                batch += (taken := await self._take_from(partition, BATCH_RECORDS - len(batch)))
                if len(batch) >= BATCH_RECORDS:
                    break
                if (size := size + sum(map(size_of, taken))) >= internals.BATCH_BYTES:
                    break
        self._between_batches.clear()
        return batch

    @property
    def holds_batch(self) -> bool:
        """False once a rebalance has taken the batch away."""
        return bool(self._taken)

    def finish(self, left: Left) -> None:
        """The batch is durable but for what is `left`, so its other offsets may be committed."""
        for partition, (_, end) in self._taken.items():
            self._read[partition] = end
            for type, stretch in left.get(partition, {}).items():
                self.left.setdefault(partition, {}).setdefault(type, stretch).end = stretch.end
            self.checkpoint(partition)
        self._taken.clear()
        self._between_batches.set()

    def checkpoint(self, partition: TopicPartition) -> None:
        """Have the first offset that is not durable committed."""
        read, left = self._read[partition], self.left.get(partition, {})
        topic_id = self._topic_ids.get(partition.topic, "")
        note = msgspec.json.encode(_Note(topic_id, read, left, self._given_type(partition)))
        if not left or len(note) > MAX_NOTE_BYTES:
            note = msgspec.json.encode(_Note(topic_id))
        first = min([it.first for it in left.values()], default=read)
        self._uncommitted[partition] = first, note.decode()
        self._commit_wanted.set()

    def rewind(self) -> None:
        """Put the batch back, to be fetched again."""
        for partition, (start, _) in self._taken.items():
            self._consumer.seek(partition, start)
        self._taken.clear()
        self._between_batches.set()

    async def wait(self, timeout_s: float) -> None:
        """Until there may be something to take."""
        if self.assigned and not self.assigned.isdisjoint(internals.fetched(self._consumer)):
            await asyncio.sleep(0)
            return
        self._waiter = internals.next_fetch(self._consumer)
        timer = asyncio.get_running_loop().call_later(timeout_s, self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def keep_committing(self) -> None:
        while True:
            await self._commit_wanted.wait()
            await asyncio.sleep(COMMIT_GAP_S)  # First, so that a lone event's receipt goes ahead.
            self._commit_wanted.clear()
            if not await self.commit(connection.REQUEST_TIMEOUT_S):
                self._commit_wanted.set()
                await asyncio.sleep(1)

    async def commit(self, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(timeout_s), self._committing:
                if offsets := dict(self._uncommitted):
                    await self._consumer.commit(offsets)
        except connection.FAILURES as error:
            log.warning("offsets not committed", reason=connection.explain(error))
            return False
        for partition, offset in offsets.items():
            if self._uncommitted.get(partition) == offset:
                del self._uncommitted[partition]
        return True

    async def measure(self) -> tuple[int, dict[TopicPartition, int | None]]:
        """The lag, and the position, if known, of each partition that ought to be moving.

        It asks the brokers, because fetches say nothing of a paused partition.
        """
        ends = await self._consumer.end_offsets(list(self.assigned or ()))
        lag, behind = 0, {}
        for partition in ends.keys() & (self.assigned or ()):
            taken = self._taken.get(partition)
            position = taken[0] if taken else internals.position(self._consumer, partition)
            if left := self.left.get(partition):
                lag += self._read[partition] - min([it.first for it in left.values()])
            if (position or 0) < ends[partition]:
                lag += 0 if position is None else ends[partition] - position
                if partition not in self._paused:
                    behind[partition] = position
        return lag, behind

    def report_lost(self, partition: TopicPartition, offset: int | None) -> None:
        self._alarm(
            "offsets_lost",
            f"Offset {offset} of {partition.topic}/{partition.partition} is no longer in Kafka, so "
            "events may have been deleted unread. Reading goes on from the earliest that is left. "
            "Have producers send the missing ones again, and check the topic's retention.",
        )

    def _set_pauses(self) -> None:
        now = time.monotonic()
        paused = {partition for partition, end in self._isolated_until.items() if end > now}
        if paused != self._paused:
            self._consumer.pause(*paused - self._paused)
            self._consumer.resume(*self._paused - paused)
            self._paused = paused

    async def _take_from(self, partition: TopicPartition, room: int) -> list[Message]:
        consumer = self._consumer
        where = f"{partition.topic}/{partition.partition}"
        start = safe = internals.position(consumer, partition)
        # After a failure go record by record, to deliver all that precedes the bad one.
        step = 1 if partition in self._suspect else room
        messages: list[Message] = []
        size = 0
        try:
            for _ in range(room // step):
                found = await consumer.getmany(partition, max_records=step)
                messages += found.get(partition, ())
                safe = internals.position(consumer, partition)
                size += size_of(messages[-1]) if found else 0
                if not found or size >= internals.BATCH_BYTES:
                    break
        except errors.NoOffsetForPartitionError:
            internals.start_from_earliest(consumer, partition)
        except errors.OffsetOutOfRangeError:
            internals.start_from_earliest(consumer, partition)
            self.left.get(partition, {}).clear()  # It lay before that offset.
            self.report_lost(partition, start)
        except Exception as error:  # Codecs and the record parser raise all sorts.
            if isinstance(error, errors.RecordTooLargeError):
                start = safe = error.args[2]  # aiokafka has already stepped over the record.
            if safe is None:
                raise
            consumer.seek(partition, safe)
            if partition in self._suspect:
                self._isolated_until[partition] = time.monotonic() + ISOLATION_S
                self._alarm(
                    "partition_unreadable",
                    f"{where} cannot be read at offset {safe}: {connection.explain(error)}. "
                    "Nothing is skipped, and the other partitions go on. See docs/kafka.md.",
                )
            self._suspect.add(partition)
        else:
            if safe != start and partition not in internals.fetched(consumer):
                self._suspect.discard(partition)  # A whole fetch was read without fault.
        if start is not None and safe is not None and safe > start:
            # Positions, not record offsets: they also pass markers and aborted records.
            self._taken[partition] = start, safe
        return messages
