"""Clearing the embedded folder's files of a scope that the store has erased."""

import asyncio
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, cast

from onceward.app.backend import Backend
from onceward.app.folder import DEAD_FILE, OUTBOX_FILE
from onceward.core.history import action_secret, keyed
from onceward.core.identity import fields_text
from onceward.core.naming import Naming, Spellings
from onceward.core.record import UNDO_SUFFIX
from onceward.core.text import detect_encoding
from onceward.errors import BadInput, Unavailable
from onceward.runtime.engine import Engine
from onceward.runtime.relay import Relay
from onceward.store.sqlite import SqliteStore
from onceward.transport.cloudevents import decode
from onceward.transport.deadfile import DeadFile
from onceward.transport.linefile import LineFile, with_lock
from onceward.transport.message import DeadLetter
from onceward.transport.outboxfile import FilePublisher, published_in

_LOOK_EVERY_S = 0.1
_PAGE = 100
_NUMBER = re.compile(r"-?[0-9.]+")


class Purged(NamedTuple):
    events: int
    letters: int


class Purge:
    """It can be stopped and run again."""

    def __init__(self, backend: Backend, scope: Spellings, values: Sequence[str]) -> None:
        """`values` are those of the scope's fields."""
        self._engine, self._secret = backend.engine, backend.notary.secret
        self._scope, self._values = scope, values
        self._outbox = backend.settings.data_dir / OUTBOX_FILE
        self._dead = DeadFile(backend.settings.data_dir / DEAD_FILE)

    async def finds_any(self) -> bool:
        belongs, after = await self._letter_filter(), None
        while letters := await self._dead.page(after=after, limit=_PAGE, marked=True):
            if any(map(belongs, letters)):
                return True
            after = letters[-1].id
        return bool(await with_lock(self._outbox, self._subjects))

    async def run(self) -> Purged:
        engine, outbox = self._engine, FilePublisher(self._outbox)
        await _publish_backlog(engine, outbox)
        ids = list(await with_lock(self._outbox, self._subjects))
        records = zip(ids, await engine.records(ids), strict=True)
        # An action that still has its scope is not erased yet, and keeps its events until it is.
        events = await outbox.remove({id for id, it in records if not (it and it.scope)})
        letters = await self._dead.remove(await self._letter_filter())
        cast(SqliteStore, engine.store).vacuum()
        return Purged(events, letters)

    def _subjects(self, file: LineFile) -> set[str]:
        """By the events themselves, since the store forgets a scope after its retention."""
        scope = self._scope
        return {
            it.subject
            for _, it in published_in(file)
            if (shown := it.data.action.scope)
            for text in scope.texts
            if scope.match(it.data.action.type.removesuffix(UNDO_SUFFIX), text)
            and shown in (text, keyed(action_secret(self._secret, it.subject), text.encode()))
        }

    async def _letter_filter(self) -> Callable[[DeadLetter], bool]:
        return _of_scope(await self._engine.key_rules.namings(), self._scope, self._values)


async def _publish_backlog(engine: Engine, outbox: FilePublisher) -> None:
    """Events that wait in the store hold the scope too. A running sidecar's relay goes first."""
    store, relay = engine.store, Relay(engine, lambda _shard: outbox, secrets.token_hex(8))
    relay.finish()
    left = (await store.depth([])).outbox
    try:
        async with asyncio.timeout(60 + engine.policy.lease_ms / 1000):
            while left > 0 and (events := (await store.read_outbox(0, left)).events):
                left, waiting = left - len(events), {event.value for event in events}
                while any(it.value in waiting for it in (await store.read_outbox(0, 1)).events):
                    await relay.run(0)
                    await asyncio.sleep(_LOOK_EVERY_S)
    except TimeoutError:
        raise Unavailable(
            "a sidecar does not publish its events, so the folder is not cleared yet; stop that "
            "sidecar, and run this again"
        ) from None


def _of_scope(
    namings: Mapping[str, Naming], scope: Spellings, values: Sequence[str]
) -> Callable[[DeadLetter], bool]:
    """A letter is judged by its scope under each of its type's rules, or else by its text."""
    fields = ["actionscope", "scope"]
    for it in namings.values():
        today = dict.fromkeys([name for rule in it.rules for name in rule.scope])
        fields += chain(today, *it.in_former_fields(today))
    patterns = [_as_in_json(value, fields) for value in values]

    def belongs(letter: DeadLetter) -> bool:
        with suppress(BadInput):
            event = decode(letter.message)
            if naming := namings.get(event.type):
                data = naming.in_todays_fields(event.data)
                former = [it for it in naming.former if {*it.scope}.isdisjoint(it.lacking(data))]
                for rule in (naming.rule, *former):
                    own = event.attributes.get("actionscope", "")
                    if rule.scope:
                        own = fields_text(rule.normalize(data), rule.scope, "scope")
                    if scope.match(event.type, own):
                        return True
                return False
        raw = letter.message.value or b""
        text = raw.decode(detect_encoding(raw[:4]), "replace")
        return all(pattern.search(text) for pattern in patterns)

    return belongs


def _as_in_json(value: str, fields: Sequence[str]) -> re.Pattern[str]:
    """A whole string anywhere. A number could be anyone's amount, so only in a scope's field."""
    if _NUMBER.fullmatch(value):
        names = "|".join(map(re.escape, fields))
        return re.compile(rf'"(?:{names})"\s*:\s*"?{re.escape(value)}["\s,}}]')
    spellings = json.dumps(value), json.dumps(value, ensure_ascii=False)
    return re.compile("|".join(map(re.escape, spellings)))
