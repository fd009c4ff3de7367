"""An effect's result as a person types it, read by the outline that is pinned in the store."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from onceward.core import jsonvalue
from onceward.errors import BadInput
from onceward.outline import Outline, alternatives, shape_of

_MAX_FIELDS = 30
"""A record with more is typed as JSON."""
_JSON = ("list", "tuple", "dict", "typed-dict")
_HINTS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "decimal": "a number",
    "uuid": "a UUID",
    "date": "a date, such as 2026-01-31",
    "datetime": "a time, such as 2026-01-31T09:30:00Z",
    "list": "a JSON array",
    "tuple": "a JSON array",
    "dict": "a JSON object",
    "typed-dict": "a JSON object",
    "any": "text or JSON",
}


class Field(NamedTuple):
    path: tuple[str, ...]
    """Empty for the whole result."""
    outline: Outline | None
    """None where the store does not say what the effect returns."""
    required: bool = True

    @property
    def name(self) -> str:
        return ".".join(("result", *self.path))

    @property
    def kinds(self) -> list[str]:
        return [it["type"] for it in alternatives(self.outline)] if self.outline else []

    @property
    def optional(self) -> bool:
        return not self.required or _fits(self.outline, None)

    @property
    def is_json(self) -> bool:
        return not self.outline or any(kind in (*_JSON, "any") for kind in self.kinds)

    @property
    def hint(self) -> str:
        hints = dict.fromkeys(_HINTS.get(kind, kind) for kind in self.kinds if kind != "none")
        return " or ".join(hints) or "JSON, as the effect would return it"

    @property
    def choices(self) -> list[str]:
        if self.outline is None or not {*self.kinds} <= {"literal", "bool"}:
            return []
        values = [v for it in alternatives(self.outline) for v in it.get("expected", (True, False))]
        return [it if isinstance(it, str) else jsonvalue.dumps(it).decode() for it in values]


def fields_of(outline: Outline | None) -> list[Field]:
    """One for each member of a record, and else one for the whole result."""
    if outline and outline["type"] == "none":
        return []
    record = outline["schema"] if outline and outline["type"] == "nullable" else outline
    fields = list(_members(Field((), record)))
    return fields if fields[0].path and len(fields) <= _MAX_FIELDS else [Field((), outline)]


def _members(field: Field) -> Iterator[Field]:
    members = field.outline.get("fields") if field.outline and field.required else None
    if not members:
        yield field
        return
    for name, it in members.items():
        key = alias if isinstance(alias := it.get("validation_alias"), str) else name
        yield from _members(Field((*field.path, key), it["schema"], it["required"]))


def read_fields(outline: Outline | None, typed: Mapping[str, str]) -> Any:
    """`typed` is by the fields' names. A field that is left empty is left out, or else null."""
    fields = fields_of(outline)
    if "result" in typed or not (fields and fields[0].path):
        text = typed.get("result", "").strip()
        return read(Field((), outline), text) if text else None
    if _fits(outline, None) and not any(typed.get(it.name, "").strip() for it in fields):
        return None
    result: dict[str, Any] = {}
    for field in fields:
        record = result
        for key in field.path[:-1]:
            record = record.setdefault(key, {})
        if text := typed.get(field.name, "").strip():
            record[field.path[-1]] = read(field, text)
        elif field.required and field.optional:
            record[field.path[-1]] = None
    return result


def read(field: Field, text: str) -> Any:
    """JSON if the field takes that value, and else the text itself, so `7` can be a `str`."""
    is_text = _fits(field.outline, text) and not (field.is_json and text[:1] in '{["')
    if is_text and text.startswith(("{", '["', "[{")):
        remedy = "give the bare value, or write it as a JSON string if it really begins so"
        raise BadInput("invalid_payload", f"the {field.name} must be {field.hint}; {remedy}")
    try:
        value = jsonvalue.loads(text, keep_scale=True)
    except BadInput as error:
        if field.is_json and not is_text:
            raise BadInput("invalid_payload", f"the {field.name} must be JSON: {error}") from None
        return text
    return text if is_text and not _fits(field.outline, value) else value


def _fits(outline: Outline | None, value: Any) -> bool:
    if outline:
        with suppress(BadInput):
            shape_of(outline).load(jsonvalue.dumps(value))
            return True
    return False
