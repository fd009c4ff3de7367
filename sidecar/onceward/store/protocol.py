"""What the runtime needs from a store: compare-and-set on opaque records, and little else.

All times are Unix milliseconds on the store's clock. Every method raises `Unavailable` when the
store gives no answer within its own bounded retries; those retries carry a token, so a call
that ran twice has the effect and the answer of one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from enum import IntEnum, StrEnum
from types import MappingProxyType
from typing import ClassVar, Literal, Protocol

from msgspec import Struct

from onceward.core.record import Stamp

TOMBSTONE_BYTES = 20
"""The longest body that a tombstone may have, before it is encrypted."""
READ_BYTES = 1 << 20
"""A read that is bounded in bytes stops with the record or the commit that reaches this."""
NO_PARTS: Mapping[str, bytes] = MappingProxyType({})


def shard_of(action_id: str, shards: int) -> int:
    """An id is 24 hex digits, and the first of them is its slot."""
    return int(action_id[0], 16) % shards


class Stored(Struct, frozen=True, gc=False):
    id: str
    stamp: Stamp
    body: bytes
    tombstone: bool = False
    """A tombstone's stamp has version 1 and nothing else. It refuses every write."""
    parts: Mapping[str, bytes] = NO_PARTS


class OutboxEvent(Struct, frozen=True, gc=False, array_like=True):
    action_id: str
    kind: Literal["receipt", "state", "history"]
    value: bytes


class LeaseOp(IntEnum):
    """What a write does to the lease."""

    KEEP = 0
    """A live lease stays, and the record stays due at its end. Without one, as DROP."""
    TAKE = 1
    """The fence advances, and the writer holds the lease for `Write.lease_ms`."""
    DROP = 2
    """The record is due at `Write.due_ms`. The fence advances if a lease was recorded."""


class Retire(IntEnum):
    """How a write removes a terminal record. It leaves the due list in both cases."""

    NO = 0
    TOMBSTONE = 1
    DELETE = 2
    """New records begin above the highest version that the shard has deleted, so a write that was
    meant for an id's earlier record cannot match its next."""


class Write(Struct, kw_only=True, gc=False):
    """One change, applied whole or not at all."""

    id: str
    expect: Stamp
    """Epoch, version and fence must be the stored ones. With version 0, the id must be free."""
    body: bytes
    lane: str
    """It changes only after a write that left the record terminal, with no due time or lease."""
    due_ms: int | None
    """When a worker may claim it; None for never."""
    scope: str = ""
    """16 hex digits. A lane's scopes take turns. Until a record ends, its scope never changes."""
    parts: Mapping[str, bytes] = NO_PARTS
    """All that belong to the body, by name. A name always has the same value."""
    stored_parts: Collection[str] = ()
    """The names of those that the expected version has, which need not be sent again."""
    lease: LeaseOp = LeaseOp.KEEP
    lease_ms: int = 0

    needs_lease: bool = False
    """Guard: the stored lease has not run out."""
    not_after_ms: int = 0
    """Guard, unless 0: the store's clock has not passed this."""
    facts: tuple[tuple[str, int], ...] = ()
    """Guard: each (name, version) is this shard's; a fact that was never set has version 0."""

    terminal: int = 0
    """0, or a code from 1 to 7. Constraint: once it is not 0, it never changes."""
    release: int = 0
    """The number of the release that is active afterwards, or 0."""
    closes_release: int = 0
    """Constraint: a stored active release must be `release` or this one."""
    events: tuple[OutboxEvent, ...] = ()
    """Constraint: an id has one receipt, ever."""

    index_add: tuple[tuple[str, int], ...] = ()
    """(index, score). Adding again changes the score."""
    index_remove: tuple[str, ...] = ()
    queue: str = ""
    """A new record joins this queue's tail and gets a `turn`, above every earlier one and no
    lower than the store's clock in microseconds; it is `waiting` unless it is the head. It leaves
    on turning terminal, and is no longer `waiting`. A new head is then promoted: it stops
    `waiting`, its version rises, and it is due at once unless it has a live lease."""
    children: tuple["Write", ...] = ()
    """New records of the same shard, written with this one. One that exists is left alone."""
    retire: Retire = Retire.NO
    intake: bool = False
    """New work, which a store that is out of memory refuses with `Verdict.FULL`."""

    created_ms: int = 0
    """For the journal: it tells apart the lives of an id that was deleted and used again."""
    related: Sequence[str] = ()
    """For the journal: the records that were created in one commit with this one's ending."""

    @property
    def new_parts(self) -> list[str]:
        return [name for name in self.parts if name not in self.stored_parts]

    @property
    def dropped_parts(self) -> list[str]:
        return [name for name in self.stored_parts if name not in self.parts]


