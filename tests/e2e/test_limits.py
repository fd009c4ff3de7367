"""Rate and concurrency limits, Retry-After, the breaker and pauses, as the provider sees them."""

import time
from collections import Counter
from itertools import pairwise

from onceward.core.history import history_of
from tests.e2e.judge import entries, judge, operate, records
from tests.support.provider import Act, Hold
from tests.support.sidecars_topics import order


def names(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


def assert_rate(sends, began_at, rate, burst):
    """From a moment before the first send. No delay on a busy machine can make this false."""
    for count, send in enumerate(sends, 1):
        assert count <= burst + rate * (send.at - began_at) + 1


def test_three_sidecars_keep_to_one_set_of_limits(fleet, provider):
    fleet.settings["kafka_partitions"] = 3
    fleet.settings["limits"] = {
        "lookup": {"rate": 50, "burst": 5},
        "dedup": {"concurrency": 4},
        "writeonly": {"scope_concurrency": 2, "scope_rate": 20},
    }
    fleet.settings["concurrency"] = 40
    fleet.env["SHOP_TIMEOUT"] = 60
    fleet.start_several(3)
    topics = fleet.topics

    rated, began_at = names("rated", 200), time.time()
    topics.send(order("lookup", it) for it in rated)
    fleet.receipts(200)
    assert_rate(provider.sends, began_at, rate=50, burst=5)

    narrow, hold = names("narrow", 60), Hold()
    provider.peak, provider.script = 0, lambda request: Act(delay_s=0.05, hold_after=hold)
    topics.send(order("dedup", it) for it in narrow)
    fleet.until(lambda: len(hold.arrived) >= 4)
    hold.release()
    fleet.receipts(260)
    assert provider.peak == 4

    busy, quiet, hold, began_at = names("busy", 40), names("quiet", 4), Hold(), time.time()
    provider.script = lambda it: Act(hold_after=hold) if it.customer == "busy" else None
    topics.send(order("writeonly", it, customer="busy") for it in busy)
    topics.send(order("writeonly", it, customer="quiet") for it in quiet)
    fleet.until(lambda: len(hold.arrived) >= 2 and topics.receipts.keys() >= set(quiet))
    hold.release()
    receipts = fleet.receipts(304)
    assert provider.peak_by_customer["busy"] == 2
    assert_rate([it for it in provider.sends if it.customer == "busy"], began_at, rate=20, burst=1)

    histories = judge(fleet, provider, rated + narrow + busy + quiet)
    for group in (rated, narrow):
        assert len({entries(histories[it], "intent")[0]["where"] for it in group}) > 1
    assert {it["attempts"] for it in receipts.values()} == {1}


def test_a_scope_at_its_limit_does_not_keep_the_workers_from_other_scopes(fleet, provider):
    fleet.settings |= {"limits": {"*": {"scope_concurrency": 1}}, "kafka_partitions": 1}
    fleet.settings |= {"backoff": 600, "max_backoff": 600}
    fleet.env["SHOP_TIMEOUT"] = 600
    provider.script = lambda it: Act(hold_after=Hold()) if it.customer == "busy" else None
    busy = names("busy", 300)
    fleet.topics.send(order("lookup", it, customer="busy") for it in busy)
    fleet.topics.send([order("lookup", "quiet")])
    fleet.start()

    fleet.until(lambda: "quiet" in fleet.topics.receipts, "the quiet scope's receipt")
    assert sorted(it.customer for it in provider.sends) == ["busy", "c"]
    held_ms = []
    for record in records(fleet, "shop.lookup", busy, "busy").values():
        at_ms = {entry.what: entry.at_ms for entry in history_of(record)}
        if "postponed" in at_ms:
            held_ms.append(at_ms["postponed"] - at_ms["running"])
    assert min(held_ms) < 900, "every action kept a worker for the whole second that it may wait"


def test_retry_after_is_honoured(fleet, provider):
    kinds = ("lookup", "dedup", "writeonly")
    provider.script = lambda it: Act(status=429, retry_after_s=2) if it.number == 1 else None
    fleet.topics.send(order(kind, kind) for kind in kinds)
    fleet.start()

    fleet.receipts(3)
    judge(fleet, provider, kinds)
    for kind in kinds:
        refused, applied = (it for it in provider.sends if it.order == kind)
        assert applied.at - refused.at >= 2 - 0.05
        assert not [it for it in provider.lookups if it.key == applied.key and it.at < applied.at]


def breakers(fleet):
    found = operate(fleet, lambda backend: backend.operations.open_breakers())
    return [it.provider for it in found if it.holds != "scope"]


def test_an_outage_leaves_a_handful_of_open_effects(fleet, provider):
    limits = {"concurrency": 4, "breaker_failures": 5, "breaker_cooldown": 5}
    fleet.settings |= {"limits": {"writeonly": limits}, "max_backoff": 5}
    provider.script = lambda it: Act(status=500) if it.kind == "writeonly" else None
    fleet.start_several(2)
    topics, orders = fleet.topics, names("order", 500)

    def all_tried():
        found = records(fleet, "shop.writeonly", orders).values()
        return sum(it.state == "unknown" or bool(it.brake) for it in found) == len(orders)

    began_at = time.time()
    topics.send([*(order("writeonly", it) for it in orders), order("dedup", "elsewhere")])
    fleet.until(lambda: "elsewhere" in topics.receipts and all_tried())
    assert breakers(fleet) == ["writeonly"]
    provider.script = None
    probes = (time.time() - began_at) // 5

    fleet.until(lambda: len(topics.receipts) + len(topics.in_state("unknown")) == 501)
    judge(fleet, provider, orders)
    failed = {it.order for it in provider.sends if it.status == 500}
    assert topics.in_state("unknown").keys() == failed
    assert 5 <= len(failed) <= 2 * 5 + 2 * 4 + probes
    assert {(it["state"], it["attempts"]) for it in topics.receipts.values()} == {("succeeded", 1)}
    assert not breakers(fleet)


def test_an_open_breaker_spends_no_attempts_however_long_the_outage(fleet, provider):
    limits = {"concurrency": 1, "breaker_failures": 2, "breaker_cooldown": 0.05}
    fleet.settings |= {"limits": {"*": limits}, "max_attempts": 4, "max_backoff": 0.1}
    provider.script = lambda request: Act(status=429)
    orders = names("order", 3)
    fleet.topics.send(order("writeonly", it) for it in orders)
    fleet.start()

    def most_sends():
        return max(Counter(it.order for it in provider.sends).values(), default=0)

    fleet.until(lambda: most_sends() > 6 or fleet.topics.receipts, "many probes")
    provider.script = None

    assert {it["state"] for it in fleet.receipts(3).values()} == {"succeeded"}
    judge(fleet, provider, orders)


def test_probes_grow_rarer_while_they_fail(fleet, provider):
    limits = {"concurrency": 1, "breaker_failures": 1, "breaker_cooldown": 0.1}
    fleet.settings |= {"limits": {"*": limits}, "max_backoff": 60}
    provider.script = lambda request: Act(status=429)
    fleet.topics.send([order("writeonly", "only")])
    fleet.start()

    fleet.until(lambda: len(provider.sends) >= 6, "five probes")
    for doublings, (earlier, later) in enumerate(pairwise(provider.sends[:6])):
        assert later.at - earlier.at >= 0.1 * 2**doublings - 0.05


def test_a_pause_stops_sends_across_the_fleet_while_lookups_go_on(fleet, provider):
    fleet.env["SHOP_TIMEOUT"] = 90
    fleet.settings |= {"backoff": 600, "max_backoff": 600}  # Only a resume can wake an action.
    hold = Hold()
    provider.script = lambda it: Act(hold_after=hold, lose=True) if it.order == "open" else None
    fleet.start_several(2)
    topics, submitted = fleet.topics, ["open"]
    topics.send([order("lookup", "open")])
    fleet.until(lambda: hold.arrived)

    def tell(*arguments):
        done = fleet.command(*arguments, "--by", "oncall", "--why", "a drill")
        assert done.returncode == 0, done.stderr

    for label, target, stopped in (
        ("all", ["--all"], {"lookup", "dedup"}),
        ("type", ["--type", "shop.lookup"], {"lookup"}),
        ("provider", ["--provider", "dedup"], {"dedup"}),
    ):
        tell("pause", *target)
        batch = {kind: names(f"{label}-{kind}", 4) for kind in ("lookup", "dedup")}
        topics.send(order(kind, it) for kind in batch for it in batch[kind])
        hold.release()
        going = {"open", *(it for kind in batch.keys() - stopped for it in batch[kind])}
        fleet.until(lambda going=going: topics.receipts.keys() >= going)
        for kind in stopped:
            wait_until_paused(fleet, kind, batch[kind])
            assert not {it.order for it in provider.sends} & set(batch[kind])

        tell("resume", *target)
        submitted += batch["lookup"] + batch["dedup"]
        receipts = fleet.receipts(len(submitted))

    judge(fleet, provider, submitted)
    assert sum(it.key == hold.arrived[0].key for it in provider.lookups) == 1
    assert {it["attempts"] for key, it in receipts.items() if key != "open"} == {1}


def wait_until_paused(fleet, kind, orders):
    def paused():
        found = records(fleet, f"shop.{kind}", orders).values()
        return sum("oncall paused" in it.reason for it in found) == len(orders)

    fleet.until(paused, f"{orders} to wait for the resume")
