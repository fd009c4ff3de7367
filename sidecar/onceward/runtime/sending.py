"""One send's way from its permit, through its intent, to its stored reply (R1, R2, R7, R17).

`send` calls the effect, but only before its deadline, and classifies the outcome by what it proves.
`Dispatch` holds the permit around that, and has the reply stored.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import MAX_DELAY_MS, Change
from onceward.core.record import NOT_STORED, Fence, Send, SendStatus
from onceward.core.rules import sends
from onceward.core.rules.sends import Reply, SendIntent
from onceward.errors import BadInput
from onceward.plugins import resources
from onceward.plugins.effects import ANYTHING, Effect, Sending, sending
from onceward.plugins.signals import Accepted, NotApplied, Rejected
from onceward.runtime import calls
from onceward.runtime.brakes import Brakes, Permit
from onceward.runtime.calls import Background
from onceward.runtime.clock import Clock
from onceward.runtime.engine import Lease
from onceward.secrets import describe, scrub

T = TypeVar("T")

UNFIT = "does not fit the declared type"
_DEFINITE = (SendStatus.APPLIED, SendStatus.REFUSED, SendStatus.REJECTED)


class Abandoned(BaseException):
    """The sidecar stops while a thread is still sending, so there is no reply to record."""


class Deadline:
    """Starts before the intent is committed, so it never outlasts the deadline in the record."""

    def __init__(self, clock: Clock, timeout_ms: int) -> None:
        self._clock = clock
        self._monotonic = clock.monotonic() + timeout_ms / 1000
        self._wall = clock.wall() + timeout_ms / 1000

    def left_s(self) -> float:
        # The monotonic clock stands still while a machine is suspended, and the wall clock not.
        return min(self._monotonic - self._clock.monotonic(), self._wall - self._clock.wall())

    def overran_ms(self) -> int:
        """Not `now_ms`, which lags by as long as the store's last answer took to come."""
        return self._clock.latest_ms() if self.left_s() < 0 else 0

    def as_datetime(self) -> datetime:
        return datetime.fromtimestamp(self._wall, UTC)


def never_started(why: str) -> Reply:
    return Reply(SendStatus.REFUSED, reason=f"it was never started: {why}")


async def send(
    effect: Effect[Any, Any],
    key: str,
    arguments: tuple[Any, ...],
    number: int,
    deadline: Deadline,
    lease: Lease,
    background: Background,
) -> Reply:
    """Whatever the effect does, cancellation included, comes back as a reply."""
    if resources.any_watched():
        try:
            async with asyncio.timeout(deadline.left_s() / 2):
                await resources.revive(effect)
        except (resources.Dead, TimeoutError, asyncio.CancelledError) as error:
            return never_started(str(error) or "a resource that it uses was not ready in time")
    with background:
        token = sending.set(lambda: Sending(key, number, deadline.as_datetime()))
        try:
            if effect._terms.threaded:
                value = await _in_thread(partial(_start, effect, key, arguments, deadline), lease)
            else:
                value = _start(effect, key, arguments, deadline)
            if inspect.isawaitable(value):
                task, timeouts = asyncio.current_task(), lease.engine.timeouts
                assert task
                timeouts.start(task, deadline.left_s())
                try:
                    value = await value
                except BaseException as error:
                    if timeouts.stop(task) and isinstance(error, asyncio.CancelledError):
                        raise TimeoutError from error
                    raise
                timeouts.stop(task)
        except (Abandoned, GeneratorExit):
            raise
        except BaseException as error:
            background.note_failure(error)
            reply = _reply_to(error, deadline)
        else:
            reply = _applied(effect, value, deadline)
        finally:
            sending.reset(token)
    if background.lost_track:
        overran_ms = deadline.overran_ms()
        return replace(reply, status=SendStatus.AMBIGUOUS, overran_ms=overran_ms, running=True)
    if not background.has_work:
        return reply
    if reply.status in _DEFINITE and (doubt := await _doubt(reply, background, deadline)):
        reply = Reply(SendStatus.AMBIGUOUS, reason=doubt, overran_ms=deadline.overran_ms())
    return replace(reply, running=True) if background.running() else reply


def _start(
    effect: Effect[Any, Any], key: str, arguments: tuple[Any, ...], deadline: Deadline
) -> Any:
    if deadline.left_s() <= 0:
        raise NotApplied(never_started("its deadline had passed").reason)
    return effect._send(key, *arguments)


def _reply_to(error: BaseException, deadline: Deadline) -> Reply:
    if isinstance(error, NotApplied):
        wait_ms = min(error.retry_after_ms, MAX_DELAY_MS)
        return Reply(SendStatus.REFUSED, reason=scrub(str(error)), retry_after_ms=wait_ms)
    if isinstance(error, Rejected):
        return Reply(SendStatus.REJECTED, reason=scrub(str(error)))
    if isinstance(error, Accepted):
        reply = Reply(SendStatus.ACCEPTED, reason=scrub(str(error)), reference=error.reference)
        return replace(reply, overran_ms=deadline.overran_ms())
    return Reply(SendStatus.AMBIGUOUS, reason=describe(error), overran_ms=deadline.overran_ms())


