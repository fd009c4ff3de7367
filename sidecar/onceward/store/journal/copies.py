"""Copying a whole store: to a fold, which can be restored and compared, or to the journal."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, closing
from hashlib import blake2b
from itertools import chain
from typing import Protocol

from msgspec.structs import replace

from onceward.core.record import NOTICE, Stamp
from onceward.errors import BadInput, Unavailable
from onceward.store.journal.fold import Fold, folded
from onceward.store.journal.frames import (
    Form,
    Frame,
    JournalEntry,
    Marker,
    batches_of,
    encode,
    fact_entry,
    record_entry,
)
from onceward.store.journal.markers import (
    JournalLost,
    append_frame,
    append_marker,
    read_markers,
    require_frame,
    require_own_store,
)
from onceward.store.journal.protocols import Log, Part, is_sealed
from onceward.store.journal.store import HORIZON_S
from onceward.store.protocol import OutboxEvent, Rewritable, walk
from onceward.store.records import Unreadable, unpack
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.sealed.store import SealedStore
from onceward.store.sealed.vault import Forged
from onceward.store.shared import CLEAR_FACTS

Report = Callable[[str], None]


class Whole(Rewritable, Protocol):
    def held_events(self) -> AsyncIterator[list[OutboxEvent]]: ...


@asynccontextmanager
async def copy_of(store: Whole, sealed: SealedStore | None, report: Report) -> AsyncIterator[Fold]:
    """Nothing else may write to the store. `sealed` opens its values."""
    with closing(sqlite3.connect("", isolation_level=None)) as db:
        fold, read = Fold(db, bool(sealed)), 0
        for name, fact in (await (sealed or store).list_facts("")).items():
            if name not in CLEAR_FACTS:
                fold.add(fact_entry(name, fact, 0))
        # Events name no life of their action, so they stay although its receipt counts as written.
        async for events in store.held_events():
            for it in sealed.open_events(events) if sealed else events:
                fold.add(JournalEntry(it.action_id, Form.EVENTS, events=(it,)))
        async for page in walk(store):
            for stored in page:
                try:
                    opened = sealed.open_record(stored) if sealed else stored
                except Forged:
                    raise Unreadable(f"the record of action {stored.id} is damaged") from None
                record = unpack(opened)
                entry = record_entry(opened, record.created_ms)
                entry.published = record.terminal and not record.tombstone
                fold.add(entry)
            read += len(page)
            report(f"{read:,} records")
        await store.ping()  # It has not lost anything meanwhile.
        yield fold


async def journal(fold: Fold, log: Log, epoch: int, cut: int, report: Report) -> None:
    """Make the fold all that the journal holds. `cut` is a frame of this epoch."""
    await _append(log, epoch, chain(fold.facts(), fold.records(), fold.unpublished()), report)
    await append_frame(log, Frame(epoch, complete_from=cut))
    if cut:
        await log.drop_frames_before(cut)


async def _append(
    log: Log, epoch: int, entries: Iterable[JournalEntry], report: Report = lambda progress: None
) -> None:
    written = 0
    for batch in batches_of(entries):
        await append_frame(log, Frame(epoch, batch))
        written += len(batch)
        report(f"{written:,} entries")


def compare(source: Fold, target: Fold) -> Counter[str]:
    """Returns how many of each kind both hold. It uses up the source's events."""
    (counts, digests), (target_counts, target_digests) = _summary(source), _summary(target)
    kinds = counts | target_counts
    if differing := [it for it in kinds if digests[it] != target_digests[it]]:
        raise _differs([f"{counts[it]} and {target_counts[it]} {it}" for it in differing])
    counts["unpublished events"] = sum(1 for _ in source.unpublished())
    for batch in batches_of(target.unpublished()):  # It also announces what waits for a person.
        source.drop_events([event for entry in batch for event in entry.events])
    if lacking := sum(1 for _ in source.unpublished()):
        raise _differs([f"the target lacks {lacking} events"])
    return counts


def _summary(fold: Fold) -> tuple[Counter[str], Counter[str]]:
    counts, digests = Counter[str](), Counter[str]()
    for entry in chain(fold.facts(), fold.records()):
        kind, content = _content(entry)
        counts[kind] += 1
        digests[kind] += int.from_bytes(blake2b(encode([entry.id, content])).digest())
    return counts, digests


def _content(entry: JournalEntry) -> tuple[str, object]:
    """Without what a recovery changes."""
    if entry.form is Form.FACT:
        return "facts", (entry.version, entry.body)
    if entry.form is Form.TOMBSTONE:
        return "tombstones", entry.body
    it = unpack(entry.stored(Stamp(turn=entry.turn)))
    kind = "actions" if it.is_action else "aliases" if it.alias_of else "budgets"
    kind = "notices" if it.type == NOTICE else kind
    if it.ordered and not it.terminal:
        it.stop = it.due_ms = None
    return kind, replace(it, history=b"", entries=0, release=None, conceal=(), parts={})


def _differs(what: Sequence[str]) -> Unavailable:
    return Unavailable(
        f"The source and the target differ ({'; '.join(what)}), so neither is opened. "
        "Run this again."
    )


async def refill(store: RestorableRedis, log: Log, by: str) -> str:
    """Write what the store holds to a journal that has lost records. Returns what the loss was.

    The journal keeps what it still has, and the store stays refused until the last step. So this
    may be interrupted and run again. The next sidecar then rebuilds the store from both.
    """
    found, markers = await store.inspect(), await read_markers(log)
    try:
        require_own_store(markers, found)
        await require_frame(log, found.anchor)
        if markers.all:
            await log.fence_relays(store.shards)
            async with folded(log, await append_frame(log, Frame(0))):
                pass
    except JournalLost as error:
        loss = f"the journal {error.how}"
    else:
        raise BadInput("refused", "the journal has lost nothing, so a sidecar recovers the store")

    identity, at_ms = markers.identity or found.identity, store.reading.store_ms
    marker = Marker(
        durability="journal",
        identity=identity,
        shards=store.shards,
        at_ms=at_ms,
        by=by,
        why=loss,
        encrypted=is_sealed(log),
    )
    epoch = found.epoch + 1
    if markers.epoch >= found.epoch:  # Otherwise the missing markers keep every sidecar out.
        epoch = await append_marker(log, marker)
        await asyncio.sleep(2 * HORIZON_S)
    cut = await append_frame(log, Frame(epoch))
    await _append(log, epoch, [fact_entry(*it, epoch) for it in (await store.held_facts()).items()])
    unpublished: set[str] = set()
    async for events in store.held_events():
        unpublished.update(it.action_id for it in events if it.kind == "receipt")
        held = await store.held([it.action_id for it in events])
        born_ms = {id: unpack(it).created_ms for id, it in held.items()}
        entries = [JournalEntry(it.action_id, Form.EVENTS, events=(it,)) for it in events]
        for entry in entries:
            entry.born_ms = born_ms.get(entry.id, 0)
        await _append(log, epoch, entries)
    async for page in store.held_records():
        entries = []
        for stored in page:
            record = unpack(stored)
            entries.append(record_entry(stored, record.created_ms))
            entries[-1].published = record.terminal and stored.id not in unpublished
        await _append(log, epoch, entries)
    await append_frame(log, Frame(epoch, complete_from=cut))
    while await log.end(Part.MARKERS) < epoch:
        await append_marker(log, marker)
    await store.drop_anchors()
    return loss
