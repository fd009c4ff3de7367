"""Receivers: plugins that turn a provider's own HTTP callbacks into evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onceward.plugins.effects import annotations_of


@dataclass(frozen=True)
class Incoming:
    """A request to `POST /v1/callbacks/<provider>`."""

    query: str
    """As it was sent, without the question mark."""
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes


@dataclass(frozen=True)
class Report:
    """What the provider says became of one effect."""

    key: str
    """The effect's external key."""
    outcome: Literal["applied", "not_applied", "rejected", "accepted"]
    send: int | None = None
    """A negative counts only if it names its send, or there was just one."""
    result: Any = None
    reason: str = ""
    reference: str = ""
    """With `accepted`, which settles nothing: the same as that of `Accepted`."""


class Receiver:
    """Made by `@receiver`."""

    def __init__(self, function: Callable[..., Any], provider: str, uses: Sequence[object]) -> None:
        annotations_of(function, ["request"])
        self.provider = provider
        self._function = function
        self._uses = tuple(uses)

    def __repr__(self) -> str:
        return f"{self._function.__module__}:{self._function.__qualname__}"


def receiver(
    provider: str, *, uses: Sequence[object] = ()
) -> Callable[[Callable[..., Any]], Receiver]:
    """Declare `(request) -> Report | None` for the callbacks of one provider's effects.

    Anyone can reach the route, the agent too, so the function must check the provider's
    signature and raise `PermissionError` if it is wrong. Return None for a callback that settles
    nothing, and raise `ValueError` for one that is malformed.
    """
    return lambda function: Receiver(function, provider, uses)
