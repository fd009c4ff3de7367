"""What to do about an open effect: read, resend, wait or give up (R3, R4, R5)."""

from msgspec.structs import replace

from onceward.core.change import Change, Policy
from onceward.core.record import Fence, SendStatus, Step, Terms
from onceward.core.rules import endings, samples
from onceward.core.states import State


def safest(then: Terms, now: Terms) -> Terms:
    """A deploy may add a lookup to an open effect. It cannot promise more about a past send."""
    return replace(
        now,
        settle_ms=max(then.settle_ms, now.settle_ms),
        key_window_ms=min(then.key_window_ms, now.key_window_ms),
        callback_within_ms=max(then.callback_within_ms, now.callback_within_ms),
    )


def adopt_terms(change: Change, step_name: str, terms: Terms) -> None:
    if step := change.record.step(step_name):
        _adopt(change, step, terms)


def _adopt(change: Change, step: Step, terms: Terms) -> Step:
    step = replace(step, terms=safest(step.terms, terms))
    change.put(step)
    return step


def absence_is_proof_at(policy: Policy, step: Step) -> int:
    """From when finding nothing proves that nothing was applied.

    A send whose reply was lost may have been accepted, so any open one gets `callback_within`.
    Skew counts twice: the clocks that timed the send and the reading may be off in opposite ways.
    Work that is still running has no such time, so this is then when an operator takes over.
    """
    terms = step.terms
    last_ms = max(
        send.deadline_ms + (terms.callback_within_ms if send.open else 0) for send in step.sends
    )
    if step.running:
        last_ms += policy.reconcile_budget_ms
    return last_ms + max(terms.settle_ms, step.lag_ms) + 2 * policy.max_skew_ms


def poll_at(step: Step) -> int | None:
    """A poll leaves the provider its `settle` in which to finish, and to call back."""
    return step.polled.deadline_ms + step.terms.settle_ms if step.polled else None


def may_resend(change: Change, step: Step, delay_ms: int = 0) -> bool:
    """Whether the provider would still recognise the key when the send lands (R4)."""
    record, terms = change.record, step.terms
    lands_ms = change.now_ms + delay_ms + terms.timeout_ms + terms.settle_ms
    return (
        terms.key_window_ms > 0
        and lands_ms + 2 * change.policy.max_skew_ms <= step.sends[0].at_ms + terms.key_window_ms
        and step.rejection is None
        and not (step.charge and step.charge.was_given_back)
        and not (step.running or step.polled)
        and not (record.stop or step.void or endings.out_of_attempts(change))
        and not (record.quarantine and terms.lookup)  # Reading beats waiting for a release.
        and step.sends[-1].status is not SendStatus.ACCEPTED
    )


def plan(change: Change, fence: Fence, step_name: str, terms: Terms | None) -> None:
    """Decide, after any lookup, what comes next. `terms` is None if the effect is gone."""
    record = change.require_lease(fence)
    step = record.open_step
    if step is None:
        settled = record.step(step_name)
        if settled and not settled.matches:  # This may be the last attempt, so its cause is kept.
            go_on(change, f"the provider does not have it, after {record.reason}")
        else:
            go_on(change, "a lookup settled its effect")
        return
    if step.name != step_name:
        endings.route(change, record.reason)
        return
    if terms is None:
        _give_up(change, missing(step))
        return
    step = _adopt(change, step, terms)

    delay_ms = change.policy.backoff(record.id, record.failures)
    if not may_resend(change, step, delay_ms):
        delay_ms = 0
    if may_resend(change, step, delay_ms):
        reason = "the provider deduplicates by key, so it is sent again"
        change.park(State.PENDING, change.now_ms + delay_ms, reason)
        change.announce()
    elif due_ms := _next_look(change, step):
        change.park(State.RECONCILING, due_ms, record.reason)
    else:
        _give_up(change, _why_unknown(change, step))


def missing(step: Step) -> str:
    where = f" of the module {step.origin.partition(':')[0]}" if step.origin else ""
    return f"the handler no longer has the effect {step.effect!r}{where}"


def _next_look(change: Change, step: Step) -> int | None:
    now_ms, terms, last = change.now_ms, step.terms, step.sends[-1]
    quiet_ms = absence_is_proof_at(change.policy, step)
    retry_ms = now_ms + change.policy.backoff(change.id, step.lookups)
    budget_ms = max(quiet_ms, step.rechecked_ms) + change.policy.reconcile_budget_ms
    times = []
    if poll_ms := poll_at(step):
        times.append(poll_ms if now_ms < poll_ms else min(retry_ms, budget_ms))
    if terms.lookup and step.looked_at_ms < quiet_ms:
        times.append(min(retry_ms, quiet_ms if now_ms < quiet_ms else budget_ms))
        if not step.last_error and quiet_ms <= now_ms < budget_ms:  # It only began too early.
            times.append(now_ms + change.policy.backoff(change.id, 1))
    if terms.callback_within_ms:
        times.append(last.deadline_ms + terms.callback_within_ms)
    if step.running and terms.key_window_ms:  # It can be sent again once that work has ended.
        times.append(quiet_ms)
    if last.status is SendStatus.LOST:  # Its worker may only be slow, and yet report.
        times.append(last.deadline_ms)
    return min((time for time in times if time > now_ms), default=None)


def _why_unknown(change: Change, step: Step) -> str:
    terms = step.terms
    if step.running:
        return "the effect, or a task or a thread of it, was not seen to end, and may yet send"
    if step.polled:
        return f"no poll gave an outcome in time: {step.last_error or 'it is still under way'}"
    if terms.lookup and step.looked_at_ms >= absence_is_proof_at(change.policy, step):
        return "the lookup found nothing, which proves nothing at this provider"
    if step.last_error == samples.NO_CONTROL_SHOWN:
        return samples.NO_CONTROL_SHOWN
    if terms.lookup:
        return f"no lookup gave an answer in time: {step.last_error}"
    if terms.callback_within_ms:
        return "no callback came in time"
    if terms.key_window_ms:
        return "it may not be sent again, and the provider has no lookup"
    if (cause := change.record.reason).startswith(f"{step.name}: "):
        return f"there was no clear reply, and the provider has no lookup ({cause})"
    return "the reply was lost, and the provider has no lookup"


def _give_up(change: Change, reason: str) -> None:
    change.park(State.UNKNOWN, None, reason)
    change.announce()


def go_on(change: Change, reason: str, who: str = "") -> None:
    """Republish an action whose effect was settled, for a replay or for another attempt."""
    record = change.record
    record.diverged = False
    endings.route(change, reason, who=who)
    if not (record.terminal or record.state is State.STALLED):  # Those announce themselves.
        change.announce()
