"""Running one action through one fault, with Onceward and without."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from onceward.core import jsonvalue
from onceward.core.change import Change
from onceward.core.identity import external_key
from onceward.core.naming import Naming
from onceward.core.record import Record
from onceward.core.rules import reconciliation
from onceward.core.states import State
from onceward.plugins import resources
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import Effect
from onceward.plugins.handlers import Handler
from onceward.runtime import calls
from onceward.runtime.sending import result_bytes
from onceward.testing import plain
from onceward.testing.diagnosis import Trial, lookup_guesses, steps_of, was_missed
from onceward.testing.faults import CLEAN, Fault, resolved, tap
from onceward.testing.host import Clock, Hooks, Host
from onceward.testing.report import Counts, Lag
from onceward.testing.sidecar import Sidecar, as_json
from onceward.testing.witness import ASK_TIMEOUT_MS, Sent, Witness

_FRESH = "{{fresh}}"

_MAX_WAITS = 200
_LAG_PROBE_S = 86_400
_LAG_PATIENCE_S = 60
_SETTLE_PER_LAG = 3
_CALLBACK_POLL_S = 0.1
_CALLBACK_PATIENCE_S = 3


@dataclass(frozen=True)
class Setup:
    """What all paths of one drill share."""

    catalog: Catalog
    handler: Handler
    payload: Any
    attributes: Mapping[str, object]
    count: Callable[[Any], Any] | None
    callback: Callable[[str], Any] | None
    clock: Clock | None
    real_time: bool
    settings: Mapping[str, Any]

    async def sample(self) -> tuple[Any, dict[str, Any]]:
        """A payload and attributes for one path."""
        fresh = secrets.token_hex(6)
        given = await resolved(self.payload(fresh)) if callable(self.payload) else self.payload
        text = jsonvalue.dumps([as_json(given), as_json(dict(self.attributes))])
        payload, attributes = jsonvalue.loads(
            text.replace(_FRESH.encode(), fresh.encode()),
            max_depth=jsonvalue.MAX_DEPTH + 1,
            keep_scale=True,
        )
        if not self.handler._rule.key:
            attributes.setdefault("actionkey", fresh)
        return payload, attributes

    def asker(self, payload: Any) -> Callable[[], Awaitable[Any]] | None:
        count = self.count
        return (lambda: calls.read(count, payload, timeout_ms=ASK_TIMEOUT_MS)) if count else None


class _Hooks(Hooks):
    """The crash points that lie in the sidecar rather than in a send."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness

    async def before_intent(self, effect: Effect[Any, Any]) -> None:
        await self._witness.before_send(effect)

    def committing(self, change: Change) -> None:
        self._inject(change, "intent", "crash-before-intent", "crash-before-receipt")

    def committed(self, change: Change) -> None:
        self._inject(change, "reply", "crash-after-reply", "crash-after-receipt")

    def _inject(self, change: Change, what: str, in_step: str, at_ending: str) -> None:
        witness, record = self._witness, change.record
        for entry in change.entries:
            if entry.what == what:
                injected = witness.injects(in_step, _label(record, entry.detail["step"]))
            else:
                ends = record.kind == "action" and record.terminal and entry.what == record.state
                injected = ends and witness.injects(at_ending)
            if injected:
                witness.kill()

    def span(self, name: str, record: Record, **attributes: Any) -> AbstractContextManager[object]:
        if name == "send":
            self._witness.steps[attributes["key"]] = _label(record, attributes["step"])
        return nullcontext()


def _label(record: Record, step: str) -> str:
    if record.kind == "action":
        return step
    return f"{record.type}/{step}" if record.kind == "repair" else f"{record.target}/undo"


@contextmanager
def _watched_by(witness: Witness) -> Iterator[None]:
    token = tap.set(witness.tap)
    try:
        with witness.taps:
            yield
    finally:
        tap.reset(token)
    if witness.count_error:
        raise witness.count_error


