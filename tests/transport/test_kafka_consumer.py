import asyncio
import time
import tracemalloc
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.record.memory_records import MemoryRecords
from structlog.testing import capture_logs

from onceward.errors import Unavailable
from onceward.transport.kafka import Consumer, Producer, internals, read_partition, records
from onceward.transport.kafka.connection import administer
from tests.support.kafka_clients import (
    aiokafka_tasks,
    committed,
    consuming,
    create_topic,
    until,
    with_topics,
    write,
    write_raw_header_names,
)


@pytest.fixture
async def settings(kafka, namespace):
    return await with_topics(kafka, namespace)


def numbered(count, prefix=b""):
    return [prefix + b"%d" % n for n in range(count)]


async def is_committed(settings, topic, offset, partition=0):
    return await committed(settings, topic, partition) == offset


async def test_a_backlog_arrives_from_the_start_in_order_and_in_bounded_batches(settings):
    actions = settings.topics.actions
    await write(settings, actions, numbered(1700, b"a"), partition=0)
    await write(settings, actions, numbered(600, b"b"), partition=1)
    async with consuming(settings) as intake:
        await intake.gets(b"a1699", b"b599")
        assert intake.consumer.ready
        await until(lambda: is_committed(settings, actions, 1700))
    assert [v for v in intake.values if v[:1] == b"a"] == numbered(1700, b"a")
    assert [v for v in intake.values if v[:1] == b"b"] == numbered(600, b"b")
    assert max(map(len, intake.batches)) == 500
    assert not intake.alarms and not intake.consumer.ready and not aiokafka_tasks()


async def test_tombstones_binary_keys_and_odd_headers_arrive_as_sent(settings):
    headers = (("h", None), ("h", b"\xff"), ("ключ", b""))
    producer = Producer(settings)
    await producer.send(settings.topics.actions, [(b"\xff\x00", None, headers)], partition=1)
    await producer.close()
    async with consuming(settings) as intake:
        await intake.gets(None)
    [[message]] = intake.batches
    assert (message.partition, message.key, message.headers) == (1, b"\xff\x00", headers)
    assert message.timestamp_ms


async def test_no_offset_is_committed_while_its_batch_is_in_hand(settings):
    actions = settings.topics.actions
    await write(settings, actions, [b"durable"])
    async with consuming(settings, stall_s=2) as intake:
        await intake.gets(b"durable")
        assert not intake.consumer.stalled
        intake.before = lambda batch: asyncio.Event().wait()
        await write(settings, actions, [b"in hand"])
        await until(lambda: intake.consumer.stalled)
    assert await committed(settings, actions) == 1
    async with consuming(settings) as successor:
        await successor.gets(b"in hand")
    assert successor.values == [b"in hand"]


async def test_stop_lets_the_batch_in_hand_finish_and_commits_it(settings):
    entered, release = asyncio.Event(), asyncio.Event()

    async def slow(batch):
        entered.set()
        await release.wait()

    await write(settings, settings.topics.actions, [b"x"])
    async with consuming(settings, slow) as intake:
        await entered.wait()
        asyncio.get_running_loop().call_later(0.2, release.set)
        await intake.consumer.stop(timeout_s=30)
    assert await committed(settings, settings.topics.actions) == 1


async def test_a_store_outage_longer_than_the_session_retries_one_batch_in_the_group(settings):
    settings.kafka_session_timeout = 3
    loop, tries = asyncio.get_running_loop(), []

    async def down(batch):
        tries.append((loop.time(), batch))
        if loop.time() - tries[0][0] < 4:
            raise Unavailable("The store is down.")

    await write(settings, settings.topics.actions, [b"x"])
    with capture_logs() as logs:
        async with consuming(settings, down, stall_s=3) as intake:
            await intake.gets(b"x")
            assert not intake.consumer.stalled
    assert 3 < len(tries) < 20 and all(batch == tries[0][1] for _, batch in tries)
    assert [entry["event"] for entry in logs].count("partitions assigned") == 1
    assert await committed(settings, settings.topics.actions) == 1


async def test_any_other_error_from_handle_ends_the_run_with_nothing_committed(settings):
    async def broken(batch, reading):
        raise OSError("a bug that looks like a network fault")

    await write(settings, settings.topics.actions, [b"x"])
    with pytest.raises(OSError, match="a bug"):
        await Consumer(settings, on_alarm=print).run(SimpleNamespace(take=broken))
    assert await committed(settings, settings.topics.actions) is None
    assert not aiokafka_tasks()


