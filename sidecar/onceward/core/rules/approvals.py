"""Asking a person, and their answer (R12, R14)."""

from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.identity import digest
from onceward.core.record import Approval, Fence, Record
from onceward.core.rules import endings
from onceward.core.states import State
from onceward.errors import BadInput


def digest_of(record: Record, index: int, summary: str) -> str:
    """Names exactly what an approver is shown."""
    parts = record.id, str(record.version), record.fingerprint.hex(), str(index), summary
    return digest("approval", *parts)[:16]


def granted(record: Record, index: int, summary: str) -> Approval | None:
    """The handler's `index`th approval, if it was given for this summary or is already used."""
    if index < len(record.approvals):
        approval = record.approvals[index]
        if approval.step or (approval.by and approval.digest == digest_of(record, index, summary)):
            return approval
    return None


def awaited(record: Record) -> Approval | None:
    return next((approval for approval in record.approvals if not approval.by), None)


def request(change: Change, fence: Fence, index: int, summary: str, expires_in_ms: int) -> None:
    record = change.require_lease(fence)
    if endings.end_if_stopped(change):
        return
    approval = Approval(digest_of(record, index, summary), summary, change.now_ms + expires_in_ms)
    waiting = awaited(record)
    asked = waiting is not None and waiting.digest == approval.digest
    if not asked:
        record.approvals = (*record.approvals[:index], approval)
        change.note(
            "approval_requested",
            digest=approval.digest,
            version=record.version,
            expires_ms=approval.expires_ms,
        )
    change.park(State.AWAITING_APPROVAL, None)
    if not asked:
        change.announce()


def answer(
    change: Change, *, approve: bool, version: int | None, digest: str, by: str, why: str
) -> None:
    record = change.record
    approval = awaited(record)
    if record.state is not State.AWAITING_APPROVAL or approval is None:
        raise BadInput("refused", f"the action is {record.state}, and awaits no approval")
    if version not in (None, record.version) or digest != approval.digest:
        raise BadInput(
            "conflict",
            f"this answers another request than the one that waits (version {record.version}); "
            "look at the action again",
        )
    if change.now_ms >= approval.expires_ms:
        raise BadInput("refused", "the request for approval has expired")
    if by == record.proposer:
        raise BadInput("unauthorized", f"{by} proposed this action, and so cannot decide on it")
    what = "approved" if approve else "denied"
    change.note(what, by, digest=digest, version=record.version, why=clip(why))
    if approve:
        record.approvals = tuple(replace(a, by=a.by or by) for a in record.approvals)
        change.park(State.PENDING, change.now_ms, f"approved by {by}", by)
        change.announce()
    else:
        endings.stop(change, State.CANCELED, f"denied by {by}: {why}", by)
