import asyncio
import re
import threading
from itertools import chain
from pathlib import Path

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from onceward import Repair, handler
from onceward.core.record import Release, Standing
from onceward.core.rules import attempts
from onceward.core.rules.operator import Acknowledge, Decision, Override
from onceward.core.states import State
from onceward.errors import BadInput, OncewardError
from onceward.observe.counting import MAX_NAMES, Names
from onceward.observe.metrics import Metrics, read_fleet
from onceward.testing import Sidecar
from tests.observe.scenarios import samples, watched

ANA = Decision("ana", "why")


@pytest.fixture
async def sidecar():
    async with watched() as it:
        yield it


async def test_endings_are_counted_by_state_and_by_effects(sidecar):
    await sidecar.do("pay", "a")
    await sidecar.do("both", "b")
    await sidecar.do("pay", "c", fate="declined")
    value = await sidecar.read()
    assert value("receipts_total", type="bank.pay", consequence="high", state="succeeded") == 1
    assert value("receipts_total", state="failed") == 1
    counts = [value("actions_by_effects_total", effects=it) for it in ("none", "one", "several")]
    assert counts == [1, 1, 1]
    assert value("sends_total", provider="bank", outcome="applied") == 2
    assert value("sends_total", outcome="rejected") == 1
    assert value("action_seconds_count") == value("actions") == 3
    assert value("reconciliations_total") == value("unsafe_sends_prevented_total") == 0


async def test_scrapes_that_overlap_share_one_reading(sidecar):
    first, second = await asyncio.gather(sidecar.metrics.scrape(), sidecar.metrics.scrape())
    assert first is second
    assert await sidecar.metrics.scrape() is not first


async def test_repeated_and_conflicting_deliveries_are_prevented_sends(sidecar):
    await sidecar.do("pay", "a")
    await sidecar.do("pay", "a")
    with pytest.raises(BadInput):
        await sidecar.do("pay", "a", fate="other")
    value = await sidecar.read()
    for answer in ("accepted", "duplicate", "conflict"):
        assert value("deliveries_total", answer=answer) == 1
    assert value("unsafe_sends_prevented_total", reason="duplicate_delivery") == 1
    assert value("unsafe_sends_prevented_total", reason="conflict_delivery") == 1


async def test_reconciliations_are_counted_by_what_came_of_them(sidecar):
    for fate in ("reply_lost", "request_lost", "unreadable"):
        await sidecar.do("pay", fate, fate=fate)
    value = await sidecar.read()
    for outcome in ("applied", "not_applied", "unknown"):
        assert value("reconciliations_total", provider="bank", outcome=outcome) == 1
    for outcome in ("found", "absent", "inconclusive", "error"):
        assert value("lookups_total", outcome=outcome) >= 1
    assert value("unsafe_sends_prevented_total", reason="already_applied") == 1


async def test_an_unknown_is_counted_and_ages_until_it_is_resolved(sidecar):
    action = await sidecar.do("post", "a", fate="reply_lost")
    await sidecar.advance(600)
    value = await sidecar.read()
    assert value("unknowns_total", provider="post") == value("actions", state="unknown") == 1
    assert 600 <= value("oldest_action_age_seconds", state="unknown") < 900
    assert value("unsafe_sends_prevented_total", reason="unknown") == 1
    await sidecar.resolve(action, "applied", {})
    value = await sidecar.read()
    assert value("oldest_action_age_seconds") == value("actions", state="unknown") == 0
    assert value("reconciliations_total", outcome="applied") == 0


