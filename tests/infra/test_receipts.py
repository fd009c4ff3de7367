"""The reader of receipts, and the SDK's events on the way in and out."""

import asyncio
from decimal import Decimal

import pytest
from cloudevents.core.v1.event import CloudEvent

from onceward import handler
from onceward.client import Client
from onceward.client.receipts import Receipts
from onceward.core import jsonvalue
from onceward.errors import SetupError
from onceward.settings.kafka import KafkaSettings
from onceward.testing import Sidecar
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.producer import Producer
from tests.support.kafka_clients import until
from tests.support.sidecars_topics import Event

EXACT = {"price": Decimal("0.1234567890123456789012"), "count": 2**70}


@handler("shop.echo", key="order")
async def echo(ctx, order: dict) -> dict:
    return order


def sdk_event(name, **attributes):
    return CloudEvent(
        {"type": "shop.echo", "source": "/shop"} | attributes, {"order": name} | EXACT
    )


async def test_the_test_kit_takes_and_gives_the_sdks_events():
    async with Sidecar(echo) as sidecar:
        action = await sidecar.run(await sidecar.submit(sdk_event("A", actionversion=3)))
        as_bytes = CloudEvent({"type": "shop.echo", "source": "/shop"}, b'{"order": "B"}')
        assert (await sidecar.run(await sidecar.submit(as_bytes))).result == {"order": "B"}
        receipt = next(it for it in sidecar.cloud_events if it.get_type() == "onceward.receipt")
    assert receipt.get_subject() == action.id and receipt.get_time().tzinfo
    assert receipt.get_data()["action"]["version"] == 3
    assert receipt.get_data()["result"] == {"order": "A"} | EXACT


def test_each_receipt_is_given_once_across_readers(fleet, kafka, namespace):
    sidecar, topics = fleet.start(handlers=[__name__], plugins=None), fleet.topics
    names = [f"o{n}" for n in range(12)]
    with Client(sidecar.url) as client:
        ended = [client.submit(sdk_event(it), wait=60, correlation=it) for it in names]
    assert ended[0].result == {"order": "o0"} | EXACT
    fleet.receipts(len(names))

    async def read(group, count, *, fail=False):
        got = []
        async with asyncio.timeout(60), Receipts(group, kafka=kafka, namespace=namespace) as reader:
            async for receipt in reader:
                got.append(receipt)
                if len(got) == count and fail:
                    raise ZeroDivisionError(got)
                if len(got) == count:
                    return got

    first = asyncio.run(read(group := f"{namespace}-billing", 4))
    assert [it.correlation for it in first] == [it.key for it in first]
    with pytest.raises(ZeroDivisionError) as crash:
        asyncio.run(read(group, 3, fail=True))
    got = first + crash.value.args[0][:-1] + asyncio.run(read(group, 6))
    assert sorted(it.key for it in got) == sorted(names)
    assert {it.id: it.result for it in got} == {it.id: it.result for it in ended}
    assert all(it.state == "succeeded" and it.event.get_subject() == it.id for it in got)

    # As if a relay had published each event again, before one more receipt on each partition.
    for it in list(topics.outbox):
        topics.send([Event(it.value)], topic=it.topic, partition=it.partition)
    last = next(it.value for it in topics.outbox if b'-receipt"' in it.value)
    ends = [Event(last.replace(b'-receipt"', b'-end%d"' % n, 1)) for n in range(2)]
    topics.send(ends, topic=topics.names.outbox)
    ids = [it.event.get_id() for it in asyncio.run(read(f"{namespace}-new", len(names) + 2))]
    assert len(set(ids)) == len(ids)


async def test_a_reader_that_could_only_wait_or_disturb_is_refused(kafka, namespace):
    with pytest.raises(SetupError, match="group of its own"):
        Receipts(namespace, kafka=kafka, namespace=namespace)
    with pytest.raises(SetupError, match=f"no topic {namespace}.outbox"):
        async with Receipts("billing", kafka=kafka, namespace=namespace):
            pass


async def publish(kafka, namespace, ids):
    """A receipt with each id, on the partition that the id begins with."""
    settings = KafkaSettings(kafka=kafka, namespace=namespace, kafka_partitions=2)
    await ensure_topics(settings, [topic := settings.topics.outbox])
    async with Sidecar(echo) as sidecar:
        await sidecar.run(await sidecar.submit(sdk_event("A")))
        event = next(it for it in sidecar.events if it["type"] == "onceward.receipt")
    producer = Producer(settings)
    for id in ids:
        value = jsonvalue.dumps(event | {"id": id})
        await producer.send(topic, [(None, value, [])], partition=int(id[0]))
    await producer.close()


async def test_a_reader_that_is_entered_again_gives_the_receipt_that_failed(kafka, namespace):
    await publish(kafka, namespace, ["0-a", "0-b", "0-a", "0-c"])
    reader, got = Receipts(f"{namespace}-billing", kafka=kafka, namespace=namespace), []
    with pytest.raises(ZeroDivisionError):
        async with asyncio.timeout(60), reader:
            got += [(await anext(reader)).event.get_id() for _ in range(2)]
            raise ZeroDivisionError
    async with asyncio.timeout(60), reader:
        async for receipt in reader:
            got.append(receipt.event.get_id())
            if got[-1] == "0-c":
                break
    assert got == ["0-a", "0-b", "0-b", "0-c"]


async def test_a_rebalance_neither_repeats_nor_loses_the_receipt_in_hand(kafka, namespace):
    await publish(kafka, namespace, ids := [f"{n % 2}-{n}" for n in range(12)])
    got, group = [], f"{namespace}-billing"
    both_hold, all_read = asyncio.Barrier(2), asyncio.Event()

    async def read(reader):
        got.append((await anext(reader)).event.get_id())
        await both_hold.wait()  # So each has been given a partition.
        async for receipt in reader:
            got.append(receipt.event.get_id())
            if set(got) == set(ids):
                all_read.set()

    async def join():
        async with Receipts(group, kafka=kafka, namespace=namespace) as second:
            await read(second)

    async def is_rebalancing():
        return first._consumer._subscription.reassignment_in_progress

    async with asyncio.timeout(90), Receipts(group, kafka=kafka, namespace=namespace) as first:
        got.append((await anext(first)).event.get_id())
        readers = [asyncio.create_task(join())]
        await until(is_rebalancing)
        await asyncio.wait(readers, timeout=0.5)  # Time to lose the partition, if it is not kept.
        readers.append(asyncio.create_task(read(first)))
        await all_read.wait()
        for it in readers:
            it.cancel()
        await asyncio.wait(readers)
    assert sorted(got) == sorted(ids)
