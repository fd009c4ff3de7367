"""Batches of messages: each ends up durable in the store or as a dead letter (R11)."""

import asyncio
from collections.abc import Awaitable, Sequence

from onceward.errors import BadInput, OncewardError, Unavailable
from onceward.runtime.admit import Admitted, Admitter
from onceward.runtime.control import Controller
from onceward.runtime.engine import Engine
from onceward.runtime.telemetry import log
from onceward.secrets import describe
from onceward.transport.cloudevents import decode
from onceward.transport.message import DeadLetter, DeadLetters, Message

Taken = Admitted | DeadLetter | None
"""What became of a message. None is a control event that was carried out."""

_PATIENCE_S = 0.25
"""How long a batch may wait for busy workers in all, before the rest is left to be claimed."""


def via_of(message: Message) -> str:
    return f"{message.topic}/{message.partition}/{message.offset}"


class Intake:
    def __init__(
        self,
        engine: Engine,
        admitter: Admitter,
        controller: Controller,
        dead: DeadLetters,
        *,
        actions_topic: str | None = None,
        control_topic: str | None = None,
    ) -> None:
        """A message from neither topic, such as a file's line, may be any kind of event."""
        self._engine = engine
        self._admitter = admitter
        self._controller = controller
        self._dead = dead
        self._actions_topic = actions_topic
        self._control_topic = control_topic

    async def take(self, messages: Sequence[Message]) -> list[Taken]:
        """After `Unavailable`, give the same batch again."""
        begun: list[Awaitable[Admitted | None] | Exception] = []
        wait_until = asyncio.get_running_loop().time() + _PATIENCE_S
        for message in messages:
            try:
                begun.append(await self._begin(message, wait_until))
            except Exception as error:
                begun.append(error)
                if isinstance(error, Unavailable):
                    break

        taken: list[Taken] = []
        outage = None
        for message, work in zip(messages, begun, strict=False):
            try:
                if isinstance(work, Exception):
                    raise work
                taken.append(await work)
            except Unavailable as error:
                outage = error
            except Exception as error:
                taken.append(self._letter(message, error))
        if outage:
            raise outage
        await self.bury([it for it in taken if isinstance(it, DeadLetter)])
        return taken

    async def bury(self, letters: Sequence[DeadLetter]) -> None:
        if letters:
            await self._dead.put(letters)
        for letter in letters:
            self._engine.observer.dead_letter(letter.code, letter.reason, via_of(letter.message))

    async def _begin(self, message: Message, wait_until: float) -> Awaitable[Admitted | None]:
        event, via = decode(message), via_of(message)
        if not event.type.startswith("onceward.") and message.topic != self._control_topic:
            return await self._admitter.begin(
                event, via, received_ms=message.timestamp_ms, wait_until=wait_until
            )
        if message.topic == self._actions_topic and event.type != "onceward.cancel":
            raise BadInput(
                "unauthorized",
                f"of the control events, the actions topic takes only onceward.cancel; "
                f"send {event.type[:200]} to {self._control_topic}",
            )
        work = asyncio.create_task(self._controller.take(event, via, message.timestamp_ms))
        # If the batch is given up meanwhile it comes again, and nobody asks how this went.
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        if event.type == "onceward.incident":
            await asyncio.wait([work])  # The events behind it must find it in force.
        else:
            await asyncio.sleep(0)  # It joins the line for the next commit in its turn.
        return work

    def _letter(self, message: Message, error: Exception) -> DeadLetter:
        now_ms = self._engine.clock.now_ms()
        if isinstance(error, OncewardError):
            return DeadLetter(message, getattr(error, "code", "refused"), str(error), now_ms)
        # A fault of ours must not block the partition either. The event can be redriven.
        log.error("an event could not be taken", via=via_of(message), exc_info=error)
        return DeadLetter(message, "refused", f"Onceward failed on it: {describe(error)}", now_ms)
