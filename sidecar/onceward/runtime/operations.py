"""What agents, operators and providers can do to an action. Every way in calls these."""

import asyncio
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from onceward.core import breakers, incidents, indexes, jsonvalue, pauses
from onceward.core.change import Change
from onceward.core.control import CallbackData, IncidentData, take_once
from onceward.core.facts import encode_over
from onceward.core.identity import action_of, external_key, is_action_id
from onceward.core.reach import EVERYWHERE, Reach
from onceward.core.record import NOT_STORED, Record, RepairRequest, Step, Wait
from onceward.core.rules import endings, operator, reconciliation, sends, waits
from onceward.core.rules.operator import Command, Decision, Finding, Resolve
from onceward.core.rules.staleness import why_stale
from onceward.core.states import State
from onceward.errors import BadInput, NotRecorded, OncewardError, Unavailable, before_writing
from onceward.outline import Outline, shape_of
from onceward.plugins.catalog import Catalog
from onceward.runtime.committer import Rule
from onceward.runtime.engine import Engine, no_action
from onceward.runtime.keyrules import ActionType
from onceward.runtime.paging import load_each
from onceward.runtime.program import Program
from onceward.runtime.stops import name_cancel
from onceward.runtime.waker import wake_all

Signature = tuple[str, str]
"""(nonce, delivery) of the signed event that asks for an operation."""
_MAX_LISTED = 10
NO_LOOKUP = "its effect has no lookup, so a recheck can find nothing; look at the provider instead"


