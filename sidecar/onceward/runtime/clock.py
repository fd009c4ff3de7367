"""One clock for every rule: the store's, carried forward on this process's own."""

import asyncio
import time
from collections.abc import Callable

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
        wall_ms = self.wall_ms()
        return max(wall_ms - self.latest_ms(), self.now_ms() - wall_ms, 0)


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or the time is up."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
