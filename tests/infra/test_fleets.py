"""Sidecars come, go, stall and divide the work."""

import json
import signal
import time
import urllib.error
import urllib.request

import pytest

from tests.infra import dying_relay
from tests.support.provider import Act, Hold
from tests.support.sidecars_topics import order


def test_sidecars_join_and_leave(deploy, redis_url):
    fleet, load = deploy(redis_url, kafka_instance_id=None, kafka_session_timeout=6)
    leaving = fleet.start()
    load.start()
    for _ in range(3):
        joining = fleet.start()
        leaving.terminate()
        assert leaving.wait() == 0
        load.flows()
        leaving = joining
    load.judge()


def test_a_sidecar_frozen_past_the_session_timeout(deploy, redis_url, provider):
    """It holds partitions, the relay and sends in flight.

    The load deduplicates: a send frozen just before its socket write is beyond any lookup.
    """
    fleet, load = deploy(redis_url, durability="journal")
    frozen = fleet.start(limits={"*": {"ramp": 0}})
    hold = Hold()
    provider.script = lambda it: Act(hold_after=hold) if it.kind == "lookup" else None
    in_flight = load.send("lookup", 5)
    load.start(["dedup"])
    fleet.until(lambda: len(hold.arrived) >= 5, "the sends")
    frozen.freeze()
    hold.release()
    fleet.start()
    load.ended(in_flight)
    load.flows()
    frozen.thaw()
    frozen.ready()
    load.flows()
    load.judge()


@pytest.mark.parametrize("durability", ["fsync", "journal"])
def test_a_relay_killed_between_publishing_and_recording(deploy, own_redis, durability):
    fleet, load = deploy(own_redis.url, durability=durability)
    dying = fleet.spawn(roles="relay", module="tests.infra.dying", env={"DIE_AFTER": "publishing"})
    fleet.start(roles="consumer,worker")
    load.send("lookup", 20)
    assert dying.wait() == -signal.SIGKILL
    fleet.until(lambda: fleet.topics.events, "the dead relay's publication")
    if durability == "journal":
        own_redis.call("FLUSHALL")
    fleet.start(roles="relay")
    load.judge()


def test_a_relay_killed_at_each_point_of_a_transaction_that_began_ahead(
    deploy, own_redis, provider
):
    fleet, load = deploy(own_redis.url, lease=1)
    provider.lose = 0
    for point in dying_relay.POINTS:
        dying = fleet.spawn(name="pod", module=dying_relay.__name__, env={"DIE_AT": point})
        while dying.process.poll() is None and len(load.events) < 500:
            [name] = load.send("lookup")
            fleet.until(lambda d=dying, n=name: d.process.poll() or n in fleet.topics.receipts)
        assert dying.wait() == -signal.SIGKILL
    fleet.start(name="pod")
    load.judge()


