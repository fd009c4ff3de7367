"""Comparing the store with a provider's export.

A finding is made only where the export and the records prove it. What may be one is a doubt, and
is told with its cause. What lies beyond the export is a note. Every row is read and matched before
the first finding, so a file that is refused gives none.
"""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import groupby, islice
from typing import Any, Literal

from msgspec import Struct

from onceward.audit.matching import Matcher, Subject, applied_by_ms, external_key_in
from onceward.audit.periods import FOREVER_MS, Period
from onceward.audit.statement import PAGE, Item, Statement, pack, unpack
from onceward.audit.stored import records_of
from onceward.core.identity import external_key
from onceward.core.record import Record, Step
from onceward.core.rules.operator import Listed
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.runtime.engine import Engine
from onceward.transport.tables import rounded

_MAX_PLACES = 10
_MAX_CAUSES = 50
_MAX_LABELS = 5
"""A column with more values than this holds names, not kinds."""
_FORGOTTEN = (
    "It may be of a low-consequence action that retention has deleted; pass --time-column or a "
    "later --since"
)
_UNDER_WAY = re.compile("=(pending|processing)", re.IGNORECASE)
_REWRITTEN = re.compile(r"[1-9]\d{14}0+|\d{4}-\d\d-\d\dT00:00:00|#[A-Z/0]+[!?]|#{3,}")
"""A number rounded to 15 digits, a date, or a formula's error."""


class Finding(Struct, kw_only=True):
    finding: Literal["duplicate", "missing", "foreign", "contradicted"]
    reason: str
    action: str = ""
    type: str = ""
    key: str = ""
    """The action's, or for a foreign row what it has in its place."""
    scope: str = ""
    step: str = ""
    external_key: str = ""
    rows: list[str] = []


class Evidence(Struct):
    """What the export shows and the action's record lacks."""

    action: str
    place: str
    listed: Listed


