"""Templates with `${name}` in them. A value is put in once and is never read as a template."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import AfterValidator, BeforeValidator

from onceward import Rejected
from onceward_handlers.common.web import to_json

Values = Mapping[str, Any]

_PLACE = re.compile(r"\$\$|\$\{([^}]*)\}")


def _path(text: str) -> str:
    if not text.startswith("/") or re.search(r"[?#\s]", text):
        raise ValueError("a path starts with / and holds no space, ? or #; use query")
    return text


def _spelt(value: Any) -> Any:
    return as_text(value) if isinstance(value, int | float) else value


PathTemplate = Annotated[str, AfterValidator(_path)]
Scalar = Annotated[str, BeforeValidator(_spelt)]
"""A template for text, which YAML may have read as a number or a boolean."""


def values_of(payload: Mapping[str, Any], key: str = "") -> dict[str, Any]:
    return {"key": key} | {f"data.{name}": value for name, value in payload.items()}


def names_in(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield from (place[1] for place in _PLACE.finditer(template) if place[1] is not None)
    elif isinstance(template, dict | list | tuple):
        for part in template.values() if isinstance(template, dict) else template:
            yield from names_in(part)


def check_names(where: str, template: Any, known: Collection[str]) -> None:
    for name in names_in(template):
        if name not in known:
            choices = ", ".join(f"${{{it}}}" for it in known) or "no placeholder"
            raise ValueError(f"{where} uses ${{{name}}}, but can use {choices}")


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value).decode()


def fill_text(template: str, values: Values) -> str:
    return _PLACE.sub(lambda it: "$" if it[1] is None else as_text(values.get(it[1])), template)


def fill_path(template: str, values: Values) -> str:
    """Each value stays within its segment, also on a server that decodes before it routes."""
    encoded = {}
    for name in names_in(template):
        text = as_text(values.get(name))
        if not text.strip(".") or re.search(r"[/\\\x00-\x1f]", text) or text.startswith("..;"):
            raise Rejected(f"{name} goes in a path, so it cannot be empty, dots or hold a slash")
        encoded[name] = quote(text, safe="")
    return fill_text(template, encoded)


def fill_pairs(template: Mapping[str, str], values: Values) -> dict[str, str]:
    return {name: fill_text(it, values) for name, it in template.items() if _given(it, values)}


def fill_json(template: Any, values: Values) -> Any:
    """A string that is just one placeholder keeps its value's type."""
    if isinstance(template, dict):
        return {name: fill_json(it, values) for name, it in template.items() if _given(it, values)}
    if isinstance(template, list):
        return [fill_json(it, values) for it in template if _given(it, values)]
    if name := _whole(template):
        return values.get(name)
    return fill_text(template, values) if isinstance(template, str) else template


def _whole(template: Any) -> str | None:
    place = _PLACE.fullmatch(template) if isinstance(template, str) else None
    return place[1] if place else None


def _given(template: Any, values: Values) -> bool:
    """What stands for an optional field that the payload lacks is left out."""
    name = _whole(template)
    return not name or name in values
