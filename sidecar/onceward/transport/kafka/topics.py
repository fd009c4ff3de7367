"""Finds the namespace's topics, and creates those that are missing."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import DENIED, administer
from onceward.transport.kafka.internals import client_of
from onceward.transport.kafka.wire import DescribeTopics

log = structlog.get_logger()

MAX_RECORD_BYTES = 8 << 20
"""The limit of topics that we write: room for an input of Kafka's usual 1 MiB, and more."""

JOURNAL_PARTITIONS = 2

_KEEP = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}


class TopicState(NamedTuple):
    missing: bool
    hidden: bool
    """We may not describe it, so it may or may not exist."""
    partitions: int
    led: bool
    operations: int
    """A bit for each ACL operation that we are allowed."""


async def ensure_topics(settings: KafkaSettings, names: Iterable[str]) -> None:
    """See that the named topics exist. One that does is never changed.

    Raises `Unavailable` if Kafka cannot be reached, else `SetupError`.
    """
    wanted = list(dict.fromkeys(names))
    async with administer(settings) as admin:
        found = await describe(admin, wanted)
        if hidden := [name for name in wanted if found[name].hidden]:
            raise SetupError(
                f"Kafka denies access to the topics {', '.join(hidden)}. "
                "Grant the ACLs listed in docs/kafka.md."
            )
        if missing := [name for name in wanted if found[name].missing]:
            if not settings.kafka_create_topics:
                raise SetupError(
                    f"These Kafka topics do not exist: {', '.join(missing)}. "
                    "Create them, or turn on kafka_create_topics."
                )
            await _create(admin, [new_topic(settings, admin, name) for name in missing])
            while not all(found[name].led for name in missing):  # `administer` has a deadline.
                await asyncio.sleep(0.05)
                found = await describe(admin, wanted)
        dead = settings.topics.dead
        if dead in wanted and dead not in missing and (risk := await loss_risk(admin, dead)):
            log.warning("dead letters can be lost", detail=risk)
        journal = settings.topics.journal
        existed = journal in wanted and journal not in missing
        if existed and (fault := await journal_fault(admin, journal, found[journal])):
            raise SetupError(fault)


async def journal_fault(admin: AIOKafkaAdminClient, name: str, state: TopicState) -> str | None:
    if 0 < state.partitions < JOURNAL_PARTITIONS:
        return f"{name} has one partition. Give it {JOURNAL_PARTITIONS}."
    limit = (await _configs(admin, name, ["max.message.bytes"])).get("max.message.bytes")
    if limit and int(limit) < MAX_RECORD_BYTES:  # One large action would stop its whole shard.
        return f"{name} takes records of {limit} bytes. Set max.message.bytes={MAX_RECORD_BYTES}."
    return await loss_risk(admin, name)


async def _configs(admin: AIOKafkaAdminClient, topic: str, names: Iterable[str]) -> dict[str, str]:
    """Empty if we may not ask."""
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, dict.fromkeys(names))
    [response] = await admin.describe_configs([resource])
    [(_, _, _, _, entries)] = response.resources
    return {name: value for name, value, *_ in entries}


async def describe(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, TopicState]:
    client = client_of(admin)
    response = await client.send(client.get_random_node(), DescribeTopics(names))
    found = {}
    for code, name, _, parts, operations in response.topics:
        error = errors.for_code(code)
        if error is errors.InvalidTopicError:
            raise SetupError(f"Kafka does not accept {name!r} as a topic name. Choose another.")
        found[name] = TopicState(
            missing=error is errors.UnknownTopicOrPartitionError,
            hidden=error is errors.TopicAuthorizationFailedError,
            partitions=len(parts),
            led=bool(parts) and all(leader >= 0 for _, _, leader, *_ in parts),
            operations=operations,
        )
    return found


async def loss_risk(admin: AIOKafkaAdminClient, topic: str) -> str | None:
    """How the topic would discard records. None if it keeps them, or we may not ask."""
    found = await _configs(admin, topic, _KEEP)
    wrong = {name: value for name, value in found.items() if value != _KEEP[name]}
    if not wrong:
        return None
    has = ", ".join(f"{name}={value}" for name, value in wrong.items())
    needs = ", ".join(f"{name}={_KEEP[name]}" for name in wrong)
    return f"{topic} discards records ({has}). Set {needs}."


def new_topic(settings: KafkaSettings, admin: AIOKafkaAdminClient, name: str) -> NewTopic:
    topics = settings.topics
    replicas = settings.kafka_replication or min(3, len(client_of(admin).cluster.brokers()))
    config: dict[str, str] = {}
    if replicas >= 3:
        config["min.insync.replicas"] = "2"  # Or acks=all can mean one broker.
    if name in (topics.outbox, topics.history, topics.dead, topics.journal):
        config["max.message.bytes"] = str(MAX_RECORD_BYTES)
    if name in (topics.dead, topics.journal):
        config |= _KEEP
    fixed = {topics.control: 1, topics.dead: 1, topics.journal: JOURNAL_PARTITIONS}
    count = fixed.get(name, settings.kafka_partitions)
    return NewTopic(name, count, replicas, topic_configs=config)


async def _create(admin: AIOKafkaAdminClient, topics: list[NewTopic]) -> None:
    response = await admin.create_topics(topics)
    refused: dict[str, list[str]] = {}
    for name, code, message in response.topic_errors:  # aiokafka does not raise these.
        error = errors.for_code(code)
        if error is errors.NoError:
            log.info("created topic", topic=name, replicas=topics[0].replication_factor)
        elif issubclass(error, DENIED):
            refused.setdefault("we lack the Create ACL", []).append(name)
        elif error in (errors.RequestTimedOutError, errors.NotControllerError):
            raise Unavailable(f"Kafka did not create the topic {name} in time. Try again.")
        elif error is not errors.TopicAlreadyExistsError:  # Another sidecar was first.
            refused.setdefault((message or error.__name__).rstrip("."), []).append(name)
    if refused:
        detail = "; ".join(f"{', '.join(names)} ({why})" for why, names in refused.items())
        raise SetupError(
            f"Kafka would not create these topics: {detail}. Create them yourself, or correct "
            "the ACLs, kafka_partitions or kafka_replication."
        )
