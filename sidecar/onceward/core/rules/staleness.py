"""Whether what happened since a person read an action could change their decision (R5, R14).

Every entry of the history matters unless it is known here not to, so a new kind of entry refuses.
"""

from collections.abc import Sequence
from typing import Literal

from onceward.core.change import Policy
from onceward.core.history import Entry, history_of
from onceward.core.narration import narrate
from onceward.core.record import Record
from onceward.core.rules import reconciliation, samples

Subject = Literal["action", "absence", "hold", "alarm"]
"""What a decision rests on. `absence` is that a send has not landed, and no longer can."""

_ROUTINE = {
    *("delivered", "belief", "stop_ignored", "acknowledged", "recovered", "audit_abandoned"),
    *("postponed", "remembered", "lease_lost"),
    # Each rule asks for the state that it needs, and what caused a move has its own entry.
    *("pending", "running", "reconciling", "unknown", "awaiting_approval", "quarantined"),
}
_OF_HOLDS = ("held", "repair", "verification")


def why_stale(record: Record, revision: int | None, subject: Subject, policy: Policy) -> str:
    """Names the first change since that revision which matters. Empty if there is none."""
    if revision is None or revision == record.entries:
        return ""
    if not 0 <= revision < record.entries:
        return f"the action has no revision {revision}; look at it again"
    history = history_of(record)
    read, step = history[:revision], record.open_step
    # A lookup that finds the provider to lag makes a look of that time too early.
    lags = step and step.lag_ms > step.terms.settle_ms
    early_ms = reconciliation.absence_is_proof_at(policy, step) if step and lags else 0
    for entry in history[revision:]:
        if _matters(entry, subject, read, early_ms):
            ended = record.terminal and entry.what != record.state
            ending = f" It has ended as {record.state}." if ended else ""
            return f"the action changed since it was read. {narrate(entry)}{ending}"
    return ""


def _matters(entry: Entry, subject: Subject, read: Sequence[Entry], early_ms: int) -> bool:
    what, detail = entry.what, entry.detail
    if subject == "alarm":
        return what in ("alarm", "acknowledged")
    if what == "lookup" and not (detail.get("matches") or detail.get("conclusive")):
        unseen = detail.get("error") == samples.NO_CONTROL_SHOWN
        return subject == "absence" and (unseen or entry.at_ms < early_ms)
    if what == "poll" and "error" in detail:
        return False
    if what == "work_ended" or detail.get("outcome") in ("accepted", "ambiguous"):
        return subject == "absence"
    if what == "verification" and not detail["passed"]:  # Each review says it again.
        return subject == "hold" and _failure(entry) not in map(_failure, read)
    if what in _OF_HOLDS:
        return subject == "hold"
    return what not in _ROUTINE and (what, detail.get("finding")) != ("resolved", "recheck")


def _failure(entry: Entry) -> tuple[object, ...]:
    failed = [it["aspect"] for it in entry.detail.get("findings", ()) if not it["passed"]]
    return entry.detail.get("dependency"), entry.detail.get("generation"), *failed
