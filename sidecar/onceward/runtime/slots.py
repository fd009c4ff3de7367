"""Sharing a worker's concurrency so that one slow lane cannot starve another."""

from collections.abc import Sequence


class Slots:
    """Half of the slots are set aside in equal shares. Any lane may use the other half."""

    def __init__(self, lanes: Sequence[str], concurrency: int) -> None:
        self._used = dict.fromkeys(lanes, 0)
        self._share = max(1, concurrency // (2 * len(lanes))) if lanes else 0
        self._common = max(0, concurrency - self._share * len(lanes))
        self.free = concurrency

    def room(self, lane: str) -> int:
        used = self._used.get(lane)
        if used is None:
            return 0
        return min(self.free, max(0, self._share - used) + self._common)

    def take(self, lane: str, count: int = 1) -> None:
        """A negative count gives slots back."""
        used, share = self._used[lane], self._share
        self._used[lane] = used + count
        self._common -= max(0, used + count - share) - max(0, used - share)
        self.free -= count

    def take_among(self, lanes: Sequence[str], most: int) -> dict[str, int]:
        """Split the room evenly, up to `most` each. A lane that gets none is left out."""
        taken = {}
        for left, lane in zip(range(len(lanes), 0, -1), lanes, strict=True):
            if count := min(most, -(-self.room(lane) // left)):
                self.take(lane, count)
                taken[lane] = count
        return taken