class Place(Struct, frozen=True, array_like=True, gc=False):
    """Where a stored record is listed."""

    lane: str
    scope: str
    queue: str
    indexes: list[str]


class Rewrite(Struct, frozen=True, gc=False):
    """The same record in other bytes. Its parts are in the same order."""

    old: Stored
    new: Stored
    move: tuple[Place, Place] | None = None


class Verdict(StrEnum):
    OK = "ok"
    STALE = "stale"
    """`expect` is not the stored stamp."""
    NO_LEASE = "no_lease"
    LATE = "late"
    """`not_after_ms` has passed."""
    FACT_CHANGED = "fact_changed"
    FULL = "full"
    TERMINAL = "terminal"
    SECOND_RECEIPT = "second_receipt"
    SECOND_RELEASE = "second_release"


class Outcome(Struct, frozen=True, gc=False):
    verdict: Verdict
    stamp: Stamp
    """After OK, the stamp that this write produced."""
    current: Stored | None = None
    """After any other verdict, what the store holds now; None if the id is free."""


class Claimed(Struct, frozen=True, gc=False):
    records: list[Stored]
    due_ms: dict[str, int]
    """For each lane asked for that has records left, a time before which none is due."""

    @property
    def next_due_ms(self) -> int | None:
        return min(self.due_ms.values(), default=None)


class Due(Struct, frozen=True, gc=False):
    """The signal `due`, which tells every worker when a lane of a shard has work."""

    shard: int
    at_ms: int | None
    """From a write, the due time of its record. From a claim, that of the lane: 0 if it left due
    records behind, and None if the lane is empty."""
    claimer: str
    """Empty from a write, and `NOBODY` from a claim that took nothing."""
    lane: str

    NOBODY: ClassVar[str] = "-"

    def __str__(self) -> str:
        return f"{self.shard} {'' if self.at_ms is None else self.at_ms} {self.claimer} {self.lane}"

    @classmethod
    def read(cls, text: str) -> "Due":
        shard, at_ms, claimer, lane = text.split(" ", 3)
        return cls(int(shard), int(at_ms) if at_ms else None, claimer, lane)


class Fact(Struct, frozen=True, gc=False):
    """A small named value that every shard has a copy of: a key rule, an incident, a pause."""

    version: int = 0
    value: bytes = b""


class Position(Struct, frozen=True, gc=False, order=True):
    """A place in an index, ordered by score and then by id."""

    score: int
    id: str


class OutboxBatch(Struct, frozen=True, gc=False):
    events: list[OutboxEvent]
    cursor: str
    """Opaque: names the end of this batch. A cursor from another store's life matches nothing."""
    unmarked: bool = False
    """The cursor should be published even without events, as a mark of how far the store is."""


class Depth(Struct, frozen=True, gc=False):
    """How much work waits, over all shards."""

    due: dict[str, int]
    """By lane, the records that are due now."""
    outbox: int
    """Events not yet published."""
    outbox_age_ms: int


class Limit(Struct, frozen=True, gc=False):
    """A fleet-wide limit. 0 switches a part off."""

    name: str
    interval_us: int = 0
    """Permits are this far apart on average..."""
    burst: int = 1
    """...and at most this many may be granted at once."""
    concurrency: int = 0
    """Permits that may be held at the same time."""


class Reading(Struct, frozen=True, gc=False):
    """One look at the store's clock, taken between two `loop.time()` values of this process."""

    store_ms: int
    asked_at: float
    answered_at: float


Signal = Literal["due", "changed", "outbox", "facts"]
"""What a listener can wait for, and the names that it is then given.

due: a `Due` for each lane that was claimed from, or in which a write left a due time and no lease.
changed: ids of actions that wrote a receipt or state event.
outbox: shards, as decimal text, that have new events, or after `mark ` an unmarked change.
    To its own process, a store may add the arguments of `Publisher.expect`, after spaces.
facts: names of facts that were set.
"""


