"""What Onceward's own topics need is set and verified, or the start is refused with the command."""

import asyncio
import shlex
import subprocess
from types import SimpleNamespace

import pytest
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from onceward.errors import SetupError
from onceward.settings.kafka import KafkaSettings
from onceward.settings.model import Settings
from onceward.transport.kafka import check, check_kafka, configs, ensure_topics, topics
from onceward.transport.kafka.configs import IN_SYNC, UNCLEAN
from onceward.transport.kafka.connection import administer
from tests.support.kafka_clients import create_topic, until
from tests.support.kafka_server import JVM_FLAGS, find_jars, find_java


@pytest.fixture
def settings(kafka, namespace):
    return KafkaSettings(kafka=kafka, namespace=namespace)


async def config_of(settings, name):
    async with administer(settings) as admin:
        [found] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
        partitions = (await topics.describe(admin, [name]))[name].partitions
    return {name: value for name, value, *_ in found.resources[0][4]} | {"partitions": partitions}


async def faults(settings, *names):
    return [detail for _, ok, detail in await check_kafka(settings, names) if not ok]


async def test_topics_that_would_forget_are_mended_and_keep_their_other_settings(settings):
    dead, journal = names = settings.topics.dead, settings.topics.journal
    own = {"segment.ms": "123456", "max.message.bytes": "9000000"}
    await create_topic(settings, dead, {"cleanup.policy": "compact", "retention.bytes": "9"})
    await create_topic(settings, journal, own | {UNCLEAN: "true"}, partitions=1)
    before = [await config_of(settings, it) for it in names]
    assert not await faults(settings, *names)
    assert [await config_of(settings, it) for it in names] == before

    await asyncio.gather(*[ensure_topics(settings, names) for _ in range(3)])
    kept = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
    assert (await config_of(settings, dead)).items() >= kept.items()
    wanted = kept | own | {UNCLEAN: "false", "partitions": 2}
    assert (await config_of(settings, journal)).items() >= wanted.items()


async def test_the_command_in_a_refusal_cures_it(settings):
    settings.kafka_create_topics, journal = False, settings.topics.journal
    await create_topic(settings, journal, {UNCLEAN: "true"})
    with pytest.raises(SetupError, match=f"max.message.bytes=8388608, {UNCLEAN}=false") as refusal:
        await ensure_topics(settings, [journal])
    assert await faults(settings, journal) == [str(refusal.value)]

    program, *arguments = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert program == "kafka-configs.sh"
    java = [find_java(), *JVM_FLAGS, "-cp", f"{find_jars(find_java())}/*"]
    subprocess.run([*java, "kafka.admin.ConfigCommand", *arguments], check=True, timeout=120)

    async def passes():
        return not await faults(settings, journal)

    await until(passes)
    await ensure_topics(settings, [journal])


async def test_a_journal_of_several_replicas_needs_two_in_sync(settings):
    """The one broker is told of three replicas. It takes the setting all the same."""
    await ensure_topics(settings, [journal := settings.topics.journal])
    async with administer(settings) as admin:
        settings.kafka_create_topics = False
        with pytest.raises(SetupError, match=f"--add-config {IN_SYNC}=2$"):
            await configs.ensure_configs(settings, admin, journal, partitions=2, replicas=3)
        settings.kafka_create_topics = True
        await configs.ensure_configs(settings, admin, journal, partitions=2, replicas=3)
    assert (await config_of(settings, journal))[IN_SYNC] == "2"


async def test_a_journal_of_one_replica_is_refused_where_more_are_wanted(settings):
    await ensure_topics(settings, [journal := settings.topics.journal])
    wanted = {"kafka": settings.kafka, "namespace": settings.namespace, "kafka_replication": 3}
    await ensure_topics(Settings(**wanted, durability="fsync"), [journal])
    with pytest.raises(SetupError, match=r"one replica.*kafka-reassign-partitions\.sh"):
        await ensure_topics(Settings(**wanted, durability="journal"), [journal])


async def test_a_service_that_refuses_replication_settings_still_gets_the_rest(
    settings, monkeypatch
):
    """As MSK Serverless: three replicas, and a policy against settings that it does not list."""
    create = AIOKafkaAdminClient.create_topics

    async def serverless(admin, asked, **options):
        if any(it.topic_configs.keys() & {IN_SYNC, UNCLEAN} for it in asked):
            code = errors.PolicyViolationError.errno
            return SimpleNamespace(topic_errors=[(it.name, code, "not allowed") for it in asked])
        for it in asked:
            it.replication_factor = 1
        return await create(admin, asked, **options)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", serverless)
    settings.kafka_replication = 3
    assert not await faults(settings, *settings.topics)
    await ensure_topics(settings, settings.topics)
    assert (await config_of(settings, settings.topics.journal))["retention.ms"] == "-1"


async def test_the_check_names_the_requests_that_a_service_lacks(settings, monkeypatch):
    known = check.requests_known

    def without_transactions(*arguments):
        return {key: it for key, it in known(*arguments).items() if key not in (21, 26)}

    monkeypatch.setattr(check, "requests_known", without_transactions)
    [(_, ok, detail)] = await check_kafka(settings, settings.topics, checkpoints=True)
    assert not ok and "lacks transactions, deleting old records" in detail


async def test_write_caching_is_turned_off_where_a_broker_shows_it(settings, monkeypatch):
    """Apache Kafka has no such setting, so it is added to the answers as Redpanda would show it."""
    names = [settings.topics.dead, settings.topics.journal]
    await ensure_topics(settings, names)
    read, caching = configs._read, dict.fromkeys(names, "true")

    async def with_caching(settings, admin, topic):
        return await read(settings, admin, topic) | {"write.caching": caching[topic]}

    async def change(admin, topic, changes, dry_run):
        caching[topic] = changes.configs["write.caching"]

    monkeypatch.setattr(configs, "_read", with_caching)
    with pytest.raises(SetupError, match=r"--add-config write\.caching=false$"):
        await ensure_topics(settings, names)  # This broker refuses the change.
    monkeypatch.setattr(configs, "_change", change)
    await ensure_topics(settings, names)
    assert set(caching.values()) == {"false"}
