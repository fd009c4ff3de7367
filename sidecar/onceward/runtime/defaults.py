"""Giving every attempt the same payload, though its type's defaults change (R6).

A default can read the clock, draw a random id, or be changed by a deploy. So an action keeps the
defaults that were filled in, each under its path in the payload. Where a later reading would fill
in something else, the kept value is put into the JSON first, so that validators see it too.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from pydantic import BaseModel

from onceward.core import jsonvalue
from onceward.shapes import Shape

Path = tuple[str | int, ...]
Defaults = dict[Path, Any]

_MASKED = b'"**********"'
"""How a secret is written."""
_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(list[tuple[Path, Any]]).decode


def load(shape: Shape[Any], raw: bytes, stored: bytes) -> tuple[Any, bytes]:
    """The payload with its stored defaults, and the defaults to store from here on."""
    value = shape.load(raw)
    if not shape.has_defaults:
        return value, stored
    kept, given = read(stored), jsonvalue.loads(raw, keep_scale=True)
    # A value that cannot be written or read back is not kept. If it matters, the replay diverges.
    with suppress(Exception):
        filled = dict(_filled(given, shape.sketch(value), ()))
        changed = {it for it in kept if it in filled and _encode(kept[it]) != _encode(filled[it])}
        if changed:
            put(given, {path: old for path, old in kept.items() if _within(path, changed)})
            fresh, value = value, shape.load(jsonvalue.dumps(given))
            _leave_unset(value, fresh)
            filled = dict(_filled(given, shape.sketch(value), ()))
        if new := [it for it in filled.items() if it[0] not in kept and _MASKED not in _encode(it)]:
            written = _encode([*kept.items(), *new])
            stored = written if len(written) <= jsonvalue.MAX_BYTES else stored
    return value, stored


def read(stored: bytes) -> Defaults:
    return dict(_decode(stored)) if stored else {}


def put(payload: Any, defaults: Defaults) -> Any:
    for path, value in defaults.items():
        place = payload
        with suppress(LookupError, TypeError):  # A deploy has given the payload another form.
            for part in path[:-1]:
                place = place[part]
            place[path[-1]] = value
    return payload


def _within(path: Path, paths: set[Path]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))


def _filled(given: Any, whole: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(given, dict) and isinstance(whole, dict):
        for name, value in whole.items():
            if name in given:
                yield from _filled(given[name], value, (*path, name))
            else:
                yield (*path, name), value
    elif isinstance(given, list) and isinstance(whole, list) and _same_order(given, whole):
        for index, pair in enumerate(zip(given, whole, strict=True)):
            yield from _filled(*pair, (*path, index))


def _same_order(given: list[Any], whole: list[Any]) -> bool:
    """A set or a validator can reorder items, and then a position names another item."""
    items = [it for it in given if isinstance(it, dict)]
    for name in set(items[0]).intersection(*items) if items else ():
        before, after = (
            [repr(it.get(name)) for it in side if isinstance(it, dict)] for side in (given, whole)
        )
        if before != after and sorted(before) == sorted(after):
            return False
    return len(given) == len(whole)


def _leave_unset(value: Any, fresh: Any) -> None:
    """A kept default is still a default, which `exclude_unset` must leave out."""
    if type(value) is not type(fresh):
        return
    if isinstance(value, BaseModel):
        value.model_fields_set.intersection_update(fresh.model_fields_set)
        _leave_unset(dict(value), dict(fresh))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            _leave_unset(getattr(value, field.name, None), getattr(fresh, field.name, None))
    elif isinstance(value, dict):
        for name, item in value.items():
            _leave_unset(item, fresh.get(name))
    elif isinstance(value, list | tuple):
        for pair in zip(value, fresh, strict=False):
            _leave_unset(*pair)
