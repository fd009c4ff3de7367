"""How actions and effects are named. Stored data and providers depend on every byte of this."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct

from onceward.core import jsonvalue, spelling
from onceward.errors import BadInput

MAX_KEY_CHARS = 512
_SHORT = 10**MAX_KEY_CHARS

Kind = Literal["action", "repair", "compensation"]

_ACTION_ID = re.compile(r"[0-9a-f]{24}")
_EXTERNAL_KEY = re.compile(r"[0-9a-f]{32}")


def digest(*parts: str) -> str:
    """Each part is framed by its length, so that no two lists of parts read alike."""
    return sha256("".join([f"{len(part)}:{part}" for part in parts]).encode()).hexdigest()


def action_id(namespace: str, type: str, scope: str, key: str, kind: Kind = "action") -> str:
    """24 hex digits. The first is the slot, which keeps one scope's actions on one shard.

    The kind keeps an agent from naming, and so from forestalling, a repair or a compensation.
    """
    slot = scope or key
    # These are `digest(slot)` and `digest(kind, namespace, type, scope, key)`, without the loops.
    name = (
        f"{len(kind)}:{kind}{len(namespace)}:{namespace}{len(type)}:{type}"
        f"{len(scope)}:{scope}{len(key)}:{key}"
    )
    first = sha256(f"{len(slot)}:{slot}".encode()).hexdigest()[0]
    return first + sha256(name.encode()).hexdigest()[:23]


def compensation_id(parent_id: str, step: str) -> str:
    """In its parent's slot, so that both can be written in one commit."""
    return parent_id[0] + digest("compensation", parent_id, step)[:23]


@lru_cache(maxsize=2048)  # It is asked for at the send and again for the receipt.
def external_key(action_id: str, step: str) -> str:
    """32 hex digits that end in the action's id, so that a callback needs no index to find it.

    The step comes first, so that a provider that cuts references short still tells steps apart.
    """
    return digest("effect", action_id, step)[:8] + action_id


def is_action_id(text: str) -> bool:
    return _ACTION_ID.fullmatch(text) is not None


def action_of(external_key: str) -> str | None:
    return external_key[8:] if _EXTERNAL_KEY.fullmatch(external_key) else None


def key_text(value: Any, what: str) -> str:
    """A key or scope as text: one value as it is, and several as a JSON array of texts."""
    if isinstance(value, list | tuple) and value:
        parts = [_part_text(part, what) for part in value]
        text = parts[0] if len(parts) == 1 else jsonvalue.dumps(parts).decode()
    else:
        text = _part_text(value, what)
    if len(text) > MAX_KEY_CHARS:
        raise BadInput("too_large", f"{what} is longer than {MAX_KEY_CHARS} characters")
    return text


def _part_text(value: Any, what: str) -> str:
    # 7, 7.0 and "7" are one key: a payload model reads all three as the same order.
    if isinstance(value, str) and value.strip():
        return value
    if type(value) is int and abs(value) < _SHORT:
        return str(value)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(str(value))
        if not -MAX_KEY_CHARS < number.adjusted() < MAX_KEY_CHARS:
            raise BadInput("too_large", f"{what} is longer than {MAX_KEY_CHARS} characters")
        text = format(number, "f") if number else "0"
        return text.rstrip("0").rstrip(".") if "." in text else text
    raise BadInput("missing_key", f"{what} must be a number or a string that is not blank")


class Former(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One item of a handler's `formerly`. What is left out was as it is today."""

    type: str = ""
    key: tuple[str, ...] | None = None
    scope: tuple[str, ...] | None = None
    renamed: dict[str, str] = {}
    """Today's name of each payload field that had another."""


def rename_fields(payload: Any, renamed: Mapping[str, str]) -> Any:
    """A field that is there under both names is left alone."""
    if not isinstance(payload, dict):
        return payload
    free = {old: new for old, new in renamed.items() if new not in payload}
    return {free.get(field, field): value for field, value in payload.items()}


def value_at(payload: Any, field: str) -> Any:
    """None if it is missing. `a.b` is the member `b` of `a`, or else a field of that very name."""
    if not isinstance(payload, dict):
        return None
    if "." not in field:
        return payload.get(field)
    outer, _, inner = field.partition(".")
    nested = value_at(payload.get(outer), inner)
    return payload.get(field) if nested is None else nested


def with_values(payload: Any, values: Mapping[str, Any]) -> Any:
    """A copy of an object, with each value where `value_at` reads it."""
    changed = dict(payload)
    for field, value in values.items():
        outer, dot, inner = field.partition(".")
        if dot and value_at(changed.get(outer), inner) is not None:
            changed[outer] = with_values(changed[outer], {inner: value})
        else:
            changed[field] = value
    return changed


class KeyRule(Struct, frozen=True, kw_only=True):
    """How events of one type become actions. It is pinned in the store, for every pod to use."""

    type: str
    key: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    lane: str = ""
    ordered: bool = False
    consequence: Literal["high", "low"] = "high"
    conceal: tuple[str, ...] = ()
    forms: dict[str, spelling.Form] = {}
    """The key and scope fields whose type takes one value in several spellings."""
    scoped: bool | None = None
    """Whether its actions have a scope. None until its handler or its first event has said."""
    formerly: tuple[Former, ...] = ()
    fields: tuple[str, ...] | None = None
    """All of its payload's, or None if it takes any. Like `formerly`, it is not pinned."""

    @property
    def identity(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.key, self.scope

    def lacking(self, payload: Any) -> list[str]:
        """The key and scope fields that this payload does not have."""
        return [field for field in (*self.key, *self.scope) if value_at(payload, field) is None]

    def normalize(self, payload: Any) -> Any:
        """The payload with its typed key and scope fields in their normal spelling."""
        if not (self.forms and isinstance(payload, dict)):
            return payload
        normal = {}
        for field, form in self.forms.items():
            value = spelling.normal(form, given := value_at(payload, field))
            unchanged = type(given) in (str, int) and type(value) is type(given) and value == given
            if value is not None and not unchanged:
                normal[field] = value
        return with_values(payload, normal) if normal else payload

    def lane_of(self, payload: Any) -> str:
        if not self.lane:
            return self.type
        return lane_name(self.type, fields_text(payload, (self.lane,), "lane"))


def lane_name(type: str, value: str) -> str:
    return f"{type}/{value}"


def fields_text(payload: Any, fields: tuple[str, ...], what: str) -> str:
    """The key, scope or lane that these fields of a payload give."""
    if len(fields) == 1:
        value = value_at(payload, fields[0])
        if type(value) is str and len(value) <= MAX_KEY_CHARS and value.strip():
            return value
    values = [value_at(payload, field) for field in fields]
    if None in values:
        field = fields[values.index(None)]
        raise BadInput("missing_key", f"the payload lacks {field!r}, which is its {what}")
    return key_text(values, f"the {what} ({', '.join(fields)})")
