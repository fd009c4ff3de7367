"""The producer, the outbox's publisher and the dead topic."""

import asyncio
import os
from contextlib import aclosing

import msgspec
import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.errors import ProducerClosed

from onceward.errors import BadInput, SetupError, Unavailable
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import (
    DeadTopic,
    KafkaPublisher,
    Producer,
    read_partition,
)
from onceward.transport.kafka.connection import administer, start
from onceward.transport.kafka.internals import shut_down
from onceward.transport.kafka.producer import enqueue, new_producer
from onceward.transport.message import DeadLetter, Mark, Message
from tests.support.kafka_clients import aiokafka_tasks, create_topic, read_all, with_topics, write


@pytest.fixture
async def settings(kafka, namespace):
    yield await with_topics(kafka, namespace)
    assert not aiokafka_tasks()


@pytest.fixture
async def producer(settings):
    yield (producer := Producer(settings))
    await producer.close()


@pytest.fixture
async def dead(settings):
    yield (dead := DeadTopic(settings))
    await dead.close()


@pytest.fixture
async def publisher(settings):
    made = []
    yield lambda shard=0: made.append(KafkaPublisher(settings, shard)) or made[-1]
    for one in made:
        await one.close()


def receipt(value):
    return OutboxEvent("action", "receipt", value)


async def values(settings, topic, **options):
    return [record.value for record in await read_all(settings, topic, **options)]


async def test_many_batches_keep_their_order_and_the_last_offset_is_returned(settings, producer):
    journal = settings.topics.journal
    sent = [b"%01000d" % n for n in range(1500)]
    assert await producer.send(journal, [(None, v, ()) for v in sent], partition=0) == 1499
    assert await producer.send(journal, []) == -1
    assert await values(settings, journal) == sent
    stretch = [m.value async for ms in read_partition(settings, journal, 0, 7, 1400) for m in ms]
    assert stretch == sent[7:1400]
    async with aclosing(read_partition(settings, journal, 0)) as batches:
        assert (await anext(batches))[0].offset == 0


async def test_overlapping_sends_each_learn_their_own_offset(settings, producer):
    journal = settings.topics.journal
    sends = [producer.send(journal, [(None, b"%d" % n, ())], partition=0) for n in range(30)]
    offsets = await asyncio.gather(*sends)
    written = await values(settings, journal)
    assert [written[offset] for offset in offsets] == [b"%d" % n for n in range(30)]


async def test_keys_go_where_other_clients_put_them(settings, producer):
    actions, keys = settings.topics.actions, [b"key%d" % n for n in range(20)]
    await producer.send(actions, [(key, b"", ()) for key in keys])
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka) as other:
        for key in keys:
            await other.send(actions, b"", key=key)
    assert len({(r.key, r.partition) for r in await read_all(settings, actions)}) == 20


async def test_the_producer_works_again_after_a_refused_record(settings, producer):
    control = settings.topics.control
    await producer.send(control, [(None, b"first", ())])
    with pytest.raises(BadInput, match=r"max\.message\.bytes"):
        await producer.send(control, [(None, b"x" * 2_000_000, ()), (None, b"behind", ())])
    with pytest.raises(Unavailable, match="no partition 9"):
        await producer.send(control, [(None, b"x", ())], partition=9)
    await producer.send(control, [(None, b"second", ())])
    assert await values(settings, control) == [b"first", b"second"]


async def test_events_go_to_their_topics_as_keyed_structured_cloudevents(settings, publisher):
    topics, relay = settings.topics, publisher()
    assert await relay.open() is None
    events = [OutboxEvent("a1", kind, kind.encode()) for kind in ("state", "history", "receipt")]
    await relay.publish(events, "c1", also=[(topics.journal, 0, b"k", b"journaled")])
    outbox = await read_all(settings, topics.outbox)
    assert [(r.key, r.value) for r in outbox] == [(b"a1", b"state"), (b"a1", b"receipt")]
    assert dict(outbox[0].headers)["content-type"].startswith(b"application/cloudevents+json")
    assert await values(settings, topics.history) == [b"history"]
    assert await values(settings, topics.journal) == [b"journaled"]


async def test_a_successor_learns_the_cursor_and_fences_the_old_relay(settings, publisher):
    old, new, other_shard = publisher(), publisher(), publisher(shard=1)
    await old.open()
    for n in range(20):
        await old.publish([receipt(b"%d" % n)], f"c{n}")
    assert await other_shard.open() is None
    await old.publish([], "c20")
    assert await new.open() == "c20"
    with pytest.raises(Unavailable, match="took over"):
        await old.publish([receipt(b"from the old relay")], "stale")
    with pytest.raises(Unavailable, match="closed"):
        await old.publish([receipt(b"from the old relay")], "stale")
    await new.publish([receipt(b"20")], "c21")
    assert await values(settings, settings.topics.outbox) == [b"%d" % n for n in range(21)]
    assert await publisher().open() == "c21"


async def test_a_relay_cut_off_at_any_moment_publishes_each_receipt_once(settings, publisher):
    relay, count, delay_s, cuts = publisher(), 15, 0.0, 0
    for _ in range(500):
        done = int(await relay.open() or 0)
        if done == count:
            break
        publishing = asyncio.create_task(relay.publish([receipt(b"%d" % done)], str(done + 1)))
        await asyncio.wait([publishing], timeout=delay_s)
        cut = publishing.cancel()
        await asyncio.gather(publishing, return_exceptions=True)
        cuts += cut
        delay_s = delay_s * 1.5 + 0.001 if cut else delay_s / 2
    assert cuts
    assert await values(settings, settings.topics.outbox) == [b"%d" % n for n in range(count)]


