"""Reading the provider: to settle an open effect, to catch a late send, and for samples."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from onceward.core.change import Change
from onceward.core.identity import external_key
from onceward.core.record import NOT_STORED, Record, Send, Step
from onceward.core.rules import endings, reconciliation, samples, sends
from onceward.core.rules.samples import Control
from onceward.plugins.effects import Effect
from onceward.plugins.receivers import Report
from onceward.runtime import calls
from onceward.runtime.engine import Engine, Lease
from onceward.runtime.program import Program
from onceward.runtime.sampler import Sampler
from onceward.runtime.sending import misfit, result_bytes
from onceward.secrets import describe, scrub

_OUTCOMES = ("applied", "not_applied", "rejected", "accepted")


class Reconciler:
    """Reads the provider for one leased action."""

    def __init__(self, engine: Engine, sampler: Sampler, lease: Lease, program: Program) -> None:
        self._engine = engine
        self._sampler = sampler
        self._lease = lease
        self._program = program

    async def reconcile(self) -> None:
        engine, lease, step = self._engine, self._lease, self._lease.record.open_step
        name, effect = (step.name, self._program.effect_of(step)) if step else ("", None)
        terms = effect._terms if effect else None
        if step and effect and effect._poll and (send := _due_for_a_poll(engine, step, effect)):
            answer, error = await _poll(engine, lease.record, step, send, effect)
            lease.commit_eventually(
                partial(sends.take_poll, step_name=name, answer=answer, error=error)
            )
        elif step and effect and effect._lookup:
            lookup = await self._look_with_controls(step, effect)

            def take(change: Change) -> None:
                reconciliation.adopt_terms(change, name, effect._terms)
                sends.take_lookup(change, name, lookup)

            lease.commit_eventually(take)
            if lookup.matches and (late := samples.found_late(lease.record, step)):
                await self._sampler.observe(*late)
        await lease.commit(lambda change: reconciliation.plan(change, lease.fence, name, terms))

    async def _look_with_controls(self, step: Step, effect: Effect[Any, Any]) -> sends.Lookup:
        """Controls are tried only once "no match" could count (R18)."""
        engine, sampler, record = self._engine, self._sampler, self._lease.record
        look = partial(_look, engine, record, step, effect)
        if not effect._terms.proves_absence:
            return await look()
        lag_ms = max(step.lag_ms, await sampler.bound_ms(record, step))
        step = replace(step, terms=reconciliation.safest(step.terms, effect._terms), lag_ms=lag_ms)
        quiet_ms = reconciliation.absence_is_proof_at(engine.policy, step)
        if engine.clock.latest_ms() < quiet_ms:
            return replace(await look(), lag_ms=lag_ms)

        choices = await sampler.choices(record, step)
        if choices[-1].latest and not step.asked:
            await sampler.ask_for_controls(record, step)
            answered_ms = engine.clock.latest_ms() + engine.policy.backoff_ms
            lag_ms = max(lag_ms, step.terms.settle_ms) + max(answered_ms - quiet_ms, 0)
            return replace(await look(), lag_ms=lag_ms, asked=True)
        newer = [await self._first_shown(it.newer, effect) for it in choices if it.newer]
        lookup = await look()
        if lookup.matches or lookup.error:
            return lookup
        if not all(newer) or not all(
            [await self._first_shown(it.older, effect) for it in choices if it.older]
        ):
            await sampler.ask_for_controls(record, step)
            return replace(lookup, error=samples.NO_CONTROL_SHOWN)
        for control in filter(None, [*newer, *[it for choice in choices for it in choice.latest]]):
            lag_ms = max(lag_ms, samples.lag_for(engine.policy, step, control, sampler.started_ms))
        return replace(lookup, lag_ms=lag_ms, controlled=True)

    async def _first_shown(self, some: list[Control], effect: Effect[Any, Any]) -> Control | None:
        for control in some:
            if lookup := await self._look_at_sample(control, effect, needed=True):
                # One that has been deleted is no news, as long as another shows.
                if lookup.matches or not control.sample.shown_ms or control is some[-1]:
                    control = await self._sampler.take(control, lookup)
                if lookup.matches:
                    return control
        return None

    async def _look_at_sample(
        self, it: Control, effect: Effect[Any, Any] | None, *, needed: bool
    ) -> sends.Lookup | None:
        holder = "{}/lookup/{}/{}".format(self._lease.id, *self._lease.fence)
        async with self._sampler.permit(it, holder, needed=needed) as granted:
            return await _look(self._engine, it.record, it.step, effect) if granted else None

    async def look_after_the_ending(self) -> None:
        engine, lease, record = self._engine, self._lease, self._lease.record
        for step in record.steps:
            effect, now_ms = self._program.effect_of(step), engine.clock.latest_ms()
            lookup, sample = None, step.sample
            if step.needs_late_lookup and now_ms >= endings.first_late_lookup_at(record, step):
                lookup = await _look(engine, record, step, effect)
                await lease.commit(partial(sends.take_lookup, step_name=step.name, lookup=lookup))
            if sample and not sample.shown_ms:
                it = Control(record, step, sample)
                # A script that runs seldom comes to a sample only after its time.
                in_time = now_ms < samples.kept_until(engine.policy, step, sample)
                if not lookup and (in_time or not sample.missed):
                    lookup = await self._look_at_sample(it, effect, needed=False)
                if lookup:
                    await self._sampler.take(it, lookup)
        await lease.commit(lambda change: endings.finish_lookups(change, lease.fence))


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
                effect._poll, key, send.reference, timeout_ms=effect._read_timeout_ms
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
    if problem and step.open:  # The handler could not go on, and a later lookup may do better.
        return sends.Lookup(began_ms, error=f"there is a match, but {problem}")
    return sends.Lookup(began_ms, len(matches), NOT_STORED if problem else result)


async def look_up(effect: Effect[Any, Any], key: str, request: bytes) -> list[Any]:
    """Run an effect's lookup for a stored request."""
    if effect._lookup is None:
        raise LookupError(f"the effect {effect.name!r} has no lookup")
    arguments = effect._arguments(request)
    matches = await calls.read(effect._lookup, key, *arguments, timeout_ms=effect._read_timeout_ms)
    if not isinstance(matches, list | tuple):  # A forgotten `return` must not read as "no match".
        raise TypeError(f"a lookup returns a list of matches, not {type(matches).__name__}")
    for match in matches:  # An error's body or a sign-in page must not read as "applied".
        if wrong := misfit(effect, match, result_bytes(effect, match)[0]):
            raise TypeError(f"a match {wrong}")
    return list(matches)