async def test_a_pause_holds_actions_through_a_rebalance_while_control_flows(settings):
    topics = settings.topics
    await write(settings, topics.actions, [b"a0"], partition=0)
    await write(settings, topics.actions, [b"a1"], partition=1)
    await write(settings, topics.control, [b"c0"])
    async with consuming(settings, accepting=False) as intake:
        await intake.gets(b"c0")
        await until(lambda: intake.consumer.lag == 2)
        async with consuming(settings, accepting=False) as other:
            await until(lambda: other.consumer.ready)
        await write(settings, topics.control, [b"c1"])
        await intake.gets(b"c1")
        assert intake.values + other.values == [b"c0", b"c1"]
        intake.accepting = True
        await intake.gets(b"a0", b"a1")
        await until(lambda: intake.consumer.lag == 0)


async def test_the_next_owner_reads_again_only_what_was_left(settings):
    topics, left = settings.topics, numbered(2500, b"a")
    await write(settings, topics.actions, left)
    async with consuming(settings, accepting=False):
        await until(lambda: is_noted(settings))
    offered = []

    async def count(batch):
        offered.extend(batch)

    async with consuming(settings, count, accepting=False) as intake:
        await write(settings, topics.actions, [b"new"])
        await until(lambda: offered)
        assert [it.value for it in offered] == [b"new"]
        assert await committed(settings, topics.actions) == 0
        intake.accepting = True
        await intake.gets(b"new")
    assert intake.values == [*left, b"new"] and len(offered) == 2502
    assert await committed(settings, topics.actions) == 2501


async def test_actions_that_were_left_and_then_deleted_raise_an_alarm(settings):
    actions = settings.topics.actions
    await write(settings, actions, numbered(2500, b"a"))
    async with consuming(settings, accepting=False) as intake, administer(settings) as admin:
        await until(lambda: is_noted(settings))
        await admin.delete_records({TopicPartition(actions, 0): RecordsToDelete(2499)})
        intake.accepting = True
        await intake.gets(b"a2499")
    assert [code for code, _ in intake.alarms] == ["offsets_lost"]


async def is_noted(settings):
    async with administer(settings) as admin:
        offsets = await admin.list_consumer_group_offsets(settings.group)
    return any('"read":2500' in (it.metadata or "") for it in offsets.values())


async def test_control_passes_a_batch_that_a_full_store_refuses(settings):
    topics = settings.topics

    async def full(batch):
        if intake.accepting:
            intake.accepting = False
            raise Unavailable("The store is full.")

    await write(settings, topics.actions, [b"action"])
    async with consuming(settings, full) as intake:
        await until(lambda: not intake.accepting)
        await write(settings, topics.control, [b"cancel"])
        await intake.gets(b"cancel")
        intake.before, intake.accepting = None, True
        await intake.gets(b"action")
    assert intake.values == [b"cancel", b"action"]


async def test_members_that_join_and_leave_under_load_lose_nothing(settings):
    sent, producer = [], Producer(settings)

    async def load():
        for n in range(5000):
            await producer.send(settings.topics.actions, [(b"%d" % n, b"%d" % n, ())])
            sent.append(b"%d" % n)
            await asyncio.sleep(0.01)

    loading = asyncio.create_task(load())
    async with consuming(settings) as first:
        await until(lambda: first.values)
        async with consuming(settings) as second:
            await until(lambda: len(second.values) > 10)
        count = len(sent)
        await until(lambda: len(sent) > count + 20)
        loading.cancel()
        await first.gets(*set(sent) - set(second.values))
    await producer.close()


async def test_a_member_frozen_past_its_session_rejoins_and_loses_nothing(settings):
    settings.kafka_session_timeout = 2
    actions = settings.topics.actions

    async def freeze(batch):
        intake.before = None
        time.sleep(3.5)  # Heartbeats share the loop.

    await write(settings, actions, [b"before"])
    with capture_logs() as logs:
        async with consuming(settings, freeze) as intake:
            await until(lambda: len([entry for entry in logs if "partitions" in entry]) > 1)
            await write(settings, actions, [b"after"])
            await intake.gets(b"before", b"after")
    assert await committed(settings, actions) == 2


