"""Between a handler's own types and the exact JSON that is stored.

`Shape` reads and writes the values of one type. The functions after it read that type's fields from
its pydantic core schema.
"""

import copy
import dataclasses
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError

from onceward import unions
from onceward.core import jsonvalue
from onceward.core.identity import rename_fields
from onceward.errors import BadInput

T = TypeVar("T")

_MAX_PROBLEMS = 5
_SCALARS = frozenset({str, int, bool, type(None)})
_DECIMAL_MARK = "E0"
"""Ends a Decimal in an untyped place, which would else come back as a float. Still a number."""
_NUMBER_OR_TEXT = re.compile(rb'(-?\d[-.e\d]*)|("(?:[^"\\]|\\.)*")')
_EXACT_IN_PYDANTIC = {
    *("definitions", "nullable", "default", "model", "dataclass"),
    *("definition-ref", "model-fields", "model-field", "dataclass-args", "dataclass-field"),
    *("typed-dict", "typed-dict-field", "list", "tuple", "union", "tagged-union"),
    *("str", "int", "bool", "none", "literal", "uuid", "date", "time", "datetime"),
}
_QUOTES_INPUT = {
    "union_tag_invalid": "the tag is none of {expected_tags}",
    "uuid_parsing": "not a UUID",
    "bytes_invalid_encoding": "not valid {encoding}",
    "zoneinfo_str": "not a time zone",
    "byte_size_unit": "not a unit of size",
    "import_error": "not importable",
}


