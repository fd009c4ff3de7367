"""CloudEvents in and out, in binary and structured mode, over Kafka and HTTP."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_to_bytes
from uuid import UUID

from onceward.core import jsonvalue
from onceward.core.jsonvalue import MAX_BYTES, MAX_DEPTH
from onceward.core.text import iso
from onceward.errors import BadInput
from onceward.transport.message import OVERSIZED, Event, Message

STRUCTURED = "application/cloudevents+json"
MAX_ATTRIBUTE_CHARS = 32 * 1024
"""The names and values of one event's attributes together."""
MAX_EVENT_BYTES = MAX_BYTES + 64 * 1024
"""A whole structured event."""

_STRUCTURED_BYTES = STRUCTURED.encode()
_REQUIRED = ("specversion", "id", "source", "type")
_TEXT = frozenset({str})
_VERSIONS = ("1.0", "0.3")
_USUAL_TYPES = ("", "application/json")
_PREFIXES = ("ce_", "ce-")
_CONTEXT = ("traceparent", "tracestate", "baggage", "correlationid", "actionbelief")
"""These say nothing of what is asked, and may differ between an event and its retry."""
_QUOTED_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_TIME_RANGE_MS = range(-62_135_596_800_000, 253_402_300_800_000)  # The years 1 to 9999.
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:[0-5]\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)[Tt ]((?:[01]\d|2[0-3]):\d\d)(?::(\d\d)(?:[.,](\d{1,12}))?)?"
    r" ?([Zz]|UTC|[+-]\d\d(?::?[0-5]\d)?)(?:\[[\w/+-]{1,64}\])?",
    re.ASCII,
)


def decode(message: Message) -> Event:
    """Read a Kafka record or a file's entry, or raise `BadInput`."""
    headers = {}
    for name, value in message.headers:
        headers[name.lower()] = value  # The last one wins.
    if size := headers.get(OVERSIZED):
        raise BadInput(
            "too_large",
            f"the record has {size[:20].decode(errors='replace')} bytes when decompressed, so the "
            "compressed batch that holds it is kept instead; send a reference to large data",
        )
    try:
        if (given := headers.get("content-type")) == _STRUCTURED_BYTES:
            return _structured(message.value)
        content_type = _unquote((given or b"").decode(errors="replace"))
        if not _is_structured(content_type):
            attributes = {
                name[3:]: _kafka_text(name, value)
                for name, value in headers.items()
                if value is not None and name[:3] in _PREFIXES
            }
            if not attributes.keys().isdisjoint(_REQUIRED):
                return _binary(attributes, content_type, message.value, "ce_")
            _refuse_mixed_modes(attributes)
        return _structured(message.value)
    except BadInput:
        if framing := _registry_framing(message.value or b""):
            raise _not_event(
                f"the value is framed for {framing}, which Onceward does not read; send plain JSON"
            ) from None
        raise


def _registry_framing(value: bytes) -> str:
    """No JSON in UTF-8 starts so."""
    if value[:2] == b"\0\0" and len(value) >= 5:
        return f"a schema registry (Confluent's format, schema id {int.from_bytes(value[1:5])})"
    if value[:2] in (b"\3\0", b"\3\5") and len(value) >= 18:
        return f"a schema registry (AWS Glue's format, schema version {UUID(bytes=value[2:18])})"
    return ""


def decode_http(headers: Sequence[tuple[str, str]], body: bytes) -> Event:
    """Read an HTTP request, or raise `BadInput`. Header values are Latin-1, as in ASGI servers."""
    last = {name.lower(): value.strip(" \t") for name, value in headers}
    content_type = last.get("content-type", "")
    if not _is_structured(content_type):
        attributes = {
            name[3:]: _http_text(name, value)
            for name, value in last.items()
            if name.startswith("ce-")
        }
        if not attributes.keys().isdisjoint(_REQUIRED):
            return _binary(attributes, content_type, body, "ce-")
        _refuse_mixed_modes(attributes)
    return _structured(body)


def encode(event: Event) -> bytes:
    """Write an event in structured mode, whose content type is `STRUCTURED`."""
    envelope: dict[str, Any] = {
        "specversion": "1.0",
        "id": event.id,
        "source": event.source,
        "type": event.type,
    }
    if event.time_ms is not None:
        given = event.attributes.get("time", "")
        fits = _RFC_3339.fullmatch(given) and _time_or_none(given) == event.time_ms
        envelope["time"] = given if fits else iso(event.time_ms)
    for name, value in event.attributes.items():
        if name not in ("time", "data"):
            envelope.setdefault(name, value)
    if event.data is not None:
        envelope["data"] = event.data
    return jsonvalue.dumps(envelope)


