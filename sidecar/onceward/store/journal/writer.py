"""Appends entries for one epoch, and makes sure that any later recovery will read them.

A recovery appends its marker, waits the horizon, and only then reads. So an entry is safe if,
less than a horizon before it was acknowledged or at any time after, the log had no newer marker.
This asks nothing of the store, and so also holds beside a deposed primary that still answers.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.store.journal.frames import Form, Frame, JournalEntry, batches_of, encode, new_tag
from onceward.store.journal.markers import raise_counters
from onceward.store.journal.protocols import Anchor, Log, Part, Tip
from onceward.store.protocol import OutboxEvent, Stored

_REMEMBERED = 20_000

_Result = asyncio.Task[Unavailable | None]
"""Shared by many callers, any of whom may be cancelled, so it returns its error."""


class Writer:
    def __init__(self, log: Log, epoch: int, horizon_s: float, tip: Tip) -> None:
        self.epoch = epoch
        self._tip = tip
        self._log = log
        self._horizon_s = horizon_s
        self._loop = asyncio.get_running_loop()
        self._looked_at = float("-inf")
        """When the latest look began that found no newer marker."""
        self._look: _Result | None = None
        self._waiting: list[JournalEntry] | None = None
        self._flush: _Result | None = None
        self._tasks: dict[_Result, None] = {}
        self._bodies: dict[str, tuple[int, int]] = {}
        """By id, the version and the hash of the body that this process last journaled."""
        self._events: dict[int, None] = {}
        self._unread_after: list[int] = []
        self._reading = asyncio.Lock()
        self._read_error: Unavailable | None = None

    def has(self, id: str, body: bytes) -> bool:
        """Whether this process lately journaled the same."""
        return id in self._bodies and self._bodies[id][1] == hash(body)

    def note_claim(self, claimed: Stored) -> None:
        """A claim raises a record's version, and leaves its body and its parts as they were."""
        if self.has(claimed.id, claimed.body):
            self._bodies[claimed.id] = claimed.stamp.version, hash(claimed.body)

    def has_version(self, id: str, version: int) -> bool:
        return id in self._bodies and self._bodies[id][0] == version

    def has_event(self, event: OutboxEvent) -> bool:
        return hash(event.value) in self._events

    async def write(self, entries: Sequence[JournalEntry]) -> None:
        """All entries that wait at the same moment share one append."""
        if not entries:
            return
        if self._waiting is None:
            self._waiting = []
            self._flush = self._spawn(self._flush_after(self._flush, self._waiting))
        self._waiting += entries
        assert self._flush
        await _outcome(self._flush)

    async def settle(self) -> None:
        """Wait for the appends under way, however they end."""
        if self._flush and not self._flush.done():
            await asyncio.wait([self._flush])

    async def append(self, frames: Sequence[Frame]) -> int:
        tip, reached = self._tip, self._tip.offset
        frames[-1].tag, frames[-1].counters = new_tag(), tip.counters
        try:
            offset = await self._log.append(Part.FRAMES, [encode(frame) for frame in frames])
        except Unavailable:
            self._looked_at = float("-inf")  # Start nothing more until the log answers.
            raise
        if offset - len(frames) < reached:
            raise StoreLost("The store is closed: the journal has lost its latest records.")
        await self.confirm_epoch()
        if offset > tip.offset:
            tip.anchor, tip.offset = Anchor(offset, frames[-1].tag), offset
        return offset

    async def confirm_epoch(self) -> None:
        """Return only if no recovery can have begun to read by the time of this call."""
        now = self._loop.time()
        while now - self._looked_at >= self._horizon_s / 2:
            if self._look is None or self._look.done():
                self._look = self._spawn(self._look_for_marker())
            if now - self._looked_at < self._horizon_s:
                return
            await _outcome(self._look)

    async def catch_up(self, after: int) -> None:
        """All calls that wait at the same moment share one read, which begins after they did."""
        self._unread_after.append(after)
        earlier = self._read_error
        async with self._reading:
            if self._read_error is not earlier:  # Else each would wait out a timeout of its own.
                raise Unavailable(str(self._read_error))
            if asked := self._unread_after.copy():
                try:
                    await raise_counters(self._tip.counters, self._log, min(asked), self.epoch)
                except Unavailable as error:
                    self._read_error = error
                    self._unread_after.clear()
                    raise
                del self._unread_after[: len(asked)]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _look_for_marker(self) -> Unavailable | None:
        began = self._loop.time()
        try:
            if await self._log.end(Part.MARKERS) != self.epoch:
                return StoreLost("The store is closed: a recovery from the journal has begun.")
        except (Unavailable, SetupError) as error:
            return Unavailable(str(error))
        self._looked_at = began
        return None

    async def _flush_after(
        self, last: _Result | None, entries: list[JournalEntry]
    ) -> Unavailable | None:
        if last and not last.done():
            await asyncio.wait([last])
        self._waiting = None
        try:
            await self.append([Frame(self.epoch, batch) for batch in batches_of(entries)])
        except Unavailable as error:
            return error
        self._remember(entries)
        return None

    def _remember(self, entries: Sequence[JournalEntry]) -> None:
        bodies, events = self._bodies, self._events
        if len(bodies) > _REMEMBERED or len(events) > _REMEMBERED:
            bodies.clear()
            events.clear()
        for entry in entries:
            if entry.form is not Form.FACT:
                bodies[entry.id] = entry.version, hash(entry.body)
            for event in entry.events:
                events[hash(event.value)] = None

    def _spawn(self, work: Coroutine[Any, Any, Unavailable | None]) -> _Result:
        task = self._loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task


async def _outcome(task: _Result) -> None:
    await asyncio.wait([task])
    if task.cancelled():
        raise Unavailable("The store was closed while the journal was being written.")
    if error := task.result():
        raise type(error)(str(error))
