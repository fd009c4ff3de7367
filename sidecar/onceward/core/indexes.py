"""The lists that an action appears in. They follow from its record, and so never drift from it.

A mark sets a record apart from the usual action, in lists, counts and the scorecard. The usual
action is in no mark's index and pays for none: it is counted as what is left of its state's index.
"""

from functools import lru_cache
from typing import Literal, get_args

from msgspec import json

from onceward.core.history import history_of
from onceward.core.identity import digest
from onceward.core.notices import is_untold
from onceward.core.record import NOTICE, Record, Step, Wait
from onceward.core.states import TERMINAL, State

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


def unusual_marks(record: Record) -> list[Mark]:
    marks: list[Mark] = [] if (group := group_of(record)) == "action" else [group]
    if is_partial(record):
        marks.append("partial")
    if any(step.matches > 1 for step in record.steps):
        marks.append("duplicate")
    return marks


def marks_of(record: Record) -> set[Mark]:
    return {group_of(record), *unusual_marks(record)}


ALARMS = "alarms"
WAITING = "waiting"
"""Every action that is on a wait list. Its score is the number of that list."""
OWNED = "owned"
"""Held actions that the gate cannot get further with, so that a named owner must act."""
UNARRIVED = "unarrived"
"""Stops that wait for a low-consequence action. They are in no state's index."""
BUDGETS = "budgets"
BUDGETS_DUE = "budgets:due"
"""Balances by when a sweep is to look at them: at once with reservations, else to delete them."""
UNDERCHARGED = "budgets:undercharged"
UNTOLD = "notices:untold"
"""Actions whose need for a person has begun or ended since people were last told."""
TOLD = "notices:told"
"""Actions by the round of notices that last had them."""
NOTICES = "notices"
_MAY_NEED = {State.UNKNOWN, State.STALLED, State.AWAITING_APPROVAL, State.QUARANTINED}
_BALANCE_KEPT_MS = 60_000
_UNSUCCESSFUL = frozenset(TERMINAL) - {State.SUCCEEDED}


@lru_cache(maxsize=4096)  # Each of an action's commits asks again.
def _short(text: str) -> str:
    return digest(text)[:16]


@lru_cache(maxsize=1024)
def by_state(state: State, type: str) -> str:
    return f"state:{state}:{type}"


def by_mark(mark: Mark, state: State, type: str) -> str:
    """A part of `by_state`, with the same scores."""
    return f"{mark}:{state}:{type}"


def by_scope(scope: str) -> str:
    return f"scope:{_short(scope)}"


def by_key(key: str) -> str:
    """Only for actions with a scope. Without one, type and key give the id."""
    return f"key:{_short(key)}"


def by_correlation(correlation: str) -> str:
    return f"correlation:{_short(correlation)}"


def linking_to(action_id: str) -> str:
    return f"link:{action_id}"


def held_on(dependency: str) -> str:
    return f"held:{dependency}"


def samples_of(record: Record, step: Step) -> str:
    """Those of one effect in one lane, since a lane may have credentials of its own."""
    undone = record.target if record.kind == "compensation" else ""
    return _samples(record.lane, undone, step.effect, step.provider)


@lru_cache(maxsize=1024)
def _samples(*names: str) -> str:
    return f"samples:{digest(json.encode(names).decode())[:16]}"


def of_scope(samples: str, scope: str) -> str:
    return f"{samples}:{_short(scope)}"


def budgets_of(scope_digest: str) -> str:
    return f"budgets:scope:{scope_digest}"


def forgotten_at(record: Record) -> int:
    """From when nothing that a balance has spent counts any more."""
    assert record.balance
    spent = record.balance.spent
    counts_until_ms = spent[-1][0] + record.balance.longest_ms if spent else 0
    return max(counts_until_ms, record.since_ms) + _BALANCE_KEPT_MS


def queue_of(record: Record) -> str:
    """Ordered actions of every type share their scope's queue."""
    return digest(record.scope)[:24] if record.ordered and record.scope else ""


def line_of(record: Record) -> str:
    """Scopes take turns in a lane. An ordered one needs no line, having one due action at most."""
    return _short(record.scope) if record.scope and not record.ordered else ""


@lru_cache(maxsize=1024)
def wait_list(wait: Wait) -> tuple[str, int]:
    """The list's index and its number."""
    name = digest(json.encode(wait.listed).decode())[:12]
    return f"wait:{name}", int(name, 16)


def _waits_from(record: Record, wait: Wait) -> int:
    """A failed probe goes to the back, or one action that always fails would be every probe."""
    sent = [step.sends[-1].at_ms for step in record.steps] if wait.kind == "breaker" else []
    return max([record.created_ms, *sent])


def indexes_of(record: Record) -> dict[str, int]:
    """Each index with the record's score in it, which is a time in all but `WAITING`."""
    if record.alias_of:
        return {}
    if record.type == NOTICE:
        return {NOTICES: record.dated_ms}
    if balance := record.balance:
        due_ms = record.created_ms if balance.reserved else forgotten_at(record)
        named = {budgets_of(balance.scope): record.created_ms} if balance.scope else {}
        return {BUDGETS: record.since_ms, BUDGETS_DUE: due_ms, **named}
    state = UNARRIVED if record.unarrived else by_state(record.state, record.handler_type)
    found = {state: record.since_ms}
    if record.scope:
        found[by_scope(record.scope)] = found[by_key(record.key)] = record.created_ms
    if record.correlation:
        found[by_correlation(record.correlation)] = record.created_ms
    for _, action_id in record.links:
        found[linking_to(action_id)] = record.created_ms
    if record.quarantine:
        for hold in record.quarantine.holds:
            found[held_on(hold.dependency)] = record.quarantine.since_ms
            if hold.owner and record.state is State.QUARANTINED:
                found[OWNED] = record.quarantine.since_ms
    if record.wait:
        name, found[WAITING] = wait_list(record.wait)
        found[name] = _waits_from(record, record.wait)
    marked = not record.fingerprint or record.kind != "action" or record.state in _UNSUCCESSFUL
    for step in record.steps:
        if step.matches > 1:
            marked = True
        if step.sample:
            name = samples_of(record, step)
            found[name] = step.took_effect_ms(step.sample.confirmed_ms)
            if record.scope:
                found[of_scope(name, record.scope)] = found[name]
        if step.charge and step.is_undercharged:
            found[UNDERCHARGED] = record.created_ms
    if marked and not record.unarrived:
        for mark in unusual_marks(record):
            found[by_mark(mark, record.state, record.handler_type)] = record.since_ms
    if record.alarms:
        found[ALARMS] = record.since_ms
    if record.told:
        found[TOLD] = record.told.round
    if (record.told or record.alarms or record.state in _MAY_NEED) and is_untold(record):
        found[UNTOLD] = record.since_ms
    return found
