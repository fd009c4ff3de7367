"""The store protocol on Redis: which shards a call goes to, and how their answers combine."""

import asyncio
import re
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar, get_args

from onceward.core.stamp import Stamp
from onceward.errors import SetupError
from onceward.settings.redis import RedisSettings
from onceward.store.protocol import (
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
    Write,
    shard_of,
)
from onceward.store.redis import scripts
from onceward.store.redis.safety import Durability
from onceward.store.redis.servers import Servers
from onceward.store.redis.shard import Shard
from onceward.store.redis.signals import Subscription

T = TypeVar("T")
_is_id = re.compile("[0-9a-f]{24}").fullmatch


class RedisStore:
    def __init__(self, settings: RedisSettings, namespace: str, *, durability: Durability) -> None:
        if not re.fullmatch(r"[\w.-]+", namespace):
            raise SetupError(
                f"The namespace {namespace!r} cannot be part of a Redis key. "
                "Use letters, digits, '.', '_' and '-'."
            )
        self.shards = 1
        self.reading = Reading(0, 0.0, 0.0)
        self._namespace = namespace
        self._servers = Servers(settings, durability)
        self._servers.closed = True
        first = Shard(self._servers, namespace, 0)
        self._shards = [first]
        self._subscriptions = {
            signal: Subscription(self._servers, first.channels + signal, first.slot)
            for signal in get_args(Signal)
        }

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
        meta = await scripts.open_shard(first, identity=secrets.token_hex(8), create=True)
        others = [Shard(self._servers, self._namespace, n) for n in range(1, meta.shards)]
        metas = await together(
            scripts.open_shard(shard, identity=meta.identity, create=meta.creating)
            for shard in others
        )
        if meta.creating:
            await scripts.open_shard(first, identity=meta.identity, create=False, finish=True)
        self._shards, self.shards = [first, *others], meta.shards
        for shard, found in zip(self._shards, [meta, *metas], strict=True):
            shard.identity, shard.epoch = found.identity, found.epoch

    async def close(self) -> None:
        await self._servers.close()
        for subscription in self._subscriptions.values():
            await subscription.close()

    async def ping(self) -> None:
        await together(scripts.ping(shard) for shard in self._shards)
        self.reading = self._shards[0].reading

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        outcomes = await scripts.commit(self._shards[shard], writes=writes)
        self.reading = self._shards[shard].reading
        return outcomes

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        claimed = await scripts.claim(
            self._shards[shard], lanes=lanes, lease_ms=lease_ms, claimer=claimer
        )
        self.reading = self._shards[shard].reading
        return claimed

    async def renew(
        self, shard: int, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
    ) -> list[bool]:
        extended = await scripts.renew(self._shards[shard], leases=leases, lease_ms=lease_ms)
        self.reading = self._shards[shard].reading
        return extended

    async def load(self, ids: Sequence[str]) -> list[Stored | None]:
        by_shard = defaultdict(list)
        for action_id in filter(_is_id, ids):
            by_shard[shard_of(action_id, self.shards)].append(action_id)
        parts = await together(
            scripts.load(self._shards[n], ids=part) for n, part in by_shard.items()
        )
        found = {record.id: record for record in chain(*parts)}
        return [found.get(action_id) for action_id in ids]

    async def scan(
        self, index: str, *, after: Position | None = None, limit: int, reverse: bool = False
    ) -> list[Position]:
        if limit <= 0:
            return []
        pages = await together(
            scripts.scan(shard, index=index, after=after, limit=limit, reverse=reverse)
            for shard in self._shards
        )
        return sorted(chain(*pages), reverse=reverse)[:limit]

    async def count(self, indexes: Sequence[str]) -> list[int]:
        parts = await together(scripts.count(shard, indexes=indexes) for shard in self._shards)
        return [sum(sizes) for sizes in zip(*parts, strict=True)]

    async def histogram(self, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
        parts = await together(
            scripts.histogram(shard, indexes=indexes, edges=edges) for shard in self._shards
        )
        return [sum(sizes) for sizes in zip(*parts, strict=True)]

    async def depth(self, lanes: Sequence[str]) -> Depth:
        parts = await together(scripts.depth(shard, lanes=lanes) for shard in self._shards)
        return Depth(
            due={lane: sum(part.due[lane] for part in parts) for lane in lanes},
            outbox=sum(part.outbox for part in parts),
            outbox_age_ms=max(part.outbox_age_ms for part in parts),
        )

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        return await scripts.read_facts(self._shards[shard], names=names)

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        return await scripts.list_facts(self._shards[0], prefix=prefix)

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        first, *others = self._shards
        wanted = Fact(expect_version + 1, value)
        was_set, fact = await scripts.set_fact(first, name=name, fact=wanted, copy=False)
        if fact.version:  # Also when it was not set: whoever set it may have died before copying.
            await together(
                scripts.set_fact(shard, name=name, fact=fact, copy=True) for shard in others
            )
        return was_set, fact

    async def lead(self, duty: str, holder: str, lease_ms: int) -> bool:
        return await scripts.lead(self._shards[0], duty=duty, holder=holder, lease_ms=lease_ms)

    async def read_outbox(self, shard: int, limit: int) -> OutboxBatch:
        events, last = await scripts.read_outbox(self._shards[shard], limit=limit)
        return OutboxBatch(events, f"{self._life(shard)}/{last}")

    async def advance_outbox(self, shard: int, cursor: str) -> None:
        life, _, last = cursor.partition("/")
        if life == self._life(shard) and re.fullmatch("[0-9]+-[0-9]+", last):
            await scripts.advance_outbox(self._shards[shard], last=last)

    def _life(self, shard: int) -> str:
        """The prelude checks that the identity and epoch known here are still the shard's."""
        return f"{self._shards[shard].identity}.{self._shards[shard].epoch}.{shard}"

    async def take_permit(self, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
        first = self._shards[0]
        return await scripts.take_permit(first, holder=holder, limits=limits, hold_ms=hold_ms)

    async def return_permit(self, holder: str, limits: Sequence[Limit]) -> None:
        if names := [limit.name for limit in limits if limit.concurrency]:
            await scripts.return_permit(self._shards[0], holder=holder, names=names)

    def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        return self._subscriptions[signal].listen()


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
