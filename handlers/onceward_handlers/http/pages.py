"""One page of a provider's list, and whether it is the last.

Only a list that was read to its end proves absence. The declared way of paging may be wrong, so an
end is believed only if nothing else in the answer says that the list goes on.
"""

import re
from collections.abc import Iterator
from typing import Any

import httpx2

from onceward_handlers.common.web import Answer
from onceward_handlers.http.config import Pages
from onceward_handlers.http.pointers import MISSING, at

# The usual names of members around a list, in lower case and with letters only.
_MORE = re.compile(
    r"(odata|has|is)?(more(results|items|records)?|truncated|incompleteresults|timedout"
    r"|next(page|records)?(cursor|token|marker|offset|ur[il]|link)?)"
)
_TOTAL = re.compile(r"total(count|size|results|items|elements)?|odatacount")
_MARK = re.compile(r"next|cursor|token|mark|after|offset|continu|lastevaluated")


class Page:
    def __init__(self, answer: Answer, items_at: str) -> None:
        self._answer, self._document = answer, answer.expect(200).json()
        answer.require_no_failure()
        self.url = answer.url
        items = at(self._document, items_at)
        if not isinstance(items, list | None):  # Go, for one, writes an empty list as null.
            raise ValueError(f"the answer has no list at {items_at!r}; correct lookup.items")
        self.items: list[Any] = items or []
        self._around = list(_members(self._document, items))

    def following(self, pages: Pages, is_first: bool) -> httpx2.URL | None:
        url, parameter = self.url, pages.parameter or ""
        if pages.by == "number":
            goes_on = self.items or self._sign_of_more()
            return (
                url.copy_set_param(parameter, int(url.params[parameter]) + 1) if goes_on else None
            )
        if pages.by == "none":
            return None
        mark = self._answer.next_link if pages.at is None else at(self._document, pages.at)
        if mark is MISSING and self._answer.next_link:
            raise ValueError("the list has a next page; set lookup.pages to link_header")
        # On a later page the pointer has already led somewhere, so it is spelt right.
        if mark is MISSING and is_first and not pages.optional and self._may_hide_a_mark():
            raise ValueError(
                f"the answer has nothing at {pages.at!r} and may have a next page; correct"
                " lookup.pages.at, or set optional: true beside it if the last page leaves it out"
            )
        if mark is MISSING or mark is None or mark is False or mark == "":
            return None
        return url.copy_set_param(parameter, str(mark)) if pages.by == "cursor" else url.join(mark)

    def require_last(self, items_read: int) -> None:
        if sign := self._sign_of_more():
            raise ValueError(f"the list has a next page or is cut short ({sign}); see lookup.pages")
        if (total := self._total()) is not None and total > items_read:
            raise ValueError(f"the list has {total} items, but lookup.pages led to {items_read}")

    def _sign_of_more(self) -> str | None:
        if self._answer.next_link:
            return "its Link header"
        return next((name for name, it in self._around if it and _is(_MORE, name)), None)

    def _total(self) -> int | None:
        totals = [it for name, it in self._around if _is(_TOTAL, name) and type(it) is int]
        if (header := self._answer.headers.get("x-total-count", "")).isdecimal():
            totals.append(int(header))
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
