"""What moves between a transport and the runtime.

Reading from Kafka never pauses (R20). An action for whose type the store has no room is left where
it is, and so is every later action of its type on that partition, which keeps their order. All else
is taken at once. For each type, a `Stretch` of two offsets says where its actions wait, so memory
does not grow with them. The committed offset stays at the first that was left (R11). Once the type
has room, its stretch is read again.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from onceward.core.reach import EVERYWHERE, Reach
from onceward.store.protocol import OutboxEvent

MAX_PAGE_BYTES = 8 << 20
OVERSIZED = "onceward-oversized"
"""A header with the size of a record that was too large to decompress."""
REDRIVEN_FROM = "onceward-redriven-from"
"""A header with the intake topic whose limits a dead letter keeps on the actions topic."""


class Message(Struct, frozen=True, gc=False):
    """One record as it arrived. From a file, `topic` is its name and `offset` the line."""

    topic: str
    partition: int
    offset: int
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]] = ()
    key: bytes | None = None
    timestamp_ms: int | None = None

    @property
    def place(self) -> tuple[str, int]:
        return self.topic, self.partition


def size_of(record: Message) -> int:
    """About its bytes."""
    size = len(record.key or b"") + len(record.value or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"") + 10
    return size


class Event(Struct, frozen=True, gc=False):
    """A decoded CloudEvent."""

    id: str
    source: str
    type: str
    data: Any
    """The payload as exact JSON values; None for an event without data."""
    time_ms: int | None = None
    attributes: dict[str, str] = {}
    """Every other attribute that is set, by lower-case name, in its canonical string form."""
    reach: Reach = EVERYWHERE
    """That of the credential or the topic by which it came. It is never read from the event."""


MarkKind = Literal["redriven", "dismissed"]


class Mark(Struct, frozen=True):
    """A person's decision on a dead letter."""

    kind: MarkKind
    by: str
    why: str
    at_ms: int


class DeadLetter(Struct, frozen=True, gc=False):
    message: Message
    code: str
    reason: str
    at_ms: int
    id: str = ""
    """Given by the place that keeps it."""
    mark: Mark | None = None
    """The latest. A letter waits until it has one."""


def is_full(page: Sequence[DeadLetter], limit: int) -> bool:
    """Whether more letters may follow this page."""
    return len(page) >= limit or sum([size_of(it.message) for it in page]) >= MAX_PAGE_BYTES


class DeadLetters(Protocol):
    """Where bad input is kept."""

    async def put(self, letters: Sequence[DeadLetter]) -> None:
        """Return once all are durable, or raise `Unavailable`."""

    async def page(
        self, *, after: str | None = None, limit: int, marked: bool = False
    ) -> list[DeadLetter]:
        """Oldest first, past the id `after`. Those with a mark are left out unless asked for.

        A page ends early once it `is_full`.
        """

    async def get(self, ids: Sequence[str]) -> list[DeadLetter]:
        """Those of these letters that are there."""

    async def mark(self, ids: Sequence[str], mark: Mark) -> None:
        """The ids are those of letters that were read."""


class Publisher(Protocol):
    """Where one shard's outbox goes."""

    async def open(self) -> str | None:
        """Fence every earlier publisher of this shard, and return the last cursor published."""

    def expect(self, action_id: str, cursor: str | None) -> None:
        """A hint that a `publish` is near, likely with this action's receipt and with this cursor.

        The hint itself publishes nothing, so it may be wrong.
        """

    async def publish(self, events: Sequence[OutboxEvent], cursor: str) -> None:
        """Publish the events and the cursor together or not at all.

        After `Unavailable`, close and open it again to learn which.
        """

    async def close(self) -> None: ...


class Stretch(Struct, array_like=True):
    """Every action of one type from the offset `first` up to, but without, `end`."""

    first: int
    end: int
    inherited: bool = False
    """An earlier owner of the partition read past some of it."""


Stretches = dict[str, Stretch]
"""Of one partition, by type."""
Left = dict[tuple[str, int], Stretches]
"""By topic and partition."""


class Reading:
    """One pass over a batch. Its `left` counts only if the batch is then durable."""

    def __init__(self, before: Left, again: Stretches | None = None) -> None:
        self.before = before
        """The actions that must not be overtaken."""
        self.again = again
        """When going back, all that is wanted. The rest of the batch was handled before."""
        self.left: Left = {}

    def skips(self, message: Message, type: str) -> bool:
        if self.again is None:
            return False
        stretch = self.again.get(type)
        return not (stretch and stretch.first <= message.offset < stretch.end)

    def leave(self, message: Message, type: str) -> None:
        """Call it in the order of the batch."""
        stretches = self.left.setdefault(message.place, {})
        stretches.setdefault(type, Stretch(message.offset, 0)).end = message.offset + 1


class Taker(Protocol):
    async def take(self, messages: Sequence[Message], reading: Reading) -> object:
        """Return once each message is durable or left. After `Unavailable` they come again."""

    def has_room(self, type: str) -> bool: ...

    def line_of(self, type: str) -> str:
        """The actions of types that share a line keep their order."""
