import asyncio
import base64
import json
import logging
import time
import traceback

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.conn import OAuthAuthenticator
from aiokafka.protocol.admin import CreateAclsRequest
from structlog.testing import capture_logs

from onceward.errors import SetupError, Unavailable
from onceward.settings.kafka import KafkaSettings
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import DeadTopic, KafkaPublisher, Producer, check_kafka, ensure_topics
from onceward.transport.kafka.connection import administer, connection_options
from onceward.transport.kafka.internals import client_of
from onceward.transport.message import DeadLetter, Message
from tests.support.kafka_clients import (
    committed,
    consuming,
    create_topic,
    until,
    with_topics,
    write,
)
from tests.support.kafka_secured import PASSWORD, SESSION_MS, secured_kafka

pytestmark = pytest.mark.servers

WRONG = "wrong-horse-staple"
tokens = []


def token(lifetime_s=600):
    now = int(time.time())
    parts = {"alg": "none"}, {"sub": "admin", "iat": now - 900, "exp": now + lifetime_s}
    encoded = (base64.urlsafe_b64encode(json.dumps(p).encode()).rstrip(b"=") for p in parts)
    tokens.append(b".".join(encoded).decode() + ".")
    return tokens[-1]


async def async_token():
    return token()


def expired_token():
    return token(lifetime_s=-600)


def failing_hook():
    raise RuntimeError(f"the client secret {WRONG} was refused")


def tuple_hook():
    return token(), 900


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with secured_kafka(tmp_path_factory.mktemp("kafka")) as server:
        (server.directory / "wrong").write_text(WRONG)
        yield server


@pytest.fixture
def connect(broker, namespace):
    def settings(listener, **fields):
        files = {name: broker.directory / file for name, file in fields.items() if name in FILES}
        fields = {"kafka_partitions": 1, **fields, **files}
        return KafkaSettings(kafka=broker.address(listener), namespace=namespace, **fields)

    return settings


@pytest.fixture
async def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with capture_logs() as ours:
        yield
    said = "\n".join(map(caplog.handler.format, caplog.get_records("call"))) + repr(ours)
    assert not [secret for secret in (PASSWORD, WRONG, *tokens) if secret in said]


FILES = {"kafka_tls_ca", "kafka_tls_cert", "kafka_tls_key", "kafka_password_file"}
TLS = {"kafka_tls": True, "kafka_tls_ca": "ca.pem"}
CERT = TLS | {"kafka_tls_cert": "client.pem", "kafka_tls_key": "client.key"}


def sasl(mechanism, file="password", user="admin"):
    return {"kafka_sasl": mechanism, "kafka_username": user, "kafka_password_file": file}


def oauth(hook):
    return TLS | {"kafka_sasl": "OAUTHBEARER", "kafka_token_hook": f"{__name__}:{hook}"}


WAYS_IN = {
    "TLS": ("TLS", TLS),
    "mutual TLS": ("MTLS", CERT),
    "PLAIN": ("SASL", TLS | sasl("PLAIN")),
    "PLAIN without TLS": ("BARE", sasl("PLAIN")),
    "SCRAM-SHA-256": ("SASL", TLS | sasl("SCRAM-SHA-256")),
    "SCRAM-SHA-512": ("SASL", TLS | sasl("SCRAM-SHA-512")),
    "OAUTHBEARER": ("SASL", oauth("token")),
}


async def publish_and_dead_letter(settings):
    relay, dead = KafkaPublisher(settings, 0), DeadTopic(settings)
    try:
        await relay.open()
        await relay.publish([OutboxEvent("a", "receipt", b"{}")], "c1")
        assert await relay.open() == "c1"
        await dead.put([DeadLetter(Message("t", 0, 0, b"bad"), "not_cloudevent", "No id.", 0)])
        assert len(await dead.page(limit=9)) == 1
    finally:
        await relay.close()
        await dead.close()


@pytest.mark.parametrize(("listener", "fields"), WAYS_IN.values(), ids=WAYS_IN)
async def test_every_client_gets_in(connect, listener, fields, no_secret_is_logged):
    settings = connect(listener, **fields)
    await ensure_topics(settings, settings.topics)
    producer = Producer(settings)
    await producer.send(settings.topics.actions, [(None, b"x", ())])
    await producer.close()
    async with consuming(settings) as intake:
        await intake.gets(b"x")
    if "kafka_token_hook" not in fields:  # Its sessions are cut short, which has its own test.
        await publish_and_dead_letter(settings)


