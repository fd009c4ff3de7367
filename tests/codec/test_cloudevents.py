import base64
import json
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from cloudevents.core.bindings import http, kafka
from cloudevents.core.v1.event import CloudEvent

from onceward.core.jsonvalue import MAX_BYTES, MAX_DEPTH
from onceward.errors import BadInput
from onceward.transport.cloudevents import complete, decode, decode_http, encode, parse_time
from onceward.transport.message import Event, Message

BASE = {"specversion": "1.0", "id": "1", "source": "/agent", "type": "shop.charge"}
NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)
NOON_MS = 1_767_355_200_000
SAMPLES = Path(__file__).parents[3] / "shared" / "cloudevents-data" / "sdk-java"


def binary(value=b'{"n":1}', *headers, prefix="ce_"):
    base = [(prefix + name, text.encode()) for name, text in BASE.items()]
    return Message("t", 0, 0, value, [*base, *headers])


def structured(*headers, **members):
    return Message("t", 0, 0, json.dumps(BASE | members).encode(), headers)


def sdk_event():
    attributes = {"time": NOON, "actionkey": 'é "%41" 注文', "actionversion": 2}
    return CloudEvent(BASE | attributes | {"datacontenttype": "application/json"}, {"n": [2**70]})


def over_kafka(record):
    return decode(Message("t", 0, 0, record.value, list(record.headers.items())))


def over_http(request):
    return decode_http(list(request.headers.items()), request.body)


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (kafka.to_binary_event, over_kafka),
        (kafka.to_structured_event, over_kafka),
        (http.to_binary_event, over_http),
        (http.to_structured_event, over_http),
    ],
)
def test_the_sdk_is_understood_in_every_mode(write, read):
    event = read(write(sdk_event()))
    assert (event.id, event.source, event.type) == ("1", "/agent", "shop.charge")
    assert (event.data, event.time_ms) == ({"n": [2**70]}, NOON_MS)
    assert event.attributes["actionkey"] == 'é "%41" 注文'
    assert event.attributes["actionversion"] == "2"


def test_the_sdk_understands_what_is_encoded():
    body = encode(Event("1", "/a", "t", {"n": 2**70}, NOON_MS, {"actionkey": "é", "time": "?"}))
    read = http.from_structured_event(http.HTTPMessage({}, body))
    assert (read.get_id(), read.get_time(), read.get_data()) == ("1", NOON, {"n": 2**70})
    assert read.get_extension("actionkey") == "é"


def test_the_java_sdk_samples_are_read_where_they_are_present():
    cases = {"own": json.dumps(BASE | {"subject": None}).encode()}
    cases |= {str(path.relative_to(SAMPLES)): path.read_bytes() for path in SAMPLES.glob("v*/*")}
    for name, body in cases.items():
        if any(word in name for word in ("xml", "text", "decimal")):
            with pytest.raises(BadInput):
                decode(Message(name, 0, 0, body))
        else:
            event = decode(Message(name, 0, 0, body))
            assert (event.id, event.data) == ("1", {} if "json_data" in name else None), name


@pytest.mark.parametrize(
    "message",
    [
        binary(),
        binary(prefix="ce-"),
        binary(prefix="CE_"),
        binary(b'{"n":1}', ("ce_id", b"0"), ("ce_id", b"1")),
        binary(b'{"n":1}', ("ce_source", b'"/agent"'), ("ce_time", b"Fri Jan 02 12:00")),
        binary(b'{"n":1}', ("ce_subject", None), ("x-opt-sequence", b"\xff\x00")),
        binary(b'{"n":1}', ("content-type", b"application/vnd.shop+json")),
        binary(
            b'{"n":1}',
            ("content-type", b"application/json; charset=utf-8"),
            ("ce_datacontenttype", b"application/json"),
        ),
        binary(b'{"n":1}', ("content-type", b"text/json"), ("ce_datacontenttype", b"text/xml")),
        structured(data={"n": 1}),
        structured(
            ("Content-Type", b"Application/CloudEvents+JSON; charset=UTF-8"),
            ("ce_id", b"other"),
            data={"n": 1},
        ),
        structured(("content-type", b"application/json"), data={"n": 1}),
        structured(data_base64=base64.b64encode(b'{"n":1}').decode()),
        structured(specversion="0.3", datacontentencoding="base64", data="eyJuIjoxfQ=="),
    ],
)
def test_real_producers_are_understood(message):
    event = decode(message)
    assert (event.id, event.source, event.type) == ("1", "/agent", "shop.charge")
    assert (event.data, event.time_ms) == ({"n": 1}, None)