def complete(envelope: dict[str, Any], source: str) -> dict[str, Any]:
    """Make a CloudEvent of a short form by adding the `specversion`, `source` and `id` it lacks.

    The id is a digest of what is asked, so the same short form is always the same event.
    """
    given = {name: value for name, value in envelope.items() if value is not None}
    names = {name.lower() for name in given}
    asked = {name: value for name, value in given.items() if name.lower() not in _CONTEXT}
    defaults = {"specversion": "1.0", "id": jsonvalue.fingerprint(asked).hex(), "source": source}
    if "id" not in names and len(asked) < len(given):  # Format 1 may hold its action under this.
        defaults["formerid"] = jsonvalue.fingerprint(given).hex()
    return {name: value for name, value in defaults.items() if name not in names} | given


def parse_time(text: str) -> int:
    """Milliseconds since 1970, rounded down, of an RFC 3339 time or a near variant of one.

    A time without an offset is refused: it could be any of a day's worth of moments.
    """
    time_ms = _time_or_none(text)
    if time_ms is None:
        raise _not_event(f"{text[:60]!r} is not a time with an offset, like 2026-01-31T09:30:00Z")
    return time_ms


def _time_or_none(text: str) -> int | None:
    match = _TIME.fullmatch(_unquote(text.strip()))
    if match is None:
        return None
    day, minute, second, fraction, offset = match.groups("00")
    start_ms = _minute_ms(day, minute, offset)
    if start_ms is None or second > "60":
        return None
    time_ms = start_ms + int(f"{second}{fraction}00"[:5])
    return time_ms if time_ms in _TIME_RANGE_MS else None


@lru_cache(maxsize=64)
def _minute_ms(day: str, minute: str, offset: str) -> int | None:
    try:
        start = datetime.fromisoformat(f"{day}T{minute}{offset if offset[0] in '+-' else 'Z'}")
    except ValueError:
        return None
    return int(start.timestamp()) * 1000


def _binary(
    attributes: dict[str, str], content_type: str, body: bytes | None, prefix: str
) -> Event:
    if content_type:
        attributes["datacontenttype"] = content_type
    if "data" in attributes or "data_base64" in attributes:
        raise _not_event("the payload is in a header; send it as the body")
    _check_attributes(attributes, f"the header {prefix}")
    return _event(attributes, _payload(body, attributes.get("datacontenttype", "")))


def _structured(body: bytes | None) -> Event:
    attributes = _envelope(body)
    data = attributes.pop("data", None)
    packed = attributes.pop("data_base64", None)
    if not _TEXT.issuperset(map(type, attributes.values())):
        attributes = {
            name: value if type(value) is str else _attribute_text(name, value)
            for name, value in attributes.items()
            if value is not None
        }
    _check_attributes(attributes, "the attribute ")
    content_type = attributes.get("datacontenttype", "")
    encoding = attributes.pop("datacontentencoding", "")
    if encoding.lower() == "base64" and packed is None and attributes["specversion"] == "0.3":
        data, packed = None, data
    if packed is not None:
        if data is not None:
            raise _not_event("the event has both data and data_base64; send one")
        data = _payload(_unpack(packed), content_type)
    elif data is not None:
        if content_type not in _USUAL_TYPES:
            _require_json(content_type)
        if body and len(body) > MAX_BYTES:
            _check_size("the payload", len(jsonvalue.dumps(data)), MAX_BYTES)
    return _event(attributes, data)


def _envelope(body: bytes | None) -> dict[str, Any]:
    if not body:
        raise _not_event("there is neither a body nor CloudEvents headers")
    _check_size("the event", len(body), MAX_EVENT_BYTES)
    try:
        envelope = jsonvalue.loads(body, max_depth=MAX_DEPTH + 1, keep_scale=True)
    except BadInput as error:
        if error.code == "too_deep":
            raise
        raise _not_event(f"the event cannot be read: {error}") from None
    if type(envelope) is not dict:
        raise _not_event("the event is not a JSON object; send each event as one object")
    if (names := "".join(envelope)) == names.lower():
        return envelope
    members = {name.lower(): value for name, value in envelope.items()}
    if len(members) < len(envelope):
        raise _not_event("two attribute names differ only in case; keep one")
    return members