async def with_onceward(setup: Setup, fault: Fault) -> tuple[Trial, bool]:
    """Also returns whether the fault was injected."""
    payload, attributes = await setup.sample()
    witness, rule = Witness(fault, setup.asker(payload)), setup.handler._rule
    settings = {"reconcile_budget": 10, "max_attempts": 4, **setup.settings}
    if rule.lane:
        lane = rule.lane_of(payload).removeprefix(f"{rule.type}/")
        settings["lanes"] = [lane, *settings.get("lanes", ())]
    sidecar = Sidecar(setup.catalog, clock=setup.clock, real_time=setup.real_time, **settings)
    host = sidecar._host
    host.hooks, witness.kill = _Hooks(witness), host.kill
    with _watched_by(witness):
        async with sidecar:
            with host.clients():
                await witness.begin()
            id = await sidecar._admit(rule.type, payload, attributes)
            belief = await _drive(setup, sidecar, id)
            lags = await _lags(setup, host, witness) if fault is CLEAN else []
            if witness.injects("redelivery"):
                await sidecar._admit(rule.type, payload, attributes)
                await _drive(setup, sidecar, id)
            missed = await _missed_keys(setup, host, witness)
            for _ in range(_MAX_WAITS):
                if missed or not await _resolve_applied(sidecar, witness):
                    break
                await _drive(setup, sidecar, id)
            counts = await _final_count(setup, host, witness)
            injected = [it for it in witness.sends if fault.name == f"{it.step}:reply-lost"]
            with host.clients():
                guesses = await lookup_guesses(injected[0]) if injected else []
            records, action = await host.records(), await host.node.engine.record(id)
            receipts = len(host.receipts(id))
    trial = Trial(action, records, belief, counts, witness.sends, receipts, missed, guesses, lags)
    return trial, witness.injected


async def _drive(setup: Setup, sidecar: Sidecar, id: str) -> str:
    """Run the action, playing approver and provider, and return the state that it comes to."""
    host, told = sidecar._host, set[tuple[str, int]]()
    for _ in range(_MAX_WAITS):
        await host.run(id)
        waiting = [
            record
            for record in await host.records()
            if record.state in (State.AWAITING_APPROVAL, State.RECONCILING)
        ]
        if not waiting:
            break
        record = waiting[0]
        if (step := record.open_step) is None or record.state is State.AWAITING_APPROVAL:
            await sidecar.approve(record.id)
            continue
        key = external_key(record.id, step.name)
        if (key, len(step.sends)) not in told:
            told.add((key, len(step.sends)))
            if report := await _await_callback(setup, key):
                await sidecar.callback(report, provider=step.provider)
                continue
        # Only a reading or a resend needs the provider to have lived through the time.
        skip = not (step.terms.lookup or step.terms.key_window_ms or step.polled)
        await host.wait_until((record.due_ms or 0) / 1000, skip=skip)
    return (await sidecar.get(id)).state


async def _await_callback(setup: Setup, key: str) -> Any:
    if setup.callback is None:
        return None
    for _ in range(round(_CALLBACK_PATIENCE_S / _CALLBACK_POLL_S) if setup.real_time else 0):
        if report := await calls.read(setup.callback, key, timeout_ms=ASK_TIMEOUT_MS):
            return report
        await asyncio.sleep(_CALLBACK_POLL_S)
    return await calls.read(setup.callback, key, timeout_ms=ASK_TIMEOUT_MS)


