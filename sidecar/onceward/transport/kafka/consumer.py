"""Takes in the input topics. An offset is committed only once it is durable (R11)."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Callable
from functools import partial

import structlog
from aiokafka import TopicPartition
from msgspec.structs import replace

from onceward.errors import OncewardError, SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import (
    DENIED,
    FAILURES,
    GROUP_REFUSALS,
    REQUEST_TIMEOUT_S,
    explain,
)
from onceward.transport.kafka.member import Member
from onceward.transport.kafka.reader import read_partition
from onceward.transport.message import Message, Reading, Stretches, Taker


def as_events(settings: KafkaSettings, messages: list[Message]) -> list[Message]:
    """Those from before their topic's `since` are left out."""
    if not (topics := settings.kafka_intake):
        return messages
    return [
        as_event(it, topic.type) if topic and topic.type else it
        for it in messages
        if (topic := topics.get(it.topic)) is None or topic.includes(it.timestamp_ms or 0)
    ]


def as_event(message: Message, type: str) -> Message:
    """A record of plain JSON from a topic of `kafka_intake`, as a CloudEvent in binary mode.

    No header of the producer's can change the type, or make the value an envelope.
    """
    kept = [
        (name, value)
        for name, value in message.headers
        if not name.lower().startswith(("ce_", "ce-", "content-type"))
    ]
    attributes = {
        "specversion": "1.0",
        # With the time, since a topic that is created again uses its offsets again.
        "id": f"{message.partition}-{message.offset}-{message.timestamp_ms}",
        "source": f"/kafka/{message.topic}",
        "type": type,
    }
    added = [(f"ce_{name}", value.encode()) for name, value in attributes.items()]
    traces = [("ce_traceparent", value) for name, value in kept if name == "traceparent"]
    return replace(message, headers=(*kept, *added, *traces))


log = structlog.get_logger()

LEAVE_S = 2
MEASURE_GAP_S = 2
ALARM_GAP_S = 300
TURN_S = 1
"""How long reading ahead and going back each go on while the other has work."""


class _HandleFailed(Exception):
    """Carries the taker's own error, as its cause, past the code that retries Kafka's."""


def _lines_with_room(stretches: Stretches, taker: Taker) -> list[Stretches]:
    lines: dict[str, Stretches] = {}
    for type, stretch in stretches.items():
        lines.setdefault(taker.line_of(type), {})[type] = stretch
    return [it for it in lines.values() if all(map(taker.has_room, it))]


def _first(stretches: Stretches) -> int:
    return min([it.first for it in stretches.values()])


