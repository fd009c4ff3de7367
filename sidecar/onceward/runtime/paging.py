"""Reading many records, with a bound on what is read: by index, by id, or by any of their names."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice

from msgspec import Struct

from onceward.core.identity import is_action_id
from onceward.core.ledger import Brief, Linked, made_for, undo_ids
from onceward.core.naming import stands_for
from onceward.core.reach import EVERYWHERE, Reach
from onceward.core.record import Record
from onceward.errors import BadInput, Unavailable
from onceward.store.protocol import Position, Store, Stored, load_in_pieces
from onceward.store.records import Unreadable, unpack

MAX_PAGE = 500
MAX_EXAMINED = 2000
"""Records read for one page. Past this, the page is short and its cursor goes on from there."""
MAX_PAGE_BYTES = 16 << 20
"""Of the large values in a page's records. Past this the page is short too."""

_CURSOR = re.compile(r"([a-z]+)-([0-9]{1,15})-([0-9a-f]{24})")
_SCANS_AT_ONCE = 8


class Page(Struct, frozen=True):
    records: list[Record]
    cursor: str = ""
    """Where the next page starts. Empty on the last one."""
    unreadable: list[str] = []
    """The ids of damaged records that were met on the way."""
    linked: Linked = {}
    """From `load_linked`, where the page is to be shown."""


class Source(Struct, frozen=True):
    """Where candidates come from: indexes, and ids that follow from the query itself."""

    name: str
    indexes: Sequence[str] = ()
    named: Sequence[Record] = ()
    scores: tuple[int, int] | None = None
    """Only the entries from the first of these up to below the second are walked."""


async def walk(
    store: Store,
    source: Source,
    wanted: Callable[[Record, int], bool],
    cursor: str,
    limit: int,
    reverse: bool = False,
) -> Page:
    if not 1 <= limit <= MAX_PAGE:
        raise BadInput("too_large", f"a page holds from 1 to {MAX_PAGE} actions")
    after = _read_cursor(cursor, source.name)
    if source.scores and not after:
        low, high = source.scores
        after = Position(high, "0" * 24) if reverse else Position(low - 1, "f" * 24)
    names = source.indexes
    if len(names) > 1:  # Most pairs of a type and a state have no action.
        sizes = await store.count(names)
        names = [name for name, size in zip(names, sizes, strict=True) if size]
    named = {it.id: it for it in source.named}
    found: dict[str, Record] = {}
    unreadable: list[str] = []
    examined, step, size = 0, limit + 1, 0
    while examined < MAX_EXAMINED:
        positions = await _next(store, names, source.named, after, step, reverse)
        if source.scores:
            positions = [it for it in positions if source.scores[0] <= it.score < source.scores[1]]
        places = iter(positions)
        async for piece in load_in_pieces(store, [it.id for it in positions]):
            loaded = _unpacked(piece)
            records = {it.id: it for it in loaded.records} | named
            for position in islice(places, len(piece)):
                record = records.get(position.id)
                if record and wanted(record, position.score):
                    if len(found) == limit or size > MAX_PAGE_BYTES:
                        return Page([*found.values()], _cursor(source, after), unreadable)
                    found[record.id] = record
                    size += sum(map(len, record.parts.values()))
                elif position.id in loaded.unreadable:
                    unreadable.append(position.id)
                after = position
        if len(positions) < step:
            return Page([*found.values()], "", unreadable)
        examined += step
        step = max(1, min(MAX_PAGE, MAX_EXAMINED - examined))
    return Page([*found.values()], _cursor(source, after), unreadable)


async def _next(
    store: Store,
    names: Sequence[str],
    named: Sequence[Record],
    after: Position | None,
    limit: int,
    reverse: bool,
) -> list[Position]:
    found = {Position(it.created_ms, it.id) for it in named}
    if after:
        found = {it for it in found if (it < after if reverse else it > after)}
    for at in range(0, len(names), _SCANS_AT_ONCE):
        scans = [
            store.scan(name, after=after, limit=limit, reverse=reverse)
            for name in names[at : at + _SCANS_AT_ONCE]
        ]
        found.update(chain(*await asyncio.gather(*scans)))
    return sorted(found, reverse=reverse)[:limit]


