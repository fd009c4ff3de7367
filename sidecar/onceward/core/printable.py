"""Text from events and providers, made safe to show in a terminal, a report or a page."""

import re

# Controls, separators, marks that reorder the text around them, and what XML or UTF-8 cannot hold.
_HIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, *, keep: str = "") -> str:
    """Spell out what could move the cursor, forge a line or make 100 read as 001."""
    return _HIDDEN.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
