"""Removing a customer's content from an action, while it still deduplicates (R10, R15)."""

from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.control import DECISION
from onceward.core.history import action_secret, history_of, pack_entry, split
from onceward.core.record import Record
from onceward.core.rules import endings
from onceward.core.rules.operator import Decision, require_author
from onceward.core.states import State


def waits_for(record: Record) -> str:
    """Why the action cannot be erased yet, or nothing."""
    if not (record.terminal or record.unarrived):
        step = record.open_step
        return f"its effect {step.name!r} is open" if step else f"it is {record.state}"
    if endings.owes_a_lookup(record):
        return "a lookup for a late send is to come, which needs its request"
    return ""


def erase(change: Change, scope: str, decision: Decision, secret: bytes, *, cancel: bool) -> bool:
    """Erase an action of this scope if it has ended or never came. True if this did so.

    With `cancel`, an unfinished one is stopped. It is erased by a later change, so that its
    receipt still says whose it was. A compensation is left to finish.
    """
    require_author(decision)
    record = change.after
    if record is None or record.scope != scope:
        return False
    if waits_for(record):
        if cancel and record.kind == "action" and not (record.terminal or record.stop):
            endings.stop(change, State.CANCELED, "its scope is being erased", decision.by)
        return False
    change.note("erased", decision.by, grounds=clip(decision.why))
    record.erased = True
    endings.cancel_lookups(record)
    change.drop_lease()  # A lookup that is under way would keep it due in a lane that it has left.
    blank(record, secret)
    return True


def blank(record: Record, secret: bytes) -> None:
    """Drop all content. Whatever reaches an erased action later passes through here too."""
    record.key = record.scope = record.correlation = record.traceparent = ""
    record.reason = record.belief = record.last_release = ""
    record.lane = record.handler_type
    record.field_marks, record.result = b"", b"null"
    record.stop = record.stop and replace(record.stop, reason="")
    record.approvals = tuple(replace(approval, summary="") for approval in record.approvals)
    record.steps = tuple(
        replace(
            step,
            request=b"",
            sends=tuple(replace(send, reference="") for send in step.sends),
            result=b"null",
            last_error="",
            rejection=step.rejection and "",
            charge=step.charge and replace(step.charge, shares=()),
        )
        for step in record.steps
    )
    record.signatures = tuple(it for it in record.signatures if it[1] != DECISION)
    own = action_secret(secret, record.id)
    record.history = b"".join(
        pack_entry(replace(entry, detail=split(entry.detail, own)[0]))
        for entry in history_of(record)
    )
