"""Where an action goes next, how it is stopped, and how it ends (R8, R9, R15)."""

from onceward.core.change import Change, clip, lapses_at
from onceward.core.history import history_of
from onceward.core.identity import compensation_id
from onceward.core.record import NOTICE, UNDO_SUFFIX, Record, Step, Stop
from onceward.core.rules import later, suspects
from onceward.core.states import State

_LAST_NOTICE_MS = 3_600_000
"""The time that a notice has to say that an old alarm was acknowledged."""


def route(change: Change, reason: str = "", delay_ms: int = 0, who: str = "") -> None:
    """Take the action off its worker, and send it where its record says that it belongs."""
    record = change.record
    due_ms = change.now_ms + delay_ms
    if record.open_step:
        change.park(State.RECONCILING, due_ms, reason, who)
    elif record.stop and (not record.applied or out_of_attempts(change)):
        end(change, record.stop.state, record.stop.reason)
    elif out_of_attempts(change):
        _give_up(change, reason)
    else:
        # A stopped action with applied effects is replayed too: it may need no further send.
        change.park(State.PENDING, max(due_ms, record.not_before_ms), reason, who)


def _give_up(change: Change, reason: str) -> None:
    """Our own failure is no outcome, so it does not use up a high-consequence key (R19)."""
    record = change.record
    if not record.high_consequence:
        end(change, State.FAILED, f"gave up after {record.failures} attempts: {reason}")
        return
    void_release(change, "the action stalled")
    change.park(State.STALLED, None, f"{record.failures} attempts failed: {reason}")
    change.announce()


def out_of_attempts(change: Change) -> bool:
    record = change.record
    if record.type == NOTICE:  # It is tried until it is too old.
        return False
    if record.failures >= suspects.ALONE and suspects.has_crashed_alone(record):
        return True
    return record.failures >= change.policy.max_attempts


def stop(change: Change, state: State, reason: str, who: str = "") -> None:
    """Forbid any further intent, and end the action as soon as that is true to the facts."""
    record = change.record
    if record.terminal or record.stop:
        change.note_repeat("stop_ignored", who, asked=state.value)
        return
    mark_stopped(change, state, reason, who)
    cannot_replay = record.diverged or record.state is State.STALLED
    if cannot_replay and not record.open_step:
        end(change, state, reason)
        return
    may_have_effects = bool(record.open_step or record.applied)
    if may_have_effects and record.state in _BEING_SETTLED:
        # A worker, a lookup or an operator is still settling what was sent. It finds the stop
        # next, and then ends the action as the facts are.
        return
    route(change, reason)


_BEING_SETTLED = (State.RUNNING, State.RECONCILING, State.UNKNOWN)


def mark_stopped(change: Change, state: State, reason: str, who: str = "") -> None:
    change.record.stop = Stop(state, clip(reason))
    change.note("stop", who, asked=state.value, reason=clip(reason))
    void_release(change, f"the action is to be {state}")


def notice_expiry(change: Change) -> None:
    record = change.record
    if 0 < lapses_at(record) <= change.now_ms:
        overdue = 0 < record.expires_ms <= change.now_ms
        reason = "its expiry time passed" if overdue else "its approval lapsed"
        mark_stopped(change, State.EXPIRED, reason)


def end_if_stopped(change: Change) -> bool:
    """For a handler that wants to go further: if it may not, end as soon as nothing is open."""
    notice_expiry(change)
    record = change.record
    if record.stop is None:
        return False
    if record.open_step:
        route(change, record.stop.reason)
    else:
        end(change, record.stop.state, record.stop.reason)
    return True


def void_release(change: Change, reason: str) -> None:
    record = change.record
    if record.release:
        change.note("release_voided", release=record.release.number, reason=reason)
        record.release = None


def end(change: Change, state: State, reason: str = "", who: str = "") -> None:
    record = change.record
    unsettled = record.open_step is not None
    assert state is State.UNVERIFIABLE or not unsettled, "no action ends with an open effect"
    void_release(change, "the action ended")
    change.move(state, reason, who)
    # What may yet turn out to have been delivered must not be refunded.
    if state is not State.SUCCEEDED and not unsettled:
        for step in record.applied:
            if step.terms.undo:
                _compensate(change, step)
    record.payload, record.remembered, record.quarantine, record.wait = b"", {}, None, None
    later.begin(change)
    change.drop_lease()
    change.announce()
    if record.kind != "action" and state is not State.SUCCEEDED:
        change.alarm(f"{record.kind}_failed", reason)


def _compensate(change: Change, step: Step) -> None:
    parent = change.record
    child = Change(compensation_id(parent.id, step.name), None, change.now_ms, change.policy)
    child.after = child.record = Record(
        id=child.id,
        kind="compensation",
        type=parent.type + UNDO_SUFFIX,
        key=f"{parent.id}/{step.name}",
        scope=parent.scope,
        lane=parent.lane,
        created_ms=change.now_ms,
        since_ms=change.now_ms,
        due_ms=change.now_ms,
        payload=b"[%b,%b]" % (step.request, step.result),
        conceal=parent.conceal,
        traceparent=parent.traceparent,
        correlation=parent.correlation,
        target=step.effect,
        origin=step.origin,
        links=(("compensates", parent.id),),
    )
    child.note("admitted", compensates=parent.id, step=step.name)
    change.children += (child,)
    change.link("compensation", child.id)


def retire(change: Change) -> bool:
    """Drop a record whose retention has passed, leaving a tombstone where a repeat would hurt."""
    record = change.after
    if record is None or record.tombstone or not record.terminal:
        return False
    # An event that is dated ahead is not too old until `retention` after that date. If the date
    # has still not come, the event's clock was wrong, and only a tombstone stops its repeat.
    never_too_old = record.dated_ms > change.now_ms
    counted_from_ms = record.since_ms if never_too_old else max(record.since_ms, record.dated_ms)
    kept_until_ms = counted_from_ms + change.policy.retention_ms
    if any(step.needs_late_lookup for step in record.steps):  # The last one is due at that time.
        kept_until_ms += change.policy.reconcile_budget_ms
    if record.told:
        kept_until_ms = max(kept_until_ms, history_of(record)[-1].at_ms + _LAST_NOTICE_MS)
    if record.alarms or later.owes_a_lookup(record) or change.now_ms < kept_until_ms:
        return False
    permanent = record.high_consequence or never_too_old or not record.fingerprint
    change.retire = "tombstone" if permanent else "delete"
    return True
