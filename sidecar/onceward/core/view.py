"""An action as users see it, in events, over HTTP and on the command line."""

from msgspec import Raw, Struct

from onceward.core.explanation import Explanation, explain, is_partial, since_of
from onceward.core.identity import Kind, external_key
from onceward.core.policy import Policy
from onceward.core.record import EffectState, Record
from onceward.core.states import State
from onceward.core.times import iso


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
    retired: bool = False
    """Only a tombstone is left. It keeps no name, kind, result, attempts, effects or history."""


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
            Raw(step.result),
        )
        for step in record.steps
    ]


def links_of(record: Record) -> list[Link]:
    return [Link(*link) for link in record.links]


def view_of(record: Record, policy: Policy) -> ActionView:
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
    )
    if record.tombstone:
        view.retired, view.created_at = True, None
        if record.had_effects is None and record.state is not State.SUCCEEDED:
            view.partial = None
    elif record.state is State.SUCCEEDED:
        view.result = Raw(record.result)
    return view