async def load_named(
    store: Store, ids: Sequence[str], kept: Callable[[Record], Record] = lambda it: it
) -> dict[str, Record]:
    """The action that each of these ids names, by itself or through an alias."""
    found = {it.id: kept(it) async for it in load_each(store, ids)}
    aliases = [it for it in found.values() if it.alias_of]
    actions = {it.id: kept(it) async for it in load_each(store, [it.alias_of for it in aliases])}
    for alias in aliases:
        if (action := actions.get(alias.alias_of)) and stands_for(alias, action):
            found[alias.id] = action
        else:
            del found[alias.id]
    return found


async def load(store: Store, ids: Sequence[str]) -> Page:
    """One damaged record must not hide the others."""
    return _unpacked(await store.load(ids) if ids else ())


async def load_each(
    store: Store, ids: Sequence[str], unreadable: list[str] | None = None
) -> AsyncIterator[Record]:
    """As `load`, for a reader that does not keep the records."""
    async for piece in load_in_pieces(store, ids):
        page = _unpacked(piece)
        if unreadable is not None:
            unreadable += page.unreadable
        for record in page.records:
            yield record


async def load_linked(store: Store, records: Sequence[Record], reach: Reach = EVERYWHERE) -> Linked:
    """The undos of these records, and the actions that those which are undos or repairs are for."""
    undos = dict.fromkeys(id for it in records if it.links for id in undo_ids(it).values())
    ids = [*filter(is_action_id, {made_for(it) for it in records}), *undos][:MAX_EXAMINED]
    return {
        it.id: Brief(it.state, it.key)
        async for it in load_each(store, ids)
        if it.id in undos or reach.sees(it)  # An undo has its action's type and scope.
    }


async def undos_at_hand(store: Store, records: Sequence[Record]) -> Linked:
    """For an answer whose actions are durable, so that an outage now only leaves the undos out."""
    if undone := [it for it in records if it.links and undo_ids(it)]:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(1):
                return await load_linked(store, undone)
    return {}


def _unpacked(found: Sequence[Stored | None]) -> Page:
    page = Page([], "", [])
    for stored in filter(None, found):
        try:
            if not (record := unpack(stored)).balance:
                page.records.append(record)
        except Unreadable:
            page.unreadable.append(stored.id)
    return page


def _cursor(source: Source, after: Position | None) -> str:
    assert after
    return f"{source.name}-{after.score}-{after.id}"


def _read_cursor(cursor: str, source: str) -> Position | None:
    if not cursor:
        return None
    parts = _CURSOR.fullmatch(cursor)
    if parts is None or parts[1] != source:
        raise BadInput("refused", "this cursor is not from this search; start at its first page")
    return Position(int(parts[2]), parts[3])


async def resolve(
    store: Store, ids: Iterable[str], keep_bytes: int = 0
) -> tuple[dict[str, str], dict[str, Stored | None]]:
    """The action's id for each id that leads to one, and what was read, as far as it fits.

    An unreadable record counts as an action, so that its name is never taken for a free one.
    """
    actions: dict[str, str] = {}
    read: dict[str, Stored | None] = dict.fromkeys(ids)
    aliases: dict[str, list[Record]] = {}
    async for piece in load_in_pieces(store, list(read)):
        for stored in filter(None, piece):
            read[stored.id], actions[stored.id] = stored, stored.id
            with suppress(Unreadable):
                if not stored.parts and (record := unpack(stored)).alias_of:
                    aliases.setdefault(record.alias_of, []).append(record)
                    del actions[stored.id]
            if stored.parts and (keep_bytes := keep_bytes - _size(stored)) < 0:
                del read[stored.id]
    async for piece in load_in_pieces(store, list(aliases)):
        for stored in filter(None, piece):
            named = aliases[stored.id]
            with suppress(Unreadable):
                action = unpack(stored)
                named = [it for it in named if stands_for(it, action)]
            actions |= {it.id: stored.id for it in named}
            if (keep_bytes := keep_bytes - _size(stored)) >= 0:
                read.setdefault(stored.id, stored)
    return actions, read


def _size(stored: Stored) -> int:
    return sum(map(len, stored.parts.values()))