class Operations:
    """The caller has checked who may do what (R14). A refusal is a `BadInput`."""

    def __init__(self, engine: Engine, catalog: Catalog | None = None) -> None:
        """With `catalog`, a result must also pass its effect's own validators."""
        self._engine = engine
        self._catalog = catalog or Catalog()

    async def id_by_name(self, type: str, key: Any, scope: Any = None) -> str:
        """A name that no action can have is refused, since "not found" reads as "never sent"."""
        naming = await self._engine.key_rules.get(type)
        return await self._engine.locate(naming.of_key(self._engine.policy.namespace, key, scope))

    async def find(
        self, type: str, key: Any, scope: Any = None, reach: Reach = EVERYWHERE
    ) -> Record:
        reach.require_type(type)
        reach.require_scoped(naming := await self._engine.key_rules.get(type))
        scope = reach.only_scope if scope is None else scope
        names = naming.of_key(self._engine.policy.namespace, key, scope)
        if reach.has(type, names.current.scope):
            (record,) = await self._engine.records([await self._engine.locate(names)])
            if record and reach.owns(type, names, record):
                return as_named(record, type)
        raise no_action(names.current.id)

    async def cancel_by_name(
        self,
        type: str,
        key: Any,
        scope: Any,
        by: str,
        why: str,
        sent_ms: int | None = None,
        reach: Reach = EVERYWHERE,
    ) -> Record:
        """An agent's cancel. It is remembered if the action has not arrived."""
        stopping = await name_cancel(self._engine, type, key, scope, by, why, sent_ms, reach)
        return await stopping.submit()

    async def cancel_by_id(self, id: str, by: str, why: str) -> Record:
        """An agent's cancel. It cannot stop a repair or a compensation."""

        def rule(change: Change) -> None:
            if change.record.kind != "action":
                raise BadInput(
                    "unauthorized", f"only an operator can cancel a {change.record.kind}"
                )
            endings.stop(change, State.CANCELED, why or f"canceled by {by}", by)

        return await self._apply(id, rule)

    async def decide(
        self, id: str, decision: Decision, command: Command, signature: Signature | None = None
    ) -> Record:
        with before_writing():
            await self._check(id, decision, command)
        return await self._apply(id, lambda it: operator.decide(it, decision, command), signature)

    async def _check(self, id: str, decision: Decision, command: Command) -> None:
        """What a rule cannot judge, since it depends on the handlers that are deployed."""
        if isinstance(command, Resolve) and command.finding == "applied":
            record = await self._engine.record(id)
            # Otherwise another step may be open, and the rule has the better answer.
            current = not why_stale(record, decision.revision, "action", self._engine.policy)
            if current and (step := operator.step_meant(record, command.step)):
                pinned = await self.result_outline(record, step)
                self._require_fit(record, step, command.result, pinned)
                returns_nothing = pinned and pinned["type"] == "none"  # Since a later deploy.
                if (step.result, command.result) == (NOT_STORED, b"null") and not returns_nothing:
                    reason = f"give a result, since {step.name!r} returned one"
                    raise BadInput("invalid_payload", reason)
        elif isinstance(command, Resolve) and command.finding == "recheck":
            record, rules = await self._engine.record(id), self._engine.key_rules
            current = not why_stale(record, decision.revision, "action", self._engine.policy)
            is_open = current and record.state is State.UNKNOWN
            if is_open and not can_recheck(self._engine, await rules.types(), record):
                raise BadInput("refused", NO_LOOKUP)
        elif isinstance(command, operator.Listed):
            record = await self._engine.record(id)
            if (step := record.step(command.step)) and not (step.matches or record.terminal):
                self._require_fit(record, step, command.result)

    async def result_outline(self, record: Record, step: Step | None) -> Outline | None:
        """What the store says that the step's effect returns."""
        rules = self._engine.key_rules
        effect = step and rules.effect_of(await rules.types(), record, step)
        return effect.result if effect else None

    async def decide_each(
        self, decisions: Mapping[str, Decision], command: Command
    ) -> dict[str, OncewardError]:
        """Each action is its own decision. Returns, by id, the refusals that some of them met."""
        errors: dict[str, OncewardError] = {}

        async def one(id: str) -> None:
            try:
                await self.decide(id, decisions[id], command)
            except OncewardError as error:
                errors[id] = error

        await asyncio.gather(*map(one, decisions))
        if outages := [it for it in errors.values() if isinstance(it, Unavailable)]:
            unwritten = [it for it in outages if isinstance(it, NotRecorded)]
            if len(unwritten) == len(outages) and len(errors) == len(decisions):
                raise unwritten[0]
            raise Unavailable(unwritten[0].cause if unwritten else str(outages[0]))
        return errors

    async def cancel(self, id: str, decision: Decision) -> Record:
        return await self.decide(id, decision, operator.Cancel())

    async def retry(self, id: str, decision: Decision) -> Record:
        return await self.decide(id, decision, operator.Retry())

    async def resolve(self, id: str, decision: Decision, finding: Finding, **more: Any) -> Record:
        """For tests, which may recheck without a lookup to show that nothing else settles it."""
        command = resolution(finding, **more)
        if finding == "recheck":
            return await self._apply(id, lambda it: operator.decide(it, decision, command))
        return await self.decide(id, decision, command)

    async def report(
        self,
        callback: sends.Callback,
        by: str,
        *,
        provider: str = "",
        signature: Signature | None = None,
        any_result: bool = False,
    ) -> Record:
        """A provider's word on an effect. With `provider`, only on that provider's.

        `any_result` is for a sender that could not mend a result that was refused.
        """
        id = action_of(callback.key)
        if id is None:
            raise BadInput("not_found", "an external key is 32 lower-case hex digits")
        # An `@action` that names no provider has its type as one, and that may have been renamed.
        providers = self._engine.key_rules.synonyms(provider) if provider else ()
        if callback.outcome == "applied" and self._catalog.handlers and not any_result:
            record = await self._engine.record(id)
            step = record.open_step
            meant = step and external_key(id, step.name) == callback.key
            # Where "no match" could bring another send, the evidence is worth more than its shape.
            if step and meant and provider in ("", step.provider) and not _may_be_refuted(step):
                self._require_fit(record, step, callback.result)
        return await self._apply(
            id, lambda change: sends.take_callback(change, callback, by, providers), signature
        )

    async def report_incident(
        self,
        data: IncidentData,
        by: str,
        *,
        at_ms: int | None = None,
        signature: Signature | None = None,
    ) -> None:
        """Return once every shard has it, and the actions that it holds are due for review."""
        if not data.force:
            await require_dependency(self._engine, data.dependency)
        repair = None
        if data.repair:
            await self._engine.key_rules.get(data.repair.type)
            repair = RepairRequest(data.repair.type, stored_json(data.repair.data, "the repair"))

        def update(value: bytes) -> bytes:
            dependency = incidents.read_dependency(data.dependency, value)
            if signature:
                taken = take_once(dependency.signatures, *signature)
                if taken is None:
                    return value  # Set again, since a crash may have left some shards without it.
                dependency = replace(dependency, signatures=taken)
            known = dependency.incidents.get(data.incident)
            incident = incidents.Incident(
                id=data.incident,
                open=data.status != "closed",
                at_ms=at_ms or max(self._engine.clock.now_ms(), known.at_ms if known else 0),
                by=by,
                reason=data.reason,
                owner=data.owner,
                repair=repair,
            )
            reopen = data.status == "reopened"
            return encode_over(value, incidents.report(dependency, incident, reopen=reopen))

        await self._engine.update_fact(incidents.fact_name(data.dependency), update)
        await self._engine.apply_to_index(indexes.held_on(data.dependency), waits.wake)

    async def dependencies(self) -> list[incidents.Dependency]:
        facts = await self._engine.store.list_facts(incidents.fact_name(""))
        return [incidents.read_dependency("", facts[name].value) for name in sorted(facts)]

    async def halts(self) -> pauses.Halts:
        return await self._engine.halts()

    async def open_breakers(self) -> list[breakers.Open]:
        """Those of providers, and then those of scopes."""
        halts, now_ms = await self.halts(), self._engine.clock.now_ms()
        records = load_each(self._engine.store, [it.action for it in halts.scopes.values()])
        failed = {it.id: breakers.Failed(it.id, it.handler_type, it.scope) async for it in records}
        return breakers.listed(halts, failed, now_ms)

    async def pause(self, target: str, decision: Decision, *, force: bool = False) -> None:
        """Stop new sends across the fleet. `target` comes from `pauses.target`."""
        operator.require_author(decision)
        if len(target.partition(":")[2]) > 200:
            raise BadInput("too_large", "a type or a provider's name can have 200 characters")
        if not force:
            with before_writing():
                await require_pause_target(self._engine, target)
        await self._change_halts(lambda it, now_ms: pauses.add(it, target, decision, now_ms))

    async def resume(self, target: str, decision: Decision) -> None:
        """Lift one pause. If others stand, its actions are woken only to wait for those."""
        operator.require_author(decision)
        with before_writing():
            id = pauses.chosen(await self.halts(), target, decision)
        await self._change_halts(lambda it, now_ms: pauses.lift(it, target, id, decision, now_ms))
        await wake_all(self._engine, Wait("pause", target))

    async def _change_halts(self, rule: Callable[[pauses.Halts, int], None]) -> None:
        may_be_written = False

        def update(value: bytes) -> bytes:
            nonlocal may_be_written
            rule(halts := pauses.read_halts(value), self._engine.clock.now_ms())
            may_be_written = True
            return encode_over(value, halts)

        with before_writing(lambda: may_be_written):
            await self._engine.update_fact(pauses.FACT, update)

    def _require_fit(
        self, record: Record, step: Step, result: bytes, pinned: Outline | None = None
    ) -> None:
        """The effect itself judges where it is loaded, since only it has its validators."""
        types, effect = self._engine.key_rules.synonyms(record.handler_type), None
        if self._catalog.handler_of(types):
            effect = Program(self._catalog, record, types).effect(step.effect, step.origin)
        if shape := effect._result if effect else pinned and shape_of(pinned):
            try:
                shape.load(result)
            except BadInput as error:
                cause = str(error).removeprefix("the payload: ")
                reason = f"the result is not what the effect {step.effect} returns: {cause}"
                raise BadInput("invalid_payload", reason) from None

    async def _apply(self, id: str, rule: Rule[None], signature: Signature | None = None) -> Record:
        may_be_written = False

        def once(change: Change) -> None:
            nonlocal may_be_written
            if signature:
                taken = take_once(change.record.signatures, *signature)
                if taken is None:
                    return
                change.record.signatures = taken
            rule(change)
            may_be_written |= change.dirty

        if not is_action_id(id):
            raise BadInput("not_found", "an action's id is 24 lower-case hex digits")
        with before_writing(lambda: may_be_written):
            return (await self._engine.submit(id, once))[1]


