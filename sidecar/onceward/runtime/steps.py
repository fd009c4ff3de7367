"""What an attempt checks of a step or a remembered value: its limits, and its match on replay."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, get_type_hints

from onceward.core import jsonvalue
from onceward.core.identity import external_key
from onceward.core.policy import MAX_CONTENT_BYTES, MAX_STEPS
from onceward.core.record import DEFAULTS, Record, Step
from onceward.errors import BadInput
from onceward.plugins.effects import Effect
from onceward.shapes import Shape

_shape_of: Callable[[Any], Shape[Any]] = lru_cache(maxsize=256)(Shape)


def skipped(steps: tuple[Step, ...], performed: Collection[str]) -> str:
    """Why a replay that has come this far has diverged, or empty (R6)."""
    for step in steps:
        if step.name not in performed and not step.void:
            return f"the step {step.name!r} was skipped or renamed"
    return ""


def same_request(effect: Effect[Any, Any], stored: bytes, raw: bytes) -> bool:
    """Both are read with today's model, so a field added with a default is no difference."""
    if stored == raw:
        return True
    try:
        both = [effect._request.dump(effect._request.load(it)) for it in (stored, raw)]
    except BadInput:
        return False
    return len({jsonvalue.canonical(jsonvalue.loads(it)) for it in both}) == 1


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
    for value in {**record.remembered, **unsaved, DEFAULTS: b""}.values():
        size += len(value)
    for step in record.steps:
        size += len(step.request) + len(step.result)
    if size > MAX_CONTENT_BYTES:
        raise ValueError(
            f"an action can keep {MAX_CONTENT_BYTES} bytes of requests, results and "
            "remembered values; split it into several actions"
        )


def shape_returned_by(compute: Callable[[], Any]) -> Shape[Any]:
    try:
        hints = get_type_hints(compute, include_extras=True) if inspect.isroutine(compute) else {}
    except (NameError, TypeError):
        hints = {}
    return _shape_of(hints.get("return", Any))
