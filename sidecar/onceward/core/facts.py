"""Writing a fact again without dropping what a newer release has stored in it."""

from typing import Any

from msgspec import Struct, json


def encode_over(old: bytes, new: Struct) -> bytes:
    """`new` as JSON, with the members of `old` that its type does not know."""
    if not old:
        return json.encode(new)
    known = json.decode(json.encode(json.decode(old, type=type(new))))
    return json.encode(_merge(json.decode(old), known, json.decode(json.encode(new))))


def _merge(old: Any, known: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    kept = {name: _merge(old.get(name), known.get(name), value) for name, value in new.items()}
    return kept | {name: value for name, value in old.items() if name not in known}
