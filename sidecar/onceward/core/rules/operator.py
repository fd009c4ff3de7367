"""What a person may decide about an action (R5, R14, R19). Every decision records who and why.

`COMMANDS` is the one table of them. Kafka, HTTP, the console and the command line only parse a
command and its `Decision`, and hand both to `Operations.decide`.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.change import Change, Policy, clip
from onceward.core.control import DECISION, take_once
from onceward.core.history import history_of
from onceward.core.identity import digest
from onceward.core.record import Record, SendStatus, Step
from onceward.core.rules import approvals, endings, gate, reconciliation, samples, sends
from onceward.core.rules.staleness import Subject, why_stale
from onceward.core.states import State
from onceward.core.text import iso
from onceward.errors import BadInput

Finding = Literal["applied", "not_applied", "unverifiable", "recheck"]


class Decision(Struct, frozen=True):
    by: str
    why: str
    revision: int | None = None
    """The length of the history that was shown. A later change that matters refuses it.

    With a revision, the same decision sent again counts once.
    """


class Command(Struct, frozen=True):
    pass


class Resolve(Command, frozen=True):
    finding: Finding
    result: bytes = b"null"
    send: int | None = None
    """The last one that the operator knows of."""
    step: str | None = None
    """The one that they looked up."""


class Listed(Command, frozen=True):
    """A provider's export lists so many objects of one effect. It cannot say that there is none."""

    step: str
    matches: int
    result: bytes = b"null"


class Answer(Command, frozen=True):
    approve: bool
    digest: str
    version: int | None = None


class Override(Command, frozen=True):
    """Release one held send of this version without verification of the dependencies named."""

    dependencies: tuple[str, ...]


class Retry(Command, frozen=True):
    """Go on from the stored steps. An action that is already going on is left as it is."""


class Cancel(Command, frozen=True):
    pass


class Acknowledge(Command, frozen=True):
    pass


def require_author(decision: Decision) -> None:
    if not decision.by.strip() or not decision.why.strip():
        raise BadInput("refused", "say who decides this, and why")
    if len(decision.by) > 200:
        raise BadInput("too_large", "a name can have 200 characters")


def decide(change: Change, decision: Decision, command: Command) -> None:
    """A person who names the same revision, reason and command again has decided once."""
    record, rule = change.record, COMMANDS[type(command)].rule
    if decision.revision is None:
        rule(change, decision, command)
    elif taken := take_once(record.signatures, digest(repr((decision, command)))[:24], DECISION):
        entries = record.entries
        rule(change, decision, command)
        if record.entries > entries:
            record.signatures = taken


def _current(change: Change, decision: Decision, subject: Subject = "action") -> Record:
    record = change.record
    require_author(decision)
    if reason := why_stale(record, decision.revision, subject, change.policy):
        raise BadInput("conflict", reason)
    return record


def _resolve(change: Change, decision: Decision, it: Resolve) -> None:
    record, finding = change.record, it.finding
    _current(change, decision, "absence" if finding == "not_applied" else "action")
    step = record.open_step
    corrects = step is None and finding == "applied"
    if record.state is State.STALLED:
        if not (corrects and step_meant(record, it.step)):
            raise BadInput(
                "refused",
                "the action is stalled, and only a result that an operator gave can be corrected; "
                "retry it, or cancel it",
            )
        record.failures = 0
    elif record.state is not State.UNKNOWN and (
        record.state is not State.RECONCILING or finding == "unverifiable"
    ):
        raise BadInput("refused", f"the action is {record.state}, so there is nothing to resolve")
    if corrects:
        step = step_meant(record, it.step)
    if step is None and finding in ("applied", "not_applied"):
        raise BadInput("refused", "no effect is open; recheck the action, or cancel it")
    if step and finding in ("applied", "not_applied"):
        _check_step(record, decision, step, it.step)
    if step and finding == "not_applied":
        _check_negative(change, step, it.send)

    detail: dict[str, object] = {"step": step.name} if step else {}
    if corrects:
        detail["corrects"] = True
    change.note("resolved", decision.by, finding=finding, why=clip(decision.why), **detail)
    if finding == "unverifiable":
        endings.end(change, State.UNVERIFIABLE, decision.why, decision.by)
        return
    if step and finding == "applied":
        sends.apply(change, replace(step, result=it.result), it.result)
    elif step and finding == "not_applied":
        sends.refute(change, step, [s for s in step.sends if s.open], SendStatus.ABSENT)
    elif step:
        change.put(replace(step, lookups=0, looked_at_ms=0, rechecked_ms=change.now_ms))
    reconciliation.go_on(change, f"{decision.by}: {finding.replace('_', ' ')}", decision.by)


