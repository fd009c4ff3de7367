"""An action as users see it, in events, over HTTP and on the command line.

Each view holds the same explanation: where the action stands, who must act, and what is needed.
"""

from msgspec import Raw, Struct

from onceward.core.change import Policy
from onceward.core.history import history_of
from onceward.core.identity import Kind, external_key
from onceward.core.indexes import is_partial
from onceward.core.ledger import UNREAD, Linked, undos_of
from onceward.core.record import EffectState, Hold, Record, Step
from onceward.core.rules import approvals, reconciliation
from onceward.core.states import State
from onceward.core.text import iso

_IMPORTED = "It was done before Onceward, and its key was imported."
_KEPT_EFFECTS = {
    True: "At least one effect was applied.",
    False: "No effect was applied.",
    None: "Whether any effect was applied is not known.",
}
_MEANWHILE = {
    "repair": "what waits for this repair stays held",
    "compensation": "an applied effect is not undone",
}
_OPENINGS = {
    State.PENDING: "It waits for a worker",
    State.AWAITING_APPROVAL: "It waits for an approval",
    State.QUARANTINED: "It is held",
    State.RUNNING: "A worker is running it",
    State.RECONCILING: "An effect is open, and is being settled",
    State.UNKNOWN: "Its outcome is unknown",
    State.STALLED: "It has stalled",
}
_WAITS = {
    "pause": "It waits for a pause to be lifted",
    "breaker": "It waits for a breaker to close",
    "limit": "It waits for room under a limit",
    "change": "It waits for another action",
}
_OWNERS = {
    State.PENDING: "sidecar",
    State.AWAITING_APPROVAL: "approver",
    State.QUARANTINED: "gate",
    State.RUNNING: "worker",
    State.RECONCILING: "sidecar",
    State.UNKNOWN: "operator",
    State.STALLED: "operator",
}


class Blocker(Struct):
    dependency: str
    incident: str
    generation: int
    reason: str
    repair: str
    """The id of the repair action, if there is one."""
    repair_state: str
    needs: str


class Reference(Struct):
    """What to look up at the provider."""

    provider: str
    key: str
    step: str
    last_send: int
    sent_at: list[str]
    quiet_at: str
    """Finding nothing before this time proves nothing."""
    last_error: str


class ApprovalRequest(Struct):
    summary: str
    digest: str
    version: int
    expires_at: str


class Explanation(Struct, omit_defaults=True):
    summary: str
    owner: str
    """Who moves it on: sidecar, worker, gate, approver, operator, a named owner, or nobody."""
    next: str = ""
    blockers: list[Blocker] = []
    look_up: Reference | None = None
    approval: ApprovalRequest | None = None
    released_by: str = ""


def explain(record: Record, policy: Policy) -> Explanation:
    told = Explanation(_summary(record), _owner(record), released_by=record.last_release)
    if record.quarantine:
        told.blockers = [_blocker(hold) for hold in record.quarantine.holds]
    if record.state is State.PENDING and record.stamp.waiting:
        told.next = (
            "the end of every earlier ordered action of its scope; one that is unknown, stalled or "
            "awaits an approval holds it until a person acts, and a list of the scope's actions "
            "shows it"
        )
    elif record.wait and record.wait.kind == "pause":
        told.next = f"an operator must resume {record.wait.name}"
    if record.state is State.QUARANTINED:
        told.next = "; ".join(f"{b.dependency}: {b.needs}" for b in told.blockers)
    if record.state is State.AWAITING_APPROVAL and (asked := approvals.awaited(record)):
        expires_at = iso(asked.expires_ms)
        told.approval = ApprovalRequest(asked.summary, asked.digest, record.version, expires_at)
        told.next = f"an approval or a denial before {expires_at}"
    if record.state is not State.RUNNING and (step := record.open_step):
        told.look_up = reference = _reference(record, step, policy)
        told.next = f"whether {reference.provider} has the external key {reference.key}"
    elif record.state is State.STALLED:
        told.next = "fix the cause and retry it, which goes on from its stored steps, or cancel it"
        if record.kind in _MEANWHILE:
            told.next += f"; until it succeeds, {_MEANWHILE[record.kind]}"
    elif record.state is State.UNKNOWN and record.unstored_step:
        told.next = (
            f"resolve {record.unstored_step.name} as applied, with its result; do so before any "
            "cancel, since an undo cannot run without that result"
        )
    elif record.state is State.UNKNOWN:
        told.next = "deploy the handler that began it and recheck it, or cancel it"
        if record.applied:
            told.next += "; if a result does not fit, resolve it as applied with one that does"
    return told


def _summary(record: Record) -> str:
    if record.imported and not record.tombstone:
        return _IMPORTED
    if record.tombstone:
        return tombstone_summary(record)
    if record.stop and record.unarrived:
        return (
            "No such action is known: it has not arrived, or it ended more than `retention` ago. "
            f"If it arrives, it is {record.stop.state} and sends nothing."
        )
    if record.state is State.PENDING and record.stamp.waiting:
        return "It waits for its turn: an earlier action of its scope has not ended."
    if record.state is State.PENDING and record.wait:  # Its due time is only when it gives up.
        opening = _WAITS[record.wait.kind]
    elif record.state is State.PENDING and record.due_ms and record.due_ms > record.since_ms:
        opening = f"It waits until {iso(record.due_ms)}, and from then for a worker"
    elif record.terminal:
        partly = " after some of its effects were applied" if is_partial(record) else ""
        opening = f"It ended as {record.state}{partly}"
    else:
        opening = _OPENINGS[record.state]
    stopping = record.stop and not record.terminal
    tail = f" Nothing more is sent: it is to be {record.stop.state}." if record.stop else ""
    said = f"{opening}: {record.reason.rstrip('.')}." if record.reason else f"{opening}."
    for step in record.steps:
        if step.matches > 1:
            said += f" Its effect {step.name} was applied {step.matches} times."
    return said + (tail if stopping else "") + (" Its content was erased." if record.erased else "")


