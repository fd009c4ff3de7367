"""How many sends a sidecar may have in flight to a provider that may be cold.

Each sidecar has a window for each provider. It starts shut, and widens with the answers. So the
fleet's sends grow with the fleet's answers, however many sidecars there are, and none of them has
to ask the store. The first answers come from a few permits that the whole fleet shares.

A young window is careful: it narrows at failures, and stands still while sends are overdue. A
provider that always loses some replies, or whose times vary widely, would keep it narrow for ever.
So the care ends after a while, or after a few setbacks that narrowing did not prevent.
"""

from collections.abc import Collection

from onceward.core.pauses import Halts, brake

_FIRST_GAIN, _MOST_GAIN = 0.3, 0.5
"""What an answer adds to a careful window."""
_CAREFUL_S = 60
_SETBACKS = 12
_QUIET_S = 60
_OVERDUE_SENDERS = 3
LONGEST_HOLD_MS = 5000
_NEVER = float("-inf")


def follow(window: "Window", provider: str, before: Halts, after: Halts, now: float) -> None:
    """Shut the window around a pause or an outage, after which all sends would come at once."""
    old, new = (
        {name for name, own in it.scopes.items() if own.provider == provider}
        for it in (before, after)
    )
    halted = any(provider in it.breakers or brake(it, "", provider) for it in (before, after))
    if halted or (provider in before.silent and old - new):
        window.start_again(now)
    elif new - old:
        window.forgive(now)


def shares(permits: int) -> tuple[int, int]:
    """The fleet's permits, and those of one sender. One whose sends hang leaves the others half."""
    return permits, max(1, permits // 2)


def hold_ms(timeout_ms: int) -> int:
    """A permit lapses before its send does, so that sends that are slow or hang let others try."""
    return max(1, min(timeout_ms // 2, LONGEST_HOLD_MS))


def overdue_after(took_s: float) -> float:
    return 1.5 * took_s + 0.02


class Window:
    """Times are seconds on any one clock. A sender is a scope, or a type that has none."""

    def __init__(self) -> None:
        self.start_again(_NEVER)

    def start_again(self, now: float, size: float = 0) -> None:
        self.size = size
        self._started_at = self._set_back_at = now
        self._first_answer_at = self._last_end_at = float("inf")
        self._gain, self._setbacks = _FIRST_GAIN, 0
        self._recovered = True
        """A send that began after the latest setback was answered."""
        self._quickest: dict[str, float] = {}

    def forgive(self, now: float) -> None:
        """The failures were one scope's, which has its breaker. The others do not pay for them."""
        self._gain, self._setbacks = max(self._gain, _FIRST_GAIN), 0
        self._started_at = now  # Its sends that are still out do not count either.

    def wake(self, now: float) -> None:
        """Nothing is in flight. After a quiet time, room is left only for a lone send."""
        if now - self._last_end_at > _QUIET_S:
            self.start_again(now, min(self.size, 1))

    def is_careful(self, now: float) -> bool:
        return self._setbacks < _SETBACKS and now - self._first_answer_at < _CAREFUL_S

    def needs_no_permit(self, share: int) -> bool:
        """Whether the window alone will do. After a setback, a permit would only fail too."""
        return self.size >= share or bool(self._setbacks)

    def answer(self, began_at: float, now: float) -> None:
        self._recovered |= began_at >= self._set_back_at
        self._first_answer_at, self._last_end_at = min(self._first_answer_at, now), now

    def widen(
        self,
        effect: str,
        sender: str,
        began_at: float,
        now: float,
        timeout_s: float,
        overdue: Collection[str],
    ) -> bool:
        """Take an answer that came while the window was in demand. True if that widens it.

        `overdue` has the senders with a send that is still out after `overdue_after` this one's
        time. A provider that is slow at any load is told from a queue by its quickest answer.
        """
        if began_at < self._started_at:
            return False
        before = self.size
        took_s, quickest_s = now - began_at, self._quickest.get(effect)
        self._quickest[effect] = min(took_s, quickest_s or took_s)
        is_prompt = took_s <= max(timeout_s / 4, 1.25 * (quickest_s or 0))
        is_strained = took_s > max(timeout_s / 2, 2 * (quickest_s or took_s))
        if not self.is_careful(now):
            self.size += 0 if is_strained else 1
        elif is_strained:
            self.size = max(0, self.size - _MOST_GAIN)
        elif is_prompt and sender not in overdue and len(overdue) < _OVERDUE_SENDERS:
            # After a failure it takes about 120 answers to add the first send.
            self._gain = min(_MOST_GAIN, 1.01 * self._gain + 0.0001)
            self.size = max(1, self.size + self._gain)
        return self.size > before

    def fail(self, began_at: float, now: float) -> None:
        """A send got no answer. One failure alone does not shut the window."""
        self._last_end_at = now
        if began_at < self._started_at or not self.is_careful(now):
            return
        self.size, self._gain = max(min(self.size, self._recovered), self.size - 1), 0
        if self._recovered and began_at >= self._set_back_at:
            self._setbacks, self._set_back_at, self._recovered = self._setbacks + 1, now, False
