"""A clock that runs at the real pace, and skips the time in which a sidecar only waits."""

import time


class Clock:
    """Give it to a sidecar or a drill, and read it in a fake provider that lags or forgets.

    It never skips while plugin code runs, so real sockets, threads and timeouts work as usual.
    """

    def __init__(self) -> None:
        self._skipped_s = 0.0

    def now(self) -> float:
        """Seconds since 1970."""
        return time.time() + self._skipped_s

    def _monotonic(self) -> float:
        return time.monotonic() + self._skipped_s

    def _skip(self, seconds: float) -> None:
        self._skipped_s += max(0.0, seconds)
