"""The store protocol on Redis: which shards a call goes to, and how their answers combine.

Each file in lua/ describes the arguments and the result of its script.
"""

import asyncio
import re
import secrets
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from itertools import chain, takewhile
from typing import Any, NamedTuple, TypeVar, get_args

from onceward.core.record import Stamp
from onceward.errors import SetupError
from onceward.settings.redis import RedisSettings
from onceward.store.protocol import (
    READ_BYTES,
    Claimed,
    Depth,
    Fact,
    Limit,
    OutboxBatch,
    Outcome,
    Position,
    Reading,
    Signal,
    Stored,
    Verdict,
    Write,
    shard_of,
)
from onceward.store.redis.link import Durability
from onceward.store.redis.outbox import Cursor, Marks
from onceward.store.redis.records import (
    commit_arguments,
    join_ids,
    read_events,
    read_fact,
    read_record,
    read_stamps,
    split_ids,
)
from onceward.store.redis.servers import Servers, Subscription
from onceward.store.redis.shard import Script, Shard
from onceward.store.shared import FREE, PERMIT_HINT_MS

_OPEN = Script("permissions", "open", durable=True)
_PING = Script("ping")
_COMMIT = Script("records", "due", "queues", "commit", durable=True, token=True)
_INTAKE = Script("records", "due", "queues", "commit", durable=True, token=True, when_full=_COMMIT)
_CLAIM = Script("records", "due", "claim", durable=True, token=True)
_RENEW = Script("records", "renew")  # A forgotten renewal only ends a lease early.
_LOAD = Script("records", "load", durable=True)
_SCAN = Script("scan")
_COUNT = Script("count")
_HISTOGRAM = Script("histogram")
_DEPTH = Script("depth")
_READ_FACTS = Script("read_facts", durable=True)
_SET_FACT = Script("set_fact", durable=True, token=True)
_LEAD = Script("lead")
_READ_OUTBOX = Script("read_outbox", durable=True)
_ADVANCE_OUTBOX = Script("advance_outbox", durable=True)  # Or a running relay could repeat it.
_TAKE_PERMIT = Script("take_permit", token=True)
_RETURN_PERMIT = Script("return_permit")

T = TypeVar("T")
_is_id = re.compile("[0-9a-f]{24}").fullmatch


class _Meta(NamedTuple):
    identity: str
    epoch: int
    shards: int
    creating: bool


async def _open_shard(shard: Shard, *, identity: str, create: bool, finish: bool = False) -> _Meta:
    first = shard.number == 0
    denied, found, epoch, shards, creating = await shard.run(
        _OPEN, {"identity": identity, "first": first, "create": create, "finish": finish}
    )
    if denied:
        raise shard.denied(b", ".join(denied).decode())
    return _Meta(found.decode(), epoch, shards, bool(creating))


