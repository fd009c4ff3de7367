"""One worker's hold on one action."""

from functools import partial
from typing import TypeVar

from onceward.core.change import Change, LeaseLost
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

        self._engine.submit(self.id, partial(self._own, rule)).add_done_callback(check)

    async def commit(self, rule: Rule[T]) -> T:
        if self.lost:
            raise LeaseLost
        value, self.record = await self._engine.submit(self.id, partial(self._own, rule))
        return value

    def commit_eventually(self, rule: Rule[None]) -> None:
        """Commit what this worker saw in the background, also after the lease is lost."""
        self._engine.committer.submit_until_stored(self.id, partial(self._own, rule))

    def _own(self, rule: Rule[T], change: Change) -> T:
        """An id that was deleted and used again is another action, whose fences begin anew."""
        if change.after is None or change.after.created_ms != self.record.created_ms:
            raise LeaseLost
        return rule(change)
