"""Serving HTTP inside the sidecar's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from onceward.api.application import build_app
from onceward.api.routing import Api
from onceward.app.sidecar import Sidecar
from onceward.errors import SetupError

_MAX_HEADER_BYTES = 64 * 1024


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process handles them, and stops this server last.


@asynccontextmanager
async def serve(sidecar: Sidecar) -> AsyncIterator[None]:
    address = sidecar.settings.http_address
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {sidecar.settings.http}: {error.strerror}; choose another --http"
        ) from None
    # Inherited by each connection. A head and a body sent apart would else wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    api = Api(sidecar)
    config = uvicorn.Config(
        build_app(api),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        api.watch.close()
        server.should_exit = True
        await asyncio.wait([serving], timeout=1)