class Remarks(dict[str, list[str]]):
    """By cause, a few examples and how many there are."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, cause: str, example: str) -> None:
        if cause not in self and len(self) >= _MAX_CAUSES:
            cause = "There are further causes"
        self.counts[cause] += 1
        if self.counts[cause] <= 3:
            self.setdefault(cause, []).append(example)

    def sentences(self) -> Iterator[str]:
        for cause, examples in self.items():
            more = self.counts[cause] - len(examples)
            yield f"{cause}: {', '.join(examples)}{f' and {more:,} more' if more else ''}."


class Reconciliation:
    def __init__(
        self,
        db: sqlite3.Connection,
        engine: Engine,
        statement: Statement,
        subject: Subject,
        period: Period,
    ) -> None:
        self._db, self._engine, self._statement = db, engine, statement
        self._subject, self._asked = subject, period
        self.matcher = Matcher(db, engine, subject)
        self.doubts, self.notes = Remarks(), Remarks()
        self.matched = 0
        self._by_business_key = False
        self._undos_unlisted = False
        self._usual: dict[str, set[str]] = {}
        db.execute("CREATE TABLE matches (action, key, item)")
        db.execute("CREATE TABLE unmatched (id UNIQUE, item)")

    @property
    def covered(self) -> Period:
        """The period that was asked for. An end that was not given is that of the rows."""
        asked, rows = self._asked, self._statement.covered
        until_ms = asked.until_ms if asked.until_ms < FOREVER_MS else rows.until_ms
        return Period(asked.since_ms or rows.since_ms, until_ms)

    async def match(self, done: Callable[[int], None]) -> None:
        db, keyed = self._db, False
        for items in self._statement.pages():
            for item, matches in zip(items, await self.matcher.match(items), strict=True):
                keyed = keyed or bool(external_key_in(item.key))
                self.matched += bool(matches)
                self._by_business_key |= bool(matches) and not item.external
                if len(matches) > 1:
                    self._doubt(
                        "Several effects have the business key; choose with --type, --effect or "
                        "--scope-column",
                        item,
                    )
                packed = pack(item) if len(matches) < 2 else None
                db.executemany(
                    "INSERT INTO matches VALUES (?,?,?)", [(*it, packed) for it in matches]
                )
                if not matches:
                    self._keep_unmatched(item)
            done(len(items))
        db.execute("CREATE INDEX by_key ON matches (key)")
        self._learn_labels()
        has_effects = db.execute("SELECT 1 FROM effects WHERE applied").fetchone()
        if has_effects and self._statement.size > 2 and not (self.matched or keyed):
            raise BadInput(
                "refused",
                "no row has an external key, or the key of an action; check --key-column, or add "
                "--business-key-column",
            )

    def _learn_labels(self) -> None:
        """How this export labels an applied effect, by the rows that the store confirms."""
        confirmed = self._db.execute(
            "SELECT item FROM matches JOIN effects USING (key) WHERE applied AND item NOTNULL "
            "GROUP BY key HAVING count(*) = 1 LIMIT 2000"
        )
        seen = defaultdict[str, Counter[str]](Counter)
        for (packed,) in confirmed:
            for name, label in unpack(packed).labels.items():
                seen[name][label] += 1
        for name, labels in seen.items():
            if len(labels) <= min(_MAX_LABELS, labels.total() // 2):
                self._usual[name] = set(labels)

    def _unusual(self, item: Item) -> set[str]:
        labels = item.labels.items()
        return {f"{name}={it}" for name, it in labels if it not in self._usual.get(name, {it})}

    def _is_named(self, item: Item) -> bool:
        """Whether it has a business key."""
        if item.business_key:
            return all(item.business_key)
        return bool(item.key) and self._by_business_key

    def _unmatched(self) -> Iterator[Item]:
        return (
            unpack(it) for (it,) in self._db.execute("SELECT item FROM unmatched ORDER BY rowid")
        )

    def _keep_unmatched(self, item: Item) -> None:
        if item.remark and not external_key_in(item.key):
            self.notes.add("Passed over as a total or a footnote", item.place)
            return
        for cell in filter(_REWRITTEN.fullmatch, (item.key, *item.business_key)):
            raise rounded(item.place, cell)
        id = (item.id if self._statement.names_id else item.content) if item.id else None
        self._db.execute("INSERT OR IGNORE INTO unmatched VALUES (?,?)", (id, pack(item)))

    async def results(self) -> AsyncIterator[Finding | Evidence]:
        rows = self._db.execute("SELECT * FROM matches WHERE item NOTNULL ORDER BY action, rowid")
        actions = ((id, list(own)) for id, own in groupby(rows, lambda row: row[0]))
        while page := dict(islice(actions, PAGE)):
            async for record in records_of(self._engine, [*page]):
                by_key = defaultdict(list)
                for _, key, packed in page[record.id]:
                    by_key[key].append(unpack(packed))
                for key, items in by_key.items():
                    if not key and len(page[record.id]) > 1:
                        cause = "Past retention, an action's rows may be its steps or duplicates"
                        if record.imported:
                            cause = "An imported key's rows may be its steps or duplicates"
                        self._doubt(cause, items[0])
                    for it in self._judge(record, key, items):
                        yield it
        async for finding in self._missing():
            yield finding
        for foreign in filter(None, map(self._foreign, self._unmatched())):
            yield foreign

    def _judge(self, record: Record, key: str, items: list[Item]) -> Iterator[Finding | Evidence]:
        """The rows of one effect."""
        step = next((it for it in record.steps if external_key(record.id, it.name) == key), None)
        if not any(self._may_be_asked_for(it) for it in items):
            return
        if step and step.provider != self._subject.provider:
            self._doubt(f"The key is that of an effect at the provider {step.provider}", items[0])
            return
        did_nothing = record.had_effects is False or not (record.tombstone or record.imported)
        denied = _denies(record, step) if step else did_nothing
        own = {record.key.casefold(), record.scope.casefold()}
        for item in items:
            # What we sent is the same in a duplicate, so it is neither an id nor a kind.
            if item.id in (item.key, record.key) or external_key_in(item.id) == (key or None):
                item.id = ""
            item.labels = {name: it for name, it in item.labels.items() if it not in own}
            item.marks |= self._unusual(item)
            if item.failed and (not denied or _UNDER_WAY.search(item.failed)):
                self._doubt_kind(item, item.failed)
        if not (held := [it for it in items if not it.failed]):
            return
        objects = self._objects(held, record.kind == "compensation") if key else held[:1]
        agrees = len(objects) == 1 and step and step.matches
        if not agrees and (step or denied) and (unusual := self._unusual(objects[0])):
            self._doubt_kind(objects[0], min(unusual))
            return
        if not (agrees or record.high_consequence):  # Its key is free again after retention.
            reused_ms = record.created_ms - self._engine.policy.retention_ms
            if older := [it for it in objects if self._may_precede(it, reused_ms)]:
                self._doubt(_FORGOTTEN, older[0])
                return

        about = _about(record, step, key)
        about["rows"] = [it.place for it in objects[:_MAX_PLACES]]
        how = "" if all(it.external for it in objects) else ", by its business key"
        if len(objects) > 1:
            reason = f"the provider holds {len(objects)} objects for it{how}"
            yield Finding(finding="duplicate", reason=reason, **about)
        if denied:
            said = "its receipt says" if record.terminal else "the evidence so far says"
            reason = f"the provider holds it{how}, though {said} that it was not applied"
            yield Finding(finding="contradicted", reason=reason, **about)
        if step is None or step.matches >= len(objects):
            return
        sent_ms = step.sends[0].at_ms - self._engine.policy.max_skew_ms
        if objects[0].marks and record.kind != "compensation":
            self._doubt_kind(objects[0], min(objects[0].marks))
        elif all(it.external or (it.exact and it.last_ms >= sent_ms) for it in objects):
            listed = Listed(step.name, len(objects), objects[0].result)
            yield Evidence(record.id, objects[0].place, listed)
        elif step.open and record.state is not State.UNVERIFIABLE:
            self._doubt(
                "It may show an open effect, but is older than the send, or its key is not exact, "
                "is another's or lacks its --scope-column; look, and use onceward resolve",
                objects[0],
            )

    def _objects(self, items: list[Item], undo: bool) -> list[Item]:
        """One row for each object that the provider certainly holds."""
        distinct: dict[str, Item] = {}
        for item in items:
            first = distinct.setdefault(item.id or item.content, item)
            if first is item:
                continue
            if item.id and (self._statement.names_id or item.content == first.content):
                self.notes.add("Counted once, since an earlier row has its id", item.place)
            else:
                self._doubt("It may be a duplicate, or one object twice; pass --id-column", item)
        objects = sorted(distinct.values(), key=lambda it: len(it.marks))
        # A charge can have many refunds under its key. An undo is itself the refund.
        first, *others = objects
        alike = [it for it in others if it.marks == first.marks and (undo or not it.marks)]
        for item in others:
            if item.marks != first.marks or not alike:
                self._doubt_kind(item, min(item.marks))
        for item in alike:
            for name, label in item.labels.items():
                if first.labels.get(name, label) != label:
                    self._doubt_kind(item, f"{name}={label}")
                    return [first]
        return [first, *alike]

    async def _missing(self) -> AsyncIterator[Finding]:
        """An export of charges says nothing of refunds, so an effect must be of a listed kind."""
        db, subject, covered = self._db, self._subject, self.covered
        shown = "key IN (SELECT key FROM matches)"
        query = f"SELECT type, effect, undo, max({shown}) FROM effects GROUP BY type, effect"
        kinds = db.execute(query).fetchall()
        sole = sum(not undo for _, _, undo, _ in kinds) == 1
        listed = {
            (type, effect)
            for type, effect, undo, is_shown in kinds
            if is_shown or subject.effects or (sole and not undo)
        }
        may_be_erased = self.matcher.has_erased and any(
            self._is_named(it) and not any(it.scope) for it in self._unmatched()
        )
        absent = db.execute(f"SELECT * FROM effects WHERE applied AND NOT {shown}")
        while page := absent.fetchmany(PAGE):
            keys = set()
            for key, name, _, type, effect, undo, _, undone, first_ms, last_ms in page:
                self._undos_unlisted |= undo
                if last_ms < covered.since_ms or first_ms >= covered.until_ms:
                    continue
                if (type, effect) not in listed:
                    cause = f"No row is an effect {effect} of {type}, so none is called missing"
                    remarks = self.notes if undo else self.doubts
                    remarks.add(f"{cause}; --effect says what the export lists", key)
                elif undone:
                    self.notes.add("Not listed, but it has an undo, which may have removed it", key)
                elif not name and may_be_erased:
                    self.doubts.add("It is erased, so a row that matched nothing may be it", key)
                elif not covered.holds(first_ms, last_ms):
                    self.notes.add("Not listed, but it may lie just outside the period", key)
                else:
                    keys.add(key)
            async for record in records_of(self._engine, sorted({key[8:] for key in keys})):
                for step in record.steps:
                    if (key := external_key(record.id, step.name)) in keys:
                        reason = "it is recorded as applied, and no row has it"
                        yield Finding(finding="missing", reason=reason, **_about(record, step, key))

    def _foreign(self, item: Item) -> Finding | None:
        if not self._may_be_asked_for(item):
            return None
        engine, rules = self._engine, [it.rule for it in self.matcher.namings]
        old = self._may_precede(item, engine.policy.remembers_from_ms(engine.clock.now_ms()))
        key, names = external_key_in(item.key), item.business_key or [item.key]
        named = self._is_named(item)
        lacks_scope = named and not any(item.scope) and any(it.scoped for it in rules)
        if item.failed or (item.marks and self._undos_unlisted):
            self._doubt_kind(item, item.failed or min(item.marks))
        elif old and (key or named) and any(it.consequence == "low" for it in rules):
            self._doubt(_FORGOTTEN, item)
        elif lacks_scope and (old or self.matcher.has_erased):
            self._doubt(
                "No action is found, but one that is erased or past retention needs --scope-column",
                item,
            )
        else:
            given = item.key or ", ".join(filter(None, names))
            reason = "no effect that was sent has this key" if given else "it has no key"
            return Finding(
                finding="foreign", reason=reason, key=given, external_key=key, rows=[item.place]
            )
        return None

    def _may_precede(self, item: Item, at_ms: int) -> bool:
        return max(item.first_ms, self._asked.since_ms) < at_ms

    def _may_be_asked_for(self, item: Item) -> bool:
        return item.last_ms >= self._asked.since_ms and item.first_ms < self._asked.until_ms

    def _doubt(self, cause: str, item: Item) -> None:
        if self._may_be_asked_for(item):
            self.doubts.add(cause, item.place)

    def _doubt_kind(self, item: Item, mark: str) -> None:
        self._doubt(f"With {mark}, it may be another kind of row; choose rows with --where", item)


def _denies(record: Record, step: Step) -> bool:
    """Evidence that came after the ending does not change the receipt (R8)."""
    if not step.matches:
        return not step.open
    answered = record.terminal and record.state is not State.UNVERIFIABLE
    return answered and applied_by_ms(record, step) > record.since_ms


def _about(record: Record, step: Step | None, key: str) -> dict[str, Any]:
    named = {"action": record.id, "type": record.type, "key": record.key, "scope": record.scope}
    return named | {"step": step.name if step else "", "external_key": key}
