"""The key and scope that a handler sees, where its model's own code can change them (R16)."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from onceward.core import jsonvalue, spelling
from onceward.core.identity import with_values
from onceward.shapes import Shape, fields_of, nodes_of, path_to

_READ_BY_OUTLINE = {
    *("definitions", "definition-ref", "nullable", "default", "union", "tagged-union", "literal"),
    *("model", "model-fields", "model-field", "typed-dict", "typed-dict-field", "dataclass"),
    *("dataclass-args", "dataclass-field", "dict", "any", "none", "str", *spelling.TYPES),
}


class KeyValidators:
    """What a payload's model does to some key and scope fields."""

    def __init__(self, shape: Shape[Any], fields: tuple[str, ...]) -> None:
        self._shape = shape
        declared = (fields_of(shape.core_schema) or {}).items()
        self._paths = {it: path_to(shape.core_schema, it) for it in fields}
        self._validators: dict[str, SchemaValidator] = {}
        naming = [path[0][0] for path in self._paths.values()]
        others = [node for name, node in declared if name not in naming]
        self.may_change = bool(fields) and _own_code(shape.core_schema) > _own_code(others)

    def fields_in(self, payload: Any, raw: bytes) -> tuple[dict[str, Any], bool] | None:
        """The fields of a validated payload as JSON, and whether an event could spell them so.

        It could not where a validator adds a prefix, say, since that event would get a second one.
        None if a value has no text that is known to be its alone.
        """
        try:
            values = self._values(payload)
        except (AttributeError, KeyError):  # A validator has returned something else.
            return None
        known = {field: _json(it) for field, it in values.items()}
        with suppress(Exception):
            fields = {name: str(values[name]) if it is None else it for name, it in known.items()}
            again = self._shape.load(jsonvalue.dumps(with_values(jsonvalue.loads(raw), fields)))
            if self._values(again) == values:
                return fields, True
        return None if None in known.values() else (known, False)

    def apply_to(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """An action that has ended has no payload, so only each field's own validators can run."""
        if fields_of(self._shape.core_schema) is None:
            return None
        with suppress(Exception):
            known = {name: _json(_bare(self._read(name, it))) for name, it in fields.items()}
            return None if None in known.values() else known
        return None

    def _read(self, field: str, value: Any) -> Any:
        if field not in self._validators:
            shared: Any = self._shape.core_schema.get("definitions", [])
            *_, (_, _, own) = path_to(self._shape.core_schema, field)
            schema = core_schema.definitions_schema(own, shared)
            self._validators[field] = SchemaValidator(schema)
        return self._validators[field].validate_python(value, strict=False)

    def _values(self, payload: Any) -> dict[str, Any]:
        return {
            field: reduce(_member, [name for name, *_ in path], _bare(payload))
            for field, path in self._paths.items()
        }


def _member(value: Any, name: str) -> Any:
    return _bare(value[name] if isinstance(value, Mapping) else getattr(value, name))


def _own_code(schema: Any) -> int:
    return sum(
        it["type"] not in _READ_BY_OUTLINE or bool(it.get("custom_init") or it.get("post_init"))
        for it in nodes_of(schema)
    )


def _bare(value: Any) -> Any:
    if isinstance(value, RootModel):
        return _bare(value.root)
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return _bare(value.get_secret_value())
    return _bare(value.value) if isinstance(value, Enum) else value


def _json(value: Any) -> Any:
    """A subclass is read as its base, since its own text may be a mask."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float, Decimal):
        if isinstance(value, base):
            return base(value)
    if isinstance(value, PurePath | Fraction):
        return str(value)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, UUID | date | time | timedelta):
        return to_jsonable_python(value)
    return None
