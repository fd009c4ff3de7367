"""Which fields of a pydantic model count as set, and so are written under `exclude_unset`.

A stored request holds every field, so that a deploy that changes a default cannot change it. A
field that is not set has a space after its colon, as in `{"email":null,"name": null}`. Nothing else
writes a space there, and a reader that does not look for it gets the same values.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo

from onceward.core.identity import rename_fields
from onceward.shapes import Shape
from onceward.unions import SEQUENCE, pairs

_TEXT = re.compile(rb'"((?:[^"\\]|\\.)*)"(: )?')
_UNSET = "\ud800"
"""Starts a key that says that another is not set. No stored text has a lone surrogate."""
_decode = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text)).decode


def _default_of(field: FieldInfo) -> Any:
    """Any other factory may give a new value each time, so nothing equals its default."""
    is_empty = field.default_factory in (list, dict, set)
    return field.get_default(call_default_factory=True) if is_empty else field.default


def set_unless_default(value: Any) -> Any:
    """A union's tag must be written too, as must a field that a factory or the caller changed."""
    parts: Any = ()
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        parts = [*vars(value).values(), *(value.model_extra or {}).values()]
        value.model_fields_set.update(
            name
            for name, it in fields.items()
            if getattr(value, name) != _default_of(it) or get_args(it.annotation) == (it.default,)
        )
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, it.name) for it in dataclasses.fields(value)]
    elif isinstance(value, (dict, *SEQUENCE, set, frozenset)):
        parts = value.values() if isinstance(value, dict) else value
    for part in parts:
        set_unless_default(part)
    return value


def leave_unset(value: Any, fresh: Any) -> bool:
    """A stored default is still a default, which `exclude_unset` must leave out as in `fresh`.

    Returns whether there was any.
    """
    found = False
    for own, other in pairs(value, fresh):
        if isinstance(own, BaseModel) and isinstance(other, type(own)):
            found |= not own.model_fields_set <= other.model_fields_set
            own.model_fields_set.intersection_update(other.model_fields_set)
    return found


def mark_unset(shape: Shape[Any], request: Any, raw: bytes) -> bytes:
    """Add to the JSON of a request which of its fields are not set."""
    try:
        stored = shape.read_back(raw)
    except Exception:  # Its reader reports a refusal.
        return raw
    if not leave_unset(stored, request):
        return raw
    written = _decode(raw)
    for model, name, place, key in _fields(set_unless_default(stored), written, shape):
        if name not in model.model_fields_set:
            place[key] = msgspec.Raw(b" " + msgspec.json.encode(place[key]))
    return msgspec.json.encode(written)


def restore_unset(shape: Shape[Any], request: Any, raw: bytes) -> Any:
    """Unset the fields that `mark_unset` marked, in the request that was read from that JSON."""
    if shape.stores_defaults and b'": ' in raw:
        noted = _TEXT.sub(lambda it: b'"\\ud800%b":0,%b' % (it[1], it[0]) if it[2] else it[0], raw)
        written = json.loads(noted)
        for renamed in shape.renamed:
            marks = {_UNSET + old: _UNSET + new for old, new in renamed.items()}
            written = rename_fields(written, renamed | marks)
        for model, name, place, key in _fields(request, written, shape):
            if _UNSET + key in place:
                model.model_fields_set.discard(name)
    return request


def _fields(value: Any, written: Any, shape: Shape[Any]) -> Iterator[tuple[Any, str, Any, str]]:
    """Each model and field, with the JSON object and the key that hold it, the innermost first."""
    if isinstance(value, RootModel):
        yield from _fields(value.root, written, shape)
    elif isinstance(value, SEQUENCE) and isinstance(written, list):
        for item, part in zip(value, written, strict=False):
            yield from _fields(item, part, shape)
    elif isinstance(value, dict) and isinstance(written, dict):
        for (name, item), part in zip(value.items(), written.values(), strict=False):
            yield from _fields(item, written.get(name, part), shape)
    elif isinstance(written, dict):
        if isinstance(value, BaseModel):
            for name, item in (value.model_extra or {}).items():
                yield from _fields(item, written.get(name), shape)
        for name, key in shape.json_keys.get(type(value), {}).items():
            if key in written:
                yield from _fields(getattr(value, name, None), written[key], shape)
                if isinstance(value, BaseModel):
                    yield value, name, written, key