def _listed(change: Change, decision: Decision, it: Listed) -> None:
    record = _current(change, decision)
    step = record.step(it.step)
    if step is None:
        raise BadInput("not_found", f"the action has no step {it.step!r}")
    if step.matches >= it.matches:
        return
    why = clip(decision.why)
    change.note(
        "resolved", decision.by, finding="applied", step=step.name, matches=it.matches, why=why
    )
    sends.apply(change, step, it.result, matches=it.matches)
    if step.open and record.state in (State.UNKNOWN, State.RECONCILING):
        reconciliation.go_on(change, "the provider's export lists its effect", decision.by)


def correctable(record: Record) -> list[Step]:
    """The applied steps whose result may be what stops the handler, and may be replaced."""
    if record.open_step or record.state is not State.STALLED:
        return record.applied if record.diverged and not record.open_step else []
    given = {
        entry.detail.get("step")
        for entry in history_of(record)
        if entry.what == "resolved" and entry.detail["finding"] == "applied"
    }
    return [step for step in record.applied if step.name in given]


def step_meant(record: Record, name: str | None) -> Step | None:
    """The step whose result the finding `applied` would set."""
    steps = correctable(record)
    last = record.open_step or (steps[-1] if steps else None)
    return next((step for step in steps if step.name == name), last)


def _retry(change: Change, decision: Decision, _: Retry) -> None:
    record = change.record
    if record.state in (State.PENDING, State.RUNNING):
        require_author(decision)
        return
    if _current(change, decision).state is not State.STALLED:
        raise BadInput("refused", f"the action is {record.state}; only a stalled one is retried")
    change.note("retried", decision.by, why=clip(decision.why))
    record.failures = 0
    reconciliation.go_on(change, f"{decision.by} retried it", decision.by)


def _answer(change: Change, decision: Decision, it: Answer) -> None:
    _current(change, decision)
    by, why = decision.by, decision.why
    approvals.answer(
        change, approve=it.approve, version=it.version, digest=it.digest, by=by, why=why
    )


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
    if reason := why_not_absent(change.record, step, change.policy, change.now_ms):
        raise BadInput("refused", reason)


def why_not_absent(record: Record, step: Step, policy: Policy, now_ms: int) -> str:
    """Why finding nothing at the provider proves nothing yet. Empty once it does."""
    last, quiet_ms = step.sends[-1], reconciliation.absence_is_proof_at(policy, step)
    if last.status is SendStatus.IN_FLIGHT or now_ms < quiet_ms:
        return (
            f"send {last.number} may still take effect until {iso(quiet_ms)}; "
            "look at the provider after that"
        )
    if record.state is State.RECONCILING and step.last_error == samples.NO_CONTROL_SHOWN:
        return (
            "the provider does not yet show other effects of that time either; "
            "look again if the action becomes unknown"
        )
    return ""


def _cancel(change: Change, decision: Decision, _: Cancel) -> None:
    record = _current(change, decision)
    if record.terminal:
        raise BadInput("refused", f"the action has already ended as {record.state}")
    endings.stop(change, State.CANCELED, decision.why, decision.by)


def _override(change: Change, decision: Decision, it: Override) -> None:
    record = _current(change, decision, "hold")
    if record.state is not State.QUARANTINED or record.quarantine is None:
        raise BadInput("refused", f"the action is {record.state}, so there is no hold to override")
    held = sorted({hold.dependency for hold in record.quarantine.holds})
    if sorted(set(it.dependencies)) != held:
        raise BadInput("refused", f"name exactly the dependencies that hold it: {', '.join(held)}")
    gate.override(change, decision.by, tuple(held), clip(decision.why))


def _acknowledge(change: Change, decision: Decision, _: Acknowledge) -> None:
    record = _current(change, decision, "alarm")
    if not record.alarms:
        raise BadInput("refused", "the action has no alarm")
    change.note("acknowledged", decision.by, alarms=list(record.alarms), why=clip(decision.why))
    record.alarms = ()


class Row(NamedTuple):
    permission: Literal["operate", "approve"]
    rule: Callable[[Change, Decision, Any], None]


COMMANDS: dict[type[Command], Row] = {
    Resolve: Row("operate", _resolve),
    Listed: Row("operate", _listed),
    Retry: Row("operate", _retry),
    Cancel: Row("operate", _cancel),
    Override: Row("operate", _override),
    Acknowledge: Row("operate", _acknowledge),
    Answer: Row("approve", _answer),
}
