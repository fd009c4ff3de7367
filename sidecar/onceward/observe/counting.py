"""A process's counters, and what a committed change counts as, which is read from its history."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from onceward.core.change import Change
from onceward.core.history import Entry, history_of
from onceward.core.record import Record, SendStatus
from onceward.core.states import TERMINAL, State

Labels = tuple[str, ...]

MAX_NAMES = 200
"""Of types, and of providers. Any further one is counted as `other`."""

_ACTION = ("type", "consequence")
_EFFECT = (*_ACTION, "provider")
_FAST_S = (0.005, 0.025, 0.1, 0.5, 2, 10, 60, 300, 3600)
_SLOW_S = (1, 5, 15, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


class Names(dict[str, str]):
    """Label values, of which there are never more than `MAX_NAMES` and `other`."""

    def __missing__(self, name: str) -> str:
        if len(self) >= MAX_NAMES:
            return "other"
        self[name] = name
        return name


class Counter(defaultdict[Labels, int]):
    """Counts by label values. The library's own would take a lock and three calls for each."""

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(int)
        self._about = f"onceward_{name}", text, None, labels

    def family(self) -> Metric:
        family = CounterMetricFamily(*self._about)
        for values, count in list(self.items()):  # The watchdog's thread may add one.
            family.add_metric(values, count)
        return family


class Histogram:
    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self._about = f"onceward_{name}", text
        self._bounds = (*bounds, inf)
        self._counts: dict[Labels, list[int]] = defaultdict(lambda: [0] * len(self._bounds))
        self._sums: dict[Labels, float] = defaultdict(float)

    def observe(self, labels: Labels, value: float) -> None:
        self._counts[labels][bisect_left(self._bounds, value)] += 1
        self._sums[labels] += value

    def family(self) -> Metric:
        family = HistogramMetricFamily(*self._about, labels=_ACTION)
        for values, counts in self._counts.items():
            buckets = zip(map(floatToGoString, self._bounds), accumulate(counts), strict=True)
            family.add_metric(values, list(buckets), self._sums[values])
        return family


class Instruments:
    def __init__(self) -> None:
        self.deliveries = Counter("deliveries", "Events, by their answer.", *_ACTION, "answer")
        self.dead_letters = Counter("dead_letters", "Events that were refused.", "code")
        self.receipts = Counter("receipts", "Actions that ended.", *_ACTION, "state")
        self.by_effects = Counter(
            "actions_by_effects",
            "Actions that ended, by how many effects the providers applied.",
            *_ACTION,
            "effects",
        )
        self.action_s = Histogram("action_seconds", "From admission to the ending.", _FAST_S)

        self.sends = Counter("sends", "Replies to sends.", *_EFFECT, "outcome")
        self.lookups = Counter("lookups", "Readings of a provider.", *_EFFECT, "outcome")
        self.postponed = Counter("postponed_sends", "Sends that had to wait.", *_EFFECT, "cause")
        self.over_budget = Counter("over_budget", "Steps that a budget refused.", *_ACTION)
        self.reconciliations = Counter(
            "reconciliations",
            "Effects that were left open, by what came of it.",
            *_EFFECT,
            "outcome",
        )
        self.unknowns = Counter("unknowns", "Actions that became unknown.", *_EFFECT)
        self.duplicates = Counter("duplicates", "Several objects found under one key.", *_EFFECT)
        self.prevented = Counter(
            "unsafe_sends_prevented", "Sends that a rule kept from starting.", *_ACTION, "reason"
        )
        self.recovery_s = Histogram(
            "lease_recovery_seconds", "From a lost attempt's start to its takeover.", _SLOW_S
        )

        self.quarantines = Counter("quarantines", "Actions that were held.", *_ACTION)
        self.quarantine_s = Histogram(
            "quarantine_seconds", "From the first hold to the send or the ending.", _SLOW_S
        )
        self.verified_s = Histogram(
            "verified_release_seconds", "From the first hold to a verified release.", _SLOW_S
        )
        self.false_quarantines = Counter(
            "false_quarantines", "Holds that were verified clean with nothing repaired.", *_ACTION
        )
        self.repair_attempts = Histogram(
            "repair_attempts", "The attempts that each repair took.", (1, 2, 3, 5, 10)
        )
        self.releases = Counter("releases", "What happened to releases.", *_ACTION, "event")
        self.consumed_twice = Counter(
            "releases_consumed_twice", "Releases that let a second send through.", *_ACTION
        )
        self.overrides = Counter("overrides", "Sends let through by an override.", *_ACTION)

        self.late_changes = Counter(
            "terminal_changes_refused",
            "Stops and evidence that came after the ending, and changed no state.",
            *_ACTION,
            "what",
        )
        self.refused_writes = Counter(
            "refused_writes", "Writes that broke a constraint of the store.", "constraint"
        )
        self.alarms = Counter("alarms", "What needs a person.", "code")
        self.blocked = Counter(
            "event_loop_blocks", "Times that the event loop was blocked.", "type"
        )

    def families(self) -> list[Metric]:
        return [it.family() for it in vars(self).values()]


_RUNNING = State.RUNNING
_EFFECTS = ("none", "one", "several")
_LEFT_OPEN = (SendStatus.AMBIGUOUS, SendStatus.LOST, SendStatus.ACCEPTED)
_AFTER_THE_END = ("stop_ignored", "reply", "callback")


