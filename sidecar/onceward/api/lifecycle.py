"""Draining a sidecar ahead of its SIGTERM."""

import asyncio

from onceward.app.sidecar import Sidecar
from onceward.runtime.telemetry import log


class Lifecycle:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._draining: asyncio.Task[None] | None = None
        self._restart_at = float("inf")

    async def drain(self, by: str) -> None:
        """It goes on if the caller hangs up, and a second caller waits for the same drain."""
        if self._draining is None:
            log.info("draining", by=by)
            self._draining = asyncio.create_task(self._drain())
        await asyncio.shield(self._draining)

    async def _drain(self) -> None:
        try:
            await self._sidecar.drain()
        finally:
            now = asyncio.get_running_loop().time()
            self._restart_at = now + self._sidecar.settings.shutdown_timeout

    def why_not_alive(self) -> str:
        """A preStop hook also runs when only the agent is restarted, and no SIGTERM follows."""
        if asyncio.get_running_loop().time() >= self._restart_at:
            return "the sidecar was drained but not stopped, so restart it"
        return self._sidecar.why_not_alive()
