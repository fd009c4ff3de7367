"""What `ctx.perform` does, given the steps that are stored, and what a run may keep (R6)."""

from collections.abc import Collection, Mapping

from onceward.core import jsonvalue
from onceward.core.change import MAX_CONTENT_BYTES, MAX_STEPS
from onceward.core.identity import external_key
from onceward.core.record import DEFAULTS, Record, Step
from onceward.core.rules import reconciliation


class Diverged(Exception):
    """This run does not do what an earlier one did."""


def is_settled(known: Step, same_request: bool, same_effect: bool) -> bool:
    """Whether the handler is given a stored step's result or rejection, so that nothing is sent.

    The flags compare this run's call with that step.
    """
    if known.void:
        return False
    if not same_request:
        raise Diverged(f"the step {known.name!r} has another request now")
    if known.open and not same_effect:
        raise Diverged(reconciliation.missing(known))
    return bool(known.matches or (known.rejection is not None and not known.open))


def skipped(steps: tuple[Step, ...], performed: Collection[str]) -> str:
    """Why a replay that has come this far has diverged, or empty (R6)."""
    for step in steps:
        if step.name not in performed and not step.void:
            return f"the step {step.name!r} was skipped or renamed"
    return ""


def within_limit(raw: bytes, what: str, name: str) -> bytes:
    if len(raw) > jsonvalue.MAX_BYTES:
        raise ValueError(f"{what} {name!r} is larger than {jsonvalue.MAX_BYTES} bytes")
    return raw


def check_room(record: Record, name: str) -> None:
    if len(record.steps) >= MAX_STEPS:
        raise ValueError(f"an action can have {MAX_STEPS} steps")
    for step in record.steps:
        if external_key(record.id, step.name) == external_key(record.id, name):
            raise ValueError(f"the steps {step.name!r} and {name!r} share a key; rename one")


def check_size(record: Record, unsaved: Mapping[str, bytes], more: bytes) -> None:
    size = len(more)
    if record.remembered or unsaved:
        size += sum(map(len, {**record.remembered, **unsaved, DEFAULTS: b""}.values()))
    for step in record.steps:
        size += len(step.request) + len(step.result)
    if size > MAX_CONTENT_BYTES:
        raise ValueError(
            f"an action can keep {MAX_CONTENT_BYTES} bytes of requests, results and "
            "remembered values; split it into several actions"
        )