def test_a_string_in_data_is_never_decoded_further():
    assert decode(structured(data='{"n":1}')).data == '{"n":1}'
    assert decode(structured(datacontentencoding="base64", data="MQ==")).data == "MQ=="


def test_an_event_in_binary_mode_can_be_sent_on_in_structured_mode():
    event = decode(binary(b'{"n":1}', ("ce_datacontentencoding", b"base64")))
    assert decode(Message("t", 0, 0, encode(event))).data == {"n": 1}


@pytest.mark.parametrize(
    ("value", "read"),
    [('"a \\"b\\""', 'a "b"'), ('"a" "b"', '"a" "b"'), ('5" nail', '5" nail'), ("%2541", "%41")],
)
def test_only_a_whole_quoted_string_is_unquoted_and_percents_are_decoded_once(value, read):
    headers = [(f"ce-{name}", text) for name, text in (BASE | {"actionkey": value}).items()]
    assert decode_http(headers, b"").attributes == {"actionkey": read}


def test_an_overlong_encoding_in_an_http_header_is_refused():
    with pytest.raises(BadInput, match="UTF-8"):
        decode_http([(f"ce-{name}", "%C0%A0") for name in BASE], b"")


def test_extensions_become_lower_case_text():
    event = decode(structured(ioDebeziumLsn=2**40, snapshot=False, txid=None))
    assert event.attributes == {"iodebeziumlsn": "1099511627776", "snapshot": "false"}
    assert event.data is None
    assert decode(binary(None)).data is None


