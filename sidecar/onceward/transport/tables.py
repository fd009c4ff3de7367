"""The rows of a CSV, JSON Lines or xlsx file, as people and spreadsheets save them.

The caller names the columns that it needs. The header is the first row that has them all, which
also tells the delimiter and the sheet, and passes over any title. A list of keys needs no header.
"""

import csv
import io
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from zipfile import ZipFile

import msgspec
from msgspec import Struct

from onceward.core.text import detect_encoding
from onceward.errors import BadInput

MAX_TITLE_ROWS = 100
MAX_LINE_CHARS = 1024 * 1024
MAX_UNPACKED_BYTES = 2 * 1024**3

_PADDING = " \0\t\r\n\xa0\u2007\u202f\u3000\u200b\u200e\u200f\u2060\ufeff"
_KEPT_AS_TEXT = re.compile(r"""=?"(.*)"|'(.*?)'?""", re.DOTALL)
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_LISTED = re.compile(r'\d+\) (".*")|\|([^|]*)\|')
"""As redis-cli or a database's client prints a key at a terminal."""
_ESCAPED = re.compile(r'\\(x[0-9a-f]{2}|u[0-9a-fA-F]{4}|["/\\])')
_OBJECT = re.compile(r'^ *\{\s*"[^"]', re.MULTILINE)
"""A key may start with a brace too, and a comment may come first."""
RULING = re.compile(r"[-+:]{3,}|[][]|```\w*|\(\d+ rows?( affected)?\)|\d+ rows? in set.*|sep=.?")
TOTAL = re.compile(
    r"(?i:(grand |sub-?)?(total[es]?|totaal|sum|(zwischen|gesamt)?summe|gesamt|somme|suma))"
    r"( [A-Z]{3}| \(.*\)| for .*)?(:.*)?"
)
_json = msgspec.json.Decoder(dict[str, Any], float_hook=str).decode

_Numbered = Iterable[tuple[int, Sequence[str]]]


class Row(Struct, frozen=True, gc=False):
    place: str
    """Such as `line 7`, for a person to find it by."""
    cells: dict[str, str]
    """Each that is not empty, by the `column_name` of its column."""
    remark: bool = False
    """It looks like a total or a footnote."""
    fault: str = ""
    """Why it could be misread."""
    json: str = ""
    """Its line, if it is from JSON Lines."""


def column_name(text: str) -> str:
    return " ".join(_clean(text).casefold().split())


def read_table(
    path: Path,
    columns: Sequence[str],
    sheets: Sequence[str] = (),
    done: Callable[[int], None] = lambda _bytes: None,
    *,
    of_keys: bool = False,
) -> Iterator[Row]:
    """Raises `BadInput` where a cell of `columns`, given by `column_name`, could be misread.

    A table `of_keys` yields such a row with its `fault`, and may be one column without a header.
    """
    with path.open("rb") as file:
        head, told = file.peek(4)[:4], 0
        if head == b"\xd0\xcf\x11\xe0":
            raise _refusal("it is an xls file, or has a password; save it as xlsx or CSV")
        text = io.TextIOWrapper(file, detect_encoding(head), "replace", newline="")
        is_zip = head == b"PK\x03\x04"
        rows = _workbook(file, columns, sheets) if is_zip else _text(text, columns, of_keys)
        for count, row in enumerate(rows):
            fault = row.fault or next(filter(None, [_damage(row, it) for it in columns]), "")
            if fault and not of_keys:
                raise _refusal(fault)
            yield msgspec.structs.replace(row, fault=fault) if fault else row
            if count % 1000 == 0 and file.seekable():
                done(file.tell() - told)
                told = file.tell()


def _damage(row: Row, name: str) -> str:
    cell = row.cells.get(name, "")
    if "\ufffd" in cell:
        return f"{row.place}: {cell[:60]!r} is not UTF-8; save the file as CSV UTF-8"
    return str(rounded(row.place, cell)) if _ROUNDED.fullmatch(cell) else ""


def rounded(place: str, cell: str) -> BadInput:
    return _refusal(
        f"{place}: a spreadsheet seems to have turned a value into {cell}, and what it was is "
        "lost; use the file as it was exported, or import that column as text"
    )


def _text(text: TextIO, columns: Sequence[str], of_keys: bool) -> Iterator[Row]:
    lines = _lines(text)
    first = list(islice(lines, MAX_TITLE_ROWS))
    opening = "".join(first).lstrip()
    if re.match(r"\[\s*[{\]]", opening):
        raise _refusal("it is one JSON array; make JSON Lines of it, as with jq -c '.[]'")
    if _OBJECT.search(opening) if of_keys else opening.startswith("{"):
        return _objects(chain(first, lines), columns)
    declared = re.match(r'"?sep=(.)', opening, re.IGNORECASE)
    readings = {
        it: [cells for _, cells in _records(first, it, strict=False)]
        for it in (declared[1] if declared else ",;\t|")
    }
    delimiter = max(readings, key=lambda it: len(_header(readings[it], columns)))
    header = _header(readings[delimiter], columns)
    if of_keys and len(columns) == 1 and len([it for it in header if it]) <= 1:
        filled = [[sum(map(bool, it)) for it in rows if any(it)] for rows in readings.values()]
        if not any(2 * sum(it > 1 for it in sizes) > len(sizes) for sizes in filled):
            return _listed(chain(first, lines), columns[0], titled=bool(header))
    if not header:
        raise _no_header(columns, chain(*readings.values()))
    return _below_header("line ", _records(chain(first, lines), delimiter), columns)


