"""An export as CSV: one row for each action, effect, history entry, receipt and policy."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from onceward.core import jsonvalue

COLUMNS = (
    *("kind", "action", "type", "key", "scope", "state", "at"),
    *("what", "who", "where", "step", "provider", "external_key", "detail", "hash"),
)

# What a spreadsheet would run as a formula, or round or reformat as a number or a date.
_NOT_TEXT = re.compile(
    r"[\s\x00-\x1f]*[-=+@'\uff0b\uff0d\uff1d\uff20]|[\t\r\n]|[\s$€£(]*[\d.][-+\d\s.,/:%)eE]*\Z"
)


def header() -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    return "\ufeff".encode() + ",".join(COLUMNS).encode() + b"\r\n"


def rows(lines: Iterable[bytes]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    for raw in lines:
        line = jsonvalue.loads(raw, max_depth=jsonvalue.MAX_DEPTH + 16, keep_scale=True)
        writer.writerows([_cell(row.get(name, "")) for name in COLUMNS] for row in _rows_of(line))
    return text.getvalue().encode()


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else jsonvalue.dumps(value).decode()
    return "'" + text if _NOT_TEXT.match(text) else text


def _rows_of(line: dict[str, Any]) -> Iterator[dict[str, Any]]:
    kind = line.get("kind")
    if kind == "action":
        yield from _action_rows(line)
    elif kind is None:
        data = line["data"]
        detail = {name: data[name] for name in ("result", "reason", "partial", "attempts")}
        receipt = {"kind": "receipt", "state": data["state"], "at": line["time"], "detail": detail}
        signed = {"who": line.get("sealedby", ""), "hash": data["head"]}
        yield _about(data["action"]) | receipt | signed
    elif "name" in line:
        yield {"kind": kind, "what": line["name"], "detail": line["detail"]}


def _action_rows(line: dict[str, Any]) -> Iterator[dict[str, Any]]:
    action, intent = line["action"], line["intent"]
    about = _about(action)
    detail = {
        name: action.get(name) for name in ("result", "reason", "attempts", "links", "alarms")
    }
    detail |= {"payload_digest": intent["payload_digest"], "erased": line["erased"]}
    when = {"state": action["state"], "at": intent["at"], "who": intent["by"]}
    yield about | when | {"kind": "action", "detail": detail}
    for effect in action["effects"]:
        detail = {"sends": effect["sends"], "result": effect["result"]}
        named = {name: effect[name] for name in ("state", "step", "provider")}
        yield about | named | {"kind": "effect", "external_key": effect["key"], "detail": detail}
    for link in line["history"]:
        detail = link["detail"] | link.get("text", {})
        yield link | about | {"kind": "entry", "step": detail.get("step", ""), "detail": detail}


def _about(name: dict[str, Any]) -> dict[str, Any]:
    return {"action": name["id"], **{field: name[field] for field in ("type", "key", "scope")}}
