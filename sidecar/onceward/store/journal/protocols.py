"""What the journal needs: a log, and a store that can be emptied and filled again.

Every method raises `Unavailable` when its server gives no answer.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from enum import IntEnum
from typing import Protocol

from msgspec import Struct

from onceward.core.record import Stamp
from onceward.store.protocol import Fact, OutboxEvent, Store, Write
from onceward.store.shared import FORMAT


class Part(IntEnum):
    """The log's two partitions."""

    FRAMES = 0
    MARKERS = 1
    """One record for each recovery. It is never shortened, so its end is the current epoch."""


class Log(Protocol):
    async def append(self, part: Part, values: Sequence[bytes]) -> int:
        """Return the last value's offset once all are durable. A failed call may still write."""

    async def end(self, part: Part) -> int:
        """The offset after the last durable value."""

    def read(self, part: Part, end: int) -> AsyncGenerator[list[tuple[int, bytes]], None]:
        """Each (offset, value) that is left before `end`, without those of aborted relays."""

    async def drop_frames_before(self, offset: int) -> None: ...

    async def fence_relays(self, shards: int) -> None:
        """Settle each relay's open publication, and make its next one fail."""

    async def close(self) -> None: ...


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


class Restored(Struct, frozen=True, gc=False):
    """A record to put back, with no lease and no release. A terminal one has had its receipt."""

    stamp: Stamp
    write: Write
    """Only id, body, lane, due_ms, terminal, index_add, queue and retire count."""


class Restorable(Store, Protocol):
    """Its `Store` methods raise `StoreLost` unless the shard is open in the adopted epoch.

    A shard closes when its data is gone, or when another server than the recorded one holds it.
    `inspect` and `adopt` take the place of `open`.
    """

    async def inspect(self) -> Condition:
        """Find the current servers, learn `shards` and `reading`, and change nothing."""

    def adopt(self, identity: str, epoch: int) -> None:
        """Calls that start from now on belong to this epoch."""

    async def lead_recovery(self, holder: str, progress: str, lease_ms: int) -> bool:
        """As `lead`, but on a closed store. It only saves work: epochs keep recoveries apart."""

    async def clear(self, identity: str, epoch: int) -> None:
        """Close and empty every shard for this epoch.

        This and the next two raise `StoreLost` if a later recovery has begun, or if the store has
        lost anything of this one.
        """

    async def restore(
        self,
        records: Sequence[Restored] = (),
        events: Sequence[OutboxEvent] = (),
        facts: Mapping[str, Fact] | None = None,
    ) -> None: ...

    async def reopen(self) -> None:
        """Open every shard, and tell every listener to look at everything."""
