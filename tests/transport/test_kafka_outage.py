import asyncio
import signal

import pytest

from onceward.errors import Unavailable
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import DeadTopic, KafkaPublisher, Producer
from tests.support.kafka_clients import (
    aiokafka_tasks,
    consuming,
    read_all,
    until,
    with_topics,
)


async def eventually(call):
    async with asyncio.timeout(120):
        while True:
            try:
                return await call()
            except Unavailable:
                await asyncio.sleep(0.2)


async def test_every_client_recovers_by_itself_after_the_broker_is_killed(own_kafka, namespace):
    settings = await with_topics(own_kafka.bootstrap, namespace)
    actions = settings.topics.actions
    producer, relay = Producer(settings, timeout_s=4), KafkaPublisher(settings, 0, timeout_s=4)
    second = [OutboxEvent("b", "receipt", b"second")]
    async with consuming(settings) as intake:
        await eventually(lambda: producer.send(actions, [(None, b"before", ())]))
        await intake.gets(b"before")
        await eventually(relay.open)
        await relay.publish([OutboxEvent("a", "receipt", b"first")], "c1")

        own_kafka.kill()
        failures = await asyncio.gather(
            producer.send(actions, [(None, b"during", ())]),
            relay.publish(second, "c2"),
            DeadTopic(settings).page(limit=1),
            return_exceptions=True,
        )
        assert [type(failure) for failure in failures] == [Unavailable] * 3
        await until(lambda: not intake.consumer.ready)
        assert not intake.consumer.stalled

        await asyncio.to_thread(own_kafka.start)
        await eventually(lambda: producer.send(actions, [(None, b"after", ())]))
        await intake.gets(b"after")
        await until(lambda: intake.consumer.ready)
        assert await eventually(relay.open) == "c1"
        await relay.publish(second, "c2")
    await producer.close()
    await relay.close()
    assert b"during" not in intake.values
    outbox = await read_all(settings, settings.topics.outbox)
    assert sorted(record.value for record in outbox) == [b"first", b"second"]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_every_client_stops_and_leaves_no_task_with_the_broker_gone(
    own_kafka, namespace, blow
):
    settings = await with_topics(own_kafka.bootstrap, namespace)
    producer, relay = Producer(settings), KafkaPublisher(settings, 0)

    async def strike(batch):  # So that an offset is left to commit.
        await sent.wait()
        own_kafka.process.send_signal(blow)

    sent = asyncio.Event()
    await relay.open()
    async with consuming(settings, strike) as intake:
        await producer.send(settings.topics.actions, [(None, b"x", ())])
        sent.set()
        await intake.gets(b"x")
        calls = [
            asyncio.create_task(producer.send(settings.topics.actions, [(None, b"y", ())])),
            asyncio.create_task(relay.publish([OutboxEvent("a", "receipt", b"z")], "c1")),
        ]
        async with consuming(settings) as never_joined:
            await asyncio.wait(calls, timeout=0.5)
            async with asyncio.timeout(20):  # Half of aiokafka's own wait for a frozen broker.
                await asyncio.gather(
                    intake.consumer.stop(),
                    never_joined.consumer.stop(),
                    producer.close(),
                    relay.close(),
                )
            assert intake.task.done() and never_joined.task.done()
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    assert not aiokafka_tasks()