def _check_attributes(attributes: dict[str, str], called: str) -> None:
    for name in _REQUIRED:
        if not attributes.get(name):
            raise _not_event(
                f"{called}{name} is missing or empty; "
                "a CloudEvent needs specversion, id, source and type"
            )
    if attributes["specversion"] not in _VERSIONS:
        raise _not_event(f"specversion {attributes['specversion'][:20]!r} is unknown; send '1.0'")
    if len("".join(attributes)) + len("".join(attributes.values())) > MAX_ATTRIBUTE_CHARS:
        raise BadInput(
            "too_large",
            f"the attributes take over {MAX_ATTRIBUTE_CHARS} characters; move the bulk to data",
        )


def _event(attributes: dict[str, str], data: Any) -> Event:
    del attributes["specversion"]
    time = attributes.get("time")
    id, source, type = attributes.pop("id"), attributes.pop("source"), attributes.pop("type")
    return Event(id, source, type, data, _time_or_none(time) if time else None, attributes)


def _payload(body: bytes | None, content_type: str) -> Any:
    if not body:
        return None
    _check_size("the payload", len(body), MAX_BYTES)
    if not (content_type in _USUAL_TYPES or _require_json(content_type) or body.isascii()):
        raise BadInput("invalid_payload", "the payload's charset is not UTF-8; send JSON as UTF-8")
    return jsonvalue.loads(body, keep_scale=True)


def _require_json(content_type: str) -> bool:
    """Refuse any other media type, and return whether the charset is UTF-8."""
    media, charset = _media_type(content_type[:256])
    if media and not media.endswith(("/json", "+json")):
        raise BadInput(
            "invalid_payload", f"the payload's type is {media[:60]!r}; send application/json"
        )
    return charset in ("utf-8", "utf8")


def _is_structured(content_type: str) -> bool:
    media, _ = _media_type(content_type[:256])
    if not media.startswith("application/cloudevents"):
        return False
    if media not in (STRUCTURED, "application/cloudevents"):
        raise _not_event(f"{media[:60]!r} is not read; send each event alone, as {STRUCTURED}")
    return True


@lru_cache(maxsize=64)
def _media_type(content_type: str) -> tuple[str, str]:
    media, _, parameters = content_type.lower().partition(";")
    charset = re.search(r'charset\s*=\s*"?([^\s";]+)', parameters)
    return media.strip(), charset[1] if charset else "utf-8"


def _refuse_mixed_modes(attributes: dict[str, str]) -> None:
    """Nothing says which mode is meant, and to drop a key or an expiry would change the action."""
    if attributes:
        raise _not_event(
            f"the attribute {next(iter(attributes))[:60]!r} is in a header, but specversion, id, "
            "source and type are not; put all of them in headers, or all in the body"
        )


def _unpack(packed: Any) -> bytes:
    try:
        return base64.b64decode("".join(packed.split()), validate=True)
    except (ValueError, AttributeError):
        raise BadInput("invalid_payload", "data_base64 is not a string in base64") from None


def _attribute_text(name: str, value: Any) -> str:
    if type(value) is int and name not in ("source", "type"):
        return str(value)
    if type(value) is bool and name not in _REQUIRED:
        return "true" if value else "false"
    raise _not_event(f"the attribute {name[:60]!r} must be a string; the payload goes in 'data'")


def _kafka_text(name: str, value: bytes) -> str:
    """Spring writes a header that is no plain string, such as a UUID, as a JSON string."""
    try:
        text = value.decode()
    except UnicodeDecodeError:
        raise _not_text(name) from None
    if text[:1] == '"':
        with suppress(BadInput):
            return str(jsonvalue.loads(value))
    return text


def _http_text(name: str, value: str) -> str:
    # Other quotes stay. Many senders do not encode them, and without them two keys could be one.
    if value.startswith('"') and _QUOTED_STRING.fullmatch(value):
        value = re.sub(r"\\(.)", r"\1", value[1:-1])
    try:
        raw = value.encode("latin-1")
    except UnicodeEncodeError:
        raw = value.encode(errors="surrogatepass")
    try:
        return unquote_to_bytes(raw).decode()
    except UnicodeDecodeError:
        raise _not_text(name) from None


def _not_text(name: str) -> BadInput:
    return _not_event(f"the header {name[:60]!r} is not UTF-8 text")


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == '"' == text[-1] else text


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadInput(
            "too_large",
            f"{what} has {size} bytes, over the limit of {limit}; send a reference to large data",
        )


def _not_event(reason: str) -> BadInput:
    return BadInput("not_cloudevent", reason)
