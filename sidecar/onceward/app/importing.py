"""Importing the keys that were used before Onceward."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.app.backend import Backend, connect, load_catalog, policy_of
from onceward.app.folder import require_usual_place, was_used
from onceward.app.stores import Serving, make_redis
from onceward.core import spelling
from onceward.core.change import Change, RulesChanged
from onceward.core.identity import KeyRule
from onceward.core.naming import Names, Naming
from onceward.core.record import Record
from onceward.core.rules import imports
from onceward.core.rules.imports import Taken
from onceward.core.rules.operator import Decision, require_author
from onceward.errors import BadInput, SetupError
from onceward.plugins.catalog import Catalog
from onceward.plugins.validated import KeyValidators
from onceward.runtime.committer import MAX_BATCH
from onceward.runtime.engine import Engine
from onceward.runtime.keyrules import ActionType
from onceward.runtime.paging import resolve
from onceward.settings.model import Settings
from onceward.store.sqlite import SqliteStore
from onceward.transport.keyfile import KeyRow

_PAGE = 4 * MAX_BATCH
_PAGE_BYTES = 8 << 20
_FORMATTED = re.compile(r"\d+\.0|\d{1,3}(,\d{3})+(\.0+)?")
"""As a data frame or a spreadsheet writes 1042. As text it is another key, and protects nothing."""


class Imported(Struct, frozen=True, gc=False):
    row: KeyRow
    taken: Taken | None = None
    """None for a bad row."""
    record: Record | None = None
    fault: str = ""


class Importer:
    def __init__(self, engine: Engine, naming: Naming, validators: KeyValidators | None) -> None:
        self._engine, self._key_validators, self._type = engine, validators, naming.rule.type
        own = [it for it in naming.rules if it.type.partition("#")[0] == self._type]
        self._rule: KeyRule = own[-1] if own else naming.rule
        """The latest that this name of the type has had."""
        rule = self._rule
        self._has_attribute = not (rule.scope or naming.rule.scope)
        """Events give the scope as an attribute, if they have one."""
        scope = ("scope",) if self._has_attribute and naming.rule.scoped else rule.scope
        self.fields = list(dict.fromkeys([*(rule.key or ("key",)), *scope]))
        others = [field for it in naming.rules for field in (*it.key, *it.scope)]
        others += ["scope"] if self._has_attribute else []
        self.optional = [it for it in dict.fromkeys(others) if it not in self.fields]

    async def run(
        self, rows: Iterator[KeyRow], decision: Decision, *, dry: bool
    ) -> AsyncIterator[Imported]:
        require_author(decision)
        while page := list(_page_of(rows)):
            for it in await self._take_page(page, decision, dry):
                yield it

    async def _take_page(self, page: list[KeyRow], decision: Decision, dry: bool) -> list[Imported]:
        engine, key_rules = self._engine, self._engine.key_rules
        naming, told = await key_rules.get(self._type), dict[int, Imported]()
        named: list[tuple[int, Names]] = []
        for n, row in enumerate(page):
            try:
                if row.fault:
                    raise BadInput("invalid_payload", row.fault)
                own = self._names(naming, row)
                if naming.rule.scoped is None and not dry:  # Its first key settles that.
                    await key_rules.under_current(self._type, bool(own[0].current.scope), bool)
                    return await self._take_page(page, decision, dry)
                named += [(n, it) for it in own]
            except BadInput as error:
                told[n] = Imported(row, fault=str(error))
        under = replace(self._rule, scoped=naming.rule.scoped)
        bare = not dry and any(not page[n].result for n, _ in named)
        if bare and naming.with_nameless(under) != naming:
            await key_rules.note_nameless(self._type, under)
            return await self._take_page(page, decision, dry)

        def rule_for(n: int, names: Names) -> Any:
            def rule(change: Change) -> Taken:
                moved = change.after is None and change.id != names.current.id
                if moved or key_rules.cached(self._type) is not naming:
                    raise RulesChanged
                return imports.take(change, naming.rule, names.current, page[n].result, decision)

            return rule

        results: list[Any] = []
        if dry:
            ids = [it.ids or (it.current.id,) for _, it in named]
            found, _ = await resolve(engine.store, [id for own_ids in ids for id in own_ids])
            stored = {it.id: it for it in await engine.records([*found.values()]) if it}
            for (n, names), own_ids in zip(named, ids, strict=True):
                id = next(filter(None, map(found.get, own_ids)), names.current.id)
                change = Change(id, stored.get(id), engine.clock.now_ms(), engine.policy)
                results.append((rule_for(n, names)(change), change.record))
                stored[id] = change.record
        else:
            commits = [engine.submit(it.current.id, rule_for(n, it), it.ids) for n, it in named]
            results = await asyncio.gather(*commits, return_exceptions=True)
        again = set()
        for (n, _), result in zip(named, results, strict=True):
            if isinstance(result, RulesChanged):
                again.add(n)
            elif isinstance(result, BaseException):
                raise result
            elif n not in told or result[0] in (Taken.STOPPED, Taken.EXISTS):
                told[n] = Imported(page[n], *result)
        if again:
            redone = await self._take_page([page[n] for n in again], decision, dry)
            told |= zip(again, redone, strict=True)
        return [told[n] for n in range(len(page))]

    def _names(self, naming: Naming, row: KeyRow) -> list[Names]:
        """The name that an event would have, and the one that the handler's validators give."""
        rule, values, attributes = self._rule, row.values, {}
        for field in self.fields:
            value = values[field]
            if (form := rule.forms.get(field)) and (value := spelling.normal(form, value)) is None:
                raise BadInput("missing_key", f"{str(values[field])[:80]!r} is no valid {form[0]}")
            if not row.exact and isinstance(value, str) and _FORMATTED.fullmatch(value):
                raise BadInput(
                    "missing_key",
                    f"its {field} {value[:80]!r} seems to have been formatted as a number; export "
                    "that column as text, or use JSON Lines if events spell it so",
                )
        if not rule.key:
            attributes["actionkey"] = values["key"]
        if self._has_attribute and "scope" in values and "scope" not in rule.key:
            attributes["actionscope"] = values["scope"]
        names = [self._named(naming, values, attributes)]
        fields = {it: values[it] for it in (*rule.key, *rule.scope)}
        if self._key_validators and (seen := self._key_validators.apply_to(fields)):
            with suppress(BadInput):
                other = self._named(naming, values | seen, attributes)
                if other.current != names[0].current:
                    spelled = self._key_validators.apply_to(seen) == seen
                    names.append(other if spelled else other.validated_only())
        if any(map(naming.is_coarser_than, naming.former)):
            # A tombstone under a finer key has no alias, so it does not use up today's name.
            names[:0] = [Names(it.current, (), (it.current,)) for it in names]
        return names

    def _named(self, naming: Naming, values: dict[str, Any], attributes: dict[str, str]) -> Names:
        """A row that lacks some rule's fields is named by its own rule.

        An older one may be coarser or have no scope, and would use up the keys of other actions.
        """
        event = self._engine.policy.namespace, values, attributes, "", ""
        names = naming.of_event(*event)
        if not names.incomplete:
            return names
        own = Naming(rule=replace(self._rule, scoped=None))
        return replace(names, current=own.of_event(*event).current)


