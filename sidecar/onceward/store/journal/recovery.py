"""Repairing or rebuilding a store from the journal. It may die at any point and be run again."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from msgspec import Struct, json
from msgspec.structs import replace

from onceward.core.change import Change, Policy
from onceward.core.indexes import queue_of
from onceward.core.naming import RULES_FACT, Rules
from onceward.core.record import Stamp
from onceward.core.rules import admission, endings
from onceward.core.states import State
from onceward.core.view import needs_a_person
from onceward.errors import StoreLost, Unavailable
from onceward.store.journal.fold import Fold, folded
from onceward.store.journal.frames import (
    Form,
    Frame,
    JournalEntry,
    Marker,
    batches_of,
    encode,
    fact_entry,
    new_tag,
    record_entry,
)
from onceward.store.journal.markers import (
    append_frame,
    append_marker,
    read_markers,
    require_frame,
    require_own_store,
)
from onceward.store.journal.protocols import Anchor, Log, Part, Restorable, Restored, is_sealed
from onceward.store.protocol import Fact, Retire, Stored, Write, shard_of
from onceward.store.records import Encoder, Unreadable, place_of, unpack
from onceward.store.shared import TOMBSTONE_STAMP

_CLOCK_MARGIN = 1.05
_OVERTAKEN = "the store lost its ending, and a later action of its scope has been sent since"


class Duties(Struct, frozen=True):
    """What a sidecar does for the journal, and a command does not."""

    policy: Policy
    holder: str
    """Unique to this process."""
    checkpoint_s: float = 0
    """The least time between checkpoints. With 0 this process makes none."""
    encoder_under: Callable[[Mapping[str, Fact]], Encoder] = lambda facts: Encoder()
    """How changes are written and their events signed, given the namespace's facts."""
    alarm: Callable[[str, str], None] = lambda code, detail: None
    ping_s: float = 0
    """The time between the pings that keep it in touch with every shard. With 0 it makes none."""


class Recovered(Struct, frozen=True):
    records: int
    """How many were written."""
    whole: bool


async def recover(
    store: Restorable,
    log: Log,
    duties: Duties,
    horizon_s: float,
    why: str,
    report: Callable[[str], None],
) -> Recovered:
    """A new namespace is created the same way."""
    marker = Marker(
        durability="journal",
        identity=secrets.token_hex(8),
        shards=store.shards,
        at_ms=store.reading.store_ms,
        by=duties.policy.where,
        why=why,
        encrypted=is_sealed(log),
    )
    epoch = await append_marker(log, marker)
    if epoch > 1:
        report("waiting for the last writes of the old epoch")
        await asyncio.sleep(horizon_s * _CLOCK_MARGIN)
    found, markers = await store.inspect(), await read_markers(log)
    require_own_store(markers, found)
    await require_frame(log, found.anchor)
    # After the wait, a relay that opens anew finds the marker before it can read an event.
    cursors = await log.fence_relays(max(it.shards for it in markers.all)) if epoch > 1 else []
    cut = await append_cut(
        log, epoch, StoreLost("The store is closed: a later recovery has begun.")
    )

    def reading(done: int, total: int) -> None:
        report(f"reading the journal: {100 * done // total}%")

    restored, since = None, found.replay_from
    if since and await log.frame_at(since.offset):
        async with folded(log, cut.offset, reading, since) as fold:
            # A copy that has missed an epoch may hold writes which that epoch went on without.
            if fold.written_in <= found.least_epoch:
                deleted = await store.resume(markers.identity, epoch, cursors)
                try:
                    await _keep_only_lacking(fold, store, deleted, epoch)
                    restored = await fill(store, log, fold, duties, epoch, report, whole=False)
                except Unreadable as error:
                    await store.drop_anchors()
                    raise StoreLost(f"The store is closed, and will be rebuilt: {error}") from None
    if restored is None:
        async with folded(log, cut.offset, reading) as fold:
            # Only now that the journal has proved whole is the rest of the old data given up.
            report("emptying the store")
            await store.clear(markers.identity, epoch)
            restored = await fill(store, log, fold, duties, epoch, report, whole=True)
    await store.reopen(cut)
    return restored