class Shape(Generic[T]):
    """Reads and writes the values of one annotation: a payload, a request or a result."""

    renamed: tuple[dict[str, str], ...] = ()
    """Former names of its fields, under which it reads them too."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._adapter: TypeAdapter[T] = TypeAdapter(annotation)
        self._adapter.rebuild()  # An undefined name fails here, not at the first event.
        self.core_schema = self._adapter.core_schema
        nodes = list(nodes_of(self.core_schema))
        configs = [node.get("config", {}) for node in nodes]
        self._kinds = {node["type"] for node in nodes}
        self._strict = any(part.get("strict") for part in nodes + configs)
        self._untyped = any(map(is_untyped, nodes))
        self._plain = self._kinds <= _EXACT_IN_PYDANTIC and not self._untyped
        # A generator can be read only once, so its owner cannot be searched for defaults.
        self.has_defaults = "default" in self._kinds and "generator" not in self._kinds
        self.stores_defaults = self.has_defaults
        """Whether `dump` may write fields that were not set."""
        self.runs_code_to_dump = any(callable(node.get("function")) for node in nodes)
        self.may_convert = (
            self.runs_code_to_dump
            or "json" in self._kinds
            or any(node.get("post_init") or node.get("custom_init") for node in nodes)
            or any("ser_json_bytes" in config for config in configs)
        )
        self._ambiguous = set(unions.ambiguous_members(nodes))
        self._any_object = annotation in (Any, dict, dict[str, Any])
        # Where a field is read and written under different aliases, only its name can round-trip.
        by_alias = all(
            node.get("validation_alias") == node.get("serialization_alias")
            for node in nodes
            if node["type"] != "computed-field"
        )
        self._by_name = None if by_alias else True
        self._options: dict[str, Any] = {
            "by_alias": by_alias,
            "round_trip": True,
            "warnings": "error",
        }
        self._validate: Callable[..., T] = self._adapter.validator.validate_json
        self._decode = msgspec.json.Decoder(float_hook=self._number).decode
        self._probe = msgspec.json.Decoder(float_hook=self._probe_number).decode

    def load(self, raw: bytes, only_integers: bool = False) -> T:
        """Validate JSON that `jsonvalue.dumps` or `dump` wrote, or raise `BadInput`.

        With `only_integers`, as `jsonvalue.encode` gives it, the JSON is read once and not twice.
        """
        for renamed in self.renamed:
            raw = jsonvalue.dumps(rename_fields(jsonvalue.loads(raw, keep_scale=True), renamed))
        try:
            try:
                if not only_integers:
                    self._probe(raw)
            except _NeedsDecimals:
                return self._load_exactly(raw)
            except (ValueError, msgspec.DecodeError, RecursionError):
                raw = jsonvalue.dumps(jsonvalue.loads(raw))  # Names the cause, or drops a BOM.
                return self._load_exactly(raw)
            return self._validate(raw, by_name=self._by_name)
        except ValidationError as error:
            raise BadInput("invalid_payload", explain(error)) from None
        except ArithmeticError:
            raise BadInput("invalid_payload", "a number is out of its field's range") from None

    def read_back(self, raw: bytes) -> T:
        """As `load`, for JSON that this shape has just written."""
        return self.load(raw, self._plain)

    def takes_as_it_is(self, value: object) -> bool:
        """Whether it is a flat object, which is written and read back with no help of pydantic."""
        if not self._any_object or type(value) is not dict:
            return False
        for name, item in value.items():
            if type(name) is not str or type(item) not in _SCALARS:
                return False
        return True

    def dump(self, value: T) -> bytes:
        """Write JSON that `load` reads back as an equal value, or raise `ValueError`."""
        if self.takes_as_it_is(value):
            return jsonvalue.dumps(value)
        try:
            if self._plain:
                raw = self._adapter.serializer.to_json(value, **self._options)
            else:
                raw = jsonvalue.dumps(self._exact(value))
            if jsonvalue.may_pass_a_limit(raw):
                jsonvalue.loads(raw)
            if b"null" in raw:
                self.load(raw)  # Pydantic writes None for any type, but would not read it back.
        except (ValueError, TypeError, BadInput, RecursionError) as error:
            cause = re.sub(r"input_value=.*input_type=", "got ", str(error), flags=re.DOTALL)
            raise ValueError(f"cannot be stored as JSON: {' '.join(cause.split())}") from None
        return raw

    def require_same_members(self, value: T, raw: bytes, texts: bool = True) -> None:
        """Raise `ValueError` if a union would read a model as another, or would change a text.

        Without `texts` the value did not have this type, so its texts were meant to be converted.
        """
        if not self._ambiguous:
            return
        try:
            read = self.load(raw)
        except Exception:  # There is nothing to compare, and its reader reports a refusal.
            return
        unions.require_same_members(value, read, self._ambiguous, self._unionless, texts)

    def require_steady(self, raw: bytes) -> None:
        """Raise `ValueError` if reading what `dump` wrote would convert it a second time.

        One reading may still tidy a text, as when a default meets its validator for the first time.
        """
        if not self.may_convert:
            return
        try:
            once = self.dump(self.load(raw))
        except Exception:  # There is nothing to compare, and its reader reports a refusal.
            return
        if once == raw:
            return
        numbers, texts = _contents(once)
        with suppress(Exception):  # A further conversion can pass a limit of the type.
            twice = self.dump(self.load(once))
            if numbers == _contents(raw)[0] and _contents(twice) == (numbers, texts):
                return
        raise ValueError(
            "cannot be stored as JSON: it changes when it is read back, so its type's validators "
            "and serializers must leave a valid value as it is"
        )

    def sketch(self, value: T) -> Any:
        """The JSON values of anything that `load` gave. Unlike `dump`, it may lose a secret."""
        options: dict[str, Any] = self._options | {"warnings": False}
        return self._adapter.serializer.to_python(value, mode="json", **options)

    def _exact(self, value: T) -> Any:
        """Pydantic's JSON has null for NaN, strings for Decimals, and sets in any order."""
        write, options = self._adapter.serializer.to_python, self._options
        written = write(value, mode="json", **options)
        try:
            return self._mend(written, write(value, **options))
        except TypeError:  # A set of models cannot become a set of dicts.
            listed, options = _sets_as_lists(value), options | {"warnings": False}
            return self._mend(write(listed, mode="json", **options), write(listed, **options))

    def schema(self) -> dict[str, Any]:
        """The JSON Schema of what `load` accepts."""
        return self._adapter.json_schema()

    def json_name(self, field: str) -> str:
        """The JSON key of a field, given by name or alias. `KeyError` if it has none."""
        return ".".join([key for _, key, _ in path_to(self.core_schema, field)])

    @cached_property
    def json_keys(self) -> dict[type, dict[str, str]]:
        """For each of its models and dataclasses, the key under which `dump` writes each field."""
        return {
            node["cls"]: {
                name: name if self._by_name else field.get("serialization_alias", name)
                for name, field in (fields_of(node) or {}).items()
            }
            for node in nodes_of(self.core_schema)
            if node["type"] in ("model", "dataclass") and not node.get("root_model")
        }

    @cached_property
    def _unionless(self) -> set[tuple[type, str]]:
        """The fields of its models and dataclasses that cannot have a union in them."""
        kinds = defaultdict[tuple[type, str], set[str]](set)
        for node in nodes_of(self.core_schema):  # A generic dataclass has a node for each use.
            if node["type"] in ("model", "dataclass") and not node.get("root_model"):
                extra = [it.get("extras_schema") for it in nodes_of(node)]
                for name, field in {**(fields_of(node) or {}), unions.EXTRA: extra}.items():
                    kinds[node["cls"], name] |= {it["type"] for it in nodes_of(field)}
        return {field for field, it in kinds.items() if not it & {"union", "definition-ref"}}

    def _number(self, text: str) -> float | Decimal:
        number = jsonvalue.read_number(text)
        if isinstance(number, Decimal):
            if "float" in self._kinds and math.isinf(number):
                raise BadInput("invalid_payload", "a number is too large for a float")
            return number
        if (
            text.endswith(_DECIMAL_MARK)
            or ("decimal" in self._kinds and self._has_scale(text))
            or self._fools_int(number, text)
        ):
            return Decimal(text)
        return number

    def _fools_int(self, number: float, text: str) -> bool:
        """Whether an int field would take the float's binary value for the number written."""
        return "int" in self._kinds and 2**53 < abs(number) <= 2**63 and number != Decimal(text)

    def _has_scale(self, text: str) -> bool:
        if self._untyped and text.endswith(".0"):
            return False  # This is how a whole float is written, and it should come back a float.
        return text[-1] == "0" and "e" not in text.lower()

    def _probe_number(self, text: str) -> None:
        if isinstance(self._number(text), Decimal):
            raise _NeedsDecimals

    def _load_exactly(self, raw: bytes) -> T:
        """Pydantic's JSON reader rounds to floats, so hand it Python values instead."""
        jsonvalue.loads(raw)  # The probe stopped early and has not seen all of it.
        if self._strict:
            # Strict Python validation would refuse a date given as a string. So the JSON reader
            # judges the types, and the lax pass below judges the values.
            try:
                self._adapter.validate_json(raw, by_name=self._by_name)
            except ValidationError as error:
                if any(problem["type"].endswith("_type") for problem in error.errors()):
                    raise
        return self._adapter.validate_python(self._decode(raw), strict=False, by_name=self._by_name)

    def _mend(self, written: Any, original: Any) -> Any:
        kind = type(original)
        if kind in _SCALARS:
            return written
        if isinstance(original, dict) and type(written) is dict:
            if len(written) == len(original):
                both = zip(written.items(), original.values(), strict=True)
                return {name: self._mend(item, was) for (name, item), was in both}
            if len({str(name) for name in original}) < len(original):
                raise ValueError("two keys of a dict are the same as strings")
        elif isinstance(original, set | frozenset) and type(written) is list:
            return self._mend_set(written, original)
        elif isinstance(original, list | tuple | deque) and type(written) is list:
            if len(written) == len(original):
                return list(map(self._mend, written, original))
        elif isinstance(original, float):
            if not math.isfinite(original):
                raise ValueError("a number is NaN or infinite")
            if self._untyped and written == original and self._fools_int(original, repr(original)):
                return int(original)  # Its short spelling would come back as an unequal Decimal.
        elif isinstance(original, Decimal) and written == str(original):
            text = jsonvalue.dumps(original)
            if self._untyped and isinstance(jsonvalue.loads(text), float):
                return msgspec.Raw(f"{original:f}{_DECIMAL_MARK}")
            return original
        elif isinstance(original, Secret | SecretStr | SecretBytes) and written == str(original):
            raise ValueError("a secret would be stored as stars; keep it in the effect's client")
        return written

    def _mend_set(self, written: list[Any], original: set[Any] | frozenset[Any]) -> list[Any]:
        # The two dumps of a set need not be in one order, so members are paired by their JSON.
        write = _ANY.serializer.to_python
        plain = [write(item, mode="json") for item in original]
        mended = list(map(self._mend, plain, original))
        if sorted(map(_unordered, plain)) != sorted(map(_unordered, written)):
            mended = written  # The type has a serializer of its own.
        return sorted(mended, key=jsonvalue.canonical)


