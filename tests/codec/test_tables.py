import json
import re
import tracemalloc
from datetime import date, datetime
from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from onceward.errors import BadInput
from onceward.transport import tables
from onceward.transport.keyfile import KeyColumns, read_keys
from onceward.transport.tables import read_table

CLEAN = "id,Order Ref,amount\nch_1,Müller-7,12\nch_2,007,5\n"
WANTED = [("ch_1", "Müller-7"), ("ch_2", "007")]


@pytest.fixture
def read(tmp_path):
    def rows(content, *sheets):
        path = tmp_path / "export"
        if isinstance(content, dict):
            book = Workbook()
            for title, lines in content.items():
                sheet = book.create_sheet(title)
                for line in lines:
                    sheet.append(line)
            book.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        found = read_table(path, ["order ref", "id"], sheets)
        return [(it.cells["id"], it.cells["order ref"]) for it in found if not it.remark]

    return rows


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";").replace(";12", ";12,50"),
    "sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    "title and total": f"Payments, May\n\n{CLEAN}\n,,\nTotal,,17\nPrinted by ana\n",
    "pages": CLEAN.replace("ch_2", "\ufeffID,order ref,amount\nch_2"),
    "padded": ' ID , "Order\xa0 Ref",amount\nch_1, "Müller-7\u200b",12\n ch_2 ,="007",5\n',
    "apostrophe": CLEAN.replace("007", "'007"),
    "latin-1 in another column": b"note," + CLEAN.encode().replace(b"\nch", b"\ncaf\xe9,ch"),
    "json lines": '\ufeff{"id": "ch_1", "Order Ref": "Müller-7"}\r\n\r\n'
    + json.dumps({"id": "ch_2", "order ref": "007", "more": {"a": [1]}}),
    "workbook": {
        "Summary": [["Payments"], ["Total", 17]],
        "Data": [["May"], [], *[[None, *it.split(",")] for it in CLEAN.splitlines()]],
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(read, name):
    assert read(SAVED[name]) == WANTED


def test_a_workbooks_numbers_and_dates_are_text(read):
    lines = [["id", "order ref"], [7, 12.0], [1.5, datetime(2026, 1, 2, 3, 4)]]
    assert read({"Data": lines}) == [("7", "12"), ("1.5", "2026-01-02T03:04:00")]


def keys_in(path):
    rows = read_keys(path, KeyColumns(["order", "customer"]), lambda _: None)
    return [it.fault or it.values["order"] for it in rows]


def test_a_workbooks_keys_are_read_as_it_shows_them(tmp_path):
    sheet = (book := Workbook()).active
    for order in ("order", 417, 418, "A-1_x000D_\n", "_x005F_x0041_", date(2026, 1, 31)):
        sheet.append([order, "customer" if order == "order" else "acme"])
    sheet["A2"].number_format = "00000"
    book.save(path := tmp_path / "keys.xlsx")
    assert keys_in(path) == ["00417", "418", "A-1", "_x0041_", "2026-01-31"]


def test_an_emoji_that_a_workbook_escapes_in_halves_is_one_character(read):
    lines = [["id", "order ref"], ["_xD83D__xDE00_", "A"]]
    assert read({"Data": lines}) == [("\U0001f600", "A")]
    with pytest.raises(BadInput, match="Data row 2"):
        read({"Data": [lines[0], ["_xD83D_", "A"]]})


def test_a_table_from_a_terminal_gives_its_keys_and_no_others(tmp_path):
    (path := tmp_path / "keys").write_text(
        " order | customer\n-------+---------\n A-1\0  | acme\n"
        " \x1b[31mA-2\x1b[0m | acme\n(2 rows)\n"
    )
    clean, coloured = keys_in(path)
    assert clean == "A-1"
    assert coloured.endswith("which is no key")


def test_several_sheets_that_fit_must_be_chosen_from(read):
    book = {name: [["id", "order ref"], [name, "A"]] for name in ("May", "June")}
    with pytest.raises(BadInput, match=r"'May', 'June'.*--sheet"):
        read(book)
    assert read(book, "June", "May") == [("June", "A"), ("May", "A")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header names 'order ref' and 'id'"),
        ("id;order;amount\n1;2;3\n", "the likeliest has: id, order, amount"),
        ("id,order ref,Order Ref\n1,2,3\n", "several columns are named 'order ref'"),
        (CLEAN + "ch_3,A,1,200\n", "line 4 has more cells"),
        (CLEAN + 'ch_3,"A,1\nch_4,B,1\n', "line 4 is not CSV"),
        (CLEAN + "Refunds\norder ref,id\n", "line 5 starts another table"),
        (CLEAN.encode("cp1252"), "line 2: .* is not UTF-8"),
        (CLEAN.replace("007", "1.23457E+31"), "line 3: a spreadsheet"),
        ({"Data": [["id", "order ref"], [1, 12345678901234567]]}, "Data row 2: a spreadsheet"),
        ('[{"id": 1}]', "one JSON array"),
        ('{"id": 1, "order ref": 2}\n{"id": 1,', "line 2 is not one JSON object"),
        (b"PK\x03\x04 cut short", "cannot be read as xlsx"),
        (b"\xd0\xcf\x11\xe0", "an xls file"),
        pytest.param("x" * 2 * tables.MAX_LINE_CHARS, "a line is longer", id="long line"),
        pytest.param("x" * 200_000, "line 1 is not CSV", id="long cell"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(content)


def test_a_workbooks_length_costs_no_memory(tmp_path):
    """As spreadsheets save it: texts are shared between cells, and each row has a height."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    Workbook().save(empty := tmp_path / "empty.xlsx")

    def peak(count):
        texts = "".join(f"<si><t>{it}</t></si>" for it in ["id", *(f"c{n}" for n in range(count))])
        rows = "".join(f'<row ht="9"><c t="s"><v>{n}</v></c></row>' for n in range(count + 1))
        with ZipFile(empty) as old, ZipFile(path := tmp_path / "long.xlsx", "w") as new:
            parts = {name: old.read(name).decode() for name in old.namelist()}
            listed = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/></Types>'
            parts["[Content_Types].xml"] = re.sub(
                "<Override[^>]*sharedStrings[^>]*>", "", parts["[Content_Types].xml"]
            ).replace("</Types>", listed)
            parts["xl/texts.xml"] = f"<sst {main}>{texts}</sst>"
            parts["xl/worksheets/sheet1.xml"] = (
                f"<worksheet {main}><sheetData>{rows}</sheetData></worksheet>"
            )
            for name, text in parts.items():
                new.writestr(name, text)
        tracemalloc.start()
        try:
            read = enumerate(read_table(path, ["id"]))
            assert sum(it.cells["id"] == f"c{n}" for n, it in read) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    # About 0.9 MB is the same for any length. In one run Python may double a table of its own.
    assert any(peak(8000) < 1_400_000 for _ in range(2))
