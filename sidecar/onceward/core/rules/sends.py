"""The intent that goes before every send (R1, R4, R9), and the evidence that comes after it.

Evidence is what replies, lookups, polls and callbacks prove (R2, R3, R5, R7, R8). It needs no
lease: it is true whoever saw it, and however late. Taking the same evidence twice changes nothing.
"""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.identity import external_key
from onceward.core.record import DEFAULTS, Fence, Send, SendStatus, Step, Terms
from onceward.core.rules import endings, gate, reconciliation
from onceward.core.states import State
from onceward.errors import BadInput

_WORDS = {status: status.name.lower() for status in SendStatus}


class SendIntent(Struct, frozen=True, gc=False):
    step: str
    effect: str
    provider: str
    terms: Terms
    request: bytes
    origin: str = ""


def intend(
    change: Change, fence: Fence, intent: SendIntent, clearance: gate.Clearance | None
) -> Send | None:
    """Record the send that may now start, or end the attempt and return None."""
    record = change.require_lease(fence)
    if endings.end_if_stopped(change):
        return None
    step = record.step(intent.step)
    if step and (step.matches or (step.rejection is not None and not step.open)):
        endings.route(change, "evidence settled the step meanwhile")
        return None
    unsettled = record.open_step
    if unsettled and not (unsettled is step and reconciliation.may_resend(change, step)):
        endings.route(change, "an effect is open and may not be sent again")
        return None

    if clearance or record.approvals or record.quarantine:
        release = gate.pass_through(change, intent.step, intent.effect, intent.request, clearance)
        if release is None:
            if (held := record.quarantine) and held.step == intent.step:
                record.quarantine = replace(held, origin=intent.origin)
            return None
        return _record_intent(change, fence, intent, step, release=release)
    return _record_intent(change, fence, intent, step)


def intend_at_admission(change: Change, mark: Fence, intent: SendIntent, defaults: bytes) -> Send:
    """The intent of a new action that this commit leases, for a send that no gate or budget holds.

    The lease has no fence until it is stored, so the send has a `mark` that is no lease's fence.
    """
    assert change.lease == "take"
    if defaults:
        change.record.remembered = change.record.remembered | {DEFAULTS: defaults}
    return _record_intent(change, mark, intent, None)


def _record_intent(
    change: Change, fence: Fence, intent: SendIntent, step: Step | None, **detail: int
) -> Send:
    # The deadline is only as good as `now_ms`, so the store must agree with it.
    not_after_ms = change.now_ms + change.policy.max_skew_ms
    change.not_after_ms = min(change.not_after_ms or not_after_ms, not_after_ms)
    change.record.braked = 0
    earlier = step.sends if step else ()
    send = Send(len(earlier) + 1, fence, change.now_ms, change.now_ms + intent.terms.timeout_ms)
    sends = (*earlier, send)
    if step and step.open:
        terms = reconciliation.safest(step.terms, intent.terms)
        change.put(replace(step, terms=terms, sends=sends, lookups=0, origin=intent.origin))
    else:
        named = intent.step, intent.effect, intent.provider
        change.put(Step(*named, intent.terms, intent.request, sends, origin=intent.origin))
    change.note("intent", step=intent.step, send=send.number, **detail)
    return send


class Reply(Struct, frozen=True, gc=False):
    """How one send ended, as its worker saw it."""

    status: SendStatus
    result: bytes = b"null"
    reason: str = ""
    overran_ms: int = 0
    """If it ended after its deadline, as a thread may: when, at the latest."""
    retry_after_ms: int = 0
    running: bool = False
    """Work of the send goes on. `take_ending` is told when that is over."""
    reference: str = ""
    value: Any = None
    """The result as its effect's type reads it."""


class Lookup(Struct, frozen=True, gc=False):
    began_ms: int
    matches: int = 0
    result: bytes = b"null"
    error: str = ""
    lag_ms: int = 0
    """The lag that was observed of this lookup."""
    controlled: bool = False
    """It has shown every control that there is (R18)."""
    asked: bool = False


class Callback(Struct, frozen=True, gc=False):
    key: str
    outcome: Literal["applied", "not_applied", "rejected", "accepted"]
    send: int | None = None
    result: bytes = b"null"
    reason: str = ""
    reference: str = ""


