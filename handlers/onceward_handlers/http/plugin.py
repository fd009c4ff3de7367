"""Making a declared REST call, and finding it again."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

import httpx2

from onceward import Context, Handler, effect
from onceward_handlers.common import template
from onceward_handlers.common.actions import Payload
from onceward_handlers.common.config import by_provider
from onceward_handlers.common.outcomes import Ambiguous
from onceward_handlers.common.web import FORM, JSON, MAX_PAGES, Answer, Web, to_json
from onceward_handlers.http.config import Call, Lookup, Pages, Provider, Request

_MISSING = object()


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
    async def send(key: str, payload: Payload) -> Payload | None:
        values = template.values_of(payload, key)
        answer = await web.write(call.request.method, *_fill(call.request, values, web))
        answer.require_applied(call.statuses)
        if any(_at(answer.json(), place) != it for place, it in call.applied_if.items()):
            raise Ambiguous(f"applied_if does not hold for {answer}")
        try:
            return _pick(answer.json() if call.result else None, call.result)
        except ValueError:  # The status has proved the send, with or without a readable body.
            return dict.fromkeys(call.result)

    if lookup:

        @send.lookup(proves_absence=lookup.proves_absence)
        async def find(key: str, payload: Payload) -> list[Payload]:
            values = template.values_of(payload, key)
            return [_pick(it, lookup.result) for it in await _find(lookup, values, web)]

    async def run(ctx: Context, payload: Payload) -> Payload | None:
        # What cannot be looked up must not be sent, so both paths are tried before the intent.
        for request in filter(None, (call.request, lookup)):
            template.fill_path(request.path, template.values_of(payload, "key"))
        return await ctx.perform(send, payload)

    return call.declare(type, run, uses=[web.client])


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


async def _find(lookup: Lookup, values: template.Values, web: Web) -> list[Any]:
    url, headers, body = _fill(lookup, values, web)
    pages, found = lookup.pages, []
    if pages and pages.by == "number":
        url = url.copy_set_param(pages.parameter or "", pages.first)
    for number in range(MAX_PAGES):
        answer = await web.read(lookup.method, url, headers, body)
        if answer.status in lookup.absent and number == 0:
            return []
        document = answer.expect(200).json()
        if lookup.items is None and not (document and isinstance(document, dict)):
            raise ValueError("the answer is not the one object; for a list, set lookup.items")
        items = [document] if lookup.items is None else _at(document, lookup.items)
        if not isinstance(items, list):
            raise ValueError(f"the answer has no list at {lookup.items!r}; correct lookup.items")
        found += [item for item in items if _matches(item, lookup, values)]
        following = _next_page(pages, answer, document, items) if pages else None
        if following is None:
            return found
        url = following
    raise ValueError(f"the list has more than {MAX_PAGES} pages; narrow the lookup's query")


def _next_page(pages: Pages, answer: Answer, document: Any, items: list[Any]) -> httpx2.URL | None:
    url, parameter = answer.url, pages.parameter or ""
    if pages.by == "number":
        return url.copy_set_param(parameter, int(url.params[parameter]) + 1) if items else None
    mark = answer.next_link if pages.at is None else _at(document, pages.at)
    if answer.next_link and (pages.by == "none" or mark is _MISSING):
        raise ValueError("the list has a next page; set lookup.pages to link_header")
    if mark is _MISSING or mark is None or mark == "":
        return None
    return url.copy_set_param(parameter, str(mark)) if pages.by == "cursor" else url.join(mark)


def _matches(item: Any, lookup: Lookup, values: template.Values) -> bool:
    def held(place: str) -> str:
        value = _at(item, place)
        if value is _MISSING and not lookup.sparse:  # A misspelt field must not read as no match.
            raise ValueError(f"an item has nothing at {place!r}; correct it, or set sparse: true")
        return "" if value is _MISSING else template.as_text(value)

    fill = template.fill_text
    return all(held(at) == fill(it, values) for at, it in lookup.equals.items()) and all(
        fill(it, values) in held(at) for at, it in lookup.contains.items()
    )


def _pick(document: Any, places: Mapping[str, str]) -> Payload:
    picked = {name: _at(document, place) for name, place in places.items()}
    return {name: None if value is _MISSING else value for name, value in picked.items()}


def _at(document: Any, pointer: str) -> Any:
    """Follow a JSON Pointer (RFC 6901)."""
    for part in pointer.split("/")[1:]:
        name = part.replace("~1", "/").replace("~0", "~")
        if isinstance(document, list) and name.isdecimal() and int(name) < len(document):
            document = document[int(name)]
        elif isinstance(document, dict) and name in document:
            document = document[name]
        else:
            return _MISSING
    return document
