"""Reading a provider's JSON: values by JSON Pointer (RFC 6901), and lists page by page.

Only a list that was read to its end proves absence. The declared way of paging may be wrong, so an
end is believed only if nothing else in the answer says that the list goes on.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, model_validator

from onceward_handlers.common.config import Closed
from onceward_handlers.common.template import Values
from onceward_handlers.common.web import MAX_PAGES

Query = TypeVar("Query")

MISSING = object()
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
# The usual names of members around a list, in lower case and with letters only.
_MORE = re.compile(
    r"(odata|has|is)?(more(results|items|records)?|truncated|incompleteresults|timedout"
    r"|next(page|records)?(cursor|token|marker|offset|ur[il]|link)?)"
)
_TOTAL = re.compile(r"total(count|size|results|items|elements)?|odatacount")
_MARK = re.compile(r"next|cursor|token|mark|after|offset|continu|lastevaluated")


def _pointer(text: str) -> str:
    if text and not text.startswith("/"):
        raise ValueError('give a JSON Pointer such as /data/id, or "" for the whole')
    return text


Pointer = Annotated[str, AfterValidator(_pointer)]


def at(document: Any, pointer: str) -> Any:
    for part in pointer.split("/")[1:]:
        name = part.replace("~1", "/").replace("~0", "~")
        if isinstance(document, list) and name.isdecimal() and int(name) < len(document):
            document = document[int(name)]
        elif isinstance(document, dict) and name in document:
            document = document[name]
        else:
            return MISSING
    return document


def pick(document: Any, places: Mapping[str, str]) -> dict[str, Any]:
    picked = {name: at(document, place) for name, place in places.items()}
    return {name: None if value is MISSING else value for name, value in picked.items()}


def holds(document: Any, places: Mapping[str, str]) -> bool:
    """Whether every place exists, and at least one has a value."""
    values = [at(document, place) for place in places.values()]
    return MISSING not in values and any(it not in (None, "") for it in values)


def normalized(text: str) -> str:
    """Providers trim text and change its case, and it is still what was sent."""
    return " ".join(text.casefold().split())


def alike(held: str, wanted: str) -> bool:
    held, wanted = normalized(held), normalized(wanted)
    if _NUMBER.fullmatch(held) and _NUMBER.fullmatch(wanted):
        return Decimal(held) == Decimal(wanted)
    return held == wanted


def has_key(document: Any, values: Values) -> bool:
    """Anywhere, and also in capitals or with the dashes of a UUID."""
    return values["key"] in json.dumps(document, default=str).lower().replace("-", "")


class Pages(Closed):
    by: Literal["none", "link_header", "link", "cursor", "number"]
    at: Pointer | None = None
    parameter: str | None = None
    first: int | None = None
    """It has no default: a guess of 1 would skip the first page of a list that starts at 0."""
    optional: bool = False
    """The provider leaves `at` out of its last page."""

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        return {"by": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        needed = {"at": ("link", "cursor"), "parameter": ("cursor", "number"), "first": ("number",)}
        for name, ways in needed.items():
            if (getattr(self, name) is None) == (self.by in ways):
                verb = "needs" if self.by in ways else "takes no"
                raise ValueError(f"paging by {self.by} {verb} `{name}`")
        if self.optional and self.at is None:
            raise ValueError(f"paging by {self.by} takes no `optional`")
        return self


class Page:
    def __init__(
        self, document: Any, items_at: str, link: str | None = None, total: str = ""
    ) -> None:
        """`link` and `total` are what the headers of an HTTP answer say."""
        self._document, self._link, self._stated_total = document, link, total
        items = at(document, items_at)
        if not isinstance(items, list | None):  # Go, for one, writes an empty list as null.
            raise ValueError(f"the answer has no list at {items_at!r}; correct lookup.items")
        self.items: list[Any] = items or []
        self._around = list(_members(self._document, items))

    def next_mark(self, pages: Pages, earlier: int) -> Any:
        """The number, cursor or link of the next page, or None, after so many earlier pages."""
        if pages.by == "number":
            return (pages.first or 0) + earlier + 1 if self.items or self._sign_of_more() else None
        if pages.by == "none":
            return None
        mark = self._link if pages.at is None else at(self._document, pages.at)
        if mark is MISSING and self._link:
            raise ValueError("the list has a next page; set lookup.pages to link_header")
        # On a later page the pointer has already led somewhere, so it is spelt right.
        if mark is MISSING and not earlier and not pages.optional and self._may_hide_a_mark():
            raise ValueError(
                f"the answer has nothing at {pages.at!r} and may have a next page; correct"
                " lookup.pages.at, or set optional: true beside it if the last page leaves it out"
            )
        return None if mark is MISSING or mark is False or mark == "" else mark

    def require_last(self, items_read: int) -> None:
        if sign := self._sign_of_more():
            raise ValueError(f"the list has a next page or is cut short ({sign}); see lookup.pages")
        if (total := self._total()) is not None and total > items_read:
            raise ValueError(f"the list has {total} items, but lookup.pages led to {items_read}")

    def _sign_of_more(self) -> str | None:
        if self._link:
            return "its Link header"
        return next((name for name, it in self._around if it and _is(_MORE, name)), None)

    def _total(self) -> int | None:
        totals = [it for name, it in self._around if _is(_TOTAL, name) and type(it) is int]
        if self._stated_total.isdecimal():
            totals.append(int(self._stated_total))
        return max(totals, default=None)

    def _may_hide_a_mark(self) -> bool:
        """Many providers leave the mark out of the last page, which looks like a wrong pointer."""
        if any(it and _MARK.search(_letters(name)) for name, it in self._around):
            return True
        says_no_more = any(it is False and _is(_MORE, name) for name, it in self._around)
        if not self.items or says_no_more or self._total() == len(self.items):
            return False
        return any(it and isinstance(it, str) for _, it in self._around)


def _members(value: Any, items: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in an answer, at any depth, but the list itself."""
    if value is items:
        return
    yield name, value
    if isinstance(value, dict):
        if value.get("rel") == "next":
            yield "next", value
        for inner, member in value.items():
            yield from _members(member, items, inner)
    elif isinstance(value, list):
        for member in value:
            yield from _members(member, items)


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _is(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(_letters(name)))


async def search(
    pages: Pages,
    query: Query,
    first: Page,
    read: Callable[[Query], Awaitable[Page]],
    follow: Callable[[Query, Any], Query],
    matches: Callable[[Any], bool],
) -> tuple[list[Any], list[Page]]:
    """The matching items, and the pages that were read. Raises if it cannot prove an empty result.

    `first` is the answer to `query`. `follow` makes the next query from the last one and a mark.
    """
    seen, queries = [first], [query]

    def found() -> list[Any]:
        """An item that an insertion has pushed onto the next page counts once."""
        items: list[Any] = []
        for page in seen:
            items += [it for it in page.items if matches(it) and it not in items]
        return items

    try:
        while (mark := seen[-1].next_mark(pages, len(seen) - 1)) is not None:
            if len(seen) == MAX_PAGES:
                raise ValueError(f"the list has more than {MAX_PAGES} pages; narrow its query")
            queries.append(follow(queries[-1], mark))
            seen.append(await read(queries[-1]))
        seen[-1].require_last(sum(len(page.items) for page in seen))
    except ValueError:
        if not found():  # A match needs no end of the list.
            raise
    if not found():
        # A deletion during the reading moves an item onto a page that was already read. Reading
        # backwards meets every item that moves that way.
        seen += [await read(it) for it in reversed(queries[:-1])]
    return found(), seen
