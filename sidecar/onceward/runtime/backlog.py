"""Whether there is room for more work."""

import asyncio

from onceward.runtime.admit import Admitter
from onceward.runtime.engine import Engine

_PERIOD_S = 0.5
_MAX_LANES = 1000


class Backlog:
    def __init__(self, engine: Engine, admitter: Admitter, max_due: int, max_outbox: int) -> None:
        self._engine = engine
        self._admitter = admitter
        self._max_due = max_due
        self._max_outbox = max_outbox
        self.overload = ""
        """Why intake is paused, or empty."""

    async def watch(self) -> None:
        """Asks the store only while work comes in or is refused, so an idle sidecar is silent."""
        lanes: list[str] = []
        while True:
            await asyncio.sleep(_PERIOD_S)
            if not (self._admitter.lanes or self.overload):
                continue
            lanes = sorted(self._admitter.lanes.union(lanes))[:_MAX_LANES]
            self._admitter.lanes.clear()
            depth = await self._engine.store.depth(lanes)
            lanes = [lane for lane in lanes if depth.due.get(lane)]
            if (due := sum(depth.due.values())) >= self._max_due:
                self.overload = f"{due} actions wait for a worker, and max_backlog is reached"
            elif depth.outbox >= self._max_outbox:
                self.overload = f"{depth.outbox} events are unpublished, and max_outbox is reached"
            else:
                self.overload = ""
