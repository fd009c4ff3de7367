"""The namespace's key rules and retention, pinned in the store so that every process agrees (R16).

The fact `rules` has all that decides a name, a concealment or a deletion, and guards every write.
It stays small, because each type's description is in a fact `type/NAME`, and each payload's outline
in a fact `outline/DIGEST` that never changes.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.core import indexes, lineage, pauses
from onceward.core.change import Policy
from onceward.core.facts import encode_over
from onceward.core.identity import KeyRule, digest
from onceward.core.naming import RULES_FACT, Naming, Rules, Spellings
from onceward.core.record import UNDO_SUFFIX, Record, Step
from onceward.core.states import State
from onceward.errors import BadInput, SetupError
from onceward.outline import Outline, shape_of
from onceward.runtime.clock import Clock
from onceward.runtime.paging import MAX_PAGE, load_each
from onceward.runtime.pinned import Pinned, update_fact
from onceward.runtime.telemetry import log
from onceward.shapes import Shape
from onceward.store.protocol import Fact, Store

T = TypeVar("T")
Validate = Callable[[dict[str, Any]], dict[str, Any] | None]
"""From stored key and scope fields to those that the handler would see."""

_TYPE, _OUTLINE = "type/", "outline/"
_SAMPLE = 200
"""How many of a type's newest actions in each state are asked whether they have a scope."""


class EffectType(Struct, frozen=True):
    """What a process without the handler must know of an effect to offer decisions on it."""

    name: str
    """That of an undo is its effect's, with `UNDO_SUFFIX`."""
    modules: tuple[str, ...]
    result: Outline
    lookup: bool


class ActionType(Struct, frozen=True):
    rule: KeyRule
    description: str = ""
    schema: dict[str, Any] = {}
    """The JSON Schema of the payload."""
    providers: list[str] = []
    """Of the effects that its handler is seen to use."""
    dependencies: list[str] | None = None
    """The names in its handler's `depends_on`. None if they are not known, as with a function."""
    effects: list[EffectType] = []


class _Rules(Rules):
    def put(self, naming: Naming) -> None:
        self.types |= lineage.under_each_name(self.types, naming)

    def declare(
        self, rule: KeyRule, described: dict[str, Fact], beside: list[KeyRule], halts: pauses.Halts
    ) -> Naming:
        if rule.formerly:
            known = {name.removeprefix(_TYPE): _inherit(it) for name, it in described.items()}
            lineage.require_known(known | self.types, rule, beside)
        for type in (rule.type, *[it.type for it in rule.formerly]):
            if type not in self.types and (fact := described.get(_TYPE + type)):
                self.types[type] = _inherit(fact)
        return lineage.keeping_keys(lineage.declared(self.types, rule), halts)


def outline_name(outline: Outline) -> str:
    return digest(msgspec.json.encode(outline).decode())[:16]


