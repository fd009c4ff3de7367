"""Reading values out of an answer by JSON Pointer (RFC 6901)."""

from collections.abc import Mapping
from typing import Any

MISSING = object()


def at(document: Any, pointer: str) -> Any:
    for part in pointer.split("/")[1:]:
        name = part.replace("~1", "/").replace("~0", "~")
        if isinstance(document, list) and name.isdecimal() and int(name) < len(document):
            document = document[int(name)]
        elif isinstance(document, dict) and name in document:
            document = document[name]
        else:
            return MISSING
    return document


def pick(document: Any, places: Mapping[str, str]) -> dict[str, Any]:
    picked = {name: at(document, place) for name, place in places.items()}
    return {name: None if value is MISSING else value for name, value in picked.items()}


def holds(document: Any, places: Mapping[str, str]) -> bool:
    """Whether every place exists, and at least one has a value."""
    values = [at(document, place) for place in places.values()]
    return MISSING not in values and any(it not in (None, "") for it in values)