def can_recheck(engine: Engine, types: Sequence[ActionType], record: Record) -> bool:
    """It runs a lookup, which a deploy may have added, or a poll, or else the handler."""
    step = record.open_step
    if step is None or step.terms.lookup or step.polled:
        return True
    if step.running and step.terms.key_window_ms:  # That work may have ended, so it can be resent.
        return True
    effect = engine.key_rules.effect_of(types, record, step)
    return bool(effect and (effect.lookup or record.reason == reconciliation.missing(step)))


def _may_be_refuted(step: Step) -> bool:
    return step.terms.lookup and step.terms.proves_absence


def as_named(record: Record, type: str) -> Record:
    """A tombstone keeps no type, but the name that found it tells."""
    return replace(record, type=type) if record.tombstone else record


def as_name(fields: Sequence[str]) -> Sequence[str] | None:
    """A key or scope from a flag or parameter that is given once a field, or once as stored."""
    return fields if len(fields) > 1 else fields[0] if fields else None


def resolution(
    finding: Finding, result: Any = None, send: int | None = None, step: str | None = None
) -> Resolve:
    return Resolve(finding, stored_json(result, "the result"), send, step)


def callback_of(data: CallbackData) -> sends.Callback:
    result = stored_json(data.result, "the result")
    return sends.Callback(data.key, data.outcome, data.send, result, data.reason, data.reference)