class KeyRules:
    def __init__(
        self,
        store: Store,
        pinned: Pinned,
        clock: Clock,
        policy: Policy,
        alias_stored: Callable[[Naming, Validate | None], Awaitable[None]],
    ) -> None:
        self._alias_stored = alias_stored
        self._aliasing = asyncio.Lock()
        self._store = store
        self._pinned = pinned
        self._clock = clock
        self._known: dict[str, Naming] = {}
        self._own_conceal: dict[str, tuple[str, ...]] = {}
        self._outlines: dict[str, bytes] = {}
        self._shapes: dict[str, Shape[Any]] = {}
        self._own_retention_ms = policy.retention_ms
        self.policy = policy
        """This process's own, with the store's retention."""
        pinned.follow(RULES_FACT, self._adopt)

    def cached(self, type: str) -> Naming | None:
        return self._known.get(type)

    def settled(self, type: str) -> Naming | None:
        """The rule that `under_current` would use, if it need not ask the store first."""
        naming = self._known.get(type)
        if naming is None or naming.lacks_aliases or naming.rule.scoped is None:
            return None
        return naming

    def synonyms(self, type: str) -> tuple[str, ...]:
        """All the names that this type has had, oldest first."""
        naming = self._known.get(type)
        return naming.types if naming else (type,)

    def synonyms_by_lane(self, type: str) -> list[str]:
        """Those of its names under which it had today's lane field, so that their lanes match."""
        lanes = {it: (naming := self.cached(it)) and naming.rule.lane for it in self.synonyms(type)}
        return [it for it in lanes if lanes[it] == lanes[type]]

    def concealed(self, type: str) -> tuple[str, ...]:
        """What the store or this process conceals, so that an old pod cannot undo the latter."""
        naming = self._known.get(type)
        return (naming.rule.conceal if naming else ()) + self._own_conceal.get(type, ())

    def outline(self, naming: Naming) -> Outline | None:
        stored = self._outlines.get(naming.outline)
        return msgspec.json.decode(stored) if stored else None

    def shape(self, naming: Naming) -> Shape[Any] | None:
        """What checks a payload where its handler is not loaded."""
        name = naming.outline
        if name not in self._shapes and (outline := self.outline(naming)):
            self._shapes[name] = shape_of(outline)
        return self._shapes.get(name)

    async def get(self, type: str) -> Naming:
        """The store's current naming of a type, which any sidecar may once have served."""
        await self._pinned.refresh()
        if type not in self._known:
            (fact,) = await self._store.facts(0, [_TYPE + type])
            if not fact.version:
                raise BadInput(
                    "unknown_type",
                    f"no handler was ever deployed for the type {type[:200]!r}; "
                    "check its spelling, or deploy one and redrive the event",
                )
            await self._update(lambda rules: rules.types.setdefault(type, _inherit(fact)))
        return await self.ready(type)

    async def ready(self, type: str, validate: Validate | None = None) -> Naming:
        """A type's naming as this process knows it, once any missing aliases are stored."""

        def lacks(it: Naming) -> bool:
            return it.lacks_aliases or (validate is not None and it.validated < it.renamings)

        while lacks(self._known[type]):
            async with self._aliasing:
                await self._pinned.refresh()
                if lacks(naming := self._known[type]):
                    by = None if naming.lacks_aliases else validate
                    await self._alias_stored(naming, by)
                    await self._update(
                        partial(_note_aliased, naming, "validated" if by else "aliased")
                    )
        return self._known[type]

    async def under_current(self, type: str, scoped: bool, name: Callable[[Naming], T]) -> T:
        """Name an action or a cancel that is about to be written, and which is `scoped` or not.

        The write's guard finds out if the rule was old. A refusal writes nothing, so it is checked
        against the store here.
        """
        naming = self._known.get(type)
        if naming is None or naming.lacks_aliases:
            naming = await self.get(type)
        try:
            named = name(naming)
        except BadInput:
            if (current := await self.get(type)) is naming:
                raise
            naming, named = current, name(current)
        if naming.rule.scoped is not None:
            return named
        # Where nothing has said whether a type is scoped, its first action or cancel does.
        if naming.inherited and (stored := await self._stored_scopes(naming.types)):
            scoped = any(stored)
        await self._set_scoped(type, scoped, unless_settled=True)
        return name(await self.ready(type))

    async def namings(self) -> dict[str, Naming]:
        await self._pinned.refresh()
        facts = await self._store.list_facts(_TYPE)
        names = {name.removeprefix(_TYPE): facts[name] for name in sorted(facts)}
        return {type: self._known.get(type) or _inherit(it) for type, it in names.items()}

    async def scope_spellings(self, scope: str) -> Spellings:
        return Spellings.of(await self.namings(), "scope", scope)

    async def types(self) -> list[ActionType]:
        return await described_types(self._store)

    def effect_of(
        self, described: Sequence[ActionType], record: Record, step: Step
    ) -> EffectType | None:
        """The step's effect as it was last deployed. A name that could mean two means neither."""
        name, origin = step.effect, step.origin
        if record.kind == "compensation":
            name, origin = record.target + UNDO_SUFFIX, record.origin
        by_type = {it.rule.type: it.effects for it in described}
        effects = [by_type[it] for it in self.synonyms(record.handler_type) if by_type.get(it)]
        found = [it for it in (effects[-1] if effects else ()) if it.name == name]
        found = [it for it in found if not origin or origin in it.modules]
        return found[0] if len(found) == 1 else None

    async def pin(self, *types: ActionType, outlines: Sequence[Outline] = ()) -> None:
        """Make these handlers' rules, and the outlines of their payloads, those of the fleet."""
        await self._pinned.refresh()
        stored, halts = await self._store.list_facts(_TYPE), await load_halts(self._store)
        digests = [await self._store_outline(it) for it in outlines] or [""] * len(types)

        def update(rules: _Rules) -> None:
            for it, outline in zip(types, digests, strict=True):
                naming = rules.declare(it.rule, stored, [own.rule for own in types], halts)
                naming = replace(naming, outline=outline)
                both = [own.rule.type for own in types if own.rule.type in naming.types]
                if len(both) > 1:
                    raise SetupError(
                        f"{' and '.join(both)} are names of one type, and share their keys; "
                        "keep one of their handlers"
                    )
                before = [rules.types[type] for type in naming.types if type in rules.types]
                was_low = any(old.rule.consequence == "low" for old in before)
                if was_low and naming.rule.consequence == "high":
                    naming = replace(naming, low_until_ms=self._clock.latest_ms())
                rules.put(naming)

        await self._update(update)
        for it in types:
            await self._describe(it, stored)
            await self.ready(it.rule.type)

    async def _describe(self, it: ActionType, stored: dict[str, Fact]) -> None:
        naming, declared = self._known[it.rule.type], it.rule
        if lineage.is_behind(naming, declared):
            pinned = {"key": naming.rule.key, "scope": naming.rule.scope}
            log.warning(
                "the store has a later key rule, which stands", type=declared.type, **pinned
            )
        for type in naming.types:
            self._own_conceal[type] = declared.conceal
            old = stored.get(_TYPE + type, Fact()).value
            if type != declared.type:
                if old:
                    continue
                log.warning("the store has no actions of this former type", type=type)
            rule = replace(declared, type=type, formerly=(), fields=None)
            describe = partial(encode_over, new=replace(it, rule=rule))
            if describe(old) != old:
                await update_fact(self._store, _TYPE + type, describe)

    async def pin_retention(self, *, given: bool) -> None:
        """A sidecar that was not `given` a retention keeps the store's."""
        wanted = self._own_retention_ms

        def update(rules: _Rules) -> None:
            was = rules.retention_ms
            if was and given and wanted > was:
                # What the shorter time let go is gone, so its events must stay too old.
                until_ms = self._clock.latest_ms() + self.policy.max_skew_ms - was
                rules.forgotten_ms = max(rules.forgotten_ms, until_ms)
                rules.shortest_retention_ms = min(rules.shortest_retention_ms or was, was)
            if given or not was:
                rules.retention_ms = wanted

        await self._pinned.refresh()
        before_s = self.policy.retention_ms / 1000
        await self._update(update)
        if given and wanted / 1000 != before_s:
            log.warning("the namespace's retention changed", was=before_s, to=wanted / 1000)

    async def require_scope(self, type: str) -> None:
        """From here on every action of the type has a scope, and its old keys stay used."""
        await self.get(type)
        await self._set_scoped(type, True, unless_settled=False)

    async def drop_scope(self, type: str) -> None:
        """From here on no action of the type has a scope. Aliases keep its stored keys used."""
        rule = (naming := await self.get(type)).rule
        if rule.scoped is False:
            return
        if rule.scope or rule.ordered:
            raise SetupError(f"{type} must stay scoped, since its handler has scope= or ordered=")
        if pair := await self._sharing_a_key(naming.types):
            raise SetupError(
                f"{type} must stay scoped, since the actions {' and '.join(pair)} have one key in "
                "two scopes. Without a scope, one customer's action would pass for another's."
            )
        halts = await load_halts(self._store)

        def update(rules: _Rules) -> None:
            rules.put(lineage.keeping_keys(rules.types[type].without_scope(), halts))

        await self._update(update)
        await self.ready(type)

    async def note_nameless(self, type: str, *former: KeyRule) -> None:
        """Actions are about to lose their names, so any that lack an alias get it first."""
        await self.get(type)
        await self._update(lambda rules: rules.put(rules.types[type].with_nameless(*former)))
        await self.ready(type)

    async def note_losing_names(self, records: AsyncIterator[Record]) -> None:
        """As `note_nameless`, for each rule under which one of these actions is stored."""
        found: dict[str, list[KeyRule]] = {}
        async for it in records:
            if it.kind == "action" and not it.tombstone:
                naming = self._known.get(it.type) or await self.get(it.type)
                rule = replace(naming.rule_of(self.policy.namespace, it), scoped=bool(it.scope))
                if rule not in found.setdefault(it.type, []):
                    found[it.type].append(rule)
        for type, rules in found.items():
            await self.note_nameless(type, *rules)

    async def _sharing_a_key(self, types: Sequence[str]) -> list[str]:
        for state, type in product(State, types):
            async for it in self._scoped_actions(indexes.by_state(state, type), types):
                async for other in self._scoped_actions(indexes.by_key(it.key), types):
                    if other.scope != it.scope:
                        return [it.id, other.id]
        return []

    async def _scoped_actions(self, index: str, types: Sequence[str]) -> AsyncIterator[Record]:
        after = None
        while page := await self._store.scan(index, after=after, limit=MAX_PAGE):
            async for it in load_each(self._store, [at.id for at in page]):
                if it.type in types and it.kind == "action" and it.scope and it.fingerprint:
                    yield it
            after = page[-1]

    async def _stored_scopes(self, types: Sequence[str]) -> list[str]:
        scopes = []
        for state, type in product(State, types):
            page = await self._store.scan(
                indexes.by_state(state, type), limit=_SAMPLE, reverse=True
            )
            records = load_each(self._store, [at.id for at in page])
            scopes += [it.scope async for it in records if it.kind == "action" and not it.erased]
        return scopes

    async def _set_scoped(self, type: str, scoped: bool, *, unless_settled: bool) -> None:
        def update(rules: _Rules) -> None:
            old = rules.types.get(type, self._known[type])
            if old.rule.scoped is None or not unless_settled:
                old = old.changed_to(replace(old.rule, scoped=scoped))
            rules.put(old)

        await self._update(update)

    async def _update(self, update: Callable[[_Rules], object]) -> None:
        def updated(value: bytes) -> bytes:
            update(rules := _decode(value))
            return encode_over(value, rules)

        await self._pinned.update(RULES_FACT, updated)

    async def _store_outline(self, outline: Outline) -> str:
        name = outline_name(outline)
        if name not in self._outlines:
            await self._store.set_fact(_OUTLINE + name, 0, msgspec.json.encode(outline))
        return name

    async def _adopt(self, value: bytes) -> None:
        rules = _decode(value)
        new = list({it.outline for it in rules.types.values()} - {"", *self._outlines})
        if new:
            facts = await self._store.facts(0, [_OUTLINE + name for name in new])
            self._outlines |= {name: fact.value for name, fact in zip(new, facts, strict=True)}
        self._known |= {type: it for type, it in rules.types.items() if self._known.get(type) != it}
        self.policy = replace(
            self.policy,
            retention_ms=rules.retention_ms or self.policy.retention_ms,
            shortest_retention_ms=rules.shortest_retention_ms,
            forgotten_ms=rules.forgotten_ms,
        )