def _page_of(rows: Iterator[KeyRow]) -> Iterator[KeyRow]:
    size = 0
    for row in islice(rows, _PAGE):
        yield row
        if (size := size + len(row.result)) > _PAGE_BYTES:
            return


@asynccontextmanager
async def importer_for(settings: Settings, type: str, *, dry: bool) -> AsyncIterator[Importer]:
    """Keys can come before the first sidecar, so this starts the store and pins the type."""
    require_usual_place(settings)
    catalog, unloaded = Catalog(), ""
    try:
        catalog = load_catalog(settings)
    except SetupError as error:  # An operator's shell may lack a plugin's secrets.
        unloaded = f" ({error})"
    handler = catalog.handlers.get(type)

    async def importer(engine: Engine) -> Importer:
        key_rules = engine.key_rules
        if type not in await key_rules.namings():
            if handler is None:
                raise BadInput(
                    "unknown_type",
                    f"no handler was ever deployed for the type {type[:200]!r}; check its "
                    f"spelling, or pass the --handlers that has it{unloaded}",
                )
            if dry:
                engine = Engine(nowhere, policy_of(settings))
            described = ActionType(
                handler._rule, handler._doc, handler._schema, catalog.providers(type)
            )
            await engine.key_rules.pin(described, outlines=[handler._outline])
        naming = await engine.key_rules.get(type)
        serving = catalog.handler_of(naming.types)
        validators = serving._key_validators if serving else None
        return Importer(
            engine, naming, validators if validators and validators.may_change else None
        )

    nowhere = SqliteStore(None)
    await nowhere.open()
    try:
        if (is_new := await _is_new(settings)) and handler and not dry:
            await _start_store(settings)
        elif is_new:
            yield await importer(Engine(nowhere, policy_of(settings)))
            return
        async with connect(settings) as backend:
            yield await importer(backend.engine)
    finally:
        await nowhere.close()


async def _is_new(settings: Settings) -> bool:
    if settings.embedded:
        return not was_used(settings.data_dir)
    redis = make_redis(settings)
    try:
        return not (await redis.inspect()).identity
    finally:
        await redis.close()


async def _start_store(settings: Settings) -> None:
    """As a sidecar does, so that a store which was lost is never taken for a new one."""
    if not settings.embedded:
        from onceward.app.backend import require_kafka
        from onceward.transport.kafka import ensure_topics

        require_kafka(settings)
        await ensure_topics(settings, [settings.topics.outbox, settings.topics.journal])
    backend = Backend(settings)
    try:
        engine = backend.engine
        await backend.open_to_serve(Serving(engine.policy, engine.observer.alarm, []))
    finally:
        await backend.close()
