"""What a committed change counts as. It is read from the history, so the two always agree."""

from collections.abc import Callable

from onceward.core.change import Change
from onceward.core.history import Entry, history_of
from onceward.core.record import Record, SendStatus
from onceward.core.states import TERMINAL, State
from onceward.observe.instruments import Instruments, Names

Labels = tuple[str, ...]
"""The action's type and consequence."""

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
        if before.state is not State.RUNNING or record.attempts > 1:
            self._out_of_the_ordinary(change, before, labels)

    def _provider(self, change: Change, step_name: str) -> str:
        step = change.record.step(step_name)
        return self.providers[step.provider] if step else ""

    def _admitted(self, change: Change, entry: Entry, labels: Labels) -> None:
        if "via" in entry.detail:
            self._it.deliveries[*labels, "accepted"].inc()

    def _delivered(self, change: Change, entry: Entry, labels: Labels) -> None:
        answer = entry.detail.get("answer", "replaced")
        self._it.deliveries[*labels, answer].inc()
        if answer != "replaced":
            self._it.prevented[*labels, f"{answer}_delivery"].inc()

    def _reply(self, change: Change, entry: Entry, labels: Labels) -> None:
        detail = entry.detail
        self._it.sends[*labels, self._provider(change, detail["step"]), detail["outcome"]].inc()

    def _lookup(self, change: Change, entry: Entry, labels: Labels) -> None:
        detail = entry.detail
        if "error" in detail or detail["matches"]:
            outcome = "error" if "error" in detail else "found"
        else:
            outcome = "absent" if detail["conclusive"] else "inconclusive"
        self._it.lookups[*labels, self._provider(change, detail["step"]), outcome].inc()
        if outcome == "found" and not change.record.terminal:
            self._it.prevented[*labels, "already_applied"].inc()

    def _postponed(self, change: Change, entry: Entry, labels: Labels) -> None:
        cause = entry.detail["cause"]
        self._it.postponed[*labels, self.providers[entry.detail["provider"]], cause].inc()
        if cause == "skew":
            self._it.prevented[*labels, "clock_skew"].inc()

    def _lease_lost(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.recovery_s[labels].observe(entry.detail["silent_ms"] / 1000)

    def _stop(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.prevented[*labels, entry.detail["asked"]].inc()

    def _alarm(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.alarms[entry.detail["code"],].inc()
        if entry.detail["code"] == "duplicate":
            self._it.duplicates[*labels, self._provider(change, entry.detail["step"])].inc()

    def _unknown(self, change: Change, entry: Entry, labels: Labels) -> None:
        step = change.record.open_step
        provider = self._provider(change, step.name) if step else ""
        self._it.unknowns[*labels, provider].inc()
        self._it.prevented[*labels, "diverged" if change.record.diverged else "unknown"].inc()
        if step:
            self._it.reconciliations[*labels, provider, "unknown"].inc()

    def _ended(self, change: Change, entry: Entry, labels: Labels) -> None:
        record, it = change.record, self._it
        it.receipts[*labels, entry.what].inc()
        it.by_effects[*labels, _EFFECTS[min(2, sum([s.matches for s in record.steps]))]].inc()
        it.action_s[labels].observe((entry.at_ms - record.created_ms) / 1000)
        if record.kind == "repair":
            it.repair_attempts[labels].observe(record.attempts)

    def _released(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "issued"].inc()
        held = change.record.quarantine
        if held and entry.detail.get("verifications"):
            self._it.verified_s[labels].observe((entry.at_ms - held.since_ms) / 1000)
            if not any(hold.repair_state == State.SUCCEEDED for hold in held.holds):
                self._it.false_quarantines[labels].inc()

    def _consumed(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "consumed"].inc()
        # Counted here, because the command that gave the override is never scraped.
        if change.before and change.before.release and change.before.release.waives:
            self._it.overrides[labels].inc()
        uses = [
            it
            for it in history_of(change.record)
            if it.what == entry.what and it.detail["release"] == entry.detail["release"]
        ]
        if len(uses) > 1:
            self._it.consumed_twice[labels].inc()

    def _voided(self, change: Change, entry: Entry, labels: Labels) -> None:
        self._it.releases[*labels, "voided"].inc()
        if not change.record.stop:
            self._it.prevented[*labels, "release_voided"].inc()

    def _quarantine(self, change: Change, before: Record, labels: Labels) -> None:
        if before.quarantine is None:
            self._it.quarantines[labels].inc()
            self._it.prevented[*labels, "quarantined"].inc()
        elif change.record.quarantine is None:
            held_ms = change.now_ms - before.quarantine.since_ms
            self._it.quarantine_s[labels].observe(held_ms / 1000)

    def _out_of_the_ordinary(self, change: Change, before: Record, labels: Labels) -> None:
        """What a first attempt that goes well never meets."""
        if before.terminal:
            for entry in change.entries:
                if entry.what in _AFTER_THE_END:
                    self._it.late_changes[*labels, entry.what.removesuffix("_ignored")].inc()
            return
        was = before.open_step if before.state is not State.UNKNOWN else None
        if was and any(send.status in _LEFT_OPEN for send in was.sends):
            step = change.record.step(was.name)
            if step and not step.open:
                outcome = "applied" if step.matches else "not_applied"
                self._it.reconciliations[*labels, self.providers[step.provider], outcome].inc()