class RedisStore:
    def __init__(
        self,
        settings: RedisSettings,
        namespace: str,
        *,
        durability: Durability,
        has_key: bool = False,
        moving: bool = False,
    ) -> None:
        """An encrypted store needs `has_key`, and one that a move has fenced needs `moving`."""
        if not re.fullmatch(r"[\w.-]+", namespace):
            raise SetupError(
                f"The namespace {namespace!r} cannot be part of a Redis key. "
                "Use letters, digits, '.', '_' and '-'."
            )
        self.shards = 1
        self.reading = Reading(0, 0.0, 0.0)
        self._namespace = namespace
        self._servers = Servers(settings, durability, has_key, moving)
        self._servers.closed = True
        first = Shard(self._servers, namespace, 0)
        self._shards = [first]
        self._subscriptions = {
            signal: Subscription(self._servers, first.channels + signal, first.slot)
            for signal in get_args(Signal)
        }

    def check_marks(self, read_cursor: Callable[[int], Awaitable[str | None]]) -> None:
        """From now on, hold each server that is met against the marks of the shards' relays."""
        self._servers.marks = Marks(read_cursor)

    async def open(self) -> None:
        """Raises `SetupError`, `Unavailable` or `StoreLost`, and may then be called again."""
        self._servers.closed = False
        try:
            if self._shards[0].identity is None:
                await self._open_shards()
            await self.ping()
        except BaseException:
            await self._servers.close()
            raise
        for subscription in self._subscriptions.values():
            subscription.start()

    async def _open_shards(self) -> None:
        first = self._shards[0]
        meta = await _open_shard(first, identity=secrets.token_hex(8), create=True)
        others = [Shard(self._servers, self._namespace, n) for n in range(1, meta.shards)]
        metas = await together(
            _open_shard(shard, identity=meta.identity, create=meta.creating) for shard in others
        )
        if meta.creating:
            await _open_shard(first, identity=meta.identity, create=False, finish=True)
        self._shards, self.shards = [first, *others], meta.shards
        for shard, found in zip(self._shards, [meta, *metas], strict=True):
            shard.identity, shard.epoch = found.identity, found.epoch

    async def close(self) -> None:
        await self._servers.close()
        for subscription in self._subscriptions.values():
            await subscription.close()

    async def ping(self) -> None:
        await self._on_each(_PING, {})
        self.reading = self._shards[0].reading

    async def _on_each(self, script: Script, args: dict[str, Any]) -> list[Any]:
        return await together(shard.run(script, args) for shard in self._shards)

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        on, (args, blobs) = self._shards[shard], commit_arguments(shard, writes)
        script = _INTAKE if any(it.intake for it in args["terms"]) else _COMMIT
        committed = self._alert_relay(on, writes, args)
        try:
            headers, refused, entry = await on.run(script, args, *blobs)
        finally:
            if committed:
                committed.set()
        self.reading = on.reading
        ok = Verdict.OK
        outcomes = [Outcome(ok, stamp) for stamp in read_stamps(headers)]
        for position, verdict, value in refused:
            current = read_record(writes[position].id, value) if value else None
            stamp = current.stamp if current else FREE
            outcomes[position] = Outcome(Verdict(verdict.decode()), stamp, current)
        if entry:
            self._hand_over(on, writes, outcomes, *entry)
        if "entry" in args:
            await asyncio.sleep(0)  # The relay waits for these events, and sends them first.
        return outcomes

    def _alert_relay(
        self, on: Shard, writes: Sequence[Write], args: dict[str, Any]
    ) -> asyncio.Event | None:
        """Let an idle relay prepare its transaction while Redis commits.

        Only under `fsync`, where every change needs a transaction for its mark anyway.
        """
        first = next((write for write in writes if write.events), None)
        if on.handover.idle and writes and self._servers.durability == "fsync":
            hint = None
            if first:  # The cursor is known if we name the entry, and no other call comes between.
                since_s = asyncio.get_running_loop().time() - on.reading.answered_at
                args["entry"] = entry = f"{on.reading.store_ms + int(since_s * 1000)}-0"
                hint = f"{first.id} {self._cursor(on, entry, ahead=1)}"
            elif not on.relay_alerted:
                on.relay_alerted, hint = True, writes[0].id
            if hint:
                self._subscriptions["outbox"].tell([f"mark {on.number} {hint}"])
        return on.handover.expect() if first else None

    def _hand_over(
        self,
        on: Shard,
        writes: Sequence[Write],
        outcomes: list[Outcome],
        entry: bytes,
        start: int,
        end: int,
    ) -> None:
        written = zip(writes, outcomes, strict=True)
        events = [it for write, got in written if got.verdict is Verdict.OK for it in write.events]
        if len(events) == end - start:  # Or a write's children had some too.
            on.handover.keep(OutboxBatch(events, self._cursor(on, entry.decode())), start, end)

    def _cursor(self, on: Shard, last: str, ahead: int = 0) -> str:
        counter, server = on.seen if self._servers.durability == "fsync" else (0, "")
        return str(Cursor(on.identity or "", on.epoch, on.number, last, server, counter + ahead))

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        wanted = [(lane, max(count, 0)) for lane, count in lanes.items()]
        args = {"shard": shard, "lanes": wanted, "lease_ms": lease_ms, "claimer": claimer}
        ids, values, times = await self._shards[shard].run(_CLAIM, args | {"bytes": READ_BYTES})
        self.reading = self._shards[shard].reading
        due_ms = {lane: ms for lane, ms in zip(lanes, times, strict=True) if ms is not None}
        return Claimed(list(map(read_record, split_ids(ids), values)), due_ms)

    async def renew(
        self, shard: int, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
    ) -> list[bool]:
        held = [(lane, stamp.epoch, stamp.fence) for _, lane, stamp in leases]
        ids = join_ids([lease[0] for lease in leases])
        args = {"leases": held, "lease_ms": lease_ms}
        extended = await self._shards[shard].run(_RENEW, args, ids)
        self.reading = self._shards[shard].reading
        return list(map(bool, extended))

    async def load(self, ids: Sequence[str], bounded: bool = False) -> list[Stored | None]:
        return await self._load(ids, bounded, lambda n, *call: self._shards[n].run(_LOAD, *call))

    async def _load(
        self, ids: Sequence[str], bounded: bool, run: Callable[..., Coroutine[Any, Any, Any]]
    ) -> list[Stored | None]:
        """`run` takes a shard's number and the arguments of load.lua."""
        by_shard = self._by_shard(filter(_is_id, ids), str)
        args = {"bytes": READ_BYTES} if bounded else {}
        answers = await together(run(n, args, join_ids(asked)) for n, asked in by_shard.items())
        values = dict(chain(*map(zip, by_shard.values(), answers)))
        answered = takewhile(lambda id_: id_ in values or not _is_id(id_), ids)
        return [read_record(id_, values[id_]) if values.get(id_) else None for id_ in answered]

    def _by_shard(self, items: Iterable[T], id_of: Callable[[T], str]) -> dict[int, list[T]]:
        found = defaultdict(list)
        for item in items:
            found[shard_of(id_of(item), self.shards)].append(item)
        return found

    async def scan(
        self, index: str, *, after: Position | None = None, limit: int, reverse: bool = False
    ) -> list[Position]:
        if limit <= 0:
            return []
        start = {"score": after.score, "id": after.id} if after else {}
        args = {"index": index, "limit": limit, "reverse": reverse, **start}
        flat = list(chain(*await self._on_each(_SCAN, args)))
        pairs = zip(flat[::2], flat[1::2], strict=True)
        found = [Position(int(float(score)), id_.hex()) for id_, score in pairs]
        return sorted(found, reverse=reverse)[:limit]

    async def count(self, indexes: Sequence[str]) -> list[int]:
        return _totals(await self._on_each(_COUNT, {"indexes": list(indexes)}))

    async def histogram(self, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
        args = {"indexes": list(indexes), "edges": list(edges)}
        return _totals(await self._on_each(_HISTOGRAM, args))

    async def depth(self, lanes: Sequence[str]) -> Depth:
        due, outbox, ages_ms = zip(
            *await self._on_each(_DEPTH, {"lanes": list(lanes)}), strict=True
        )
        return Depth(dict(zip(lanes, _totals(due), strict=True)), sum(outbox), max(ages_ms))

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        _, facts = await self._shards[shard].run(_READ_FACTS, {"names": list(names)})
        return list(map(read_fact, facts))

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        names, facts = await self._shards[0].run(_READ_FACTS, {"start": prefix})
        return {name.decode(): read_fact(it) for name, it in sorted(zip(names, facts, strict=True))}

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        first, *others = self._shards
        was_set, fact = await _set_fact(first, name, Fact(expect_version + 1, value), copy=False)
        if fact.version:  # Also when it was not set: whoever set it may have died before copying.
            await together(_set_fact(shard, name, fact, copy=True) for shard in others)
        return was_set, fact

    async def lead(self, duty: str, holder: str, lease_ms: int) -> bool:
        args = {"duty": duty, "holder": holder, "lease_ms": lease_ms}
        return bool(await self._shards[0].run(_LEAD, args))

    async def read_outbox(self, shard: int, limit: int, after: str = "") -> OutboxBatch:
        on = self._shards[shard]
        if handed := await on.handover.take(after, limit):
            return handed
        last, commits, pieces, unmarked, end = await on.run(
            _READ_OUTBOX, {"limit": limit, "bytes": READ_BYTES}
        )
        cursor = self._cursor(on, last.decode())
        batch = OutboxBatch(read_events(commits, pieces), cursor, bool(unmarked))
        on.handover.note_read(batch, end)
        on.relay_alerted = False
        return batch

    async def advance_outbox(self, shard: int, cursor: str) -> None:
        """The prelude checks that the identity and epoch known here are still the shard's."""
        on, to = self._shards[shard], Cursor.read(cursor)
        if (to.identity, to.epoch, to.shard) == (on.identity, on.epoch, shard):
            await on.run(_ADVANCE_OUTBOX, {"keep_from": to.keep_from, "counter": to.counter})

    async def take_permit(self, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
        rows = [(it.name, it.interval_us, it.burst, it.concurrency) for it in limits]
        args = {"holder": holder, "limits": rows, "hold_ms": hold_ms, "hint_ms": PERMIT_HINT_MS}
        return int(await self._shards[0].run(_TAKE_PERMIT, args))

    async def return_permit(self, holder: str, limits: Sequence[Limit]) -> None:
        if names := [limit.name for limit in limits if limit.concurrency]:
            await self._shards[0].run(_RETURN_PERMIT, {"holder": holder, "names": names})

    def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        return self._subscriptions[signal].listen()


async def _set_fact(shard: Shard, name: str, fact: Fact, *, copy: bool) -> tuple[bool, Fact]:
    args = {"name": name, "version": fact.version, "copy": copy}
    was_set, stored = await shard.run(_SET_FACT, args, fact.value)
    return bool(was_set), read_fact(stored)


def _totals(by_shard: Iterable[Sequence[int]]) -> list[int]:
    return [sum(sizes) for sizes in zip(*by_shard, strict=True)]


async def together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run calls together. All of them end before the first failure is raised."""
    started = list(calls)
    if len(started) == 1:
        return [await started[0]]
    results = []
    for result in await asyncio.gather(*started, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
