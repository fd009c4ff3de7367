"""What an operator may decide (R5, R14). Every decision records who and why."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, clip
from onceward.core.history import history_of
from onceward.core.record import Record, SendStatus, Step
from onceward.core.rules import endings, evidence, gate, reconciliation
from onceward.core.states import State
from onceward.core.times import iso
from onceward.errors import BadInput

Finding = Literal["applied", "not_applied", "unverifiable", "recheck"]


class Decision(Struct, frozen=True):
    by: str
    why: str
    revision: int | None = None
    """The length of the history that was shown. If it has grown, the decision is refused."""


def require_author(decision: Decision) -> None:
    if not decision.by.strip() or not decision.why.strip():
        raise BadInput("refused", "say who decides this, and why")
    if len(decision.by) > 200:
        raise BadInput("too_large", "a name can have 200 characters")


def decide(change: Change, decision: Decision) -> Record:
    record = change.record
    require_author(decision)
    if decision.revision not in (None, record.entries):
        raise BadInput("conflict", "the action changed since it was read; look at it again")
    return record


def resolve(
    change: Change,
    decision: Decision,
    finding: Finding,
    *,
    result: bytes = b"null",
    send: int | None = None,
    step_name: str | None = None,
) -> None:
    """`step_name` is what the operator looked up, and `send` the last that they know of."""
    record = decide(change, decision)
    if record.state is State.STALLED and finding == "applied" and not record.open_step:
        _correct(change, decision, step_name, result)
        return
    allowed = record.state is State.UNKNOWN or (
        record.state is State.RECONCILING and finding != "unverifiable"
    )
    if not allowed:
        raise BadInput("refused", f"the action is {record.state}, so there is nothing to resolve")
    step = record.open_step
    corrects = step is None and finding == "applied" and record.diverged and bool(record.applied)
    if corrects:  # A result that the handler cannot read.
        step = next((it for it in record.applied if it.name == step_name), record.applied[-1])
    if step is None and finding in ("applied", "not_applied"):
        raise BadInput("refused", "no effect is open; recheck the action, or cancel it")
    if step and finding in ("applied", "not_applied"):
        _check_step(record, decision, step, step_name)
    if step and finding == "not_applied":
        _check_negative(change, step, send)

    detail: dict[str, object] = {"step": step.name} if step else {}
    if corrects:
        detail["corrects"] = True
    change.note("resolved", decision.by, finding=finding, why=clip(decision.why), **detail)
    if finding == "unverifiable":
        endings.end(change, State.UNVERIFIABLE, decision.why, decision.by)
        return
    if step and finding == "applied":
        evidence.apply(change, replace(step, result=result), result)
    elif step and finding == "not_applied":
        evidence.refute(change, step, [s for s in step.sends if s.open], SendStatus.ABSENT)
    elif step:
        change.put(replace(step, lookups=0, looked_at_ms=0, rechecked_ms=change.now_ms))
    reconciliation.go_on(change, f"{decision.by}: {finding.replace('_', ' ')}", decision.by)


def _correct(change: Change, decision: Decision, step_name: str | None, result: bytes) -> None:
    """Replace a result that an operator gave, and that may be what the handler fails on."""
    record = change.record
    given = [
        entry.detail["step"]
        for entry in history_of(record)
        if entry.what == "resolved" and entry.detail["finding"] == "applied"
    ]
    name = step_name or (given[-1] if given else "")
    step = record.step(name)
    if step is None or name not in given:
        raise BadInput(
            "refused",
            "the action is stalled, and only a result that an operator gave can be corrected; "
            "retry it, or cancel it",
        )
    why = clip(decision.why)
    change.note("resolved", decision.by, finding="applied", why=why, step=name, corrects=True)
    change.put(replace(step, result=result))
    _try_again(change, decision.by)


def retry(change: Change, decision: Decision) -> None:
    """Go on from the stored steps. An action that is already going on is left as it is."""
    record = change.record
    if record.state in (State.PENDING, State.RUNNING):
        require_author(decision)
        return
    if decide(change, decision).state is not State.STALLED:
        raise BadInput("refused", f"the action is {record.state}; only a stalled one is retried")
    change.note("retried", decision.by, why=clip(decision.why))
    _try_again(change, decision.by)


def _try_again(change: Change, by: str) -> None:
    change.record.failures = 0
    reconciliation.go_on(change, f"{by} retried it", by)


def _check_step(record: Record, decision: Decision, step: Step, named: str | None) -> None:
    """While the operator looked, evidence may have settled their step, and the next may be open."""
    if named not in (None, step.name):
        raise BadInput("conflict", f"the step to settle is {step.name!r}; look at the action again")
    if named is None and decision.revision is None and len(record.steps) > 1:
        raise BadInput("refused", "the action has several steps; name the one that you looked up")


def _check_negative(change: Change, step: Step, send: int | None) -> None:
    last = step.sends[-1].number
    if send != last:
        raise BadInput("refused", f"name the last send, which is number {last}")
    if not evidence.all_quiet(change, step, change.now_ms):
        until = iso(reconciliation.quiet_at(change.policy, step))
        raise BadInput(
            "refused",
            f"send {last} may still take effect until {until}; look at the provider after that",
        )


def cancel(change: Change, decision: Decision) -> None:
    record = decide(change, decision)
    if record.terminal:
        raise BadInput("refused", f"the action has already ended as {record.state}")
    endings.stop(change, State.CANCELED, decision.why, decision.by)


def override(change: Change, decision: Decision, dependencies: tuple[str, ...]) -> None:
    """Release one held send of this version without verification of the dependencies named."""
    record = decide(change, decision)
    if record.state is not State.QUARANTINED or record.quarantine is None:
        raise BadInput("refused", f"the action is {record.state}, so there is no hold to override")
    held = sorted({hold.dependency for hold in record.quarantine.holds})
    if sorted(set(dependencies)) != held:
        raise BadInput("refused", f"name exactly the dependencies that hold it: {', '.join(held)}")
    gate.override(change, decision.by, tuple(held), clip(decision.why))


def acknowledge(change: Change, decision: Decision) -> None:
    record = decide(change, decision)
    if not record.alarms:
        raise BadInput("refused", "the action has no alarm")
    change.note("acknowledged", decision.by, alarms=list(record.alarms), why=clip(decision.why))
    record.alarms = ()
