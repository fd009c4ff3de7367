"""Finds the namespace's topics, creates those that are missing, and has them verified."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson
import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.configs import (
    IN_SYNC,
    JOURNAL_PARTITIONS,
    MAX_RECORD_BYTES,
    UNCLEAN,
    Changes,
    command,
    ensure_configs,
    needed,
)
from onceward.transport.kafka.connection import DENIED, administer
from onceward.transport.kafka.internals import brokers_to_ask, client_of
from onceward.transport.kafka.wire import describe_topics

log = structlog.get_logger()

REPLICAS = 3

_NO_VERDICT = (errors.RequestTimedOutError, errors.NotControllerError)
_CONFIG_REFUSALS = (
    errors.PolicyViolationError,
    errors.InvalidConfigurationError,
    errors.InvalidRequestError,
)
_NOT_TOLD = -(2**31)
_SIZES = "kafka_partitions and kafka_replication"


class TopicState(NamedTuple):
    missing: bool
    hidden: bool
    """We may not describe it, so it may or may not exist."""
    partitions: int
    replicas: int
    led: bool
    operations: int
    """A bit for each ACL operation that we are allowed. All are set if the broker does not say."""


async def ensure_topics(settings: KafkaSettings, names: Iterable[str]) -> None:
    """See that the named topics exist, and have what they need.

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
            if others := [name for name in missing if name in settings.kafka_intake]:
                raise SetupError(
                    f"Kafka has no topic {', '.join(others)}. Correct the name in kafka_intake."
                )
            if refused := await create(settings, admin, missing):
                why = "; ".join(dict.fromkeys(refused.values()))
                commands = [await how_to_create(settings, admin, name) for name in refused]
                raise SetupError(
                    f"The topics {', '.join(refused)} do not exist, and Onceward cannot "
                    f"create them ({why}). Run: {' && '.join(commands)}"
                )
            while not all(found[name].led for name in missing):  # `administer` has a deadline.
                await asyncio.sleep(0.05)
                found = await describe(admin, wanted)
        for name in wanted:
            if (await complete_topic(settings, admin, name, found[name])).partitions:
                while found[name].partitions < JOURNAL_PARTITIONS or not found[name].led:
                    await asyncio.sleep(0.05)
                    found = await describe(admin, wanted)


async def complete_topic(
    settings: KafkaSettings,
    admin: AIOKafkaAdminClient,
    name: str,
    state: TopicState,
    *,
    dry_run: bool = False,
) -> Changes:
    """Give a topic that exists what it lacks, and return that. Raises `SetupError`."""
    is_journal = (
        name == settings.topics.journal and getattr(settings, "durability", "") == "journal"
    )
    brokers = sorted(it.nodeId for it in client_of(admin).cluster.brokers())[:REPLICAS]
    if is_journal and state.replicas == 1 < (settings.kafka_replication or len(brokers)):
        places = range(state.partitions)
        plan = [{"topic": name, "partition": it, "replicas": brokers} for it in places]
        run = "--execute", "--reassignment-json-file", "plan.json"
        raise SetupError(
            f"The topic {name} has one replica, so the journal would be lost with its broker. Set "
            "kafka_replication to 1 to accept that, or run: echo "
            f"'{orjson.dumps({'version': 1, 'partitions': plan}).decode()}' > plan.json && "
            + command(settings, "reassign-partitions", *run)
        )
    return await ensure_configs(
        settings, admin, name, state.partitions, state.replicas, dry_run=dry_run
    )


async def how_to_create(settings: KafkaSettings, admin: AIOKafkaAdminClient, name: str) -> str:
    topic = new_topic(settings, name, await replicas_for(settings, admin, [name]))
    sizes = (
        f"--partitions={topic.num_partitions}",
        f"--replication-factor={topic.replication_factor}",
    )
    configs = [it for pair in topic.topic_configs.items() for it in ("--config", "=".join(pair))]
    return command(settings, "topics", "--create", "--topic", name, *sizes, *configs)


async def describe(admin: AIOKafkaAdminClient, names: list[str]) -> dict[str, TopicState]:
    """A topic is missing only if every broker that answers says so: they learn of one in turn."""
    client = client_of(admin)
    found: dict[str, TopicState] = {}
    failure = errors.NodeNotReadyError()
    for node in brokers_to_ask(client):
        try:
            found |= _states(await client.send(node, describe_topics(names)))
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
            replicas=min([len(replicas) for _, _, _, _, replicas, *_ in parts], default=0),
            led=bool(parts) and all(leader >= 0 for _, _, leader, *_ in parts),
            operations=-1 if operations == _NOT_TOLD else operations,
        )
    return found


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
        answers = await ask_to_create(admin, topics, dry_run=True)
        if any(not code for _, code, _ in answers):
            return replicas
    return min(REPLICAS, listed)


async def ask_to_create(
    admin: AIOKafkaAdminClient, topics: list[NewTopic], *, dry_run: bool = False
) -> list[tuple[str, int, str | None]]:
    """Each topic's name, error code and message. aiokafka does not raise these."""
    client = client_of(admin)
    for _ in range(40):  # Under KRaft each answer names any listed broker as the controller.
        if (named := client.cluster.controller) and await client.ready(named.nodeId):
            answers = (await admin.create_topics(topics, validate_only=dry_run)).topic_errors
            if any(errors.for_code(code) in _NO_VERDICT for _, code, _ in answers):
                raise Unavailable("Kafka's controller did not answer about new topics. Try again.")
            return list(answers)
        await asyncio.sleep(0.25)
        await client.force_metadata_update()
    raise errors.NodeNotReadyError


def new_topic(settings: KafkaSettings, name: str, replicas: int) -> NewTopic:
    topics = settings.topics
    config = {UNCLEAN: "false"}
    if replicas >= 3:
        config[IN_SYNC] = "2"  # Or acks=all can mean one broker.
    if name in (topics.outbox, topics.history, topics.dead, topics.journal):
        config["max.message.bytes"] = str(MAX_RECORD_BYTES)
    config |= needed(settings, name, replicas)
    fixed = {topics.control: 1, topics.dead: 1, topics.journal: JOURNAL_PARTITIONS}
    count = fixed.get(name, settings.kafka_partitions)
    return NewTopic(name, count, replicas, topic_configs=config)


async def create(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, names: list[str], *, dry_run: bool = False
) -> dict[str, str]:
    """Returns why each topic was refused."""
    if not settings.kafka_create_topics:
        return dict.fromkeys(names, "kafka_create_topics is off")
    replicas = await replicas_for(settings, admin, names)
    refused = {}
    topics = {name: new_topic(settings, name, replicas) for name in names}
    # A managed service may refuse to be told how to replicate. What it chose is verified later.
    for omitted in ((), (UNCLEAN,), (UNCLEAN, IN_SYNC)):
        for topic in topics.values():
            topic.topic_configs = {k: v for k, v in topic.topic_configs.items() if k not in omitted}
        answers = await ask_to_create(admin, [*topics.values()], dry_run=dry_run) if topics else []
        for name, code, message in answers:
            error = errors.for_code(code)
            refused[name] = f"{(message or error.__name__).rstrip('.')}; see {_SIZES}"
            if issubclass(error, DENIED):
                refused[name] = "it lacks the Create ACL"
            elif not code or error is errors.TopicAlreadyExistsError:  # Another sidecar was first.
                del refused[name]
            if error not in _CONFIG_REFUSALS:
                del topics[name]
            if not (code or dry_run):
                log.info("created topic", topic=name, replicas=replicas)
    return refused
