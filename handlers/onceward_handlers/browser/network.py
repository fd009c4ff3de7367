"""Chromium has no network. The sidecar makes each request for it, or refuses it.

Playwright's routes alone cannot keep a write in. They see no redirect, no shared worker and nothing
that a page sends as it is left, and Chromium sends a request that they hold once its page closes.
It also repeats a POST whose connection is reset.
"""

import asyncio
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx2
from playwright.async_api import Browser, CDPSession, Error, Request, Route

from onceward_handlers.browser.config import Site
from onceward_handlers.common.web import Answer, Cached, Web

OFFLINE = ("--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server")
"""Chromium's flags. The rule covers IP addresses too."""
READS = ("GET", "HEAD")
FAILURE = "x-onceward-failure"
"""The header that says why a read was answered here, and not by the site."""
STALE = "x-onceward-stale"
"""The header that says why an answer is a cache's copy, which a history cannot rely on."""

_OF_THE_CONNECTION = ("connection", "content-encoding", "content-length", "transfer-encoding")
_ASSET = re.compile(r"image/|font/|text/css|\w+/(x-)?(font|wasm)", re.IGNORECASE)
"""These are meant to be cached, and prove nothing."""
_SCRIPT = re.compile(r"\w+/(x-)?javascript", re.IGNORECASE)
"""So is this, but only if the page runs it. Some sites label their JSON so."""


class Network:
    """List `clients` in the `uses=` of whatever calls this."""

    def __init__(self, site: Site) -> None:
        self._timeout = site.shortest_timeout
        others = [site.model_copy(update={"url": url}) for url in site.also_load_from]
        self._webs = [Web(it, self._timeout / 4) for it in (site, *others)]
        self.site = self._webs[0]
        self.clients = [web.client for web in self._webs]

    def reaches(self, url: httpx2.URL) -> bool:
        return any(web.owns(url) for web in self._webs)

    async def write(self, request: Request) -> Answer:
        url, headers = httpx2.URL(request.url), _end_to_end(await request.all_headers())
        body = request.post_data_buffer or b""
        return await self._web_of(url).write(request.method, url, headers, body)

    async def serve_reads(self, browser: Browser) -> CDPSession:
        """Answer what the routes let through, and what they never saw."""
        devtools = await browser.new_browser_cdp_session()

        async def paused(event: dict[str, Any]) -> None:
            request, which = event["request"], {"requestId": event["requestId"]}
            with suppress(Error):  # Its page, or the browser, has been closed.
                if request["method"] not in READS:
                    await devtools.send("Fetch.failRequest", which | {"errorReason": "Aborted"})
                elif answer := await self._read(request, event["resourceType"]):
                    await devtools.send("Fetch.fulfillRequest", which | answer)
                else:
                    await devtools.send("Fetch.failRequest", which | {"errorReason": "Failed"})

        devtools.on("Fetch.requestPaused", paused)
        await devtools.send("Fetch.enable", {"patterns": [{"urlPattern": "http*"}]})
        return devtools

    async def _read(self, request: dict[str, Any], kind: str) -> dict[str, Any] | None:
        try:
            url, headers = httpx2.URL(request["url"]), _end_to_end(request["headers"])
            async with asyncio.timeout(self._timeout):  # A stream of events never ends.
                web, notes = self._web_of(url), []
                cacheable = _SCRIPT if kind == "Script" else _ASSET
                try:
                    answer = await web.read(request["method"], url, headers, may_be_old=cacheable)
                except Cached as error:  # It will do for a form.
                    notes = [(STALE, str(error))]
                    answer = await web.write(request["method"], url, headers, b"")
            return _response(answer.status, _headers_of(answer) + notes, answer.body)
        except Exception as error:
            if kind != "Document":  # A script could show a made-up answer as an empty list.
                return None
            cause = " ".join(str(error).split()) or type(error).__name__
            # A site that sends an account elsewhere to log in has refused it.
            status = 403 if isinstance(error, PermissionError) else 502
            return _response(status, [(FAILURE, cause), ("content-type", "text/plain")], b"-")

    def _web_of(self, url: httpx2.URL) -> Web:
        for web in self._webs:
            if web.owns(url):
                return web
        raise PermissionError(f"{url.netloc.decode()} is not in also_load_from")


async def show(route: Route, answer: Answer) -> None:
    """Give a page the answer to its write."""
    headers: dict[str, str] = {}
    for name, value in _headers_of(answer):
        joint = "\n" if name == "set-cookie" else ", "
        headers[name] = f"{headers[name]}{joint}{value}" if name in headers else value
    await route.fulfill(status=answer.status, headers=headers, body=answer.body)


def _end_to_end(headers: Mapping[str, str]) -> httpx2.Headers:
    kept = {name: it for name, it in headers.items() if name.lower() not in _OF_THE_CONNECTION}
    return httpx2.Headers(kept, encoding="utf-8")  # A script can set a cookie that is not ASCII.


def _headers_of(answer: Answer) -> list[tuple[str, str]]:
    return [it for it in answer.headers.multi_items() if it[0] not in _OF_THE_CONNECTION]


def _response(status: int, headers: list[tuple[str, str]], body: bytes) -> dict[str, Any]:
    return {
        "responseCode": status,
        "responsePhrase": "-",  # Chromium refuses a status for which it knows none.
        "responseHeaders": [{"name": name, "value": value} for name, value in headers],
        "body": b64encode(body).decode(),
    }