def post(sidecar, event):
    headers = {name: value.decode() for name, value in event.headers}
    request = urllib.request.Request(f"{sidecar.url}/v1/actions", event.value, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_each_role_does_only_its_part(deploy, redis_url, provider):
    fleet, load = deploy(redis_url)
    fleet.start(roles="consumer")
    names = load.send("lookup", 20)
    fleet.until(lambda: not fleet.topics.lag(), "the consumer to admit them")
    assert provider.sends == []
    fleet.start(roles="worker")
    fleet.until(lambda: set(names) == set(provider.applied()), "the worker to send them")
    fleet.topics.catch_up()
    assert fleet.topics.events == []
    fleet.start(roles="relay")
    load.judge()


@pytest.mark.parametrize(
    ("limit", "roles", "other"),
    [("max_backlog", "consumer,relay", "worker"), ("max_outbox", "consumer,worker", "relay")],
)
def test_overload_pauses_partitions_and_refuses_http(deploy, redis_url, limit, roles, other):
    fleet, load = deploy(redis_url, **{limit: 20})
    topics, consumer = fleet.topics, fleet.start(roles=roles)
    load.send("lookup", 30)
    fleet.until(lambda: "\nonceward_intake_paused 1" in consumer.get("/metrics")[1], "the overload")
    assert post(consumer, order("lookup", "refused")) == 429
    fleet.until(lambda: not topics.lag(), "the offsets")
    load.send("lookup", 30)
    time.sleep(1)  # There is no event for "nothing was taken".
    assert topics.lag() == 30
    assert consumer.get("/healthz")[0] == 200
    fleet.start(roles=other)
    load.judge()


def test_an_outbox_that_fills_after_the_last_admission_pauses_intake(deploy, redis_url, provider):
    fleet, load = deploy(redis_url, max_outbox=20, limits={"*": {"ramp": 0}})
    fleet.env["SHOP_TIMEOUT"] = 600
    hold = Hold()
    provider.lose, provider.script = 0, lambda _: Act(hold_after=hold)
    consumer = fleet.start(roles="consumer,worker")
    load.send("lookup", 30)
    fleet.until(lambda: hold.arrived and not fleet.topics.lag(), "the sends")
    time.sleep(1.5)  # There is no event for "it has found the outbox empty".
    hold.release()
    fleet.until(lambda: "\nonceward_intake_paused 1" in consumer.get("/metrics")[1], "the overload")
    fleet.start(roles="relay")
    load.judge()


def test_one_slow_type_starves_no_other(deploy, redis_url, provider):
    fleet, load = deploy(redis_url, concurrency=8)
    fleet.env["SHOP_TIMEOUT"] = 600
    fleet.start()
    hold = Hold()
    provider.script = lambda it: Act(hold_after=hold) if it.kind == "lookup" else None
    slow = load.send("lookup", 40)
    fleet.until(lambda: hold.arrived and not fleet.topics.lag(), "the slow type to take its slots")
    load.ended(load.send("dedup", 20))
    assert not set(slow) & set(fleet.topics.receipts)
    hold.release()
    load.judge()


def test_old_and_new_handler_sets_run_side_by_side(deploy, redis_url, provider):
    fleet, load = deploy(redis_url, kafka_instance_id=None)
    old = fleet.start(handlers="tests.infra.old_shop")
    load.start(["lookup"])
    new = fleet.start(roles="worker")  # So that every event of the new type passes the old one.
    load.ended(load.send("dedup", 10))
    new.terminate()
    assert new.wait() == 0

    waiting = load.send("dedup", 5)
    load.flows()
    assert not set(waiting) & set(provider.applied())
    fleet.start()
    old.terminate()
    load.judge()


def test_after_retention_a_tombstone_stops_a_repeat_even_through_a_loss(deploy, forgetful_redis):
    fleet, load = deploy(forgetful_redis.url, durability="journal", retention=1)
    fleet.start()
    load.ended(load.send("lookup", 10))

    def sizes():
        return [forgetful_redis.call("STRLEN", it) for it in forgetful_redis.call("KEYS", "*}#*")]

    fleet.until(lambda: max(sizes()) <= 21, "only tombstones to be left")
    assert forgetful_redis.call("KEYS", "*:index:*") == []
    forgetful_redis.call("FLUSHALL")
    load.judge()
    assert len(sizes()) == 11


def checks(fleet, **settings):
    done = fleet.command("check", "--json", **settings)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["ok"] else 1)
    return {it["what"]: it["detail"] for it in found["checks"] if not it["ok"]}


def test_check_changes_nothing_and_finds_what_would_stop_a_rollout(deploy, own_redis):
    fleet, _ = deploy(own_redis.url, roles="worker,relay", durability="journal")
    for _ in range(2):
        table = fleet.command("check")
        assert table.returncode == 0, table.stdout
        assert table.stdout.count("will be created") == 6
    assert own_redis.call("DBSIZE") == 0

    fleet.start().kill()
    (meta,) = own_redis.call("KEYS", "*:meta")
    before = own_redis.call("GET", meta)
    assert checks(fleet) == {}
    assert "old rule" in checks(fleet, handlers="tests.infra.rekeyed_shop")["key rules"]
    wrong = checks(fleet, durability="fsync", handlers="no_such_module")
    assert set(wrong) == {"plugins", "store"}
    assert own_redis.call("GET", meta) == before

    own_redis.call("ACL", "SETUSER", "default", "-scan")
    assert "SCAN" in checks(fleet)["Redis"]
    assert fleet.command("check", lease=0).returncode == 2
