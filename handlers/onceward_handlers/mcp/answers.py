"""What a tool's answer proves, to a write and to a lookup."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from onceward import NotApplied, Rejected
from onceward_handlers.common.lists import MISSING, Page, Pages, alike, at, has_key, search
from onceward_handlers.common.outcomes import Ambiguous, reports_failure
from onceward_handlers.common.template import Values, as_text, fill_json, fill_text, names_in
from onceward_handlers.common.web import excerpt, to_json
from onceward_handlers.mcp.config import Lookup, Write
from onceward_handlers.mcp.link import Json

_MAX_RESULT_BYTES = 128 * 1024
_SOUNDS_WRONG = re.compile(
    r"\W*(\w+ ){0,2}(\w*(error|exception|failed|failure)|denied|not found)\b"
    r"|\W*(\d+ )?(cannot|could not|unable to|invalid|unauthori[sz]ed|forbidden|rate limit\w*)\b",
    re.I,
)
"""Many servers report a failure in the first words of an ordinary result."""
_SOUNDS_EMPTY = re.compile(r"\W*(no|none|nothing|(found )?0)\b|.*\bnot found", re.I)


class ToolAnswer:
    def __init__(self, result: Json) -> None:
        self._content = result["content"]
        texts = [it["text"] for it in self._content if it["type"] == "text"]
        structured = result.get("structuredContent")
        self.text = "\n".join(texts) if texts or structured is None else as_text(structured)
        self.is_error = bool(result.get("isError"))
        self.documents = [] if structured is None else [structured]
        """Its structured content, and its text if that is JSON."""
        with suppress(ValueError, RecursionError):
            parsed = [json.loads(it, parse_float=Decimal, parse_constant=str) for it in texts]
            if parsed and all(isinstance(it, dict | list) for it in parsed):
                self.documents.append(parsed[0] if len(parsed) == 1 else parsed)
                texts = []
        self.sounds_wrong = any(map(reports_failure, self.documents)) or any(
            _SOUNDS_WRONG.match(it[:200]) for it in texts[:1]
        )

    def __str__(self) -> str:
        return excerpt(self.text)

    def result(self, write: Write, values: Values) -> Any:
        """Raises unless it shows that the write was applied."""

        def says(pattern: str | None) -> bool:
            return pattern is not None and bool(_filled(pattern, values).search(self.text))

        rejected, refused = says(write.rejected_if), says(write.not_applied_if)
        applied = not self.sounds_wrong if write.applied_if is None else says(write.applied_if)
        # A success may quote the words of a refusal, so they prove one only in an error.
        is_error = self.is_error or not (applied or write.applied_if is None)
        if is_error and (rejected or refused):
            raise (Rejected if rejected else NotApplied)(str(self))
        if is_error or not applied or (write.applied_if is None and (rejected or refused)):
            raise Ambiguous(f"the tool answered: {self}")
        if any(it["type"] != "text" for it in self._content):
            return _storable(self._content)
        return _storable(self.documents[0] if self.documents else self.text)

    def page(self, items: str) -> Page:
        if self.is_error or self.sounds_wrong:
            raise Ambiguous(f"the lookup's tool answered: {self}")
        for document in self.documents:
            if isinstance(at(document, items), list | None):
                return Page(document, items)
        raise ValueError(f"the answer has no list at {items!r}; correct lookup.items")


async def find(
    write: Write, values: Values, ask: Callable[[Json], Awaitable[ToolAnswer]]
) -> list[Any]:
    """Whatever is neither a match nor a proof of absence raises."""
    lookup = write.lookup
    assert lookup
    if unset := [it for it in names_in(lookup.model_dump()) if it not in values]:
        raise ValueError(f"the lookup uses ${{{unset[0]}}}, which this action does not have")
    pages, arguments = lookup.pages or Pages(by="none"), fill_json(lookup.arguments, values)

    def follow(arguments: Json, mark: Any) -> Json:
        return arguments | {pages.parameter or "": mark}

    if pages.by == "number":
        arguments = follow(arguments, pages.first)
    answer = await ask(arguments)
    if lookup.absent is not None and _filled(lookup.absent, values).fullmatch(answer.text.strip()):
        return []
    if (items_at := lookup.items) is None:
        return _in_text(answer, lookup, values)

    async def read(arguments: Json) -> Page:
        return (await ask(arguments)).page(items_at)

    first = answer.page(items_at)
    found, _ = await search(
        pages, arguments, first, read, follow, lambda it: _matches(it, write, values)
    )
    if first.items and not (found or lookup.pages):
        raise ValueError(
            "the list holds only other items, and may be cut short; declare lookup.pages, as "
            "`none` if the tool always lists every match"
        )
    return list(map(_storable, found))


def _in_text(answer: ToolAnswer, lookup: Lookup, values: Values) -> list[Any]:
    found = [it[0] for it in _filled(lookup.found or "", values).finditer(answer.text)]
    # "No match for A-1" holds the key too.
    is_odd = _SOUNDS_EMPTY.match(answer.text[:300]) if found else lookup.absent is not None
    if answer.is_error or answer.sounds_wrong or is_odd:
        raise Ambiguous(f"the answer fits neither lookup.found nor lookup.absent: {answer}")
    return list(map(_storable, found))


def _matches(item: Any, write: Write, values: Values) -> bool:
    """A tool may search loosely, or ignore its filter, so each item must name the action."""
    lookup = write.lookup
    assert lookup
    if write.carries_key and not lookup.equals:
        if reports_failure(item):  # It may quote what was asked for.
            raise ValueError("an item of the list reports an error")
        return has_key(item, values)
    pairs = []
    for place, template in (lookup.equals or _by_name(item, write, lookup)).items():
        if (held := at(item, place)) is MISSING:
            raise ValueError(f"an item has nothing at {place!r}; say where with lookup.equals")
        pairs.append((as_text(held), fill_text(template, values)))
    if all(held == wanted for held, wanted in pairs):
        return True
    # "a-1" may be our "A-1" as the provider keeps it, or the key of another action.
    if all(alike(*it) for it in pairs) or (write.carries_key and has_key(item, values)):
        raise ValueError("an item is nearly a match, but is spelled differently")
    return False


def _by_name(item: Any, write: Write, lookup: Lookup) -> dict[str, str]:
    """Each field of the key and scope, under its own name or that of the lookup's argument."""
    places = {}
    for field in write.key + write.scope:
        template = f"${{data.{field}}}"
        filters = [name for name, it in lookup.arguments.items() if it == template]
        held = [name for name in (field, *filters) if at(item, f"/{name}") is not MISSING]
        if held or not filters or field in write.key:
            places[f"/{held[0] if held else field}"] = template
    return places


def _filled(pattern: str, values: Values) -> re.Pattern[str]:
    """A value stands for itself, and for no part of a longer name."""
    escaped = {name: re.escape(as_text(values.get(name))) for name in names_in(pattern)}
    whole = {name: rf"(?<![\w-]){it}(?![\w-]|\.\w)" for name, it in escaped.items()}
    return re.compile(fill_text(pattern, whole))


def _storable(result: Any) -> Any:
    size = len(to_json(result))
    return result if size <= _MAX_RESULT_BYTES else f"(a result of {size} bytes, too large to keep)"
