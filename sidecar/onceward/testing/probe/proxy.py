"""A loopback proxy for one upstream, which notes each write and can inject a fault in one."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import h11
import httpx2

from onceward.testing.probe.redaction import Secrets
from onceward.testing.probe.writes import READS, SeenWrite, Write, key_of

MAX_BODY = 64 * 2**20
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te"),
    *(b"trailer", b"transfer-encoding", b"upgrade", b"expect", b"host"),
}
_ERROR = b'{"error": {"type": "api_error", "message": "onceward probe made this error"}}'

Headers = list[tuple[bytes, bytes]]


class Upstream:
    """It follows no redirect, takes no proxy from the environment, and reuses no connection."""

    def __init__(self, url: str, secrets: Secrets) -> None:
        self.url = urlsplit(url)
        self.secrets = secrets
        parsed = httpx2.URL(url)
        self.origin = f"{parsed.scheme}://{parsed.netloc.decode()}".encode()
        self._host = parsed.netloc
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx2.AsyncHTTPTransport(limits=limits)

    async def send(self, head: h11.Request, headers: Headers, body: bytes) -> httpx2.Response:
        request = httpx2.Request(
            head.method.decode(),
            self.origin.decode(),
            headers=[(b"Host", self._host), *headers],
            content=body,
            extensions={"target": head.target, "timeout": {"connect": 10}},
        )
        return await self._transport.handle_async_request(request)


class _Connection:
    """The program's side."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.http = h11.Connection(h11.SERVER)

    async def _event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                await self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self.http.receive_data(await self._reader.read(65536))
        return event

    async def request(self) -> tuple[h11.Request, bytes]:
        head, body = await self._event(), bytearray()
        if not isinstance(head, h11.Request):
            raise ConnectionResetError
        while isinstance(event := await self._event(), h11.Data):
            body += event.data
            if len(body) > MAX_BODY:
                raise _Refused(413, f"a request's body is over {MAX_BODY >> 20} MiB")
        if not head.target.startswith(b"/"):
            raise _Refused(400, "the program took the variable for a proxy's URL, not a base URL")
        return head, bytes(body)

    async def send(self, *events: h11.Event) -> None:
        for event in events:
            self._writer.write(self.http.send(event) or b"")
        await self._writer.drain()

    async def fail(self, status: int) -> None:
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(_ERROR)))]
        head = h11.Response(status_code=status, headers=headers)
        await self.send(head, h11.Data(_ERROR), h11.EndOfMessage())

    async def hung_up(self) -> None:
        while data := await self._reader.read(65536):
            self.http.receive_data(data)


class _Refused(Exception):
    """The status to answer with, and the cause."""


class Proxy:
    """Each path has its own, so that nothing left over from one path can reach the next."""

    def __init__(
        self, upstream: Upstream, write: Write | None, fault: str, late: float, timeout: float
    ) -> None:
        self._upstream, self._write, self._fault = upstream, write, fault
        self._late, self._timeout = late, timeout
        self._origin = b""
        self._tasks: set[asyncio.Future[Any]] = set()
        self._writing: set[asyncio.Future[Any]] = set()
        self.crash: Callable[[], Awaitable[None]] | None = None
        """Kills the program. The write is forwarded once that is done."""
        self.requests = 0
        self.sent: list[SeenWrite] = []
        self.faulted: SeenWrite | None = None
        self.crashed = asyncio.Event()
        """The write at which the program was killed is over."""
        self.written_at = time.monotonic()
        self.program_waited = False
        self.error = ""
        """Why a request could not be forwarded."""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Yields the upstream's URL, with the proxy's scheme, host and port."""
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._origin = f"http://{address}".encode()
        user, at, _ = self._upstream.url.netloc.rpartition("@")
        try:
            yield self._upstream.url._replace(scheme="http", netloc=user + at + address).geturl()
            server.close()
            await self.idle()
        finally:
            server.close()
            for task in (tasks := [*self._tasks, *self._writing]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def idle(self) -> None:
        """A write that is on its way takes effect, even if the program is gone."""
        if self._writing and (await asyncio.wait(self._writing, timeout=self._timeout))[1]:
            self.error = "the upstream did not answer a write within --timeout"

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(_Connection(reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, client: _Connection) -> None:
        with suppress(OSError, h11.ProtocolError, httpx2.TransportError):
            try:
                while True:
                    await self._exchange(client, *await client.request())
                    client.http.start_next_cycle()  # It raises unless both sides can go on.
            except _Refused as refusal:
                status, self.error = refusal.args
                await client.fail(status)

    async def _exchange(self, client: _Connection, head: h11.Request, body: bytes) -> None:
        self.requests += 1
        self._upstream.secrets.notice_request(head.target, head.headers, body)
        fault, sent = "", None
        if (method := head.method.decode()) not in READS:
            path = head.target.decode().partition("?")[0]
            sent = SeenWrite(method, path, key_of(head, body), hash((head.target, body)))
            self.sent.append(sent)
            if self._write and not self.faulted and self._write.is_last_of(self.sent):
                fault, self.faulted = self._fault, sent
        if fault == "request-lost":
            return
        try:
            if fault == "crash-after-send" and self.crash:
                await self.crash()
            reply = await self._forward(head, body, sent, whole=fault not in ("", "reply-late"))
        finally:
            if fault == "crash-after-send":
                self.crashed.set()
        try:
            if fault == "error-after":
                await client.fail(500)
            elif not fault or (fault == "reply-late" and await self._waits(client)):
                await self._relay(client, reply)
        finally:
            await reply.aclose()

    async def _forward(
        self, head: h11.Request, body: bytes, sent: SeenWrite | None, whole: bool
    ) -> httpx2.Response:
        """With `whole`, the reply is read to its end, since a stream may still be at work."""
        headers = _for_next_hop(head.headers.raw_items(), self._origin, self._upstream.origin)

        async def forward() -> httpx2.Response:
            try:
                reply = await self._upstream.send(head, headers, body)
                if whole:
                    async for _ in reply.aiter_raw():
                        pass
            except httpx2.TransportError as error:
                # Other errors can quote what was sent or received.
                cause = error if isinstance(error, httpx2.ConnectError) else type(error).__name__
                self.error = f"the upstream gave no answer ({cause})"
                raise _Refused(502, self.error) from None
            if sent:
                sent.status, self.written_at = reply.status_code, time.monotonic()
            return reply

        task = asyncio.ensure_future(forward())
        if sent:
            self._writing.add(task)
            task.add_done_callback(self._writing.discard)
        return await task

    async def _waits(self, client: _Connection) -> bool:
        try:
            await asyncio.wait_for(client.hung_up(), self._late)
        except TimeoutError:
            self.program_waited = True
        return self.program_waited

    async def _relay(self, client: _Connection, reply: httpx2.Response) -> None:
        headers = _for_next_hop(reply.headers.raw, self._upstream.origin, self._origin)
        status, reason = reply.status_code, reply.extensions["reason_phrase"]
        await client.send(h11.Response(status_code=status, headers=headers, reason=reason))
        async for chunk in reply.aiter_raw():
            await client.send(h11.Data(chunk))
        await client.send(h11.EndOfMessage())


def _for_next_hop(headers: Iterable[tuple[bytes, bytes]], old: bytes, new: bytes) -> Headers:
    """A `Location`, `Link` or `Origin` must name the next hop's own address."""
    return [
        (name, new if value == old else value.replace(old + b"/", new + b"/"))
        for name, value in headers
        if name.lower() not in _HOP_BY_HOP
    ]