_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class _NeedsDecimals(Exception):
    """The JSON holds a number that a float would change."""


def _sets_as_lists(value: Any) -> Any:
    """A copy with a sorted list in place of each set."""
    if isinstance(value, set | frozenset):
        return sorted(
            map(_sets_as_lists, value), key=lambda item: _ANY.dump_json(item, warnings=False)
        )
    if isinstance(value, dict):
        return {name: _sets_as_lists(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_sets_as_lists, value))
    if isinstance(value, BaseModel):
        return value.model_copy(update=_sets_as_lists(dict(BaseModel.__iter__(value))))
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _sets_as_lists(getattr(value, field.name)))
    return value


def _contents(raw: bytes) -> tuple[list[bytes], list[bytes]]:
    """Its numbers and its texts, sorted, since a validator that uses a set can shuffle a list."""
    found = _NUMBER_OR_TEXT.findall(jsonvalue.canonical(jsonvalue.loads(raw)))
    return sorted([it for it, _ in found if it]), sorted([it for _, it in found if it])


def _unordered(value: Any) -> list[int]:
    return sorted(jsonvalue.dumps(value))


def explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors(include_url=False)[:_MAX_PROBLEMS]:
        place = ".".join(str(part)[:40] for part in problem["loc"]) or "the payload"
        message = problem["msg"]
        if problem["type"] in _QUOTES_INPUT:
            message = _QUOTES_INPUT[problem["type"]].format_map(problem.get("ctx", {}))
        elif problem["type"] in ("value_error", "assertion_error"):
            # A validator's own message often quotes what it refused.
            given = re.escape(str(problem["input"])[:200])
            message = re.sub(rf"(?<!\w){given}.*" if given else "$^", "...", message, flags=re.S)
        message = re.sub(r"[\x00-\x1f]", " ", f"{place}: {message[:200]}")
        problems.append(message)
    if error.error_count() > _MAX_PROBLEMS:
        problems.append(f"and {error.error_count() - _MAX_PROBLEMS} more")
    return "; ".join(problems)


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
