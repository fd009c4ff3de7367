"""The crash matrix: a signal at each point of `crashing`, for each kind of provider."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from onceward.core.control import IncidentData, RepairData
from tests.e2e.crashing import REACHED, WENT_ON
from tests.e2e.judge import entries, judge, operate, records
from tests.support.provider import KINDS, Provider
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import event


class Cell(NamedTuple):
    state: str
    effects: int
    """At the provider."""
    requests: int
    """The sends that reached the provider."""


ONCE = Cell("succeeded", 1, 1)
REPEATED_UNDER_ITS_KEY = Cell("succeeded", 1, 2)
UNKNOWN_AND_ABSENT = Cell("unknown", 0, 0)
UNKNOWN_AND_APPLIED = Cell("unknown", 1, 1)

# For each point: where the signal must find the actions (their state, and the provider's
# effects), and then the outcome at a provider with a lookup, that deduplicates, and write-only.
KILLS = {
    "before_offset_commit": ("running", 0, ONCE, ONCE, ONCE),
    "after_offset_commit": ("running", 0, ONCE, ONCE, ONCE),
    "after_intent": ("running", 0, ONCE, ONCE, UNKNOWN_AND_ABSENT),
    "after_provider_commit": ("running", 1, ONCE, REPEATED_UNDER_ITS_KEY, UNKNOWN_AND_APPLIED),
    "after_state_stored": ("running", 1, ONCE, ONCE, ONCE),
    "after_outbox_write": ("succeeded", 1, ONCE, ONCE, ONCE),
    "during_publication": ("succeeded", 1, ONCE, ONCE, ONCE),
    "after_publication": ("succeeded", 1, ONCE, ONCE, ONCE),
    "after_repair": ("quarantined", 0, ONCE, ONCE, ONCE),
    "after_verification": ("quarantined", 0, ONCE, ONCE, ONCE),
    "after_release": ("running", 0, ONCE, ONCE, ONCE),
}
# What the woken worker saw is evidence, and settles what was unknown while it was frozen.
FREEZES = {
    "after_lease": ("running", 0, ONCE, ONCE, ONCE),
    "after_intent": ("running", 0, ONCE, ONCE, ONCE),
    "after_provider_commit": ("running", 1, ONCE, REPEATED_UNDER_ITS_KEY, ONCE),
    "during_publication": ("succeeded", 1, ONCE, ONCE, ONCE),
}
# A declared action has its intent from the moment that it is admitted.
DECLARED_KILLS = {
    "before_offset_commit": KILLS["after_intent"],
    "after_offset_commit": KILLS["after_intent"],
    **{
        it: KILLS[it]
        for it in ("after_provider_commit", "after_state_stored", "after_outbox_write")
    },
}
DECLARED_FREEZES = {it: FREEZES[it] for it in ("after_lease", "after_provider_commit")}
MATRIX = {
    ("kill", "handler"): KILLS,
    ("freeze", "handler"): FREEZES,
    ("kill", "declared"): DECLARED_KILLS,
    ("freeze", "declared"): DECLARED_FREEZES,
}
GATED = ("after_repair", "after_verification", "after_release")


class Run:
    """Three actions, named for their kinds, and a sidecar that signals itself at one point."""

    def __init__(self, fleet, provider, point, style, found):
        self.fleet, self.provider, self.point = fleet, provider, point
        self.found = found
        family = "declared" if style == "declared" else "gated" if point in GATED else "shop"
        self.types = {kind: f"{family}.{kind}" for kind in KINDS}
        fleet.env["SHOP_TIMEOUT"] = 4
        fleet.settings |= {"kafka_partitions": 1, "handlers": ["tests.support.shop"]}
        if point in GATED:
            fleet.settings["handlers"] = ["tests.e2e.gated_shop"]
        if style == "declared":  # A ramp would send a sidecar's first actions the usual way.
            fleet.settings |= {
                "handlers": ["tests.e2e.declared_shop"],
                "limits": {"*": {"ramp": 0}},
            }

    def kill(self):
        fleet = self.fleet
        victim = self._reach("SIGKILL", *self.found)
        assert victim.wait() == -signal.SIGKILL
        if self.point.endswith("offset_commit"):
            assert fleet.topics.lag() == (3 if self.point.startswith("before") else 0)
        fleet.spawn(name=victim.name)
        self._come_to_rest()
        return self._outcome()

    def freeze(self):
        fleet = self.fleet
        victim = self._reach("SIGSTOP", *self.found)
        fleet.spawn(roles=["worker", "relay"])
        self._come_to_rest()
        victim.thaw()
        if self.point == "during_publication":
            fleet.until(lambda: '"duty":"relay/0"' in victim.log, "the old relay to be refused")
        else:
            fleet.until(lambda: victim.log.count(WENT_ON) == 3, "the old attempts to end")
        fleet.receipts(3)
        return self._outcome()

    def _deliver(self):
        self.fleet.topics.send(
            event(type, {"order": kind, "customer": "c"}) for kind, type in self.types.items()
        )

    def _reach(self, signal_name, state, effects):
        fleet = self.fleet
        env = {"CRASH_AT": self.point, "CRASH_SIGNAL": signal_name}
        victim = fleet.start(module="tests.e2e.crashing", env=env)
        if self.point in GATED:
            repair = RepairData("crm.resync", {"order": "resync"})
            incident = IncidentData(dependency="crm", incident="1", status="open", repair=repair)
            operate(fleet, lambda backend: backend.operations.report_incident(incident, "monitor"))
        self._deliver()
        fleet.until(lambda: REACHED in victim.log, "the crash point")
        for kind, type in self.types.items():
            assert records(fleet, type, [kind])[kind].state == state
            assert self.provider.applied()[kind] == effects
        if self.point == "after_publication":
            fleet.receipts(3)
        else:
            assert not fleet.topics.receipts.keys() & set(KINDS)
        return victim

    def _come_to_rest(self):
        topics = self.fleet.topics
        self.fleet.until(lambda: {*topics.receipts, *topics.in_state("unknown")} >= set(KINDS))

    def _outcome(self):
        fleet, provider = self.fleet, self.provider
        self._deliver()  # The agent heard nothing in time, and asks again.
        gated = self.types.values() if self.point in GATED else ()
        histories = judge(fleet, provider, KINDS, gated)
        if gated:
            assert provider.applied()["resync"] == 1
            assert provider.effects[0].order == "resync"
            assert [len(entries(histories[kind], "released")) for kind in KINDS] == [1, 1, 1]
        return {
            kind: Cell(
                fleet.topics.states[kind]["state"],
                provider.applied()[kind],
                sum(it.order == kind for it in provider.sends),
            )
            for kind in KINDS
        }


@pytest.fixture(scope="module")
def runs(request, kafka, redis_url, tmp_path_factory):
    """The selected runs, several at a time, since each mostly waits for a lease to run out."""

    def run(fault, style, point, folder):
        namespace = f"t{uuid.uuid4().hex[:12]}"
        with Provider() as provider, Fleet(kafka, redis_url, namespace, folder, provider) as fleet:
            found = MATRIX[fault, style][point][:2]
            return getattr(Run(fleet, provider, point, style, found), fault)()

    cases = [it.callspec.params for it in request.session.items if it.module is request.module]
    with ThreadPoolExecutor(3) as pool:
        yield {
            case: pool.submit(run, *case, tmp_path_factory.mktemp("-".join(case)))
            for case in dict.fromkeys((it["fault"], it["style"], it["point"]) for it in cases)
        }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fault", "style", "point"), [(*case, point) for case in MATRIX for point in MATRIX[case]]
)
def test_an_action_has_at_most_one_effect_and_a_true_outcome(runs, fault, style, point, kind):
    expected = dict(zip(KINDS, MATRIX[fault, style][point][2:], strict=True))
    assert runs[fault, style, point].result()[kind] == expected[kind]
