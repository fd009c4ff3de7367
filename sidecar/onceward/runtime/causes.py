"""Stalled actions, grouped by their last error. One bug or outage usually stalls many."""

import re
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from onceward.core import jsonvalue
from onceward.core.identity import digest
from onceward.core.record import Record
from onceward.core.states import State
from onceward.errors import BadInput
from onceward.runtime.paging import MAX_PAGE
from onceward.runtime.search import Query, Search

_ATTEMPTS = re.compile(r"^\d+ attempts? failed: ")
_WORD = re.compile(r"[\w@.:-]*\w")
_VARIES = re.compile(r"[\d@]")
_KEPT = re.compile(r"[1-5]\d\d|[A-Za-z]+\d{1,2}[A-Za-z]*")
"""An HTTP status, and a name such as `S3Error` or `sha1`."""
_BARE, _QUOTED = r"(?<!\w){}(?!\w)", r"""(?<=['"]){}(?=['"])"""
_MAX_PAYLOAD_BYTES = 8192


class Stall(NamedTuple):
    since_ms: int
    revision: int


class Cause(Struct):
    id: str
    type: str
    error: str
    actions: dict[str, Stall] = {}
    """As they were read, by id, oldest first."""

    @property
    def oldest_ms(self) -> int:
        return min(self.actions.values()).since_ms

    @property
    def newest_ms(self) -> int:
        return max(self.actions.values()).since_ms


def error_of(record: Record) -> str:
    """Its last error, with `…` for what differs between actions: their values, ids and numbers."""
    error, own = _ATTEMPTS.sub("", record.reason), {record.key, record.scope}
    if len(record.payload) <= _MAX_PAYLOAD_BYTES:
        with suppress(BadInput):
            own.update(jsonvalue.texts_in(jsonvalue.loads(record.payload)))
    for value in sorted(own, key=lambda it: (-len(it), it)):
        if value and value in error:
            # Unless it is quoted, a payload's "no" may well be a word of the error.
            bare = value.isdigit() or value in (record.key, record.scope)
            error = re.sub((_BARE if bare else _QUOTED).format(re.escape(value)), "…", error)
    return _WORD.sub(
        lambda it: "…" if _VARIES.search(it[0]) and not _KEPT.fullmatch(it[0]) else it[0], error
    )


def cause_id(record: Record) -> str:
    return digest(record.type, error_of(record))[:8]


async def causes(search: Search, most: int = 0) -> tuple[list[Cause], bool]:
    """The causes with the most actions first, and whether more than the oldest `most` stalled."""
    found: dict[str, Cause] = {}
    query, cursor, read = Query(state=State.STALLED, oldest_first=True), "", 0
    while True:
        page = await search.find(query, cursor=cursor, limit=MAX_PAGE)
        for it in page.records:
            if (id := cause_id(it)) not in found:
                found[id] = Cause(id, it.type, error_of(it))
            found[id].actions[it.id] = Stall(it.since_ms, it.entries)
        cursor, read = page.cursor, read + MAX_PAGE
        if not cursor or 0 < most <= read:
            return sorted(found.values(), key=lambda it: -len(it.actions)), bool(cursor)
