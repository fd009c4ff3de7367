"""The keys in a file: the columns of a table, or the lines of a guard's key space."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from onceward.core import jsonvalue
from onceward.core.text import printable
from onceward.errors import BadInput
from onceward.transport.tables import RULING, TOTAL, Row, column_name, read_table

_RESULT = "result"
_FIELD = re.compile(r"\{([\w.]+)\}")
_DAMAGED = re.compile(r"#[A-Z/0]+[!?]|#?N/A|#{3,}|-|NULL|nan|NaN|\\N|\(nil\)|.*\x1b\[.*")
"""What a spreadsheet or a database writes for no value, or a value in a terminal's colours."""
_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d)T00:00:00$")

_Pattern = tuple[re.Pattern[str], list[str]]
"""With the field of each of its groups."""


class KeyColumns(Struct, frozen=True):
    fields: Sequence[str]
    """Those that every row must give."""
    optional: Sequence[str] = ()
    columns: dict[str, str] = {}
    """By field, its column where that has another name."""
    pattern: str = ""
    """Such as `charged:{customer}:{order}`. It is matched with the column `key`."""
    sheets: Sequence[str] = ()

    def column(self, field: str) -> str:
        return column_name(self.columns.get(field, field))


class KeyRow(Struct, frozen=True, gc=False):
    place: str
    values: dict[str, Any] = {}
    result: bytes = b""
    """JSON, or empty if the row has none."""
    fault: str = ""
    exact: bool = False
    """No spreadsheet or data frame can have formatted its values."""


def read_keys(path: Path, layout: KeyColumns, done: Callable[[int], None]) -> Iterator[KeyRow]:
    """Raises `BadInput` only where the rest of the file cannot be read."""
    pattern, known = _compiled(layout), [*layout.fields, *layout.optional, _RESULT]
    if pattern:
        known = ["key", *[it for it in known if it not in _FIELD.findall(layout.pattern)]]
    if unknown := layout.columns.keys() - set(known):
        raise BadInput("refused", f"--column names {min(unknown)!r}; it takes {', '.join(known)}")
    needed = [it for it in known if it in layout.fields or (pattern and it == "key")]
    named = [layout.column(it) for it in dict.fromkeys([*needed, *layout.columns])]
    wanted = {field: layout.column(field) for field in known}
    for row in read_table(path, named, layout.sheets, done, of_keys=True):
        first = next(iter(row.cells.values()), "")
        if row.remark and (TOTAL.fullmatch(first) or RULING.fullmatch(first)):
            continue
        if len(row.cells) > 1 and not row.json and all(map(RULING.fullmatch, row.cells.values())):
            continue
        try:
            yield _key_row(row, wanted, needed, pattern)
        except BadInput as error:
            yield KeyRow(row.place, fault=str(error))


def _key_row(
    row: Row, wanted: dict[str, str], needed: list[str], pattern: _Pattern | None
) -> KeyRow:
    if row.fault:
        raise BadInput("invalid_payload", row.fault.removeprefix(row.place).lstrip(": "))
    cells: dict[str, Any] = row.cells
    if row.json:  # Its values are exact, and need no cleaning.
        exact = jsonvalue.loads(row.json, keep_scale=True)
        cells = cells | {column_name(name): it for name, it in exact.items()}
    elif not row.place.startswith("line "):  # A workbook stores a date as its midnight.
        cells = {name: _MIDNIGHT.sub(r"\1", it) for name, it in cells.items()}
    values = {field: cells[it] for field, it in wanted.items() if cells.get(it) not in (None, "")}
    result = values.pop(_RESULT, None)
    for field in needed:
        if field not in values:
            raise BadInput("missing_key", f"it has no {wanted[field]}")
        if not row.json and _DAMAGED.fullmatch(values[field]):
            raise BadInput(
                "missing_key",
                f"its {wanted[field]} is {printable(values[field][:80])}, which is no key",
            )
    if pattern:
        if not (found := pattern[0].fullmatch(text := str(values.pop("key")))):
            raise BadInput("missing_key", f"{text[:80]!r} does not match --pattern in one way")
        values |= zip(pattern[1], found.groups(), strict=True)
    if not row.json and result and result[0] in "{[":
        with suppress(BadInput):
            result = jsonvalue.loads(result, keep_scale=True)
    raw = b"" if result is None else jsonvalue.dumps(result)
    if len(raw) > jsonvalue.MAX_BYTES:
        raise BadInput("too_large", f"its result is larger than {jsonvalue.MAX_BYTES} bytes")
    return KeyRow(row.place, values, raw, exact=bool(row.json or pattern))


def _compiled(layout: KeyColumns) -> _Pattern | None:
    """Where it has several fields, none may hold the text that parts them."""
    if not layout.pattern:
        return None
    known = [*layout.fields, *layout.optional]
    parts = _FIELD.split(layout.pattern)
    texts, fields = parts[::2], parts[1::2]
    between = texts[1:-1]
    if not fields or set(fields) - set(known) or len(set(fields)) < len(fields) or "" in between:
        raise BadInput(
            "refused",
            "--pattern takes text and fields, each once and apart from the next: "
            + ", ".join(f"{{{it}}}" for it in known),
        )
    value = "(?:" + "".join(f"(?!{re.escape(it)})" for it in between) + ".)+"
    return re.compile(f"({value})".join(map(re.escape, texts))), fields
