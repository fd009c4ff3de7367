import io
import json
import math
import zlib
from contextlib import suppress
from datetime import timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any

from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from onceward.core import jsonvalue
from onceward.core.jsonvalue import canonical, dumps, fingerprint, loads
from onceward.core.text import iso
from onceward.errors import BadInput, SetupError
from onceward.settings.yamlfile import parse_yaml
from onceward.shapes import Shape
from onceward.transport.cloudevents import decode, decode_http, encode, parse_time
from onceward.transport.files import BadLine, read_events
from onceward.transport.message import Event, Message

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"])
TEXT = st.text(max_size=8) | st.text('"\\:{}[],\n a', max_size=6)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DECIMALS = st.builds("{}e{}".format, st.integers(-(10**30), 10**30), st.integers(-45, 45)).map(
    Decimal
)
NUMBERS = st.integers() | FLOATS | DECIMALS


def nested(leaves):
    return st.recursive(
        st.none() | st.booleans() | TEXT | leaves,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
        max_leaves=10,
    )


VALUES = nested(NUMBERS)
ENVELOPE = (
    b'{"specversion":"1.0","id":"1","source":"/a","type":"t","time":"2026-01-02T12:00:00Z",\n'
    b' "data":{"amount":10.50,"count":1e3,"extra":["\\u00e9",{"a":null}]}}'
)
YAML = b'a: &x {b: [1, "two\\n"]}\nc:\n  <<: *x\n  d: |\n    text\n'
PIECES = st.binary(max_size=3) | st.sampled_from(
    [bytes([byte]) for byte in b'{}[]",:\\\r\n\t0-.e&*!%?']
    + [b"\\ud800", b"1e999", b"9" * 30, b"NaN", b'"data":1,', b'"data_base64":"e30=",', b"---\n"]
)


class Payload(BaseModel):
    amount: Decimal
    count: int
    ratio: float = 0.0
    extra: Any = None


PAYLOAD, ANYTHING = Shape(Payload), Shape(Any)


@st.composite
def damaged(draw, sample):
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(sample)))
        sample = sample[:at] + draw(PIECES) + sample[at + draw(st.integers(0, 3)) :]
    return sample


def meaning(value):
    """What a JSON value stands for, worked out without the code under test."""
    if isinstance(value, dict):
        return {name: meaning(item) for name, item in value.items()}
    if isinstance(value, list):
        return [meaning(item) for item in value]
    if value is None or isinstance(value, bool | str):
        return (type(value), value)
    return Fraction(str(value))


