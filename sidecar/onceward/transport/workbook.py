"""The sheets of an xlsx file, read by openpyxl's parsers in flat memory.

Even in its read-only mode, openpyxl keeps every text of a workbook and a little of every row.
"""

import sqlite3
from collections.abc import Iterator
from datetime import date
from typing import Any, BinaryIO

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse


class Workbook:
    def __init__(self, file: BinaryIO, db: sqlite3.Connection) -> None:
        """`db` takes the texts that the sheets share."""
        self._db = db
        reader: Any = ExcelReader(file, read_only=True, keep_links=False)
        self._reader = reader
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        custom = dict(enumerate(reader.wb._number_formats, BUILTIN_FORMATS_MAX_SIZE))
        formats = [custom.get(it.numFmtId, "") for it in reader.wb._cell_styles]
        self._digits = {style: len(it) for style, it in enumerate(formats) if set(it) == {"0"}}
        """By style, for a number format such as 00000, which shows 417 as 00417."""
        self.sheets = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
        db.execute("CREATE TABLE texts (text)")
        if shared := reader.package.find(SHARED_STRINGS):
            texts: Any = map(Text.from_tree, self._children(shared.PartName[1:], "sst", "si"))
            db.executemany("INSERT INTO texts VALUES (?)", ((it.content,) for it in texts))

    def __getitem__(self, number: int) -> Any:
        """A shared text, for the parser."""
        return self._db.execute("SELECT * FROM texts WHERE rowid = ?", (number + 1,)).fetchone()[0]

    def rows(self, title: str) -> Iterator[tuple[int, list[str]]]:
        book = self._reader.wb
        formats = book._date_formats, book._timedelta_formats
        parser = WorkSheetParser("", self, True, book.epoch, *formats)
        for row in self._children(self.sheets[title], "sheetData", "row"):
            number, cells = parser.parse_row(row)
            parser.row_dimensions.clear()
            texts = {
                it["column"]: _spelled(it["value"], self._digits.get(it["style_id"], 0))
                for it in cells
            }
            yield number, [texts.get(at + 1, "") for at in range(max(texts, default=0))]

    def _children(self, part: str, parent_tag: str, tag: str) -> Iterator[Any]:
        parent_tag, tag = (f"{{{SHEET_MAIN_NS}}}{it}" for it in (parent_tag, tag))
        with self._reader.archive.open(part) as source:
            for event, node in iterparse(source, ("start", "end")):
                if node.tag == parent_tag:
                    parent = node
                elif node.tag == tag and event == "end":
                    yield node
                    parent.remove(node)


def _spelled(value: Any, digits: int) -> str:
    if isinstance(value, str):
        # Excel stores a carriage return as _x000D_. Each such escape is one unit of UTF-16.
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, int | float) and abs(value) >= 1e15:  # Excel keeps 15 digits.
        return f"{value:E}"
    if type(value) in (int, float) and value % 1 == 0:
        return str(int(value)).zfill(digits)
    return value.isoformat() if isinstance(value, date) else "" if value is None else str(value)
