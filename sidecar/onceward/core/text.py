"""Times as people and events spell them, and text as it is saved and safely shown."""

import json
import re
from functools import lru_cache
from time import gmtime, strftime

_DAY_MS = 24 * 3600 * 1000


@lru_cache(maxsize=1024)  # The actions of one commit share their times.
def iso(at_ms: int) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    second = strftime("%Y-%m-%dT%H:%M:%S", gmtime(at_ms // 1000))
    return f"{second.zfill(19)}.{at_ms % 1000:03}Z"  # Not every system pads the year.


def span(length_ms: int) -> str:
    seconds = max(length_ms, 0) // 1000
    if seconds < 60:
        return f"{seconds} s"
    if seconds < 3600:
        return f"{seconds // 60} min"
    if seconds < 86400:
        return f"{seconds // 3600} h {seconds % 3600 // 60} min".removesuffix(" 0 min")
    return f"{seconds // 86400} d {seconds % 86400 // 3600} h".removesuffix(" 0 h")


def unless_unset(at_ms: int | None) -> int | None:
    """Producers write -1, 0 or the year 1, in any time zone, where they have no time."""
    return at_ms if at_ms is not None and at_ms > _DAY_MS else None


# Controls, separators, marks that reorder the text around them, and what XML or UTF-8 cannot hold.
_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, *, keep: str = "") -> str:
    """Spell out what could move the cursor, forge a line or make 100 read as 001."""
    return _HIDDEN.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with these four bytes.

    It names the byte order and leaves a BOM in the text, so any piece encodes back to its bytes.
    """
    codec = json.detect_encoding(head).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        return codec + ("-le" if head[0] == 0xFF else "-be")
    return codec
