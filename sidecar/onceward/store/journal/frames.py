"""What is written to the log. Structs are stored by position: add fields only at the end."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from hashlib import blake2b

from msgspec import DecodeError, Struct, msgpack

from onceward.core.record import Stamp
from onceward.errors import SetupError
from onceward.store.protocol import Fact, OutboxEvent, Stored
from onceward.store.shared import FORMAT, FREE

FRAME_BYTES = 200_000
"""A frame is closed once it is this large."""


class Form(IntEnum):
    RECORD = 0
    TOMBSTONE = 1
    DELETED = 2
    FACT = 3
    EVENTS = 4
    """Only its events count."""


class JournalEntry(Struct, array_like=True, omit_defaults=True, gc=False):
    """One state of one action or fact. Whatever their order in the log, the newest one counts."""

    id: str
    form: Form
    body: bytes = b""
    epoch: int = 0
    version: int = 0
    fence: int = 0
    leased: bool = False
    turn: int = 0
    events: tuple[OutboxEvent, ...] = ()
    related: tuple["JournalEntry", ...] = ()
    """Records that were created in one commit with it, and so must survive with it."""
    born_ms: int = 0
    """Tells apart the lives of an id that was deleted and used again. 0: see the body."""
    published: bool = False
    """Set by a checkpoint: its receipt has been published."""
    oldest: bool = False
    """Set by a relay: its events are the action's first unpublished ones, of whatever version."""
    parts: dict[str, bytes] = {}
    """All that the body names. One is empty if the entry of the version before has it."""

    def stored(self, stamp: Stamp = FREE) -> Stored:
        return Stored(self.id, stamp, self.body, self.form is Form.TOMBSTONE, self.parts)

    def size(self) -> int:
        values = [self.body, *self.parts.values(), *[event.value for event in self.events]]
        return 64 + sum(map(len, values)) + sum([other.size() for other in self.related])


class Frame(Struct, array_like=True, omit_defaults=True, gc=False):
    """One record of the log. It is void if a frame of a later epoch lies before it."""

    epoch: int
    entries: Sequence[JournalEntry] = ()
    marks: Sequence[bytes] = ()
    """The keys of events that were published. These are never void."""
    copied: bool = False
    """A checkpoint wrote it."""
    complete_from: int = 0
    """It ends a checkpoint, after which nothing before this offset is needed."""
    tag: str = ""
    """Random, so that an anchor names this frame and not only its offset."""
    counters: dict[int, int] = {}
    """By shard, how many writes its writer had seen. A shard with fewer is an older copy."""


class Move(Struct, frozen=True, kw_only=True):
    """Makes a marker a step of `onceward migrate`. The one that ends a move has an identity."""

    source: str
    """The identity of the store that is left, or empty if the journal has all of it."""
    target: str
    filled_in: int = 0
    """The epoch in which the target was filled."""
    tag: str = ""
    follows: str = ""
    """It counts only if this is the tag of the step before it."""
    left: str = ""
    """The address of the Redis that is left, by which it is known once it has been emptied."""


class Marker(Struct, frozen=True, kw_only=True):
    """Begins a recovery, or under `fsync` bears witness to the store's identity."""

    durability: str
    identity: str
    shards: int
    at_ms: int
    by: str
    why: str
    accepts_loss: bool = False
    format: int = FORMAT
    """Of everything that follows it."""
    encrypted: bool = False
    move: Move | None = None


encode = msgpack.Encoder().encode
_decode_frame = msgpack.Decoder(Frame).decode


def decode_frame(offset: int, value: bytes) -> Frame:
    try:
        return _decode_frame(value)
    except DecodeError as error:
        raise SetupError(
            f"Offset {offset} of the journal is not Onceward's, or is from a newer one ({error}). "
            "Upgrade Onceward, and let nothing else write to the journal's topic."
        ) from None


def new_tag() -> str:
    return secrets.token_hex(6)


def record_entry(
    stored: Stored, born_ms: int, events: tuple[OutboxEvent, ...] = ()
) -> JournalEntry:
    if stored.tombstone:
        return JournalEntry(stored.id, Form.TOMBSTONE, stored.body)
    stamp = stored.stamp
    place = stamp.epoch, stamp.version, stamp.fence, stamp.lease_until_ms != 0, stamp.turn
    parts = dict(stored.parts)
    return JournalEntry(
        stored.id, Form.RECORD, stored.body, *place, events, born_ms=born_ms, parts=parts
    )


def fact_entry(name: str, fact: Fact, epoch: int) -> JournalEntry:
    return JournalEntry(name, Form.FACT, fact.value, epoch, fact.version)


def batches_of(entries: Iterable[JournalEntry]) -> Iterator[list[JournalEntry]]:
    """Split entries into the contents of frames."""
    batch: list[JournalEntry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += entry.size()
        if size >= FRAME_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def event_key(event: OutboxEvent) -> bytes:
    """Every event holds its own id, so its bytes name it."""
    return blake2b(event.value, digest_size=12).digest()


def published_mark(events: Sequence[OutboxEvent]) -> bytes:
    """The frame that must be appended in the same transaction as these events are published."""
    return encode(Frame(0, marks=[event_key(event) for event in events]))
