"""Finding actions by index, a page at a time, at a cost that does not grow with the store."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import indexes
from onceward.core.identity import (
    MAX_KEY_CHARS,
    action_id,
    action_of,
    compensation_id,
    external_key,
    is_action_id,
)
from onceward.core.indexes import Mark, marks_of
from onceward.core.naming import Naming, Spellings
from onceward.core.reach import EVERYWHERE, Reach
from onceward.core.record import UNDO_SUFFIX, Record
from onceward.core.states import State
from onceward.core.text import span
from onceward.errors import BadInput
from onceward.runtime.counts import Counts, from_indexes, index_of
from onceward.runtime.engine import Engine
from onceward.runtime.paging import (
    MAX_EXAMINED,
    MAX_PAGE,
    Page,
    Source,
    load,
    load_linked,
    load_named,
    walk,
)

Need = Literal["unknown", "stalled", "approval", "alarm", "hold"]
NEEDS: tuple[Need, ...] = get_args(Need)

_MIXED: dict[Need, str] = {"alarm": indexes.ALARMS, "hold": indexes.OWNED}


class Query(Struct, frozen=True, kw_only=True):
    """Every part that is set must match. A typed key or scope matches in any spelling."""

    text: str = ""
    """An id, an external key, a key, a scope or a correlation: whichever it turns out to be."""
    key: str = ""
    scope: str = ""
    external_key: str = ""
    correlation: str = ""
    held_on: str = ""
    """A dependency."""
    type: str = ""
    state: State | None = None
    only: Mark | None = None
    period_ms: tuple[int, int] | None = None
    """It ended, or last changed its state, from the first of these times until the second."""
    oldest_first: bool = False


class _Terms(Struct, frozen=True):
    """The parts of a query that can be spelled in several ways."""

    key: Spellings
    scope: Spellings
    text_as_key: Spellings
    text_as_scope: Spellings
    namings: Mapping[str, Naming]
    types: tuple[str, ...]
    """The query's type under every name that it has had."""
    aliases: dict[str, tuple[str, str]] = {}
    """The scope and key by which each action was found through an alias."""

    @classmethod
    def of(cls, namings: Mapping[str, Naming], query: Query) -> "_Terms":
        type = query.type.removesuffix(UNDO_SUFFIX)
        names = namings[type].types if type in namings else (type,)
        return cls(
            Spellings.of(namings, "key", query.key),
            Spellings.of(namings, "scope", query.scope),
            Spellings.of(namings, "key", query.text),
            Spellings.of(namings, "scope", query.text),
            namings,
            tuple([it + query.type[len(type) :] for it in names]),
        )


class Related(Struct, frozen=True):
    relation: str
    """As the record that holds the link names it, or `correlation`."""
    inbound: bool
    """The other action holds the link."""
    record: Record


def waiting_since_ms(record: Record) -> int:
    """A hold counts from its start, however often the gate has tried since."""
    held = record.state is State.QUARANTINED
    return record.quarantine.since_ms if held and record.quarantine else record.since_ms


