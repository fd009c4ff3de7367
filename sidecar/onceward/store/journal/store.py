"""The store protocol with a journal: an answer that can justify something is first in the log.

Claims, renewals, duties and permits are not journaled, since a recovery voids them all. Every
commit is: even a worker's bookkeeping may share its write with a cancel that is then acknowledged.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from onceward.core.record import Stamp
from onceward.errors import StoreLost
from onceward.store.journal.frames import Form, JournalEntry, fact_entry, record_entry
from onceward.store.journal.keeper import Keeper, checkpoint_if_due
from onceward.store.journal.protocols import Log, Restorable
from onceward.store.journal.recovery import Duties
from onceward.store.journal.writer import Writer
from onceward.store.protocol import (
    Claimed,
    Fact,
    OutboxBatch,
    OutboxEvent,
    Outcome,
    Reading,
    Retire,
    Signal,
    Store,
    Stored,
    Verdict,
    Write,
    load_in_pieces,
)
from onceward.store.records import Unreadable, related_to, unpack

HORIZON_S = 1.0
"""Every process of a namespace must have the same, so it is not a setting."""

P = ParamSpec("P")
T = TypeVar("T")


def _passed_on(
    method: Callable[Concatenate[Store, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["JournalStore", P], Coroutine[Any, Any, T]]:
    """The inner store's method of that name, which only has to run in the current epoch."""

    async def call(self: "JournalStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._epoch():
            result: T = await getattr(self._store, method.__name__)(*args, **kwargs)
            return result

    return call


class JournalStore:
    def __init__(
        self,
        store: Restorable,
        log: Log,
        duties: Duties | None = None,
        *,
        horizon_s: float = HORIZON_S,
    ) -> None:
        self.duties = duties
        """Set before `open`. Without them it waits for another process to recover the store."""
        self.inner = self._store = store
        self._log = log
        self._keeper = Keeper(store, log, horizon_s)
        self._facts: dict[str, tuple[int, int]] = {}
        """The epoch and version in which each fact was last journaled from here."""

    @property
    def shards(self) -> int:
        return self._store.shards

    @property
    def reading(self) -> Reading:
        return self._store.reading

    async def open(self) -> None:
        """With duties, this returns only once a lost store is recovered, here or elsewhere."""
        await self._keeper.start(self, self.duties)

    async def close(self) -> None:
        await self._keeper.stop()
        await self._store.close()
        await self._log.close()

    async def checkpoint(self) -> bool:
        """Make one now. False if another process has that duty."""
        with self._epoch() as writer:
            return await checkpoint_if_due(self, self._log, writer, secrets.token_hex(8), 0)

    @contextmanager
    def _epoch(self) -> Iterator[Writer]:
        writer = self._keeper.writer()
        try:
            yield writer
        except StoreLost as error:
            self._keeper.lost(writer, str(error))
            raise

    async def ping(self) -> None:
        with self._epoch() as writer:
            await writer.confirm_epoch()
            await self._store.ping()

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        with self._epoch() as writer:
            # An intent that cannot be journaled is never sent, and yet leaves its effect open.
            await writer.confirm_epoch()
            outcomes = await self._store.commit(shard, writes)
            entries = []
            for write, outcome in zip(writes, outcomes, strict=True):
                if outcome.verdict is not Verdict.OK:
                    entries += await self._unjournaled_entries(writer, [outcome.current])
                elif write.retire:
                    entries.append(_retirement(write))
                else:
                    entries.append(_written(writer, write, outcome.stamp))
                    if write.related:
                        entries[-1].related = await self._related(write.id, write.related)
            await writer.write(entries)
            return outcomes

    async def load(self, ids: Sequence[str], bounded: bool = False) -> list[Stored | None]:
        with self._epoch() as writer:
            await writer.confirm_epoch()
            found = await self._store.load(ids, bounded)
            await writer.write(await self._unjournaled_entries(writer, found))
            return found

    async def read_outbox(self, shard: int, limit: int, after: str = "") -> OutboxBatch:
        """Whoever committed an event may have died before journaling it, so see to that here."""
        with self._epoch() as writer:
            batch = await self._store.read_outbox(shard, limit, after)
            if not batch.events:
                return batch
            await writer.settle()
            unjournaled: dict[str, list[OutboxEvent]] = {
                event.action_id: [] for event in batch.events if not writer.has_event(event)
            }
            for event in batch.events if unjournaled else ():
                if (
                    event.action_id in unjournaled
                ):  # All of them, which gives the journal their order.
                    unjournaled[event.action_id].append(event)
            waiting = iter(unjournaled.items())
            async for found in load_in_pieces(self._store, list(unjournaled)):
                entries = []
                for stored, (id, events) in zip(found, waiting, strict=False):
                    entry = (stored and await self._entry(stored)) or JournalEntry(id, Form.EVENTS)
                    entry.events, entry.oldest = tuple(events), True
                    entries.append(entry)
                await writer.write(entries)
            await writer.confirm_epoch()
            return batch

    async def _unjournaled_entries(
        self, writer: Writer, found: Sequence[Stored | None]
    ) -> list[JournalEntry]:
        """Whoever wrote what was just read may have died before journaling it."""
        new = [it for it in found if it and not writer.has(it.id, it.body)]
        return [entry for stored in new if (entry := await self._entry(stored))]

    async def _entry(self, stored: Stored) -> JournalEntry | None:
        """An unreadable record justifies nothing, and in the journal would stop every recovery."""
        try:
            record = unpack(stored)
        except Unreadable:
            return None
        entry = record_entry(stored, record.created_ms)
        entry.related = await self._related(stored.id, related_to(record))
        return entry

    async def _related(self, id: str, ids: Sequence[str]) -> tuple[JournalEntry, ...]:
        """An ending and its compensations are one commit, so none is journaled without the rest."""
        entries, seen = [], {id}
        while wanted := [it for it in ids if it not in seen]:
            seen.update(wanted)
            ids = []
            for stored in filter(None, await self._store.load(wanted)):
                with suppress(Unreadable):
                    record = unpack(stored)
                    entries.append(record_entry(stored, record.created_ms))
                    ids += related_to(record)
        return tuple(entries)

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        with self._epoch() as writer:
            found = await self._store.facts(shard, names)
            await self._journal_facts(writer, dict(zip(names, found, strict=True)))
            return found

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        with self._epoch() as writer:
            found = await self._store.list_facts(prefix)
            await self._journal_facts(writer, found)
            return found

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        with self._epoch() as writer:
            await writer.confirm_epoch()
            was_set, fact = await self._store.set_fact(name, expect_version, value)
            await self._journal_facts(writer, {name: fact})
            return was_set, fact

    async def _journal_facts(self, writer: Writer, facts: Mapping[str, Fact]) -> None:
        epoch = writer.epoch
        entries = [
            fact_entry(name, fact, epoch)
            for name, fact in facts.items()
            if fact.version and self._facts.get(name, (0, 0)) < (epoch, fact.version)
        ]
        await writer.write(entries)
        self._facts.update({entry.id: (epoch, entry.version) for entry in entries})

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        with self._epoch() as writer:
            await writer.confirm_epoch()  # Else an attempt would be used up, and never journaled.
            claimed = await self._store.claim(shard, lanes, lease_ms, claimer)
            for stored in claimed.records:
                writer.note_claim(stored)
            return claimed

    async def lead(self, duty: str, holder: str, lease_ms: int) -> bool:
        with self._epoch() as writer:
            if lease_ms:  # Or a sidecar on a deposed primary would keep fencing the true relay.
                await writer.confirm_epoch()
            return await self._store.lead(duty, holder, lease_ms)

    renew = _passed_on(Store.renew)
    scan = _passed_on(Store.scan)
    count = _passed_on(Store.count)
    histogram = _passed_on(Store.histogram)
    depth = _passed_on(Store.depth)
    advance_outbox = _passed_on(Store.advance_outbox)
    take_permit = _passed_on(Store.take_permit)
    return_permit = _passed_on(Store.return_permit)

    def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        return self._store.listen(signal)


def _written(writer: Writer, write: Write, stamp: Stamp) -> JournalEntry:
    """Parts are left out only where this process has itself journaled the version before."""
    stored = Stored(write.id, stamp, write.body, parts=write.parts)
    entry = record_entry(stored, write.created_ms, write.events)
    if write.stored_parts and writer.has_version(write.id, write.expect.version):
        entry.parts |= {name: b"" for name in write.parts if name in write.stored_parts}
    return entry


def _retirement(write: Write) -> JournalEntry:
    if write.retire is Retire.TOMBSTONE:
        return JournalEntry(write.id, Form.TOMBSTONE, write.body, events=write.events)
    place = write.expect.epoch, write.expect.version + 1
    return JournalEntry(
        write.id, Form.DELETED, b"", *place, events=write.events, born_ms=write.created_ms
    )