async def append_cut(log: Log, epoch: int, overtaken: Unavailable) -> Anchor:
    """Append a frame that lies before all those of any later epoch, or raise `overtaken`."""
    tag = new_tag()
    offset = await append_frame(log, Frame(epoch, tag=tag))
    if await log.end(Part.MARKERS) != epoch:
        raise overtaken
    return Anchor(offset, tag)


async def fill(
    store: Restorable,
    log: Log,
    fold: Fold,
    duties: Duties,
    epoch: int,
    report: Callable[[str], None],
    *,
    whole: bool,
) -> Recovered:
    """Events go before their records, so that a record in the store never lacks them."""

    async def put(records: Sequence[Restored]) -> None:
        if not whole:
            held = await store.held([it.write.id for it in records])
            places = {id: place_of(it) for id, it in held.items()}
            records = [replace(it, replaces=places.get(it.write.id)) for it in records]
        await store.restore(records, [event for it in records for event in it.write.events])

    facts: dict[str, Fact] = {}
    for batch in batches_of(fold.facts()):
        part = {entry.id: Fact(entry.version, entry.body) for entry in batch}
        await store.restore(facts=part)
        facts |= part
    for batch in batches_of(fold.unpublished()):
        await store.restore(events=[event for entry in batch for event in entry.events])

    encoder = duties.encoder_under(facts)
    namings = json.decode(facts.get(RULES_FACT, Fact()).value or b"{}", type=Rules).types
    total, done = fold.size(), 0
    for batch in () if whole else batches_of(fold.new_deletions()):
        await put([_retired(entry, Retire.DELETE) for entry in batch])
    overtaken = await _overtaken(fold)
    for batch in batches_of(fold.records()):
        now_ms = store.reading.store_ms
        live = [entry for entry in batch if entry.form is Form.RECORD]
        changes = [
            _change_to(it, fold.has_receipt(it), epoch, now_ms, duties.policy) for it in live
        ]
        for change in changes:
            if change.id in overtaken and not change.record.stop:
                endings.mark_stopped(change, State.SUPERSEDED, _OVERTAKEN)
                change.record.due_ms = now_ms
            if change.announced and (naming := namings.get(change.record.handler_type)):
                admission.conceal(change, naming.rule.conceal)
        placed = zip(live, changes, encoder.writes_of(changes), strict=True)
        records = [_restored(entry, change, write) for entry, change, write in placed]
        await _journal_receipts(log, epoch, records)
        records += [
            _retired(entry, Retire.TOMBSTONE) for entry in batch if entry.form is Form.TOMBSTONE
        ]
        await put(records)
        done += len(batch)
        report(f"restoring records: {done} of {total}")
    return Recovered(total, whole)


async def _journal_receipts(log: Log, epoch: int, records: Sequence[Restored]) -> None:
    """A rewritten receipt is new in the outbox, so retention does not wait for its publication."""
    entries = [
        record_entry(Stored(it.id, stamp, it.body, parts=it.parts), it.created_ms, it.events)
        for stamp, it in [(record.stamp, record.write) for record in records]
        if it.terminal and it.events
    ]
    if entries:
        await log.append(Part.FRAMES, [encode(Frame(epoch, it)) for it in batches_of(entries)])


async def _overtaken(fold: Fold) -> set[str]:
    """Unfinished ordered actions whose successor has sent, which proves that they had ended.

    Their ending was lost before anyone journaled it. A new send would now come out of order.
    """
    overtaken: set[str] = set()
    unfinished: dict[str, list[str]] = {}
    for batch in batches_of(fold.records(least_turn=1)):
        for entry in batch:
            record = unpack(entry.stored())
            if record.steps:
                overtaken.update(unfinished.pop(queue_of(record), ()))
            if not record.terminal:
                unfinished.setdefault(queue_of(record), []).append(entry.id)
        await asyncio.sleep(0)
    return overtaken


