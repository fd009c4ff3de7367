"""What a delivery does to its action (R10)."""

from enum import StrEnum
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import MAX_ENTRIES_TO_REPLACE, Change, clip
from onceward.core.identity import KeyRule, Kind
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


REFUSALS = (Answer.STALE, Answer.CONFLICT)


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
    spellings: tuple[Any, ...] = ()
    """The payload with its key in other spellings, under which it may have been stored."""
    field_marks: bytes
    readable: bool = True
    """This sidecar's own model, if it has one, accepts the payload."""
    proposer: str
    kind: Kind = "action"
    version: int = 0
    not_before_ms: int = 0
    expires_ms: int = 0
    sent_ms: int | None = None
    """The event's time, where its action may have been forgotten."""
    traceparent: str = ""
    correlation: str = ""
    belief: str = ""
    target: str = ""
    links: tuple[tuple[str, str], ...] = ()


def admit(change: Change, proposal: Proposal, delivery: Delivery, take: bool = False) -> Answer:
    """With `take`, a new action that can run at once is leased in the same commit."""
    where: dict[str, Any] = {"via": delivery.via, "event": delivery.event_id}
    if proposal.sent_ms is not None and not (change.after and change.after.imported):
        refuse_old(change, proposal.sent_ms)
    if change.after is None:
        _create(change, proposal)
        change.note("admitted", delivery.source, **where)
        _note_belief(change, proposal)
        record = change.record
        endings.stop_if_expired(change)
        if take and not (record.ordered or record.stop or record.not_before_ms > change.now_ms):
            change.lease = "take"
            attempts.start(change)
        else:
            endings.route(change)
        return Answer.ACCEPTED

    answer = _compare(change.record, proposal)
    if proposal.correlation not in ("", change.record.correlation):
        where["correlation"] = proposal.correlation
        # The first one stays, since its conversation may be waiting for the receipt.
        if not (change.record.correlation or change.record.terminal or answer in REFUSALS):
            change.record.correlation = proposal.correlation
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
        _note_belief(change, proposal)
    if answer not in REFUSALS and not change.record.tombstone:
        for relation, id in proposal.links:
            change.link(relation, id)
    if change.record.unarrived:
        endings.route(change)
    return answer


def refuse_old(change: Change, sent_ms: int) -> None:
    """A low-consequence action leaves no tombstone, so its age is judged by the commit (R15)."""
    until_ms = sent_ms + change.policy.retention_ms
    if sent_ms < change.policy.remembers_from_ms(change.now_ms):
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
    if record.imported or not record.fingerprint:
        return Answer.DUPLICATE
    if proposal.version < record.version:
        return Answer.STALE
    settled = record.terminal or record.stop or record.open_step or record.applied
    if proposal.version > record.version and not settled:
        # Another lane is another login, and an action never moves between them.
        logins = {lane.partition("/")[2] for lane in (proposal.lane, record.lane)}
        return Answer.REPLACED if len(logins) == 1 else Answer.CONFLICT
    # A tombstone keeps only the start of the fingerprint.
    fingerprints = chain([proposal.fingerprint], map(jsonvalue.fingerprint, proposal.spellings))
    same = any(it.startswith(record.fingerprint) for it in fingerprints)
    return Answer.DUPLICATE if same else Answer.CONFLICT


def _create(change: Change, proposal: Proposal) -> None:
    rule = proposal.rule
    change.intake = proposal.kind == "action"
    change.after = change.record = Record(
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
    _take_version(change, proposal)


def _take_version(change: Change, proposal: Proposal) -> None:
    record = change.record
    if proposal.sent_ms is not None and proposal.sent_ms > change.now_ms:
        record.dated_ms = max(record.dated_ms, proposal.sent_ms)
    record.version = proposal.version
    record.payload = proposal.payload
    record.fingerprint = proposal.fingerprint
    record.field_marks = proposal.field_marks
    record.proposer = proposal.proposer
    record.not_before_ms = proposal.not_before_ms
    record.expires_ms = proposal.expires_ms


def _replace(change: Change, proposal: Proposal) -> None:
    record = change.record
    _take_version(change, proposal)
    endings.void_release(change, "a new version replaced the payload")
    record.approvals, record.remembered, record.quarantine = (), {}, None
    record.failures, record.diverged = 0, False
    record.steps = tuple(replace(step, void=True, rejection=None) for step in record.steps)
    endings.route(change, f"replaced by version {proposal.version}")
    change.announce()


def _note_belief(change: Change, proposal: Proposal) -> None:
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
        change.after = change.record = Record(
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


def conceal(change: Change, parts: tuple[str, ...]) -> None:
    """What a deploy conceals is also kept out of the events of the actions from before it."""
    for record in (change.record, *[it for it, _ in change.announced]):
        record.conceal += tuple([part for part in parts if part not in record.conceal])
    for child in change.children:
        conceal(child, parts)
