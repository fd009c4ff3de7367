"""One run of a handler, and the `ctx` that it acts through (R1, R6, R17)."""

import asyncio
import gc
import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from onceward.core.change import MAX_STEPS, Change, FactsChanged, LeaseLost, clip
from onceward.core.identity import external_key
from onceward.core.record import NOT_STORED, Record, Send, SendStatus, Step
from onceward.core.rules import approvals, attempts, budgets, sends
from onceward.core.rules.budgets import Claim, Refusal
from onceward.core.states import State
from onceward.errors import BadInput, Unavailable
from onceward.plugins.budgets import OverBudget
from onceward.plugins.effects import Effect
from onceward.plugins.signals import Duration, Rejected, to_ms
from onceward.plugins.unset import leave_unset, set_unless_default
from onceward.runtime import sending
from onceward.runtime.brakes import Brakes
from onceward.runtime.calls import Background
from onceward.runtime.committer import Rule
from onceward.runtime.engine import Lease
from onceward.runtime.gate import MAX_FACT_ROUNDS, Gate
from onceward.runtime.program import Program, UnreadablePayload, same_request, shape_returned_by
from onceward.runtime.sending import STUCK, UNCONFIRMED, Dispatch
from onceward.runtime.telemetry import log
from onceward.secrets import describe, scrub

T = TypeVar("T")
_Intend = Callable[..., Send | Refusal | None]

LATE_STEP = "ctx.perform was called after the handler had returned, and that step was not sent"


class AttemptOver(BaseException):
    """Unwinds a handler whose attempt has ended. Catching it changes nothing."""


def _step_came_late(change: Change) -> None:
    if change.record.state is State.SUCCEEDED:
        change.alarm("contradiction", LATE_STEP)


def _replayed(effect: Effect[Any, Any], step: Step) -> Any:
    if not step.matches:
        raise Rejected(step.rejection or "")
    if step.result == NOT_STORED:
        raise attempts.Diverged(f"{step.name!r} was applied, but its result could not be stored")
    try:
        return effect._result.load(step.result)
    except BadInput as error:
        raise attempts.Diverged(f"the result of {step.name!r} does not fit: {error}") from None


def _rejection_for(it: Refusal) -> Rejected:
    return OverBudget(it.reason, it.budget) if it.budget else Rejected(it.reason)


class _Context:
    """The handler's `ctx`. Nothing else refers to it, so while it lives a step can still come."""

    def __init__(self, attempt: "Attempt", record: Record) -> None:
        self.action_id, self.key, self.scope = record.id, record.key, record.scope
        self.type = record.type
        self._attempt = attempt

    def perform(self, effect: Effect[Any, Any], request: Any, *, step: str | None = None) -> Any:
        return self._attempt.perform(effect, request, step)

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        return self._attempt.remember(name, compute)

    def approval(self, summary: str, *, expires: Duration) -> Any:
        return self._attempt.approval(summary, expires)


