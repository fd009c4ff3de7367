"""JSON does not say which member of a union a value was. This finds where that changes it."""

import dataclasses
from collections import deque
from collections.abc import Container, Iterable, Iterator
from itertools import repeat
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

_FORMS = {
    **dict.fromkeys(("model", "dataclass", "dict", "typed-dict"), "object"),
    **dict.fromkeys(("list", "tuple", "set", "frozenset"), "array"),
    **dict.fromkeys(("literal", "str", "uuid", "date", "datetime", "time", "timedelta"), "text"),
    **{kind: kind for kind in ("int", "float", "bool", "none")},
}
"""What each kind of core schema looks like in JSON. Any other kind may look like anything."""
SEQUENCE = (list, tuple, deque)
EXTRA = "__pydantic_extra__"
"""The attribute of a model that holds the fields that it does not declare."""
Fields = Container[tuple[type, str]]
"""Each is a class and the name of one of its fields."""


def require_same_members(
    value: Any, read: Any, ambiguous: set[type], unionless: Fields, texts: bool
) -> None:
    """Compare a value with what was `read` back from its JSON, and raise `ValueError`."""
    for given, back in pairs(value, read, unionless):
        if back is None or (type(back) is dict and dict not in ambiguous):
            continue  # An untyped field turns a model into a dict, with no union at work.
        deep = isinstance(given, set | frozenset)  # Its items have no order to be paired by.
        if lost := _members_in(given, ambiguous, deep) - _members_in(back, ambiguous, deep):
            what = lost.pop().__name__
            remedy = "give each model a Literal field of its own, put models first"
        elif texts and _was_converted(given, back):
            what, remedy = "a str", "put str first"
        else:
            continue
        raise ValueError(
            f"cannot be stored as JSON: {what} would be read back as another member of its "
            f'union, so {remedy} and set Field(union_mode="left_to_right")'
        )


def _members_in(part: Any, ambiguous: set[type], deep: bool) -> set[type]:
    """Its ambiguous models. An instance of a subclass counts as what it is written as."""
    items = [part]
    if deep and isinstance(part, (*SEQUENCE, set, frozenset)):
        items = [it for item in part for it, _ in pairs(item, item)]
    models = filter(_is_model, items)
    bases = [[it for it in type(model).__mro__ if it in ambiguous] for model in models]
    return {it[0] for it in bases if it}


def _was_converted(text: Any, back: Any) -> bool:
    """As when `datetime | str` reads "12" as a time in 1970."""
    if type(text) is not str or isinstance(back, str):
        return False
    return bool(to_jsonable_python(back, fallback=str) != text)


def ambiguous_members(nodes: list[dict[str, Any]]) -> Iterator[type]:
    """The classes in each union whose members may have the same JSON, or in its containers."""
    named = {it["ref"]: it for it in nodes if "ref" in it}
    for union in [it for it in nodes if it["type"] == "union"]:
        choices = [it[0] if isinstance(it, tuple) else it for it in union["choices"]]
        choices = [named.get(it.get("schema_ref"), it) for it in choices]
        forms = {_FORMS.get(it["type"]) for it in choices if not it.get("root_model")} - {None}
        seen: list[Any] = []
        while len(forms) < len(union["choices"]) and choices:
            seen.append(node := choices.pop())
            if "cls" in node or node["type"] == "str":
                yield node.get("cls", str)
                continue
            if node["type"] in ("dict", "typed-dict", "any"):
                yield dict
            inner = node.get("schema") or node.get("items_schema") or node.get("values_schema")
            for it in inner if isinstance(inner, list) else [inner or node]:
                if (it := named.get(it.get("schema_ref"), it)) not in seen:
                    choices.append(it)


def pairs(value: Any, other: Any, skip: Fields = ()) -> Iterator[tuple[Any, Any]]:
    """Each part of a value with the same part of another, as deep as their types agree.

    A subclass agrees with its base, as does one kind of sequence with another.
    """
    yield value, other
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, SEQUENCE) and isinstance(other, SEQUENCE):
        parts = zip(value, other, strict=False)
    elif isinstance(value, dict) and isinstance(other, dict):
        # A key may have been respelled, and then only its position tells which it is.
        placed = other.values() if len(other) == len(value) else repeat(None)
        parts = [
            (value[name], other.get(name, it)) for name, it in zip(value, placed, strict=False)
        ]
    elif _is_model(value) and (isinstance(other, type(value)) or isinstance(value, type(other))):
        parts = [
            (getattr(value, name, None), getattr(other, name, None))
            for name in _field_names(value)
            if (type(other), name) not in skip
        ]
    for part in parts:
        yield from pairs(*part, skip)


def _is_model(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def _field_names(model: Any) -> Iterable[str]:
    if isinstance(model, BaseModel):
        return [*vars(model), EXTRA]
    return [it.name for it in dataclasses.fields(model)]
