"""A payload model as JSON, so that a process without the handler can check and name its events.

An outline is a pydantic core schema without the classes and functions. It accepts everything that
the model accepts, and refuses what the model's declared types refuse. Only a validator of the
handler's own can refuse more.
"""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from onceward.core import spelling
from onceward.shapes import Shape, alias_paths, json_key

Outline = dict[str, Any]

MAX_NODES = 2000
"""Parts of a model past this many, and those that contain themselves, accept anything."""

_ANY: Outline = {"type": "any"}
_SCALARS = {"str", "bool", "none", *spelling.TYPES}
_NOT_RULES = {"ref", "title", "cls_name", "model_name", "dataclass_name"}
_RECORDS = ("model-fields", "typed-dict", "dataclass-args")
_ADDRESS_VALIDATORS = {
    "EmailStr._validate": "email",
    "IPvAnyAddress._validate": "ip",
    "ip_v6_address_validator": "ip",
}
"""Pydantic reads these types with functions, which are known only by their names."""


def outline_of(schema: Any) -> Outline:
    return _Outliner(schema.get("definitions", ())).of(schema, {})


def shape_of(outline: Outline) -> Shape[Any]:
    schema: Any = outline
    return Shape(Annotated[Any, GetPydanticSchema(lambda *_: schema)])


def form_of(outline: Outline, key: str) -> spelling.Form:
    """How a field is read. Empty if it is read exactly as it was written."""
    kinds = []
    for node in _types_of(outline, key):
        options = [it for it in spelling.TEXT_OPTIONS if node.get(it)]
        kinds.append(" ".join([node.get("metadata", node)["type"], *options]))
    if "str" in kinds:
        return _beside_text(kinds)
    texts = sorted(kind for kind in kinds if kind.startswith("str "))
    form = (*texts, *[kind for kind in (*spelling.TYPES, *spelling.ADDRESSES) if kind in kinds])
    return form if not form or {*kinds} <= {*form, "none"} else (*form, "any")


def is_composite(outline: Outline, key: str) -> bool:
    """Whether a field can only be an object or a list."""
    kinds = {it["type"] for it in _types_of(outline, key)}
    return kinds <= {"typed-dict", "dict", "list", "tuple", "none"}


def aliases_of(outline: Outline, key: str) -> Iterator[tuple[str | int, ...]]:
    """The other paths from which a top-level field can be read, but for other fields' keys."""
    for record in alternatives(outline):
        fields = record.get("fields", {})
        keys = {(json_key(name, it),) for name, it in fields.items()}
        for name, field in fields.items():
            if json_key(name, field) == key:
                yield from {*alias_paths(name, field), (name,)} - keys


def _types_of(outline: Outline, key: str) -> Iterator[Outline]:
    outer, dot, inner = key.partition(".")
    for record in alternatives(outline):
        fields = {json_key(name, it): it["schema"] for name, it in record.get("fields", {}).items()}
        if dot and key not in fields and outer in fields:
            yield from _types_of(fields[outer], inner)
        else:
            yield from alternatives(fields.get(key, _ANY))


def _beside_text(kinds: list[str]) -> spelling.Form:
    """A plain `str` loses a string only to a UUID, or to an earlier type that JSON writes so."""
    earlier = {*kinds[: kinds.index("str")]} - {"int", "float"} | {*kinds} & {"uuid"}
    form = [f"{kind} strict" for kind in spelling.TYPES if kind in earlier]
    return (*form, "any") if form else ()


def alternatives(node: Outline) -> Iterator[Outline]:
    if node["type"] == "union":
        for choice in node["choices"]:
            yield from alternatives(choice)
    elif node["type"] == "nullable":
        yield from alternatives(node["schema"])
    else:
        yield node


