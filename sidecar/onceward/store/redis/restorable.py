"""The Redis store, with what is done to it while it is closed: inspection, recovery, migration."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import msgpack

from onceward.errors import SetupError
from onceward.store.journal.protocols import Condition, Restored
from onceward.store.protocol import Fact, OutboxEvent, shard_of
from onceward.store.redis.records import join_ids, pack_restored, read_fact
from onceward.store.redis.shard import TAGS, Script, Shard
from onceward.store.redis.store import RedisStore, together
from onceward.store.shared import FORMAT

_INSPECT = Script("permissions", "inspect", checked=False)
_PEEK_FACTS = Script("read_facts", checked=False)
_LEAD_RECOVERY = Script("lead_recovery", checked=False)
_CLEAR = Script("steps", "clear", checked=False)
_RESTORE = Script("steps", "records", "due", "restore", checked=False)
_MIGRATE = Script("migrate", durable=True, checked=False)
_ACCEPT_LOSS = Script("accept_loss", durable=True, checked=False)


class RestorableRedis(RedisStore):
    _recovery: dict[str, Any]
    _steps: list[int]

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
            count = head[2] or count
        if self._shards[0].identity and count != self.shards:
            raise SetupError("Redis has become a Cluster. Restart this sidecar.")
        self.shards, self.reading = count, first.reading
        found = [head, *await together(self._inspect(self._shard(n)) for n in range(1, count))]
        identity, epoch, *_ = max(found, key=lambda it: (it[1], bool(it[0])))
        problem = next((it[3] for it in found if it[3]), b"").decode()
        if not problem and any(it[:3] != [identity, epoch, count] for it in found):
            problem = "its shards do not belong together"
        return Condition(
            identity=identity.decode(),
            epoch=epoch,
            problem=problem,
            used=any(it[4] for it in found),
            recovery=head[5].decode(),
            format=min(it[6] for it in found),
        )

    async def _inspect(self, shard: Shard) -> list[Any]:
        denied, *found = await shard.run(_INSPECT, {})
        if denied:
            raise shard.denied(b", ".join(denied).decode())
        return list(found)

    async def peek_facts(self, prefix: str) -> dict[str, Fact]:
        """As `list_facts`, after `inspect` alone, and without a write."""
        names, facts = await self._shard(0).run(_PEEK_FACTS, {"start": prefix})
        return {name.decode(): read_fact(it) for name, it in zip(names, facts, strict=True)}

    def adopt(self, identity: str, epoch: int, oldest_format: int = FORMAT) -> None:
        self._shards = [self._shard(number) for number in range(self.shards)]
        for shard in self._shards:
            shard.identity, shard.epoch, shard.oldest_format = identity, epoch, oldest_format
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

    async def restore(
        self,
        records: Sequence[Restored] = (),
        events: Sequence[OutboxEvent] = (),
        facts: Mapping[str, Fact] | None = None,
    ) -> None:
        parts: defaultdict[int, tuple[list[Restored], list[OutboxEvent]]]
        parts = defaultdict(lambda: ([], []))
        for record in records:
            parts[shard_of(record.write.id, self.shards)][0].append(record)
        for event in events:
            parts[shard_of(event.action_id, self.shards)][1].append(event)
        numbers = range(self.shards) if facts else list(parts)
        await together(self._restore(n, *parts[n], facts or {}, reopen=False) for n in numbers)

    async def reopen(self) -> None:
        await together(self._restore(n, [], [], {}, reopen=True) for n in range(self.shards))

    async def _restore(
        self,
        number: int,
        records: list[Restored],
        events: list[OutboxEvent],
        facts: Mapping[str, Fact],
        *,
        reopen: bool,
    ) -> None:
        rows = []
        for record in records:
            write = record.write
            due = False if write.due_ms is None else write.due_ms  # A nil would end Lua's row.
            scope = "" if write.terminal else write.scope
            place = write.lane, due, write.index_add, write.queue, record.stamp.turn, scope
            rows.append((*place, list(write.parts)))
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
