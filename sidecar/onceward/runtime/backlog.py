"""Whether there is room for more actions of a type."""

import asyncio
from collections import Counter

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
        self._flooding: dict[str, str] = {}
        self._outbox = ""

    @property
    def overload(self) -> bool:
        """Some type is refused."""
        return bool(self._flooding or self._outbox)

    def refusal(self, type: str) -> str:
        """Why no new action of this type is admitted, or empty."""
        return self._flooding.get(type) or self._outbox

    async def watch(self) -> None:
        """Asks the store only while work comes in or is refused, so an idle sidecar is silent."""
        types: dict[str, str] = {}  # By lane, with the fullest first.
        while True:
            await asyncio.sleep(_PERIOD_S)
            if not (self._admitter.lanes or self.overload):
                continue
            types |= self._admitter.lanes
            self._admitter.lanes.clear()
            depth = await self._engine.store.depth(list(types)[: 2 * _MAX_LANES])
            fullest = Counter(depth.due).most_common(_MAX_LANES)
            types = {lane: types[lane] for lane, count in fullest if count}
            due: Counter[str] = Counter()
            for lane, type in types.items():
                due[type] += depth.due[lane]
            self._flooding = {
                type: f"{count} actions of {type} wait for a worker, and max_backlog is reached"
                for type, count in due.items()
                if count >= self._max_due
            }
            self._outbox = ""
            if depth.outbox >= self._max_outbox:
                self._outbox = f"{depth.outbox} events are unpublished, and max_outbox is reached"
