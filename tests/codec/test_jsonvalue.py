from decimal import Decimal

import pytest

from onceward.core.jsonvalue import (
    MAX_DEPTH,
    MAX_DIGITS,
    canonical,
    differing_fields,
    dumps,
    encode,
    fingerprint,
    loads,
)
from onceward.errors import BadInput


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("18446744073709551617", 18446744073709551617),
        ("-9223372036854775809", -9223372036854775809),
        ("19999999999999999999", 19999999999999999999),
        ("9" * MAX_DIGITS, 10**MAX_DIGITS - 1),
        ("0.1", 0.1),
        ("10.50", 10.5),
        ("1e2", 100.0),
        ("0.10000000000000000001", Decimal("0.10000000000000000001")),
        ("9007199254740993.0", Decimal("9007199254740993.0")),
        ("1e400", Decimal("1e400")),
        ("1e-400", Decimal("1e-400")),
        ("\ufeff[]", []),
        ('{"\\u003a":"\\ud83d\\ude00"}', {":": "😀"}),
        (f'"{"7" * 2000}"', "7" * 2000),
    ],
    ids=lambda value: str(value)[:24],
)
def test_values_are_read_exactly(text, value):
    for read in (loads(text), loads(text.encode())):
        assert read == value
        assert type(read) is type(value)


def test_trailing_zeros_can_be_kept():
    text = b"[10.50,1.0,2.5,0.00]"
    assert dumps(loads(text, keep_scale=True)) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a":1,"a":1}', "'a' appears twice"),
        (b'[{"a":1,"\\u0061":2}]', "'a' appears twice"),
        (b'{"a":1,"a":"\\u003a"}', "'a' appears twice"),
        (b'{"a":1,"a":"\\u003A"}', "'a' appears twice"),
        (b"[NaN]", "NaN"),
        (b"-Infinity", "Infinity"),
        (b'"\\ud800"', "surrogate"),
        (b'{"\\udc00":1}', "surrogate"),
        ('"\ud800"', "UTF-8"),
        (b'"caf\xe9"', "byte 5 is not UTF-8"),
        (b"", "not valid JSON"),
        (b'{"a":1,\n?}', "line 2"),
        (b"1" * (MAX_DIGITS + 1), "digits"),
        (b"1" * 200_000, "digits"),
        (b"0." + b"1" * (MAX_DIGITS + 1), "digits"),
        (b"1e999999999", "digits"),
        (b"1e" + b"9" * 40, "digits"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_doubtful_json_is_refused_with_its_cause(data, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        loads(data)
    assert caught.value.code == "invalid_payload"


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 900, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_is_limited(depth, opening, closing):
    assert loads(opening * MAX_DEPTH + '"[{"' + closing * MAX_DEPTH)
    with pytest.raises(BadInput) as caught:
        loads(opening * depth + "1" + closing * depth)
    assert caught.value.code == "too_deep"


def test_writing_keeps_order_and_digits():
    value = {"b": Decimal("10.50"), "a": [2**70, "é", None, []]}
    assert dumps(value) == '{"b":10.50,"a":[1180591620717411303424,"é",null,[]]}'.encode()


@pytest.mark.parametrize("write", [dumps, canonical])
@pytest.mark.parametrize(
    "value",
    [float("nan"), [float("inf")], Decimal("NaN"), {1: 2}, {1}, b"x", "\ud800", 10**MAX_DIGITS],
    ids=lambda value: ascii(value)[:12],
)
def test_what_is_not_json_is_not_written(write, value):
    with pytest.raises(ValueError):
        write(value)


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("[0, -0, -0.0, 0e9, 1.0, 1e2, -12.50, 1E-3]", "[0,0,0,0,1,100,-12.5,0.001]"),
        ("[1e20, 1e21, 1000000000000000000000]", "[100000000000000000000,1e21,1e21]"),
        ("[1e-21, 1e-22, -1.5e-29]", "[0.000000000000000000001,1e-22,-15e-30]"),
        ("1234567890123456789012345.0", "1234567890123456789012345"),
        ('{"😀":1, "\\uffff":2, "b":3, "ab":4, "a":5}', '{"a":5,"ab":4,"b":3,"\uffff":2,"😀":1}'),
        (r'"\/\u0008\t\n\f\r\u001F\u007f\"\\"', '"/\\b\\t\\n\\f\\r\\u001f\x7f\\"\\\\"'),
    ],
)
def test_the_canonical_form_never_changes(text, spelling):
    assert canonical(loads(text)) == spelling.encode()


def test_the_fingerprint_never_changes():
    assert fingerprint({}).hex() == "44136fa355b3678a1146ad16f7e8649e"


def test_marks_name_changed_and_new_fields():
    marks = encode({"order": "a", "cents": 100, "tags": {"x": 1, "y": 2}}).field_marks
    assert len(marks) == 6
    assert differing_fields(marks, {"tags": {"y": 2, "x": 1.0}, "cents": 1e2, "order": "a"}) == []
    assert differing_fields(marks, {"order": "a", "cents": 101, "note": ""}) == ["cents", "note"]


def test_marks_are_bounded():
    wide = {f"f{number:03}": number for number in range(100)}
    assert len(encode(wide).field_marks) == 64
    assert differing_fields(encode(wide).field_marks, wide | {"f003": None}) == ["f003"]
    assert encode([1]).field_marks == b""
