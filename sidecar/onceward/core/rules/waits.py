"""Waiting for something else than a time, and going on once it has happened (R15, R20)."""

from collections.abc import Mapping

from msgspec.structs import replace

from onceward.core.change import Change, due_at
from onceward.core.record import Progress, Record, Wait
from onceward.core.states import State

NEEDING_A_PERSON = (State.UNKNOWN, State.STALLED, State.AWAITING_APPROVAL)


def progress_of(record: Record | None) -> Progress:
    """As much of an action's state as matters to those that wait for it."""
    if record is None or record.terminal:
        return "ended"
    return "needs a person" if record.state in NEEDING_A_PERSON else "moving"


def has_changed(
    wait: Wait, versions: Mapping[str, int], records: Mapping[str, Record | None]
) -> bool:
    return any(versions[name] != version for name, version in wait.facts) or any(
        progress_of(records[id]) != progress for id, progress in wait.actions
    )


def join(change: Change, state: State, reason: str, wait: Wait, due_ms: int | None = None) -> None:
    """Put an action on a wait list. It is due again when it is woken, or else at `due_ms`."""
    record = change.record
    if step := record.open_step:  # Once it is too late for a resend, the effect must be settled.
        too_late_ms = step.sends[0].at_ms + step.terms.key_window_ms
        due_ms = min(due_ms or too_late_ms, too_late_ms)
    change.park(state, due_ms, reason)
    record.wait = wait


def wake(change: Change) -> None:
    """Make a waiting action due. It may find that it must wait again, so this is always safe."""
    record = change.after
    if record is None:
        return
    if record.state is State.QUARANTINED and record.quarantine:
        record.quarantine = replace(record.quarantine, review_again=True)
    elif record.wait is None:
        return
    record.wait, record.due_ms = None, change.now_ms


def moves_at(record: Record) -> int | None:
    """When it goes on by itself. None if it has ended, or waits for a person or another action."""
    held = record.quarantine if record.state is State.QUARANTINED else None
    has_owner = held and not held.review_again and any(hold.owner for hold in held.holds)
    if has_owner or progress_of(record) != "moving":
        return None
    if record.wait and record.wait.kind in ("breaker", "limit"):
        return record.wait.until_ms
    return due_at(record)
