"""Which effect a row of a provider's export is, by its external key or its business key."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from unicodedata import normalize

from msgspec import Struct
from msgspec.structs import replace

from onceward.audit.periods import Period
from onceward.audit.statement import Item
from onceward.audit.stored import action_ids, records_of
from onceward.core import jsonvalue
from onceward.core.history import history_of
from onceward.core.identity import compensation_id, external_key
from onceward.core.naming import Naming
from onceward.core.record import Record, Step
from onceward.errors import BadInput
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load_named

_EXTERNAL_KEY = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}(?![0-9a-f])")
_CUT_SHORT = re.compile(r"[0-9a-f]{12,31}")
_WHOLE_NUMBER = re.compile(r"(\d+|\d{1,3}([,.' \xa0]\d{3})+)([.,]00?)?")

Match = tuple[str, str]
"""An action's id, and an external key. The key is empty where only a tombstone is left."""


class Subject(Struct, frozen=True):
    """What an export is said to list."""

    provider: str
    types: tuple[str, ...] = ()
    effects: tuple[str, ...] = ()

    def includes(self, record: Record, step: Step) -> bool:
        return (
            step.provider == self.provider
            and (not self.types or record.type in self.types)
            and (not self.effects or step.effect in self.effects)
        )


def external_keys_in(cell: str) -> list[str]:
    """One may be in upper case, shaped as a UUID, or part of a text such as a Message-ID."""
    return [it[0].replace("-", "") for it in islice(_EXTERNAL_KEY.finditer(cell.lower()), 4)]


def external_key_in(cell: str) -> str:
    return "".join(external_keys_in(cell)[:1])


def loosely(fields: Sequence[str]) -> str:
    """What is left of a key when a spreadsheet has changed its case, or read it as a number."""

    def loose(text: str) -> str:
        text = normalize("NFC", text.strip().lstrip("+'").casefold())
        number = _WHOLE_NUMBER.fullmatch(text)
        return re.sub(r"\D", "", number[1]).lstrip("0") if number else text

    return "\0".join(map(loose, fields))


def _fields(text: str) -> list[str]:
    with suppress(BadInput):
        if text.startswith('["'):
            return [str(it) for it in jsonvalue.loads(text)]
    return [text]


def _outline(record: Record) -> Record:
    """Without what can be large, since a page of them is held at once."""
    steps = tuple(replace(it, request=b"", result=b"") for it in record.steps)
    return replace(
        record, steps=steps, payload=b"", result=b"", history=b"", remembered={}, parts={}
    )


