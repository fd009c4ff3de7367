"""The store protocol on SQLite.

Every call runs to its end on the event loop, with no threads, and takes the time only from `wall`
and the loop. So a store in memory is deterministic under a virtual clock.
"""

import asyncio
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from pathlib import Path

from msgspec import msgpack

from onceward.core.record import Stamp
from onceward.errors import StoreFull, StoreLost, Unavailable
from onceward.store.protocol import (
    READ_BYTES,
    Claimed,
    Depth,
    Due,
    Fact,
    Limit,
    OutboxBatch,
    OutboxEvent,
    Outcome,
    Position,
    Reading,
    Rewrite,
    Signal,
    Stored,
    Write,
)
from onceward.store.shared import ENCRYPTION, FORMAT, PERMIT_HINT_MS, Mailbox, no_key
from onceward.store.sqlite import due, schema
from onceward.store.sqlite.commit import Commit, read_row

POLL_S = 0.2
"""How often listeners look for other processes' commits."""

_decode_events = msgpack.Decoder(list[OutboxEvent]).decode


class SqliteStore:
    """A store of one shard in the file `path`, which processes may share, or in memory."""

    def __init__(self, path: Path | None, *, wall: Callable[[], float] = time.time) -> None:
        self.shards = 1
        self.reading = Reading(0, 0.0, 0.0)
        self.identity = ""
        self.oldest_format = FORMAT
        """Lower it before `open` to read a file that has yet to be migrated."""
        self.has_key = False
        """Set it before `open`, or an encrypted store refuses this process."""
        self._path = path and path.absolute()
        self._wall = wall
        self._db: sqlite3.Connection | None = None
        self._file_id = (0, 0)
        self._mailboxes: defaultdict[Signal, list[Mailbox]] = defaultdict(list)
        self._data_version = 0
        self._poll: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        if self._db is None:
            if path := self._path:
                self._db = schema.open_file(path, self.oldest_format)
            else:
                self._db = schema.open_memory(repr(self._wall()))
            self._file_id = _file_id(path)
        with self._transaction() as db:
            (self.identity,) = db.execute("SELECT identity FROM meta").fetchone()
            if self._lacks_key(db):
                raise no_key(f"The store {self._path}")
        self._read_clock()

    def _lacks_key(self, db: sqlite3.Connection) -> bool:
        return not self.has_key and bool(self._path and _read_fact(db, ENCRYPTION).version)

    def _require_key(self, db: sqlite3.Connection) -> None:
        """Another process may have encrypted the store since it was opened here."""
        if self._lacks_key(db):
            raise Unavailable(str(no_key(f"The store {self._path}")))

    async def close(self) -> None:
        if self._poll is not None:
            self._poll.cancel()
            self._poll = None
        if self._db is not None:
            self._db.close()
            self._db = None

    async def ping(self) -> None:
        with self._transaction() as db:
            db.execute("SELECT 1 FROM meta").fetchone()
            self._require_key(db)
        self._read_clock()

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        with self._transaction(write=True) as db:
            commit = Commit(db, self._read_clock())
            outcomes = [commit.apply(write) for write in writes]
            commit.finish()
        self._signal("due", [str(Due(0, at, "", lane)) for lane, at in commit.due_ms.items()])
        if commit.events:
            self._signal("changed", [e.action_id for e in commit.events if e.kind != "history"])
            self._signal("outbox", ["0"])
        return outcomes

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        records, due_ms, signals = [], {}, []
        with self._transaction(write=True) as db:
            now_ms = self._read_clock()
            for lane, count in lanes.items():
                ids, at_ms = due.lease(db, lane, max(count, 0), now_ms, now_ms + lease_ms)
                records += [it for id in ids if (it := read_row(db, id).stored(db))]
                if at_ms is not None:
                    due_ms[lane] = at_ms
                if count > 0:
                    told_ms = 0 if at_ms is not None and at_ms <= now_ms else at_ms
                    signals.append(str(Due(0, told_ms, claimer if ids else Due.NOBODY, lane)))
        self._signal("due", signals)
        return Claimed(records, due_ms)

    async def renew(
        self, shard: int, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
    ) -> list[bool]:
        with self._transaction(write=True) as db:
            now_ms = self._read_clock()
            return [
                not stamp.epoch
                and db.execute(
                    "UPDATE actions SET lease_until_ms = max(lease_until_ms, :until), "
                    "due_ms = max(lease_until_ms, :until) "
                    "WHERE id = :id AND fence = :fence AND lease_until_ms > :now",
                    {"until": now_ms + lease_ms, "id": id_, "fence": stamp.fence, "now": now_ms},
                ).rowcount
                == 1
                for id_, _, stamp in leases
            ]

    async def load(self, ids: Sequence[str], bounded: bool = False) -> list[Stored | None]:
        with self._transaction() as db:
            if bounded:
                ids, _ = due.fitting(db, ids, READ_BYTES)
            return [read_row(db, action_id).stored(db) for action_id in ids]

    async def scan(
        self, index: str, *, after: Position | None = None, limit: int, reverse: bool = False
    ) -> list[Position]:
        past, order = ("<", "DESC") if reverse else (">", "ASC")
        start = f"AND (score, id) {past} (?, ?)" if after else ""
        with self._transaction() as db:
            rows = db.execute(
                f"SELECT score, id FROM entries WHERE name = ? {start} "
                f"ORDER BY score {order}, id {order} LIMIT ?",
                (index, *((after.score, after.id) if after else ()), max(limit, 0)),
            )
            return [Position(*row) for row in rows]

    async def count(self, indexes: Sequence[str]) -> list[int]:
        with self._transaction() as db:
            query = "SELECT count(*) FROM entries WHERE name = ?"
            return [db.execute(query, (index,)).fetchone()[0] for index in indexes]

    async def histogram(self, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
        with self._transaction() as db:
            query = "SELECT count(*) FROM entries WHERE name = ? AND score >= ? AND score < ?"
            return [
                sum(db.execute(query, (index, low, high)).fetchone()[0] for index in indexes)
                for low, high in pairwise(edges)
            ]

    async def depth(self, lanes: Sequence[str]) -> Depth:
        now_ms = int(self._wall() * 1000)
        with self._transaction() as db:
            query = "SELECT count(*) FROM actions WHERE lane = ? AND due_ms <= ?"
            due = {lane: db.execute(query, (lane, now_ms)).fetchone()[0] for lane in lanes}
            size, oldest_ms = db.execute("SELECT sum(size), min(at_ms) FROM outbox").fetchone()
        return Depth(due, size, max(now_ms - oldest_ms, 0)) if size else Depth(due, 0, 0)

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        with self._transaction() as db:
            return [_read_fact(db, name) for name in names]

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        with self._transaction() as db:
            rows = db.execute(
                "SELECT name, version, value FROM facts WHERE name >= ? ORDER BY name", (prefix,)
            )
            return {name: Fact(*fact) for name, *fact in rows if name.startswith(prefix)}

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        with self._transaction(write=True) as db:
            fact = _read_fact(db, name)
            if fact.version != expect_version:
                return False, fact
            db.execute("REPLACE INTO facts VALUES (?, ?, ?)", (name, expect_version + 1, value))
        self._signal("facts", [name])
        return True, Fact(expect_version + 1, value)

    async def lead(self, duty: str, holder: str, lease_ms: int) -> bool:
        with self._transaction(write=True) as db:
            now_ms = int(self._wall() * 1000)
            if db.execute(
                "SELECT 1 FROM duties WHERE name = ? AND holder != ? AND until_ms > ?",
                (duty, holder, now_ms),
            ).fetchone():
                return False
            until_ms = now_ms + lease_ms if lease_ms else 0
            db.execute("REPLACE INTO duties VALUES (?, ?, ?)", (duty, holder, until_ms))
        return lease_ms > 0

    async def read_outbox(self, shard: int, limit: int, after: str = "") -> OutboxBatch:
        events: list[OutboxEvent] = []
        last, room = 0, READ_BYTES
        with self._transaction() as db:
            self._require_key(db)
            rows = db.execute("SELECT seq, events FROM outbox ORDER BY seq")
            while len(events) < limit and room > 0 and (row := rows.fetchone()):
                last, room = row[0], room - len(row[1])
                events += _decode_events(row[1])
            rows.close()
        return OutboxBatch(events, f"{self.identity}/{last}")

    async def advance_outbox(self, shard: int, cursor: str) -> None:
        identity, _, last = cursor.partition("/")
        if identity == self.identity and last.isdecimal():
            with self._transaction(write=True) as db:
                db.execute("DELETE FROM outbox WHERE seq <= ?", (int(last),))

    async def ids(self) -> AsyncIterator[list[str]]:
        ids = [""]
        while ids:
            with self._transaction() as db:
                query = "SELECT id FROM actions WHERE id > ? ORDER BY id LIMIT 1000"
                ids = [id for (id,) in db.execute(query, ids[-1:])]
            yield ids
            await asyncio.sleep(0.002)  # Other processes poll for the lock.

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        with self._transaction(write=True) as db:
            for it in rewrites:
                _rewrite(db, it)

    async def rewrite_facts(self, convert: Callable[[str, Fact], tuple[str, Fact] | None]) -> None:
        with self._transaction(write=True) as db:
            for name, *fact in db.execute("SELECT name, version, value FROM facts").fetchall():
                if new := convert(name, Fact(*fact)):
                    db.execute("DELETE FROM facts WHERE name = ?", (name,))
                    query = "INSERT OR IGNORE INTO facts (name, version, value) VALUES (?, ?, ?)"
                    db.execute(query, (new[0], new[1].version, new[1].value))

    async def rewrite_events(self, convert: Callable[[OutboxEvent], OutboxEvent]) -> None:
        with self._transaction(write=True) as db:
            for (seq,) in db.execute("SELECT seq FROM outbox").fetchall():
                (stored,) = db.execute("SELECT events FROM outbox WHERE seq = ?", (seq,)).fetchone()
                events = list(map(convert, _decode_events(stored)))
                db.execute(
                    "UPDATE outbox SET events = ? WHERE seq = ?", (msgpack.encode(events), seq)
                )

    async def compact(self) -> str:
        self.vacuum()
        return ""

    def vacuum(self) -> None:
        """Rewrite the file and empty its log, so that nothing deleted can be read from either."""
        assert self._db
        try:
            with self._sole_writer():
                self._db.execute("VACUUM")
                (busy, _, _) = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        except sqlite3.OperationalError as error:
            raise Unavailable(f"Cannot vacuum {self._path}: {error}. Try again.") from None
        if busy:
            raise Unavailable(f"Another program keeps reading {self._path}. Try again after it.")

    def has_reached(self, cursor: str) -> bool:
        """Whether this store gave out that cursor. An older copy of it did not."""
        identity, _, last = cursor.partition("/")
        with self._transaction() as db:
            found = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'outbox'").fetchone()
        return identity == self.identity and last.isdecimal() and int(last) <= (found or [0])[0]

    async def take_permit(self, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
        with self._transaction(write=True) as db:
            return _take_permit(db, holder, limits, hold_ms, int(self._wall() * 1e6))

    async def return_permit(self, holder: str, limits: Sequence[Limit]) -> None:
        with self._transaction(write=True) as db:
            db.executemany(
                "DELETE FROM permits WHERE name = ? AND holder = ?",
                [(limit.name, holder) for limit in limits],
            )

    async def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        if self._path and self._poll is None:
            self._watch_file()
        mailbox = Mailbox()
        self._mailboxes[signal].append(mailbox)
        try:
            while True:
                yield await mailbox.take()
        finally:
            self._mailboxes[signal].remove(mailbox)

    def _signal(self, signal: Signal, names: list[str]) -> None:
        if names:
            for mailbox in self._mailboxes[signal]:
                mailbox.tell(names)

    def _watch_file(self) -> None:
        """SQLite says only that another connection committed, so listeners look at everything."""
        with suppress(Unavailable), self._transaction() as db:
            (version,) = db.execute("PRAGMA data_version").fetchone()
            if version != self._data_version:
                self._data_version = version
                for mailboxes in self._mailboxes.values():
                    for mailbox in mailboxes:
                        mailbox.tell_missed()
        self._poll = asyncio.get_running_loop().call_later(POLL_S, self._watch_file)

    def _read_clock(self) -> int:
        at = asyncio.get_running_loop().time()
        now_ms = int(self._wall() * 1000)
        self.reading = Reading(now_ms, at, at)
        return now_ms

    def _sole_writer(self) -> AbstractContextManager[None]:
        return schema.sole_writer(self._path, schema.LOCK_WAIT_S) if self._path else nullcontext()

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        db = self._db
        if db is None:
            raise Unavailable("The store is not open.")
        if _file_id(self._path) != self._file_id:  # SQLite would go on writing to the old one.
            raise StoreLost(
                f"The store {self._path} was removed, emptied or replaced while in use, so nothing "
                "is sent. Stop the sidecar, and put the file back."
            )
        try:
            with self._sole_writer() if write else nullcontext():
                try:
                    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    if write:
                        self._require_key(db)
                    yield db
                    db.execute("COMMIT")
                finally:
                    if db.in_transaction:
                        db.execute("ROLLBACK")
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.ProgrammingError):
                raise
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise StoreFull(f"The disk of {self._path} is full. Free some space.") from None
            raise Unavailable(
                f"The store {self._path} failed: {error}. "
                "Check its disk, and that no other program keeps it locked."
            ) from None


def _file_id(path: Path | None) -> tuple[int, int]:
    try:
        found = path.stat() if path else None
    except OSError:
        found = None
    return (found.st_dev, found.st_ino) if found and found.st_size else (0, 0)


def _read_fact(db: sqlite3.Connection, name: str) -> Fact:
    found = db.execute("SELECT version, value FROM facts WHERE name = ?", (name,)).fetchone()
    return Fact(*found) if found else Fact()


def _rewrite(db: sqlite3.Connection, it: Rewrite) -> None:
    id = it.old.id
    for name, part in zip(it.old.parts, it.new.parts.items(), strict=True):
        db.execute(
            "UPDATE parts SET name = ?, value = ? WHERE id = ? AND name = ?", (*part, id, name)
        )
    swap = "UPDATE actions SET body = ? WHERE id = ? AND body = ?"
    if not (db.execute(swap, (it.new.body, id, it.old.body)).rowcount and it.move):
        return
    old, new = it.move
    db.execute(
        "UPDATE actions SET lane = ?, queue = iif(queue IS NULL, NULL, ?), "
        "line = iif(line = '', '', ?) WHERE id = ?",
        (new.lane, new.queue, new.scope, id),
    )
    db.execute(
        "UPDATE ring SET lane = ?, scope = ? WHERE lane = ? AND scope = ?",
        (new.lane, new.scope, old.lane, old.scope),
    )
    db.executemany(
        "UPDATE entries SET name = ? WHERE name = ? AND id = ?",
        [(*names, id) for names in zip(new.indexes, old.indexes, strict=True)],
    )


def _take_permit(
    db: sqlite3.Connection, holder: str, limits: Sequence[Limit], hold_ms: int, now_us: int
) -> int:
    now_ms = now_us // 1000
    db.execute("DELETE FROM rates WHERE next_us <= ?", (now_us,))
    db.execute("DELETE FROM permits WHERE until_ms <= ?", (now_ms,))
    wait_ms = 0
    rates = []
    for limit in limits:
        if limit.interval_us:
            found = db.execute("SELECT next_us FROM rates WHERE name = ?", (limit.name,)).fetchone()
            next_us = found[0] if found else now_us
            early_us = next_us - now_us - (limit.burst - 1) * limit.interval_us
            wait_ms = max(wait_ms, -(-early_us // 1000))
            rates.append((limit.name, next_us + limit.interval_us))
        if limit.concurrency:
            held, first_lapse_ms = db.execute(
                "SELECT count(*), min(until_ms) FROM permits WHERE name = ? AND holder != ?",
                (limit.name, holder),
            ).fetchone()
            if held >= limit.concurrency:
                wait_ms = max(wait_ms, min(first_lapse_ms - now_ms, PERMIT_HINT_MS))
    if not wait_ms:
        db.executemany("REPLACE INTO rates VALUES (?, ?)", rates)
        db.executemany(
            "REPLACE INTO permits VALUES (?, ?, ?)",
            [(limit.name, holder, now_ms + hold_ms) for limit in limits if limit.concurrency],
        )
    return wait_ms
