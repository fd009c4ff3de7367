"""What a relay needs beside a shard's outbox: its cursor, its mark, and the hand-over of events.

Under `fsync` a cursor carries a mark to Kafka. A mark says how far a shard's history has come: a
server, and a counter that was on its disk. A server that is met for the first time must have that
much, or it holds an older copy.

The hand-over passes the events of this process's commits to its relay, which then need not read
them back. The store still holds them, so nothing here has to survive. A commit is kept only once it
is durable, and only if it comes straight after what the relay has. So the relay gets what a read of
the store would give it, and a commit of another process sends it back to the store.
"""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from onceward.store.protocol import READ_BYTES, OutboxBatch, OutboxEvent

_CURSOR = re.compile(r"(\w+)\.([0-9]+)\.([0-9]+)/([0-9]+-[0-9]+)?(?:/(\w*)/([0-9]+))?")


class Cursor(NamedTuple):
    identity: str = ""
    epoch: int = 0
    shard: int = 0
    last: str = ""
    """The stream id of the last commit whose events were published, if there were any."""
    server: str = ""
    counter: int = 0

    def __str__(self) -> str:
        return "{}.{}.{}/{}/{}/{}".format(*self)

    @classmethod
    def read(cls, text: str | None) -> "Cursor":
        """One that is not a Redis store's matches no shard."""
        if not (found := _CURSOR.fullmatch(text or "")):
            return cls()
        identity, epoch, shard, last, server, counter = found.groups("")
        return cls(identity, int(epoch), int(shard), last, server, int(counter or 0))

    @property
    def keep_from(self) -> str | None:
        written_ms, _, sequence = self.last.partition("-")
        return f"{written_ms}-{int(sequence) + 1}" if self.last else None


class Marks:
    def __init__(self, read_cursor: Callable[[int], Awaitable[str | None]]) -> None:
        """`read_cursor` gives what a shard's relay last committed."""
        self._read_cursor = read_cursor
        self.known: dict[tuple[str, int], Cursor] = {}
        """By server and shard, the cursor as it stood after that server was met."""

    async def learn(self, server: str, shard: int) -> None:
        self.known[server, shard] = Cursor.read(await self._read_cursor(shard))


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
