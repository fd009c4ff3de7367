"""One send's way from its permit, through its intent, to its stored reply (R1, R7, R17)."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from onceward.core.change import Change
from onceward.core.record import Fence, Send, SendStatus
from onceward.core.rules import sends
from onceward.core.rules.sends import Reply, SendIntent
from onceward.plugins.effects import Effect
from onceward.runtime import sending
from onceward.runtime.brakes import Brakes, Permit
from onceward.runtime.calls import Background
from onceward.runtime.clock import Clock
from onceward.runtime.engine import Lease

T = TypeVar("T")

UNCONFIRMED = sending.never_started("its intent was not confirmed")
STUCK = Reply(SendStatus.AMBIGUOUS, reason="its code could not be stopped", running=True)


class Dispatch:
    """It holds a permit, which `leave` or `report` gives back."""

    send: Send
    deadline: sending.Deadline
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
        self.deadline = sending.Deadline(clock, self.intent.terms.timeout_ms)
        return rule(change, self.mark, self.intent, given)

    async def run(self, lease: Lease, key: str, arguments: tuple[Any, ...]) -> Reply:
        """Send, once the intent is durable, and have the reply stored."""
        engine, effect = lease.engine, self.effect
        lapsed = lease.lost or engine.clock.latest_ms() >= lease.record.stamp.lease_until_ms
        if lapsed or lease.abandoned:
            why = "its worker lost the lease" if lapsed else "the sidecar stopped"
            self.report(lease, unsent := sending.never_started(why))
            return unsent
        background, self.started = Background(effect._send), True
        try:
            with engine.observer.span("send", lease.record, step=self.intent.step, key=key):
                reply = await sending.send(
                    effect, key, arguments, self.send.number, self.deadline, lease, background
                )
        except BaseException as error:
            if isinstance(error, sending.Abandoned) and engine.outlived:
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
