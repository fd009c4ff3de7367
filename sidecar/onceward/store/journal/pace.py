"""Spacing out recoveries that keep failing, since each leaves a marker that is never deleted."""

_PROMPT_TRIES = 3
_LONGEST_WAIT_S = 600


class Pace:
    """Counts the markers since the store closed, so it holds for a fleet as for one sidecar."""

    def __init__(self, open_in: int | None = None) -> None:
        """`open_in` is the last epoch that this process joined."""
        self.failures = 0
        self._epoch = open_in
        self._seen_at = 0.0

    def see(self, epoch: int, now: float) -> None:
        """The store is still closed in this epoch."""
        if self._epoch is not None and epoch > self._epoch:
            self.failures += epoch - self._epoch
            self._seen_at = now
        self._epoch = epoch

    def wait_s(self, now: float) -> float:
        if self.failures < _PROMPT_TRIES:
            return 0
        doubled_s = 1 << min(self.failures - _PROMPT_TRIES, 30)
        return max(0, self._seen_at + min(doubled_s, _LONGEST_WAIT_S) - now)
