"""Which action an event, a cancel or a search means (R16).

An action's name is its type, its scope and its key, and its id is a digest of that name. Typed
fields are put into their normal spelling first, so the name does not depend on the producer.

A deploy can change how a type's actions are named, for example by making a `str` key a `UUID`.
Stored actions keep their ids, since providers know them. So the type keeps its former rules, and
whatever names an action also yields the ids that those rules would have given. If the store has
one of them, that is the action. So it is too when a type gets a new name or other key fields, which
`core.lineage` pins.

No rule can guess every spelling, and only a worker can run a handler's validators. So an action
that is stored under one name can also be given another, by an alias at that name's id.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, islice, product, zip_longest
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue, spelling
from onceward.core.change import Change, RulesChanged
from onceward.core.identity import (
    KeyRule,
    action_id,
    digest,
    fields_text,
    key_text,
    rename_fields,
    value_at,
    with_values,
)
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.text import unless_unset
from onceward.errors import BadInput

T = TypeVar("T")
RULES_FACT = "rules"
_MAX_SPELLINGS = 81


class Name(Struct, frozen=True, gc=False):
    id: str
    scope: str
    key: str


class Names(Struct, frozen=True, gc=False):
    current: Name
    """The name that a new action gets."""
    payloads: tuple[Any, ...]
    """The payload in its normal spelling, and then in the others that it may be stored in."""
    candidates: tuple[Name, ...] = ()
    """Empty unless it may be stored under a former name. The first that is stored is the action."""
    incomplete: str = ""
    """Why not all of its names are known, so that it can be found and must not be created."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple([name.id for name in self.candidates])

    def validated_only(self) -> "Names":
        """These names under ids that no event can have, for a key that only a validator gives."""
        current, *others = [
            replace(it, id=digest("validated", it.id)[:24])
            for it in (self.current, *self.candidates)
        ]
        return Names(current, (), tuple(others))

    def stored_at(self, change: Change) -> Name:
        """The name of the action that is being changed. None is ever created under a former one."""
        record = change.after
        if record is None and self.incomplete:
            raise BadInput("missing_key", self.incomplete)
        if record.alias_of if record else change.id != self.current.id:
            raise RulesChanged
        if change.id == self.current.id:
            return self.current
        if change.id in self.ids:
            return self.candidates[self.ids.index(change.id)]
        return Name(change.id, change.record.scope, change.record.key)


def alias(names: Names, action: Record, change: Change) -> str:
    """Give an action this name too, unless it is taken. Returns the action that has it.

    An alias holds no key or scope, so erasure has nothing to remove from it.
    """
    names.stored_at(change)
    if change.after:
        return change.id
    change.after = change.record = Record(
        id=change.id,
        type=action.type,
        key="",
        lane=action.type,
        state=State.SUPERSEDED,  # The store deletes only what has ended.
        created_ms=change.now_ms,
        since_ms=action.created_ms,
        alias_of=action.id,
    )
    return action.id


def stands_for(alias: Record, action: Record) -> bool:
    """A low-consequence action is deleted, and its id may since have been used again."""
    return action.tombstone or (action.created_ms == alias.since_ms and not action.alias_of)


