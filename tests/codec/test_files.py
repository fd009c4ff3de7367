import gzip
import io
import json
import tracemalloc

import pytest

from onceward.api.models import ShortEvent
from onceward.errors import SetupError
from onceward.transport.cloudevents import decode
from onceward.transport.files import SHORT_MEMBERS, BadLine, read_events

FULL = {"specversion": "1.0", "id": "7", "source": "/a", "type": "t", "data": {"n": 'é}"😀\u2028'}}
SHORT = {"type": "t", "actionkey": "k", "data": [{"type": "inner"}, {"n": 2**70}]}
GOOD = b'{"type":"t"}'


def read(data):
    return list(read_events(io.BytesIO(data), "in.json"))


def outline(data):
    """Line numbers, negative for the bad lines."""
    return [-item.line if isinstance(item, BadLine) else item.offset for item in read(data)]


def text_of(value, **layout):
    return json.dumps(value, ensure_ascii=False, **layout)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(encoding, bom, newline):
    text = f"{bom}\n{text_of(FULL)}\n \t\n{{oops é\n{text_of(SHORT)}".replace("\n", newline)
    full, bad, short = read(text.encode(encoding))
    assert (full.topic, full.offset, bad.line, short.offset) == ("in.json", 2, 4, 5)
    assert (decode(full).id, decode(full).data) == ("7", FULL["data"])
    assert (decode(short).attributes, decode(short).data) == ({"actionkey": "k"}, SHORT["data"])
    assert bad.raw == "{oops é".encode(encoding) == bad.message.value
    assert str(bad).startswith("in.json, line 4: not valid JSON")


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
def test_layout_and_file_name_do_not_change_an_event(indent, tmp_path):
    expected = [decode(item) for item in read(f"{text_of(SHORT)}\n{text_of(FULL)}".encode())]
    path = tmp_path / "other.json"
    for text in (
        text_of([SHORT, FULL], indent=indent),
        text_of(SHORT, indent=indent) + "\n\ufeff" + text_of(FULL, indent=indent),
    ):
        path.write_text(text, "utf-8")
        assert [decode(item) for item in read_events(path, path.name)] == expected


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b'{"type":',
        b'{"type":"t',
        b'{"data":[',
        b"[1,2]",
        b"7",
        b"{}",
        b"}",
        GOOD + GOOD,
        b"\xff",
    ],
)
def test_a_bad_line_spoils_no_other(line):
    data = b"\n".join([GOOD, line, GOOD, line, b"# note", GOOD])
    assert outline(data) == [1, -2, 3, -4, -5, 6]
    assert read(data)[1].raw == line


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"", []),
        (b"[]", []),
        (b'[\n  {"type":"t"},\n  7,\n  "a,]",\n  {"type":"t"},\n]', [2, -3, -4, 5]),
        (b'[\n  {"type":"t",\n  {"type":"t"}\n]', [-2, 3]),
        (b'[\n  {"type":"t"},\n  {"ty', [2, -3, -1]),
        (b'{\n  "type": "t"\n{\n  "type": "t"\n}', [-1, 3]),
        (b'{\n  "type": "t",},\n  {"type":"inner"}\n' + GOOD, [-1, -3, 4]),
    ],
)
def test_damage_in_arrays_and_pretty_objects_is_contained(data, lines):
    assert outline(data) == lines


@pytest.mark.parametrize(
    ("encoding", "wrong"),
    [("utf-8", b"\xe9"), ("utf-16-le", b"\x01\xd8"), ("utf-32-be", b"\x7f" * 4)],
)
def test_an_undecodable_byte_is_never_guessed_at(encoding, wrong):
    entry = '{\n "type": "caf'.encode(encoding) + wrong + '"\n}'.encode(encoding)
    bad, good = read(entry + '\n{"type":"t"}'.encode(encoding))
    assert (bad.raw, good.offset) == (entry, 4)
    assert f"line 2 has bytes that are not {encoding.upper()}" in bad.reason


def test_a_fault_in_a_pretty_object_names_the_line_of_the_file():
    assert "at line 4" in read(GOOD + b'\n{\n  "type": "t"\n  "data": 1\n}')[1].reason


def test_a_huge_entry_is_passed_in_little_memory():
    stream = io.BytesIO(b'[{"type":"t","data":"' + b"x" * 30_000_000 + b'"},' + GOOD + b"]")
    tracemalloc.start()
    try:
        bad, good = read_events(stream, "big")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert (bad.code, decode(good).type) == ("too_large", "t")


def test_an_array_on_one_line_is_streamed():
    stream = io.BytesIO(b"[" + b",".join([GOOD] * 100_000) + b"]")
    assert next(read_events(stream, "long")).offset == 1
    assert stream.tell() < 100_000


def test_archives_and_missing_files_are_named(tmp_path):
    (bad,) = read(gzip.compress(GOOD, mtime=0))
    assert "unpack" in bad.reason
    with pytest.raises(SetupError, match=r"cannot read .*absent"):
        list(read_events(tmp_path / "absent"))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("not_before", "did you mean 'notbefore'?"),
        ("expiry-time", "did you mean 'expirytime'?"),
        ("action_key", "did you mean 'actionkey'?"),
        ("cents", "the payload goes in 'data'"),
    ],
)
def test_a_short_form_refuses_a_member_that_it_would_ignore(name, hint):
    bad, good = read(text_of(SHORT | {name: "x"}).encode() + b"\n" + GOOD)
    assert (bad.code, bad.reason) == ("invalid_payload", f"the member {name!r} is unknown; {hint}")
    assert good.offset == 2


def test_a_short_form_has_the_members_that_it_has_over_http_in_any_case():
    assert {*ShortEvent.__struct_fields__, "signer", "signature"} == SHORT_MEMBERS
    short, full = read(
        f'{{"type": "t", "notBefore": "x"}}\n{text_of(FULL | {"own": "y"})}'.encode()
    )
    assert (decode(short).attributes, decode(full).attributes) == ({"notbefore": "x"}, {"own": "y"})