async def conflicts(store: Store, rules: Iterable[KeyRule]) -> list[str]:
    """Why each of these rules could not be pinned. It changes nothing."""
    pinned = _decode((await store.list_facts(RULES_FACT)).get(RULES_FACT, Fact()).value)
    halts = pauses.read_halts((await store.list_facts(pauses.FACT)).get(pauses.FACT, Fact()).value)
    described, reasons = await store.list_facts(_TYPE), []
    for rule in (beside := list(rules)):
        try:
            pinned.put(pinned.declare(rule, described, beside, halts))
        except SetupError as error:
            reasons.append(str(error))
    return reasons


async def described_types(store: Store) -> list[ActionType]:
    facts = await store.list_facts(_TYPE)
    return [msgspec.json.decode(facts[name].value, type=ActionType) for name in sorted(facts)]


async def load_halts(store: Store) -> pauses.Halts:
    (fact,) = await store.facts(0, [pauses.FACT])
    return pauses.read_halts(fact.value)


def _note_aliased(naming: Naming, count: str, rules: _Rules) -> None:
    now = rules.types.get(naming.rule.type, naming)
    reached = max(getattr(now, count), naming.renamings)
    rules.put(replace(now, **{count: reached}))


def _inherit(fact: Fact) -> Naming:
    """Format 1 described its types, had no fact `rules`, and may have left tombstones."""
    rule = msgspec.json.decode(fact.value, type=ActionType).rule
    scoped = True if rule.scope or rule.ordered else None
    naming = Naming(rule=replace(rule, scoped=scoped), inherited=True)
    return naming.with_nameless() if rule.consequence == "high" else naming


def _decode(value: bytes) -> _Rules:
    return msgspec.json.decode(value, type=_Rules) if value else _Rules()
