"""Stops overtake what they stop, and a type that floods holds up no other."""

import json
import re
from collections import Counter

import pytest
import redis

from tests.infra.test_fleets import post
from tests.support.redis_server import RedisServer
from tests.support.sidecars_topics import event, order


def successor(kind, name, old, **fields):
    return event(f"shop.{kind}", {"order": name, "customer": "c", **fields}, supersedes=old)


def cancel(kind, name):
    return event("onceward.cancel", {"type": f"shop.{kind}", "key": name, "scope": "c"})


def action(sidecar, kind, name):
    status, text = sidecar.get(f"/v1/actions?type=shop.{kind}&key={name}&scope=c")
    return json.loads(text) if status == 200 else None


@pytest.fixture
def charged(provider):
    """The orders in the provider's ledger, in the order of their effects."""
    return lambda: [it.order for it in provider.effects]


@pytest.fixture
def start(deploy, provider):
    def make(redis_url, **settings):
        fleet, _ = deploy(redis_url, **settings)
        provider.lose = 0
        return fleet, fleet.topics

    return make


def test_nothing_is_sent_whose_stop_is_in_its_batch(start, redis_url, charged):
    fleet, topics = start(redis_url)
    events, stopped, sent = [], {}, []
    for n in range(20):
        a, b, c, d, e, f, g, h = (f"{letter}{n}" for letter in "abcdefgh")
        events += [order("lookup", a), successor("lookup", b, a), successor("lookup", c, b)]
        events += [successor("lookup", e, d), order("lookup", d)]
        events += [order("lookup", f), order("lookup", g), cancel("lookup", f)]
        events += [successor("lookup", g, h, cents=1), order("lookup", h)]  # A conflict.
        stopped |= {a: "superseded", b: "superseded", d: "superseded", f: "canceled"}
        sent += [c, e, g, h]
    topics.send(events, partition=0)
    fleet.start(roles="worker")
    fleet.start()
    receipts = fleet.receipts(len(stopped) + len(sent))
    assert Counter(charged()) == Counter(sent)
    assert {name: receipts[name]["state"] for name in stopped} == stopped
    fleet.until(lambda: len(topics.dead) == 20, "the conflicts")


def test_a_flood_holds_up_no_other_type_through_a_crash(start, redis_url, charged):
    fleet, topics = start(redis_url, max_backlog=5)
    first = [f"first{n}" for n in range(7)]  # One batch, which is still 5 after two are stopped.
    topics.send([order("lookup", it) for it in first], partition=0)
    front = fleet.start(roles="consumer,relay", name="front")
    fleet.until(lambda: "\nonceward_intake_paused 1" in front.get("/metrics")[1], "the pause")
    assert post(front, order("lookup", "refused")) == 429
    assert post(front, order("lookup", first[0])) == post(front, order("dedup", "http")) == 202

    flood = [f"flood{n}" for n in range(1200)]
    events = [order("lookup", it) for it in flood]
    events += [cancel("lookup", first[1]), cancel("lookup", flood[0])]
    events += [successor("lookup", "new", first[2]), order("dedup", "neighbour")]
    topics.send(events, partition=0)
    fleet.until(lambda: action(front, "dedup", "neighbour"), "the neighbour")
    # It conflicts with an event that is still in Kafka.
    conflict = successor("lookup", flood[1], first[3], cents=1)
    topics.send([conflict, order("dedup", "second")], partition=0)
    fleet.until(lambda: action(front, "dedup", "second"), "the second neighbour")
    assert not action(front, "lookup", flood[1]) and not action(front, "lookup", "new")
    assert {it: fleet.receipts(3)[it]["state"] for it in first[1:3]} == {
        first[1]: "canceled",
        first[2]: "superseded",
    }
    fleet.until(lambda: topics.lag() == len(events) + 2, "the offset to stay at the flood")

    front.kill()
    fleet.start(name="front", max_backlog=300)
    sent = [first[0], *first[3:], *flood[1:], "new", "http", "neighbour", "second"]
    fleet.receipts(len(sent) + 3)
    fleet.until(lambda: not topics.lag(), "every offset")
    assert Counter(charged()) == Counter(sent)


@pytest.mark.parametrize("cause", ["max_outbox", "memory"])
def test_a_cancel_is_honoured_while_all_types_wait(start, start_redis, charged, cause):
    server = start_redis(RedisServer())
    fleet, topics = start(server.url, **({"max_outbox": 1} if cause == "max_outbox" else {}))
    front = fleet.start(roles="consumer")
    topics.send([order("lookup", "old"), order("lookup", "x"), cancel("lookup", "x")], partition=0)
    fleet.until(lambda: not topics.lag(), "the first actions")
    with redis.Redis.from_url(server.url) as client:
        if cause == "memory":
            client.config_set("maxmemory", 1)
        else:
            fleet.until(
                lambda: "\nonceward_intake_paused 1" in front.get("/metrics")[1], "the pause"
            )
        line = [f"turn{n}" for n in range(30)]
        events = [order("ordered", it) for it in line]
        topics.send([*events, cancel("ordered", line[7]), cancel("lookup", "old")], partition=0)
        fleet.until(lambda: action(front, "lookup", "old")["state"] == "canceled", "the cancel")
        assert not action(front, "ordered", line[0])
        client.config_set("maxmemory", 0)
    topics.send([order("ordered", "last")], partition=0)
    fleet.start(roles="worker,relay")
    fleet.receipts(len(line) + 3)
    assert charged() == [*line[:7], *line[8:], "last"]


def test_a_pause_of_intake_ends_although_redis_was_down_during_it(start, own_redis, charged):
    fleet, topics = start(own_redis.url, max_backlog=1)
    front = fleet.start(roles="consumer,relay")
    topics.send([order("lookup", "first")], partition=0)
    fleet.until(lambda: "\nonceward_intake_paused 1" in front.get("/metrics")[1], "the pause")
    topics.send([order("lookup", "second")], partition=0)
    own_redis.kill()
    fleet.until(lambda: re.search(r"duty\W+backlog", front.log), "the outage")
    own_redis.start()
    fleet.start(roles="worker")
    fleet.until(lambda: charged() == ["first", "second"], "both charges")
