"""The Redis store, with the calls that maintain it.

It can be inspected, recovered from the journal, rewritten under another key, migrated to a newer
format, and moved. Only the rewriting needs an open store.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from onceward.errors import SetupError, Unavailable
from onceward.store.journal.frames import Marker
from onceward.store.journal.protocols import Anchor, Condition, Restored, Tip
from onceward.store.protocol import READ_BYTES, Fact, OutboxEvent, Rewrite, Stored, shard_of, walk
from onceward.store.redis.connection import RedisError, ResponseError
from onceward.store.redis.link import Link
from onceward.store.redis.outbox import Cursor
from onceward.store.redis.records import (
    ID_BYTES,
    join_ids,
    pack_restored,
    read_events,
    read_fact,
)
from onceward.store.redis.shard import TAGS, Script, Shard
from onceward.store.redis.store import RedisStore, together
from onceward.store.shared import FORMAT

_INSPECT = Script("permissions", "inspect", checked=False)
_PEEK_FACTS = Script("read_facts", checked=False)
_LEAD_RECOVERY = Script("lead", checked=False)
_CLEAR = Script("steps", "clear", checked=False)
_RESUME = Script("steps", "resume", checked=False)
_RESTORE = Script("steps", "records", "due", "restore", checked=False)
_HELD_RECORDS = Script("steps", "records", "load", checked=False)
_HELD_FACTS = Script("steps", "read_facts", checked=False)
_HELD_EVENTS = Script("steps", "read_outbox", checked=False)
_HELD_AHEAD = Script("steps", "ahead", checked=False)
_LIST = Script("list", checked=False)
_DROP_ANCHOR = Script("drop_anchor", checked=False)
_MIGRATE = Script("migrate", durable=True, checked=False)
_ACCEPT_LOSS = Script("accept_loss", durable=True, checked=False)
_FENCE = Script("fence", durable=True, checked=False)
_SETTLE = Script("settle", durable=True, checked=False)
_MOVED_TO = Script("moved_to", checked=False)
_READ_FACTS = Script("read_facts")
_REWRITE = Script("records", "due", "rewrite", durable=True)
_REWRITE_FACT = Script("rewrite_fact", durable=True)
_REWRITE_OUTBOX = Script("rewrite_outbox", durable=True)

_SAVING = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
_LONGEST_SAVE_S = 3600


class _Inspected(NamedTuple):
    identity: bytes
    epoch: int
    shards: int
    problem: bytes
    used: int
    recovery: bytes
    format: int
    server: bytes
    anchor: tuple[int, bytes] | None
    diverged: int


class RestorableRedis(RedisStore):
    _inspected: list[_Inspected]
    _recovery: dict[str, Any]
    _steps: list[int]

    @property
    def address(self) -> str:
        url = self._servers.dialer.url
        return f"{self._servers}/{url.service or ''}/{url.db}"

    def _shard(self, number: int) -> Shard:
        """One that has seen nothing, and so holds no epoch against the server."""
        return Shard(self._servers, self._namespace, number)

    async def inspect(self) -> Condition:
        servers, first = self._servers, self._shard(0)
        servers.closed = False
        servers.forget_routes()
        head = await self._inspect(first)
        count = len(TAGS) if servers.cluster else 1
        if servers.durability != "journal":
            count = head.shards or count
        if self._shards[0].identity and count != self.shards:
            raise SetupError("Redis has become a Cluster. Restart this sidecar.")
        self.shards, self.reading = count, first.reading
        found = [head, *await together(self._inspect(self._shard(n)) for n in range(1, count))]
        identity, epoch, *_ = max(found, key=lambda it: (it.epoch, bool(it.identity)))
        problem = next((it.problem for it in found if it.problem), b"").decode()
        if not problem and any(it[:3] != (identity, epoch, count) for it in found):
            problem = "its shards do not belong together"
        own = [it for it in found if it.identity == identity]
        anchors = [Anchor(it.anchor[0], it.anchor[1].decode()) for it in own if it.anchor]
        intact = len(anchors) == count and all(it.shards == count and not it.diverged for it in own)
        self._inspected, self._recovery = found, {}
        return Condition(
            identity=identity.decode(),
            epoch=epoch,
            problem=problem,
            used=any(it.used for it in found),
            recovery=head.recovery.decode(),
            format=min(it.format for it in found),
            anchor=max(anchors, default=None),
            replay_from=min(anchors) if intact else None,
            has_key=servers.has_key,
            address=self.address,
            least_epoch=min(it.epoch for it in found),
        )

    async def _inspect(self, shard: Shard) -> _Inspected:
        denied, *found = await shard.run(_INSPECT, {})
        if denied:
            raise shard.denied(b", ".join(denied).decode())
        return _Inspected(*found)

    async def peek_facts(self, prefix: str) -> dict[str, Fact]:
        """As `list_facts`, after `inspect` alone, and without a write."""
        names, facts = await self._shard(0).run(_PEEK_FACTS, {"start": prefix})
        return {name.decode(): read_fact(it) for name, it in zip(names, facts, strict=True)}

    def adopt(self, identity: str, epoch: int, tip: Tip, oldest_format: int = FORMAT) -> None:
        self._shards = [self._shard(number) for number in range(self.shards)]
        for shard in self._shards:
            shard.identity, shard.epoch, shard.oldest_format = identity, epoch, oldest_format
            shard.tip = tip
        for subscription in self._subscriptions.values():
            subscription.start()

    async def lead_recovery(self, holder: str, progress: str, lease_ms: int) -> bool:
        args = {"holder": holder, "progress": progress, "lease_ms": lease_ms}
        return bool(await self._shard(0).run(_LEAD_RECOVERY, args))

    async def clear(self, identity: str, epoch: int) -> None:
        async def clear_shard(number: int) -> None:
            while await self._step(number, _CLEAR, {}) != b"0":
                pass

        self._recovery, self._steps = {"identity": identity, "epoch": epoch}, [0] * self.shards
        await together(map(clear_shard, range(self.shards)))

    async def resume(self, identity: str, epoch: int, cursors: Sequence[str | None]) -> list[int]:
        async def resume_shard(number: int, it: _Inspected) -> int:
            offset = it.anchor[0] if it.anchor else 0
            args: dict[str, Any] = {
                "as_found": {"server": it.server.decode(), "epoch": it.epoch, "offset": offset}
            }
            for to in map(Cursor.read, cursors):
                if (to.identity, to.epoch, to.shard) == (identity, it.epoch, number):
                    args["keep_from"] = to.keep_from
            return int(await self._step(number, _RESUME, args))

        self._recovery, self._steps = {"identity": identity, "epoch": epoch}, [0] * self.shards
        return await together(map(resume_shard, range(self.shards), self._inspected))

    async def _read(self, number: int, script: Script, args: dict[str, Any], *blobs: bytes) -> Any:
        return await self._shard(number).run(script, args | self._recovery, *blobs)

    async def _load_held(self, ids: Sequence[str], bounded: bool) -> list[Stored | None]:
        return await self._load(ids, bounded, lambda n, *call: self._read(n, _HELD_RECORDS, *call))

    async def held(self, ids: Sequence[str]) -> dict[str, Stored]:
        return {it.id: it for it in await self._load_held(ids, False) if it}

    def held_records(self) -> AsyncIterator[list[Stored]]:
        return walk(self, self._load_held)

    async def held_ahead(self, id: str, queue: str, turn: int) -> list[str]:
        args = {"queue": queue, "turn": turn}
        members = await self._read(shard_of(id, self.shards), _HELD_AHEAD, args)
        return [it[:ID_BYTES].hex() for it in members]

    async def held_facts(self) -> dict[str, Fact]:
        copies = await together(
            self._read(n, _HELD_FACTS, {"start": ""}) for n in range(self.shards)
        )
        found = [
            (name.decode(), read_fact(it))
            for copy in copies
            for name, it in zip(*copy, strict=True)
        ]
        return dict(sorted(found, key=lambda it: it[1].version))

    async def held_events(self) -> AsyncIterator[list[OutboxEvent]]:
        for number in range(self.shards):
            args: dict[str, Any] = {"limit": 2000, "bytes": READ_BYTES}
            while (page := await self._read(number, _HELD_EVENTS, args))[1]:
                args["after"] = page[0].decode()
                yield read_events(page[1], page[2])

    async def ids(self) -> AsyncIterator[list[str]]:
        for shard in map(self._shard, range(self.shards)):
            cursor = b""
            while cursor != b"0":
                cursor, keys = await shard.run(_LIST, {"cursor": cursor.decode() or "0"})
                yield [key[-ID_BYTES:].hex() for key in keys]

    async def drop_anchors(self) -> None:
        await together(self._shard(n).run(_DROP_ANCHOR, {}) for n in range(self.shards))

    async def restore(
        self,
        records: Sequence[Restored] = (),
        events: Sequence[OutboxEvent] = (),
        facts: Mapping[str, Fact] | None = None,
    ) -> None:
        rows = self._by_shard(records, lambda it: it.write.id)
        outbox = self._by_shard(events, lambda it: it.action_id)
        numbers = range(self.shards) if facts else sorted(rows | outbox)
        await together(
            self._restore(n, rows.get(n, []), outbox.get(n, []), facts or {}) for n in numbers
        )

    async def reopen(self, anchor: Anchor) -> None:
        await together(self._restore(n, [], [], {}, anchor) for n in range(self.shards))

    async def _restore(
        self,
        number: int,
        records: list[Restored],
        events: list[OutboxEvent],
        facts: Mapping[str, Fact],
        reopen: Anchor | None = None,
    ) -> None:
        rows = []
        for record in records:
            write = record.write
            due = False if write.due_ms is None else write.due_ms  # A nil would end Lua's row.
            scope = "" if write.terminal else write.scope
            place = write.lane, due, write.index_add, write.queue, record.stamp.turn, scope
            rows.append((*place, list(write.parts), record.replaces))
        await self._step(
            number,
            _RESTORE,
            {"rows": rows, "facts": list(facts), "events": len(events), "reopen": reopen},
            join_ids([record.write.id for record in records]),
            msgpack.encode(events),
            *[pack_restored(record.stamp, record.write) for record in records],
            *[fact.version.to_bytes(8) + fact.value for fact in facts.values()],
            *[part for record in records for part in record.write.parts.values()],
        )

    async def _step(self, number: int, script: Script, args: dict[str, Any], *blobs: bytes) -> Any:
        self._steps[number] += 1
        shard, step = self._shard(number), {**self._recovery, "step": self._steps[number]}
        result = await shard.run(script, args | step, *blobs)
        self.reading = shard.reading
        return result

    async def migrate(self) -> None:
        """After `inspect`, and without a journal. Shard 0, which a command opens first, is last."""
        for number in reversed(range(self.shards)):
            await self._shard(number).run(_MIGRATE, {})

    async def accept_loss(self, identity: str, format: int = FORMAT) -> None:
        """After `inspect`, and without a journal: open every shard with what is left in it."""
        args = {"identity": identity, "shards": self.shards, "format": format}
        await together(self._shard(n).run(_ACCEPT_LOSS, args) for n in range(self.shards))

    async def moved_to(self) -> str:
        """The identity of the store that takes its place, if it is fenced."""
        return str((await self._shard(0).run(_MOVED_TO, {})).decode())

    async def fence(self, target: str) -> None:
        await together(self._shard(n).run(_FENCE, {"target": target}) for n in range(self.shards))

    async def settle(self, marker: Marker, epoch: int) -> None:
        """Shard 0, which every process opens first, is last."""
        assert marker.move
        args = {"identity": marker.identity, "target": marker.move.target}
        more = {"filled_in": marker.move.filled_in, "epoch": epoch}
        for number in reversed(range(self.shards)):
            await self._shard(number).run(_SETTLE, args | more)

    async def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        async def of_shard(number: int, some: list[Rewrite]) -> None:
            rows = [(list(it.old.parts), list(it.new.parts), it.move) for it in some]
            blobs = [b for it in some for b in (it.old.body, it.new.body, *it.new.parts.values())]
            ids = join_ids([it.old.id for it in some])
            await self._shards[number].run(_REWRITE, {"rows": rows}, ids, *blobs)

        by_shard = self._by_shard(rewrites, lambda it: it.old.id)
        await together(of_shard(*it) for it in by_shard.items())

    async def rewrite_facts(self, convert: Callable[[str, Fact], tuple[str, Fact] | None]) -> None:
        for shard in self._shards:
            for name, stored in zip(*await shard.run(_READ_FACTS, {"start": ""}), strict=True):
                if new := convert(name.decode(), read_fact(stored)):
                    args = {"old": name.decode(), "new": new[0]}
                    await shard.run(_REWRITE_FACT, args, stored, stored[:8] + new[1].value)

    async def rewrite_events(self, convert: Callable[[OutboxEvent], OutboxEvent]) -> None:
        for shard in self._shards:
            changes: list[bytes] = []
            while entries := await shard.run(_REWRITE_OUTBOX, {}, *changes):
                changes = []
                for id, (*_, count, _, old) in entries:
                    array = b"\xdd" + int(count).to_bytes(4) + old
                    lists = msgpack.decode(array, type=list[list[OutboxEvent]])
                    new = b"".join([msgpack.encode(list(map(convert, it))) for it in lists])
                    if new != old:
                        changes += id, old, new
                if not changes:
                    break

    async def compact(self) -> str:
        servers = self._servers
        try:
            for address in {await servers.primary(shard.slot) for shard in self._shards}:
                link = await servers.dialer.dial(address)
                try:
                    await _rewrite_files(link, servers.timeout_s)
                finally:
                    await link.close()
        except ResponseError as error:
            return (
                f"Redis did not rewrite its files ({servers.dialer.describe(error)}), so they "
                "still hold earlier values. Run BGREWRITEAOF and BGSAVE on each server."
            )
        except (RedisError, OSError) as error:
            raise Unavailable(f"Redis is unavailable: {servers.dialer.describe(error)}.") from None
        return ""


async def _rewrite_files(link: Link, timeout_s: float) -> None:
    async def ask(*command: str) -> Any:
        async with asyncio.timeout(timeout_s):
            return await link.ask(*command)

    async def idle() -> dict[str, str]:
        async with asyncio.timeout(_LONGEST_SAVE_S):
            while "1" in map((info := await link.info()).get, _SAVING):
                await asyncio.sleep(0.05)
        return info

    async def save(command: str, status: str) -> None:
        await ask(command)
        if (await idle()).get(status, "ok") != "ok":
            raise ResponseError(f"{command} failed")

    info = await idle()
    if info.get("aof_enabled") == "1":
        await save("BGREWRITEAOF", "aof_last_bgrewrite_status")
    has_snapshot = info.get("rdb_saves", "0") != "0" or (
        info.get("aof_enabled") != "1" and info.get("rdb_last_load_keys_loaded", "0") != "0"
    )
    if has_snapshot or (await ask("CONFIG", "GET", "save"))[1]:
        await save("BGSAVE", "rdb_last_bgsave_status")