MISTAKES = {
    "wrong PLAIN password": ("SASL", TLS | sasl("PLAIN", "wrong"), "refused the credentials"),
    "wrong SCRAM password": ("SASL", TLS | sasl("SCRAM-SHA-512", "wrong"), "kafka_password_file"),
    "password as the path": ("SASL", TLS | sasl("PLAIN", WRONG), "Cannot read the file"),
    "mechanism not offered": ("BARE", sasl("SCRAM-SHA-256"), "does not offer SASL"),
    "SASL not wanted": ("PLAINTEXT", sasl("PLAIN"), "does not offer SASL"),
    "SASL left out": ("SASL", TLS, r"kafka_sasl \(unset\)"),
    "TLS left out": ("TLS", {}, r"kafka_tls \(off\)"),
    "TLS not wanted": ("PLAINTEXT", TLS, r"kafka_tls \(on\)"),
    "unknown CA": ("TLS", {"kafka_tls": True}, "not trusted.*kafka_tls_ca"),
    "CA is no PEM file": ("TLS", TLS | {"kafka_tls_ca": "wrong"}, "kafka_tls_ca cannot be loaded"),
    "no client certificate": ("MTLS", TLS, "kafka_tls_cert"),
    "key left locked": ("MTLS", CERT | {"kafka_tls_key": "locked.key"}, "unencrypted PEM key"),
    "expired token": ("SASL", oauth("expired_token"), "the token from kafka_token_hook"),
    "hook raises": ("SASL", oauth("failing_hook"), "raised RuntimeError"),
    "hook returns a pair": ("SASL", oauth("tuple_hook"), "as a string"),
    "no such hook": ("SASL", oauth("absent"), "cannot be imported"),
}


@pytest.mark.parametrize(("listener", "fields", "message"), MISTAKES.values(), ids=MISTAKES)
async def test_a_mistake_is_named_and_no_secret_is_shown(
    connect, listener, fields, message, no_secret_is_logged
):
    settings = connect(listener, **fields)
    with pytest.raises(SetupError, match=message) as at_start:
        await ensure_topics(settings, settings.topics)
    with pytest.raises(Unavailable, match=message) as later:
        await Producer(settings).send(settings.topics.actions, [(None, b"x", ())])
    for error in (at_start.value, later.value):
        shown = "".join(traceback.format_exception(error))
        assert not [secret for secret in (PASSWORD, WRONG, *tokens) if secret in shown]


async def test_clients_outlive_their_sasl_sessions_with_fresh_tokens(broker, connect, namespace):
    await with_topics(broker.bootstrap, namespace)
    settings = connect("SASL", **oauth("async_token"))
    producer = Producer(settings)
    async with consuming(settings) as intake:
        await producer.send(settings.topics.actions, [(None, b"first", ())])
        await intake.gets(b"first")
        asked = len(tokens)
        await asyncio.sleep(SESSION_MS / 1000 + 0.5)  # The broker's clock ends the session.
        await producer.send(settings.topics.actions, [(None, b"second", ())])
        await intake.gets(b"second")
    await producer.close()
    assert len(tokens) > asked


async def test_a_corrected_password_file_is_picked_up_without_a_restart(broker, connect, namespace):
    plain = await with_topics(broker.bootstrap, namespace)
    await write(plain, plain.topics.actions, [b"x"])
    (broker.directory / namespace).write_text(WRONG)
    async with consuming(connect("BARE", **sasl("PLAIN", namespace))) as intake:
        await until(lambda: intake.alarms)
        assert intake.alarms[0][0] == "kafka_refused" and not intake.consumer.ready
        (broker.directory / namespace).write_text(PASSWORD)
        await intake.gets(b"x")


async def grant(settings, resource, name, *operations):
    kind = {"topic": 2, "group": 3, "transactional id": 5}[resource]
    pattern = 4 if name.endswith(".") else 3  # Prefixed or literal.
    async with administer(settings) as admin:
        client = client_of(admin)
        for operation in operations:
            code = {"Read": 3, "Write": 4, "Describe": 8, "DescribeConfigs": 10}[operation]
            request = CreateAclsRequest(kind, name, pattern, "User:sidecar", "*", code, 3)
            response = await client.send(client.get_random_node(), request)
            assert response.creation_responses[0][0] == 0