def take_reply(fence: Fence, step_name: str, mark: Fence, reply: Reply, change: Change) -> None:
    """`fence` is the lease's and `mark` the send's. They differ for an intent at admission."""
    record = change.record
    step = record.step(step_name)
    send = step.send_of(mark) if step else None
    if step is None or send is None:
        return
    is_late = record.fence != fence
    overran = reply.overran_ms > send.deadline_ms
    if send.status is reply.status and not overran:
        return
    detail = {"reason": clip(reply.reason)} if reply.reason else {}
    if is_late:
        detail["late"] = "its worker had lost the lease"
    change.note("reply", step=step.name, send=send.number, outcome=_WORDS[reply.status], **detail)

    if reply.status is SendStatus.APPLIED:
        if not is_late:  # The handler goes on with this result, so a replay must too.
            step = replace(step, result=reply.result)
        apply(change, step, reply.result, send=send)
    elif reply.status in (SendStatus.REFUSED, SendStatus.REJECTED):
        refute(change, step, [send], reply.status, reply.reason)
    elif send.open or (
        (overran or reply.running) and send.status is SendStatus.ABSENT and not record.terminal
    ):
        deadline_ms = max(send.deadline_ms, reply.overran_ms)
        send = replace(send, status=reply.status, deadline_ms=deadline_ms, running=reply.running)
        change.put(_with(step, replace(send, reference=reply.reference or send.reference)))
    if is_late:
        _ask_for_a_look(change)


def take_ending(step_name: str, mark: Fence, at_ms: int, change: Change) -> None:
    """The work that a send left running had ended by this time, which is its real deadline."""
    step = change.record.step(step_name)
    send = step.send_of(mark) if step else None
    if step and send and send.running:
        deadline_ms = max(send.deadline_ms, at_ms)
        change.put(_with(step, replace(send, running=False, deadline_ms=deadline_ms)))
        change.note("work_ended", step=step.name, send=send.number)
        _ask_for_a_look(change)


def take_lookup(change: Change, step_name: str, lookup: Lookup) -> None:
    step = change.record.step(step_name)
    if step is None:
        return
    step = replace(step, lookups=step.lookups + 1, last_error=clip(lookup.error))
    step = replace(step, lag_ms=max(step.lag_ms, lookup.lag_ms), asked=step.asked or lookup.asked)
    if lookup.error:
        change.put(step)
        change.note_repeat("lookup", step=step.name, error=step.last_error)
        return
    began_ms = lookup.began_ms
    if (
        step.open
        and step.terms.proves_absence
        and not (lookup.controlled or change.record.terminal)
    ):
        began_ms = min(began_ms, reconciliation.absence_is_proof_at(change.policy, step) - 1)
    step = replace(step, looked_at_ms=began_ms)
    change.put(step)
    if lookup.matches:
        change.note("lookup", step=step.name, matches=lookup.matches)
        apply(change, step, lookup.result, matches=lookup.matches)
    elif lookup.controlled and _may_be_absent(step) and all_quiet(change, step, lookup.began_ms):
        change.note("lookup", step=step.name, matches=0, conclusive=True)
        refute(change, step, [send for send in step.sends if send.open], SendStatus.ABSENT)
    else:
        change.note_repeat("lookup", step=step.name, matches=0, conclusive=False)


def _may_be_absent(step: Step) -> bool:
    return step.open and step.terms.proves_absence and not (step.running or step.polled)


def all_quiet(change: Change, step: Step, at_ms: int) -> bool:
    in_flight = step.sends[-1].status is SendStatus.IN_FLIGHT
    return not in_flight and at_ms >= reconciliation.absence_is_proof_at(change.policy, step)


def take_poll(change: Change, step_name: str, answer: Callback, error: str = "") -> None:
    """The provider's word on one send, which was asked for by its reference."""
    step = change.record.step(step_name)
    if step is None or answer.send is None:
        return
    step = replace(step, lookups=step.lookups + 1, last_error=clip(error))
    change.put(step)
    note = change.note_repeat if answer.outcome == "accepted" else change.note
    told = {"error": step.last_error} if error else {"outcome": answer.outcome}
    note("poll", step=step.name, send=answer.send, **told)
    _take_outcome(change, step, step.sends[answer.send - 1], answer)