def stored_json(value: Any, what: str) -> bytes:
    raw = jsonvalue.dumps(value)
    if len(raw) > jsonvalue.MAX_BYTES:
        raise BadInput("too_large", f"{what} is larger than {jsonvalue.MAX_BYTES} bytes")
    return raw


async def pause_targets(engine: Engine) -> set[str]:
    """The names under which a pause can stop something. Any other is a typing error."""
    types = await engine.key_rules.types()
    return {
        pauses.EVERYTHING,
        *(pauses.target(type=it.rule.type) for it in types),
        *(pauses.target(provider=name) for it in types for name in it.providers),
    }


async def require_pause_target(engine: Engine, target: str) -> None:
    known = await pause_targets(engine)
    if target not in known:
        kind, _, name = target.partition(":")
        names = [it.partition(":")[2] for it in known if it.startswith(f"{kind}:")]
        raise _unknown(f"no handler has the {kind}", name, names)


async def require_dependency(engine: Engine, name: str) -> None:
    types = await engine.key_rules.types()
    prefix = incidents.fact_name("")
    known = {it.removeprefix(prefix) for it in await engine.store.list_facts(prefix)}
    known.update(*[it.dependencies or () for it in types])
    if name in known or any(await engine.store.count([indexes.held_on(name)])):
        return
    # A function can give any name, and to refuse a real one would let its actions through.
    if any(it.dependencies is None for it in types):
        known = {it for it in known if _folded(it) == _folded(name)}
        if not known:
            return
    raise _unknown("no handler depends on", name, known)


def _unknown(lead: str, name: str, known: Collection[str]) -> BadInput:
    by_folded = {_folded(it): it for it in known}
    if near := get_close_matches(_folded(name), by_folded):
        hint = f"Did you mean {' or '.join(repr(by_folded[it]) for it in near)}?"
    else:
        hint = f"There are: {', '.join(sorted(known)[:_MAX_LISTED]) or 'none'}."
    return BadInput(
        "refused",
        f"{lead} {name!r}, so this would stop nothing. {hint} "
        "If the name is right, and its handler is yet to be deployed, say so with `force`.",
    )


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
