"""Lookups after an action has ended: for a send that lands late (R3), and for a sample (R18).

A send that was written off is looked for at doubling intervals, until the retention ends.
"""

from msgspec.structs import replace

from onceward.core.change import Change
from onceward.core.record import Fence, Record, Step
from onceward.core.rules import controls

_FIRST_TRIES = 5


def first_at(record: Record, step: Step) -> int:
    return record.since_ms + step.terms.timeout_ms + step.terms.settle_ms


def _is_owed(record: Record, step: Step) -> bool:
    unanswered = step.looked_at_ms <= record.since_ms and step.lookups < _FIRST_TRIES
    return unanswered and step.needs_late_lookup


def owes_a_lookup(record: Record) -> bool:
    """Erasure and retention wait for the first late lookup."""
    return any(_is_owed(record, step) for step in record.steps)


def begin(change: Change) -> None:
    """At the ending. A step keeps its request only while a lookup needs it."""
    record = change.record
    for step in record.steps:
        if step.needs_late_lookup or step.sample:
            sample = None if controls.is_undone(record, step) else step.sample
            change.put(replace(step, lookups=0, sample=sample))
    _schedule(change)


def finish(change: Change, fence: Fence) -> None:
    record = change.require_lease(fence)
    is_last = change.now_ms >= record.since_ms + change.policy.retention_ms
    for step in record.steps:
        landed = step.matches >= min(2, len(step.sends))
        if step.needs_late_lookup and (is_last or landed) and not _is_owed(record, step):
            if step.last_error:
                change.note("audit_abandoned", step=step.name, error=step.last_error)
            change.put(replace(step, late_lookup_done=True))
    _schedule(change)
    change.drop_lease()


def cancel(record: Record) -> None:
    record.due_ms = None
    record.steps = tuple(
        replace(it, request=b"", origin="", late_lookup_done=True, sample=None)
        for it in record.steps
    )


def _schedule(change: Change) -> None:
    record, steps, times = change.record, [], []
    for step in record.steps:
        keeps = step.needs_late_lookup
        if keeps:
            times.append(_next_late_lookup(change, step))
        if sample := step.sample:
            due_ms = controls.next_look(change.policy, step, sample, change.now_ms)
            times += [due_ms] if due_ms else []
            # One that has never shown speaks against its lookup for as long as it is the newest.
            keeps |= bool(due_ms or sample.is_missing)
        steps.append(step if keeps else replace(step, request=b"", origin=""))
    record.steps, record.due_ms = tuple(steps), min(times) if times else None


def _next_late_lookup(change: Change, step: Step) -> int:
    record, now_ms, first_ms = change.record, change.now_ms, first_at(change.record, step)
    if _is_owed(record, step):
        return now_ms + change.policy.backoff(record.id, step.lookups) if step.lookups else first_ms
    waited_ms = max(now_ms, first_ms) - record.since_ms
    return record.since_ms + min(2 * waited_ms, change.policy.retention_ms)