async def _lags(setup: Setup, host: Host, witness: Witness) -> list[Lag]:
    """Ask for each confirmed effect until it shows. Skipped time helps only a fake provider."""
    records, lags, began = await host.records(), [], host.clock.now()
    samples = [
        (it, it.sample, sends) for it, sends in steps_of(records, witness.sends) if it.sample
    ]
    patience_s, waited = 0.0, False
    if all(it.terminal for it in records) and (setup.real_time or setup.clock):
        bound_s = _settle_s(witness.sends)
        patience_s = min(3 * bound_s, _LAG_PATIENCE_S) if setup.real_time else _LAG_PROBE_S
    for step, sample, (*_, sent) in samples:
        while not (shows := await _shows(host, sent)) and host.clock.now() < began + patience_s:
            waited = True
            await host.advance(0.05 + (host.clock.now() - began) / 5)
        lag_s = host.clock.now() - sample.confirmed_ms / 1000
        observed = (round(lag_s, 1) if waited or sample.missed else 0) if shows else None
        settle = step.terms.settle_ms / 1000
        wanted = None if observed is None else max(settle, math.ceil(_SETTLE_PER_LAG * observed))
        lags.append(Lag(sent.step, settle, observed, wanted))
    return lags


async def _shows(host: Host, sent: Sent) -> bool:
    with host.clients(), suppress(Exception):  # Another path names a lookup that fails.
        return bool(await sent.look_up())
    return False


async def _missed_keys(setup: Setup, host: Host, witness: Witness) -> dict[str, bool]:
    """Tell a lookup that lags from one that misses, by asking it again later."""
    steps = steps_of(await host.records(), witness.sends)
    missed = [(step, sends[0]) for step, sends in steps if was_missed(step, sends)]
    if missed:
        await host.advance(_settle_s([it for _, it in missed]) if setup.real_time else _LAG_PROBE_S)
    with host.clients():
        return {sent.key: bool(await sent.look_up()) for _, sent in missed}


async def _resolve_applied(sidecar: Sidecar, witness: Witness) -> bool:
    """Act as the operator who finds the effect, so that the handler's replay is tried too."""
    for record in await sidecar._host.records():
        step = record.open_step
        if record.state is not State.UNKNOWN or step is None or step.last_error:
            continue
        key = external_key(record.id, step.name)
        for sent in witness.sends:
            if sent.key == key and sent.outcome == "returned":
                result = jsonvalue.loads(result_bytes(sent.effect, sent.value)[0], keep_scale=True)
                await sidecar.resolve(record.id, "applied", result)
                return True
    return False


async def _final_count(setup: Setup, host: Host, witness: Witness) -> Counts:
    """In real time it waits for stragglers only where the count may lag."""
    with host.clients():
        counts = await witness.count()
    sent = {it.key for it in witness.sends if it.applied or it.outcome == "accepted"}
    if setup.real_time and setup.count and sum(counts.values()) >= len(sent):
        return counts
    steps = [step for record in await host.records() for step in record.steps]
    quiet_ms = max(
        (reconciliation.absence_is_proof_at(host.policy, step) for step in steps), default=0
    )
    await host.advance(max(0.0, quiet_ms / 1000 - host.clock.now()))
    with host.clients():
        return await witness.count()


def _settle_s(sends: list[Sent]) -> float:
    terms = [sent.effect._terms for sent in sends]
    return max((it.timeout_ms + it.settle_ms for it in terms), default=0) / 1000


async def without_onceward(setup: Setup, fault: Fault) -> tuple[str, Counts] | None:
    """None for a fault in a repair or a compensation, which a plain loop never runs."""
    payload, attributes = await setup.sample()
    witness, rule = Witness(fault, setup.asker(payload)), setup.handler._rule
    name = Naming(rule=rule).of_event("", payload, attributes, "drill", "1").current
    with _watched_by(witness):
        async with AsyncExitStack() as stack:
            token = resources.opened.set(await setup.catalog.open(stack))
            stack.callback(resources.opened.reset, token)
            await witness.begin()
            belief = await plain.retry_loop(setup.handler, payload, name.key, name.scope, witness)
            if setup.clock and not setup.real_time:
                setup.clock._skip(_settle_s(witness.sends))
            elif setup.real_time and not setup.count:
                await asyncio.sleep(_settle_s(witness.sends))
            counts = await witness.count()
    return (belief, counts) if witness.injected or not fault.step else None
