"""What a delivery does to its action (R10)."""

from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.identity import KeyRule, Kind
from onceward.core.policy import MAX_ENTRIES_TO_REPLACE
from onceward.core.record import Record
from onceward.core.rules import attempts, endings
from onceward.core.states import State
from onceward.errors import BadInput


class Answer(StrEnum):
    """The answer to one delivery. It is not a state of the action."""

    ACCEPTED = "accepted"
    DUPLICATE = "duplicate"
    REPLACED = "replaced"
    STALE = "stale"
    CONFLICT = "conflict"


class Delivery(Struct, frozen=True, gc=False):
    via: str
    """`topic/partition/offset`, `file:line` or `http`."""
    source: str
    event_id: str


class Proposal(Struct, frozen=True, kw_only=True, gc=False):
    rule: KeyRule
    key: str
    scope: str
    lane: str
    payload: bytes
    fingerprint: bytes
    field_marks: bytes
    proposer: str
    kind: Kind = "action"
    version: int = 0
    not_before_ms: int = 0
    expires_ms: int = 0
    traceparent: str = ""
    correlation: str = ""
    belief: str = ""
    target: str = ""
    links: tuple[tuple[str, str], ...] = ()


def admit(change: Change, proposal: Proposal, delivery: Delivery, take: bool = False) -> Answer:
    """With `take`, a new action that can run at once is leased in the same commit."""
    where: dict[str, Any] = {"via": delivery.via, "event": delivery.event_id}
    if change.after is None:
        _create(change, proposal)
        change.note("admitted", delivery.source, **where)
        _believe(change, proposal)
        record = change.record
        endings.notice_expiry(change)
        if take and not (record.ordered or record.stop or record.not_before_ms > change.now_ms):
            change.lease = "take"
            attempts.start(change)
        else:
            endings.route(change)
        return Answer.ACCEPTED

    answer = _compare(change.record, proposal)
    if answer is Answer.REPLACED:
        if change.record.entries >= MAX_ENTRIES_TO_REPLACE:
            raise BadInput(
                "too_large",
                f"the action's history has {MAX_ENTRIES_TO_REPLACE} entries, so it takes no new "
                "version; send a new key with supersedes",
            )
        change.note("replaced", delivery.source, version=proposal.version, **where)
        _replace(change, proposal)
    else:
        change.note_repeat("delivered", delivery.source, answer=answer.value, **where)
    if answer is not Answer.CONFLICT:
        _believe(change, proposal)
    if change.record.unarrived:
        endings.route(change)
    return answer


def refuse_old(change: Change, sent_ms: int) -> None:
    """A low-consequence action leaves no tombstone, so its age is judged by the commit (R15)."""
    until_ms = sent_ms + change.policy.retention_ms
    if change.now_ms > until_ms:
        raise BadInput(
            "too_old",
            "the event is older than `retention`, so it may have been handled and forgotten; "
            "if it was not, send it with a new time",
        )
    if change.after is None or change.after.unarrived:
        change.not_after_ms = until_ms


def _compare(record: Record, proposal: Proposal) -> Answer:
    named = record.tombstone or record.erased or record.key == proposal.key
    if not named:  # Two keys under one id. Unheard of, and still no reason to drop one silently.
        return Answer.CONFLICT
    if not record.fingerprint:
        return Answer.DUPLICATE
    if proposal.version < record.version:
        return Answer.STALE
    settled = record.terminal or record.stop or record.open_step or record.applied
    if proposal.version > record.version and not settled:
        return Answer.REPLACED
    # A tombstone keeps only the start of the fingerprint.
    same = proposal.fingerprint.startswith(record.fingerprint)
    return Answer.DUPLICATE if same else Answer.CONFLICT


def _create(change: Change, proposal: Proposal) -> None:
    rule = proposal.rule
    change.intake = proposal.kind == "action"
    change.after = record = Record(
        id=change.id,
        kind=proposal.kind,
        type=rule.type,
        key=proposal.key,
        scope=proposal.scope,
        lane=proposal.lane,
        created_ms=change.now_ms,
        since_ms=change.now_ms,
        due_ms=change.now_ms,
        high_consequence=rule.consequence == "high" or proposal.kind != "action",
        ordered=rule.ordered and proposal.kind == "action",
        conceal=rule.conceal,
        traceparent=proposal.traceparent,
        correlation=proposal.correlation,
        target=proposal.target,
        links=proposal.links,
    )
    _take_version(record, proposal)


def _take_version(record: Record, proposal: Proposal) -> None:
    record.version = proposal.version
    record.payload = proposal.payload
    record.fingerprint = proposal.fingerprint
    record.field_marks = proposal.field_marks
    record.proposer = proposal.proposer
    record.not_before_ms = proposal.not_before_ms
    record.expires_ms = proposal.expires_ms


def _replace(change: Change, proposal: Proposal) -> None:
    record = change.record
    _take_version(record, proposal)
    endings.void_release(change, "a new version replaced the payload")
    record.approvals, record.remembered, record.quarantine = (), {}, None
    record.failures, record.diverged = 0, False
    record.steps = tuple(replace(step, void=True, rejection=None) for step in record.steps)
    endings.route(change, f"replaced by version {proposal.version}")
    change.announce()


def _believe(change: Change, proposal: Proposal) -> None:
    """What a caller believes is kept beside the evidence, and settles nothing."""
    belief = proposal.belief and clip(proposal.belief)
    if belief and belief != change.record.belief:
        change.record.belief = belief
        change.note_repeat("belief", proposal.proposer, claim=belief)


def stop_by_name(
    change: Change, rule: KeyRule, scope: str, key: str, state: State, reason: str, who: str
) -> None:
    """Stop an action. If the store does not know it, it is a duplicate when it arrives (R9).

    A high-consequence one ends now, since it would have left a tombstone. A low-consequence one may
    have succeeded and been deleted, so only its arrival makes the ending true.
    """
    if change.after is None:
        change.after = Record(
            id=change.id,
            type=rule.type,
            key=key,
            scope=scope,
            lane=rule.type,
            high_consequence=rule.consequence == "high",
            conceal=rule.conceal,
            created_ms=change.now_ms,
            since_ms=change.now_ms,
        )
        change.note("admitted", who, early=True)
        if change.after.unarrived:
            endings.mark_stopped(change, state, reason, who)
            return
    endings.stop(change, state, reason, who)