class Naming(Struct, frozen=True, kw_only=True):
    """All that the store has pinned about one type. Its rules use today's names for the fields."""

    rule: KeyRule
    former: tuple[KeyRule, ...] = ()
    """The `type` of each is its `space`."""
    inherited: bool = False
    """It has actions from format 1, which kept a header's quotes and let the scope be optional."""
    outline: str = ""
    """The digest of its payload's outline."""
    low_until_ms: int = 0
    """When it stopped being low-consequence. An action from before may have been forgotten."""
    renamings: int = 0
    """How often a change of rules has given its stored actions new names."""
    aliased: int = 0
    """For how many of those changes the aliases have been stored."""
    validated: int = -1
    """The same, for the names that the handler's validators give."""
    space: str = ""
    """What stands for the type in a new action's id, if that is not its name.

    It is the type's latest name. Where that has had several keys, `#` and a digest follow, so that
    the order 17 is not taken for the invoice 17.
    """
    synonyms: tuple[str, ...] = ()
    """All the names that the type has had, oldest first, if there are several."""
    renamed: tuple[dict[str, str], ...] = ()
    """Each renaming of its payload's fields, oldest first."""
    nameless: tuple[KeyRule, ...] = ()
    """The rules of its tombstones and erased actions, which keep no name and can get no alias."""

    @property
    def types(self) -> tuple[str, ...]:
        return self.synonyms or (self.rule.type,)

    @property
    def rules(self) -> tuple[KeyRule, ...]:
        """The former rules and then today's, each with its space as its type."""
        return *self.former, replace(self.rule, type=self.space or self.rule.type)

    @property
    def lacks_aliases(self) -> bool:
        """Until its aliases are stored a repeat could look new, so no event is admitted."""
        return self.aliased < self.renamings

    @property
    def had_another_scope(self) -> bool:
        """Whether some actions may be stored under another scope than today's, or under none."""
        return bool(self.rule.scoped) and any(
            it.scope != self.rule.scope or it.scoped is False for it in self.former
        )

    def changed_to(self, rule: KeyRule, space: str = "") -> "Naming":
        """A type that is scoped stays so, since an event without a scope cannot say whose it is."""
        old, former = self.rules[-1], list(self.former)
        space = space or old.type
        scoped = old.scoped or (old.scoped if rule.scoped is None else rule.scoped)
        if old.scope and not rule.scope:  # The payload still says whose it was.
            scoped = bool(rule.scoped)
        renames = (rule.forms, rule.identity) != (old.forms, old.identity)
        if renames or space != old.type:
            former.append(_bare(old))
        was_optional = self.inherited and not (old.scope or old.ordered)
        if scoped and not old.scoped and (old.scoped is False or was_optional):
            today = _bare(replace(rule, type=space))
            former += [replace(it, scoped=False) for it in (*former, today)]
        return replace(
            self,
            rule=replace(rule, scoped=scoped),
            former=distinct(former),
            nameless=tuple(
                [replace(it, scoped=scoped) if it.scoped is None else it for it in self.nameless]
            ),
            renamings=self.renamings + renames,
            space="" if space == rule.type else space,
        )

    def in_todays_fields(self, payload: Any) -> Any:
        return reduce(rename_fields, self.renamed, payload)

    def in_former_fields(self, payload: Any) -> Iterator[Any]:
        """A payload with today's fields, as each earlier release had it."""
        older = payload
        for renamed in reversed(self.renamed):
            back = {new: old for old, new in renamed.items()}
            yield (older := rename_fields(older, back))
            yield rename_fields(payload, back)

    def without_scope(self) -> "Naming":
        if self.rule.scoped is False:
            return self
        return replace(self, rule=replace(self.rule, scoped=False), renamings=self.renamings + 1)

    def with_nameless(self, *former: KeyRule) -> "Naming":
        """Note that some actions keep no name, under today's rule and these former ones."""
        rules = *former, self.rule
        new = [KeyRule(type="", key=it.key, scope=it.scope, scoped=it.scoped) for it in rules]
        new = [it for it in new if not self.is_coarser_than(it)]
        return replace(self, nameless=distinct([*self.nameless, *new]))

    def is_coarser_than(self, old: KeyRule) -> bool:
        """Whether a repeat may lack, or differ in, something that named its action under `old`."""
        rule = self.rule
        if old.scoped and not old.scope and rule.scoped is False:
            return True
        key, was = set(rule.key or ("actionkey",)), set(old.key or ("actionkey",))
        fields, former = key | set(rule.scope), was | set(old.scope)
        return fields < former or (key < was and not was <= fields)

    def judged_by_age(self, sent_ms: int | None) -> int | None:
        """An event's time, if its action may be one that leaves no tombstone (R15)."""
        was_low = sent_ms is not None and sent_ms < self.low_until_ms
        return unless_unset(sent_ms) if was_low or self.rule.consequence == "low" else None

    def of_event(
        self, namespace: str, payload: Any, attributes: Mapping[str, str], source: str, id: str
    ) -> Names:
        rule, key = self.rule, attributes.get("actionkey")
        keys: list[Any]
        if rule.key:
            keys = [key]
        elif key is not None:
            keys = self._as_format_1_had(key)
        elif rule.consequence == "low":
            keys = [[source, it] for it in self._as_format_1_had(id, attributes.get("formerid"))]
        else:
            raise BadInput(
                "missing_key",
                f"{rule.type} is high-consequence and its handler has no key=, "
                "so the event needs an actionkey attribute",
            )
        scope = attributes.get("actionscope", "")
        self._check_scope(scope)
        if self.former and rule.key:  # It may have been low-consequence, with no key.
            keys += [[source, id]] * any(not it.key for it in self.former)
        names = self._names(namespace, payload, keys, scope, whole=True)
        if names.incomplete:
            return names
        if key and rule.key:
            self._require_agreement("key", rule.key, key, names.current.key)
        if scope and rule.scope:
            self._require_agreement("scope", rule.scope, scope, names.current.scope)
        return names

    def of_key(self, namespace: str, key: Any, scope: Any, what: str = "the key") -> Names:
        """What a cancel, an approval, a `supersedes` or a query means.

        A name that no action can have is refused. It would stop nothing and find nothing, and
        both read as "it was never sent".
        """
        if not self.former:
            return self._of_key(self.rule, namespace, key, scope, what)
        # It is read by the rules that this name of the type has had, and a receipt shows today's.
        own = [it for it in self.rules[::-1] if it.type.partition("#")[0] == self.rule.type]
        readings, error = [], None
        for rule in {it.identity: it for it in (*own, self.rule)}.values():
            try:
                readings.append(self._of_key(rule, namespace, key, scope, what))
            except BadInput as refusal:
                error = error or refusal
        if error and not readings:
            raise error
        if len(readings) == 1:
            return readings[0]
        names = [name for it in readings for name in it.candidates or (it.current,)]
        return replace(readings[0], candidates=distinct(names))

    def _of_key(self, rule: KeyRule, namespace: str, key: Any, scope: Any, what: str) -> Names:
        given = scope not in (None, "")
        unscoped = f"actions of {self.rule.type} have a scope, so name it"
        if rule.scope and not given:
            raise BadInput("missing_key", unscoped)
        payload = self._fields(rule.scope, scope, "the scope") | self._fields(rule.key, key, what)
        keys = [None] if rule.key else self._as_format_1_had(key_text(key, what))
        scope = key_text(scope, "the scope") if given else ""
        if rule.identity == self.rule.identity:
            self._check_scope(scope)
        names = self._names(namespace, payload, keys, scope)
        if self.rule.scoped and not (names.current.scope or names.incomplete):
            return replace(names, incomplete=unscoped)
        return names

    def of_action(self, namespace: str, record: Record, fields: Any = None) -> Names:
        """What a stored action would be named today, or with these values in its fields."""
        rule = self.rule_of(namespace, record)
        payload = self.fields_of(namespace, record) | self.in_todays_fields(fields or {})
        if record.payload and any(it.lacking(payload) for it in self.rules):
            stored = self.in_todays_fields(jsonvalue.loads(record.payload))
            payload = with_values(stored, payload) if isinstance(stored, dict) else payload
        names = self._names(namespace, payload, [None if rule.key else record.key], record.scope)
        if names.incomplete:
            raise BadInput("missing_key", names.incomplete)
        return names

    def spelled_as(self, namespace: str, record: Record, payload: Any) -> Iterator[Any]:
        """The payload with an action's key and scope, whose numbers may have come as text."""
        with suppress(BadInput):
            fields, payload = self.fields_of(namespace, record), self.in_todays_fields(payload)
            # An action with other values has the same name only because the key is coarser.
            fields = {it: fields[it] for it in (*self.rule.key, *self.rule.scope) if it in fields}
            ways = [[text, _number(text), value_at(payload, it)] for it, text in fields.items()]
            for values in islice(product(*ways), _MAX_SPELLINGS) if fields else ():
                yield (spelled := with_values(payload, dict(zip(fields, values, strict=True))))
                yield from self.in_former_fields(spelled)

    def fields_of(self, namespace: str, record: Record) -> dict[str, Any]:
        rule = self.rule_of(namespace, record)
        scope = self._fields(rule.scope, record.scope, "the scope")
        return scope | self._fields(rule.key, record.key, "the key")

    def rule_of(self, namespace: str, record: Record) -> KeyRule:
        """The rule under which a stored action got its id."""
        for rule in self.former:
            if action_id(namespace, rule.type, record.scope, record.key) == record.id:
                return rule
        return self.rule

    def spellings(self, fields: tuple[str, ...], text: str) -> list[str]:
        """The texts under which a key or a scope of these fields may be stored."""
        found = {text: None}
        with suppress(BadInput):
            payload = self._fields(fields, text, "the text")
            for spelled in self._payloads(payload) if fields else ():
                found[fields_text(spelled, fields, "text")] = None
        return list(found)

    def _names(
        self, namespace: str, payload: Any, keys: list[Any], scope: str, whole: bool = False
    ) -> Names:
        """`keys` and `scope` serve where a rule has no fields for them.

        A `whole` payload must have the fields of every rule, or its repeat could go unnoticed.
        """
        payloads = self._payloads(payload)
        if not (self.former or self.inherited):
            return Names(_name(namespace, self.rule, payloads[0], keys[0], scope), payloads)
        rules, payload = self.rules, self.in_todays_fields(payload)
        # The spelling that was sent comes first: format 1 may hold an action under each of two.
        scopes = self._as_format_1_had(scope) if scope and not self.rule.scope else [scope]
        found = {}
        for old, spelled, *given in product(rules, (payload, *payloads), keys, scopes):
            with suppress(BadInput):  # No action can have had that name.
                name = _name(namespace, old, old.normalize(spelled), *given)
                found[name.id] = name
        candidates = tuple(found.values()) if len(found) > 1 else ()
        try:
            current = _name(namespace, rules[-1], payloads[0], keys[0], scope)
            for old in self.former if whole else ():
                if lacking := old.lacking(payload):
                    raise BadInput(
                        "missing_key",
                        f"the payload lacks {lacking[0]!r}, which named actions of "
                        f"{self.rule.type} before, so a repeat would look like a new action",
                    )
        except BadInput as error:
            if not found:
                raise
            return Names(next(iter(found.values())), payloads, candidates, str(error))
        return Names(current, payloads, candidates)

    def _payloads(self, given: Any) -> tuple[Any, ...]:
        rule = self.rule
        if not (self.former or self.renamed):
            normal = rule.normalize(given) if rule.forms else given
            return (normal,) if normal is given or normal == given else (normal, given)
        payload = self.in_todays_fields(given)
        spelled = [rule.normalize(payload), payload, *[it.normalize(payload) for it in self.former]]
        # After a rollback, the former rule is the one that knows which spellings are one key.
        for typed in (rule, *self.former) if self.former else ():
            spelled += _respelled(typed, typed.normalize(payload))
        if self.renamed:
            spelled += [given, *chain(*map(self.in_former_fields, distinct(spelled)))]
        return distinct(spelled)

    def _as_format_1_had(self, text: str, other: str | None = None) -> list[str]:
        if not self.inherited:
            return [text]
        return [text, jsonvalue.dumps(text).decode(), *([other] if other else [])]

    def _check_scope(self, scope: str) -> None:
        type, scoped = self.rule.type, self.rule.scoped
        if self.rule.scope:
            return
        if scoped and not scope:
            undo = f" If they should have none, start a sidecar with --unscoped {type}."
            raise BadInput(
                "missing_key",
                f"actions of {type} have a scope, so name it: without one, a repeat would look "
                "like a new action. In an event it is the attribute actionscope."
                + ("" if self.rule.ordered else undo),
            )
        if scope and scoped is False:
            raise BadInput(
                "conflict",
                f"actions of {type} have no scope, so leave it out: with one, a repeat would look "
                f"like a new action. To give them all one, start a sidecar with --scoped {type}.",
            )

    def _fields(self, fields: tuple[str, ...], value: Any, what: str) -> dict[str, Any]:
        """A key or scope that was given by itself, as the payload fields that it stands for."""
        if not fields:
            return {}
        if len(fields) > 1 and isinstance(value, str):
            with suppress(BadInput):
                value = jsonvalue.loads(value)
        values = value if isinstance(value, list | tuple) else [value]
        what = f"{what} of {self.rule.type}"
        if len(fields) != len(values):
            shape = "a list" if len(fields) > 1 else "one value"
            raise BadInput("missing_key", f"{what} is {shape}: {', '.join(fields)}")
        key_text(values, what)
        for field, given in zip(fields, values, strict=True):
            rules = [it for it in (self.rule, *self.former) if field in (*it.key, *it.scope)]
            forms = [it.forms.get(field, ("any",)) for it in rules]
            if all(spelling.normal(form, given) is None for form in forms):
                raise BadInput("missing_key", f"{what} has no valid {forms[0][0]} for {field}")
        return dict(zip(fields, values, strict=True))

    def _require_agreement(self, what: str, fields: tuple[str, ...], given: str, text: str) -> None:
        if given != text and text not in self.spellings(fields, given):
            raise BadInput(
                "conflict",
                f"the action{what} attribute is {given[:80]!r}, but the payload's {what} is "
                f"{text[:80]!r}; leave the attribute out",
            )