class Search:
    def __init__(self, engine: Engine, reach: Reach = EVERYWHERE) -> None:
        """It is as if what is out of reach were not there. Scopes need a `TenantSearch`."""
        self._engine = engine
        self._store = engine.store
        self._reach = reach
        self.sees = reach.sees

    async def types(self) -> list[str]:
        types = [it.rule.type for it in await self._engine.key_rules.types()]
        return list(filter(self._reach.covers, types))

    async def find(self, query: Query, *, cursor: str = "", limit: int = 50) -> Page:
        """Newest first, by the time of the index that is walked: of the last move or of arrival."""
        _check(query)
        terms = _Terms.of(await self._engine.key_rules.namings(), query)
        sources = await self._sources(query, terms)

        def wanted(record: Record, _: int) -> bool:
            seen = self.sees(record)
            if name := terms.aliases.get(record.id):
                record = replace(record, scope=name[0], key=name[1])
            return seen and _matches(query, terms, record)

        return await self._page(sources, wanted, cursor, limit, not query.oldest_first)

    async def to_show(self, page: Page) -> Page:
        return replace(page, linked=await load_linked(self._store, page.records, self._reach))

    async def newest(self, query: Query) -> AsyncIterator[Page]:
        """Its first few pages. If they end early and it has no term, also what needs a person."""
        query, cursor = replace(query, oldest_first=False), ""
        for _ in range(MAX_EXAMINED // MAX_PAGE):
            yield (page := await self.find(query, cursor=cursor, limit=MAX_PAGE))
            if not (cursor := page.cursor) or len(page.records) < MAX_PAGE:
                break
        if cursor and query == Query():
            yield replace(await self.needing_a_person(limit=MAX_PAGE), cursor=cursor)

    async def needing_a_person(
        self, need: Need | None = None, *, cursor: str = "", limit: int = 50
    ) -> Page:
        """Oldest first."""
        lists = _need_indexes(await self.types())
        names = {index for it in ([need] if need else NEEDS) for index in lists[it]}

        def at_its_oldest_need(record: Record, score: int) -> bool:
            scores = [at for name, at in indexes.indexes_of(record).items() if name in names]
            return self.sees(record) and bool(scores) and score <= min(scores)

        source = Source("needs", sorted(names))
        return await self._page([source], at_its_oldest_need, cursor, limit)

    async def counts(self, query: Query | None = None) -> Counts:
        """Of what the query finds. Without one it is of everything, and has the needs too."""
        types = await self.types()
        lists, size = _need_indexes(types), Counter[str]()
        asked = query or Query()
        type = asked.type.removesuffix(UNDO_SUFFIX)
        indexed = Query(type=type, state=asked.state, period_ms=asked.period_ms)
        # No index counts by state what has a name, or what is a tenant's.
        if self._reach.scopes or replace(asked, only=None, oldest_first=False) != indexed:
            counts = Counts(types)
            async for page in self.newest(asked):
                for record in counts.add(page.records):
                    size.update(indexes.indexes_of(record).keys())
                counts.partial = bool(page.cursor)
            only_a_scope = replace(asked, scope="", oldest_first=False) == Query()
            if counts.partial and only_a_scope and not self._reach.limited:
                (counts.stored,) = await self._store.count([indexes.by_scope(asked.scope)])
        else:
            _check(asked)
            own = _of_type(types, _Terms.of(await self._engine.key_rules.namings(), asked), asked)
            states = [asked.state] if asked.state else list(State)
            counts = await from_indexes(self._store, own, states, asked.period_ms)
            if only := asked.only:
                counts.cells = Counter({it: n for it, n in counts.cells.items() if it[0] == only})
            if query is None:
                size.update(await self._sizes_of_needs(lists))
        if query is None:
            counts.needs = {need: sum(size[it] for it in names) for need, names in lists.items()}
        return counts

    def coverage(self, query: Query, counts: Counts) -> str:
        """What a total leaves out."""
        now_ms = self._engine.clock.now_ms()
        kept_ms = self._engine.policy.remembers_from_ms(now_ms)
        said = []
        if counts.partial:
            read = len(counts.read or ())
            of = f" of {counts.stored:,}" if counts.stored > read else ""
            said.append(f"Only the newest {read:,}{of} are counted.")
        if query.period_ms:
            said.append("An action belongs to the time at which it ended or last changed state.")
        if not query.period_ms or query.period_ms[0] < kept_ms:
            said.append(
                f"Actions that ended more than {span(now_ms - kept_ms)} ago may be past their "
                "retention, and are then in no list or total."
            )
            if not self._reach.limited:
                said.append(
                    "A high-consequence one is still found by its id, or its key and scope."
                )
        if query.scope or query.text or self._reach.scopes:
            said.append("Erased actions have no key or scope, and are left out too.")
        return " ".join(said)

    async def _sizes_of_needs(self, lists: Mapping[Need, list[str]]) -> dict[str, int]:
        names = [name for it in lists.values() for name in it]
        size = dict(zip(names, await self._store.count(names), strict=True))
        if self._reach.types:  # These two lists mix types, so only reading them tells.
            for need, name in _MIXED.items():
                size[name] = len((await self.needing_a_person(need, limit=MAX_PAGE)).records)
        return size

    async def held(self, dependencies: Sequence[str]) -> list[int]:
        return await self._store.count([indexes.held_on(name) for name in dependencies])

    async def related(self, record: Record, *, limit: int = 20) -> list[Related]:
        """What it links to, and up to `limit` each that link to it or share its correlation."""
        page = await load(self._store, [id for _, id in record.links])
        linked = {it.id: it for it in page.records}
        found = {id: Related(how, False, linked[id]) for how, id in record.links if id in linked}
        inbound = Source("links", [indexes.linking_to(record.id)])
        page = await walk(self._store, inbound, lambda it, _: self.sees(it), "", limit)
        for other in page.records:
            for how, id in other.links:
                if id == record.id:
                    found.setdefault(other.id, Related(how, True, other))
        if record.correlation:
            query = Query(correlation=record.correlation, oldest_first=True)
            for other in (await self.find(query, limit=limit)).records:
                found.setdefault(other.id, Related("correlation", False, other))
        found.pop(record.id, None)
        return [it for it in found.values() if self.sees(it.record)]

    async def _sources(self, query: Query, terms: _Terms) -> list[Source]:
        """Each of these holds every match."""
        types = _of_type(await self.types(), terms, query)
        sources = []
        if query.external_key:
            sources.append(Source("external", named=await self._owner_of(query.external_key)))
        if text := query.text:
            names = [
                *map(indexes.by_key, terms.text_as_key.texts),
                *map(indexes.by_scope, terms.text_as_scope.texts),
                indexes.by_correlation(text),
            ]
            named = await self._owner_of(text)
            named += await self._keyed(types, terms.text_as_key, terms, query)
            sources.append(Source("text", names, named))
        if query.key:
            named = await self._keyed(types, terms.key, terms, query)
            names = [] if query.scope else [*map(indexes.by_key, terms.key.texts)]
            sources.append(Source("key", names, named))
        if query.scope:
            sources.append(Source("scope", [*map(indexes.by_scope, terms.scope.texts)]))
        if query.correlation:
            sources.append(Source("correlation", [indexes.by_correlation(query.correlation)]))
        if query.held_on:
            sources.append(Source("held", [indexes.held_on(query.held_on)]))
        if query.state or query.type or query.only or query.period_ms or not sources:
            states = [query.state] if query.state else list(State)
            names = [index_of((query.only or "action", it, at)) for it in types for at in states]
            sources.append(Source("state", names, scores=query.period_ms))
        # A tombstone or an alias is in no index, so only the source that named it has it.
        return [
            source
            for source in sources
            if any(it.tombstone or it.id in terms.aliases for it in source.named)
        ] or sources

    async def _owner_of(self, text: str) -> list[Record]:
        id = text if is_action_id(text) else action_of(text)
        return [*(await load_named(self._store, [id])).values()] if id else []

    async def _keyed(
        self, types: list[str], keys: Spellings, terms: _Terms, query: Query
    ) -> list[Record]:
        """The actions whose id follows from a key and the query's scope."""
        namespace, scopes = self._engine.policy.namespace, terms.scope
        names = {
            action_id(namespace, type, scope, key, kind): (type, scope, key)
            for type in types
            for key in keys.by_type.get(type, [keys.text])
            for scope in scopes.by_type.get(type, [scopes.text])
            for kind in ("action", "repair")
        }
        renamed = {}
        for type in types:
            if (naming := terms.namings.get(type)) and (naming.space or naming.synonyms):
                with suppress(BadInput):  # No action of this type can have that name.
                    found = naming.of_key(namespace, keys.text, scopes.text)
                    for id in found.ids or [found.current.id]:
                        renamed[id] = type, scopes.text, keys.text
        names |= renamed
        parent, slash, step = keys.text.partition("/")
        if slash and is_action_id(parent):
            names[compensation_id(parent, step)] = query.type, scopes.text, keys.text
        records = await load_named(self._store, list(names))
        for id, record in records.items():
            if record.tombstone and self._reach.scopes:  # It cannot say whose it is.
                continue
            if record.tombstone:
                record.type, record.scope, record.key = names[id]
            elif record.id != id or id in renamed:
                terms.aliases[record.id] = names[id][1:]
        return [*{it.id: it for it in records.values()}.values()]

    async def _page(
        self,
        sources: list[Source],
        wanted: Callable[[Record, int], bool],
        cursor: str,
        limit: int,
        reverse: bool = False,
    ) -> Page:
        source = await self._choose(sources, cursor)
        return await walk(self._store, source, wanted, cursor, limit, reverse)

    async def _choose(self, sources: list[Source], cursor: str) -> Source:
        """The one that the cursor is from, or else the smallest."""
        if cursor or len(sources) == 1:
            return next((it for it in sources if it.name == cursor.partition("-")[0]), sources[0])
        sizes = iter(await self._store.count([name for it in sources for name in it.indexes]))
        totals = [len(it.named) + sum(next(sizes) for _ in it.indexes) for it in sources]
        return sources[totals.index(min(totals))]


def _of_type(known: list[str], terms: _Terms, query: Query) -> list[str]:
    types = [it for it in known if not query.type or {it, it + UNDO_SUFFIX} & {*terms.types}]
    if query.type and not types:
        listed = ", ".join(known[:20]) or "none"
        raise BadInput("unknown_type", f"no type is named {query.type!r}; known: {listed}")
    return types


def _need_indexes(types: Sequence[str]) -> dict[Need, list[str]]:
    return {
        "unknown": [indexes.by_state(State.UNKNOWN, type) for type in types],
        "stalled": [indexes.by_state(State.STALLED, type) for type in types],
        "approval": [indexes.by_state(State.AWAITING_APPROVAL, type) for type in types],
        **{need: [index] for need, index in _MIXED.items()},
    }


def _check(query: Query) -> None:
    texts = query.text, query.key, query.scope, query.correlation, query.held_on, query.type
    if any(len(text) > MAX_KEY_CHARS for text in texts):
        raise BadInput("too_large", f"a search term can have {MAX_KEY_CHARS} characters")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadInput("refused", "a search term must be valid Unicode") from None
    if query.external_key and action_of(query.external_key) is None:
        raise BadInput("refused", "an external key is 32 lower-case hex digits")


def _matches(query: Query, terms: _Terms, record: Record) -> bool:
    holds = record.quarantine.holds if record.quarantine else ()
    type = record.handler_type
    has_text = (
        query.text in ("", record.id, record.correlation)
        or terms.text_as_key.match(type, record.key)
        or terms.text_as_scope.match(type, record.scope)
        or _has_effect(record, query.text)
    )
    return (
        query.state in (None, record.state)
        and (not query.type or record.type in terms.types or type in terms.types)
        and (not query.key or terms.key.match(type, record.key))
        and (not query.scope or terms.scope.match(type, record.scope))
        and query.correlation in ("", record.correlation)
        and query.held_on in ("", *(hold.dependency for hold in holds))
        and (not query.external_key or _has_effect(record, query.external_key))
        and has_text
        and (not query.only or query.only in marks_of(record))
        and (not query.period_ms or query.period_ms[0] <= record.since_ms < query.period_ms[1])
    )


def _has_effect(record: Record, key: str) -> bool:
    if record.tombstone:  # Its steps are gone, but a key still ends in its id.
        return action_of(key) == record.id
    return any(external_key(record.id, step.name) == key for step in record.steps)