def tombstone_summary(record: Record) -> str:
    if record.imported:
        return f"{_IMPORTED} No result is kept."
    return (
        f"It ended as {record.state} on {since_of(record)}. {_KEPT_EFFECTS[record.had_effects]} "
        "Its retention has passed, so no more is kept, but a repeat is still not sent."
    )


def belief_was_erased(record: Record) -> bool:
    return record.erased and any(entry.what == "belief" for entry in history_of(record))


def since_of(record: Record) -> str:
    """A tombstone knows only the day."""
    return iso(record.since_ms)[:10] if record.tombstone else iso(record.since_ms)


def _owner(record: Record) -> str:
    if record.unarrived:
        return "nobody"
    if record.state is State.QUARANTINED and record.quarantine:
        named = sorted({hold.owner for hold in record.quarantine.holds if hold.owner})
        return ", ".join(named) or "gate"
    return _OWNERS.get(record.state, "operator" if record.alarms else "nobody")


def needs_a_person(record: Record) -> bool:
    return _owner(record) not in ("sidecar", "worker", "gate", "nobody")


def _blocker(hold: Hold) -> Blocker:
    needs = hold.needs or "a first review"
    return Blocker(
        hold.dependency,
        hold.incident,
        hold.generation,
        hold.reason,
        hold.repair_id,
        hold.repair_state,
        needs,
    )


def _reference(record: Record, step: Step, policy: Policy) -> Reference:
    return Reference(
        provider=step.provider,
        key=external_key(record.id, step.name),
        step=step.name,
        last_send=step.sends[-1].number,
        sent_at=[iso(send.at_ms) for send in step.sends],
        quiet_at=iso(reconciliation.absence_is_proof_at(policy, step)),
        last_error=step.last_error,
    )


class ActionName(Struct, gc=False):
    id: str
    type: str
    key: str
    scope: str
    version: int
    kind: Kind


class EffectView(Struct, gc=False):
    step: str
    provider: str
    key: str
    """The external key."""
    state: EffectState
    sends: int
    result: Raw


class Link(Struct, gc=False):
    relation: str
    id: str


class ActionView(Struct, kw_only=True, omit_defaults=True):
    id: str
    type: str
    key: str
    scope: str
    version: int
    kind: Kind
    state: State
    result: Raw = Raw()
    """Present once the action has succeeded."""
    reason: str
    partial: bool | None
    """It did not succeed, although effects were applied. Null if a tombstone does not know."""
    attempts: int
    effects: list[EffectView]
    explanation: Explanation
    links: list[Link]
    alarms: list[str]
    belief: str
    """What a caller said had happened. It is a claim, and settles nothing."""
    created_at: str | None
    """Null for a tombstone."""
    since: str
    """For a tombstone, only the day."""
    revision: int
    correlationid: str = ""
    """The action's. The answer to a delivery that has one of its own gives that one back."""
    retired: bool = False
    """Only a tombstone is left. It keeps no name, kind, result, attempts, effects or history."""
    imported: bool = False
    """It was done before Onceward, and is not done again."""
    erased: bool = False
    """Its key, scope, results, reason and belief were erased."""
    duplicates: int = 0
    """The objects that providers hold beyond the first of each effect."""
    undos: dict[str, State] = {}
    """By step, the state of the undo of an applied effect."""


def name_of(record: Record) -> ActionName:
    return ActionName(record.id, record.type, record.key, record.scope, record.version, record.kind)


def effects_of(record: Record) -> list[EffectView]:
    return [
        EffectView(
            step.name,
            step.provider,
            external_key(record.id, step.name),
            step.state,
            len(step.sends),
            Raw(step.result or b"null"),
        )
        for step in record.steps
    ]


def links_of(record: Record) -> list[Link]:
    return [Link(*link) for link in record.links]


def view_of(record: Record, policy: Policy, linked: Linked = UNREAD) -> ActionView:
    view = ActionView(
        id=record.id,
        type=record.type,
        key=record.key,
        scope=record.scope,
        version=record.version,
        kind=record.kind,
        state=record.state,
        reason=record.reason,
        partial=is_partial(record),
        attempts=record.attempts,
        effects=effects_of(record),
        explanation=explain(record, policy),
        links=links_of(record),
        alarms=list(record.alarms),
        belief=record.belief,
        created_at=iso(record.created_ms),
        since=since_of(record),
        revision=record.entries,
        correlationid=record.correlation,
        imported=record.imported,
        erased=record.erased,
        duplicates=sum([step.matches - 1 for step in record.steps if step.matches]),
    )
    if linked:
        view.undos = undos_of(record, linked)
    if record.tombstone:
        view.retired, view.created_at = True, None
        if record.had_effects is None and record.state is not State.SUCCEEDED:
            view.partial = None
    elif record.state is State.SUCCEEDED:
        view.result = Raw(record.result)
    return view