class _Outliner:
    def __init__(self, definitions: Any) -> None:
        self._definitions = {node["ref"]: node for node in definitions}
        self._room = MAX_NODES

    def of(self, node: Any, config: dict[str, Any]) -> Outline:
        self._room -= 1
        kind, config = node["type"], node.get("config", config)
        if self._room < 0:
            return _ANY
        if kind in _SCALARS:
            inherited = spelling.TEXT_OPTIONS if kind == "str" else ()
            return {it: True for it in inherited if config.get(f"str_{it}")} | _rules(node)
        if address := _address(node):
            return _ANY | {"metadata": {"type": address}}
        if kind in _RECORDS:
            return self._record(node, config)
        if kind == "definition-ref":
            return self._referred(node["schema_ref"], config)
        if kind in ("function-before", "function-wrap") or node.get("custom_init"):
            return {"type": "union", "choices": [self.of(node["schema"], config), _ANY]}
        if kind == "default" and node.get("on_error", "raise") != "raise":
            return _ANY
        if kind in ("definitions", "model", "dataclass", "default", "function-after"):
            return self.of(node["schema"], config)
        if kind == "nullable":
            return {"type": kind, "schema": self.of(node["schema"], config)}
        if kind in ("union", "tagged-union"):
            listed = node["choices"].values() if kind == "tagged-union" else node["choices"]
            choices = [it[0] if isinstance(it, tuple) else it for it in listed]
            return {"type": "union", "choices": [self.of(it, config) for it in choices]}
        return self._collection(node, config) or _choice(node) or _ANY

    def _referred(self, ref: str, config: dict[str, Any]) -> Outline:
        if (node := self._definitions.pop(ref, None)) is None:
            return _ANY
        try:
            return self.of(node, config)
        finally:
            self._definitions[ref] = node

    def _record(self, node: Any, config: dict[str, Any]) -> Outline:
        listed = node["fields"]
        fields = listed if isinstance(listed, dict) else {it["name"]: it for it in listed}
        outlined = {}
        for name, field in fields.items():
            optional = field["schema"]["type"] == "default" or field.get("init") is False
            outlined[name] = {
                "type": "typed-dict-field",
                "schema": self.of(field["schema"], config),
                "required": field.get("required", True) and not optional,
                **{
                    it: field[it]
                    for it in ("validation_alias", "serialization_alias")
                    if it in field
                },
            }
        extra = {"extra_behavior": it} if (it := node.get("extra_behavior")) else {}
        return {"type": "typed-dict", "fields": outlined, "config": _rules(config), **extra}

    def _collection(self, node: Any, config: dict[str, Any]) -> Outline | None:
        kind = node["type"]
        if kind == "tuple":
            return _rules(node) | {
                "items_schema": [self.of(it, config) for it in node["items_schema"]]
            }
        if kind not in ("list", "set", "frozenset", "dict"):
            return None
        # A set's length is that without its repeats, which a list cannot judge.
        rules = _rules(node) if kind in ("list", "dict") else {"type": "list"}
        parts = [it for it in ("items_schema", "keys_schema", "values_schema") if it in node]
        return rules | {it: self.of(node[it], config) for it in parts}


def _address(node: Any) -> str | None:
    if node["type"] == "url":
        return "url"
    function = node.get("lax_schema", node).get("function", {}).get("function")
    return _ADDRESS_VALIDATORS.get(getattr(function, "__qualname__", ""))


def _choice(node: Any) -> Outline | None:
    if node["type"] == "literal":
        values = node["expected"]
    elif node["type"] == "enum" and not _reads_more(node["cls"]):
        if node.get("sub_type") in ("int", "float"):  # These read "1" too.
            return {"type": node["sub_type"]}
        values = [member.value for member in node["members"]]
    else:
        return None
    plain = all(type(it) in (str, int, bool, type(None)) for it in values)
    return {"type": "literal", "expected": list(values)} if plain else None


def _reads_more(enum: Any) -> bool:
    """Whether it has a `_missing_` of its own, which can take values that no member has."""
    return next(it for it in enum.__mro__ if "_missing_" in vars(it)) is not Enum


def _rules(node: Any) -> Outline:
    """The options and constraints that JSON can hold."""
    return {
        name: value
        for name, value in node.items()
        if name not in _NOT_RULES
        and (type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)))
    }
