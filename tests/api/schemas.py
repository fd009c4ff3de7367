"""Checking against the committed files in schemas/."""

import json

from jsonschema import Draft202012Validator

from tests.support.sidecars import ROOT

SCHEMAS = ROOT / "schemas"


def validate_event(event, *, closed=False):
    """With `closed`, a field that the schema does not describe is an error too."""
    own = event["type"].startswith("onceward.")
    name = event["type"].removeprefix("onceward.") if own else "action"
    schema = json.loads((SCHEMAS / "events" / f"{name}.json").read_text())
    if closed:
        for part in (schema, *schema["$defs"].values()):
            part["additionalProperties"] = False
    Draft202012Validator(schema).validate(event)
