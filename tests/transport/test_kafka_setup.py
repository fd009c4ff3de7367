"""Settings, topics and the check before a rollout."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from pydantic import ValidationError

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import check_kafka, connection, ensure_topics, wire
from onceward.transport.kafka.connection import administer
from onceward.transport.kafka.topics import describe
from tests.support.ports import free_port
from tests.support.tcp_proxy import TcpProxy

OAUTH = {"kafka_sasl": "OAUTHBEARER", "kafka_token_hook": "a:b"}


def test_names_default_to_the_namespace():
    settings = KafkaSettings(namespace="shop", topic_dead="bin", kafka=" a:1, [::1]:2")
    assert settings.topics[:4] == ("shop.actions", "shop.control", "shop.outbox", "bin")
    assert (settings.group, settings.kafka) == ("shop", "a:1,[::1]:2")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"namespace": "a{b}"}, "namespace must be"),
        ({"namespace": ""}, "namespace must be"),
        ({"namespace": "shop\n"}, "namespace must be"),
        ({"topic_dead": ".."}, "topic_dead must be"),
        ({"kafka": "broker"}, "HOST:PORT"),
        ({"kafka": "broker:99999"}, "HOST:PORT"),
        ({"kafka": "kafka://broker:9092"}, "no scheme"),
        ({"topic_outbox": "onceward.actions"}, "topic_actions and topic_outbox"),
        ({"kafka_tls_ca": "ca.pem"}, "kafka_tls_ca is set but kafka_tls is not"),
        ({"kafka_tls": True, "kafka_tls_key": "c.key"}, "kafka_tls_key.*kafka_tls_cert"),
        ({"kafka_sasl": "plain", "kafka_username": "u"}, "kafka_sasl.*kafka_password_file"),
        ({"kafka_sasl": "OAUTHBEARER"}, "kafka_sasl.*kafka_token_hook"),
        ({"kafka_username": "u"}, "kafka_username.*kafka_sasl"),
        ({"kafka_token_hook": "module.function"}, "MODULE:FUNCTION"),
        ({"kafka_sasl_extensions": {"a": "b"}}, "kafka_sasl_extensions is unused"),
        (OAUTH | {"kafka_sasl_extensions": {"auth": "b"}}, "other than auth"),
        (OAUTH | {"kafka_sasl_extensions": {"a": "b\x01auth=c"}}, "printable ASCII"),
        ({"kafka_intake": {"orders": {"type": "a"}}}, "since"),
        ({"kafka_intake": {"orders": {"type": "a", "since": "2026-01-01T00:00"}}}, "timezone"),
        ({"kafka_intake": {"onceward.control": {"type": "a", "since": 0}}}, "a topic of your own"),
        ({"kafka_intake": {"orders": {"type": "onceward.approve", "since": 0}}}, "control event"),
    ],
)
def test_a_wrong_setting_is_named_with_its_remedy(fields, message):
    with pytest.raises(ValidationError, match=message):
        KafkaSettings(**fields)


PLAIN = {"kafka_sasl": "PLAIN", "kafka_username": "u", "kafka_password_file": "password"}


@pytest.mark.parametrize("sasl", [PLAIN, OAUTH])
def test_a_credential_leaves_the_machine_in_the_clear_only_if_asked(sasl):
    brokers = "127.0.0.1:1,broker.invalid:2"
    with pytest.raises(ValidationError, match=r"to broker\.invalid in the clear; set kafka_tls"):
        KafkaSettings(kafka=brokers, **sasl)
    KafkaSettings(kafka=brokers, kafka_tls=True, **sasl)
    KafkaSettings(kafka=brokers, kafka_insecure=True, **sasl)
    KafkaSettings(kafka="localhost:1,127.0.0.1:2,[::1]:3", **sasl)


async def test_a_local_port_that_names_remote_brokers_starts_no_client(monkeypatch, tmp_path):
    """The connection and the client are mocks, so nothing is dialled."""
    answer = Mock(brokers=[(1, "broker.invalid", 9092, None)])
    forwarded, client = Mock(send=AsyncMock(return_value=answer)), AsyncMock()
    monkeypatch.setattr(connection, "create_conn", AsyncMock(return_value=forwarded))
    (password := tmp_path / "password").write_text("not-a-secret")
    settings = KafkaSettings(kafka="127.0.0.1:1", **PLAIN | {"kafka_password_file": password})
    with pytest.raises(SetupError, match=r"another machine.*broker\.invalid in the clear"):
        await connection.start(settings, client)
    client.start.assert_not_called()


async def test_an_unreachable_broker_is_named():
    settings = KafkaSettings(kafka=f"127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match=f"Cannot reach Kafka at {settings.kafka}.*refused"):
        await ensure_topics(settings, settings.topics)
    [(_, ok, detail)] = await check_kafka(settings, settings.topics)
    assert not ok and settings.kafka in detail


async def test_a_proxy_whose_broker_is_down_is_an_outage_to_wait_for():
    async with TcpProxy(free_port()) as proxy:
        with pytest.raises(Unavailable, match="turned the connection away"):
            await ensure_topics(KafkaSettings(kafka=f"127.0.0.1:{proxy.port}"), ["any"])


async def test_a_broker_that_lacks_our_version_of_a_request_is_named(kafka, monkeypatch):
    monkeypatch.setattr(wire._METADATA_8._CLASSES[0], "API_VERSION", 999)
    with pytest.raises(Unavailable, match="lacks a version of a request"):
        await ensure_topics(KafkaSettings(kafka=kafka), ["any"])


async def test_sidecars_that_start_together_all_get_their_topics(kafka, namespace):
    settings = KafkaSettings(kafka=f"127.0.0.1:{free_port()},{kafka}", namespace=namespace)
    topics = settings.topics
    await asyncio.gather(*[ensure_topics(settings, topics) for _ in range(3)])
    async with administer(settings) as admin:
        states = await describe(admin, list(topics))
        assert [states[name].partitions for name in topics] == [6, 1, 6, 1, 2, 6]
        [found] = await admin.describe_configs(
            [ConfigResource(ConfigResourceType.TOPIC, topics.dead)]
        )
    config = {name: value for name, value, *_ in found.resources[0][4]}
    assert config["retention.ms"] == "-1" and int(config["max.message.bytes"]) > 2 << 20
    assert all(ok for _, ok, _ in await check_kafka(settings, settings.topics))


async def test_missing_topics_are_named_where_they_may_not_be_created(kafka, namespace):
    settings = KafkaSettings(kafka=kafka, namespace=namespace, kafka_create_topics=False)
    with pytest.raises(
        SetupError, match=f"{namespace}.actions, {namespace}.control.*create_topics"
    ):
        await ensure_topics(settings, settings.topics)


async def test_a_topic_that_the_broker_refuses_is_an_error(kafka, namespace):
    settings = KafkaSettings(kafka=kafka, namespace=namespace, kafka_replication=50)
    with pytest.raises(SetupError, match=f"{namespace}.dead.*kafka_replication"):
        await ensure_topics(settings, [settings.topics.dead])
    assert sum(not ok for _, ok, _ in await check_kafka(settings, settings.topics)) == 6


async def test_the_check_creates_nothing(kafka, namespace):
    settings = KafkaSettings(kafka=kafka, namespace=namespace)
    for _ in range(2):
        assert (f"topic {namespace}.dead", True, "will be created") in await check_kafka(
            settings, settings.topics
        )
