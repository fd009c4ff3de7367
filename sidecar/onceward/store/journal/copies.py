"""A whole store as a fold, which can be journaled, restored, and compared with another."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from hashlib import blake2b
from itertools import chain
from typing import Protocol

from msgspec.structs import replace

from onceward.core.record import NOTICE, Stamp
from onceward.errors import Unavailable
from onceward.store.journal.fold import Fold
from onceward.store.journal.frames import (
    Form,
    Frame,
    JournalEntry,
    batches_of,
    encode,
    fact_entry,
    record_entry,
)
from onceward.store.journal.protocols import Log, Part
from onceward.store.protocol import OutboxEvent, Rewritable, walk
from onceward.store.records import Unreadable, unpack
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
    written = 0
    for batch in batches_of(chain(fold.facts(), fold.records(), fold.unpublished())):
        await log.append(Part.FRAMES, [encode(Frame(epoch, batch))])
        written += len(batch)
        report(f"{written:,} entries")
    await log.append(Part.FRAMES, [encode(Frame(epoch, complete_from=cut))])
    if cut:
        await log.drop_frames_before(cut)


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
    return kind, replace(it, history=b"", entries=0, release=None, parts={})


def _differs(what: Sequence[str]) -> Unavailable:
    return Unavailable(
        f"The source and the target differ ({'; '.join(what)}), so neither is opened. "
        "Run this again."
    )