class Matcher:
    """It fills the table `effects` with the provider's effects that are within retention."""

    def __init__(self, db: sqlite3.Connection, engine: Engine, subject: Subject) -> None:
        self._db, self._engine, self._subject = db, engine, subject
        self.namings: list[Naming] = []
        """Of the types that use the provider."""
        self.has_erased = False
        db.execute(
            "CREATE TABLE effects (key PRIMARY KEY, name, scope, type, effect, undo, "
            "applied, undone, first_ms, last_ms) WITHOUT ROWID"
        )

    async def index(self, done: Callable[[int], None]) -> None:
        engine, subject = self._engine, self._subject
        namings, types = await engine.key_rules.namings(), await engine.key_rules.types()
        every_name = [name for it in subject.types if it in namings for name in namings[it].types]
        self._subject = replace(subject, types=(*subject.types, *every_name))
        providers = {name for it in types for name in it.providers}
        async for ids in action_ids(engine, list(namings), Period()):
            async for record in records_of(engine, ids):
                providers.update(step.provider for step in record.steps)
                rows = self._effects(record)
                self._db.executemany("REPLACE INTO effects VALUES (?,?,?,?,?,?,?,?,?,?)", rows)
            done(len(ids))
        self._db.execute("CREATE INDEX by_name ON effects (name)")
        seen = self._db.execute("SELECT DISTINCT type, effect FROM effects").fetchall()
        used = {it.rule.type for it in types if subject.provider in it.providers}
        used |= {type for type, _ in seen}
        _require_known("provider", [subject.provider], providers)
        _require_known("type at this provider", subject.types, used)
        _require_known("stored effect", subject.effects, {effect for _, effect in seen})
        self.namings = [it for type, it in namings.items() if type in (subject.types or used)]

    def _effects(self, record: Record) -> Iterator[tuple[object, ...]]:
        skew_ms = self._engine.policy.max_skew_ms
        for step in record.steps:
            if self._subject.includes(record, step):
                self.has_erased |= record.erased
                yield (
                    external_key(record.id, step.name),
                    loosely(_fields(record.key)),
                    loosely(_fields(record.scope)),
                    record.type,
                    step.effect,
                    record.kind == "compensation",
                    step.matches,
                    ("compensation", compensation_id(record.id, step.name)) in record.links,
                    step.sends[0].at_ms - skew_ms,
                    applied_by_ms(record, step) + skew_ms,
                )

    async def match(self, items: list[Item]) -> list[list[Match]]:
        """For each row, all that it can be. This sets its `external` and `exact`."""
        store, keys = self._engine.store, [external_keys_in(it.key) or [""] for it in items]
        unlisted = [key[8:] for key in chain(*keys) if key and not self._starting(key)]
        owners = await load_named(store, unlisted, _outline)
        found = [
            next(filter(None, (self._by_key(it, key, owners) for key in own)), [])
            for it, own in zip(items, keys, strict=True)
        ]
        ids = {at: self._ids(items[at]) for at, matches in enumerate(found) if not matches}
        named = await load_named(store, [*chain(*ids.values())], _outline)
        for at, own in ids.items():
            records = {named[id].id: named[id] for id in own if id in named}
            found[at] = self._by_name(items[at], list(records.values()))
        return found

    def _starting(self, start: str) -> list[Match]:
        query = "SELECT key FROM effects WHERE key BETWEEN ? AND ? LIMIT 2"
        return [(key[8:], key) for (key,) in self._db.execute(query, (start, start + "g"))]

    def _by_key(self, item: Item, key: str, owners: dict[str, Record]) -> list[Match]:
        found = []
        if owner := owners.get(key[8:]):
            steps = [external_key(owner.id, step.name) for step in owner.steps]
            did_nothing = owner.terminal and not (owner.applied or owner.open_step)
            found = [(owner.id, key)] if owner.tombstone or did_nothing or key in steps else []
        elif key or _CUT_SHORT.fullmatch(item.key.lower()):
            found = self._starting(key or item.key.lower())
        item.external = bool(found)
        return found

    def _ids(self, item: Item) -> list[str]:
        ids: list[str] = []
        key, namespace = item.business_key or [item.key], self._engine.policy.namespace
        for naming in self.namings if all(key) else ():
            scope = item.scope if naming.rule.scoped and any(item.scope) else None
            with suppress(BadInput):  # No action of this type can have that name.
                names = naming.of_key(namespace, key if len(key) > 1 else key[0], scope)
                ids += names.ids or [names.current.id]
        return ids

    def _by_name(self, item: Item, records: list[Record]) -> list[Match]:
        found = [(it.id, "") for it in records if it.tombstone or it.imported] + [
            (it.id, external_key(it.id, step.name))
            for it in records
            for step in it.steps
            if self._subject.includes(it, step)
        ]
        key = item.business_key or [item.key]
        # A row with an external key that is not ours may be the same order, but is not our send.
        item.exact = bool(found) and (item.key in key or not external_key_in(item.key))
        # Beside the order 7 there may be an order 007, which a spreadsheet also shows as 7.
        untouched = any(it.startswith("0") or it != it.upper() for it in key)
        if not all(key) or (records and untouched):
            return found
        query = "SELECT key FROM effects WHERE name = ? AND (? IN ('', scope) OR scope = '')"
        alike = self._db.execute(query, (loosely(key), loosely(item.scope)))
        return list({*found, *[(key[8:], key) for (key,) in alike]})


def applied_by_ms(record: Record, step: Step) -> int:
    """The time by which the provider had the effect, if it was applied."""
    for entry in history_of(record):
        detail = entry.detail
        said = detail.get("outcome") or detail.get("finding")
        if detail.get("step") == step.name and (said == "applied" or detail.get("matches")):
            return entry.at_ms
    return record.since_ms


def _require_known(what: str, names: Sequence[str], known: set[str]) -> None:
    if unknown := set(names) - known:
        listed = ", ".join(sorted(known)[:20]) or "none"
        raise BadInput("not_found", f"no {what} is named {min(unknown)!r}; there are: {listed}")
