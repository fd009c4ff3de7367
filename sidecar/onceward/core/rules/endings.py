"""Where an action goes next, how it is stopped, and how it ends (R8, R9, R15).

Two kinds of lookup can follow the ending. A send that was written off is looked for at doubling
intervals until the retention ends, in case it lands late (R3). A sample is looked up until it
shows (R18).
"""

from msgspec.structs import replace

from onceward.core.change import Change, clip, lapses_at
from onceward.core.history import history_of
from onceward.core.identity import compensation_id
from onceward.core.record import NOTICE, UNDO_SUFFIX, Fence, Record, Step, Stop
from onceward.core.rules import samples, suspects
from onceward.core.states import State

_LAST_NOTICE_MS = 3_600_000
"""The time that a notice has to say that an old alarm was acknowledged."""
_FIRST_TRIES = 5
"""How often the first late lookup is tried before erasure and retention go on without it."""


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
    """A high-consequence action stalls instead of failing, so it can still be retried (R19)."""
    record = change.record
    attempts = f"{record.failures} attempt{'s' * (record.failures != 1)}"
    if not record.high_consequence:
        end(change, State.FAILED, f"gave up after {attempts}: {reason}")
        return
    void_release(change, "the action stalled")
    change.park(State.STALLED, None, f"{attempts} failed: {reason}")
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


def stop_if_expired(change: Change) -> None:
    record = change.record
    if 0 < lapses_at(record) <= change.now_ms:
        overdue = 0 < record.expires_ms <= change.now_ms
        reason = "its expiry time passed" if overdue else "its approval lapsed"
        mark_stopped(change, State.EXPIRED, reason)


def end_if_stopped(change: Change) -> bool:
    """For a handler that wants to go further: if it may not, end as soon as nothing is open."""
    stop_if_expired(change)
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
    _begin_lookups(change)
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
        payload=b"[%b,%b]" % (step.request, step.result) if step.result else b"[%b]" % step.request,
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
    if record.alarms or owes_a_lookup(record) or change.now_ms < kept_until_ms:
        return False
    permanent = leaves_tombstone(record, change.now_ms)
    change.retire = "tombstone" if permanent else "delete"
    return True


def leaves_tombstone(record: Record, now_ms: int) -> bool:
    return record.high_consequence or record.dated_ms > now_ms or not record.fingerprint


def first_late_lookup_at(record: Record, step: Step) -> int:
    return record.since_ms + step.terms.timeout_ms + step.terms.settle_ms


def _is_owed(record: Record, step: Step) -> bool:
    unanswered = step.looked_at_ms <= record.since_ms and step.lookups < _FIRST_TRIES
    return unanswered and step.needs_late_lookup


def owes_a_lookup(record: Record) -> bool:
    """Erasure and retention wait for the first late lookup."""
    return any(_is_owed(record, step) for step in record.steps)


def _begin_lookups(change: Change) -> None:
    """Plan the lookups after the ending. A step keeps its request only for those."""
    record = change.record
    for step in record.steps:
        if step.needs_late_lookup or step.sample:
            sample = None if samples.is_undone(record, step) else step.sample
            change.put(replace(step, lookups=0, sample=sample))
    _schedule_lookups(change)


def finish_lookups(change: Change, fence: Fence) -> None:
    record = change.require_lease(fence)
    is_last = change.now_ms >= record.since_ms + change.policy.retention_ms
    for step in record.steps:
        landed = step.matches >= min(2, len(step.sends))
        if step.needs_late_lookup and (is_last or landed) and not _is_owed(record, step):
            if step.last_error:
                change.note("audit_abandoned", step=step.name, error=step.last_error)
            change.put(replace(step, late_lookup_done=True))
    _schedule_lookups(change)
    change.drop_lease()


def cancel_lookups(record: Record) -> None:
    record.due_ms = None
    record.steps = tuple(
        replace(it, request=b"", origin="", late_lookup_done=True, sample=None)
        for it in record.steps
    )


def _schedule_lookups(change: Change) -> None:
    record, steps, times = change.record, [], []
    for step in record.steps:
        keeps = step.needs_late_lookup
        if keeps:
            times.append(_next_late_lookup(change, step))
        if sample := step.sample:
            due_ms = samples.next_look(change.policy, step, sample, change.now_ms)
            times += [due_ms] if due_ms else []
            # One that has never shown speaks against its lookup for as long as it is the newest.
            keeps |= bool(due_ms or sample.is_missing)
        steps.append(step if keeps else replace(step, request=b"", origin=""))
    record.steps, record.due_ms = tuple(steps), min(times) if times else None


def _next_late_lookup(change: Change, step: Step) -> int:
    record, now_ms, first_ms = (
        change.record,
        change.now_ms,
        first_late_lookup_at(change.record, step),
    )
    if _is_owed(record, step):
        return now_ms + change.policy.backoff(record.id, step.lookups) if step.lookups else first_ms
    waited_ms = max(now_ms, first_ms) - record.since_ms
    return record.since_ms + min(2 * waited_ms, change.policy.retention_ms)
