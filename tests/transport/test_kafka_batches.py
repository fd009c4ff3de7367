"""A compressed batch is read a little at a time, and a topic that is replaced is read whole."""

import os
import tracemalloc

import cramjam
import pytest
from aiokafka.record.memory_records import MemoryRecords

from onceward.errors import BadInput
from onceward.transport.cloudevents import decode
from onceward.transport.kafka import member, read_partition, records, wire
from onceward.transport.message import size_of
from tests.support.kafka_clients import (
    committed,
    consuming,
    create_topic,
    recreate_topic,
    until,
    with_topics,
    write,
    write_one_batch,
)


@pytest.fixture
async def settings(kafka, namespace):
    return await with_topics(kafka, namespace)


@pytest.mark.parametrize(
    ("codec", "count"), [("gzip", 200), ("snappy", 80), ("lz4", 200), ("zstd", 200)]
)
async def test_one_batch_of_many_megabytes_is_never_held_whole(settings, codec, count):
    values = (b"%06d" % n + b"x" * 250_000 for n in range(count))
    await write_one_batch(settings, settings.topics.actions, values, codec)
    numbers, sizes = [], []

    async def note(batch):
        numbers.extend(int(it.value[:6]) for it in batch if len(it.value) == 250_006)
        sizes.append(sum(map(size_of, batch)))
        batch.clear()

    tracemalloc.start()
    try:
        async with consuming(settings, note):
            await until(lambda: len(numbers) == count)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert numbers == list(range(count)) and max(sizes) < 1.5e6 and peak < 12e6


async def test_a_record_too_large_to_decompress_is_kept_compressed(settings):
    topics, values = settings.topics, [b"before", b"x" * 20_000_000, b"after"]
    for topic in (topics.actions, topics.journal):
        await write_one_batch(settings, topic, values, "zstd")
    async with consuming(settings) as intake:
        await intake.gets(b"before", b"after")
    _, large, _ = [it for batch in intake.batches for it in batch]
    assert large.offset == 1 and len(large.value) < 100_000
    assert [it.value for it in MemoryRecords(large.value).next_batch()] == values
    with pytest.raises(BadInput, match=r"200000\d\d bytes when decompressed"):
        decode(large)
    own = read_partition(settings, topics.journal, 0)
    assert [it.value async for batch in own for it in batch] == values


@pytest.mark.parametrize("linked", [False, True])
def test_lz4_frames_of_other_clients_are_read(linked):
    data = os.urandom(200_000) + b"x" * 300_000
    compressor = cramjam.lz4.Compressor(content_checksum=True, block_linked=linked)
    compressor.compress(data)
    assert b"".join(records.decompress(3, memoryview(bytes(compressor.finish())))) == data


def test_snappy_without_blocks_is_read():
    packed = bytes(cramjam.snappy.compress_raw(b"x" * 100_000))
    assert b"".join(records.decompress(2, memoryview(packed))) == b"x" * 100_000


NEW = [b"new%d" % n for n in range(9)]


async def test_a_topic_that_was_replaced_while_nobody_read_is_read_whole(settings):
    topic = settings.topics.control
    await write(settings, topic, [b"a", b"b", b"c"])
    async with consuming(settings) as intake:
        await intake.gets(b"c")
    await recreate_topic(settings, topic)
    await write(settings, topic, NEW)
    async with consuming(settings) as intake:
        await intake.gets(NEW[-1])
    assert intake.values == NEW


async def test_an_offset_that_is_committed_to_the_next_topic_skips_nothing(settings):
    topic = settings.topics.actions
    await write(settings, topic, [b"a", b"b", b"c"])

    async def replace_topic(batch):
        await recreate_topic(settings, topic)
        await write(settings, topic, NEW)
        first.consumer._stopping.set()

    async with consuming(settings, replace_topic) as first:
        await first.task
    assert await committed(settings, topic) == 3
    async with consuming(settings) as second:
        await second.gets(NEW[-1])
    assert second.values == NEW and [code for code, _ in second.alarms] == ["offsets_lost"]


async def test_a_replacement_that_a_rebalance_comes_upon_is_reported(settings, monkeypatch):
    monkeypatch.setattr(member, "TOPIC_CHECK_GAP_S", 1000)
    async with consuming(settings) as intake:
        await write(settings, settings.topics.actions, [b"a"])
        await intake.gets(b"a")
        # Its partitions change, and no offset of its own shows that it is another topic.
        await recreate_topic(settings, topic := settings.topics.control, partitions=3)
        await write(settings, topic, NEW, partition=2)
        await intake.consumer._member._consumer._client.force_metadata_update()
        await intake.gets(*NEW)
    assert [code for code, _ in intake.alarms] == ["offsets_lost"]


async def test_a_broker_without_topic_ids_is_read_too(settings, monkeypatch):
    monkeypatch.setattr(wire._METADATA_10._CLASSES[0], "API_VERSION", 999)
    monkeypatch.setattr(member, "TOPIC_CHECK_GAP_S", 0)
    await write(settings, settings.topics.actions, NEW)
    async with consuming(settings) as intake:
        await intake.gets(*NEW)


async def test_what_is_left_on_a_plain_topic_holds_up_no_other_and_is_read_again(kafka, namespace):
    plain = {(name := f"{namespace}-orders"): {"type": "action", "since": "earliest"}}
    settings = await with_topics(kafka, namespace, kafka_intake=plain)
    await create_topic(settings, name, {})
    await write(settings, name, NEW)
    async with consuming(settings, accepting=False) as intake:
        intake.actions = name
        await until(lambda: intake.consumer.lag == len(NEW))
        await write(settings, settings.topics.actions, [b"other"])
        await intake.gets(b"other")
        intake.accepting = True
        await intake.gets(*NEW)
    assert intake.values == [b"other", *NEW] and await committed(settings, name) == len(NEW)


async def test_what_was_read_past_a_flood_of_cloudevents_is_not_read_again(kafka, namespace):
    limited = {(name := f"{namespace}-acme"): {"types": ["action"], "since": "earliest"}}
    settings = await with_topics(kafka, namespace, kafka_intake=limited)
    await create_topic(settings, name, {})
    async with consuming(settings, accepting=False) as first:
        first.actions = name
        await write(settings, name, NEW)
        await until(lambda: first.consumer._member and first.consumer._member.left)
    async with consuming(settings, accepting=False) as second:
        second.actions = "another"  # So it would take them, if it were given them as new.
        await write(settings, name, [b"next"])
        await second.gets(b"next")
    assert second.values == [b"next"] and await committed(settings, name) == 0


async def test_a_static_member_reads_a_topic_that_was_added_at_its_restart(kafka, namespace):
    static = {"kafka_instance_id": "pod-1", "kafka_session_timeout": 3}
    before = await with_topics(kafka, namespace, **static)
    plain = {(name := f"{namespace}-orders"): {"type": "action", "since": "earliest"}}
    after = await with_topics(kafka, namespace, kafka_intake=plain, **static)
    await create_topic(after, name, {})
    await write(after, name, NEW)
    await write(before, before.topics.actions, [b"a"])
    async with consuming(before) as first:
        await first.gets(b"a")
    async with consuming(after) as second:
        await second.gets(*NEW)
