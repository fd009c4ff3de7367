"""YAML files as people save them, read by the rules of YAML 1.2: `no` and `12:30` are text."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from onceward.core.text import detect_encoding
from onceward.errors import SetupError

MAX_YAML_BYTES = 1024 * 1024

_MAX_DEPTH = 64
_MAX_NODES = 20_000
_MAX_EXPANDED = 2 * MAX_YAML_BYTES
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NO_BREAK_SPACE = re.compile(r"^ *(?:-|[\w-]+:)?\xa0", re.MULTILINE)
_RETYPE = "there is a no-break space, as in text copied from a web page; type a plain one"
_SURROGATE = re.compile("[\ud800-\udfff]")
# A leading zero keeps digits as text: 0123 is an account or a mode, never 83 or 123.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,99})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a file, empty if it holds only comments, or `SetupError` naming the line."""
    return parse_yaml(read_limited(path), str(path))


def read_limited(path: Path) -> bytes:
    """The bytes of a YAML file that is within the size limit."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_YAML_BYTES:
        raise SetupError(f"{path} is over the limit of 1 MiB; is it the right file?")
    return data


def parse_yaml(data: bytes, name: str) -> dict[str, Any]:
    """As `read_yaml`. Errors never quote a value, since these files hold secrets."""
    text = _decode(data, name)
    try:
        return _parse(text, name)
    except SetupError:
        if found := _NO_BREAK_SPACE.search(text):  # It looks right, so the error would baffle.
            _fail(name, text.count("\n", 0, found.start()) + 1, _RETYPE)
        raise


def _parse(text: str, name: str) -> dict[str, Any]:
    import yaml

    try:
        return _Builder(yaml.parse(text, Loader=yaml.SafeLoader), name).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        _fail(name, line, "there is a control character; remove it")
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark
        problem = re.split(r", but | ['\"]", error.problem or "")[0]
        found = text[at.index : at.index + 1] if at else ""
        if found == "\t":
            problem = "there is a tab; use spaces"
        elif found in ("`", "@", "%"):
            problem = "text that starts with `, @ or % needs quotes"
        elif error.context_mark and error.context:
            problem += f" {error.context} from line {error.context_mark.line + 1}"
        _fail(name, at.line + 1 if at else 1, f"not valid YAML: {problem}")
    except (ValueError, OverflowError):
        raise SetupError(f"{name}: an escape names no character; use single quotes") from None


def _decode(data: bytes, name: str) -> str:
    encoding = detect_encoding(data[:4])
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n?|\n", data[: error.start].decode(encoding)))
        _fail(name, line, f"there are bytes that are not {encoding.upper()}; save it as UTF-8")


def _fail(name: str, line: int, problem: str) -> NoReturn:
    raise SetupError(f"{name}, line {line}: {problem}") from None


class _Builder:
    """Builds values from parser events, so that limits apply before anything expands."""

    def __init__(self, events: Iterator[Any], name: str) -> None:
        self._events = events
        self._name = name
        self._anchors: dict[str, Any] = {}
        self._size = 0
        self._nodes = 0

    def document(self) -> dict[str, Any]:
        found: dict[str, Any] | None = None
        for event in self._events:
            if _kind(event) == "DocumentStart":
                start = next(self._events)
                value = self._value(start, 0)
                if value is None:
                    continue
                if found is not None:
                    self._fail(event, "a second document starts here; keep one")
                if not isinstance(value, dict):
                    self._fail(start, "the file must be a mapping, with lines like `name: value`")
                found = value
        return found or {}

    def _value(self, event: Any, depth: int) -> Any:
        kind = _kind(event)
        if kind == "Alias":
            if event.anchor not in self._anchors:
                self._fail(
                    event, "this alias has no anchor before it; quote text that starts with *"
                )
            self._count(event, self._anchors[event.anchor], depth)
            return self._anchors[event.anchor]
        if event.tag is not None and (kind, event.tag) != ("Scalar", "tag:yaml.org,2002:str"):
            self._fail(event, "tags are not supported; quote text that starts with !")
        value = getattr(event, "value", None)
        self._count(event, value, depth)
        if kind == "Scalar":
            if _SURROGATE.search(event.value):
                self._fail(event, "an escape names no character; write the character itself")
            value = event.value if event.style or event.tag else _plain(event.value)
        elif kind == "SequenceStart":
            value = [self._value(item, depth + 1) for item in self._until("SequenceEnd")]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key in self._until("MappingEnd"):
            if _kind(key) != "Scalar":
                self._fail(key, "a key must be plain text; quote a value that starts with {{")
            if not key.style and "\xa0" in key.value:
                self._fail(key, _RETYPE)
            self._value(key, depth)
            if key.value in lines:
                self._fail(key, f"{key.value[:60]!r} is also on line {lines[key.value]}; keep one")
            lines[key.value] = key.start_mark.line + 1
            value = self._value(next(self._events), depth)
            if key.value != "<<" or key.style:
                own[key.value] = value
                continue
            for part in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    self._fail(key, "only mappings can be merged with <<")
                merged |= part
        return merged | own

    def _until(self, end: str) -> Iterator[Any]:
        while _kind(event := next(self._events)) != end:
            yield event

    def _count(self, event: Any, value: Any, depth: int) -> None:
        """Hold a value, with all that is in it, against the limits."""
        self._size += len(value) if isinstance(value, str) else 1
        self._nodes += 1
        if self._size > _MAX_EXPANDED:
            self._fail(event, "aliases expand to over 2 MiB; use fewer")
        if self._nodes > _MAX_NODES:
            self._fail(
                event,
                f"there are over {_MAX_NODES:,} keys and values, counting what aliases expand to; "
                "is it the right file?",
            )
        if depth > _MAX_DEPTH:
            self._fail(event, f"this is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(value, dict | list):
            for it in chain(*value.items()) if isinstance(value, dict) else value:
                self._count(event, it, depth + 1)

    def _fail(self, event: Any, problem: str) -> NoReturn:
        _fail(self._name, event.start_mark.line + 1, problem)


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")


def _plain(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _CONSTANTS.get(text, text)
