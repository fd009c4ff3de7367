"""One worker's hold on one action."""

from typing import TypeVar

from onceward.core.change import LeaseLost
from onceward.core.record import Record
from onceward.runtime.committer import Committed, Rule
from onceward.runtime.engine import Engine

T = TypeVar("T")


class Lease:
    lost = False
    """The store refused to renew it."""
    abandoned = False
    """The sidecar is exiting, and waits no longer."""

    def __init__(self, engine: Engine, record: Record) -> None:
        self._engine = engine
        self.record = record
        """As of this worker's last commit."""
        self.id = record.id
        self.fence = record.fence
        self.lane = record.lane
        self.stamp = record.stamp

    def begin_with(self, rule: Rule[T]) -> None:
        """Submit a rule without waiting for it. If it fails, nothing more is committed."""

        def check(future: Committed[T]) -> None:
            self.lost |= future.cancelled() or future.exception() is not None

        self._engine.submit(self.id, rule).add_done_callback(check)

    async def commit(self, rule: Rule[T]) -> T:
        if self.lost:
            raise LeaseLost
        value, self.record = await self._engine.submit(self.id, rule)
        return value
