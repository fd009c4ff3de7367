"""Making a declared REST call, and finding it again."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlencode

import httpx2

from onceward import Context, Handler, effect
from onceward_handlers.common import template
from onceward_handlers.common.actions import Payload, cap
from onceward_handlers.common.config import by_provider
from onceward_handlers.common.lists import (
    MISSING,
    Page,
    alike,
    at,
    has_key,
    holds,
    normalized,
    pick,
    search,
)
from onceward_handlers.common.outcomes import Ambiguous
from onceward_handlers.common.template import Values, as_text, fill_text, names_in
from onceward_handlers.common.web import FORM, JSON, Answer, Web, to_json
from onceward_handlers.http.config import Call, Lookup, Provider, Request

Read = Callable[[httpx2.URL], Awaitable[Answer]]

_DIFFERS = "an item holds the external key, but differs from lookup.equals or lookup.contains"


def build(section: Any) -> Iterator[Handler]:
    for name, provider in by_provider(Provider, section).items():
        web = Web(provider, min(it.timeout for it in provider.actions.values()), provider.auth)
        for type, call in provider.actions.items():
            for request in filter(None, (call.request, call.lookup)):
                request.headers = (
                    {"accept": "application/json"} | provider.headers | request.headers
                )
            yield _declare(type, call, name, web)


def _declare(type: str, call: Call, provider: str, web: Web) -> Handler:
    lookup = call.lookup

    @effect(name="request", provider=provider, **call.terms())
    @call.takes_payload
    async def send(key: str, payload: Payload) -> Payload | None:
        values = template.values_of(payload, key)
        answer = await web.write(call.request.method, *_fill(call.request, values, web))
        return _result(answer, call)

    if lookup:

        @send.lookup(proves_absence=lookup.proves_absence)
        async def look_up(key: str, payload: Payload) -> list[Payload]:
            values = template.values_of(payload, key)
            url, headers, body = _fill(lookup, values, web)
            read = partial(web.read, lookup.method, headers=headers, body=body)
            return [pick(it, lookup.result) for it in await find(lookup, values, url, read)]

    # What cannot be looked up must not be sent, so both paths are tried before the intent.
    paths = [it.path for it in (call.request, lookup) if it]

    async def run(ctx: Context, payload: Payload) -> Payload | None:
        for path in paths:
            template.fill_path(path, template.values_of(payload, "key"))
        return await ctx.perform(send, payload)

    cap(send, call.budgets, call.fields)
    has_payload_in_path = set(template.names_in(paths)) - {"key"}
    return call.declare(type, run if has_payload_in_path else send.as_handler(), uses=[web.client])


def _result(answer: Answer, call: Call) -> Payload:
    """A status of success is no proof until the body has the declared shape."""
    answer.require_applied(call.statuses)
    if call.applied_if:
        if any(at(answer.json(), place) != it for place, it in call.applied_if.items()):
            raise Ambiguous(f"applied_if does not hold for {answer}")
        return pick(answer.json(), call.result)
    if answer.status not in call.statuses:
        answer.require_no_failure()
    try:
        document, flaw = answer.json() if call.result else None, ""
    except ValueError as error:
        document, flaw = None, f" ({error})"
    # Another status that is declared as applied, such as 409 for "exists", has no result to give.
    if call.result and answer.status < 300 and not holds(document, call.result):
        # The body is not quoted, since that of a success may hold a secret.
        places = ", ".join(call.result.values())
        raise Ambiguous(f"HTTP {answer.status} lacks the declared result at {places}{flaw}")
    return pick(document, call.result)


def _fill(
    request: Request, values: template.Values, web: Web
) -> tuple[httpx2.URL, dict[str, str], bytes]:
    url = web.at(
        template.fill_path(request.path, values), template.fill_pairs(request.query, values)
    )
    headers = template.fill_pairs(request.headers, values)
    if request.form is not None:
        return url, FORM | headers, urlencode(template.fill_pairs(request.form, values)).encode()
    if request.body is not None:
        return url, JSON | headers, to_json(template.fill_json(request.body, values))
    return url, headers, b""


async def find(lookup: Lookup, values: Values, url: httpx2.URL, read: Read) -> list[Any]:
    """Whatever is neither a match nor a proof of absence raises."""
    pages = lookup.pages
    if pages and pages.by == "number":
        url = url.copy_set_param(pages.parameter or "", pages.first)
    answer = await read(url)
    if answer.status in lookup.absent:
        return []
    if pages is None or lookup.items is None:
        return _the_object(answer.expect(200), lookup, values)

    items_at, parameter = lookup.items, pages.parameter

    async def read_page(url: httpx2.URL) -> Page:
        return _page(await read(url), items_at)

    def follow(url: httpx2.URL, mark: Any) -> httpx2.URL:
        return url.copy_set_param(parameter, str(mark)) if parameter else url.join(mark)

    first = _page(answer, items_at)
    found, seen = await search(
        pages, url, first, read_page, follow, lambda it: _matches(it, lookup, values)
    )
    if not found and any(has_key(page.items, values) for page in seen):
        raise ValueError(_DIFFERS)
    return found


def _page(answer: Answer, items_at: str) -> Page:
    document, total = answer.expect(200).json(), answer.headers.get("x-total-count", "")
    answer.require_no_failure()
    return Page(document, items_at, answer.next_link, total)


def _the_object(answer: Answer, lookup: Lookup, values: Values) -> list[Any]:
    document = answer.json()
    if not (document and isinstance(document, dict)):
        raise ValueError("the answer is not the one object; for a list, set lookup.items")
    compares = lookup.equals or lookup.contains
    matches = _matches(document, lookup, values)
    if not (compares and matches):
        answer.require_no_failure()
    if not matches:
        if "key" in names_in(lookup.path) or has_key(document, values):
            raise ValueError(_DIFFERS)
        return []
    if not (compares or holds(document, lookup.result) or has_key(document, values)):
        raise ValueError("the answer holds neither the external key nor lookup.result")
    return [document]


def _matches(item: Any, lookup: Lookup, values: Values) -> bool:
    def held(place: str) -> str:
        value = at(item, place)
        if value is MISSING and not lookup.sparse:  # A misspelt field must not read as no match.
            raise ValueError(f"an item has nothing at {place!r}; correct it, or set sparse: true")
        return "" if value is MISSING else as_text(value)

    def wanted(template: str) -> str:
        return fill_text(template, values)

    return all(alike(held(place), wanted(it)) for place, it in lookup.equals.items()) and all(
        normalized(wanted(it)) in normalized(held(place)) for place, it in lookup.contains.items()
    )
