"""One clock for every rule: the store's, carried forward on this process's own."""

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import Any

from onceward.store.protocol import Store


class Clock:
    def __init__(
        self,
        store: Store,
        wall: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._loop_time = asyncio.get_running_loop().time
        self.wall = wall
        self.monotonic = monotonic
        """For deadlines. An event loop's time may be cached, and so miss a pause."""

    def now_ms(self) -> int:
        """The store's clock shows at least this."""
        reading = self._store.reading
        return reading.store_ms + int((self._loop_time() - reading.answered_at) * 1000)

    def latest_ms(self) -> int:
        """The store's clock shows at most this."""
        reading = self._store.reading
        return reading.store_ms + int((self._loop_time() - reading.asked_at) * 1000)

    def wall_ms(self) -> int:
        return int(self.wall() * 1000)

    def skew_ms(self) -> int:
        """By how much, at least, this pod's clock and the store's disagree."""
        reading, now = self._store.reading, self._loop_time()
        ahead_ms = int(self.wall() * 1000) - reading.store_ms
        most_ms, least_ms = (now - reading.asked_at) * 1000, (now - reading.answered_at) * 1000
        return max(ahead_ms - int(most_ms), int(least_ms) - ahead_ms, 0)


class Timeouts:
    """Cancels tasks that are late, with one timer for all, where `asyncio.timeout` has one each."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ends: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf

    def start(self, task: asyncio.Task[Any], seconds: float) -> None:
        self._ends[task] = at = self._loop.time() + seconds
        if at < self._timer_at:
            self._set_timer(at)

    def stop(self, task: asyncio.Task[Any]) -> bool:
        """True if the task was cancelled for being late. That cancellation is taken back."""
        if self._ends.pop(task, None) is not None:
            return False
        task.uncancel()
        return True

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = self._loop.call_at(at, self._expire), at

    def _expire(self) -> None:
        now = max(self._timer_at, self._loop.time())
        self._timer, self._timer_at = None, inf
        for task in [task for task, at in self._ends.items() if at <= now]:
            del self._ends[task]
            task.cancel()
        if self._ends:
            self._set_timer(min(self._ends.values()))


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or the time is up."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