async def test_every_codec_is_read_and_written(settings):
    codecs = ["none", "gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        producer = Producer(settings.model_copy(update={"kafka_compression": codec}))
        await producer.send(settings.topics.actions, [(None, codec.encode() * 999, ())])
        await producer.close()
    async with consuming(settings) as intake:
        await intake.gets(*(codec.encode() * 999 for codec in codecs))


async def test_aborted_records_never_arrive_and_commits_pass_their_holes(settings, namespace):
    actions = settings.topics.actions
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka, transactional_id=namespace) as p:
        for value in (b"aborted", b"kept", b"aborted last"):
            await p.begin_transaction()
            await p.send_and_wait(actions, value, partition=0)
            await (p.commit_transaction() if value == b"kept" else p.abort_transaction())
    async with consuming(settings) as intake:
        await until(lambda: intake.consumer.ready)
        await until(lambda: is_committed(settings, actions, 6))
    assert intake.values == [b"kept"]


async def test_a_record_larger_than_a_fetch_is_not_skipped(settings, namespace):
    settings.topic_actions = topic = f"{namespace}.large"
    await create_topic(settings, topic, {"max.message.bytes": "9000000"})
    values = [b"before", b"x" * 3_000_000, b"after"]
    for partition in (0, 1):
        await write(settings, topic, values, partition, max_request_size=9_000_000)
    async with consuming(settings) as intake:
        await until(lambda: len(intake.values) == 6)
    assert sorted(intake.values) == sorted(values * 2) and not intake.alarms


async def test_offsets_that_fell_out_of_retention_raise_an_alarm(settings):
    actions = settings.topics.actions
    await write(settings, actions, [b"read"])
    async with consuming(settings) as intake:
        await intake.gets(b"read")
    await write(settings, actions, [b"deleted", b"left"])
    async with administer(settings) as admin:
        await admin.delete_records({TopicPartition(actions, 0): RecordsToDelete(2)})
    async with consuming(settings) as intake:
        await intake.gets(b"left")
    [(code, detail)] = intake.alarms
    assert code == "offsets_lost" and f"Offset 1 of {actions}/0" in detail


@pytest.mark.parametrize("codec", [0, 1, 2, 3, 4], ids=["none", "gzip", "snappy", "lz4", "zstd"])
async def test_a_header_name_that_is_not_utf8_is_spelled_out_and_blocks_nothing(settings, codec):
    actions = settings.topics.actions
    values = [b"before", *(value * 99 for value in numbered(700)), b"behind"]
    await write(settings, actions, values[:1])
    names = [b"caf\xe9" if n in (3, 600) else "é".encode() for n in range(700)]
    await write_raw_header_names(settings, actions, zip(names, values[1:], strict=False), codec)
    await write(settings, actions, values[-1:])
    async with consuming(settings) as intake:
        await intake.gets(b"behind")
    messages = [message for batch in intake.batches for message in batch]
    assert intake.values == values and not intake.alarms
    assert [it.offset for it in messages if it.headers == (("caf\\xe9", b"v"),)] == [4, 601]
    assert sum(it.headers == (("é", b"v"),) for it in messages) == 698
    assert await committed(settings, actions) == 702
    assert [it async for page in read_partition(settings, actions, 0) for it in page] == messages


async def test_a_session_timeout_that_the_broker_refuses_is_named(settings):
    settings.kafka_session_timeout = 0.5
    async with consuming(settings) as intake:
        await until(lambda: intake.alarms)
    [(code, detail)] = intake.alarms
    assert code == "kafka_refused" and "kafka_session_timeout" in detail


async def test_a_group_that_another_program_uses_is_named(settings):
    other = AIOKafkaConsumer(
        settings.topics.outbox,
        bootstrap_servers=settings.kafka,
        group_id=settings.group,
        partition_assignment_strategy=[RangePartitionAssignor],
    )
    async with other, consuming(settings) as intake:
        await until(lambda: intake.alarms)
    [(code, detail)] = intake.alarms
    assert code == "kafka_refused" and "another kafka_group" in detail


async def test_an_unreadable_partition_is_isolated_and_costs_no_other_record(settings, monkeypatch):
    # As if the broker's disk had flipped a bit, which the checksum then shows.
    monkeypatch.setattr(
        records, "MemoryRecords", lambda it: MemoryRecords(it.replace(b"rots", b"rotS"))
    )
    actions = settings.topics.actions
    await write(settings, actions, numbered(700, b"before"))
    await write(settings, actions, [b"rots"])
    await write(settings, actions, [b"behind"])
    await write(settings, actions, numbered(50, b"healthy"), partition=1)
    async with consuming(settings) as intake:
        await until(lambda: intake.alarms)
        await write(settings, actions, [b"later"], partition=1)
        await intake.gets(b"later")
    expected = [*numbered(700, b"before"), *numbered(50, b"healthy"), b"later"]
    assert sorted(intake.values) == sorted(expected)
    [(code, detail)] = intake.alarms
    assert code == "partition_unreadable" and f"{actions}/0 cannot be read at offset 700" in detail
    assert await committed(settings, actions) == 700


