"""What a drill or a probe found."""

from dataclasses import dataclass, field
from typing import Literal

Counts = dict[str, int]
"""How many effects the provider holds, by the names that the user's count gives them."""
Verdict = Literal["effect", "no effect", "unknown", "duplicate"]
Retry = Literal["none", "same key", "new key", "no key"]


@dataclass(frozen=True)
class Mistake:
    code: str
    message: str
    """What happened, and the remedy."""


@dataclass(frozen=True)
class Outcome:
    belief: str
    """What the caller was told: the action's state, or how the plain retry loop ended."""
    provider: Counts
    """The effects that the provider gained."""
    verdict: Verdict
    resolved_to: str = ""
    """The state after the drill, as the operator, settled an `unknown` that had been applied."""


@dataclass(frozen=True)
class Path:
    """One action, run with one fault."""

    name: str
    fault: str
    onceward: Outcome
    without: Outcome | None
    mistakes: list[Mistake]
    rerun: str
    seconds: float

    @property
    def passed(self) -> bool:
        return not self.mistakes


@dataclass(frozen=True)
class ProbePath(Path):
    """Its one outcome, `onceward`, is the probed program's, whether or not that uses Onceward."""

    retry: Retry = "none"
    """Whether the write that met the fault came again, and with which idempotency key."""
    note: str = ""
    """What this path could not tell."""


@dataclass(frozen=True)
class Lag:
    """How long a step's lookup took to show what the provider had confirmed, in seconds."""

    step: str
    settle: float
    observed: float | None
    """None if it did not show while the drill waited."""
    suggested: float | None
    """A `settle` with room for a worse day. It is never less than the declared one."""

    def __str__(self) -> str:
        if self.observed is None:
            return f"The lookup of {self.step!r} did not show its effect while the drill waited."
        enough = self.suggested == self.settle
        advice = "leaves room for that" if enough else f"should be {self.suggested:g} s or more"
        return (
            f"The lookup of {self.step!r} lagged by {self.observed:g} s. "
            f"Its settle of {self.settle:g} s {advice}."
        )


@dataclass(frozen=True)
class DrillReport:
    type: str
    counted_by: Literal["count", "lookup"]
    paths: list[Path]
    lags: list[Lag] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(path.passed for path in self.paths)

    @property
    def mistakes(self) -> set[str]:
        """Their codes."""
        return {mistake.code for path in self.paths for mistake in path.mistakes}

    def __getitem__(self, name: str) -> Path:
        return {path.name: path for path in self.paths}[name]

    def __str__(self) -> str:
        failed = [path for path in self.paths if not path.passed]
        lines = [f"{self.type}: {len(failed)} of {len(self.paths)} paths failed"]
        for path in failed:
            lines += ["", f"{path.name}: {path.fault}", f"  {outcome_text(path.onceward)}"]
            lines += [f"  {mistake.code}: {mistake.message}" for mistake in path.mistakes]
            lines += [f"  rerun: {path.rerun}"]
        return "\n".join([*lines, *[f"\n{lag}" for lag in self.lags if lag.observed]])


class ProbeReport(DrillReport):
    """Its `type` is the name of the program."""


class DrillFailed(AssertionError):
    def __init__(self, report: DrillReport) -> None:
        super().__init__(str(report))
        self.report = report


def shown(counts: Counts) -> str:
    if len(counts) <= 1:
        return str(sum(counts.values()))
    return ", ".join(f"{name} {number}" for name, number in counts.items())


def outcome_text(outcome: Outcome) -> str:
    return (
        f"the caller believed: {outcome.belief}; the provider shows: {shown(outcome.provider)}; "
        f"verdict: {outcome.verdict}"
    )


def verdict_of(belief: str, counts: Counts, once: Counts) -> Verdict:
    if any(number > once.get(name, 0) for name, number in counts.items()):
        return "duplicate"
    if belief == "unknown":
        return "unknown"
    return "effect" if any(counts.values()) else "no effect"
