"""The markers: which store a namespace has, under which durability, and in which epoch."""

from contextlib import aclosing, suppress

from msgspec import DecodeError, Struct, json

from onceward.errors import SetupError
from onceward.store.journal.frames import Frame, Marker, Move, decode_frame, encode
from onceward.store.journal.protocols import Anchor, Condition, Log, Part
from onceward.store.shared import FORMAT, moved, no_key

NEW = "it is new"
"""The `why` of a namespace's first marker."""
OLD = "it has format 1"
"""The `why` of the marker that migrates a namespace."""


class JournalLost(SetupError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"The journal {how}. A store restored from it could send an effect twice, so nothing "
            "is sent and Redis is left as it is. Check --kafka and topic_journal, and let a mirror "
            "catch up. If the records are gone for good, stop every sidecar and run `onceward "
            "reopen --accept-loss`, which writes what Redis holds to the journal."
        )
        self.how = how


class Markers(Struct, frozen=True):
    all: list[Marker]
    epoch: int

    @property
    def durability(self) -> str:
        """The first marker settles it, also between sidecars that start together, until a move."""
        return settled[-1].durability if (settled := self._settled) else ""

    @property
    def _settled(self) -> list[Marker]:
        return [it for it in (*self.all[:1], *self.moves) if it.identity]

    @property
    def moves(self) -> list[Marker]:
        """The steps of moves that count."""
        found, tag = [], self.all[0].identity if self.all else ""
        for marker in self.all:
            if marker.move and marker.move.follows == tag:
                found.append(marker)
                tag = marker.move.tag
        return found

    @property
    def last_move_tag(self) -> str:
        tags = [it.move.tag if it.move else it.identity for it in self.moves or self.all[:1]]
        return tags[-1] if tags else ""

    @property
    def unfinished(self) -> Move | None:
        return next((it.move for it in self.moves[-1:] if not it.identity), None)

    @property
    def format(self) -> int:
        """A sidecar refuses a namespace with any marker of a newer format than its own."""
        return max([marker.format for marker in self.all], default=FORMAT)

    @property
    def encrypted(self) -> bool:
        """For good, unless a loss is accepted under `fsync`: a backup may be from before."""
        encrypted = False
        for marker in self.all:
            forgets = marker.accepts_loss and self.durability == "fsync"
            encrypted = marker.encrypted or (encrypted and not forgets)
        return encrypted

    @property
    def identity(self) -> str:
        """The first, until a loss is accepted or the namespace is moved."""
        settled = self._settled
        named = [marker for marker in self.all if marker.accepts_loss or marker in settled]
        return named[-1].identity if named else ""


async def read_markers(log: Log, *, moving: bool = False) -> Markers:
    """Only the process that is `moving` a namespace may go on while a move is unfinished."""
    end = await log.end(Part.MARKERS)
    found: list[Marker] = []
    if end:
        async with aclosing(log.read(Part.MARKERS, end)) as pages:
            async for page in pages:
                found += [_decode(value) for _, value in page]
    if end and not found:
        raise SetupError(
            "The journal's topic has discarded its markers, so nothing shows that the store is "
            "whole. Stop every sidecar, delete that topic, create it again with retention.ms=-1 "
            "and retention.bytes=-1, and follow `onceward check`. Redis keeps the keys."
        )
    markers = Markers(found, end)
    if markers.unfinished and not moving:
        raise moved("This namespace")
    return markers


async def append_marker(log: Log, marker: Marker) -> int:
    """Returns the epoch that it begins."""
    return await log.append(Part.MARKERS, [json.encode(marker)]) + 1


async def append_frame(log: Log, frame: Frame) -> int:
    """Returns its offset."""
    return await log.append(Part.FRAMES, [encode(frame)])


def _decode(value: bytes) -> Marker:
    try:
        marker = json.decode(value, type=Marker)
    except DecodeError:
        raise SetupError(
            "The journal's topic holds records that are not Onceward's. Set topic_journal to a "
            "topic of its own."
        ) from None
    if marker.format > FORMAT:
        raise SetupError(
            f"The journal has format {marker.format}, and this Onceward reads format {FORMAT}. "
            "Run the version of Onceward that wrote it, or a later one."
        )
    return marker


def switch_error(durability: str) -> SetupError:
    return SetupError(
        f"This namespace runs under --durability {durability}; pass that. To change it, run "
        "`onceward migrate`, which keeps every key."
    )


def require_own_store(markers: Markers, store: Condition) -> None:
    """Refuse a store that a recovery from this journal would wrongly overwrite."""
    if markers.durability not in ("", "journal"):
        raise switch_error(markers.durability)
    if store.address and any(
        it.move and it.move.left == store.address for it in markers.moves[-1:]
    ):
        raise moved("The store at this address")
    if markers.encrypted and not store.has_key:
        raise no_key("The journal")
    if not markers.all and store.used and not store.epoch:
        raise switch_error("fsync or none")
    if store.epoch and markers.all and store.identity != markers.identity:
        raise SetupError(
            "The store was kept with another journal than this one, so it is left untouched. "
            "Check --kafka, --redis and topic_journal."
        )
    if store.epoch > markers.epoch:
        raise JournalLost("is behind the store, or the store was kept with another journal")


async def require_frame(log: Log, anchor: Anchor | None) -> None:
    """Refuse a journal that lacks a frame which it once acknowledged."""
    if anchor is None or (value := await log.frame_at(anchor.offset)) is None:
        return
    if not value or decode_frame(anchor.offset, value).tag != anchor.tag:
        raise JournalLost(f"is behind the store: it lacks what it held at offset {anchor.offset}")


async def raise_counters(counters: dict[int, int], log: Log, after: int, epoch: int) -> None:
    """By shard, to the most writes that the frames after an offset have seen in this epoch."""
    if (end := await log.end(Part.FRAMES)) > after + 1:
        async with aclosing(log.read(Part.FRAMES, end, after + 1, False)) as pages:
            async for page in pages:
                for offset, value in page:
                    with suppress(SetupError):  # A checkpoint or a recovery reports a foreign one.
                        frame = decode_frame(offset, value)
                        for shard, seen in frame.counters.items() if frame.epoch == epoch else ():
                            counters[shard] = max(seen, counters.get(shard, 0))
