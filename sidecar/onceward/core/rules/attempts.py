"""How an attempt begins, what it replays and may keep, and how it finishes (R6, R7, R15)."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import MAX_CONTENT_BYTES, MAX_STEPS, Change
from onceward.core.identity import external_key
from onceward.core.record import DEFAULTS, Fence, Record, SendStatus, Step, Wait
from onceward.core.rules import endings, reconciliation, suspects, waits
from onceward.core.states import State

_CRASHED = "the sidecar died or froze while it ran nothing but"


class Duty(Enum):
    """What a worker is to do with a record that it has claimed."""

    NOTHING = auto()
    RUN = auto()
    RECONCILE = auto()
    REVIEW = auto()
    LATE_LOOKUP = auto()


class Brake(Struct, frozen=True):
    """A cause, outside the action, for not sending now."""

    cause: Literal["paused", "breaker", "limit", "skew", "draining", "budget"]
    provider: str
    reason: str
    wait: Wait | None = None
    """None where the cause lies in this sidecar, so that another can send, or soon passes."""


def begin(change: Change, fence: Fence, predecessor: Record | None = None) -> Duty:
    """`predecessor` is an action that this one supersedes, and whose effect may yet be applied."""
    record = change.require_lease(fence)
    duty = _choose_duty(change, predecessor)
    if duty in (Duty.NOTHING, Duty.RUN):
        return duty
    if record.unfinished_reads < suspects.IN_COMPANY + suspects.ALONE:
        record.unfinished_reads += 1
        return duty
    _stop_reading(change, duty)
    return Duty.NOTHING


def runs_alone(record: Record, duty: Duty) -> bool:
    """Whether the duty for which a record was claimed may be what keeps ending sidecars."""
    if duty in (Duty.RUN, Duty.REVIEW) and suspects.is_suspect(record.crashes):
        return True  # A review that passes goes straight on to the run.
    return duty is not Duty.NOTHING and suspects.is_suspect(record.unfinished_reads)


def _stop_reading(change: Change, duty: Duty) -> None:
    record = change.record
    if duty is Duty.REVIEW:
        record.crashes = max(record.crashes, suspects.IN_COMPANY + 1)
        record.failures = max(record.failures, suspects.ALONE)
        endings.route(change, f"{_CRASHED} its check or its verifier")
    elif duty is Duty.RECONCILE:
        change.park(State.UNKNOWN, None, f"{_CRASHED} its lookup")
        change.announce()
    else:
        for step in record.steps:
            if step.needs_late_lookup:
                change.note("audit_abandoned", step=step.name, error=f"{_CRASHED} its lookup")
        # Without these samples, "no match" would count again from a lookup that misses them (R18).
        missing = [it for it in record.steps if it.sample and it.sample.is_missing]
        endings.cancel_lookups(record)
        for step in missing:
            change.put(replace(step, late_lookup_done=True))
        change.drop_lease()


def _choose_duty(change: Change, predecessor: Record | None) -> Duty:
    record = change.record
    if record.terminal:
        return Duty.LATE_LOOKUP
    record.wait = None
    endings.stop_if_expired(change)
    if record.state is State.RUNNING:
        _take_over(change)
        return Duty.NOTHING

    step = record.open_step
    if record.state is State.UNKNOWN and (step or record.diverged):
        change.park(State.UNKNOWN, None, record.reason)
    elif step and (
        record.state in (State.RECONCILING, State.STALLED)
        or not reconciliation.may_resend(change, step)
    ):
        change.move(State.RECONCILING, record.reason)
        return Duty.RECONCILE
    elif record.state is State.STALLED:
        _stay_stalled(change)
    elif record.state in (State.UNKNOWN, State.RECONCILING):
        reconciliation.go_on(change, "late evidence settled its effect")
    elif record.stop and not (record.applied and record.state is State.PENDING):
        endings.route(change, record.stop.reason)
    elif record.state is State.QUARANTINED:
        assert record.quarantine
        record.quarantine = replace(record.quarantine, review_again=False)
        return Duty.REVIEW
    elif record.state is State.AWAITING_APPROVAL:
        change.park(record.state, None, record.reason)
    elif record.stamp.waiting:
        change.park(State.PENDING, change.now_ms, "an earlier action of its scope has not ended")
    elif record.not_before_ms > change.now_ms:
        change.park(State.PENDING, record.not_before_ms)
    elif predecessor and not record.stop:
        reason = f"the action {predecessor.id}, which it supersedes, has not been settled"
        wait = Wait("change", actions=((predecessor.id, waits.progress_of(predecessor)),))
        waits.join(change, State.PENDING, reason, wait)
    else:
        start(change)
        return Duty.RUN
    return Duty.NOTHING


def _stay_stalled(change: Change) -> None:
    """A stalled action is claimed only for its expiry, or after a recovery."""
    record = change.record
    if record.stop:
        endings.end(change, record.stop.state, record.stop.reason)
    else:
        change.park(State.STALLED, None, record.reason)


def start(change: Change) -> None:
    change.record.attempts += 1
    change.record.brake = ""
    change.move(State.RUNNING, attempt=change.record.attempts)


def _take_over(change: Change) -> None:
    """The last worker died or froze. Whatever it had in flight may have happened."""
    record, reason = change.record, "its worker lost the lease"
    record.crashes += 1
    if suspects.has_crashed_alone(record):
        record.failures, reason = record.failures + 1, f"{_CRASHED} this action"
    change.note("lease_lost", attempt=record.attempts, silent_ms=change.now_ms - record.since_ms)
    for step in record.steps:
        if step.sends[-1].status is SendStatus.IN_FLIGHT:
            change.put(_lose_last_send(step, change.now_ms))
    endings.route(change, reason)


def _lose_last_send(step: Step, now_ms: int) -> Step:
    send = step.sends[-1]
    deadline_ms = send.deadline_ms
    if step.terms.threaded:  # The thread may have outlived its timeout, up to this moment.
        deadline_ms = max(deadline_ms, now_ms + step.terms.timeout_ms)
    lost = replace(send, status=SendStatus.LOST, deadline_ms=deadline_ms)
    return replace(step, sends=(*step.sends[:-1], lost))


def succeed(change: Change, fence: Fence, result: bytes) -> None:
    record = change.require_lease(fence)
    if record.open_step:
        endings.route(change, "the handler returned while an effect was open")
    elif record.stop and not record.applied:
        endings.end(change, record.stop.state, record.stop.reason)
    else:
        record.result = result
        endings.end(change, State.SUCCEEDED)


def end_as_repeat(change: Change, fence: Fence, owner_id: str) -> None:
    """Another action has the key that the handler reads in this one, which has sent nothing."""
    change.require_lease(fence)
    change.link("repeats", owner_id)
    reason = f"it repeats the action {owner_id}, in which its handler reads the same key"
    endings.end(change, State.SUPERSEDED, reason)


def reject(change: Change, fence: Fence, reason: str) -> None:
    """The handler let `Rejected` out, so trying again is of no use."""
    if change.require_lease(fence).open_step:
        fail(change, fence, reason)
    else:
        endings.end(change, State.FAILED, reason)


def fail(
    change: Change, fence: Fence, reason: str, retry_after_ms: int = 0, probe: bool = False
) -> None:
    """The attempt ended early. An open effect is looked at without delay; the rest backs off.

    A `probe` of an open breaker was expected to fail, so it is not held against its action.
    """
    record = change.require_lease(fence)
    if not probe:
        record.failures, record.crashes = record.failures + 1, 0
    backoff_ms = 0 if record.open_step else change.policy.backoff(record.id, record.failures)
    endings.route(change, reason, max(backoff_ms, retry_after_ms))
    if record.state is State.PENDING:
        change.announce()


def postpone(change: Change, fence: Fence, brake: Brake) -> None:
    """Give the action back instead of sending. This spends no attempt."""
    record = change.require_lease(fence)
    if endings.end_if_stopped(change):
        return
    if not any(step.sends[-1].fence == fence for step in record.steps):
        record.attempts -= 1
    change.note_repeat("postponed", cause=brake.cause, provider=brake.provider)
    record.brake, record.braked = brake.provider, record.braked + 1
    if brake.wait:
        waits.join(change, State.PENDING, brake.reason, brake.wait)
    else:
        delay_ms = (
            0 if brake.cause == "draining" else change.policy.backoff(record.id, record.braked)
        )
        change.park(State.PENDING, change.now_ms + delay_ms, brake.reason)


def diverge(change: Change, fence: Fence, reason: str) -> None:
    record = change.require_lease(fence)
    if record.stop and not record.open_step:
        endings.end(change, record.stop.state, record.stop.reason)
        return
    record.diverged = True
    change.park(State.UNKNOWN, None, f"the replay diverged: {reason}")
    change.announce()


def remember(change: Change, fence: Fence, values: dict[str, bytes]) -> None:
    record = change.require_lease(fence)
    if DEFAULTS in values:
        record.remembered = record.remembered | {DEFAULTS: values[DEFAULTS]}
    new = [name for name in values if name not in record.remembered]
    if new:
        record.remembered = record.remembered | {name: values[name] for name in new}
        change.note("remembered", names=new)


class Diverged(Exception):
    """This run does not do what an earlier one did."""


def is_settled(known: Step, same_request: bool, same_effect: bool) -> bool:
    """Whether the handler is given a stored step's result or rejection, so that nothing is sent.

    The flags compare this run's call with that step.
    """
    if known.void:
        return False
    if not same_request:
        raise Diverged(f"the step {known.name!r} has another request now")
    if known.open and not same_effect:
        raise Diverged(reconciliation.missing(known))
    return bool(known.matches or (known.rejection is not None and not known.open))


def skipped(steps: tuple[Step, ...], performed: Collection[str]) -> str:
    """Why a replay that has come this far has diverged, or empty (R6)."""
    for step in steps:
        if step.name not in performed and not step.void:
            return f"the step {step.name!r} was skipped or renamed"
    return ""


def within_limit(raw: bytes, what: str, name: str) -> bytes:
    if len(raw) > jsonvalue.MAX_BYTES:
        raise ValueError(f"{what} {name!r} is larger than {jsonvalue.MAX_BYTES} bytes")
    return raw


def check_room(record: Record, name: str) -> None:
    if len(record.steps) >= MAX_STEPS:
        raise ValueError(f"an action can have {MAX_STEPS} steps")
    for step in record.steps:
        if external_key(record.id, step.name) == external_key(record.id, name):
            raise ValueError(f"the steps {step.name!r} and {name!r} share a key; rename one")


def check_size(record: Record, unsaved: Mapping[str, bytes], more: bytes) -> None:
    size = len(more)
    if record.remembered or unsaved:
        size += sum(map(len, {**record.remembered, **unsaved, DEFAULTS: b""}.values()))
    for step in record.steps:
        size += len(step.request) + len(step.result)
    if size > MAX_CONTENT_BYTES:
        raise ValueError(
            f"an action can keep {MAX_CONTENT_BYTES} bytes of requests, results and "
            "remembered values; split it into several actions"
        )
