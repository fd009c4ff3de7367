"""What is kept about a namespace, as a stream of lines."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from onceward.audit.notary import Notary
from onceward.audit.periods import Period
from onceward.audit.seals import seal
from onceward.audit.stored import action_ids, records_of, state_indexes
from onceward.core import indexes
from onceward.core.history import Chained, action_secret, chain_of
from onceward.core.identity import is_action_id
from onceward.core.naming import Spellings
from onceward.core.outbox import Intent, event_id, payload_digest
from onceward.core.record import UNDO_SUFFIX, Record
from onceward.core.text import iso
from onceward.core.view import ActionView, view_of
from onceward.errors import BadInput
from onceward.runtime.engine import Engine
from onceward.runtime.operations import Operations
from onceward.settings.kafka import KafkaSettings
from onceward.store.protocol import READ_BYTES
from onceward.transport.outboxfile import read_published


async def published_in_file(path: Path) -> AsyncIterator[list[bytes]]:
    if path.exists():
        with path.open("rb") as file:
            while lines := file.readlines(READ_BYTES):
                yield [line.strip() for line in lines if line.endswith(b"\n")]


async def published_on_topic(settings: KafkaSettings) -> AsyncIterator[list[bytes]]:
    from onceward.transport.kafka.connection import administer
    from onceward.transport.kafka.reader import read_partition
    from onceward.transport.kafka.topics import describe

    topic = settings.topics.outbox
    async with administer(settings) as admin:
        partitions = (await describe(admin, [topic]))[topic].partitions
    for partition in range(max(1, partitions)):  # Reading a topic that is not there says why.
        async with aclosing(read_partition(settings, topic, partition)) as batches:
            async for messages in batches:
                yield [it.value.replace(b"\n", b" ") for it in messages if it.value]


FORMAT = 1

_json = msgspec.json.Encoder(decimal_format="number").encode


class Selection(Struct, frozen=True):
    types: tuple[str, ...] = ()
    scope: str | None = None
    since_ms: int = 0
    """Leaves out actions that ended before this."""


class ExportedAction(Struct, tag_field="kind", tag="action"):
    action: ActionView
    receipt_id: str
    """The event id that its receipt has, or will have."""
    intent: Intent
    erased: bool
    digest_key: str
    """In hex. Empty once the action is erased."""
    entries: int
    history: list[Chained]


class Export:
    def __init__(self, engine: Engine, notary: Notary, selection: Selection) -> None:
        self._engine = engine
        self._notary = notary
        self._selection = selection
        self._types: Sequence[str] = ()
        self._scope = Spellings("", {})

    async def prepare(self) -> int:
        """Returns at most about how many actions there are to go through."""
        known = [it.rule.type for it in await self._engine.key_rules.types()]
        if unknown := set(self._selection.types) - set(known):
            listed = ", ".join(known) or "none"
            raise BadInput(
                "unknown_type", f"there is no type {min(unknown)!r}; there are: {listed}"
            )
        self._types = list(dict.fromkeys(self._selection.types)) or known
        self._scope = await self._engine.key_rules.scope_spellings(self._selection.scope or "")
        names = self._scope_indexes() or state_indexes(self._types)
        return sum(await self._engine.store.count(names))

    async def lines(
        self, published: AsyncIterator[list[bytes]] | None, done: Callable[[int], None]
    ) -> AsyncIterator[list[bytes]]:
        """Batches of JSON lines. The last has a digest of the others, and may be signed."""
        digest = sha256()
        async for batch in self._body(published, done):
            digest.update(b"".join([line + b"\n" for line in batch]))
            yield batch
        end = _json({"kind": "end", "time": self._now(), "sha256": digest.hexdigest()})
        yield seal([end], self._notary.key) if self._notary.key else [end]

    async def _body(
        self, published: AsyncIterator[list[bytes]] | None, done: Callable[[int], None]
    ) -> AsyncIterator[list[bytes]]:
        start = {"kind": "start", "format": FORMAT, "time": self._now()}
        start |= {"namespace": self._engine.policy.namespace, "selection": self._selection}
        yield [_json(start), *map(_json, await self._policies())]
        async for ids in self._ids():
            async for record in records_of(self._engine, ids):
                if self._wanted(record):
                    yield [_json(self._action(record))]
            done(len(ids))
        if published:
            async for events in published:
                yield await self._receipts(events)

    async def _policies(self) -> list[dict[str, Any]]:
        engine, operations = self._engine, Operations(self._engine)
        rules = [it for it in await engine.key_rules.types() if it.rule.type in self._types]
        lines = [{"kind": "policy", "name": it.rule.type, "detail": it} for it in rules]
        if self._selection.scope:  # Incidents and pauses may speak of other customers.
            return lines
        for dependency in await operations.dependencies():
            for incident in dependency.incidents.values():
                detail = msgspec.structs.asdict(incident)
                detail["repair"] = incident.repair and incident.repair.type
                lines.append({"kind": "incident", "name": dependency.name, "detail": detail})
        halts = await operations.halts()
        for kind, decisions in (("pause", halts.pauses), ("resume", halts.resumed)):
            for name, first in decisions.items():
                lines += [{"kind": kind, "name": name, "detail": it} for it in first.each]
        return lines

    def _ids(self) -> AsyncIterator[list[str]]:
        if names := self._scope_indexes():
            return ([it.id for it in page] async for page in self._engine.pages(*names))
        return action_ids(self._engine, self._types, Period(self._selection.since_ms))

    def _scope_indexes(self) -> list[str]:
        return [indexes.by_scope(text) for text in self._scope.texts if text]

    def _in_scope(self, type: str, scope: str) -> bool:
        type = type.removesuffix(UNDO_SUFFIX)
        return self._selection.scope is None or self._scope.match(type, scope)

    def _wanted(self, record: Record) -> bool:
        selection = self._selection
        return (
            record.handler_type in self._types
            and self._in_scope(record.type, record.scope)
            and not (record.terminal and record.since_ms < selection.since_ms)
        )

    def _action(self, record: Record) -> ExportedAction:
        own = action_secret(self._notary.secret, record.id)
        return ExportedAction(
            view_of(record, self._engine.policy),
            event_id(record, "receipt"),
            Intent(record.proposer, iso(record.created_ms), payload_digest(record, own)),
            record.erased,
            "" if record.erased else own.hex(),
            record.entries,
            chain_of(record, own, with_text=True),
        )

    async def _receipts(self, events: list[bytes]) -> list[bytes]:
        """As they were published. An erased action's would bring its content back."""
        since = iso(self._selection.since_ms)
        found = [
            (raw, it)
            for raw in events
            if (it := read_published(raw))  # Others may write to the topic too.
            and it.type == "onceward.receipt"
            and is_action_id(it.subject)
            and it.time >= since
            and it.data.action.type.removesuffix(UNDO_SUFFIX) in self._types
        ]
        erased, in_scope = set(), set()
        async for record in records_of(self._engine, [it.subject for _, it in found]):
            if record.erased:
                erased.add(record.id)
            elif not record.tombstone and self._in_scope(record.type, record.scope):
                in_scope.add(record.id)
        return [
            raw
            for raw, it in found
            if it.subject not in erased
            and (
                it.subject in in_scope or self._in_scope(it.data.action.type, it.data.action.scope)
            )
        ]

    def _now(self) -> str:
        return iso(self._engine.clock.now_ms())
