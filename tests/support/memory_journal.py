"""The journal's two protocols in memory. They take the time only from `wall` and the loop."""

import asyncio
import time
from collections import defaultdict

from msgspec import msgpack
from msgspec.structs import replace

from onceward.errors import StoreLost, Unavailable
from onceward.store.journal import published_mark
from onceward.store.journal.protocols import Condition, Part, Tip
from onceward.store.protocol import Claimed, OutboxBatch, OutboxEvent, Outcome, Retire
from onceward.store.sqlite import SqliteStore, due


class MemoryLog:
    """The journal's topic, and the outbox topic that is written in one transaction with it."""

    def __init__(self):
        self.parts = {part: [] for part in Part}
        self.start = 0
        self.published = []
        self.cursors = {}
        self.generations = defaultdict(int)

    async def append(self, part, values):
        self.parts[part] += values
        return len(self.parts[part]) - 1

    async def end(self, part):
        return len(self.parts[part])

    async def read(self, part, end, start=0, committed=True):
        for offset in range(max(start, self.start if part is Part.FRAMES else 0), end):
            if part is Part.FRAMES and offset < self.start:
                raise Unavailable("the frames were dropped while they were read")
            yield [(offset, self.parts[part][offset])]

    async def frame_at(self, offset):
        frames = self.parts[Part.FRAMES]
        return None if offset < self.start else b"".join(frames[offset : offset + 1])

    async def drop_frames_before(self, offset):
        self.start = max(self.start, offset)

    async def fence_relays(self, shards):
        for shard in range(shards):
            self.generations[shard] += 1
        return [self.cursors.get(shard) for shard in range(shards)]

    async def close(self):
        pass


class MemoryPublisher:
    def __init__(self, log, shard=0):
        self._log, self._shard, self._generation = log, shard, None

    async def open(self):
        self._log.generations[self._shard] += 1
        self._generation = self._log.generations[self._shard]
        return self._log.cursors.get(self._shard)

    async def publish(self, events, cursor):
        log = self._log
        if self._generation != log.generations[self._shard]:
            raise Unavailable("another relay took over")
        log.published += events
        log.cursors[self._shard] = cursor
        log.parts[Part.FRAMES].append(published_mark(events))

    async def close(self):
        self._generation = None


class MemoryServer:
    """A store's server, which can forget. Open it inside the loop."""

    def __init__(self, wall=time.time):
        self.wall = wall
        self.data = SqliteStore(None, wall=wall)
        self.identity, self.epoch, self.problem = "", 0, "its data is gone"
        self.anchor = self.filling = None
        self.lease = ("", "", 0.0)
        self.runs = 0

    async def open(self):
        await self.data.open()
        self.data._db.execute("CREATE TABLE epochs (id TEXT PRIMARY KEY, epoch INT)")
        self._empty = self.data._db.serialize()
        return self

    def snapshot(self):
        return self.data._db.serialize(), self.identity, self.epoch, self.anchor

    def lose(self, snapshot=None):
        """Go back to a snapshot under a new server, or without one to nothing."""
        content, self.identity, self.epoch, self.anchor = snapshot or (self._empty, "", 0, None)
        self.data._db.deserialize(content)
        self.problem, self.filling, self.lease = "its server was replaced", None, ("", "", 0.0)
        self.runs += 1

    def fork(self):
        """Awaited, a promoted replica. This server goes on answering, as a deposed primary may."""

        async def promoted():
            other = await MemoryServer(self.wall).open()
            other.lose(snapshot)
            return other

        snapshot = self.snapshot()
        return promoted()


