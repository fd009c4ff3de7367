"""Reading the provider: to settle an open effect, and once more to catch a late send (R3)."""

from functools import partial
from typing import Any

from onceward.core.change import Change
from onceward.core.identity import external_key
from onceward.core.record import Record, Step
from onceward.core.rules import evidence, reconciliation
from onceward.plugins.effects import Effect
from onceward.runtime import calls
from onceward.runtime.engine import Engine
from onceward.runtime.lease import Lease
from onceward.runtime.program import Program
from onceward.runtime.sending import misfit, result_bytes
from onceward.secrets import describe

MIN_LOOKUP_TIMEOUT_MS = 10_000


async def reconcile(engine: Engine, lease: Lease, program: Program) -> None:
    step = lease.record.open_step
    name, effect = (step.name, _effect_of(program, step)) if step else ("", None)
    terms = effect._terms if effect else None
    if step and effect and effect._lookup:
        lookup = await _look(engine, lease.record, step, effect)

        def take(change: Change) -> None:
            reconciliation.adopt_terms(change, name, effect._terms)
            evidence.take_lookup(change, name, lookup)

        lease.insist(take)
    await lease.commit(lambda change: reconciliation.plan(change, lease.fence, name, terms))


async def audit(engine: Engine, lease: Lease, program: Program) -> None:
    for step in lease.record.steps:
        if step.needs_audit:
            lookup = await _look(engine, lease.record, step, _effect_of(program, step))
            await lease.commit(partial(evidence.take_lookup, step_name=step.name, lookup=lookup))
    await lease.commit(lambda change: reconciliation.finish_audit(change, lease.fence))


def _effect_of(program: Program, step: Step) -> Effect[Any, Any] | None:
    effect = program.effect(step.effect)
    return effect if effect and effect.provider == step.provider else None


async def _look(
    engine: Engine, record: Record, step: Step, effect: Effect[Any, Any] | None
) -> evidence.Lookup:
    # The earlier of the two clocks, so that one that jumped ahead cannot make "no match" count.
    began_ms = min(engine.clock.now_ms(), engine.clock.wall_ms())
    key = external_key(record.id, step.name)
    try:
        if effect is None:
            raise LookupError(f"the handler no longer has the effect {step.effect!r}")
        with engine.observer.span("lookup", record, step=step.name, key=key):
            matches = await look_up(effect, key, step.request)
    except Exception as error:
        return evidence.Lookup(began_ms, error=describe(error))
    if not matches:
        return evidence.Lookup(began_ms)
    result, problem = result_bytes(effect, matches[0])
    if problem and step.open:  # The handler would go on with null in its place.
        return evidence.Lookup(began_ms, error=f"there is a match, but {problem}")
    return evidence.Lookup(began_ms, len(matches), result)


async def look_up(effect: Effect[Any, Any], key: str, request: bytes) -> list[Any]:
    """Run an effect's lookup for a stored request."""
    if effect._lookup is None:
        raise LookupError(f"the effect {effect.name!r} has no lookup")
    arguments = effect._arguments(effect._request.load(request))
    timeout_ms = max(effect._terms.timeout_ms, MIN_LOOKUP_TIMEOUT_MS)
    matches = await calls.read(effect._lookup, key, *arguments, timeout_ms=timeout_ms)
    if not isinstance(matches, list | tuple):  # A forgotten `return` must not read as "no match".
        raise TypeError(f"a lookup returns a list of matches, not {type(matches).__name__}")
    for match in matches:  # An error's body or a sign-in page must not read as "applied".
        if wrong := misfit(effect, match, result_bytes(effect, match)[0]):
            raise TypeError(f"a match {wrong}")
    return list(matches)