def _applied(effect: Effect[Any, Any], value: Any, deadline: Deadline) -> Reply:
    if effect._result.takes_as_it_is(value):  # The usual result, which needs no reading back.
        with suppress(ValueError):
            if len(result := jsonvalue.dumps(value)) <= jsonvalue.MAX_BYTES:
                return Reply(SendStatus.APPLIED, result, value=dict(value))
    result, problem = result_bytes(effect, value)
    loaded, wrong = _read_back(effect, value, result)
    if wrong:
        reason = f"its result {wrong}"
        return Reply(SendStatus.AMBIGUOUS, reason=reason, overran_ms=deadline.overran_ms())
    return Reply(SendStatus.APPLIED, NOT_STORED if problem else result, problem, value=loaded)


async def _doubt(reply: Reply, background: Background, deadline: Deadline) -> str:
    """Why the work that an effect left behind makes its answer no proof, or empty."""
    if left := background.running():
        with suppress(asyncio.CancelledError):  # The sidecar stops, and records what it knows.
            await background.wait(lambda: not background.running(), deadline.left_s())
        if background.running():
            return "it left a task or a thread running past its timeout"
        if reply.status is not SendStatus.APPLIED and not all(it.cancelled() for it in left):
            return f"it refused while a task or a thread of its own was running: {reply.reason}"
    if error := background.error():
        return f"a task or a thread that it left behind raised {describe(error)}"
    return ""


async def _in_thread(start: Callable[[], Any], lease: Lease) -> Any:
    """A thread cannot be cancelled, so it is waited for, under a lease that is still renewed."""
    future = calls.start_thread(start)
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            if lease.abandoned:
                raise Abandoned from None
    return future.result()


def result_bytes(effect: Effect[Any, Any], value: Any) -> tuple[bytes, str]:
    """The result to store, and why it cannot be stored."""
    try:
        try:
            result, fits = effect._result.dump(value), True
        except ValueError:
            result, fits = ANYTHING.dump(value), False
            with suppress(BadInput):  # What the type does not name must not reach a receipt.
                result = effect._result.dump(effect._result.load(result))
        effect._result.require_steady(result)
        effect._result.require_same_members(value, result, texts=fits)
    except Exception as error:
        return b"null", f"its result {scrub(str(error))}"
    if len(result) > jsonvalue.MAX_BYTES:
        return b"null", f"its result is larger than {jsonvalue.MAX_BYTES} bytes"
    return result, ""


def misfit(effect: Effect[Any, Any], value: Any, stored: bytes) -> str:
    """Why a value, which `result_bytes` gave as `stored`, lacks the effect's declared type."""
    return _read_back(effect, value, stored)[1]


def _read_back(effect: Effect[Any, Any], value: Any, stored: bytes) -> tuple[Any, str]:
    shape = effect._result
    try:
        if stored == b"null" and value is not None and shape.annotation is not Any:
            stored = ANYTHING.dump(value)  # It may only be too large to store.
        return shape.load(stored), ""
    except Exception as error:
        return None, f"{UNFIT}: {scrub(str(error))}"


UNCONFIRMED = never_started("its intent was not confirmed")
STUCK = Reply(SendStatus.AMBIGUOUS, reason="its code could not be stopped", running=True)


class Dispatch:
    """It holds a permit, which `leave` or `report` gives back."""

    send: Send
    deadline: Deadline
    started = False
    """The effect has been called."""
    ended = False

    def __init__(
        self,
        brakes: Brakes,
        permit: Permit,
        effect: Effect[Any, Any],
        intent: SendIntent,
        mark: Fence,
    ) -> None:
        """`mark` is the fence that its stored send has."""
        self._brakes = brakes
        self.permit = permit
        self.effect = effect
        self.intent = intent
        self.mark = mark

    def intend(self, clock: Clock, rule: Callable[..., T], given: object, change: Change) -> T:
        """The rule that records the intent. Each run of it starts the deadline anew."""
        self.deadline = Deadline(clock, self.intent.terms.timeout_ms)
        return rule(change, self.mark, self.intent, given)

    async def run(self, lease: Lease, key: str, arguments: tuple[Any, ...]) -> Reply:
        """Send, once the intent is durable, and have the reply stored."""
        engine, effect = lease.engine, self.effect
        lapsed = lease.lost or engine.clock.latest_ms() >= lease.record.stamp.lease_until_ms
        if lapsed or lease.abandoned:
            why = "its worker lost the lease" if lapsed else "the sidecar stopped"
            self.report(lease, unsent := never_started(why))
            return unsent
        background, self.started = Background(effect._send), True
        try:
            with engine.observer.span("send", lease.record, step=self.intent.step, key=key):
                reply = await send(
                    effect, key, arguments, self.send.number, self.deadline, lease, background
                )
        except BaseException as error:
            if isinstance(error, Abandoned) and engine.outlived:
                self.report(lease, STUCK)
            self.leave()
            background.close()
            raise
        self.report(lease, reply)
        if reply.running and not background.lost_track:
            self._await_ending(lease, background)
        else:
            background.close()
        return reply

    def leave(self, reply: Reply | None = None) -> None:
        if not self.ended:
            self.ended = True
            self._brakes.leave(self.permit, reply if self.started else None)

    def report(self, lease: Lease, reply: Reply) -> None:
        self.leave(reply)
        step = self.intent.step
        lease.commit_eventually(partial(sends.take_reply, lease.fence, step, self.mark, reply))

    def _await_ending(self, lease: Lease, background: Background) -> None:
        """No worker waits for what a send left running. Its ending is evidence, like a reply."""
        ended = background.outlive()

        def report(_: object) -> None:
            at_ms = lease.engine.clock.latest_ms()
            lease.commit_eventually(partial(sends.take_ending, self.intent.step, self.mark, at_ms))

        lease.stuck.leave_running(ended, lease)
        ended.add_done_callback(report)
