"""Topics as teams have them: compressed, replaced, made by hand, or full of plain JSON."""

import asyncio
import json
import re
import time
from collections import Counter
from pathlib import Path

import pytest
from aiokafka import OffsetAndMetadata, TopicPartition

from onceward.settings.kafka import KafkaSettings
from onceward.transport.kafka.connection import administer
from tests.support.kafka_clients import (
    committed,
    create_topic,
    read_all,
    recreate_topic,
    write_one_batch,
)
from tests.support.sidecars_topics import Event, event, order


@pytest.fixture
def settings(kafka, namespace):
    return KafkaSettings(kafka=kafka, namespace=namespace)


@pytest.fixture
def charged(provider):
    return lambda: Counter(it.order for it in provider.effects)


def commit(settings, topic):
    """The group's offset in partition 0, with its note."""

    async def read():
        async with administer(settings) as admin:
            return await admin.list_consumer_group_offsets(settings.group)

    return asyncio.run(read()).get(TopicPartition(topic, 0), OffsetAndMetadata(-1, ""))


def peak_mib(sidecar):
    status = Path(f"/proc/{sidecar.process.pid}/status")
    if not status.exists():
        pytest.skip("the peak is read from /proc")
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) / 1024


def test_a_batch_of_large_events_is_done_within_the_pods_memory(fleet, settings, charged):
    names, topics = [f"o{n}" for n in range(600)], fleet.topics
    values = (order("lookup", it, note="x" * 250_000).value for it in names)
    asyncio.run(write_one_batch(settings, topics.names.actions, values, "zstd"))
    sidecar = fleet.start(lease=15, cold=True)
    fleet.receipts(len(names), timeout_s=200)
    assert charged() == Counter(names)
    assert peak_mib(sidecar) < 200


def test_topics_that_are_replaced_between_two_fetches_are_read_whole(fleet, settings, charged):
    sidecar, topics = fleet.start(kafka_session_timeout=60), fleet.topics
    old, new = [f"old{n}" for n in range(3)], [f"new{n}" for n in range(10)]

    def cancels(names):
        data = [{"type": "shop.lookup", "key": it, "scope": "c"} for it in names]
        return [event("onceward.cancel", it) for it in data]

    def send(names):
        topics.send([order("lookup", it) for it in names], partition=0)
        topics.send(cancels(f"no-{it}" for it in names), topic=topics.names.control, partition=0)

    send(old)
    fleet.receipts(2 * len(old))
    sidecar.freeze()
    for name in topics.names[:2]:
        asyncio.run(recreate_topic(settings, name))
    send(new)
    sidecar.thaw()
    fleet.receipts(2 * len(old + new))
    assert charged() == Counter(old + new) and "offsets_lost" in sidecar.log


def test_topics_with_the_brokers_defaults_do_not_stop_the_start(fleet, settings, charged):
    for name in settings.topics:
        asyncio.run(create_topic(settings, name, {}, partitions=1))
    checked = fleet.command("check")
    assert checked.returncode == 0, checked.stdout
    fleet.start()
    fleet.topics.send([order("lookup", "A")])
    fleet.receipts(1)
    assert charged() == {"A": 1}


def test_a_topic_of_plain_json_is_run_from_its_time_on(fleet, settings, charged):
    name, topics = f"{settings.namespace}-orders", fleet.topics
    asyncio.run(create_topic(settings, name, {}))

    def plain(key, headers=()):
        return Event(json.dumps({"order": key, "customer": "c"}).encode(), list(headers))

    topics.send([plain("charged-by-the-old-consumer")], topic=name)
    since = asyncio.run(read_all(settings, name))[0].timestamp + 1
    fleet.until(lambda: time.time() * 1000 > since)
    framed = Event(b"\0\0\0\0\x07" + plain("framed").value)
    headers = [("ce-type", b"shop.dedup"), ("content-type", b"application/cloudevents+json")]
    topics.send([plain("A"), plain("A"), plain("B", headers), framed], topic=name)

    fleet.settings["kafka_intake"] = {name: {"type": "shop.typo", "since": since / 1000}}
    first = fleet.start()
    fleet.until(lambda: len(topics.dead) == 4, "the dead letters")
    [reason] = [dict(it.headers)["onceward-dead-reason"] for it in topics.dead if not it.value[0]]
    assert b"schema registry (Confluent's format, schema id 7)" in reason
    first.terminate()
    first.wait()

    fleet.settings["kafka_intake"][name]["type"] = "shop.lookup"
    fleet.start(name=first.name)
    redriven = fleet.command("dead", "redrive", "--code", "unknown_type", "--why", "a typo")
    assert redriven.returncode == 0, redriven.stderr
    more = [f"more{n}" for n in range(20)]
    topics.send(map(plain, more), topic=name)
    receipts = fleet.receipts(2 + len(more))
    assert charged() == Counter(["A", "B", *more])
    assert {it["action"]["type"] for it in receipts.values()} == {"shop.lookup"}
    assert len(asyncio.run(read_all(settings, name))) == 5 + len(more)


