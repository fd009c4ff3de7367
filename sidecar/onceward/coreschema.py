"""What a pydantic core schema says about a type."""

from collections.abc import Iterator
from typing import Any

_NOT_SCHEMAS = frozenset({"metadata", "default", "expected", "config", "custom_error_context"})


def nodes_of(schema: Any) -> Iterator[dict[str, Any]]:
    """Every part of a pydantic core schema."""
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from nodes_of(part)
    elif isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)  # Else it maps field names to nodes.
        if is_node:
            yield schema
        for name, part in schema.items():
            if not (is_node and name in _NOT_SCHEMAS):
                yield from nodes_of(part)


def is_untyped(node: dict[str, Any]) -> bool:
    extra = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    return node["type"] in ("any", "function-plain") or extra == "allow"


def fields_of(schema: Any) -> dict[str, Any] | None:
    """The declared top-level fields, or None where the type takes any key."""
    definitions = {node["ref"]: node for node in schema.get("definitions", ())}

    def find(node: Any) -> dict[str, Any] | None:
        kind = node["type"]
        if kind == "definition-ref":
            return find(definitions[node["schema_ref"]])
        if kind in ("model-fields", "typed-dict"):
            return dict(node["fields"])
        if kind == "dataclass-args":
            return {field["name"]: field for field in node["fields"]}
        if kind in ("union", "tagged-union"):
            choices = node["choices"].values() if kind == "tagged-union" else node["choices"]
            found = [find(each[0] if isinstance(each, tuple) else each) for each in choices]
            if None in found:
                return None
            return {name: field for each in found if each for name, field in each.items()}
        if "schema" in node:
            return find(node["schema"])
        return None if kind in ("any", "dict", "function-plain", "lax-or-strict") else {}

    return find(schema)


def path_to(schema: Any, field: str) -> list[tuple[str, str, Any]]:
    """The name, JSON key and schema of a field, or of each part of one such as `order.id`.

    A part is given by its name or its alias. `KeyError` if there is no such field.
    """
    if (fields := fields_of(schema)) is None:
        return [(field, field, {"type": "any"})]
    named = [
        (name, key, it["schema"]) for name, it in fields.items() if (key := json_key(name, it))
    ]
    if found := [it for it in named if it[1] == field] or [it for it in named if it[0] == field]:
        return found[:1]
    outer, dot, inner = field.partition(".")
    if not dot:
        raise KeyError(field)
    (first,), shared = path_to(schema, outer), schema.get("definitions", ())
    within = {"type": "definitions", "schema": first[2], "definitions": shared}
    return [first, *path_to(within, inner)]


def json_key(name: str, field: dict[str, Any]) -> str | None:
    """None for a field that is read from deeper in the payload."""
    return next((path[0] for path in alias_paths(name, field) if len(path) == 1), None)


def alias_paths(name: str, field: dict[str, Any]) -> list[tuple[Any, ...]]:
    """Where a field is looked for, in order."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [(alias,)]
    return [tuple(path) for path in (alias if isinstance(alias[0], list) else [alias])]