async def test_a_client_that_stops_fetching_is_replaced(settings):
    async with consuming(settings, stall_s=3) as intake:
        await until(lambda: any("_proc_fetch" in repr(it.get_coro()) for it in aiokafka_tasks()))
        for task in aiokafka_tasks():
            if "Fetcher." in task.get_coro().__qualname__:
                task.cancel()
        await write(settings, settings.topics.actions, [b"x"])
        await intake.gets(b"x")
    assert [code for code, _ in intake.alarms] == ["partition_unreadable"]


async def test_a_client_that_never_finds_its_offsets_is_replaced(settings, monkeypatch):
    monkeypatch.setattr(internals, "start_from_earliest", lambda *_: None)
    await write(settings, settings.topics.actions, [b"x"])
    async with consuming(settings, stall_s=2) as intake:
        await until(lambda: intake.alarms)
        monkeypatch.undo()
        await intake.gets(b"x")
    assert [code for code, _ in intake.alarms] == ["partition_unreadable"]


def coordinator_of(intake):
    return intake.consumer._member._consumer._coordinator


def holds(intake, count):
    """Whether it has that many partitions, and is not about to join again."""
    has_them = (member := intake.consumer._member) and len(member.assigned or ()) == count
    return has_them and not coordinator_of(intake)._rejoin_needed_fut.done()


async def test_a_static_member_restarts_without_a_rebalance(settings):
    one, two = (settings.model_copy(update={"kafka_instance_id": n}) for n in ("pod-1", "pod-2"))
    async with consuming(one) as first:
        await until(lambda: holds(first, 3))
        async with consuming(two) as second:
            await until(lambda: holds(first, 2) and holds(second, 1))
        generation = coordinator_of(first).generation
        for partition in (0, 1):
            await write(settings, settings.topics.actions, [b"%d" % partition], partition)
        async with consuming(two) as second:
            await until(lambda: first.values and second.values)
            await until(lambda: holds(second, 1))
            assert coordinator_of(second).generation == generation
    assert sorted(first.values + second.values) == [b"0", b"1"]


async def test_a_static_leader_that_restarted_still_notices_new_partitions(settings):
    static = settings.model_copy(update={"kafka_instance_id": "pod-1"})
    topic = settings.topics.actions
    async with consuming(static) as intake:
        await write(settings, topic, [b"before"])
        await intake.gets(b"before")
    async with consuming(static) as intake, administer(settings) as admin:
        await write(settings, topic, [b"after"])
        await intake.gets(b"after")
        await admin.create_partitions({topic: NewPartitions(3)})
        client = coordinator_of(intake)._client

        async def is_known():  # It spares the wait for the next routine refresh.
            await client.force_metadata_update()
            return 2 in client.cluster.available_partitions_for_topic(topic)

        await until(is_known)
        await write(settings, topic, [b"added"], partition=2)
        await intake.gets(b"added")


async def test_a_static_member_reads_a_topic_that_was_missing_for_a_while(settings):
    topic = settings.topics.control
    async with consuming(settings.model_copy(update={"kafka_instance_id": "pod-1"})) as intake:
        await write(settings, topic, [b"old"])
        await intake.gets(b"old")
        async with administer(settings) as admin:
            await admin.delete_topics([topic])
        await until(lambda: holds(intake, 2))
        await create_topic(settings, topic, {})
        await write(settings, topic, [b"new"])
        await intake.gets(b"new")
    assert {code for code, _ in intake.alarms} == {"offsets_lost"}


async def test_memory_does_not_grow_with_the_backlog(settings):
    producer, seen = Producer(settings), 0
    for _ in range(6):
        await producer.send(settings.topics.actions, [(None, b"x" * 10_000, ())] * 1000)
    await producer.close()

    async def slow(batch):
        nonlocal seen
        seen += len(batch)
        batch.clear()
        await asyncio.sleep(0.02)

    tracemalloc.start()
    try:
        async with consuming(settings, slow):
            await until(lambda: seen == 6000)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000  # A third of the backlog.
    finally:
        tracemalloc.stop()