def take_callback(
    change: Change, callback: Callback, who: str, providers: tuple[str, ...] = ()
) -> None:
    """A sender that speaks for some `providers` can report on no other's effects."""
    record = change.record
    if record.tombstone:
        raise BadInput("too_old", f"the action of {callback.key} ended, and its retention passed")
    step = next((s for s in record.steps if external_key(record.id, s.name) == callback.key), None)
    if step is None or (providers and step.provider not in providers):
        raise BadInput("not_found", f"no effect has the external key {callback.key}")
    number = callback.send or (1 if len(step.sends) == 1 else None)
    if number is not None and not 1 <= number <= len(step.sends):
        raise BadInput("not_found", f"the effect {callback.key} has no send {number}")
    send = step.sends[number - 1] if number else None

    was_open = step.open
    counts = callback.outcome == "applied" or send is not None
    settles = was_open and counts and callback.outcome != "accepted"
    note = change.note if settles else change.note_repeat
    note("callback", who, step=step.name, send=number, outcome=callback.outcome, counts=counts)
    _take_outcome(change, step, send, callback)
    waiting = record.state in (State.RECONCILING, State.UNKNOWN)
    if waiting and was_open and record.open_step is None:
        reconciliation.go_on(change, "a callback settled its effect", who)
    elif waiting and was_open and not step.polled and record.open_step and record.open_step.polled:
        reconciliation.go_on(change, "a callback named the request, so it can be polled", who)
    elif not was_open:
        _ask_for_a_look(change)


def _take_outcome(change: Change, step: Step, send: Send | None, told: Callback) -> None:
    if told.outcome == "applied":
        apply(change, step, told.result, send=send)
    elif send is None:
        return
    elif told.outcome != "accepted":
        status = SendStatus.REJECTED if told.outcome == "rejected" else SendStatus.REFUSED
        refute(change, step, [send], status, told.reason or "the provider says so")
    elif send.open and told.reference:
        change.put(_with(step, replace(send, reference=told.reference)))


def apply(
    change: Change, step: Step, result: bytes, *, send: Send | None = None, matches: int = 1
) -> None:
    """The provider has it. That outweighs any refutation, but a contradiction is an alarm."""
    record, known = change.record, step.matches
    contradicts = not known and not step.open
    if send is not None:
        step = _with(step, replace(send, status=SendStatus.APPLIED))
        if len(step.sends) > 1 and not step.terms.key_window_ms:
            matches = sum(send.status is SendStatus.APPLIED for send in step.sends)
    if known:
        change.put(replace(step, matches=max(known, matches)))
    else:
        change.put(replace(step, matches=matches, result=result, void=False, rejection=None))
        record.failures = 0
    if contradicts:
        reason = "the provider applied an effect that was recorded as not applied"
        change.alarm("contradiction", reason, step=step.name)
    if matches > max(known, 1):
        reason = f"the provider holds {matches} objects under one key"
        change.alarm("duplicate", reason, step=step.name)


def refute(
    change: Change, step: Step, sends: list[Send], status: SendStatus, reason: str = ""
) -> None:
    """These sends, and no others, applied nothing (R2)."""
    for send in sends:
        if send.status is SendStatus.APPLIED or (step.matches and len(step.sends) == 1):
            why = "a send that was recorded as applied is said not to be"
            change.alarm("contradiction", why, step=step.name)
        elif send.open:
            step = _with(step, replace(send, status=status))
            if status is SendStatus.REJECTED and not step.matches:
                step = replace(step, rejection=clip(reason))
    if step.charge and not (step.open or step.matches):  # This gives it back to its budgets (R21).
        step = replace(step, charge=replace(step.charge, tickets=()))
    change.put(step)


def _ask_for_a_look(change: Change) -> None:
    """Have a worker with a lease act on what was learnt."""
    record = change.record
    reopened = record.state is State.STALLED and record.open_step
    if reopened or record.state in (State.RECONCILING, State.UNKNOWN):
        record.due_ms = change.now_ms


def _with(step: Step, send: Send) -> Step:
    sends = step.sends
    return replace(step, sends=(*sends[: send.number - 1], send, *sends[send.number :]))
