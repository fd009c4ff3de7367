"""Requests and versions that aiokafka lacks. Kafka has had all but topics' ids since 2.5."""

from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)

_TEXT = String("utf-8")
_COMPACT_TEXT = CompactString("utf-8")
_ID = ("id_high", Int64), ("id_low", Int64)
_THROTTLE, _ERROR = ("throttle_time_ms", Int32), ("error_code", Int16)
_METADATA_FLAGS = (
    ("allow_auto_topic_creation", Boolean),
    ("include_cluster_authorized_operations", Boolean),
    ("include_topic_authorized_operations", Boolean),
)
UNSTABLE_OFFSET = 88
"""The error code with which `fetch_offset` is refused while a transaction is open."""


def _response(key: int, version: int, schema: Schema) -> Any:
    class Answer(Response):  # type: ignore[misc]
        API_KEY, API_VERSION, SCHEMA = key, version, schema

    return Answer


def _declare(name: str, question: Schema, answer: Any) -> Any:
    """The request that gets this `_response`, as a class that takes the values of `question`."""

    class Question(RequestStruct):  # type: ignore[misc]
        API_KEY, API_VERSION = answer.API_KEY, answer.API_VERSION
        SCHEMA, RESPONSE_TYPE = question, answer

    class Declared(Request[Question]):  # type: ignore[misc]
        API_KEY = answer.API_KEY

        def __init__(self, *values: Any) -> None:
            self._values = values

        def build(self, request_struct_class: Any) -> Any:
            return request_struct_class(*self._values)

    Declared.__name__ = name  # aiokafka's errors quote it.
    return Declared


def _metadata(text: Any, array: Any, topic_id: tuple[Any, ...], **tags: Any) -> Schema:
    """The answer to Metadata. From version 9 on, its types are compact and have tagged fields."""
    partitions = array(
        _ERROR,
        *[(name, Int32) for name in ("partition", "leader", "leader_epoch")],
        *[(name, array(Int32)) for name in ("replicas", "isr", "offline_replicas")],
        **tags,
    )
    topics = array(
        _ERROR,
        ("topic", text),
        *topic_id,
        ("is_internal", Boolean),
        ("partitions", partitions),
        ("authorized_operations", Int32),
        **tags,
    )
    brokers = array(("node_id", Int32), ("host", text), ("port", Int32), ("rack", text), **tags)
    return Schema(
        _THROTTLE,
        ("brokers", brokers),
        ("cluster_id", text),
        ("controller_id", Int32),
        ("topics", topics),
        ("cluster_authorized_operations", Int32),
        **tags,
    )


def _by_topic(partitions: CompactArray) -> CompactArray:
    return CompactArray(("topic", _COMPACT_TEXT), ("partitions", partitions), tagged_fields=())


_MetadataResponse = _response(3, 8, _metadata(_TEXT, Array, ()))
_METADATA_8 = _declare(
    "Metadata",
    question=Schema(("topics", Array(_TEXT)), *_METADATA_FLAGS),
    answer=_MetadataResponse,
)
_METADATA_10 = _declare(
    "Metadata",
    question=Schema(
        ("topics", CompactArray(*_ID, ("topic", _COMPACT_TEXT), tagged_fields=())),
        *_METADATA_FLAGS,
        tagged_fields=(),
    ),
    answer=_response(3, 10, _metadata(_COMPACT_TEXT, CompactArray, _ID, tagged_fields=())),
)
_RESOURCE = ("kind", Int8), ("name", _TEXT)
_CHANGES = Array(("name", _TEXT), ("operation", Int8), ("value", _TEXT))
_ALTER_CONFIGS = _declare(
    "IncrementalAlterConfigs",
    question=Schema(("resources", Array(*_RESOURCE, ("changes", _CHANGES))), ("dry_run", Boolean)),
    answer=_response(
        44, 0, Schema(_THROTTLE, ("results", Array(_ERROR, ("message", _TEXT), *_RESOURCE)))
    ),
)
_OFFSETS = CompactArray(
    ("partition", Int32),
    ("offset", Int64),
    ("leader_epoch", Int32),
    ("metadata", _COMPACT_TEXT),
    _ERROR,
    tagged_fields=(),
)
_OFFSET_FETCH = _declare(
    "OffsetFetch",
    question=Schema(
        ("group", _COMPACT_TEXT),
        ("topics", _by_topic(CompactArray(Int32))),
        ("require_stable", Boolean),
        tagged_fields=(),
    ),
    answer=_response(
        9, 7, Schema(_THROTTLE, ("topics", _by_topic(_OFFSETS)), _ERROR, tagged_fields=())
    ),
)


def describe_topics(topics: list[str]) -> Any:
    """Topics' partitions and what we may do to them. It never creates one."""
    return _METADATA_8(topics, False, False, True)


def identify_topics(topics: list[str]) -> Any:
    """A topic that is deleted and created again has another id."""
    return _METADATA_10([(0, 0, name) for name in topics], False, False, False)


def set_topic_configs(topic: str, configs: dict[str, str], dry_run: bool) -> Any:
    """It leaves the topic's other settings alone. aiokafka's own request would reset them."""
    changes = [(name, 0, value) for name, value in configs.items()]
    return _ALTER_CONFIGS([(2, topic, changes)], dry_run)


def fetch_offset(group: str, topic: str, partition: int, stable: bool) -> Any:
    """A group's offset. If `stable`, it is refused while a transaction could still change it."""
    return _OFFSET_FETCH(group, [(topic, [partition])], stable)