async def test_the_documented_acls_suffice_and_each_missing_one_is_named(
    broker, connect, namespace
):
    admin, settings = connect("PLAINTEXT"), connect("BARE", **sasl("PLAIN", user="sidecar"))
    topics = settings.topics

    async def faults():
        return {
            what: detail for what, ok, detail in await check_kafka(settings, topics[:4]) if not ok
        }

    async def says(text, what):
        return text in (await faults()).get(what, "")

    assert len(await faults()) == 8
    assert await says("WriteDataIdempotently", "idempotent writes")
    with pytest.raises(SetupError, match=f"denies access to the topics {topics.actions}"):
        await ensure_topics(settings, topics)

    await grant(admin, "topic", f"{namespace}.", "Describe")
    await until(lambda: says("cannot be created", f"topic {topics.dead}"))
    with pytest.raises(SetupError, match=f"{topics.actions}.*Create ACL"):
        await ensure_topics(settings, topics)

    await ensure_topics(admin, topics)
    assert await says("Grant Read and Write", f"topic {topics.outbox}")
    with pytest.raises(Unavailable, match="ACLs"):
        await KafkaPublisher(settings, 0).open()
    with pytest.raises(Unavailable, match="ACLs"):
        await Producer(settings).send(topics.dead, [(None, b"x", ())])
    async with consuming(settings) as refused:
        await until(lambda: refused.alarms)
    assert refused.alarms[0][0] == "kafka_refused"

    for topic in (topics.actions, topics.control):
        await grant(admin, "topic", topic, "Read")
    for topic in (topics.outbox, topics.dead):
        await grant(admin, "topic", topic, "Read", "Write")
    await until(lambda: says("kafka-acls.sh", f"topic {topics.dead}"))
    with pytest.raises(SetupError, match="User:sidecar --operation DescribeConfigs --topic"):
        await ensure_topics(settings, topics[:4])
    await grant(admin, "topic", topics.dead, "DescribeConfigs")
    await grant(admin, "topic", topics.journal, "DescribeConfigs")
    await grant(admin, "group", namespace, "Read")
    await grant(admin, "group", f"{namespace}.relay.", "Read")
    await grant(admin, "transactional id", f"{namespace}.relay.", "Write")

    async def passes():
        return not await faults()

    await until(passes)
    await ensure_topics(settings, topics)
    await publish_and_dead_letter(settings)
    await write(admin, topics.actions, [b"x"])
    async with consuming(settings) as intake:
        await intake.gets(b"x")
    assert await committed(admin, topics.actions) == 1


async def test_a_topic_that_may_not_be_changed_is_refused_with_the_command(connect, namespace):
    admin, settings = connect("PLAINTEXT"), connect("BARE", **sasl("PLAIN", user="sidecar"))
    await create_topic(admin, dead := settings.topics.dead, {})
    await grant(admin, "topic", dead, "Read", "Write", "DescribeConfigs")

    async def names_the_acl():
        return "ACL AlterConfigs" in str(await check_kafka(settings, [dead]))

    await until(names_the_acl)
    with pytest.raises(SetupError, match=f"--entity-name {dead} --add-config retention.ms=-1$"):
        await ensure_topics(settings, [dead])


async def test_sasl_extensions_go_with_the_token(connect):
    extensions = {"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}
    settings = connect("SASL", **oauth("token"), kafka_sasl_extensions=extensions)
    hook = connection_options(settings)["sasl_oauth_token_provider"]
    sent, _ = await OAuthAuthenticator(sasl_oauth_token_provider=hook).step(None)
    assert sent.endswith(b"\x01logicalCluster=lkc-1\x01identityPoolId=pool-2\x01\x01")
    assert all(ok for _, ok, _ in await check_kafka(settings, []))


async def test_looking_for_topics_never_has_the_broker_create_them(connect):
    settings = connect("PLAINTEXT", kafka_create_topics=False)
    await check_kafka(settings, settings.topics)
    with pytest.raises(SetupError):
        await ensure_topics(settings, settings.topics)
    await ensure_topics(connect("PLAINTEXT"), [settings.topics.history])
    async with administer(settings) as admin:
        assert set(await admin.list_topics()) & set(settings.topics) == {settings.topics.history}


async def test_using_a_missing_topic_never_has_the_broker_create_it(connect, namespace):
    settings = connect("PLAINTEXT")
    async with consuming(settings):
        with pytest.raises(Unavailable):
            await Producer(settings, timeout_s=3).send(settings.topics.dead, [(None, b"x", ())])
        async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as of_a_plugin:
            await of_a_plugin.send_and_wait(f"{namespace}.theirs", b"x")
    async with administer(settings) as admin:
        ours = [name for name in await admin.list_topics() if name.startswith(namespace)]
    assert ours == [f"{namespace}.theirs"]
