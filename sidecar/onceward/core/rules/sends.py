"""The intent that goes before every send (R1, R4, R9)."""

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change
from onceward.core.record import Fence, Send, Step, Terms
from onceward.core.rules import endings, gate, reconciliation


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

    detail = {}
    if clearance or record.approvals or record.quarantine:
        release = gate.pass_through(change, intent.step, intent.effect, intent.request, clearance)
        if release is None:
            if (held := record.quarantine) and held.step == intent.step:
                record.quarantine = replace(held, origin=intent.origin)
            return None
        detail["release"] = release

    # The deadline is only as good as `now_ms`, so the store must agree with it.
    change.not_after_ms = change.now_ms + change.policy.max_skew_ms
    record.braked = 0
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
