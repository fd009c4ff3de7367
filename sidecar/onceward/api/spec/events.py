"""The JSON Schema of each event, in structured mode."""

from onceward.api.models import ActionEvent
from onceward.api.spec.structs import EXTENSIONS, Schema, inline, schemas_of
from onceward.core.control import CONTROL_EVENTS
from onceward.core.outbox import Envelope, History, Notice, Receipt

DIALECT = "https://json-schema.org/draft/2020-12/schema"

CONTROL = {type.removeprefix("onceward."): data for type, data in CONTROL_EVENTS.items()}
PUBLISHED = {
    "receipt": (Envelope[Receipt], "The one ending of an action."),
    "state": (Envelope[Notice], "A change that someone may need to act on, or an alarm."),
    "history": (Envelope[History], "Entries of an ended action's history, with their text."),
}
EVENTS = ["action", *CONTROL, *PUBLISHED]

_SIGNED: dict[str, Schema] = {
    "time": {"type": "string", "format": "date-time", "description": "When it was signed."},
    "signer": {"type": "string", "description": "The name of a key in the keyring."},
    "signature": {"type": "string", "description": "Ed25519, in base64."},
}


def event_schema(name: str) -> Schema:
    if name in CONTROL:
        schema, definitions = _control(name)
    elif name in PUBLISHED:
        model, description = PUBLISHED[name]
        schema, definitions = inline(model)
        schema["description"] = description
    else:
        schema, definitions = inline(ActionEvent)
    if name != "action":
        schema["title"] = f"onceward.{name}"
        schema["properties"]["type"] = {"const": f"onceward.{name}"}
    return {"$schema": DIALECT} | schema | ({"$defs": definitions} if definitions else {})


def _control(name: str) -> tuple[Schema, dict[str, Schema]]:
    (data,), definitions = schemas_of([CONTROL[name]], "#/$defs/")
    common = inline(ActionEvent)[0]["properties"]
    properties = {
        "specversion": common["specversion"],
        "id": {"anyOf": common["id"]["anyOf"]},
        "source": common["source"],
        "type": {},
        "data": data,
    } | ({} if name == "cancel" else _SIGNED)
    schema = {
        "title": "",
        "description": CONTROL[name].__doc__,
        "type": "object",
        "properties": properties,
        "required": list(properties),
    }
    return schema | EXTENSIONS, definitions
