"""What the journal and the dead letters need of their topics: set where we may, and verified."""

import asyncio
import shlex
from contextlib import suppress
from typing import NamedTuple

import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from onceward.errors import SetupError
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import DENIED, administer, explain
from onceward.transport.kafka.internals import brokers_to_ask, client_of
from onceward.transport.kafka.wire import set_topic_configs

log = structlog.get_logger()

MAX_RECORD_BYTES = 8 << 20
"""The limit of topics that we write: room for an input of Kafka's usual 1 MiB, and more."""
JOURNAL_PARTITIONS = 2

IN_SYNC, UNCLEAN = "min.insync.replicas", "unclean.leader.election.enable"
KEEP = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_CACHING = "write.caching"  # Redpanda's: it acknowledges what no broker has on disk.
_AT_LEAST = (IN_SYNC, "max.message.bytes")
_SPREAD_TRIES = 100
"""A broker learns of a new topic or setting a moment after the controller."""


class Changes(NamedTuple):
    """What a topic lacks."""

    configs: dict[str, str]
    partitions: bool

    def __bool__(self) -> bool:
        return bool(self.configs or self.partitions)

    def __str__(self) -> str:
        more = [f"{JOURNAL_PARTITIONS} partitions"] if self.partitions else []
        return ", ".join([*map("=".join, self.configs.items()), *more])


def needed(settings: KafkaSettings, topic: str, replicas: int) -> dict[str, str]:
    if topic != settings.topics.journal:
        return KEEP if topic == settings.topics.dead else {}
    # One large action would stop its whole shard, and a lost intent would be sent again.
    in_sync = {IN_SYNC: "2"} if replicas > 1 else {}
    return KEEP | {"max.message.bytes": str(MAX_RECORD_BYTES), UNCLEAN: "false"} | in_sync


async def ensure_configs(
    settings: KafkaSettings,
    admin: AIOKafkaAdminClient,
    topic: str,
    partitions: int,
    replicas: int,
    *,
    dry_run: bool = False,
) -> Changes:
    """Give a topic what it lacks, and return that. Or raise `SetupError` with the commands."""
    if not (wanted := needed(settings, topic, replicas)):
        return Changes({}, False)
    too_few = topic == settings.topics.journal and 0 < partitions < JOURNAL_PARTITIONS
    if not (changes := Changes(await _wrong(settings, admin, topic, wanted), too_few)):
        return changes
    why: str | None = "kafka_create_topics is off"
    if settings.kafka_create_topics:
        why = await _change(admin, topic, changes, dry_run)
    if why is None:
        if dry_run:
            return changes
        for _ in range(_SPREAD_TRIES):
            if not await _wrong(settings, admin, topic, wanted):
                log.info("changed topic", topic=topic, to=str(changes))
                return changes
            await asyncio.sleep(0.05)
    commands = []
    if changes.configs:
        configs = ",".join(map("=".join, changes.configs.items()))
        entity = "--entity-type", "topics", "--entity-name", topic
        commands.append(command(settings, "configs", "--alter", *entity, "--add-config", configs))
    if changes.partitions:
        more = "--partitions", str(JOURNAL_PARTITIONS)
        commands.append(command(settings, "topics", "--alter", "--topic", topic, *more))
    raise SetupError(
        f"The topic {topic} needs {changes}, which Onceward cannot set "
        f"({why or 'the broker took the change, but does not show it'}). "
        f"Run: {' && '.join(commands)}"
    )


async def in_sync_of(settings: KafkaSettings, topic: str, replicas: int) -> int:
    """The fewest replicas that acknowledge a write to the journal. `needed` asks for two."""
    if replicas > 3:
        with suppress(SetupError):  # A command need not be allowed to read it.
            async with administer(settings) as admin:
                return int((await _read(settings, admin, topic)).get(IN_SYNC, 2))
    return 2


def command(settings: KafkaSettings, tool: str, *arguments: str) -> str:
    return shlex.join([f"kafka-{tool}.sh", "--bootstrap-server", str(settings.kafka), *arguments])


async def _wrong(
    settings: KafkaSettings, admin: AIOKafkaAdminClient, topic: str, wanted: dict[str, str]
) -> dict[str, str]:
    """A service that replicates in its own way does not show Kafka's settings for that."""
    found = await _read(settings, admin, topic)
    wrong = {}
    for name, value in wanted.items():
        if (has := found.get(name)) is None:
            is_right = name not in KEEP
        else:
            is_right = int(has) >= int(value) if name in _AT_LEAST else has.lower() == value
        if not is_right:
            wrong[name] = value
    return wrong | ({_CACHING: "false"} if found.get(_CACHING) == "true" else {})


async def _read(settings: KafkaSettings, admin: AIOKafkaAdminClient, topic: str) -> dict[str, str]:
    for _ in range(_SPREAD_TRIES):
        [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        [(code, _, _, _, entries)] = response.resources
        if not code:
            return {name: value for name, value, *_ in entries}
        if issubclass(error := errors.for_code(code), DENIED):
            user = f"User:{settings.kafka_username or 'NAME'}"
            grant = "--allow-principal", user, "--operation", "DescribeConfigs", "--topic", topic
            raise SetupError(
                f"Onceward may not read the settings of the topic {topic}, so it cannot verify "
                f"that it keeps its records. Run: {command(settings, 'acls', '--add', *grant)}"
            )
        if error is not errors.UnknownTopicOrPartitionError:
            break
        await asyncio.sleep(0.05)
    raise error(topic)


async def _change(
    admin: AIOKafkaAdminClient, topic: str, changes: Changes, dry_run: bool
) -> str | None:
    """Returns why Kafka refused."""
    client = client_of(admin)
    try:
        if changes.configs:
            request = set_topic_configs(topic, changes.configs, dry_run)
            [(code, message, *_)] = (await client.send(brokers_to_ask(client)[0], request)).results
            if code:
                raise errors.for_code(code)(message or topic)
        if changes.partitions:
            more = {topic: NewPartitions(JOURNAL_PARTITIONS)}
            await admin.create_partitions(more, validate_only=dry_run)
    except errors.InvalidPartitionsError:
        pass  # Another sidecar was first.
    except DENIED:
        return "it lacks the ACL " + (
            "Alter or AlterConfigs" if changes.partitions else "AlterConfigs"
        )
    except (errors.IncompatibleBrokerVersion, NotImplementedError):
        return "the broker has no request for it"
    except errors.BrokerResponseError as error:
        if error.retriable:
            raise
        return explain(error)
    return None