@pytest.mark.parametrize("scheduled", [1, 120])
async def test_an_action_in_a_lane_that_nobody_serves_is_overdue_but_a_later_one_is_not(scheduled):
    @handler("t", key="k", lane="region")
    async def post(ctx, payload: dict) -> None: ...

    async with Sidecar(post, lanes=["eu"]) as sidecar:
        places = {}

        async def overdue_in_two_hours():
            """The last three of six scrapes."""
            await sidecar.advance(7200)
            engine = sidecar._host.node.engine
            scrapes = [await read_fleet(engine, Names(), Names(), places) for _ in range(6)]
            return [it.samples[0].value for it in chain(*scrapes[3:]) if "overdue" in it.name]

        for n in range(scheduled):
            await sidecar.submit("t", {"k": n, "region": "eu"}, notbefore="2100-01-01T00:00:00Z")
        assert await overdue_in_two_hours() == [0, 0, 0]
        await sidecar.submit("t", {"k": -1, "region": "EU"})
        assert [7200 <= it < 7500 for it in await overdue_in_two_hours()] == [True] * 3


async def test_a_duplicate_is_counted_and_stays_an_alarm_until_acknowledged(sidecar):
    action = await sidecar.do("pay", "a", fate="doubled")
    value = await sidecar.read()
    assert value("duplicates_total", provider="bank") == value("unacknowledged_alarms") == 1
    assert value("alarms_total", code="duplicate") == 1
    assert value("actions_by_effects_total", effects="several") == 1
    await sidecar.node.operations.decide(action.id, ANA, Acknowledge())
    assert (await sidecar.read())("unacknowledged_alarms") == 0


async def test_a_repaired_quarantine_is_timed_and_is_not_false(sidecar):
    await sidecar.incident("accounts", repair=Repair("bank.resync", {"ref": "a"}))
    assert (await sidecar.do("gated", "a")).state == "succeeded"
    value = await sidecar.read()
    for name in ("quarantine_seconds", "verified_release_seconds", "repair_attempts"):
        assert value(f"{name}_count") == 1
    assert value("repair_attempts_sum", type="bank.resync") == value("quarantines_total") == 1
    assert value("releases_total", event="issued") == value("releases_total", event="consumed") == 1
    assert value("unsafe_sends_prevented_total", reason="quarantined") == 1
    assert value("false_quarantines_total") == value("releases_consumed_twice_total") == 0


async def test_a_quarantine_that_needed_no_repair_is_false(sidecar):
    await sidecar.incident("accounts")
    action = await sidecar.do("gated", "a")
    await sidecar.advance(100)
    assert (await sidecar.read())("open_incidents") == 1
    await sidecar.incident("accounts", "closed")
    await sidecar.run(action)
    value = await sidecar.read()
    assert (value("false_quarantines_total"), value("open_incidents")) == (1, 0)
    assert min(value("quarantine_seconds_sum"), value("verified_release_seconds_sum")) >= 100


async def test_an_override_is_no_verified_release(sidecar):
    await sidecar.incident("accounts")
    action = await sidecar.do("gated", "a")
    await sidecar.node.operations.decide(action.id, ANA, Override(("accounts",)))
    await sidecar.run(action)
    value = await sidecar.read()
    assert (value("overrides_total"), value("verified_release_seconds_count")) == (1, 0)


async def test_a_pause_postpones_and_a_cancel_prevents(sidecar):
    await sidecar.node.operations.pause("all", ANA)
    await sidecar.node.brakes.refresh()
    action = await sidecar.submit("bank.pay", {"ref": "a", "customer": "carol"})
    await sidecar.advance(0.1)
    await sidecar.cancel(action)
    await sidecar.node.operations.cancel_by_id(action.id, "agent", "again")
    value = await sidecar.read()
    assert value("pauses") == value("postponed_sends_total", cause="paused") == 1
    assert value("unsafe_sends_prevented_total", reason="canceled") == 1
    assert value("terminal_changes_refused_total", what="stop") == 1


async def test_the_takeover_of_a_dead_workers_action_is_timed(sidecar):
    action = await sidecar.do("gated", "a", fate="large")

    def lease_and_die(change):
        change.move(State.PENDING)
        attempts.start(change)
        change.lease = "take"

    await sidecar.node.engine.submit(action.id, lease_and_die)
    await sidecar.advance(60)
    value = await sidecar.read()
    assert value("lease_recovery_seconds_count") == 1
    assert 15 <= value("lease_recovery_seconds_sum") < 60


