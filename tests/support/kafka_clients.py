"""Plain Kafka clients, and a running `Consumer`, for the transport's tests."""

import asyncio
import inspect
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import Consumer, ensure_topics
from onceward.transport.kafka.connection import administer
from onceward.transport.kafka.topics import describe


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not (await met if inspect.isawaitable(met := condition()) else met):
            await asyncio.sleep(0.05)


async def with_topics(bootstrap, namespace, **more):
    settings = KafkaSettings(kafka=bootstrap, namespace=namespace, **{"kafka_partitions": 2} | more)
    await ensure_topics(settings, settings.topics)
    return settings


async def create_topic(settings, name, config, partitions=2):
    """As someone who makes the topics themselves."""
    async with administer(settings) as admin:
        await admin.create_topics([NewTopic(name, partitions, 1, topic_configs=config)])
        await until(lambda: is_led(admin, name))


async def delete_topic(settings, name):
    async with administer(settings) as admin:

        async def is_gone():
            return (await describe(admin, [name]))[name].missing

        await admin.delete_topics([name])
        await until(is_gone)


async def recreate_topic(settings, name, partitions=2):
    await delete_topic(settings, name)
    await create_topic(settings, name, {}, partitions)


async def write_one_batch(settings, topic, values, codec):
    """On partition 0, however large it is before it is compressed."""
    async with AIOKafkaProducer(
        bootstrap_servers=settings.kafka, compression_type=codec, max_batch_size=1 << 30
    ) as producer:
        batch = producer.create_batch()
        for value in values:
            assert batch.append(key=None, value=value, timestamp=None)
        await (await producer.send_batch(batch, topic, partition=0))


async def is_led(admin, name):
    return (await describe(admin, [name]))[name].led


async def write(settings, topic, values, partition=0, **options):
    async with AIOKafkaProducer(
        bootstrap_servers=settings.kafka, enable_idempotence=True, **options
    ) as producer:
        await asyncio.gather(*[await producer.send(topic, v, partition=partition) for v in values])


class _RawName(bytes):
    def encode(self, *_):
        return bytes(self)


async def write_raw_header_names(settings, topic, records, codec=0):
    """One batch of (header name, value) on partition 0, as from a client that takes any bytes."""
    builder = _DefaultRecordBatchBuilderPy(2, codec, False, -1, -1, -1, 1 << 20)
    for offset, (name, value) in enumerate(records):
        builder.append(offset, None, None, value, [(_RawName(name), b"v")])
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as producer:
        request = ProduceRequest(None, -1, 10_000, [(topic, [(0, bytes(builder.build()))])])
        response = await producer.client.send(producer.client.get_random_node(), request)
    assert response.topics[0][1][0][1] == 0


async def read_all(settings, topic, isolation="read_committed"):
    """Every record, once no transaction is open on the topic (if reading committed ones)."""
    async with AIOKafkaConsumer(topic, bootstrap_servers=settings.kafka) as plain:
        ends = await plain.end_offsets(list(plain.assignment()))
    records = []
    async with (
        asyncio.timeout(60),
        AIOKafkaConsumer(
            topic,
            bootstrap_servers=settings.kafka,
            isolation_level=isolation,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=50,
        ) as consumer,
    ):
        while any([await consumer.position(place) < end for place, end in ends.items()]):
            for found in (await consumer.getmany(timeout_ms=50)).values():
                records += found
    return records


async def committed(settings, topic, partition=0):
    async with administer(settings) as admin:
        offsets = await admin.list_consumer_group_offsets(settings.group)
    found = offsets.get(TopicPartition(topic, partition))
    return found.offset if found else None


def aiokafka_tasks():
    frames = {task: getattr(task.get_coro(), "cr_frame", None) for task in asyncio.all_tasks()}
    files = {task: frame.f_code.co_filename for task, frame in frames.items() if frame}
    return [t for t, file in files.items() if "aiokafka" in file or "kafka/internals" in file]


class Intake:
    """What a `Consumer` has handed over. `before` runs on each batch before it counts."""

    def __init__(self, settings, before, accepting, **options):
        self.batches, self.alarms = [], []
        self.before, self.accepting = before, accepting
        self.actions = settings.topics.actions
        self.consumer = Consumer(settings, on_alarm=lambda *a: self.alarms.append(a), **options)
        self.task = asyncio.create_task(self.consumer.run(self))

    def has_room(self, type):
        return self.accepting

    def line_of(self, type):
        return type

    async def take(self, batch, reading):
        if self.before:
            await self.before(batch)
        taken, room = [], self.accepting
        for it in batch:
            if reading.skips(it, "action"):
                continue
            if it.topic == self.actions and (not room or reading.before.get(it.place)):
                reading.leave(it, "action")
            else:
                taken.append(it)
        if taken:
            self.batches.append(taken)

    @property
    def values(self):
        return [message.value for batch in self.batches for message in batch]

    async def gets(self, *values):
        await until(lambda: self.task.done() or set(values) <= set(self.values))
        assert not self.task.done(), self.task.result()


@asynccontextmanager
async def consuming(settings, before=None, accepting=True, **options):
    intake = Intake(settings, before, accepting, **options)
    try:
        yield intake
    finally:
        await intake.consumer.stop(timeout_s=1)
        await intake.task
