"""The faults of a drill, and the means of injecting them into one send."""

import asyncio
import functools
import inspect
import socket
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from onceward.plugins import resources
from onceward.plugins.effects import Effect

STEP_FAULTS = {
    "crash-before-intent": "The process dies before the intent is stored.",
    "crash-before-send": "The process dies after the intent is stored, before the send.",
    "crash-after-send": "The process dies after the provider answered, before that is stored.",
    "crash-after-reply": "The process dies once the provider's answer is stored.",
    "request-lost": "The request never reaches the provider.",
    "reply-lost": "The provider answers, and the reply never arrives.",
    "read-reset": "Inside the effect, the connection is reset once the provider has applied it.",
    "read-timeout": "Inside the effect, a read times out once the provider has applied it.",
}
HTTP_FAULTS = {
    "error-before": "The request never reaches the provider, and the answer is a 500.",
    "error-after": "The provider applies the request, and the answer is a 500.",
    "odd-answer": "The request never reaches the provider, and the answer is a 200 with an error.",
}
ACTION_FAULTS = {
    "crash-before-receipt": "The process dies after the handler returned, before that is stored.",
    "crash-after-receipt": "The process dies after the ending is stored, before it is published.",
    "redelivery": "The event is delivered again after the action ended.",
}
CUTS: dict[str, type[OSError]] = {"read-reset": ConnectionResetError, "read-timeout": TimeoutError}


@dataclass(frozen=True)
class Fault:
    kind: str
    description: str
    step: str = ""
    arm: Callable[[], Any] | None = None
    """For a fault of the user's own: sets the provider or a proxy to spoil the next request."""
    write: int = 0
    """For an HTTP fault: which of the send's writes gets it, from 1."""

    @property
    def name(self) -> str:
        return f"{self.step}:{self.kind}" if self.step else self.kind


CLEAN = Fault("clean", "No fault. What the provider shows here is what once means.")


def faults_for(steps: Mapping[str, int], own: dict[str, Callable[[], Any]]) -> list[Fault]:
    """`steps` has the number of HTTP writes that each made without a fault."""
    faults = []
    for step, writes in steps.items():
        faults += [Fault(kind, text, step) for kind, text in STEP_FAULTS.items()]
        if writes:
            faults += [Fault(kind, text, step, write=writes) for kind, text in HTTP_FAULTS.items()]
        faults += [
            Fault(kind, "A fault of the test's own.", step, arm) for kind, arm in own.items()
        ]
    return faults + [Fault(kind, text) for kind, text in ACTION_FAULTS.items()]


Send = Callable[..., Any]
Tap = Callable[[Effect[Any, Any], Send, str, tuple[Any, ...]], Any]

tap: ContextVar[Tap | None] = ContextVar("tap", default=None)
"""While `tapped` lasts, each send of the current task goes through this function."""

_originals: dict[Effect[Any, Any], Send] = {}
_users: Counter[Effect[Any, Any]] = Counter()


@contextmanager
def tapped(effect: Effect[Any, Any]) -> Iterator[None]:
    """The runtime has no switch for faults, so the effect itself is wrapped for a while."""
    if effect not in _originals:
        _originals[effect] = effect._send
        effect._send = _wrap(effect, effect._send)
    _users[effect] += 1
    try:
        yield
    finally:
        _users[effect] -= 1
        if not _users[effect]:
            del _users[effect]
            effect._send = _originals.pop(effect)


def _wrap(effect: Effect[Any, Any], send: Send) -> Send:
    @functools.wraps(send)
    def through_tap(key: str, *arguments: Any) -> Any:
        current = tap.get()
        return current(effect, send, key, arguments) if current else send(key, *arguments)

    return through_tap


