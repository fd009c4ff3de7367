"""Requests to an ASGI application in another thread, with no socket.

`Http` and `AsyncHttp` stand in for httpx2's clients, with the methods that `Client` uses. A request
crosses to the application's thread once, and its whole answer crosses back once. Only the stream of
changes is handed over piece by piece.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote, urlsplit

import httpx2
from starlette.types import ASGIApp, Message

from onceward.app.portal import Closed, Portal

T = TypeVar("T")

_END: Message = {"type": "end"}


class Server(Protocol):
    def _is_open(self) -> bool: ...

    def _serving(self) -> tuple[Portal, ASGIApp]: ...

    def _awaiting(self, body: bytes) -> AbstractContextManager[None]:
        """Surrounds a request that the running event loop waits for."""


class _Exchange(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """One request. `whole`, `start` and the private coroutines run on the application's loop."""

    def __init__(
        self,
        server: Server,
        method: str,
        url: str,
        params: Mapping[str, Any] = {},
        headers: Mapping[str, str] = {},
        content: bytes | None = None,
        timeout: object = None,  # No network can lose the answer, so it is not needed.
    ) -> None:
        self._portal, self._app = server._serving()
        self._method, self._url = method, url
        self._scope = {
            "type": "http",
            "method": method,
            "path": unquote(urlsplit(url).path),
            "query_string": str(httpx2.QueryParams(params)).encode(),
            "headers": [(b"host", b"localhost")]
            + [(name.encode(), value.encode()) for name, value in headers.items()],
            "state": {"drop": self._hang_up},
        }
        self._sent: asyncio.Queue[Message] = asyncio.Queue(2)
        self._received: asyncio.Queue[Message] = asyncio.Queue()
        self._received.put_nowait({"type": "http.request", "body": content or b""})
        self._hung_up = False

    async def whole(self) -> httpx2.Response:
        sent: list[Message] = []

        async def keep(message: Message) -> None:
            sent.append(message)

        await self._app(self._scope, self._received.get, keep)
        if not sent:
            raise Closed
        body = b"".join(it["body"] for it in sent[1:])
        return httpx2.Response(sent[0]["status"], headers=sent[0]["headers"], content=body)

    async def start(self) -> httpx2.Response:
        """A response whose body is yet to come."""
        self._portal.call(self._stream)
        if (head := await self._sent.get()) is _END:
            raise Closed
        request = httpx2.Request(self._method, self._url)
        return httpx2.Response(
            head["status"], headers=head["headers"], stream=self, request=request
        )

    async def _stream(self) -> None:
        try:
            await self._app(self._scope, self._received.get, self._send)
        finally:
            await self._send(_END)

    async def _send(self, message: Message) -> None:
        if not self._hung_up:
            await self._sent.put(message)

    async def _close(self) -> None:
        self._hang_up()

    def _hang_up(self) -> None:
        self._hung_up = True
        self._received.put_nowait({"type": "http.disconnect"})
        while not self._sent.empty():
            self._sent.get_nowait()
        self._sent.put_nowait(_END)  # For a reader that has given up.

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, Closed):
                raise httpx2.ReadError("it is closed") from None
            raise

    def wait(self, work: Callable[[], Awaitable[T]]) -> T:
        with self._waiting():
            return self._portal.call(work).result()

    async def wait_async(self, work: Callable[[], Awaitable[T]]) -> T:
        with self._waiting():
            return await asyncio.wrap_future(self._portal.call(work))

    def __iter__(self) -> Iterator[bytes]:
        while (message := self.wait(self._sent.get)) is not _END:
            yield message["body"]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (message := await self.wait_async(self._sent.get)) is not _END:
            yield message["body"]

    def close(self) -> None:
        self._portal.call(self._close)


class Http:
    def __init__(self, server: Server) -> None:
        self._server = server

    def request(self, **arguments: Any) -> httpx2.Response:
        exchange = _Exchange(self._server, **arguments)
        return exchange.wait(exchange.whole)

    @contextmanager
    def stream(self, **arguments: Any) -> Iterator[httpx2.Response]:
        with closing(_Exchange(self._server, **arguments)) as exchange:
            yield exchange.wait(exchange.start)

    def close(self) -> None: ...


class AsyncHttp:
    def __init__(self, server: Server) -> None:
        self._server = server

    async def request(self, **arguments: Any) -> httpx2.Response:
        with self._server._awaiting(arguments.get("content") or b""):
            exchange = _Exchange(self._server, **arguments)
            return await exchange.wait_async(exchange.whole)

    @asynccontextmanager
    async def stream(self, **arguments: Any) -> AsyncIterator[httpx2.Response]:
        with closing(_Exchange(self._server, **arguments)) as exchange:
            yield await exchange.wait_async(exchange.start)

    async def aclose(self) -> None: ...
