"""A TCP proxy on 127.0.0.1 that loses replies and delays requests when told to."""

import asyncio
import threading
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"


class TcpProxy:
    """Use as `async with TcpProxy(port) as proxy`, and connect to `proxy.port`.

    Faults are armed with a marker: bytes that a request must hold within one read.
    """

    def __init__(self, target_port):
        self.target_port = target_port
        """May be changed, as when a name comes to point at another server."""
        self.port = None
        self.dropped = 0
        self.sent = bytearray()
        """Everything that clients have sent."""
        self.to_drop = set()
        """The markers that are armed to lose a reply."""
        self._hold = None
        self._held = asyncio.Queue()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self.cut()

    def drop_reply_to(self, marker):
        """Let the next such request run, and close its connection when the reply comes."""
        self.to_drop.add(marker)

    def hold_request(self, marker):
        """Keep the next such request from the server, and close its connection."""
        self._hold = marker

    async def deliver_held(self):
        """Send the held request at last, and return the start of the server's reply."""
        request = await self._held.get()
        reader, writer = await asyncio.open_connection(HOST, self.target_port)
        try:
            writer.write(request)
            return await reader.read(65536)
        finally:
            writer.close()

    async def cut(self):
        """Close every connection. New ones are still accepted."""
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection(HOST, self.target_port)
        except OSError:
            return
        doomed = False

        async def pass_requests():
            nonlocal doomed
            while data := await from_client.read(65536):
                self.sent += data
                if self._hold is not None and self._hold in data:
                    self._hold = None
                    self._held.put_nowait(data)
                    return
                if struck := {marker for marker in self.to_drop if marker in data}:
                    self.to_drop -= struck
                    doomed = True
                to_server.write(data)
                await to_server.drain()

        async def pass_replies():
            while data := await from_server.read(65536):
                if doomed:
                    self.dropped += 1
                    return
                to_client.write(data)
                await to_client.drain()

        async def until_closed(direction):
            with suppress(OSError):
                await direction()

        pumps = [asyncio.create_task(until_closed(d)) for d in (pass_requests, pass_replies)]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            to_server.close()


class SwitchingProxy(TcpProxy):
    """Each request goes to `target_port` as it is then, and clients keep their connections."""

    def rewrite(self, request):
        return request

    async def _serve(self, from_client, to_client):
        async def pass_replies(from_server):
            with suppress(OSError):
                while data := await from_server.read(65536):
                    to_client.write(data)

        links = {}
        try:
            with suppress(OSError):
                while data := await from_client.read(65536):
                    if (port := self.target_port) not in links:
                        from_server, to_server = await asyncio.open_connection(HOST, port)
                        links[port] = to_server, asyncio.create_task(pass_replies(from_server))
                    links[port][0].write(self.rewrite(data))
        finally:
            for to_server, pump in links.values():
                pump.cancel()
                to_server.close()


@contextmanager
def in_a_thread(proxy):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(proxy.__aenter__(), loop).result(60)
        yield proxy
    finally:
        asyncio.run_coroutine_threadsafe(proxy.__aexit__(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join(60)
        loop.close()