def _change_to(
    entry: JournalEntry, has_receipt: bool, epoch: int, now_ms: int, policy: Policy
) -> Change:
    """A change from nothing, so that its write has all its indexes. It voids a release."""
    change = Change(entry.id, None, now_ms, policy)
    stamp = Stamp(epoch, entry.version, entry.fence, 0, entry.turn)
    change.after = change.record = record = unpack(entry.stored(stamp))
    if not record.is_action or (record.imported and not record.fingerprint):  # No receipt is due.
        return change
    if not record.terminal:
        change.note_repeat("recovered", epoch=epoch, lease_voided=entry.leased)
        endings.void_release(change, "the store was recovered")
        if needs_a_person(record):  # If a reader journaled the record, its notice may be lost.
            change.announce()
    elif not has_receipt:  # A relay journals a receipt first, so no reader has seen this one.
        change.note("recovered", epoch=epoch, receipt_rewritten=True)
        change.announce()
    return change


def _restored(entry: JournalEntry, change: Change, write: Write) -> Restored:
    if write.terminal:
        write.queue = ""
    if entry.leased or change.record.state is State.RUNNING:
        write.due_ms = change.now_ms
    epoch = change.record.stamp.epoch
    return Restored(Stamp(epoch, entry.version + 1, entry.fence, 0, entry.turn), write)


def _retired(entry: JournalEntry, how: Retire) -> Restored:
    write = Write(id=entry.id, expect=TOMBSTONE_STAMP, body=entry.body, lane="", due_ms=None)
    write.retire = how
    return Restored(TOMBSTONE_STAMP, write)


async def _keep_only_lacking(
    fold: Fold, store: Restorable, deleted: Sequence[int], epoch: int
) -> None:
    """Reduce the fold of the journal's tail to what a restarted or promoted store lacks.

    Such a store is the store as it stood at some moment after its anchor's frame. Of the later
    entries it has some, and it may also have writes that never reached the journal. Those stay, as
    they do when their writer dies. A record's versions rise with every write, so comparing them
    tells which side is ahead. `deleted` has the highest version that each shard has deleted.
    """
    for heads in fold.heads():
        held = await store.held([it.id for it in heads])
        for head in heads:
            stored = held.get(head.id)
            if _has(stored, head, deleted[shard_of(head.id, store.shards)]):
                fold.drop(head.id)
            elif stored:
                fold.build_on(stored)
    if list(islice(fold.unpublished(), 1)):
        async for events in store.held_events():
            fold.drop_events(events)

    # Shards may have lost different copies of a fact, so each gets the latest.
    journaled = {entry.id: entry.version for entry in fold.facts()}
    for name, fact in (await store.held_facts()).items():
        if fact.version > journaled.get(name, 0):
            fold.add(fact_entry(name, fact, epoch))
    await _add_overtaken(fold, store)


def _has(stored: Stored | None, entry: JournalEntry, deleted: int) -> bool:
    if stored is None:
        # New records begin above `deleted`. So the store had any lower one, and has deleted it.
        return entry.form is Form.RECORD and entry.version <= deleted
    stamp = stored.stamp
    return stored.tombstone or (stamp.epoch, stamp.version) >= (entry.epoch, entry.version)


async def _add_overtaken(fold: Fold, store: Restorable) -> None:
    """Whatever is queued before an action that has sent must be restored too, to be stopped."""
    last: dict[str, tuple[str, int]] = {}
    for batch in batches_of(fold.records(least_turn=1)):
        for entry in batch:
            if (record := unpack(entry.stored())).steps:
                last[queue_of(record)] = entry.id, entry.turn
    for queue, (id, turn) in last.items():
        for stored in (await store.held(await store.held_ahead(id, queue, turn))).values():
            fold.add(record_entry(stored, unpack(stored).created_ms))
