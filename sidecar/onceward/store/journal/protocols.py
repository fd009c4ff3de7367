"""What the journal needs: a log, and a store that can be mended, or emptied and filled again.

Every method raises `Unavailable` when its server gives no answer.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from onceward.core.record import Stamp
from onceward.store.protocol import Fact, OutboxEvent, Place, Store, Stored, Write
from onceward.store.shared import FORMAT


class Part(IntEnum):
    """The log's two partitions."""

    FRAMES = 0
    MARKERS = 1
    """One record for each recovery. It is never shortened, so its end is the current epoch."""


class Anchor(NamedTuple):
    """A frame that was acknowledged in its epoch. A shard keeps the latest that it was told of.

    A write goes to the store before the log. So any copy of the shard that holds an anchor has all
    that the log holds up to there, and a log without that frame is behind the store.
    """

    offset: int
    tag: str


class Tip(Struct):
    """How far one process knows the log to reach. Its writer and its store share it."""

    anchor: Anchor | None = None
    """The one that every call takes to the store."""
    offset: int = -1
    """The highest of any anchor that it has made or seen."""
    counters: dict[int, int] = {}
    """By shard, the most writes that it knows of in this epoch. Every append takes them along."""
    catch_up: Callable[[int], Awaitable[None]] | None = None
    """Raises `counters` to those of the frames after an offset."""


class Log(Protocol):
    async def append(self, part: Part, values: Sequence[bytes]) -> int:
        """Return the last value's offset once all are durable. A failed call may still write."""

    async def end(self, part: Part) -> int:
        """The offset after the last durable value."""

    def read(
        self, part: Part, end: int, start: int = 0, committed: bool = True
    ) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        """Each (offset, value) that is left before `end`.

        If `committed`, it waits for the relays' open transactions, and leaves out aborted ones.
        """

    async def frame_at(self, offset: int) -> bytes | None:
        """Empty if there is none, and None if it was dropped. It waits for no relay."""

    async def drop_frames_before(self, offset: int) -> None: ...

    async def fence_relays(self, shards: int) -> list[str | None]:
        """Settle each relay's open publication, make its next one fail, and return its cursor."""

    async def close(self) -> None: ...


def is_sealed(log: Log) -> bool:
    return getattr(log, "sealed", False)


class Condition(Struct, frozen=True, kw_only=True):
    """How a store stands."""

    identity: str = ""
    """Empty for a store that does not exist."""
    epoch: int = 0
    """The highest of its shards. 0 for a store that was never journaled."""
    problem: str = ""
    """Why it is closed. Empty if every shard is open, in one epoch, on its recorded server."""
    used: bool = False
    """It has a fact, as any store does that a worker ever ran on."""
    recovery: str = ""
    """The progress of a recovery whose lease is live."""
    format: int = FORMAT
    """The lowest of its shards."""
    least_epoch: int = 0
    has_key: bool = False
    """This process has a data key for it."""
    address: str = ""
    """Where this process was told to find it."""
    anchor: Anchor | None = None
    """The latest of its shards."""
    replay_from: Anchor | None = None
    """The least, if every shard is an unchanged copy of how it once stood."""


class Restored(Struct, frozen=True, gc=False):
    """A record to put back, with no lease and no release. A terminal one has had its receipt."""

    stamp: Stamp
    write: Write
    """Its guards, lease and events do not count. In a queue, all but the head end up waiting."""
    replaces: Place | None = None


class Restorable(Store, Protocol):
    """Its `Store` methods raise `StoreLost` unless the shard is open in the adopted epoch.

    A shard closes when its data is gone, or when another server than the recorded one holds it.
    `inspect` and `adopt` take the place of `open`.
    """

    async def inspect(self) -> Condition:
        """Find the current servers, learn `shards` and `reading`, and change nothing."""

    def adopt(self, identity: str, epoch: int, tip: Tip) -> None:
        """Calls that start from now on belong to this epoch."""

    async def lead_recovery(self, holder: str, progress: str, lease_ms: int) -> bool:
        """As `lead`, but on a closed store. It only saves work: epochs keep recoveries apart."""

    async def clear(self, identity: str, epoch: int) -> None:
        """Close and empty every shard for this epoch.

        This and all that follow raise `StoreLost` if a later recovery has begun, or if the store
        has lost anything of this one.
        """

    async def resume(self, identity: str, epoch: int, cursors: Sequence[str | None]) -> list[int]:
        """In place of `clear`: close every shard as `inspect` last found it, and void its leases.

        It drops the events that the relays' cursors cover, and returns the highest version that
        each shard has deleted.
        """

    async def held(self, ids: Sequence[str]) -> dict[str, Stored]:
        """Those that the closed store has."""

    async def held_ahead(self, id: str, queue: str, turn: int) -> list[str]:
        """The ids before this turn in a queue of this id's shard."""

    async def held_facts(self) -> dict[str, Fact]:
        """Each in the latest version that any shard has."""

    def held_events(self) -> AsyncIterator[list[OutboxEvent]]: ...

    async def drop_anchors(self) -> None:
        """Close the store, and have the next recovery rebuild it whole."""

    async def restore(
        self,
        records: Sequence[Restored] = (),
        events: Sequence[OutboxEvent] = (),
        facts: Mapping[str, Fact] | None = None,
    ) -> None: ...

    async def reopen(self, anchor: Anchor) -> None:
        """Open every shard, and tell every listener to look at everything."""
