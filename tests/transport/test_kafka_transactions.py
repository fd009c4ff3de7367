"""A transaction that begins ahead of its events, and one whose requests go unanswered."""

import pytest
from aiokafka import errors
from aiokafka.client import AIOKafkaClient

from onceward.errors import Unavailable
from onceward.store.protocol import OutboxEvent
from onceward.transport.kafka import KafkaPublisher
from onceward.transport.kafka.cursors import read_cursor
from tests.support.kafka_clients import aiokafka_tasks, read_all, recreate_topic, with_topics

REQUESTS = ["AddPartitionsToTxn", "AddOffsetsToTxn", "TxnOffsetCommit", "Produce", "EndTxn"]
HERE, ELSEWHERE = "a", "d"
"""Ids whose events go to different partitions."""


@pytest.fixture
async def settings(kafka, namespace):
    yield await with_topics(kafka, namespace)
    assert not aiokafka_tasks()


@pytest.fixture
async def relay(settings):
    await (relay := KafkaPublisher(settings, 0)).open()
    yield relay
    await relay.close()


@pytest.fixture
async def successor(settings):
    yield (successor := KafkaPublisher(settings, 0))
    await successor.close()


@pytest.fixture
def wire(monkeypatch):
    """The transaction's requests that were answered. Those in `lose` then lose their reply."""
    send = AIOKafkaClient.send

    async def noting(client, node, request, **options):
        answer = await send(client, node, request, **options)
        if (name := type(request).__name__.removesuffix("Request")) in REQUESTS:
            noting.sent.append(name)
            if name in noting.lose:
                noting.lose.remove(name)
                raise errors.KafkaConnectionError("closed")
        return answer

    noting.sent, noting.lose = [], []
    monkeypatch.setattr(AIOKafkaClient, "send", noting)
    return noting


def receipt(value, id=HERE):
    return OutboxEvent(id, "receipt", value)


async def published(settings):
    return [record.value for record in await read_all(settings, settings.topics.outbox)]


async def begun(relay, cursor):
    relay.expect(HERE, None)
    relay.expect(HERE, cursor)
    await relay._transactions.beginning


async def test_an_expected_receipt_waits_for_two_requests(settings, relay, successor, wire):
    # A new partition refuses writes until it has a leader, and this read waits for that.
    assert await published(settings) == []
    await begun(relay, "c1")
    wire.sent.clear()
    await relay.publish([receipt(b"one")], "c1")
    assert wire.sent == ["Produce", "EndTxn"]
    assert (await successor.open(), await published(settings)) == ("c1", [b"one"])


@pytest.mark.parametrize("events", [[], [receipt(b"other", ELSEWHERE)]], ids=["none", "other"])
async def test_a_wrong_hint_leaves_no_trace(settings, relay, successor, events):
    await begun(relay, "guessed")
    assert await read_cursor(settings, 0) is None
    await relay.publish(events, "true")
    assert await successor.open() == "true"
    assert await published(settings) == [it.value for it in events]


async def test_a_zombie_that_had_begun_commits_neither_cursor_nor_receipt(
    settings, relay, successor
):
    await relay.publish([receipt(b"one")], "c1")
    await begun(relay, "c2")
    assert await published(settings) == [b"one"], "the open transaction holds up no reader"
    assert await successor.open() == "c1"
    await successor.publish([receipt(b"two")], "c2")
    with pytest.raises(Unavailable, match="took over"):
        await relay.publish([receipt(b"two")], "c2")
    assert await published(settings) == [b"one", b"two"]


async def test_each_receipt_comes_once_whichever_reply_is_lost(settings, relay, wire):
    failed = []
    for name in REQUESTS:
        await relay.open()  # Which waits for the last transaction to end.
        wire.lose.append(name)
        relay.expect(HERE, name)
        try:
            await relay.publish([receipt(name.encode())], name)
        except Unavailable:
            failed.append(name)
            if await relay.open() != name:
                await relay.publish([receipt(name.encode())], name)
    assert failed == ["TxnOffsetCommit", "EndTxn"], "a late copy must meet a newer epoch"
    assert await published(settings) == [name.encode() for name in REQUESTS]


async def test_receipts_that_come_while_a_wrong_hint_is_on_its_way_get_their_own_cursor(
    settings, relay, successor
):
    for n in range(20):
        relay.expect(HERE, "guessed")
        await relay.publish([receipt(b"%d" % n)], f"c{n}")
    assert await successor.open() == "c19"
    assert await published(settings) == [b"%d" % n for n in range(20)]


async def test_many_batches_keep_their_order_in_each_partition(settings, relay):
    events = [receipt(b"%09999d" % n, (HERE, ELSEWHERE)[n % 3 == 0]) for n in range(200)]
    await relay.publish(events[:150], "c1")
    await relay.publish(events[150:], "c2")
    records = await read_all(settings, settings.topics.outbox)
    assert len({it.partition for it in records}) == 2
    for id in (HERE, ELSEWHERE):
        got = [it.value for it in records if it.key == id.encode()]
        assert got == [it.value for it in events if it.action_id == id]


async def test_a_topic_that_is_created_again_after_the_hint_gets_the_receipt_once(settings, relay):
    await relay.publish([receipt(b"one")], "c1")
    await begun(relay, "c2")
    await recreate_topic(settings, settings.topics.outbox)
    try:
        await relay.publish([receipt(b"two")], "c2")
    except Unavailable:
        assert await relay.open() != "c2"
        await relay.publish([receipt(b"two")], "c2")
    assert await published(settings) == [b"two"]