def _listed(lines: Iterable[str], column: str, titled: bool) -> Iterator[Row]:
    """Above a header only a line with a space is a title, since the header may be a key too."""
    for number, line in enumerate(lines, 1):
        line = line.strip(_PADDING + ",;")
        if listed := _LISTED.fullmatch(line):
            line = listed[1] or listed[2]
        cell = _clean(line).replace('""', '"') if line.startswith('"') else _clean(line)
        if column_name(cell) == column:
            titled = False
        elif line.startswith('"') and _ESCAPED.search(line):
            remedy = "list the keys as they are, as redis-cli --raw and jq -r do"
            fault = f"line {number}: its key is written with an escape; {remedy}"
            yield Row(f"line {number}", {}, fault=fault)
        elif cell and not (RULING.fullmatch(cell) or (titled and " " in cell)):
            yield Row(f"line {number}", {column: cell})


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS:
            raise _refusal(f"a line is longer than {MAX_LINE_CHARS} characters")
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _records(lines: Iterable[str], delimiter: str, strict: bool = True) -> _Numbered:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise _refusal(f"line {number} is not CSV: {error}; check its quotes") from None


def _objects(lines: Iterable[str], columns: Sequence[str]) -> Iterator[Row]:
    unseen, names = set(columns), list[str]()
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                cells = dict(_flattened("", _json(line)))
            except (msgspec.DecodeError, RecursionError) as error:
                fault = f"line {number} is not one JSON object: {error}"
                yield Row(f"line {number}", {}, fault=fault)
                continue
            unseen, names = unseen.difference(cells), names or list(cells)
            yield Row(f"line {number}", {name: it for name, it in cells.items() if it}, json=line)
    if unseen:
        raise _no_header(sorted(unseen), [names])


def _flattened(prefix: str, value: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, it in value.items():
        if isinstance(it, dict):
            yield from _flattened(f"{prefix}{name}.", it)
        else:
            yield column_name(prefix + name), "" if it is None else _clean(str(it))


def _workbook(file: BinaryIO, columns: Sequence[str], sheets: Sequence[str]) -> Iterator[Row]:
    from onceward.transport.workbook import Workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and charts.
    try:
        if sum(it.file_size for it in ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
            raise _refusal(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes; save it as CSV")
        with closing(sqlite3.connect("")) as db:
            book = Workbook(file, db)
            tops = {
                title: [cells for _, cells in islice(book.rows(title), MAX_TITLE_ROWS)]
                for title in book.sheets
            }
            fit = [title for title, top in tops.items() if _header(top, columns)]
            if not fit:
                raise _no_header(columns, chain(*tops.values()))
            if not set(sheets) <= set(fit) or (len(fit) > 1 and not sheets):
                raise _refusal(f"the sheets with these columns are {fit}; choose with --sheet")
            for title in dict.fromkeys(sheets or fit):
                yield from _below_header(f"{title} row ", book.rows(title), columns)
    except BadInput:
        raise
    except Exception as error:  # The library has no error of its own for a damaged file.
        raise _refusal(f"it cannot be read as xlsx: {error!r}; save it as xlsx or CSV") from None


def _header(rows: Iterable[Sequence[str]], columns: Sequence[str]) -> list[str]:
    named = ([column_name(it) for it in cells] for cells in rows)
    return next((names for names in named if set(columns) <= set(names)), [])


def _below_header(label: str, rows: _Numbered, columns: Sequence[str]) -> Iterator[Row]:
    rows = iter(rows)
    header = _header((cells for _, cells in rows), columns)
    if twice := [name for name in columns if header.count(name) > 1]:
        raise _refusal(f"several columns are named {twice[0]!r}; rename all but one")
    names = [
        name if name and header.count(name) == 1 else f"column {at}"
        for at, name in enumerate(header, 1)
    ]
    for number, raw in rows:
        place, cells = f"{label}{number}", [_clean(it) for it in raw]
        filled = [it for it in cells if it]
        if columns[0] in map(str.casefold, filled) and (again := _header([cells], columns)):
            if again != header:
                raise _refusal(f"{place} starts another table; give each a file of its own")
        elif filled:
            remark = bool(TOTAL.fullmatch(filled[0]))
            remark |= len(filled) == 1 and (len(header) > 2 or len(cells) < len(header))
            fault = ""
            if any(cells[len(header) :]) and label == "line " and not remark:
                fault = f"{place} has more cells than the header; check its quotes"
            yield Row(place, {k: v for k, v in zip(names, cells, strict=False) if v}, remark, fault)


def _clean(cell: str) -> str:
    """Without padding, or the marks that keep a spreadsheet from reading it as a number."""
    cell = cell.strip(_PADDING)
    kept = _KEPT_AS_TEXT.fullmatch(cell)
    return (kept[1] or kept[2] or "").strip(_PADDING) if kept else cell


def _no_header(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> BadInput:
    widest = max(([it for it in cells if it] for cells in rows), key=len, default=[])
    found = ", ".join(widest)[:500] or "nothing"
    return _refusal(
        f"no header names {' and '.join(map(repr, columns))}; the likeliest has: {found}"
        + (". Save the file as CSV UTF-8" if "\ufffd" in found else "")
    )


def _refusal(reason: str) -> BadInput:
    return BadInput("invalid_payload", reason)
