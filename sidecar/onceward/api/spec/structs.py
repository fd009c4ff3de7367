"""JSON Schema for msgspec structs, with the docstrings of their fields."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, get_origin

import msgspec
from msgspec import Struct

from onceward.api.models import ActionEvent

Schema = dict[str, Any]

EXTENSIONS: Schema = {"additionalProperties": {"type": ["string", "integer", "boolean", "null"]}}
"""What a CloudEvent may hold beside the attributes that Onceward reads."""


def schemas_of(models: Sequence[Any], prefix: str) -> tuple[list[Schema], dict[str, Schema]]:
    """A schema for each model, and the definitions that they refer to under `prefix`."""
    schemas, definitions = msgspec.json.schema_components(models, ref_template=prefix + "{name}")
    classes = {it.__name__: it for it in _structs(msgspec.inspect.multi_type_info(models), set())}
    for definition in definitions.values():
        if struct := classes.get(definition["title"].partition("[")[0]):
            for name, text in _field_docs(struct).items():
                definition["properties"][name]["description"] = text
            if struct is ActionEvent:
                definition |= EXTENSIONS
            if not struct.__doc__:
                definition.pop("description", None)
    return list(schemas), dict(sorted(definitions.items()))


def inline(model: Any) -> tuple[Schema, dict[str, Schema]]:
    """The schema of a struct itself, and the other `$defs` that it needs."""
    (reference,), definitions = schemas_of([model], "#/$defs/")
    return definitions.pop(reference["$ref"].rpartition("/")[2]), definitions


def _structs(node: Any, seen: set[int]) -> Iterator[type]:
    if id(node) in seen:
        return
    if isinstance(node, msgspec.inspect.StructType):
        seen.add(id(node))
        yield get_origin(node.cls) or node.cls
    if isinstance(node, Struct | tuple):
        for child in msgspec.structs.astuple(node) if isinstance(node, Struct) else node:
            yield from _structs(child, seen)


@cache
def _field_docs(struct: type) -> dict[str, str]:
    docs = {}
    for base in reversed(struct.__mro__):
        if base.__module__.startswith("onceward."):
            (definition,) = ast.parse(inspect.getsource(base)).body
            assert isinstance(definition, ast.ClassDef)
            for pair in pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docs[name] = " ".join(text.split())
    return docs