def test_plain_json_that_a_flood_left_is_run_after_its_type_is_renamed(fleet, settings, charged):
    name, topics = f"{settings.namespace}-orders", fleet.topics
    asyncio.run(create_topic(settings, name, {}, partitions=1))
    fleet.settings["handlers"] = ["tests.infra.renamed_shop"]
    fleet.settings["kafka_intake"] = {name: {"type": "shop.order.charge", "since": "earliest"}}

    def send(*keys):
        values = [json.dumps({"order": it, "invoice": f"of-{it}"}).encode() for it in keys]
        topics.send(map(Event, values), topic=name)

    send("A", "B")
    old = fleet.start(roles="consumer,relay", max_backlog=2)
    fleet.until(lambda: "\nonceward_intake_paused 1" in old.get("/metrics")[1], "the pause")
    fleet.until(lambda: asyncio.run(committed(settings, name)) == 2, "the first offsets")
    send("C", "D")
    fleet.until(lambda: '"read":4' in commit(settings, name).metadata, "the events to be left")
    old.terminate()
    old.wait()

    fleet.settings["kafka_intake"][name]["type"] = "shop.charge"
    fleet.start(name=old.name, env={"RELEASE": "new"})
    send("E")
    fleet.until(lambda: commit(settings, name).offset == 5, "every offset")
    fleet.receipts(5)
    assert charged() == Counter("ABCDE")


def test_a_redrive_that_a_flood_left_is_kept_when_its_topic_is_given_up(fleet, settings, charged):
    name, topics = f"{settings.namespace}-acme", fleet.topics
    asyncio.run(create_topic(settings, name, {}))
    intake = {name: {"types": ["shop.*"], "since": "earliest"}}
    topics.send([order("lookup", it) for it in "AB"], partition=0)
    old = fleet.start(roles="consumer,relay", max_backlog=2, kafka_intake=intake)
    fleet.until(lambda: "\nonceward_intake_paused 1" in old.get("/metrics")[1], "the pause")
    redriven = order("lookup", "C")
    redriven.headers.append(("onceward-redriven-from", name.encode()))
    topics.send([redriven], partition=0)
    fleet.until(lambda: '"read":3' in commit(settings, topics.names.actions).metadata)
    old.terminate()
    old.wait()

    fleet.start(name=old.name)
    fleet.until(lambda: commit(settings, topics.names.actions).offset == 3, "every offset")
    fleet.receipts(2)
    [letter] = asyncio.run(read_all(settings, topics.names.dead))
    assert (letter.value, charged()) == (redriven.value, Counter("AB"))


def test_a_redrive_does_not_make_a_forgotten_repeat_look_new(fleet, settings, charged):
    name, topics = f"{settings.namespace}-tips", fleet.topics
    asyncio.run(create_topic(settings, name, {}, partitions=1))
    fleet.settings |= {"handlers": ["tests.infra.forgetful_shop"], "retention": 5}
    fleet.settings["kafka_intake"] = {name: {"type": "shop.tip", "since": "earliest"}}
    first = fleet.start()
    topics.send([Event(b'{"order": "A"}')], topic=name)
    id = fleet.receipts(1)["A"]["action"]["id"]
    fleet.until(lambda: first.get(f"/v1/actions/{id}")[0] == 404, "it to be forgotten")
    first.kill()

    fleet.start(kafka_group=f"{settings.namespace}-without-offsets")
    fleet.until(lambda: topics.dead, "the dead letter")
    redriven = fleet.command("dead", "redrive", "--all", "--why", "the outage is over")
    topics.send([order("tip", "B")], partition=0)
    fleet.until(lambda: "B" in topics.receipts, "the event behind it")
    assert charged() == Counter("AB")
    assert redriven.returncode == 1 and "send it with a new time" in redriven.stderr


def test_an_intake_topic_keeps_to_its_types_and_scopes_also_in_a_redrive(fleet, settings, charged):
    topics, name = fleet.topics, f"{fleet.settings['namespace']}-acme"
    asyncio.run(create_topic(settings, name, {}))
    limits = {"types": ["shop.look*"], "scopes": ["acme"], "since": "earliest"}
    fleet.settings["kafka_intake"] = {name: limits}
    forged = event("shop.lookup", {"order": "forged", "customer": "globex"})
    forged.headers.append(("onceward-redriven-from", b""))
    refused = [
        event("shop.lookup", {"order": "theirs", "customer": "globex"}),
        forged,
        event("shop.dedup", {"order": "other-type", "customer": "acme"}),
        event("onceward.cancel", {"type": "shop.lookup", "key": "later", "scope": "globex"}),
        event("onceward.cancel", {"type": "shop.dedup", "key": "later"}),
        event("onceward.incident", {"dependency": "d", "incident": "i", "status": "open"}),
    ]
    own = [
        event("onceward.cancel", {"type": "shop.lookup", "key": "stopped"}),
        event("shop.lookup", {"order": "stopped"}),
        event("shop.lookup", {"order": "own"}, binary=True),
    ]
    topics.send([*refused, *own], topic=name, partition=0)
    fleet.start()
    fleet.until(lambda: len(topics.dead) == len(refused), "the dead letters")
    redriven = fleet.command("dead", "redrive", "--code", "unauthorized", "--why", "once more")
    assert redriven.returncode == 0, redriven.stderr
    fleet.until(lambda: len(topics.dead) == 3 * len(refused), "the marks and the same refusals")
    codes = Counter(dict(it.headers).get("onceward-dead-code") for it in topics.dead)
    assert codes[b"unauthorized"] == 2 * len(refused)

    topics.send([event("shop.lookup", {"order": "later", "customer": "globex"})])
    receipts = fleet.receipts(3)
    assert {key: (it["action"]["scope"], it["state"]) for key, it in receipts.items()} == {
        "own": ("acme", "succeeded"),
        "stopped": ("acme", "canceled"),
        "later": ("globex", "succeeded"),
    }
    assert charged() == Counter(["own", "later"])
