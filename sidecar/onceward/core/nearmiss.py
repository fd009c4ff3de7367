"""What a person may have meant by a name that was pasted from a mail, a chat or a spreadsheet."""

import re
import unicodedata
from collections.abc import Callable

from onceward.core.identity import external_key
from onceward.core.record import Record

_AROUND = " \"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb()<>*.,;:!?\u3002"
_ID_INSIDE = re.compile(r"(?<![0-9a-f])(?:[0-9a-f]{8})?[0-9a-f]{24}(?![0-9a-f])")
_DASHES = dict.fromkeys(range(0x2010, 0x2016), "-")
_SHORTEST_START = 4


def visible(text: str) -> str:
    """Without invisible characters, and with plain letters, digits, spaces and hyphens."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_DASHES)
        text = "".join([it for it in text if unicodedata.category(it) != "Cf"])
    return " ".join(text.split())


def bare(text: str) -> str:
    return visible(text).strip(_AROUND)


def _id_inside(text: str) -> str:
    """Of an address or an event's id, or of an external key that a provider shows as a UUID."""
    plain = bare(text).lower()
    found = _ID_INSIDE.search(plain) or _ID_INSIDE.fullmatch(plain.replace("-", ""))
    return found[0] if found else plain


RESPELLINGS: tuple[Callable[[str], str], ...] = (
    visible,
    bare,
    lambda text: bare(text).lower(),
    lambda text: bare(text).upper(),
    _id_inside,
)


def alike(typed: str, stored: str) -> bool:
    return bare(typed).casefold() == bare(stored).casefold() != ""


def may_name(text: str, record: Record) -> bool:
    """As a key, scope or correlation in another spelling, or as the start of an id."""
    start = bare(text).lower()
    ids = [record.id, *[external_key(record.id, step.name) for step in record.steps]]
    return any(alike(text, it) for it in (record.key, record.scope, record.correlation)) or (
        len(start) >= _SHORTEST_START and any(it.startswith(start) for it in ids)
    )
