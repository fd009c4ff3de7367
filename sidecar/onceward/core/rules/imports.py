"""Taking over a key that was used before Onceward (R10, R15)."""

from enum import StrEnum

from onceward.core.change import Change, clip
from onceward.core.identity import KeyRule
from onceward.core.naming import Name
from onceward.core.record import Record
from onceward.core.rules import endings
from onceward.core.rules.operator import Decision
from onceward.core.states import State

_REASON = "it was done before Onceward"


class Taken(StrEnum):
    IMPORTED = "imported"
    IMPORTED_BEFORE = "imported_before"
    STOPPED = "stopped"
    """An action with the key had arrived and sent nothing. It never will."""
    EXISTS = "exists"
    """An action with the key has ended, is ending or has sent, and keeps its state."""


def take(change: Change, rule: KeyRule, name: Name, result: bytes, decision: Decision) -> Taken:
    """Without a result it is a tombstone at once. With one, retention makes it so."""
    record = change.after
    if record is None:
        change.intake = True
        change.after = change.record = Record(
            id=change.id,
            type=rule.type,
            key=name.key,
            scope=name.scope,
            lane=rule.type,
            state=State.SUCCEEDED,
            reason=_REASON,
            created_ms=change.now_ms,
            since_ms=change.now_ms,
            conceal=rule.conceal,
            result=result or b"null",
            imported=True,
        )
        if result:
            change.note("imported", decision.by, reason=clip(decision.why))
        else:
            change.retire = "tombstone"
        return Taken.IMPORTED
    if record.imported:
        return Taken.IMPORTED_BEFORE
    acted = bool(record.open_step or record.applied) or record.state is State.SUCCEEDED
    if record.tombstone or (acted and record.high_consequence):
        return Taken.EXISTS
    record.imported = not acted  # Also if it was canceled: nobody may hear that it was not done.
    record.high_consequence = not record.unarrived  # Either way it leaves a tombstone.
    change.note("imported", decision.by, reason=clip(decision.why))
    if acted or record.terminal or record.stop:
        return Taken.EXISTS
    endings.stop(change, State.SUPERSEDED, _REASON, decision.by)
    return Taken.STOPPED