def read_by_the_standard_library(data):
    def members(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    return meaning(json.loads(data, parse_float=Decimal, object_pairs_hook=members))


class Trickle(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, size):
        return self.read(min(size, self.size))


@given(VALUES, st.booleans())
def test_values_survive_writing_and_reading(value, keep_scale):
    assert read_by_the_standard_library(dumps(value)) == meaning(value)
    assert meaning(loads(dumps(value), keep_scale=keep_scale)) == meaning(value)


@given(VALUES)
def test_the_canonical_form_keeps_the_whole_value_so_no_two_share_it(value):
    assert read_by_the_standard_library(canonical(value)) == meaning(value)
    assert canonical(loads(canonical(value))) == canonical(value)


@given(nested(st.integers(-(10**20), 10**20)))
def test_another_encoder_writes_the_same_canonical_form(value):
    peer = json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    assert canonical(value) == peer.encode()


@given(VALUES | st.dictionaries(TEXT, VALUES, max_size=4))
def test_one_walk_gives_what_each_part_gives_alone(value):
    before = repr(value)
    encoded = jsonvalue.encode(value)
    assert repr(value) == before
    assert (encoded.raw, encoded.fingerprint) == (dumps(value), fingerprint(value))
    fields = sorted(value.items()) if isinstance(value, dict) else []
    marks = [zlib.crc32(canonical(field)).to_bytes(4)[2:] for field in fields]
    assert encoded.field_marks == b"".join(marks)
    assert repr(ANYTHING.load(encoded.raw, encoded.only_integers)) == repr(
        ANYTHING.load(encoded.raw)
    )


@given(NUMBERS)
def test_every_spelling_of_a_number_has_one_fingerprint(number):
    exact = Decimal(str(number))
    for text in (f"{exact:f}", f"{exact:e}", f"{exact:.400e}", f"{exact:f}E0"):
        assert fingerprint(loads(text)) == fingerprint(number)


@given(FLOATS.filter(bool))
def test_neighbouring_numbers_differ(number):
    between = Decimal(f"{Decimal(repr(number)):.40e}".replace("e", "1e"))
    assert len({fingerprint(each) for each in (number, math.nextafter(number, 0), between)}) == 3


@given(st.lists(st.tuples(st.text(":a", max_size=2), TEXT), max_size=4), st.booleans())
def test_a_repeated_key_is_always_noticed(pairs, escape):
    colon = "\\u003a" if escape else ":"
    members = (":".join(json.dumps(part).replace(":", colon) for part in pair) for pair in pairs)
    accepted = False
    with suppress(BadInput):
        accepted = loads("{" + ",".join(members) + "}") == dict(pairs)
    assert accepted == (len(dict(pairs)) == len(pairs))


@given(damaged(ENVELOPE) | st.binary())
def test_damaged_json_is_refused_or_read_as_others_read_it(data):
    with suppress(BadInput):
        value = loads(data)
        assert meaning(value) == read_by_the_standard_library(data)


@given(VALUES)
def test_untyped_values_load_back_equal(value):
    assert ANYTHING.load(ANYTHING.dump(value)) == value


@given(st.builds(Payload, amount=DECIMALS, count=st.integers(), ratio=FLOATS, extra=VALUES))
def test_models_load_back_equal(payload):
    assert PAYLOAD.load(PAYLOAD.dump(payload)) == payload


@given(damaged(b'{"amount":10.50,"count":1e3,"ratio":0.1,"extra":[1.5]}'))
def test_a_damaged_payload_is_refused_or_loaded(raw):
    with suppress(BadInput):
        assert isinstance(PAYLOAD.load(raw), Payload)


@given(
    st.lists(st.text(min_size=1), min_size=3, max_size=3),
    VALUES,
    st.none() | st.integers(-(10**13), 10**14),
    st.dictionaries(st.sampled_from(["actionkey", "subject", "x1"]), TEXT),
)
def test_events_survive_encoding(names, data, time_ms, attributes):
    read = decode(Message("t", 0, 0, encode(Event(*names, data, time_ms, attributes))))
    assert ([read.id, read.source, read.type], read.time_ms) == (names, time_ms)
    assert meaning(read.data) == meaning(data)
    assert {name: text for name, text in read.attributes.items() if name != "time"} == attributes


@given(
    damaged(ENVELOPE),
    st.booleans(),
    st.lists(
        st.tuples(
            st.sampled_from(["content-type", "ce-id", "ce-time", "ce-data", "ce-", "ce-X"]) | TEXT,
            damaged(b"application/cloudevents+json") | damaged(b'"%C3%A9"') | st.just(b""),
        ),
        max_size=3,
    ),
)
def test_a_damaged_event_is_refused_or_can_be_encoded(body, binary, headers):
    if binary:
        headers = [(f"ce-{n}", b"1.0") for n in ("specversion", "id", "source", "type")] + headers
    with suppress(BadInput):
        assert encode(decode(Message("t", 0, 0, body, headers)))
    with suppress(BadInput):
        assert encode(decode_http([(n, v.decode("latin-1")) for n, v in headers], body))


@given(st.datetimes().filter(lambda at: 1 < at.year < 9999), st.integers(-1439, 1439))
def test_times_agree_with_the_standard_library(moment, minutes):
    moment = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    behind = moment - moment.fromisoformat(iso(parse_time(moment.isoformat())))
    assert timedelta(0) <= behind < timedelta(milliseconds=1)


@given(damaged(b"9999-12-31T23:59:59.123-01:00"))
def test_a_damaged_time_is_refused_or_can_be_written(text):
    with suppress(BadInput):
        time_ms = parse_time(text.decode("latin-1"))
        assert iso(time_ms).endswith("Z")


@given(
    st.lists(nested(st.integers()), max_size=3),
    st.sampled_from([None, 0, 2, "\t"]),
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\r"]),
    ENCODINGS,
    st.integers(1, 64),
)
def test_any_sound_file_is_read_whole(payloads, indent, array, newline, encoding, chunk):
    entries = [{"type": "t", "data": payload} for payload in payloads]
    parts = [entries] if array else entries
    text = newline.join(json.dumps(part, indent=indent, ensure_ascii=False) for part in parts)
    data = text.replace(newline, "\n").replace("\n", newline).encode(encoding)
    assert [decode(item).data for item in read_events(Trickle(data, chunk), "f")] == payloads


@given(
    damaged(ENVELOPE + b"\n" + ENVELOPE)
    | damaged(b"[" + ENVELOPE + b",\n" + ENVELOPE + b"]")
    | damaged(ENVELOPE.decode().encode("utf-16"))
    | st.binary(),
    st.integers(1, 9),
)
def test_a_damaged_file_keeps_its_bytes_however_it_arrives(data, chunk):
    items = list(read_events(io.BytesIO(data), "f"))
    assert items == list(read_events(Trickle(data, chunk), "f"))
    assert all(item.raw in data for item in items if isinstance(item, BadLine))


@given(damaged(YAML) | st.binary())
def test_damaged_yaml_is_refused_or_is_json(data):
    with suppress(SetupError):
        assert dumps(parse_yaml(data, "f")).startswith(b"{")
