"""What sets a record apart from the usual action, in lists, counts and the scorecard.

Only these marks have indexes. The usual action has none and pays for none: it is counted as what
is left of its state's index.
"""

from typing import Literal, get_args

from onceward.core.history import history_of
from onceward.core.record import Record
from onceward.core.states import State

Group = Literal["action", "undo", "repair", "unproposed"]
"""Each record is in one. A key that was only imported or stopped is `unproposed`."""
Mark = Group | Literal["partial", "duplicate"]
GROUPS: tuple[Group, ...] = get_args(Group)
MARKS: tuple[Mark, ...] = (*GROUPS, "partial", "duplicate")


def group_of(record: Record) -> Group:
    if record.kind != "action":
        return "undo" if record.kind == "compensation" else "repair"
    if record.fingerprint:
        return "action"
    history = history_of(record)
    early = history and history[0].detail.get("early")
    never_came = early and not any(entry.what == "delivered" for entry in history)
    return "unproposed" if record.imported or never_came else "action"


def is_partial(record: Record) -> bool:
    if record.state is State.SUCCEEDED or not record.terminal:
        return False
    return bool(record.applied or record.had_effects) and not record.imported


def unusual(record: Record) -> list[Mark]:
    marks: list[Mark] = [] if (group := group_of(record)) == "action" else [group]
    if is_partial(record):
        marks.append("partial")
    if any(step.matches > 1 for step in record.steps):
        marks.append("duplicate")
    return marks


def marks_of(record: Record) -> set[Mark]:
    return {group_of(record), *unusual(record)}