class Counting:
    def __init__(self, instruments: Instruments) -> None:
        self._it = instruments
        self.types = Names()
        self.providers = Names()
        self._by_what: dict[str, Callable[[Change, Entry, Labels], None]] = {
            "admitted": self._admitted,
            "delivered": self._delivered,
            "replaced": self._delivered,
            "reply": self._reply,
            "lookup": self._lookup,
            "postponed": self._postponed,
            "over_budget": self._over_budget,
            "lease_lost": self._lease_lost,
            "stop": self._stop,
            "alarm": self._alarm,
            "released": self._released,
            "release_consumed": self._consumed,
            "release_voided": self._voided,
            State.UNKNOWN: self._unknown,
            **dict.fromkeys(TERMINAL, self._ended),
        }

    def count(self, change: Change) -> None:
        before, record = change.before, change.record
        labels = self.types[record.type], "high" if record.high_consequence else "low"
        for entry in change.entries:
            if count := self._by_what.get(entry.what):
                count(change, entry, labels)
        for child in change.children:
            self.count(child)
        if before is None:
            return
        if record.quarantine or before.quarantine:
            self._quarantine(change, before, labels)
        if before.state is not _RUNNING or record.attempts > 1:
            self._count_late_and_settled(change, before, labels)

    def _provider(self, change: Change, step_name: str) -> str:
        step = change.record.step(step_name)
        return self.providers[step.provider] if step else ""

    def _admitted(self, change: Change, entry: Entry, labels: Labels) -> None:
        if "via" in entry.detail:
            self._it.deliveries[*labels, "accepted"] += 1

    def _delivered(self, change: Change, entry: Entry, labels: Labels) -> None:
        answer = entry.detail.get("answer", "replaced")
        self._it.deliveries[*labels, answer] += 1
        if answer != "replaced":
            self._it.prevented[*labels, f"{answer}_delivery"] += 1

    def _reply(self, change: Change, entry: Entry, labels: Labels) -> None:
        detail = entry.detail
        self._it.sends[*labels, self._provider(change, detail["step"]), detail["outcome"]] += 1

    def _lookup(self, change: Change, entry: Entry, labels: Labels) -> None:
        detail = entry.detail
        if "error" in detail or detail["matches"]:
            outcome = "error" if "error" in detail else "found"
        else:
            outcome = "absent" if detail["conclusive"] else "inconclusive"
        self._it.lookups[*labels, self._provider(change, detail["step"]), outcome] += 1
        if outcome == "found" and not change.record.terminal:
            self._it.prevented[*labels, "already_applied"] += 1

    def _postponed(self, change: Change, entry: Entry, labels: Labels) -> None:
        cause = entry.detail["cause"]
        self._it.postponed[*labels, self.providers[entry.detail["provider"]], cause] += 1
        if cause == "skew":
            self._it.prevented[*labels, "clock_skew"] += 1

    def _over_budget(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.over_budget[labels] += 1

    def _lease_lost(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.recovery_s.observe(labels, entry.detail["silent_ms"] / 1000)

    def _stop(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.prevented[*labels, entry.detail["asked"]] += 1

    def _alarm(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.alarms[entry.detail["code"],] += 1
        if entry.detail["code"] == "duplicate":
            self._it.duplicates[*labels, self._provider(change, entry.detail["step"])] += 1

    def _unknown(self, change: Change, entry: Entry, labels: Labels) -> None:
        step = change.record.open_step
        provider = self._provider(change, step.name) if step else ""
        self._it.unknowns[*labels, provider] += 1
        self._it.prevented[*labels, "diverged" if change.record.diverged else "unknown"] += 1
        if step:
            self._it.reconciliations[*labels, provider, "unknown"] += 1

    def _ended(self, change: Change, entry: Entry, labels: Labels) -> None:
        record, it = change.record, self._it
        it.receipts[*labels, entry.what] += 1
        it.by_effects[*labels, _EFFECTS[min(2, sum([s.matches for s in record.steps]))]] += 1
        it.action_s.observe(labels, (entry.at_ms - record.created_ms) / 1000)
        if record.kind == "repair":
            it.repair_attempts.observe(labels, record.attempts)

    def _released(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "issued"] += 1
        held = change.record.quarantine
        if held and entry.detail.get("verifications"):
            self._it.verified_s.observe(labels, (entry.at_ms - held.since_ms) / 1000)
            if not any(hold.repair_state == State.SUCCEEDED for hold in held.holds):
                self._it.false_quarantines[labels] += 1

    def _consumed(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "consumed"] += 1
        # Counted here, because the command that gave the override is never scraped.
        if change.before and change.before.release and change.before.release.waives:
            self._it.overrides[labels] += 1
        uses = [
            it
            for it in history_of(change.record)
            if it.what == entry.what and it.detail["release"] == entry.detail["release"]
        ]
        if len(uses) > 1:
            self._it.consumed_twice[labels] += 1

    def _voided(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "voided"] += 1
        if not change.record.stop:
            self._it.prevented[*labels, "release_voided"] += 1

    def _quarantine(self, change: Change, before: Record, labels: Labels) -> None:
        if before.quarantine is None:
            self._it.quarantines[labels] += 1
            self._it.prevented[*labels, "quarantined"] += 1
        elif change.record.quarantine is None:
            held_ms = change.now_ms - before.quarantine.since_ms
            self._it.quarantine_s.observe(labels, held_ms / 1000)

    def _count_late_and_settled(self, change: Change, before: Record, labels: Labels) -> None:
        """Count evidence that came after the ending, and open effects that were settled."""
        if before.terminal:
            for entry in change.entries:
                if entry.what in _AFTER_THE_END:
                    self._it.late_changes[*labels, entry.what.removesuffix("_ignored")] += 1
            return
        was = before.open_step if before.state is not State.UNKNOWN else None
        if was and any(send.status in _LEFT_OPEN for send in was.sends):
            step = change.record.step(was.name)
            if step and not step.open:
                outcome = "applied" if step.matches else "not_applied"
                self._it.reconciliations[*labels, self.providers[step.provider], outcome] += 1
