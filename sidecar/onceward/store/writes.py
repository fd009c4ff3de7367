"""A change as the one write that carries its record, history, indexes and events (R11)."""

from collections.abc import Sequence

import msgspec

from onceward.core import outbox
from onceward.core.change import Change, due_at
from onceward.core.indexes import indexes_of, line_of, queue_of
from onceward.core.record import NOTICE, Record
from onceward.core.rules import erasure
from onceward.core.states import TERMINAL
from onceward.store.protocol import NO_PARTS, LeaseOp, OutboxEvent, Place, Retire, Stored, Write
from onceward.store.records import pack, pack_tombstone, unpack

_LEASES = {"keep": LeaseOp.KEEP, "take": LeaseOp.TAKE, "drop": LeaseOp.DROP}
_json = msgspec.json.Encoder().encode


class Encoder:
    """Turns the changes of one commit into writes. A process's notary also signs their events."""

    def writes_of(self, changes: Sequence[Change]) -> list[Write]:
        return writes_of(changes)


def writes_of(changes: Sequence[Change], secret: bytes = b"", history: bool = False) -> list[Write]:
    """`secret` is the namespace's key for digests. With `history`, that is published too."""
    # Two passes are faster than one, since the code of each stays in the processor's cache.
    writes = [write_of(change, secret) for change in changes]
    for change, write in zip(changes, writes, strict=True):
        if change.record.type == NOTICE:  # It publishes nothing.
            continue
        if change.announced:
            write.events = _events_of(change, secret)
        if history and change.entries and write.terminal:
            write.events += _history_of(change, secret)
        if change.children:
            write.children = tuple(writes_of(change.children, secret, history))
    return writes


def write_of(change: Change, secret: bytes = b"") -> Write:
    """Without its events and children."""
    before, record = change.before, change.record
    if record.erased:  # A late delivery or callback brings content again.
        erasure.blank(record, secret)
    retires = change.retire != "no"
    body, parts = (pack_tombstone(record), NO_PARTS) if retires else pack(record)
    write = Write(  # Past 15 keywords, a call takes twice as long.
        id=change.id,
        expect=record.stamp,
        body=body,
        lane=(before or record).lane,  # Erasure blanks it, and must leave the old one's due list.
        due_ms=due_at(record),
        parts=parts,
        stored_parts=record.parts,
        lease=_LEASES[change.lease],
        lease_ms=change.policy.lease_ms,
        needs_lease=change.needs_lease,
        not_after_ms=change.not_after_ms,
        facts=change.facts,
        terminal=TERMINAL.get(record.state, 0),
        intake=change.intake,
        created_ms=record.created_ms,
    )
    if record.scope:
        write.scope, write.queue = line_of(record), queue_of(record)
    if record.links:
        write.related = related_to(record)
    if retires:
        write.retire = Retire.TOMBSTONE if change.retire == "tombstone" else Retire.DELETE
    now = {} if retires else indexes_of(record)
    if before is None:
        write.index_add = tuple(now.items())
    elif (was := indexes_of(before)) != now:
        write.index_add = tuple([item for item in now.items() if was.get(item[0]) != item[1]])
        write.index_remove = tuple([index for index in was if index not in now])
    if record.release:
        write.release = record.release.number
    if before and before.release and _closed(change, before.release.number):
        write.closes_release = before.release.number
    return write


def place_of(stored: Stored) -> Place:
    record = unpack(stored)
    return Place(record.lane, line_of(record), queue_of(record), list(indexes_of(record)))


def related_to(record: Record) -> list[str]:
    """An ending and its compensations are written in one commit."""
    return [id for relation, id in record.links if relation in ("compensation", "compensates")]


def _closed(change: Change, release: int) -> bool:
    """Read from the history, so that the store catches a release that was merely overwritten."""
    return any(
        entry.what in ("release_consumed", "release_voided") and entry.detail["release"] == release
        for entry in change.entries
    )


def _events_of(change: Change, secret: bytes) -> tuple[OutboxEvent, ...]:
    events = []
    for record, alarm in change.announced:
        if record.terminal and not alarm:
            receipt = outbox.receipt_of(record, change.policy, secret)
            events.append(OutboxEvent(change.id, "receipt", _json(receipt)))
        else:
            notice = outbox.notice_of(record, change.policy, change.now_ms, alarm, secret)
            events.append(OutboxEvent(change.id, "state", _json(notice)))
    return tuple(events)


def _history_of(change: Change, secret: bytes) -> tuple[OutboxEvent, ...]:
    """All of it at the ending, since only an ended action expires, and later what is added."""
    before = change.before
    skip = before.entries if before and before.terminal else 0
    parts = outbox.history_events(change.record, change.policy, change.now_ms, skip, secret)
    return tuple([OutboxEvent(change.id, "history", _json(part)) for part in parts])
