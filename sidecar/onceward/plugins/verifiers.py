"""Verifiers: the plugins that say whether a repaired dependency can be trusted again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onceward.plugins.effects import annotations_of
from onceward.plugins.signals import Duration, require_type, to_ms

ASPECTS = ("identity", "mapping", "authority", "order", "coverage", "surface")
"""A verification needs a passing finding for each of these."""


@dataclass(frozen=True)
class Subject:
    """What is to be verified, and for which held action."""

    dependency: str
    incident: str
    generation: int
    type: str
    key: str
    scope: str
    payload: Any
    """The held action's payload, as JSON values."""
    repair_result: Any
    """What the repair returned, if there was one. It is a hint, and proves nothing."""


class Verifier:
    """Made by `@verifier`."""

    def __init__(
        self,
        function: Callable[..., Any],
        dependency: str,
        owner: str,
        mapping: str,
        timeout_ms: int,
        uses: Sequence[object],
    ) -> None:
        annotations_of(function, ["subject"])
        self.dependency = dependency
        self._function = function
        self._owner = owner
        self._mapping = mapping
        self._timeout_ms = timeout_ms
        self._uses = tuple(uses)

    def __repr__(self) -> str:
        return f"{self._function.__module__}:{self._function.__qualname__}"


def verifier(
    dependency: str,
    *,
    owner: str = "operator",
    mapping: str = "",
    timeout: Duration = 30,
    uses: Sequence[object] = (),
) -> Callable[[Callable[..., Any]], Verifier]:
    """Declare `(subject) -> findings` for a dependency. `onceward.verify` makes the findings.

    Args:
        dependency: Its name. "crm" also serves "crm:anything".
        owner: Who must act when a repair or a verification fails.
        mapping: The version of the field mapping that this verifies. Releases record it.
        uses: Resources that the function reaches other than by name.
    """
    require_type(str, dependency=dependency, owner=owner, mapping=mapping)
    timeout_ms = to_ms(timeout, "timeout")
    return lambda function: Verifier(function, dependency, owner, mapping, timeout_ms, uses)
