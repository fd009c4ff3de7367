"""Finds the namespace's topics, and creates those that are missing."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import DENIED, administer
from onceward.transport.kafka.internals import brokers_to_ask, client_of
from onceward.transport.kafka.wire import DescribeTopics

log = structlog.get_logger()

MAX_RECORD_BYTES = 8 << 20
"""The limit of topics that we write: room for an input of Kafka's usual 1 MiB, and more."""

JOURNAL_PARTITIONS = 2
REPLICAS = 3

_KEEP = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_NO_VERDICT = (errors.RequestTimedOutError, errors.NotControllerError)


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
            replicas = await replicas_for(settings, admin, missing)
            await _create(admin, [new_topic(settings, name, replicas) for name in missing])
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
    """A topic is missing only if every broker that answers says so: they learn of one in turn."""
    client = client_of(admin)
    found: dict[str, TopicState] = {}
    failure = errors.NodeNotReadyError()
    for node in brokers_to_ask(client):
        try:
            found |= _states(await client.send(node, DescribeTopics(names)))
        except errors.KafkaError as error:
            failure = error
        else:
            if not (names := [name for name in names if found[name].missing]):
                break
    if names and not found:
        raise failure
    return found


def _states(response: Any) -> dict[str, TopicState]:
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


async def replicas_for(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, names: list[str]
) -> int:
    """How many replicas these missing topics should get.

    A broker that is down is not listed, but can be given one. Only the controller knows of it.
    """
    if settings.kafka_replication:
        return settings.kafka_replication
    listed = len(client_of(admin).cluster.brokers())
    for replicas in range(REPLICAS, listed, -1):
        topics = [NewTopic(name, 1, replicas) for name in names]
        answers = await ask_to_create(admin, topics, only_ask=True)
        if any(not code for _, code, _ in answers):
            return replicas
    return min(REPLICAS, listed)


async def ask_to_create(
    admin: AIOKafkaAdminClient, topics: list[NewTopic], *, only_ask: bool = False
) -> list[tuple[str, int, str | None]]:
    """Each topic's name, error code and message. aiokafka does not raise these."""
    client = client_of(admin)
    for _ in range(40):  # Under KRaft each answer names any listed broker as the controller.
        if (named := client.cluster.controller) and await client.ready(named.nodeId):
            answers = (await admin.create_topics(topics, validate_only=only_ask)).topic_errors
            if any(errors.for_code(code) in _NO_VERDICT for _, code, _ in answers):
                raise Unavailable("Kafka's controller did not answer about new topics. Try again.")
            return list(answers)
        await asyncio.sleep(0.25)
        await client.force_metadata_update()
    raise errors.NodeNotReadyError


def new_topic(settings: KafkaSettings, name: str, replicas: int) -> NewTopic:
    topics = settings.topics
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
    refused: dict[str, list[str]] = {}
    for name, code, message in await ask_to_create(admin, topics):
        error = errors.for_code(code)
        if error is errors.NoError:
            log.info("created topic", topic=name, replicas=topics[0].replication_factor)
        elif issubclass(error, DENIED):
            refused.setdefault("we lack the Create ACL", []).append(name)
        elif error is not errors.TopicAlreadyExistsError:  # Another sidecar was first.
            refused.setdefault((message or error.__name__).rstrip("."), []).append(name)
    if refused:
        detail = "; ".join(f"{', '.join(names)} ({why})" for why, names in refused.items())
        raise SetupError(
            f"Kafka would not create these topics: {detail}. Create them yourself, or correct "
            "the ACLs, kafka_partitions or kafka_replication."
        )
