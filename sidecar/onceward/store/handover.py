"""Passes the events of this process's commits to its relay, which then need not read them back.

The store still holds them, so nothing here has to survive. A commit is kept only once it is
durable, and only if it comes straight after what the relay has. So the relay gets what a read of
the store would give it, and a commit of another process sends it back to the store.
"""

import asyncio
from collections import deque

from onceward.store.protocol import READ_BYTES, OutboxBatch, OutboxEvent


class Handover:
    """For one shard. A position is any number that grows with each commit's events."""

    def __init__(self) -> None:
        self.idle = False
        """The last read found nothing, and no commit with events has begun here since."""
        self._cursor = ""
        """Of the last batch that was read or taken."""
        self._end: int | None = None
        """The position after all that was read, taken or kept."""
        self._kept: deque[tuple[OutboxBatch, int]] = deque()
        self._bytes = 0
        self._committed: asyncio.Event | None = None

    def note_read(self, batch: OutboxBatch, end: int) -> None:
        self.idle, self._cursor, self._end, self._bytes = not batch.events, batch.cursor, end, 0
        self._kept.clear()

    def expect(self) -> asyncio.Event:
        """A commit with events begins. Set the result when it has ended, in whatever way."""
        self.idle, self._committed = False, asyncio.Event()
        return self._committed

    def keep(self, batch: OutboxBatch, start: int, end: int) -> None:
        if start == self._end and self._bytes < READ_BYTES:
            size = sum([len(event.value) for event in batch.events])
            self._kept.append((batch, size))
            self._end, self._bytes = end, self._bytes + size

    async def take(self, after: str, limit: int) -> OutboxBatch | None:
        """What follows the cursor, if that is here or about to be."""
        if after and after == self._cursor and self._committed and not self._kept:
            await self._committed.wait()
        if after != self._cursor or not self._kept:
            return None
        events: list[OutboxEvent] = []
        while self._kept and len(events) < limit:
            batch, size = self._kept.popleft()
            events += batch.events
            self._cursor, self._bytes = batch.cursor, self._bytes - size
        return OutboxBatch(events, self._cursor)
