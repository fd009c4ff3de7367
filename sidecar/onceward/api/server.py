"""Serving HTTP inside the sidecar's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from onceward.app.sidecar import Sidecar
from onceward.errors import SetupError


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process handles them, and stops this server last.


@asynccontextmanager
async def serve(sidecar: Sidecar) -> AsyncIterator[None]:
    async def healthz(_: Request) -> Response:
        return _probe(sidecar.why_not_alive())

    async def readyz(_: Request) -> Response:
        return _probe(await sidecar.why_not_ready())

    async def metrics(_: Request) -> Response:
        return PlainTextResponse(await sidecar.metrics.scrape())

    app = Starlette(routes=[Route(f"/{it.__name__}", it) for it in (healthz, readyz, metrics)])
    try:
        listener = socket.create_server(sidecar.settings.http_address)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {sidecar.settings.http}: {error.strerror}; choose another --http"
        ) from None
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=1)


def _probe(trouble: str) -> Response:
    return PlainTextResponse(trouble or "ok", 503 if trouble else 200)
