"""The content lines that iCalendar and vCard share (RFC 5545 section 3.1, RFC 2426)."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

_MAX_OCTETS = 75
_BREAK = re.compile(r"\r\n|[\r\n\u2028\u2029]")
_PARTS = re.compile(r'(?:[\w-]+\.)?([\w-]+)(?:"[^"]*"|[^":])*:(.*)', re.DOTALL)


def escape(text: str) -> str:
    return _BREAK.sub(r"\\n", re.sub(r"([\\;,])", r"\\\1", text))


def _unescape(value: str) -> str:
    return re.sub(r"\\(.)", lambda it: "\n" if it[1] in "nN" else it[1], value)


def moment(at: datetime) -> str:
    return re.sub("[-:]", "", at.astimezone(UTC).isoformat(timespec="seconds")[:19]) + "Z"


def write(lines: Iterable[str]) -> bytes:
    """Long lines are folded between characters, never within one."""
    written = bytearray()
    for line in lines:
        used = 0
        for octets in map(str.encode, line):
            if used + len(octets) > _MAX_OCTETS:
                written += b"\r\n "
                used = 1
            written += octets
            used += len(octets)
        written += b"\r\n"
    return bytes(written)


def read(content: bytes) -> list[str]:
    unfolded = re.sub(rb"\r?\n[ \t]", b"", content).decode("utf-8-sig")
    return [line for line in re.split(r"\r?\n", unfolded) if line]


def name_of(line: str) -> str:
    parts = _PARTS.fullmatch(line)
    return parts[1].upper() if parts else ""


def head_of(line: str) -> str:
    """A line without its value: its group, name and parameters, and the colon."""
    parts = _PARTS.fullmatch(line)
    return line[: parts.start(2)] if parts else line


def holds(lines: Iterable[str], name: str, text: str) -> bool:
    """Some clients turn a UID into a URN when they save an item."""
    return text.lower() in (it.lower().removeprefix("urn:uuid:") for it in values(lines, name))


def values(lines: Iterable[str], name: str) -> list[str]:
    """The text of each property of this name, whatever its group and parameters."""
    parsed = filter(None, map(_PARTS.fullmatch, lines))
    return [_unescape(parts[2]) for parts in parsed if parts[1].upper() == name]