class Store(Protocol):
    @property
    def shards(self) -> int:
        """Recorded in the store, and known once it is open."""

    @property
    def reading(self) -> Reading:
        """Set by `open`, and refreshed by every `commit`, `claim`, `renew` and `ping`."""

    async def open(self) -> None:
        """Connect, and check the server and the stored format. Raises `SetupError`."""

    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Return only if every shard answers and is open."""

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        """Apply writes to distinct ids in order, in one call and one durability wait.

        What is returned is durable, and that includes the `current` record of a failed guard.
        """

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        """Lease up to so many due records of each lane, and up to `READ_BYTES` of their parts.

        Those without a scope and those whose lease ran out come first, by their due time. Then the
        scopes take turns, and one that had nothing waiting goes first. Each record's fence and
        version advance, and it is next due when the lease ends. A count of 0 only asks the time.
        """

    async def renew(
        self, shard: int, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
    ) -> list[bool]:
        """Extend each (id, lane, stamp) whose epoch and fence stand and whose lease is live."""

    async def load(self, ids: Sequence[str], bounded: bool = False) -> list[Stored | None]:
        """Read records of any shards. What is returned is durable.

        If `bounded`, the list may end early, after `READ_BYTES` of one shard's parts.
        """

    async def scan(
        self, index: str, *, after: Position | None = None, limit: int, reverse: bool = False
    ) -> list[Position]:
        """One page of an index, merged over all shards, starting just past `after`."""

    async def count(self, indexes: Sequence[str]) -> list[int]: ...

    async def histogram(self, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
        """The entries of all these indexes with a score from each edge up to below the next."""

    async def depth(self, lanes: Sequence[str]) -> Depth: ...

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        """This shard's copies."""

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        """Shard 0's copies of the facts whose names start so."""

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        """Compare-and-set on shard 0, and return whether it was set and the fact as it now is.

        Either way, this returns only once every shard durably has that version or a later one.
        """

    async def lead(self, duty: str, holder: str, lease_ms: int) -> bool:
        """Take or extend the lease on a duty that one sidecar does. 0 ms gives it up."""

    async def read_outbox(self, shard: int, limit: int, after: str = "") -> OutboxBatch:
        """The oldest unpublished events, all durable, in whole commits.

        It stops at `limit` events or `READ_BYTES`. A relay passes as `after` the cursor of its last
        batch, once it has advanced past that. The store may then answer from this process's memory.
        """

    async def advance_outbox(self, shard: int, cursor: str) -> None:
        """Drop the events up to a cursor. An old or foreign cursor changes nothing."""

    async def take_permit(self, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
        """Take a permit under all the limits and return 0, or take none and return the wait in ms.

        The wait is a hint where a concurrency limit is the cause. A permit that is never
        returned lapses after `hold_ms`.
        """

    async def return_permit(self, holder: str, limits: Sequence[Limit]) -> None: ...

    def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        """Yield names as any process signals them, until the iterator is closed or cancelled.

        An empty list means that signals may have been missed, so look at everything. It is yielded
        first, once listening has begun, and again after each reconnection. This never raises
        `Unavailable`.
        """


class Rewritable(Store, Protocol):
    """A store that can be read whole, and converted in place. No version changes, and no lease."""

    def ids(self) -> AsyncIterator[list[str]]:
        """Of all records and tombstones that exist throughout, some perhaps twice."""

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        """Replace each body that is still the old one, and each part that is still there."""

    async def rewrite_facts(self, convert: Callable[[str, Fact], tuple[str, Fact] | None]) -> None:
        """Give each the name and value that `convert` returns, unless it changes meanwhile.

        If another fact has that name already, it stays and this one is dropped.
        """

    async def rewrite_events(self, convert: Callable[[OutboxEvent], OutboxEvent]) -> None:
        """Nothing else may use the outbox until this has once run to its end."""

    async def compact(self) -> str:
        """Remove replaced values from the store's files. Returns what is left to a person."""


async def walk(
    store: Rewritable,
    load: Callable[[Sequence[str], bool], Awaitable[list[Stored | None]]] | None = None,
) -> AsyncIterator[list[Stored]]:
    """Every record and tombstone, in pages of bounded size. It may run beside the sidecars.

    `load` takes the place of `Store.load` for a store that is closed.
    """
    async for ids in store.ids():
        while ids:
            found = await (load or store.load)(ids, True)
            yield list(filter(None, found))
            ids = ids[len(found) :]


async def load_in_pieces(store: Store, ids: Sequence[str]) -> AsyncIterator[list[Stored | None]]:
    """For a reader that need not hold all of these records at once."""
    while ids:
        yield (found := await store.load(ids, True))
        ids = ids[len(found) :]