def test_numbers_pass_through_as_written():
    event = decode(binary(b"[10.50,0.10000000000000000001]"))
    assert event.data[1] == Decimal("0.10000000000000000001")
    assert encode(event).endswith(b'"data":[10.50,0.10000000000000000001]}')


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (Message("t", 0, 0, None), "not_cloudevent", "neither"),
        (Message("t", 0, 0, b"hello"), "not_cloudevent", "not valid JSON"),
        (Message("t", 0, 0, b"[]"), "not_cloudevent", "object"),
        (structured(id=None), "not_cloudevent", "id is missing"),
        (structured(ID="2"), "not_cloudevent", "case"),
        (structured(specversion="2.0"), "not_cloudevent", "specversion"),
        (structured(payload={}), "not_cloudevent", "'payload' must be a string"),
        (structured(data=1, data_base64="MQ=="), "not_cloudevent", "both"),
        (structured(("ce_actionkey", b"k")), "not_cloudevent", "'actionkey' is in a header"),
        (binary(b"1", ("ce_type", None)), "not_cloudevent", "ce_type is missing"),
        (binary(b"1", ("ce_actionkey", b"\xff")), "not_cloudevent", "UTF-8"),
        (
            binary(b"[]", ("content-type", b"application/cloudevents-batch+json")),
            "not_cloudevent",
            "alone",
        ),
        (binary(b"{"), "invalid_payload", "not valid JSON"),
        (binary(b"1", ("content-type", b"text/xml")), "invalid_payload", "text/xml"),
        (
            binary(b'"\xc3\xa9"', ("content-type", b"application/json;charset=latin1")),
            "invalid_payload",
            "charset",
        ),
        (structured(data="x", datacontenttype="text/plain"), "invalid_payload", "text/plain"),
        (structured(data_base64="!"), "invalid_payload", "base64"),
        (binary(b"{" * (MAX_BYTES + 1)), "too_large", "payload"),
        (Message("t", 0, 0, b"{" * 2 * MAX_BYTES), "too_large", "event"),
        (structured(data="x" * (MAX_BYTES - 1)), "too_large", "payload"),
        (structured(subject="x" * 40_000), "too_large", "attributes"),
    ],
)
def test_bad_events_are_refused_with_their_cause(message, code, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        decode(message)
    assert caught.value.code == code


@pytest.mark.parametrize(
    "wrap", [lambda data: binary(json.dumps(data).encode()), lambda data: structured(data=data)]
)
def test_both_modes_have_the_same_payload_limits(wrap):
    deepest = json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    for data in (deepest, "x" * (MAX_BYTES - 2)):
        assert decode(wrap(data)).data == data
    with pytest.raises(BadInput) as caught:
        decode(wrap([deepest]))
    assert caught.value.code == "too_deep"


@pytest.mark.parametrize("value", ["%C3%A9", "\xc3\xa9", '"%c3%a9"'])
def test_http_headers_are_unquoted_and_percent_decoded(value):
    headers = [(f"CE-{name}", text) for name, text in (BASE | {"actionkey": value}).items()]
    assert decode_http(headers, b"").attributes == {"actionkey": "é"}


@pytest.mark.parametrize(
    ("text", "extra_ms"),
    [
        ("2026-01-02T12:00:00Z", 0),
        ("2026-01-02t12:00:00.5z", 500),
        ("2026-01-02T13:30:00.123999999+01:30", 123),
        ("2026-01-02 07:00:00-0500", 0),
        ("2026-01-02T12:00Z", 0),
        ('"2026-01-02T13:00:00+01:00[Europe/Paris]"', 0),
        ("2026-01-02T11:59:60Z", 0),
    ],
)
def test_times_are_read(text, extra_ms):
    assert parse_time(text) == NOON_MS + extra_ms


@pytest.mark.parametrize(
    "text",
    [
        "",
        "2026-01-02",
        "2026-01-02T12:00:00",
        "2026-02-30T12:00Z",
        "1767355200",
        "0001-01-01T00:00+01",
    ],
)
def test_ambiguous_and_impossible_times_are_refused(text):
    with pytest.raises(BadInput, match="offset"):
        parse_time(text)


def test_a_short_form_gets_an_id_from_its_content():
    first = complete({"type": "t", "data": {"a": 1, "b": 2}}, "/cli")
    assert (first["specversion"], first["source"]) == ("1.0", "/cli")
    assert first == complete({"data": {"b": 2, "a": 1.0}, "type": "t", "id": None}, "/cli")
    assert first["id"] != complete({"type": "t", "data": {"a": 1, "b": 3}}, "/cli")["id"]
    assert complete(BASE, "/cli") == BASE


@pytest.mark.parametrize("name", ["traceparent", "tracestate", "correlationid", "actionbelief"])
def test_the_context_of_a_short_form_is_no_part_of_its_id(name):
    asked = {"type": "t", "data": {"a": 1}}
    assert complete(asked | {name: "x"}, "/cli")["id"] == complete(asked, "/cli")["id"]


@pytest.mark.parametrize("name", ["id", "actionkey", "actionscope", "supersedes"])
@pytest.mark.parametrize(
    ("header", "text"),
    [(b'"K-1"', "K-1"), (b'"caf\\u00e9"', "caf\u00e9"), (b'"a" or "b"', '"a" or "b"')],
)
def test_a_kafka_header_that_is_a_json_string_is_read_as_its_text(name, header, text):
    headers = {f"ce_{it}": b"1.0" for it in ("specversion", "id", "source", "type")}
    event = decode(Message("t", 0, 0, b"{}", tuple((headers | {f"ce_{name}": header}).items())))
    assert (event.attributes | {"id": event.id})[name] == text
