"""The store protocol with every value sealed, and every name replaced."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from onceward.core.record import Stamp
from onceward.errors import SetupError, Unavailable
from onceward.store.protocol import (
    Claimed,
    Depth,
    Fact,
    Limit,
    OutboxBatch,
    OutboxEvent,
    Outcome,
    Place,
    Position,
    Retire,
    Rewritable,
    Signal,
    Stored,
    Verdict,
    Write,
)
from onceward.store.sealed.vault import Forged, Names, Vault
from onceward.store.shared import CLEAR_FACTS, ENCRYPTION, SEALED

FOLLOW_S = 1.0
"""What no commit guards is sealed with a key that was the store's less than this long before."""
NO_VERSION = -1
_Guards = tuple[tuple[str, int], ...]


@lru_cache(maxsize=256)  # Nearly every write has the same.
def _guards(names: Names, facts: _Guards, own: _Guards) -> _Guards:
    return tuple([(names.of_fact(it), version) for it, version in facts]) + own


class SealedStore:
    PASSED: tuple[str, ...] = ("shards", "reading", "close", "lead", "advance_outbox", "vacuum")
    """These carry no content."""

    def __init__(self, inner: Rewritable, vault: Vault) -> None:
        self.inner = inner
        self.vault = vault
        self._followed_at = float("-inf")

    def __getattr__(self, name: str) -> Any:
        if name not in self.PASSED:
            raise AttributeError(name)
        return getattr(self.inner, name)

    async def open(self) -> None:
        """A store that holds nothing is encrypted from here on."""
        inner, vault = self.inner, self.vault
        await inner.open()
        if await self.is_unused():
            first = vault.pack(vault.new_state(plain=False), 1)
            await inner.set_fact(ENCRYPTION, 0, first.value)
        if (fact := await self.read_state()).version:
            vault.adopt(fact)
        if vault.state is None or vault.state.plain:
            raise SetupError(
                "The store is not encrypted yet. Start a sidecar with this data_key_file "
                "(`onceward run`), which encrypts it, and try again."
            )

    async def is_unused(self) -> bool:
        """Whoever writes a record has first written a fact."""
        if (await self.read_state()).version:
            return False
        return (await self.inner.list_facts("")).keys() <= CLEAR_FACTS

    async def read_state(self) -> Fact:
        return (await self.inner.facts(0, [ENCRYPTION]))[0]

    async def follow(self) -> None:
        """Learn of a rotation, and of a change to the key file."""
        now = asyncio.get_running_loop().time()
        if now - self._followed_at >= FOLLOW_S:
            self._adopt(await self.read_state())
            self._followed_at = now

    async def _catch_up(self, values: Iterable[bytes]) -> None:
        """What has the key of a rotation that is not yet known here must not pass for forged."""
        if any(map(self.vault.lacks, values)):
            self._adopt(await self.read_state())

    def _adopt(self, fact: Fact) -> None:
        self.vault.reread()
        if fact.version > self.vault.version:
            try:
                self.vault.adopt(fact)
            except SetupError as error:  # Other sidecars go on, and this one once it has the key.
                raise Unavailable(str(error)) from None

    async def ping(self) -> None:
        await self.inner.ping()
        await self.follow()

    async def commit(self, shard: int, writes: Sequence[Write]) -> list[Outcome]:
        version = self.vault.version
        guard = ((ENCRYPTION, version),)
        outcomes = await self.inner.commit(shard, [self.seal_write(it, guard) for it in writes])
        verdicts = {it.verdict for it in outcomes}
        if Verdict.FACT_CHANGED in verdicts and Verdict.OK not in verdicts:
            # A compare-and-set that fails also copies the fact to every shard.
            self._adopt((await self.inner.set_fact(ENCRYPTION, NO_VERSION, b""))[1])
            if self.vault.version != version:
                return await self.commit(shard, writes)
        return [
            Outcome(it.verdict, it.stamp, await self._read(it.current)) if it.current else it
            for it in outcomes
        ]

    def seal_write(self, write: Write, guard: _Guards = ()) -> Write:
        vault, id = self.vault, write.id
        names, sealed = vault.names, replace(write)
        name = names.of
        place = id + "!" if write.retire is Retire.TOMBSTONE else id
        sealed.body, sealed.lane = vault.records.seal(write.body, place), names.hide(write.lane)
        sealed.facts = _guards(names, write.facts, guard)
        if write.scope:
            sealed.scope = name(write.scope)
        if write.queue:
            sealed.queue = name(write.queue)
        if write.index_add:
            sealed.index_add = tuple([(name(index), score) for index, score in write.index_add])
        if write.index_remove:
            sealed.index_remove = tuple(map(name, write.index_remove))
        if write.events:
            sealed.events = tuple(map(self.seal_event, write.events))
        if write.parts or write.stored_parts:
            sealed.stored_parts = kept = {names.of_part(id + it) for it in write.stored_parts}
            new = {it: write.parts[it] for it in write.new_parts}
            sealed.parts = self._seal_parts(id, new) | dict.fromkeys(
                kept - {names.of_part(id + it) for it in write.dropped_parts}, b""
            )
        if write.children:
            sealed.children = tuple(map(self.seal_write, write.children))
        return sealed

    def _seal_parts(self, id: str, parts: Mapping[str, bytes]) -> dict[str, bytes]:
        seal, stored_name = self.vault.parts.seal, self.vault.names.of_part
        return {stored_name(id + it): seal(f"{it} ".encode() + parts[it], id) for it in parts}

    def seal_record(self, it: Stored) -> Stored:
        body = self.vault.records.seal(it.body, it.id + "!" * it.tombstone)
        return replace(it, body=body, parts=self._seal_parts(it.id, it.parts))

    def open_record(self, it: Stored) -> Stored:
        body = self.vault.records.open(it.body, it.id + "!" * it.tombstone)
        if not it.parts:
            return Stored(it.id, it.stamp, body, it.tombstone)
        opened = [self.vault.parts.open(part, it.id).split(b" ", 1) for part in it.parts.values()]
        return replace(it, body=body, parts={name.decode(): part for name, part in opened})

    async def _read(self, stored: Stored) -> Stored:
        """One that does not open still takes its id, with a body that nothing can unpack."""
        with suppress(Forged, SetupError):
            return self.open_record(stored)
        await self._catch_up([stored.body, *stored.parts.values()])
        try:
            return self.open_record(stored)
        except Forged:
            self.vault.refuse(f"The record of action {stored.id}")
        except SetupError as error:
            self.vault.alarm("unreadable_record", f"action {stored.id}: {error}")
        return Stored(stored.id, stored.stamp, SEALED)

    def seal_event(self, it: OutboxEvent) -> OutboxEvent:
        value = self.vault.events.seal(it.value, it.action_id + it.kind)
        return OutboxEvent(it.action_id, it.kind, value)

    def open_events(self, events: Sequence[OutboxEvent]) -> list[OutboxEvent]:
        """Without the forged ones, which must not hold up the others."""
        found, open = [], self.vault.events.open
        for it in events:
            try:
                value = open(it.value, it.action_id + it.kind)
            except Forged:
                self.vault.refuse(f"An event of action {it.action_id[:24]!a} in the outbox")
            else:
                found.append(OutboxEvent(it.action_id, it.kind, value))
        return found

    def seal_fact(self, name: str, fact: Fact) -> tuple[str, Fact]:
        value = self.vault.facts.seal(fact.value, f"{fact.version} {name}")
        return self.vault.names.of_fact(name), Fact(fact.version, value)

    def open_fact(self, name: str, fact: Fact) -> Fact:
        if not fact.version:
            return Fact()
        try:
            return Fact(fact.version, self.vault.facts.open(fact.value, f"{fact.version} {name}"))
        except Forged:
            raise Unavailable(self.vault.refuse(f"The store's fact {name}")) from None

    def open_facts(self, facts: Mapping[str, Fact]) -> dict[str, Fact]:
        found = {}
        for stored, fact in facts.items():
            if stored not in CLEAR_FACTS:
                try:
                    name = self.vault.names.fact_named(stored)
                except Forged:
                    self.vault.refuse("The name of a fact")
                else:
                    found[name] = self.open_fact(name, fact)
        return dict(sorted(found.items()))

    def seal_place(self, it: Place) -> Place:
        name = self.vault.names.of
        lane = self.vault.names.hide(it.lane)
        return Place(lane, name(it.scope), name(it.queue), list(map(name, it.indexes)))

    async def claim(
        self, shard: int, lanes: Mapping[str, int], lease_ms: int, claimer: str = "?"
    ) -> Claimed:
        await self.follow()
        named = {self.vault.names.hide(lane): lane for lane in lanes}
        wanted = {stored: lanes[lane] for stored, lane in named.items()}
        claimed = await self.inner.claim(shard, wanted, lease_ms, claimer)
        due_ms = {named[stored]: at_ms for stored, at_ms in claimed.due_ms.items()}
        return Claimed([await self._read(it) for it in claimed.records], due_ms)

    async def renew(
        self, shard: int, leases: Sequence[tuple[str, str, Stamp]], lease_ms: int
    ) -> list[bool]:
        held = [(id, self.vault.names.hide(lane), stamp) for id, lane, stamp in leases]
        return await self.inner.renew(shard, held, lease_ms)

    async def load(self, ids: Sequence[str], bounded: bool = False) -> list[Stored | None]:
        return [it and await self._read(it) for it in await self.inner.load(ids, bounded)]

    async def scan(
        self, index: str, *, after: Position | None = None, limit: int, reverse: bool = False
    ) -> list[Position]:
        name = self.vault.names.of(index)
        return await self.inner.scan(name, after=after, limit=limit, reverse=reverse)

    async def count(self, indexes: Sequence[str]) -> list[int]:
        return await self.inner.count(list(map(self.vault.names.of, indexes)))

    async def histogram(self, indexes: Sequence[str], edges: Sequence[int]) -> list[int]:
        return await self.inner.histogram(list(map(self.vault.names.of, indexes)), edges)

    async def depth(self, lanes: Sequence[str]) -> Depth:
        named = {self.vault.names.hide(lane): lane for lane in lanes}
        depth = await self.inner.depth(list(named))
        return replace(depth, due={named[stored]: count for stored, count in depth.due.items()})

    async def facts(self, shard: int, names: Sequence[str]) -> list[Fact]:
        found = await self.inner.facts(shard, list(map(self.vault.names.of_fact, names)))
        await self._catch_up(it.value for it in found)
        return list(map(self.open_fact, names, found))

    async def list_facts(self, prefix: str) -> dict[str, Fact]:
        stored = await self.inner.list_facts(self.vault.names.of_facts(prefix))
        await self._catch_up(it.value for it in stored.values())
        found = self.open_facts(stored)
        return {name: fact for name, fact in found.items() if name.startswith(prefix)}

    async def set_fact(self, name: str, expect_version: int, value: bytes) -> tuple[bool, Fact]:
        await self.follow()
        stored, fact = self.seal_fact(name, Fact(expect_version + 1, value))
        was_set, fact = await self.inner.set_fact(stored, expect_version, fact.value)
        await self._catch_up([fact.value])
        return was_set, self.open_fact(name, fact)

    async def read_outbox(self, shard: int, limit: int, after: str = "") -> OutboxBatch:
        while (batch := await self.inner.read_outbox(shard, limit, after)).events:
            await self._catch_up(it.value for it in batch.events)
            if events := self.open_events(batch.events):
                return replace(batch, events=events)
            await self.inner.advance_outbox(shard, batch.cursor)
        return batch

    async def take_permit(self, holder: str, limits: Sequence[Limit], hold_ms: int) -> int:
        return await self.inner.take_permit(holder, self._limits(limits), hold_ms)

    async def return_permit(self, holder: str, limits: Sequence[Limit]) -> None:
        await self.inner.return_permit(holder, self._limits(limits))

    def _limits(self, limits: Sequence[Limit]) -> list[Limit]:
        return [replace(it, name=self.vault.names.of(it.name)) for it in limits]

    def listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        return self._listen(signal) if signal in ("due", "facts") else self.inner.listen(signal)

    async def _listen(self, signal: Signal) -> AsyncIterator[list[str]]:
        signals: Any = self.inner.listen(signal)
        async with aclosing(signals):
            async for heard in signals:
                names = []
                for it in heard:
                    with suppress(Forged):
                        if signal == "due":
                            rest, _, lane = it.rpartition(" ")
                            names.append(f"{rest} {self.vault.names.show(lane)}")
                        else:
                            names.append(self.vault.names.fact_named(it))
                if names or not heard:
                    yield names
