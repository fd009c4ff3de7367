"""The topics, as an AsyncAPI document."""

from importlib.metadata import version

from onceward.api.spec.events import CONTROL, EVENTS, event_schema
from onceward.api.spec.structs import Schema
from onceward.transport.cloudevents import STRUCTURED

_TOPICS = {
    "actions": ("receive", ["action", "cancel"], "Proposed actions, in either CloudEvents mode."),
    "control": ("receive", list(CONTROL), "Control events. All but a cancel are signed."),
    "outbox": (
        "send",
        ["receipt", "state"],
        "Keyed by action id. Read it with isolation.level=read_committed.",
    ),
    "history": ("send", ["history"], "Keyed by action id. Written only where it is configured."),
    "dead": (
        "send",
        ["letter"],
        "Input that could not be processed. Skip a record whose last header, onceward-dead-kind, "
        "is not `letter`.",
    ),
}
_LETTER_HEADERS = {
    "onceward-dead-code": "A stable word, such as invalid_payload.",
    "onceward-dead-reason": "The cause and the remedy.",
    "onceward-dead-origin": "JSON with topic, partition, offset, timestamp_ms and at_ms.",
    "onceward-dead-kind": "letter",
}


def asyncapi() -> Schema:
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Onceward",
            "version": version("onceward"),
            "description": "The Kafka topics of one namespace, as its sidecars use them.",
        },
        "defaultContentType": STRUCTURED,
        "channels": {topic: _channel(topic) for topic in _TOPICS},
        "operations": {
            f"{action}_{topic}": {"action": action, "channel": {"$ref": f"#/channels/{topic}"}}
            for topic, (action, _, _) in _TOPICS.items()
        },
        "components": {"messages": {name: _event(name) for name in EVENTS} | {"letter": _letter()}},
    }


def _channel(topic: str) -> Schema:
    _, messages, description = _TOPICS[topic]
    return {
        "address": f"{{namespace}}.{topic}",
        "description": f"{description} The setting topic_{topic} renames it.",
        "parameters": {"namespace": {"default": "onceward"}},
        "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in messages},
    }


def _event(name: str) -> Schema:
    schema = event_schema(name)
    return {
        "title": schema["title"],
        "summary": schema["description"],
        "payload": {"$ref": f"./events/{name}.json"},
    }


def _letter() -> Schema:
    headers = {name: {"type": "string", "description": it} for name, it in _LETTER_HEADERS.items()}
    return {
        "title": "Dead letter",
        "summary": "The original key, value and headers, followed by four more headers.",
        "contentType": "application/octet-stream",
        "headers": {"type": "object", "properties": headers, "required": list(headers)},
    }
