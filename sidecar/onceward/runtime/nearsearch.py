"""What to offer when a search finds nothing. It asks only the caller's own `Search`.

Indexes hold digests of exact values. So the usual respellings are looked up in them, at any age,
and every other spelling is compared with the newest actions only.
"""

from msgspec import Struct

from onceward.core.identity import MAX_KEY_CHARS
from onceward.core.nearmiss import RESPELLINGS, alike, may_name
from onceward.core.record import Record
from onceward.runtime.search import Query, Search

_NAMES = ("text", "key", "scope", "correlation")
_MOST_OFFERED = 20


class Near(Struct):
    records: list[Record] = []
    filtered: bool = False
    """These have the very names that were given, and only the other terms keep them out."""
    tried: list[str] = []
    compared: int = 0
    """How many actions were read to compare them."""

    def account(self) -> str:
        tried = ", ".join(f"“{it}”" for it in self.tried)
        return (
            f"Looked up {tried}. Then compared the {self.compared:,} newest actions and those "
            "that need a person, in any case and without quotes, punctuation or invisible "
            "characters, and by the start of an id or an external key."
        )


async def near(search: Search, query: Query) -> Near | None:
    """None if the query has no name in it."""
    names: dict[str, str] = {it: text for it in _NAMES if (text := getattr(query, it))}
    if not names:
        return None
    tried: list[dict[str, str]] = []
    for respell in (str, *RESPELLINGS):
        spelled = {name: respell(text)[:MAX_KEY_CHARS] or text for name, text in names.items()}
        if spelled not in tried:
            tried.append(spelled)
            again = Query(**spelled)  # type: ignore[arg-type]
            if records := (await search.find(again, limit=_MOST_OFFERED)).records:
                return Near(records, filtered=spelled == names)

    def is_near(record: Record) -> bool:
        return all(
            may_name(text, record) if name == "text" else alike(text, getattr(record, name))
            for name, text in names.items()
        )

    compared: set[str] = set()
    found: dict[str, Record] = {}
    in_scope = [Query(scope=query.scope)] if query.scope and len(names) > 1 else []
    for among in (*in_scope, Query()):
        async for page in search.newest(among):
            compared.update(it.id for it in page.records)
            if len(found) < _MOST_OFFERED:
                found |= {it.id: it for it in page.records if is_near(it)}
    spellings = [*dict.fromkeys(text for it in tried for text in it.values())]
    return Near([*found.values()][:_MOST_OFFERED], tried=spellings, compared=len(compared))
