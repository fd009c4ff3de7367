"""Samples and controls with default settings, as a user of the test kit meets them (R18)."""

import random

import pytest
from pydantic import BaseModel

from onceward import effect, handler
from onceward.audit.erasing import erase_scope
from onceward.core.rules.operator import Decision
from onceward.observe.counting import Names
from onceward.observe.metrics import read_fleet
from onceward.testing import Clock, Sidecar

TIMEOUT_S, SETTLE_S = 5, 3


class Ticket(BaseModel):
    ref: str
    customer: str = "carol"
    region: str = "eu"
    fate: str = "answered"


class Tracker:
    """It holds each request at once, and its search shows it later."""

    def __init__(self, lag_s=0.0, **options):
        self.clock, self.lag_s = Clock(), lag_s
        self.ledger, self.sent, self.searches = [], [], []

        @effect(timeout=TIMEOUT_S, settle=SETTLE_S, provider="tracker")
        async def create(key: str, ticket: Ticket) -> str:
            fate = "answered" if ticket.ref in self.sent else ticket.fate
            self.sent.append(ticket.ref)
            if fate != "dropped":
                self.ledger += [(ticket.ref, self.clock.now())] * (2 if fate == "retried" else 1)
            if fate in ("dropped", "lost"):
                raise TimeoutError
            return "created"

        @create.lookup
        async def search(key: str, ticket: Ticket) -> list[str]:
            self.searches.append(ticket)
            shown = [ref for ref, at in self.ledger if at + self.lag_s <= self.clock.now()]
            return ["created"] * shown.count(ticket.ref)

        @handler("ticket", key="ref", scope="customer", **options)
        async def file(ctx, ticket: Ticket) -> str:
            return await ctx.perform(create, ticket)

        self.handler = file

    def sidecar(self, **settings):
        return Sidecar(self.handler, clock=self.clock, **settings)


async def file(sidecar, ref, **fields):
    return await sidecar.run(await sidecar.submit("ticket", Ticket(ref=ref, **fields)))


async def requests_kept(sidecar):
    return [it.key for it in await sidecar._host.records() if any(s.request for s in it.steps)]


def alarms(sidecar):
    return [it["data"] for it in sidecar.events if it["data"].get("alarm")]


@pytest.mark.parametrize("apart_s", [0, 2])
async def test_a_lookup_that_lags_three_times_its_bound_causes_no_duplicate(apart_s):
    tracker, refs = Tracker(lag_s=3 * (TIMEOUT_S + SETTLE_S)), [str(n) for n in range(200)]
    lost = {"0", *random.Random(1).sample(refs[1:-1], 58), "199"}
    async with tracker.sidecar() as sidecar:
        actions = []
        for ref in refs:
            fate = "lost" if ref in lost else "answered"
            actions.append(await sidecar.submit("ticket", Ticket(ref=ref, fate=fate)))
            if apart_s:
                await sidecar.advance(apart_s)
        await sidecar.advance(600)
        assert {(await sidecar.get(it)).state for it in actions} == {"succeeded"}
        assert [it["alarm"] for it in alarms(sidecar)] == ["lookup_lags"]
    assert sorted(ref for ref, _ in tracker.ledger) == sorted(refs)


async def test_the_alarm_and_the_metrics_give_the_declared_and_the_observed_time():
    tracker = Tracker(lag_s=20)
    async with tracker.sidecar() as sidecar:
        action = await file(sidecar, "a")
        await sidecar.advance(60)
        (told,) = [it for it in (await sidecar.get(action)).history if it["what"] == "alarm"]
        assert (told["declared_ms"], told["observed_ms"] // 1000) == (3000, 5)
        gauges = await read_fleet(sidecar._host.node.engine, Names(), Names(), {})
    values = {it.name: it for gauge in gauges for it in gauge.samples}
    lag = values["onceward_lookup_lag_seconds"]
    assert lag.labels == {"type": "ticket", "provider": "tracker", "effect": "create"}
    assert 20 <= lag.value <= 31
    assert values["onceward_lookup_settle_seconds"].value == SETTLE_S
    assert values["onceward_lookup_lagging"].value == 1


async def test_a_few_effects_are_looked_up_once_and_give_up_their_requests():
    tracker = Tracker()
    async with tracker.sidecar() as sidecar:
        actions = [await file(sidecar, str(n)) for n in range(10)]
        await sidecar.advance(10)
        assert sorted(it.ref for it in tracker.searches) == ["0", "1", "2"]
        assert await requests_kept(sidecar) == ["0", "1", "2"]
        await sidecar.advance(3 * 3600)
        assert (len(tracker.searches), await requests_kept(sidecar)) == (3, [])
        assert [(await sidecar.get(it)).history for it in actions] == [it.history for it in actions]


async def test_a_sample_shows_that_a_client_retries_by_itself():
    async with Tracker().sidecar() as sidecar:
        await file(sidecar, "a", fate="retried")
        await sidecar.advance(10)
        assert [it["alarm"] for it in alarms(sidecar)] == ["duplicate"]


async def test_nothing_of_an_erased_scope_is_looked_up_again():
    tracker = Tracker()
    async with tracker.sidecar() as sidecar:
        await file(sidecar, "written off", fate="dropped")
        await sidecar.advance(TIMEOUT_S + SETTLE_S + 1)
        for n in range(5):  # The last is only noted in memory.
            await file(sidecar, str(n))
        erased = await erase_scope(sidecar._host.node.engine, b"", "carol", Decision("me", "asked"))
        assert (erased.erased, erased.waiting, await requests_kept(sidecar)) == (6, {}, [])
        tracker.searches.clear()
        assert (await file(sidecar, "b", customer="dave", fate="dropped")).state == "succeeded"
        await sidecar.advance(86_400)
        assert {it.customer for it in tracker.searches} == {"dave"}


async def test_a_control_is_never_taken_from_another_lane():
    tracker = Tracker(lane="region")
    async with tracker.sidecar(lanes=["eu", "us"]) as sidecar:
        await file(sidecar, "a", region="us")
        await sidecar.advance(10)
        tracker.searches.clear()
        assert (await file(sidecar, "b", fate="dropped")).state == "succeeded"
        assert {it.region for it in tracker.searches} == {"eu"}


async def test_no_event_tells_of_a_concealed_control():
    tracker = Tracker(lag_s=30, conceal=["key"])
    async with tracker.sidecar() as sidecar:
        await sidecar.submit("ticket", Ticket(ref="secret-1", customer="secret-a", fate="lost"))
        await sidecar.submit("ticket", Ticket(ref="secret-2", customer="secret-b"))
        await sidecar.advance(600)
        assert [it["alarm"] for it in alarms(sidecar)] == ["lookup_lags"]
        assert "secret" not in repr(sidecar.events)