async def test_a_refused_record_takes_the_whole_transaction_with_it(settings, publisher):
    topics, relay = settings.topics, publisher()
    await relay.open()
    await relay.publish([receipt(b"kept")], "c1")
    with pytest.raises(Unavailable, match="too large"):
        await relay.publish(
            [receipt(b"no")], "c2", also=[(topics.control, 0, None, bytes(1 << 21))]
        )
    assert await relay.open() == "c1"
    assert await values(settings, topics.outbox) == [b"kept"]
    assert await values(settings, topics.outbox, isolation="read_uncommitted") == [b"kept", b"no"]


def letter(value, headers=(), key=None, reason="It has no id."):
    message = Message("in", 3, 41, value, tuple(headers), key, 1_700_000_000_000)
    return DeadLetter(message, "not_cloudevent", reason, 1_700_000_000_500)


def without_ids(letters):
    return [msgspec.structs.replace(one, id="") for one in letters]


async def test_a_letter_keeps_its_record_exactly(settings, dead):
    lookalike = [("onceward-dead-code", b"theirs"), ("onceward-dead-kind", b"redriven")]
    letters = [
        letter(b"\xff\x00{", [("h", None), ("h", b"\xfe"), ("é", b"")], b"\x00", "理由"),
        letter(None),
        letter(b"", lookalike, key=b"0"),
    ]
    await dead.put(letters)
    await write(settings, settings.topics.dead, [b"not ours"])
    assert without_ids(await dead.page(limit=10)) == letters
    raw = (await read_all(settings, settings.topics.dead))[0]
    assert (raw.key, raw.value, raw.headers[:3]) == (
        b"\x00",
        b"\xff\x00{",
        letters[0].message.headers,
    )


async def test_a_reason_of_any_size_or_text_is_no_obstacle(dead):
    await dead.put([letter(b"x", reason="\ud800" + "y" * 9_000_000)])
    [kept] = await dead.page(limit=1)
    assert kept.reason.startswith("\\ud800yyy")


@pytest.mark.parametrize("limit", [None, "1048588"], ids=["our topic", "Kafka's default limit"])
async def test_no_letter_is_too_large(settings, namespace, limit):
    if limit:
        settings.topic_dead = topic = f"{namespace}.small"
        await create_topic(settings, topic, {"max.message.bytes": limit})
    letters = [
        letter(b"small"),
        letter(os.urandom(1 << 20), [("h", b"v")], b"k"),
        letter(b"small again"),
        letter(os.urandom(9 << 20), [("h", None)], b"k"),
    ]
    dead = DeadTopic(settings)
    await dead.put(letters)
    kept = await dead.page(limit=10)
    await dead.close()
    assert without_ids(kept) == letters
    assert limit or [one.id for one in kept[:3]] == ["0", "1", "2"]


async def test_letters_are_paged_and_their_marks_outlive_the_process(settings, dead):
    assert await dead.page(limit=5) == []
    await dead.put([letter(b"%d" % n) for n in range(6)])
    await dead.mark(["1", "5"], dismissed := Mark("dismissed", "ops", "a test event", 7))
    await dead.mark(["1"], redriven := Mark("redriven", "ops", "fixed the handler", 8))
    fresh = DeadTopic(settings)
    assert [one.id for one in await fresh.page(limit=2)] == ["0", "2"]
    assert [one.id for one in await fresh.page(after="2", limit=9)] == ["3", "4"]
    assert [one.mark for one in await fresh.page(limit=2, marked=True)] == [None, redriven]
    assert [one.mark for one in await fresh.get(["1", "5"])] == [redriven, dismissed]
    assert await fresh.get(["6", "999", "-1", "x", "", "9" * 30]) == []


async def test_letters_that_were_trimmed_away_are_simply_absent(settings, dead):
    await dead.put([letter(b"%d" % n) for n in range(3)])
    async with administer(settings) as admin:
        await admin.delete_records({TopicPartition(settings.topics.dead, 0): RecordsToDelete(2)})
    assert [one.id for one in await dead.page(limit=9)] == ["2"]
    assert await dead.get(["0"]) == []


async def test_listing_a_missing_dead_topic_names_it(settings):
    settings.topic_dead = "no-such-topic"
    with pytest.raises(SetupError, match="no-such-topic"):
        await DeadTopic(settings).page(limit=1)


async def test_giving_up_on_a_batch_that_awaits_a_retry_logs_no_traceback(settings):
    unhandled = []
    asyncio.get_running_loop().set_exception_handler(lambda _, it: unhandled.append(it))
    producer, place = new_producer(settings), TopicPartition(settings.topics.control, 0)
    await start(settings, producer)
    producer._sender._muted_partitions.add(place)  # As while its new leader is unknown.
    [(acknowledged, _)] = (await enqueue(producer, {place: [(None, b"x", ())]})).values()
    accumulator = producer._message_accumulator
    accumulator.reenqueue(accumulator._pop_batch(place))
    await shut_down(producer, grace_s=0)
    with pytest.raises(ProducerClosed):
        await acknowledged
    assert unhandled == []
