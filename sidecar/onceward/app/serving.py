"""What the HTTP servers share: the listener, and bounds on the time, files and bytes of clients.

At any moment either the server works on a connection's request, or it waits for the client: to
send a head, to send a body, or to read. Each such wait has a deadline. When there are too many
connections, or those that it waits for hold too many bytes, the one that it has waited for longest
is dropped. Requests at work are never dropped. They are limited to fewer than the connections, so
a new connection always finds room, and a probe is always answered.
"""

import asyncio
import math
import os
import socket
from functools import partial
from typing import Any, Literal

import h11
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from onceward.errors import BadInput, SetupError

Wait = Literal["head", "body", "read"]

BODY_TIMEOUT_S = 30
DEADLINES_S: dict[Wait, float] = {"head": 10, "body": BODY_TIMEOUT_S + 5, "read": 30}
"""A route that reads the body answers 408 before that deadline."""
MAX_HELD_BYTES = 32 * 2**20

_MAX_REQUEST_BYTES = 512 * 1024
"""No route keeps more of a request."""
_PAUSE_AT_BYTES = 8 * 1024
_SHORT_REQUESTS = 250


class Limits:
    """What the connections of one server share. It leaves files for the store and providers."""

    def __init__(self, max_waiters: int) -> None:
        files = os.sysconf("SC_OPEN_MAX")
        self.max_waiters = min(max_waiters, files * 2 // 5)
        self.max_requests = min(max_waiters + _SHORT_REQUESTS, files // 2)
        self.max_connections = self.max_requests * 6 // 5
        self.at_work: set[Connection] = set()
        self.awaited: dict[Connection, int] = {}
        """The bytes that each holds, with the longest wait first."""

    def max_at_work(self, path: str) -> float:
        """Liveness is answered at once. The other two can wait seconds for the store."""
        if path == "/healthz":
            return math.inf
        return self.max_connections if path in ("/readyz", "/metrics") else self.max_requests

    def make_room(self, spared: "Connection") -> None:
        awaited = self.awaited
        room = max(self.max_connections - len(self.at_work), self.max_requests // 10, 1)
        while len(awaited) > room:
            next(it for it in awaited if it is not spared).drop()
        while sum(awaited.values()) - awaited[spared] > MAX_HELD_BYTES:
            next(it for it, held in awaited.items() if held and it is not spared).drop()


class Connection(H11Protocol):
    """A route can end its connection at once with `request.state.drop()`."""

    def __init__(self, limits: Limits, **given: Any) -> None:
        super().__init__(**given)
        self.app_state = {"drop": self.drop}
        self._limits = limits
        self._app, self.app = self.app, self._serve
        self._wait: Wait | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._received = 0
        self._gone = False

    def drop(self) -> None:
        self._leave()
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.abort()  # `close` would wait until the client has read everything.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(_PAUSE_AT_BYTES)
        self._review()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._leave()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        self._review()

    def on_response_complete(self) -> None:
        self._received = 0
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._review()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        limits, app = self._limits, self._app
        others = len(limits.at_work) - (self in limits.at_work)
        if others >= limits.max_at_work(scope["path"]):
            limits.at_work.discard(self)  # Or it would count against the rest of a burst.
            app = _overloaded(others)
        await app(scope, receive, send)

    def _waits_for(self) -> Wait | None:
        if self.flow.write_paused:
            return "read"
        if not self.cycle or self.cycle.response_complete:
            return "head"
        return "body" if self.conn.their_state is h11.SEND_BODY else None

    def _review(self) -> None:
        if self._gone:
            return
        wait, limits = self._waits_for(), self._limits
        if wait != self._wait:
            self._unlist()
            self._wait = wait
            if wait:
                self._deadline = self.loop.call_later(DEADLINES_S[wait], self.drop)
            else:
                limits.at_work.add(self)
        if wait:
            unsent = self.transport.get_write_buffer_size() if wait == "read" else 0
            limits.awaited[self] = min(self._received, _MAX_REQUEST_BYTES) + unsent
            limits.make_room(self)

    def _unlist(self) -> None:
        self._limits.at_work.discard(self)
        self._limits.awaited.pop(self, None)
        if self._deadline:
            self._deadline.cancel()

    def _leave(self) -> None:
        self._gone = True
        self._unlist()
        self.app_state.clear()  # Without these cycles, its buffers are freed at once.
        self.app = self._app


def _overloaded(requests: int) -> JSONResponse:
    problem = {
        "type": "about:blank",
        "title": "Too Many Requests",
        "status": 429,
        "detail": f"{requests} requests are open; nothing was done, so send it again later",
        "code": "overloaded",
    }
    return JSONResponse(problem, 429, {"retry-after": "1"}, "application/problem+json")


_MAX_HEADER_BYTES = 64 * 1024
_SEND_BUFFER_BYTES = 64 * 1024

STATUSES = {
    "bad_request": 400,
    "not_cloudevent": 400,
    "unauthorized": 403,
    "not_found": 404,
    "unknown_type": 404,
    "too_slow": 408,
    "conflict": 409,
    "refused": 409,
    "too_large": 413,
    "not_json": 415,
}
"""By the code of a `BadInput`."""


def listen(address: tuple[str, int], flag: str = "--http") -> socket.socket:
    """`::` is every address of both families, or of IPv4 where the kernel has no IPv6."""
    host, port = address
    both = host == "::" and socket.has_dualstack_ipv6()
    if host == "::" and not both:
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another {flag}"
        ) from None
    # Inherited by each connection. A head and a body sent apart would else wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel would else keep megabytes for each slow reader, which count as the container's.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


def config_of(app: ASGIApp, limits: Limits) -> uvicorn.Config:
    protocol: Any = partial(Connection, limits)
    return uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        interface="asgi3",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        http=protocol,
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
        timeout_graceful_shutdown=5,
    )


async def read_within(request: Request, max_bytes: int, too_large: str) -> bytes:
    """The body, if it is no larger and comes in time."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise BadInput("too_large", too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise BadInput("too_large", too_large)
    except TimeoutError:
        raise BadInput("too_slow", f"send the whole body within {BODY_TIMEOUT_S} s") from None
    return bytes(body)
