"""Odd HTTP answers, given to plugin code through the httpx clients that its resources opened."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from onceward.plugins import resources

MARK = "onceward-drill-odd-answer"
"""Is in the body of each."""


@dataclass(frozen=True)
class Answer:
    description: str
    status: int
    type: str = "application/json"
    body: str = f'{{"error": "{MARK}"}}'
    delivered: bool = False
    """The provider gets the request all the same."""


ERROR = Answer("a 500", 500)
ODD = Answer("a 200 whose body is an error", 200)
PAGE = Answer("a 200 with a sign-in page", 200, "text/html", f"<form id={MARK}>Sign in</form>")
IN_SEND = {
    "error-before": ERROR,
    "error-after": Answer("a 500", 500, delivered=True),
    "odd-answer": ODD,
}


@dataclass
class Spoiler:
    """Counts requests, and gives `answer` to the one whose count is `number`."""

    answer: Answer | None = None
    number: int = 0
    writes_only: bool = False
    requests: int = 0
    parsed: bool = False
    """Whether the answer was read as JSON."""

    @property
    def struck(self) -> bool:
        return self.answer is not None and 0 < self.number <= self.requests

    def answer_for(self, request: Any) -> Answer | None:
        if self.writes_only and request.method in ("GET", "HEAD", "OPTIONS", "PROPFIND", "REPORT"):
            return None
        self.requests += 1
        return self.answer if self.requests == self.number else None

    def respond(self, answer: Answer, request: Any) -> Any:
        response = sys.modules[_library(request)].Response(
            answer.status, headers={"content-type": answer.type}, text=answer.body, request=request
        )
        parse = response.json

        def json(**options: Any) -> Any:
            self.parsed = True
            return parse(**options)

        response.json = json
        return response


_spoiler: ContextVar[Spoiler] = ContextVar("spoiler")


@contextmanager
def spoiled_by(spoiler: Spoiler) -> Iterator[None]:
    """Show it the requests of the current task, and of the threads that the task starts."""
    for client in resources.opened.get({}).values():
        if _library(client) and hasattr(client, "send") and "send" not in vars(client):
            client.send = _watching(client.send)
    token = _spoiler.set(spoiler)
    try:
        yield
    finally:
        _spoiler.reset(token)


def _library(thing: object) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(thing).__mro__)
    return next((name for name in packages if name in ("httpx", "httpx2")), "")


def _watching(send: Any) -> Any:
    def blocking(request: Any, **options: Any) -> Any:
        spoiler = _spoiler.get(Spoiler())
        if (answer := spoiler.answer_for(request)) is None:
            return send(request, **options)
        if answer.delivered:
            send(request, **options).close()
        return spoiler.respond(answer, request)

    async def awaited(request: Any, **options: Any) -> Any:
        spoiler = _spoiler.get(Spoiler())
        if (answer := spoiler.answer_for(request)) is None:
            return await send(request, **options)
        if answer.delivered:
            await (await send(request, **options)).aclose()
        return spoiler.respond(answer, request)

    return awaited if inspect.iscoroutinefunction(send) else blocking