async def test_the_bugs_that_page_are_counted(sidecar):
    engine, ended = sidecar.node.engine, await sidecar.do("gated", "a")
    waiting = await sidecar.do("gated", "b", fate="large")

    def reopen(change):
        change.record.state = State.PENDING

    def end_again(change):
        change.note("succeeded")
        change.announce()

    def release(change):
        first = Release(0, 0, "", Standing("", {}), "gate", 0, 0)
        active = change.record.release or first
        change.record.release = replace(active, number=active.number + 1)

    await engine.submit(waiting.id, release)
    for action, bug in ((ended, reopen), (ended, end_again), (waiting, release)):
        with pytest.raises(OncewardError, match="the store refused"):
            await engine.submit(action.id, bug)
    await engine.submit(ended.id, lambda change: change.note("release_consumed", release=1))
    value = await sidecar.read()
    for constraint in ("terminal", "second_receipt", "second_release"):
        assert value("refused_writes_total", constraint=constraint) == 1
    assert value("releases_consumed_twice_total") == 1


async def test_an_outbox_that_nobody_publishes_ages():
    async with watched(roles="worker") as sidecar:
        action = await sidecar.submit("bank.pay", {"ref": "a", "customer": "carol"})
        async with asyncio.timeout(60):
            while (await sidecar.get(action)).state != "succeeded":
                await asyncio.sleep(0.01)
        sidecar.clock._skip(200)
        value = await sidecar.read()
    assert value("outbox_events") == 1
    assert value("outbox_age_seconds") >= 200


async def test_one_sidecar_reports_the_fleet_and_hands_that_on(sidecar):
    class Other:
        options = replace(sidecar.node.options, instance="other")

        def __getattr__(self, name):
            return getattr(sidecar.node, name)

    await sidecar.do("pay", "a")
    other = Metrics()
    other.watch(Other(), int, 60)
    assert (await sidecar.read())("actions") == 1
    assert b"onceward_actions{" not in await other.scrape()
    await sidecar.metrics.close()
    assert b"onceward_actions{" in await other.scrape()
    await other.close()


async def test_series_do_not_grow_with_keys_or_scopes(sidecar):
    await sidecar.do("pay", "first")
    before = len(samples((await sidecar.metrics.scrape()).decode()))
    for n in range(20):
        await sidecar.do("pay", f"p{n}", customer=f"c{n}")
    assert len(samples((await sidecar.metrics.scrape()).decode())) == before
    names = Names()
    assert len({names[str(n)] for n in range(5 * MAX_NAMES)}) == MAX_NAMES + 1


async def test_a_handler_that_blocks_the_loop_is_named_while_it_does():
    named = threading.Event()

    @handler("slow.sum", key="n")
    async def add_up(ctx, payload: dict) -> bool:
        for _ in range(3000):
            if any(it["event"] == "the event loop is blocked" for it in logs):
                return True
            named.wait(0.01)
        return False

    with capture_logs() as logs:
        async with watched(add_up, blocked_after=0.1, lease=120) as sidecar:
            logs.clear()
            action = await sidecar.run(await sidecar.submit(add_up, {"n": 1}))
            assert (await sidecar.read())("event_loop_blocks_total", type="slow.sum") >= 1
    assert action.result is True
    line = next(it for it in logs if it.get("action") == action.id and "calls" in it)
    assert line["handler"].endswith("add_up")
    assert any("test_metrics.py" in call for call in line["calls"])


async def test_the_manual_lists_every_metric(sidecar):
    exposed = set(re.findall(r"# TYPE onceward_(\w+)", (await sidecar.metrics.scrape()).decode()))
    manual = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"^\| `onceward_(\w+)`", manual, re.MULTILINE)) == exposed
