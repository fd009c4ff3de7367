"""Three brokers, with three replicas of everything and two that must have each write."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka import DeadTopic, check_kafka, ensure_topics, internals
from tests.support.kafka_clients import consuming, create_topic, until, with_topics, write
from tests.support.kafka_server import KafkaCluster
from tests.support.sidecars import wait_for

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def three_brokers():
    with KafkaCluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(three_brokers):
    mend(three_brokers)
    return three_brokers


@pytest.fixture
def kafka(cluster):
    return cluster.bootstrap


@asynccontextmanager
async def connected(cluster):
    client = AIOKafkaClient(bootstrap_servers=cluster.bootstrap)
    try:
        await client.bootstrap()
        yield client
    finally:
        await client.close()


async def layout(cluster):
    """The brokers' ids, and each partition's leader and replicas."""
    async with connected(cluster) as client:
        found = await client.fetch_all_metadata()
    places = {(t, p): it for t, parts in found._partitions.items() for p, it in parts.items()}
    return {it.nodeId for it in found.brokers()}, places


async def is_whole(cluster):
    brokers, places = await layout(cluster)
    return len(brokers) == 3 and all(len(it.isr) == len(it.replicas) for it in places.values())


def mend(cluster):
    cluster.start()
    wait_for(lambda: asyncio.run(is_whole(cluster)), "every replica to be in sync")


async def unlisted(cluster, node):
    async with asyncio.timeout(60):
        while node in (await layout(cluster))[0]:
            await asyncio.sleep(0.2)


async def leader(cluster, topic):
    async with asyncio.timeout(60):
        while not (place := (await layout(cluster))[1].get((topic, 0))):
            await asyncio.sleep(0.1)
    return place.leader


async def coordinator(cluster, kind, name):
    async with asyncio.timeout(60), connected(cluster) as client:
        while True:
            try:
                return await client.coordinator_lookup(kind, name)
            except errors.CoordinatorNotAvailableError:
                await asyncio.sleep(0.1)


def kill_each_role_in_turn(cluster, fleet, load):
    sidecars = fleet.start_several(2)
    load.rate = 10
    load.start()
    namespace = fleet.settings["namespace"]
    roles = [
        lambda: leader(cluster, fleet.topics.names.journal),
        lambda: coordinator(cluster, CoordinationType.GROUP, namespace),
        lambda: coordinator(cluster, CoordinationType.TRANSACTION, f"{namespace}.relay.0"),
    ]
    while roles:
        holders = [asyncio.run(find()) for find in roles]
        victim = holders[0]
        cluster.brokers[victim].kill()
        asyncio.run(unlisted(cluster, victim))
        load.ended(load.send("lookup", 10))  # On every partition, with that broker still down.
        mend(cluster)
        roles = [role for role, holder in zip(roles, holders, strict=True) if holder != victim]
    load.judge()
    for sidecar in sidecars:
        assert "Traceback" not in sidecar.ready().log


async def test_a_broker_that_is_not_the_coordinator_does_not_rewind_the_group(cluster, namespace):
    settings = await with_topics(cluster.bootstrap, namespace)
    place = TopicPartition(settings.topics.actions, 0)
    consumer = AIOKafkaConsumer(
        bootstrap_servers=cluster.bootstrap, group_id=settings.group, enable_auto_commit=False
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(consumer.stop)
        await internals.start_without_creating(consumer)
        consumer.assign([place])
        await consumer.commit({place: 7})
        # As when the group has moved, and no heartbeat has found that out yet.
        consumer._coordinator.coordinator_id = consumer._coordinator.coordinator_id % 3 + 1
        assert await consumer.committed(place) == 7


async def test_a_marker_that_compaction_emptied_is_passed_over(cluster, namespace):
    settings = KafkaSettings(kafka=cluster.bootstrap, namespace=namespace)
    topic = settings.topics.actions
    eager = {"segment.ms": "50", "delete.retention.ms": "0", "min.cleanable.dirty.ratio": "0"}
    await create_topic(settings, topic, {"cleanup.policy": "compact"} | eager, partitions=1)
    await ensure_topics(settings, [settings.topics.control])
    # Kafka keeps an emptied marker where it is all that is left of a producer's latest epoch.
    options = {"bootstrap_servers": settings.kafka, "transactional_id": namespace}
    async with AIOKafkaProducer(**options) as first:
        await first.begin_transaction()
        await first.send_and_wait(topic, b"aborted by its successor", key=b"k")
    async with AIOKafkaProducer(**options):
        pass

    async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as later:

        async def marker_is_empty():
            await later.send_and_wait(topic, b"newer", key=b"k")  # Or the cleaner would rest.
            node = later.client.cluster.leader_for_partition(TopicPartition(topic, 0))
            answer = await later.client.send(node, FetchRequest(0, 1, 1, 0, [(topic, [(0, 0, 1)])]))
            batch = MemoryRecords(answer.topics[0][1][0][-1]).next_batch()
            return batch is not None and batch.is_control_batch and not list(batch)

        await until(marker_is_empty)
        await later.send_and_wait(topic, b"last", key=b"other")
    async with consuming(settings) as intake:
        await until(lambda: intake.alarms or b"last" in intake.values)
        assert intake.alarms == []


def test_work_goes_on_once_each_as_brokers_are_killed(deploy, cluster, forgetful_redis):
    fleet, load = deploy(forgetful_redis.url, durability="journal")
    kill_each_role_in_turn(cluster, fleet, load)


async def test_topics_are_made_and_read_while_a_broker_is_down(cluster, namespace):
    settings = await with_topics(cluster.bootstrap, namespace)
    dead_leader = await leader(cluster, settings.topics.dead)
    cluster.brokers[dead_leader].kill()

    # For some seconds the others still list it, so any choice by chance would fall on it.
    findings, *pages = await asyncio.gather(
        check_kafka(settings, settings.topics),
        *[DeadTopic(settings).page(limit=1) for _ in range(8)],
        *[ensure_topics(settings, [f"{namespace}.early{n}"]) for n in range(8)],
    )
    assert pages[:8] == [[]] * 8
    said = f"{cluster.brokers[dead_leader].bootstrap} cannot be reached"
    assert ("2 broker(s)" if findings[0].ok else said) in findings[0].detail
    assert {f"topic {name}" for name in settings.topics} <= {it.what for it in findings if it.ok}

    await unlisted(cluster, dead_leader)
    await ensure_topics(settings, [late := f"{namespace}.late"])
    await write(settings, late, [b"taken by two of three"])
    _, places = await layout(cluster)
    assert {len(it.replicas) for (name, _), it in places.items() if namespace in name} == {3}