class Rules(Struct, kw_only=True):
    """What the store pins for the whole namespace, in the fact `RULES_FACT`."""

    types: dict[str, Naming] = {}
    retention_ms: int = 0
    """0 until a sidecar has started."""
    shortest_retention_ms: int = 0
    forgotten_ms: int = 0


class Spellings(Struct, frozen=True):
    """A key or a scope as a person gave it, and the texts that it stands for in each type."""

    text: str
    by_type: dict[str, list[str]]

    @classmethod
    def of(
        cls, namings: Mapping[str, Naming], part: Literal["key", "scope"], text: str
    ) -> "Spellings":
        fields = {type: getattr(it.rule, part) for type, it in namings.items()}
        return cls(text, {type: it.spellings(fields[type], text) for type, it in namings.items()})

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(chain([self.text], *self.by_type.values())))

    def match(self, type: str, stored: str) -> bool:
        """`007` is the order 7 where orders are numbers, and is not where they are strings."""
        return stored == self.text or stored in self.by_type.get(type, ())


def distinct(values: Sequence[T]) -> tuple[T, ...]:
    """The values in order, without repeats. They need not be hashable."""
    return tuple([it for n, it in enumerate(values) if it not in values[:n]])


def _name(namespace: str, rule: KeyRule, payload: Any, key: Any, scope: str) -> Name:
    """The name under one rule, for a payload that the rule has normalized."""
    text = fields_text(payload, rule.key, "key") if rule.key else key_text(key, "the key")
    if rule.scope:
        scope = fields_text(payload, rule.scope, "scope")
    else:
        scope = key_text(scope, "the scope") if scope and rule.scoped is not False else ""
    return Name(action_id(namespace, rule.type, scope, text), scope, text)


def _number(text: str) -> Any:
    with suppress(BadInput):
        return jsonvalue.loads(text)
    return text


def _bare(rule: KeyRule) -> KeyRule:
    """The rule without the options that have no part in an action's name."""
    return KeyRule(type=rule.type, key=rule.key, scope=rule.scope, forms=rule.forms)


def _respelled(rule: KeyRule, normal: Any) -> Iterator[Any]:
    """One producer writes all fields of a type alike, so they change their spelling together."""
    fields = [field for field in rule.forms if value_at(normal, field) is not None]
    usual = [spelling.usual_spellings(rule.forms[it], value_at(normal, it)) for it in fields]
    for values in zip_longest(*usual):
        yield with_values(normal, {at: it for at, it in zip(fields, values, strict=True) if it})