class Consumer:
    """A member of the namespace's consumer group, which outlasts any outage of Kafka.

    `on_alarm(code, detail)` gets `offsets_lost`, `partition_unreadable` and `kafka_refused`.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        *,
        on_alarm: Callable[[str, str], None],
        stall_s: float = 120,
    ) -> None:
        self._settings = settings
        self._on_alarm = on_alarm
        self._stall_s = stall_s
        self._member: Member | None = None
        self._task: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._handling_since: float | None = None
        self._held_up_at = 0.0
        self._answering = True
        self._leaving = False
        self._turns = 0
        self._alarmed_at: dict[tuple[str, str], float] = {}
        self.lag = 0
        """Offsets not yet handled on this member's partitions, as of a few seconds ago."""

    @property
    def ready(self) -> bool:
        """In the group, with Kafka answering. A rebalance or a pause does not change it."""
        return self._member is not None and self._member.connected and self._answering

    @property
    def stalled(self) -> bool:
        """One batch has hung for `stall_s`. An outage, which no restart cures, is not
        a stall, and a wedged Kafka client is replaced from within."""
        since = self._handling_since
        return since is not None and time.monotonic() - since > self._stall_s

    async def run(self, taker: Taker) -> None:
        """Pass batches to the taker, one at a time, until `stop`.

        Any exception of its but `Unavailable` ends the run.
        """
        self._task = task = asyncio.create_task(self._keep_joining(taker))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            await self.stop(timeout_s=0)
            raise
        if not task.cancelled() and (error := task.exception()):
            raise (error.__cause__ or error) if isinstance(error, _HandleFailed) else error

    async def stop(self, timeout_s: float = 5) -> None:
        """Give the batch in hand `timeout_s`, then commit and leave within about 2 s more."""
        first = not self._stopping.is_set()
        self._stopping.set()
        if (task := self._task) is None:
            return
        if first:
            if self._handling_since is not None:
                await asyncio.wait([task], timeout=timeout_s)
            if not self._leaving:
                task.cancel()
        await asyncio.wait([task], timeout=timeout_s + LEAVE_S + 1)

    async def _keep_joining(self, taker: Taker) -> None:
        failures = 0
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                await self._be_member(taker)
            except (OncewardError, *FAILURES) as error:
                reason = explain(error)
                if isinstance(error, (SetupError, *DENIED, *GROUP_REFUSALS)):
                    self._alarm("kafka_refused", f"Cannot consume: {reason}.")
                log.warning("not consuming; will try again", reason=reason)
                failures = failures + 1 if time.monotonic() - began < 30 else 1
                await self._back_off(failures + 3)

    async def _be_member(self, taker: Taker) -> None:
        member = Member(self._settings, self._alarm)
        helpers: list[asyncio.Task[None]] = []
        try:
            await member.join()
            self._member, self._answering = member, True
            helpers += map(asyncio.create_task, (member.keep_committing(), self._watch(member)))
            went_back_at = time.monotonic()
            while not self._stopping.is_set():
                for helper in helpers:
                    if helper.done():
                        helper.result()
                if batch := await member.take():
                    await self._deliver(member, batch, taker)
                    await asyncio.sleep(0)  # Heartbeats share the loop, and a taker may not yield.
                    if time.monotonic() - went_back_at < TURN_S:
                        continue
                else:
                    member.finish({})
                went_back = await self._go_back(member, taker)
                went_back_at = time.monotonic()
                if not (batch or went_back):
                    await member.wait(0.1 if any(member.left.values()) else 1)
        finally:
            self._member, self.lag, self._leaving = None, 0, True
            for helper in helpers:
                helper.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)
            await member.leave(LEAVE_S)
            self._leaving = False

    async def _deliver(self, member: Member, batch: list[Message], taker: Taker) -> None:
        for failures in itertools.count(1):
            if await self._hand(taker, batch, reading := Reading(member.left)):
                return member.finish(reading.left)
            await self._back_off(failures)
            if self._stopping.is_set() or not member.holds_batch:
                return member.rewind()

    async def _hand(self, taker: Taker, batch: list[Message], reading: Reading) -> bool:
        self._handling_since = time.monotonic()
        try:
            await taker.take(as_events(self._settings, batch), reading)
        except Unavailable as error:
            log.warning("events not admitted; will try again", reason=str(error))
            self._held_up_at = time.monotonic()
            return False
        except Exception as error:
            raise _HandleFailed from error
        finally:
            self._handling_since = None
        return True

    async def _go_back(self, member: Member, taker: Taker) -> bool:
        """Read, for one turn, a stretch whose type has room. False if that brought nothing."""
        lines = [
            (partition, line)
            for partition, stretches in member.left.items()
            for line in _lines_with_room(stretches, taker)
        ]
        if not lines or self._stopping.is_set():
            return False
        self._turns += 1
        partition, line = lines[self._turns % len(lines)]
        (topic, number), left = partition, member.left[partition]
        start, end = _first(line), max([it.end for it in line.values()])
        # Other types come along where they can, so that one pass serves them all.
        others = [it for it in _lines_with_room(left, taker) if _first(it) >= start]
        wanted = {type: stretch for it in others for type, stretch in it.items()}

        def advance(offset: int, refused: Stretches) -> bool:
            if member.left.get(partition) is not left:
                return False  # A rebalance has taken the partition.
            for type, stretch in list(wanted.items()):
                stretch.first = (
                    refused[type].first if type in refused else max(stretch.first, offset)
                )
                if stretch.first >= stretch.end:
                    del left[type], wanted[type]
            member.checkpoint(partition)
            return not (refused or self._stopping.is_set())

        lost, until = partial(member.report_lost, partition, start), time.monotonic() + TURN_S
        batches = read_partition(
            self._settings, topic, number, start, end, timeout_s=REQUEST_TIMEOUT_S, on_lost=lost
        )
        try:
            async with contextlib.aclosing(batches):
                async for batch in batches:
                    if not await self._hand(taker, batch, reading := Reading({}, wanted)):
                        await self._back_off(6)
                        return False
                    goes_on = advance(batch[-1].offset + 1, reading.left.get(partition, {}))
                    if not goes_on or time.monotonic() > until:
                        return True
        except Unavailable as error:
            log.warning("events that were left are not read; will try again", reason=str(error))
            return False
        advance(end, {})
        return True

    async def _watch(self, member: Member) -> None:
        """Keep `lag` and `ready` true, and raise if the client needs replacing."""
        healthy_at = time.monotonic()
        still: dict[tuple[TopicPartition, int | None], float] = {}
        while True:
            await asyncio.sleep(MEASURE_GAP_S)
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    self.lag, behind = await member.measure()
                self._answering = True
            except FAILURES as error:
                if self._answering:
                    log.warning("Kafka is not answering", reason=explain(error))
                self._answering, behind = False, {}
            now = time.monotonic()
            if self.ready and member.assigned is not None:
                healthy_at = now
            elif now - healthy_at > self._stall_s / 2:
                # A new client also finds brokers that have moved, and reads rotated secrets.
                raise Unavailable("Kafka has not answered for a long time")
            if self._handling_since is not None and now - self._handling_since > MEASURE_GAP_S:
                self._held_up_at = now
            still = {place: still.get(place, now) for place in behind.items()}
            for (partition, offset), since in still.items():
                if now - max(since, self._held_up_at) > self._stall_s:
                    # aiokafka only logs most errors that a broker reports for a fetch.
                    at = "its group's offset" if offset is None else f"offset {offset}"
                    detail = (
                        f"{partition.topic}/{partition.partition} has more records, but none "
                        f"arrives at {at}. Check the broker's log."
                    )
                    self._alarm("partition_unreadable", detail)
                    raise Unavailable(detail)

    async def _back_off(self, failures: int) -> None:
        delay_s = min(0.025 * 2 ** min(failures, 10), 3) * random.uniform(0.5, 1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay_s):
                await self._stopping.wait()

    def _alarm(self, code: str, detail: str) -> None:
        now = time.monotonic()
        self._alarmed_at = {k: at for k, at in self._alarmed_at.items() if now - at < ALARM_GAP_S}
        if (code, detail) not in self._alarmed_at:
            self._alarmed_at[code, detail] = now
            self._on_alarm(code, detail)