class Attempt:
    # Class attributes are the defaults, so that the usual attempt sets few of them.
    unreadable = False
    _over = _returned = _probed = False
    _asked = _approvals = _unstarted = 0
    _recalled: frozenset[str] = frozenset()
    _stepper: asyncio.Task[Any] | None = None
    """The task that is performing a step."""
    _dispatch: Dispatch | None = None
    """The latest send."""

    def __init__(self, gate: Gate, brakes: Brakes, lease: Lease, program: Program) -> None:
        self._engine = lease.engine
        self._gate = gate
        self._brakes = brakes
        self._lease = lease
        self._fence = lease.fence
        self._program = program
        self._turn = asyncio.Lock()
        self._performed: set[str] = set()
        self._unsaved: dict[str, bytes] = {}
        self._own_time_from = self._engine.clock.monotonic()

    async def run(self, intended: Dispatch | None = None) -> None:
        """`intended` is the one send of a declared action, whose intent admission has stored."""
        ending: Rule[None]
        try:
            if intended:
                self._unstarted, self._dispatch = 1, intended
                value = await self._perform(intended.effect, None, None, 0, intended)
            else:
                value = await self._run_to_its_end()
            if self._unstarted:
                raise RuntimeError("the handler returned without awaiting ctx.perform")
            ending = partial(self._unless_diverged, attempts.succeed, self._program.result(value))
        except Rejected as error:
            reason = scrub(str(error)) or "rejected"
            ending = partial(self._unless_diverged, attempts.reject, reason)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.unreadable = isinstance(error, UnreadablePayload)
            cause = self._cause(error)
            if not (self._over or self._lease.abandoned):
                log.warning("handler failed", action=self._lease.id, error=cause)
            ending = partial(attempts.fail, fence=self._fence, reason=cause)
        await self._turn.acquire()  # A step that the handler did not await may be under way.
        try:
            if not self._over:
                self._over = self._returned = True
                await self._commit(ending)
        finally:
            self._turn.release()

    async def _run_to_its_end(self) -> Any:
        """A handler has not ended while a task or a thread that it started can perform a step."""
        ctx = _Context(self, self._lease.record)
        background = Background(self._program.handler._function)
        try:
            with background:
                value = await self._program.run(ctx, self._unsaved)
            if background.has_work:
                held = weakref.ref(ctx, lambda _: background.notify())
                del ctx
                await self._outwait(background, held)
        finally:
            background.close()
        return value

    async def _outwait(self, background: Background, held: Callable[[], object]) -> None:
        error = None

        def ended() -> bool:
            nonlocal error
            if held() and not error:  # A task that failed holds it through its traceback.
                error = background.error()
                return bool(error) or not (background.running() or background.has_helpers())
            return True

        patience_s = 1
        while not ended():
            await background.wait(ended, patience_s)
            if not (ended() or self._turn.locked()):
                gc.collect()  # Garbage may be all that holds it, such as an old traceback.
                patience_s *= 4
        if error:
            raise error

    def _cause(self, error: BaseException) -> str:
        return "the sidecar stopped" if self._lease.abandoned else describe(error)

    def _unless_diverged(self, ending: Callable[..., None], outcome: Any, change: Change) -> None:
        if skipped := attempts.skipped(change.require_lease(self._fence).steps, self._performed):
            attempts.diverge(change, self._fence, skipped)
        else:
            ending(change, self._fence, outcome)

    def stop_if_overdue(self, limit_s: float) -> bool:
        """End an attempt whose handler has run too long since its last step."""
        if self._turn.locked() or self._engine.clock.monotonic() - self._own_time_from < limit_s:
            return False
        self._fail_eventually(f"the handler ran for more than {limit_s:g} s")
        return True

    def is_late(self) -> bool:
        """Whether its effect or its check goes on although its timeout has passed."""
        if (it := self._dispatch) and it.started and not it.ended:
            return it.deadline.left_s() < 0
        return bool(self._stepper and self._stepper.cancelling())

    def give_up(self) -> None:
        """Stop waiting for what is late. A send stays open until its real reply comes (R17)."""
        if (it := self._dispatch) and it.started and not it.ended:
            it.report(self._lease, STUCK)
        self._fail_eventually(STUCK.reason)

    def _fail_eventually(self, reason: str) -> None:
        if not self._over:
            self._over = True
            self._lease.commit_eventually(lambda change: attempts.fail(change, self._fence, reason))

    def perform(
        self, effect: Effect[Any, Any], request: Any, step: str | None
    ) -> Coroutine[Any, Any, Any]:
        """No `async def`, so that a call that is never awaited is noticed. So too `approval`."""
        self._unstarted += 1
        return self._perform(effect, request, step, self._asked)

    async def _perform(
        self,
        effect: Effect[Any, Any],
        request: Any,
        step: str | None,
        asked: int,
        intended: Dispatch | None = None,
    ) -> Any:
        self._unstarted -= 1
        await self._turn.acquire()
        try:
            if self._over:
                if self._returned:
                    self._lease.commit_eventually(_step_came_late)
                raise AttemptOver
            if asked > self._approvals:
                raise RuntimeError("await ctx.approval before the step that it is for")
            self._stepper = asyncio.current_task()
            intent = intended.intent if intended else self._plan(effect, request, step)
            if isinstance(intent, Step):
                return _replayed(effect, intent)
            self._performed.add(intent.step)
            key = external_key(self._lease.id, intent.step)
            # The effect is given the values that its lookup will be given: the stored ones.
            arguments = effect._arguments(intent.request, is_new=True)
            if effect._request.may_convert and effect._request.stores_defaults:
                leave_unset(arguments[0], request)  # A serializer can leave no field to mark.
                set_unless_default(arguments[0])
            dispatch = intended or await self._intend(effect, intent, key)
            reply = await dispatch.run(self._lease, key, arguments)
            if reply.status is SendStatus.APPLIED and not reply.reason:
                return reply.value
            await self._raise_for(intent.step, reply)
        except (Rejected, AttemptOver, GeneratorExit):
            raise
        except (LeaseLost, Unavailable, sending.Abandoned):
            self._over = True
            raise AttemptOver from None
        except attempts.Diverged as error:
            await self._end(attempts.diverge, str(error))
        except BaseException as error:
            if intended and not intended.ended:
                intended.report(self._lease, sending.never_started(self._cause(error)))
            await self._end(attempts.fail, self._cause(error))
        finally:
            self._stepper = None
            self._own_time_from = self._engine.clock.monotonic()
            self._turn.release()

    def _plan(
        self, effect: Effect[Any, Any], request: Any, step: str | None
    ) -> sends.SendIntent | Step:
        """What is to be sent, or the stored step whose outcome the handler is given again."""
        origin = self._program.origin(effect)
        name = effect.name if step is None else step
        if not isinstance(name, str) or not 0 < len(name) <= 200:
            raise ValueError("a step's name must be a string of 1 to 200 characters")
        if name in self._performed:
            raise attempts.Diverged(f"the step {name!r} was performed twice; use step=")
        self._performed.add(name)
        raw = effect._stored(request)
        if effect._undoes is None:  # An undo's is a request and a result, each within its limit.
            attempts.within_limit(raw, "the request of", name)

        record = self._lease.record
        if record.remembered and (refusal := budgets.stored_refusal(record, name)):
            raise _rejection_for(refusal)
        if known := record.step(name):
            same = known.effect == effect.name and same_request(effect, known.request, raw)
            is_its_effect = self._program.effect_of(known) is effect
            if attempts.is_settled(known, same, is_its_effect):
                return known
        if why := attempts.skipped(record.steps, self._performed):
            raise attempts.Diverged(why)
        effect._request.require_steady(raw)
        effect._request.require_same_members(request, raw)
        if known is None:
            attempts.check_room(record, name)
            attempts.check_size(record, self._unsaved, raw)
        return sends.SendIntent(name, effect.name, effect.provider, effect._terms, raw, origin)

    async def _raise_for(self, name: str, reply: sends.Reply) -> NoReturn:
        if reply.status is SendStatus.APPLIED:
            raise attempts.Diverged(f"{name!r} was applied, but {reply.reason}")
        if reply.status is SendStatus.REJECTED:
            rejection = await self._commit(lambda change: self._rejection(change, name))
            if rejection is not None:
                raise Rejected(rejection)
        reason = f"{name}: {reply.reason or reply.status.name.lower()}"
        await self._end(attempts.fail, reason, reply.retry_after_ms, self._probed)

    def _rejection(self, change: Change, name: str) -> str | None:
        """A rejection reaches the handler only if no earlier send may have been applied (R2)."""
        step = change.require_lease(self._fence).step(name)
        return step.rejection if step and not step.open else None

    async def _intend(
        self, effect: Effect[Any, Any], intent: sends.SendIntent, key: str
    ) -> Dispatch:
        """Pass the brakes, the budgets and the gate, and commit the intent."""
        lease, brakes = self._lease, self._brakes
        claims = await self._claims(effect, intent, key) if effect._budgets else None
        record = lease.record
        permit = brakes.enter_at_once(record, effect) or await brakes.enter(record, effect)
        if isinstance(permit, attempts.Brake):
            await self._end(attempts.postpone, permit)
        self._probed = bool(permit.probe)
        dispatch = self._dispatch = Dispatch(brakes, permit, effect, intent, self._fence)
        try:
            if effect._budgets:
                dispatch.send = await self._intend_within(claims, dispatch, key)
            else:
                dispatch.send = await self._pass_gate(dispatch, key, sends.intend)
        except (AttemptOver, Rejected):
            dispatch.leave()
            raise
        except BaseException:
            dispatch.report(lease, UNCONFIRMED)
            raise
        return dispatch

    async def _claims(
        self, effect: Effect[Any, Any], intent: sends.SendIntent, key: str
    ) -> list[Claim] | Refusal | None:
        """None for an effect that is sent again, under the reservation that it has (R21)."""
        if len(self._performed) > MAX_STEPS:  # One that was refused is not among the stored ones.
            raise ValueError(f"an action can have {MAX_STEPS} steps")
        if (step := self._lease.record.step(intent.step)) and step.open:
            return None
        # It has a copy of its own, so that it cannot change what is sent.
        arguments = effect._arguments(intent.request)
        return await self._engine.budgets.claims(effect, key, arguments)

    async def _intend_within(
        self, claims: list[Claim] | Refusal | None, dispatch: Dispatch, key: str
    ) -> Send:
        lease, engine, intent = self._lease, self._engine, dispatch.intent
        try:
            answer: Any = claims
            if isinstance(claims, list):
                answer = await engine.budgets.reserve(
                    self._fence, lease.record, intent.step, claims
                )
                if answer is None:
                    why = "it waits for other actions that have reserved in one of its budgets"
                    brake = attempts.Brake("budget", intent.provider, why)
                    await self._end(attempts.postpone, brake)
            send = await self._pass_gate(dispatch, key, partial(budgets.intend, answer))
        except (AttemptOver, Rejected):
            if isinstance(claims, list):
                engine.budgets.follow(lease.record, [it.share for it in claims])
            raise
        self._brakes.start_timing(dispatch.permit)
        return send

    async def _pass_gate(self, dispatch: Dispatch, key: str, rule: _Intend) -> Send:
        effect, program, clearance = dispatch.effect, self._program, None
        for _ in range(MAX_FACT_ROUNDS):
            record = self._lease.record
            if program.is_gated or effect._check:
                clearance = await self._gate.inspect(record, program, effect, dispatch.intent, key)
            if brake := self._brakes.halt(record, effect.provider):
                await self._end(attempts.postpone, brake)
            try:
                intend = partial(dispatch.intend, self._engine.clock, rule, clearance)
                send = await self._commit(intend)
            except FactsChanged:
                continue
            if send is None:
                self._over = True
                raise AttemptOver
            if isinstance(send, Refusal):
                raise _rejection_for(send)
            return send
        raise RuntimeError("its dependencies kept changing")

    async def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        if self._over:
            raise AttemptOver
        if name in self._recalled:
            async with self._turn:
                await self._end(attempts.diverge, f"{name!r} was remembered twice")
        if not isinstance(name, str) or len(name) > 200 or len(self._recalled) >= MAX_STEPS:
            raise ValueError(f"remember takes {MAX_STEPS} names of up to 200 characters")
        self._recalled |= {name}
        shape = shape_returned_by(compute)
        raw = self._lease.record.remembered.get(name)
        if raw is None:
            try:
                value = compute()
                value = await value if inspect.isawaitable(value) else value
                raw = attempts.within_limit(shape.dump(value), "the value", name)
                shape.require_steady(raw)
                shape.require_same_members(value, raw)
                attempts.check_size(self._lease.record, self._unsaved, raw)
                self._unsaved[name] = raw
            except BaseException:
                self._recalled -= {name}  # The handler may try again.
                raise
        return shape.load(raw)

    def approval(self, summary: str, expires: Duration) -> Coroutine[Any, Any, str]:
        expires_in_ms = to_ms(expires, "expires")
        if clip(summary) != summary or not summary.strip():
            raise ValueError("an approval's summary must have 1 to 1,000 characters")
        self._asked += 1
        return self._approval(summary, expires_in_ms)

    async def _approval(self, summary: str, expires_in_ms: int) -> str:
        async with self._turn:
            if self._over:
                raise AttemptOver
            index, self._approvals = self._approvals, self._approvals + 1
            if given := approvals.granted(self._lease.record, index, summary):
                return given.by
            await self._end(approvals.request, index, summary, expires_in_ms)

    async def _end(self, rule: Callable[..., None], *arguments: Any) -> NoReturn:
        """End the attempt with a rule of `(change, fence, *arguments)`."""
        if not self._over:
            self._over = True
            with suppress(LeaseLost, Unavailable):  # The next lease finds out where it stands.
                await self._commit(lambda change: rule(change, self._fence, *arguments))
        raise AttemptOver

    def _commit(self, rule: Rule[T]) -> Awaitable[T]:
        return self._commit_with_values(rule) if self._unsaved else self._lease.commit(rule)

    async def _commit_with_values(self, rule: Rule[T]) -> T:
        """Remembered values ride along, so they are durable no later than the next intent."""
        values = dict(self._unsaved)

        def with_values(change: Change) -> T:
            attempts.remember(change, self._fence, values)
            return rule(change)

        result = await self._lease.commit(with_values)
        self._unsaved = {name: raw for name, raw in self._unsaved.items() if name not in values}
        return result