class MemoryClient:
    """One process's `Restorable`. SQLite knows only epoch 0, so records' epochs are kept here."""

    shards = 1

    def __init__(self, server):
        self.server = server
        self._epoch = self._recovery = self._inspected = None
        self._tip = Tip()

    @property
    def reading(self):
        return self.server.data.reading

    def _data(self):
        if self.server.problem or self.server.epoch != self._epoch:
            raise StoreLost(f"the store is closed: {self.server.problem or 'a newer epoch'}")
        self.server.anchor = max(filter(None, [self.server.anchor, self._tip.anchor]))
        self._tip.offset = max(self._tip.offset, self.server.anchor.offset)
        return self.server.data

    def __getattr__(self, name):
        getattr(SqliteStore, name)

        async def call(*args, **options):
            return await getattr(self._data(), name)(*args, **options)

        return call

    def listen(self, signal):
        return self.server.data.listen(signal)

    async def close(self):
        pass

    def _epoch_of(self, id):
        found = self.server.data._db.execute("SELECT epoch FROM epochs WHERE id = ?", (id,))
        return (found.fetchone() or [self._epoch])[0]

    def _written(self, id, epoch):
        self.server.data._db.execute("REPLACE INTO epochs VALUES (?, ?)", (id, epoch))

    def _inward(self, id, stamp):
        return replace(stamp, epoch=int(stamp.epoch != self._epoch_of(id)))

    def _outward(self, stored):
        if stored is None or stored.tombstone:
            return stored
        return replace(stored, stamp=replace(stored.stamp, epoch=self._epoch_of(stored.id)))

    async def commit(self, shard, writes):
        data = self._data()
        inward = [replace(it, expect=self._inward(it.id, it.expect)) for it in writes]
        children = [child.id for write in writes for child in write.children]
        new = [id for id, it in zip(children, await data.load(children), strict=True) if not it]
        outcomes = []
        for write, got in zip(writes, await data.commit(shard, inward), strict=True):
            current = self._outward(got.current)
            stamp = current.stamp if current else got.stamp
            if got.verdict == "ok" and not write.retire:
                stamp = replace(stamp, epoch=self._epoch)
                self._written(write.id, self._epoch)
            outcomes.append(Outcome(got.verdict, stamp, current))
        for id in new:
            self._written(id, self._epoch)
        return outcomes

    async def claim(self, *arguments):
        claimed = await self._data().claim(*arguments)
        for stored in claimed.records:
            self._written(stored.id, self._epoch)
        return Claimed(list(map(self._outward, claimed.records)), claimed.due_ms)

    async def renew(self, shard, leases, lease_ms):
        inward = [(id, lane, self._inward(id, stamp)) for id, lane, stamp in leases]
        return await self._data().renew(shard, inward, lease_ms)

    async def load(self, ids, bounded=False):
        return list(map(self._outward, await self._data().load(ids, bounded)))

    async def read_outbox(self, shard, limit, after=""):
        batch = await self._data().read_outbox(shard, limit)
        return OutboxBatch(batch.events, f"{self._epoch}:{batch.cursor}")

    async def advance_outbox(self, shard, cursor):
        epoch, _, cursor = cursor.partition(":")
        await self._data().advance_outbox(shard, cursor if epoch == str(self._epoch) else "")

    async def inspect(self):
        server = self.server
        await server.data.ping()
        _, progress, until = server.lease
        self._inspected = server.runs, server.epoch
        return Condition(
            identity=server.identity,
            epoch=server.epoch,
            problem=server.problem,
            used=bool(await server.data.list_facts("")),
            recovery=progress if until > asyncio.get_running_loop().time() else "",
            least_epoch=server.epoch,
            anchor=server.anchor,
            replay_from=server.anchor,
        )

    def adopt(self, identity, epoch, tip):
        self._epoch, self._tip = epoch, tip

    async def lead_recovery(self, holder, progress, lease_ms):
        now = asyncio.get_running_loop().time()
        if self.server.lease[0] != holder and self.server.lease[2] > now:
            return False
        self.server.lease = (holder, progress, now + lease_ms / 1000)
        return lease_ms > 0

    async def clear(self, identity, epoch):
        server, lease = self.server, self.server.lease
        if server.epoch >= epoch:
            raise StoreLost("a later recovery has begun")
        server.lose()
        server.identity, server.epoch, server.lease = identity, epoch, lease
        server.problem, server.filling, self._recovery = "it is being recovered", epoch, epoch

    async def resume(self, identity, epoch, cursors):
        server, db = self.server, self.server.data._db
        if self._inspected != (server.runs, server.epoch) or server.epoch >= epoch:
            raise StoreLost("it was lost again")
        published_in, _, cursor = (cursors[0] or "").partition(":")
        await server.data.advance_outbox(0, cursor if published_in == str(server.epoch) else "")
        db.execute("UPDATE actions SET lease_until_ms = 1 WHERE lease_until_ms")
        server.problem = "it is being recovered"
        server.epoch = server.filling = self._recovery = epoch
        return list(db.execute("SELECT deleted_version FROM meta").fetchone())

    async def held(self, ids):
        return {it.id: self._outward(it) for it in await self._filling().load(ids) if it}

    async def held_ahead(self, id, queue, turn):
        query = "SELECT id FROM actions WHERE queue = ? AND turn < ?"
        return [id for (id,) in self._filling()._db.execute(query, (queue, turn))]

    async def held_facts(self):
        return await self._filling().list_facts("")

    async def held_events(self):
        for (events,) in self._filling()._db.execute("SELECT events FROM outbox").fetchall():
            yield msgpack.decode(events, type=list[OutboxEvent])

    async def drop_anchors(self):
        self.server.anchor, self.server.problem = None, "it is to be rebuilt"

    def _filling(self):
        if self.server.filling != self._recovery:
            raise StoreLost("it was lost again, or a later recovery has begun")
        return self.server.data

    async def restore(self, records=(), events=(), facts=None):
        db = self._filling()._db
        queues = {it.write.queue for it in records} | {
            it.replaces.queue for it in records if it.replaces
        }
        for stamp, write, old in ((it.stamp, it.write, it.replaces) for it in records):
            if old:
                for table in ("actions", "parts"):
                    db.execute(f"DELETE FROM {table} WHERE id = ?", (write.id,))
                for name in old.indexes:
                    db.execute("DELETE FROM entries WHERE name = ? AND id = ?", (name, write.id))
                if old.scope:
                    due.leave_ring_if_empty(db, old.lane, old.scope)
            if write.retire is Retire.DELETE:
                continue
            self._written(write.id, stamp.epoch)
            row = (write.id, stamp.version, stamp.fence, 0, stamp.turn, bool(write.queue))
            row += (write.terminal, bool(write.terminal), 0, bool(write.retire))
            line = write.scope if write.due_ms is not None and not write.terminal else ""
            row += (write.lane, write.queue or None, write.due_ms, write.body, line)
            if line:
                due.join_ring(db, write.lane, line, write.due_ms, int(self.server.wall() * 1000))
            for name, part in write.parts.items():
                db.execute("REPLACE INTO parts VALUES (?, ?, ?)", (write.id, name, part))
            db.execute(f"REPLACE INTO actions VALUES ({', '.join('?' * len(row))})", row)
            db.execute("UPDATE meta SET last_turn = max(last_turn, ?)", (stamp.turn,))
            for name, score in write.index_add:
                db.execute("REPLACE INTO entries VALUES (?, ?, ?)", (name, write.id, score))
        dues = {it.write.id: it.write.due_ms for it in records}
        for queue in queues:
            query = "SELECT id, waiting FROM actions WHERE queue = ? ORDER BY turn"
            id, waiting = db.execute(query, (queue,)).fetchone() or ("", False)
            if waiting:
                due_ms = int(self.server.wall() * 1000) if dues.get(id) is None else dues[id]
                db.execute(
                    "UPDATE actions SET waiting = 0, fence = fence + ?, due_ms = ? WHERE id = ?",
                    (self._epoch_of(id) != self._recovery, due_ms, id),
                )
        for name, fact in (facts or {}).items():
            db.execute("REPLACE INTO facts VALUES (?, ?, ?)", (name, fact.version, fact.value))
        if events:
            row = (int(self.server.wall() * 1000), len(events), msgpack.encode(events))
            db.execute("INSERT INTO outbox (at_ms, size, events) VALUES (?, ?, ?)", row)

    async def reopen(self, anchor):
        data, self.server.anchor = self._filling(), anchor
        self.server.problem, self.server.filling = "", None
        for mailboxes in data._mailboxes.values():
            for mailbox in mailboxes:
                mailbox.tell_missed()