class Cut:
    """Awaits a send, and makes the first wait that ends after `applied()` fail with `error`.

    So the effect's own `except` clauses see the failure, as they would in production.
    """

    def __init__(
        self, send: Awaitable[Any], applied: Callable[[], Awaitable[bool]], error: OSError
    ) -> None:
        self._send = send
        self._applied = applied
        self._error: OSError | None = error

    def __await__(self) -> Generator[Any, None, Any]:
        inner = self._send.__await__()
        thrown: BaseException | None = None
        while True:
            try:
                waits_for = inner.throw(thrown) if thrown else inner.send(None)
            except StopIteration as end:
                return end.value
            thrown = None
            try:
                yield waits_for
                if self._error:
                    # In a task of its own, since the client may be inside a cancel scope here.
                    asking = asyncio.ensure_future(self._applied())
                    if (yield from asking.__await__()):
                        thrown, self._error = self._error, None
            except GeneratorExit:
                inner.close()
                raise
            except BaseException as error:
                thrown = error


@contextmanager
def cut_in_thread(applied: Callable[[], bool], error: OSError) -> Iterator[None]:
    """The same for a plain `def`: the first socket read that returns after `applied()` fails."""

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_return" and _reads_socket(called) and applied():
            raise error  # Python hands it to the reader, and switches this function off.

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)


def _reads_socket(called: Any) -> bool:
    owner = getattr(called, "__self__", None)
    if isinstance(owner, socket.socket):
        return called.__name__ in ("recv", "recv_into")
    return type(owner).__name__ == "_SSLSocket" and called.__name__ == "read"


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


MARK = "onceward-drill-odd-answer"
"""It is in the body of each fake answer, which shows if plugin code took that for a result."""


@dataclass(frozen=True)
class FakeAnswer:
    description: str
    status: int
    type: str = "application/json"
    body: str = f'{{"error": "{MARK}"}}'
    delivered: bool = False
    """The provider gets the request all the same."""


SERVER_ERROR = FakeAnswer("a 500", 500)
ERROR_IN_200 = FakeAnswer("a 200 whose body is an error", 200)
SIGN_IN_PAGE = FakeAnswer(
    "a 200 with a sign-in page", 200, "text/html", f"<form id={MARK}>Sign in</form>"
)
FAKE_ANSWERS = {
    "error-before": SERVER_ERROR,
    "error-after": FakeAnswer("a 500", 500, delivered=True),
    "odd-answer": ERROR_IN_200,
}


@dataclass
class Interceptor:
    """Counts requests, and gives `answer` to the one whose count is `number`."""

    answer: FakeAnswer | None = None
    number: int = 0
    writes_only: bool = False
    requests: int = 0
    parsed: bool = False
    """Whether the answer was read as JSON."""

    @property
    def injected(self) -> bool:
        return self.answer is not None and 0 < self.number <= self.requests

    def answer_for(self, request: Any) -> FakeAnswer | None:
        if self.writes_only and request.method in ("GET", "HEAD", "OPTIONS", "PROPFIND", "REPORT"):
            return None
        self.requests += 1
        return self.answer if self.requests == self.number else None

    def respond(self, answer: FakeAnswer, request: Any) -> Any:
        response = sys.modules[_library(request)].Response(
            answer.status, headers={"content-type": answer.type}, text=answer.body, request=request
        )
        parse = response.json

        def json(**options: Any) -> Any:
            self.parsed = True
            return parse(**options)

        response.json = json
        return response


_interceptor: ContextVar[Interceptor] = ContextVar("interceptor")


@contextmanager
def intercepted_by(interceptor: Interceptor) -> Iterator[None]:
    """Pass it what this task and its threads request through the resources' httpx clients."""
    for client in resources.opened.get({}).values():
        if _library(client) and hasattr(client, "send") and "send" not in vars(client):
            client.send = _watching(client.send)
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def _library(thing: object) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(thing).__mro__)
    return next((name for name in packages if name in ("httpx", "httpx2")), "")


def _watching(send: Any) -> Any:
    def blocking(request: Any, **options: Any) -> Any:
        interceptor = _interceptor.get(Interceptor())
        if (answer := interceptor.answer_for(request)) is None:
            return send(request, **options)
        if answer.delivered:
            send(request, **options).close()
        return interceptor.respond(answer, request)

    async def awaited(request: Any, **options: Any) -> Any:
        interceptor = _interceptor.get(Interceptor())
        if (answer := interceptor.answer_for(request)) is None:
            return await send(request, **options)
        if answer.delivered:
            await (await send(request, **options)).aclose()
        return interceptor.respond(answer, request)

    return awaited if inspect.iscoroutinefunction(send) else blocking
