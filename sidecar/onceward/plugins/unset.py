"""Which fields of a pydantic model count as set, and so are written under `exclude_unset`."""

import dataclasses
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def _default_of(field: FieldInfo) -> Any:
    """Any other factory may give a new value each time, so nothing equals its default."""
    is_empty = field.default_factory in (list, dict, set)
    return field.get_default(call_default_factory=True) if is_empty else field.default


def set_unless_default(value: Any) -> Any:
    """A union's tag must be written too, as must a field that a factory or the caller changed."""
    parts: Any = ()
    if isinstance(value, BaseModel):
        fields, parts = type(value).model_fields, vars(value).values()
        value.model_fields_set.update(
            name
            for name, it in fields.items()
            if getattr(value, name) != _default_of(it) or get_args(it.annotation) == (it.default,)
        )
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, it.name) for it in dataclasses.fields(value)]
    elif isinstance(value, dict | list | tuple | set | frozenset):
        parts = value.values() if isinstance(value, dict) else value
    for part in parts:
        set_unless_default(part)
    return value


def leave_unset(value: Any, fresh: Any) -> None:
    """A stored default is still a default, which `exclude_unset` must leave out as in `fresh`."""
    if type(value) is not type(fresh):
        return
    if isinstance(value, BaseModel):
        value.model_fields_set.intersection_update(fresh.model_fields_set)
        leave_unset(vars(value), vars(fresh))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            leave_unset(getattr(value, field.name, None), getattr(fresh, field.name, None))
    elif isinstance(value, dict):
        for name, item in value.items():
            leave_unset(item, fresh.get(name))
    elif isinstance(value, list | tuple):
        for pair in zip(value, fresh, strict=False):
            leave_unset(*pair)
