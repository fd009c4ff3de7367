"""Reading the provider: to settle an open effect, and once more to catch a late send (R3)."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from onceward.core.change import Change
from onceward.core.identity import external_key
from onceward.core.record import Record, Send, Step
from onceward.core.rules import reconciliation, sends
from onceward.plugins.effects import Effect
from onceward.plugins.receivers import Report
from onceward.runtime import calls
from onceward.runtime.engine import Engine, Lease
from onceward.runtime.program import Program
from onceward.runtime.sending import misfit, result_bytes
from onceward.secrets import describe, scrub

MIN_LOOKUP_TIMEOUT_MS = 10_000
_OUTCOMES = ("applied", "not_applied", "rejected", "accepted")


async def reconcile(engine: Engine, lease: Lease, program: Program) -> None:
    step = lease.record.open_step
    name, effect = (step.name, program.effect_of(step)) if step else ("", None)
    terms = effect._terms if effect else None
    if step and effect and effect._poll and (send := _due_for_a_poll(engine, step, effect)):
        answer, error = await _poll(engine, lease.record, step, send, effect)
        lease.commit_eventually(
            partial(sends.take_poll, step_name=name, answer=answer, error=error)
        )
    elif step and effect and effect._lookup:
        lookup = await _look(engine, lease.record, step, effect)

        def take(change: Change) -> None:
            reconciliation.adopt_terms(change, name, effect._terms)
            sends.take_lookup(change, name, lookup)

        lease.commit_eventually(take)
    await lease.commit(lambda change: reconciliation.plan(change, lease.fence, name, terms))


async def look_for_late_sends(engine: Engine, lease: Lease, program: Program) -> None:
    for step in lease.record.steps:
        if step.needs_late_lookup:
            lookup = await _look(engine, lease.record, step, program.effect_of(step))
            await lease.commit(partial(sends.take_lookup, step_name=step.name, lookup=lookup))
    await lease.commit(lambda change: reconciliation.finish_late_lookups(change, lease.fence))


def _due_for_a_poll(engine: Engine, step: Step, effect: Effect[Any, Any]) -> Send | None:
    step = replace(step, terms=reconciliation.safest(step.terms, effect._terms))
    due_ms = reconciliation.poll_at(step)
    return step.polled if due_ms and due_ms <= engine.clock.latest_ms() else None


async def _poll(
    engine: Engine, record: Record, step: Step, send: Send, effect: Effect[Any, Any]
) -> tuple[sends.Callback, str]:
    """The provider's answer, and the error if there was none."""
    assert effect._poll
    key = external_key(record.id, step.name)
    pending = sends.Callback(key, "accepted", send.number)
    try:
        with engine.observer.span("lookup", record, step=step.name, key=key):
            report = await calls.read(
                effect._poll, key, send.reference, timeout_ms=_timeout_ms(effect)
            )
        if report is None:
            return pending, ""
        if not (isinstance(report, Report) and report.key == key and report.outcome in _OUTCOMES):
            raise TypeError("a poll returns None, or a Report with its own key and a known outcome")
        result, problem = result_bytes(effect, report.result)
        if report.outcome == "applied" and (
            wrong := misfit(effect, report.result, result) or problem
        ):
            raise TypeError(f"the poll's result: {wrong}")
        reason = scrub(report.reason)
    except Exception as error:
        return pending, describe(error)
    return replace(pending, outcome=report.outcome, result=result, reason=reason), ""


def _timeout_ms(effect: Effect[Any, Any]) -> int:
    return max(effect._terms.timeout_ms, MIN_LOOKUP_TIMEOUT_MS)


async def _look(
    engine: Engine, record: Record, step: Step, effect: Effect[Any, Any] | None
) -> sends.Lookup:
    # The earlier of the two clocks, so that one that jumped ahead cannot make "no match" count.
    began_ms = min(engine.clock.now_ms(), engine.clock.wall_ms())
    key = external_key(record.id, step.name)
    try:
        if effect is None:
            raise LookupError(reconciliation.missing(step))
        with engine.observer.span("lookup", record, step=step.name, key=key):
            matches = await look_up(effect, key, step.request)
    except Exception as error:
        return sends.Lookup(began_ms, error=describe(error))
    if not matches:
        return sends.Lookup(began_ms)
    result, problem = result_bytes(effect, matches[0])
    if problem and step.open:  # The handler would go on with null in its place.
        return sends.Lookup(began_ms, error=f"there is a match, but {problem}")
    return sends.Lookup(began_ms, len(matches), result)


async def look_up(effect: Effect[Any, Any], key: str, request: bytes) -> list[Any]:
    """Run an effect's lookup for a stored request."""
    if effect._lookup is None:
        raise LookupError(f"the effect {effect.name!r} has no lookup")
    arguments = effect._arguments(effect._request.load(request))
    matches = await calls.read(effect._lookup, key, *arguments, timeout_ms=_timeout_ms(effect))
    if not isinstance(matches, list | tuple):  # A forgotten `return` must not read as "no match".
        raise TypeError(f"a lookup returns a list of matches, not {type(matches).__name__}")
    for match in matches:  # An error's body or a sign-in page must not read as "applied".
        if wrong := misfit(effect, match, result_bytes(effect, match)[0]):
            raise TypeError(f"a match {wrong}")
    return list(matches)
