"""The counters and histograms of one process."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram

Instrument = TypeVar("Instrument", Counter, Histogram)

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


class Bound(dict[tuple[str, ...], Instrument], Generic[Instrument]):
    """A metric's children by their label values. Looking one up makes it, at zero."""

    def __init__(self, labels: Callable[..., Instrument]) -> None:
        self._labels: Callable[..., Instrument] = labels

    def __missing__(self, values: tuple[str, ...]) -> Instrument:
        child = self[values] = self._labels(*values)
        return child


class Instruments:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Bound[Counter]:
            return Bound(Counter(f"onceward_{name}", text, labels, registry=registry).labels)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Bound[Histogram]:
            made = Histogram(f"onceward_{name}", text, _ACTION, registry=registry, buckets=buckets)
            return Bound(made.labels)

        self.deliveries = counter("deliveries", "Events, by their answer.", *_ACTION, "answer")
        self.dead_letters = counter("dead_letters", "Events that were refused.", "code")
        self.receipts = counter("receipts", "Actions that ended.", *_ACTION, "state")
        self.by_effects = counter(
            "actions_by_effects",
            "Actions that ended, by how many effects the providers applied.",
            *_ACTION,
            "effects",
        )
        self.action_s = histogram("action_seconds", "From admission to the ending.", _FAST_S)

        self.sends = counter("sends", "Replies to sends.", *_EFFECT, "outcome")
        self.lookups = counter("lookups", "Readings of a provider.", *_EFFECT, "outcome")
        self.postponed = counter("postponed_sends", "Sends that had to wait.", *_EFFECT, "cause")
        self.reconciliations = counter(
            "reconciliations",
            "Effects that were left open, by what came of it.",
            *_EFFECT,
            "outcome",
        )
        self.unknowns = counter("unknowns", "Actions that became unknown.", *_EFFECT)
        self.duplicates = counter("duplicates", "Several objects found under one key.", *_EFFECT)
        self.prevented = counter(
            "unsafe_sends_prevented", "Sends that a rule kept from starting.", *_ACTION, "reason"
        )
        self.recovery_s = histogram(
            "lease_recovery_seconds", "From a lost attempt's start to its takeover.", _SLOW_S
        )

        self.quarantines = counter("quarantines", "Actions that were held.", *_ACTION)
        self.quarantine_s = histogram(
            "quarantine_seconds", "From the first hold to the send or the ending.", _SLOW_S
        )
        self.verified_s = histogram(
            "verified_release_seconds", "From the first hold to a verified release.", _SLOW_S
        )
        self.false_quarantines = counter(
            "false_quarantines", "Holds that were verified clean with nothing repaired.", *_ACTION
        )
        self.repair_attempts = histogram(
            "repair_attempts", "The attempts that each repair took.", (1, 2, 3, 5, 10)
        )
        self.releases = counter("releases", "What happened to releases.", *_ACTION, "event")
        self.consumed_twice = counter(
            "releases_consumed_twice", "Releases that let a second send through.", *_ACTION
        )
        self.overrides = counter("overrides", "Sends let through by an override.", *_ACTION)

        self.late_changes = counter(
            "terminal_changes_refused",
            "Stops and evidence that came after the ending, and changed no state.",
            *_ACTION,
            "what",
        )
        self.refused_writes = counter(
            "refused_writes", "Writes that broke a constraint of the store.", "constraint"
        )
        self.alarms = counter("alarms", "What needs a person.", "code")
        self.blocked = counter("event_loop_blocks", "Times that the event loop stood.", "type")
