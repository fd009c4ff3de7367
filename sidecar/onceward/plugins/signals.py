"""What an effect raises, and what a check returns."""

from dataclasses import dataclass
from datetime import timedelta
from math import isfinite
from typing import Any

Duration = float | timedelta
"""Seconds, or a timedelta."""


def to_ms(duration: Duration, name: str) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {duration!r}")
    if not isfinite(seconds) or not 0 <= seconds <= 10 * 366 * 86400:
        raise ValueError(f"{name} must be between 0 and ten years, not {duration!r}")
    return round(seconds * 1000)


def require_type(kind: type, **values: object) -> None:
    """These are stored as they are, and a record with a field of another type cannot be read."""
    for name, value in values.items():
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r:.80}")


class NotApplied(Exception):
    """This send certainly changed nothing at the provider, and may be tried again later.

    Raise it only with proof, such as a refused connection or a 429. A timeout, a reset
    connection or a 500 proves nothing: let those out as they are.
    """

    def __init__(self, reason: str = "", *, retry_after: Duration | None = None) -> None:
        super().__init__(reason)
        self.retry_after_ms = to_ms(retry_after or 0, "retry_after")


class Rejected(Exception):
    """The provider refused for good and changed nothing, as for a declined card.

    It is the only failure of a step that reaches the handler. A handler that lets it out, or
    raises it, ends its action as `failed`.
    """

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)


class Accepted(Exception):
    """The provider took the request, and a callback, a poll or a lookup will tell the outcome.

    The effect stays open and is not sent again on the strength of a key window. `reference` is the
    provider's own name for the request, which is kept for the effect's `poll`.
    """

    reference = ""

    def __init__(self, reason: object = "", *, reference: str = "") -> None:
        super().__init__(reason)
        require_type(str, reference=reference)
        if len(reference) > 200 or not reference.isprintable():
            raise ValueError("a reference has up to 200 printable characters")
        self.reference = reference


@dataclass(frozen=True)
class Clear:
    """The send may go. A digest of `evidence` is kept in the history."""

    evidence: Any = None


@dataclass(frozen=True)
class Repair:
    """An action that is to mend a dependency: the type of its handler, and its payload."""

    type: str
    data: Any = None

    def __post_init__(self) -> None:
        require_type(str, type=self.type)


@dataclass(frozen=True)
class Stale:
    """What the send rests on cannot be trusted now. The action is held until it is verified.

    All actions that ask for an equal `repair` of one dependency share it.
    """

    dependency: str
    repair: Repair | None = None
    reason: str = ""

    def __post_init__(self) -> None:
        require_type(str, dependency=self.dependency, reason=self.reason)
        if self.repair is not None:
            require_type(Repair, repair=self.repair)


@dataclass(frozen=True)
class Obsolete:
    """The send is no longer wanted. The action ends as `superseded`."""

    reason: str
