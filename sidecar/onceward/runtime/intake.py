"""Batches of messages: each ends up durable in the store or as a dead letter (R11).

On Kafka, an action for which there is no room is left on its partition instead.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace

import msgspec

from onceward.core.reach import Reach
from onceward.errors import BadInput, OncewardError, StoreFull, Unavailable
from onceward.runtime.admit import Admitted, Admitter
from onceward.runtime.arrivals import Arrival
from onceward.runtime.control import Controller
from onceward.runtime.engine import Engine
from onceward.runtime.stops import Stopping
from onceward.runtime.telemetry import log
from onceward.secrets import describe
from onceward.transport.cloudevents import decode
from onceward.transport.message import (
    REDRIVEN_FROM,
    DeadLetter,
    DeadLetters,
    Event,
    Message,
    Reading,
    Stretches,
)

_PERIOD_S = 0.5
_MAX_LANES = 1000
Taken = Admitted | DeadLetter | None
"""What became of a message. None is a control event that was carried out, or an action left."""
_PATIENCE_S = 0.25
"""How long a batch may wait for busy workers in all, before the rest is left to be claimed."""
_FULL_FOR_S = 2
"""How long no action is offered to a store that was full."""
_Item = Arrival | Stopping | Event | Exception | None
"""An action, a cancel, another control event, a refusal, or nothing to do."""


class Backlog:
    """Whether there is room for more actions of a type."""

    def __init__(self, engine: Engine, admitter: Admitter, max_due: int, max_outbox: int) -> None:
        self._engine = engine
        self._admitter = admitter
        self._max_due = max_due
        self._max_outbox = max_outbox
        self._flooding: dict[str, str] = {}
        self._outbox = ""

    @property
    def overload(self) -> bool:
        """Some type is refused."""
        return bool(self._flooding or self._outbox)

    def refusal(self, type: str) -> str:
        """Why no new action of this type is admitted, or empty."""
        return self._flooding.get(type) or self._outbox

    async def watch(self) -> None:
        """Asks the store only while there is work, so an idle sidecar is silent.

        The outbox grows after admission, so it goes on until what was admitted is published.
        """
        types: dict[str, str] = {}  # By lane, with the fullest first.
        has_work = self.overload  # After an outage, no admission may come to end a refusal.
        while True:
            await asyncio.sleep(_PERIOD_S)
            if not (self._admitter.lanes or has_work):
                continue
            is_running = bool(self._engine.committer.leased)
            types |= self._admitter.lanes
            self._admitter.lanes.clear()
            depth = await self._engine.store.depth(list(types)[: 2 * _MAX_LANES])
            fullest = Counter(depth.due).most_common(_MAX_LANES)
            types = {lane: types[lane] for lane, count in fullest if count}
            has_work = bool(is_running or types or depth.outbox)
            due: Counter[str] = Counter()
            for lane, type in types.items():
                due[type] += depth.due[lane]
            self._flooding = {
                type: f"{count} actions of {type} wait for a worker, and max_backlog is reached"
                for type, count in due.items()
                if count >= self._max_due
            }
            self._outbox = ""
            if depth.outbox >= self._max_outbox:
                self._outbox = f"{depth.outbox} events are unpublished, and max_outbox is reached"


def via_of(message: Message) -> str:
    return f"{message.topic}/{message.partition}/{message.offset}"


def _now() -> float:
    return asyncio.get_running_loop().time()


class _Seen:
    """A set of action ids in 2 MiB. It may also seem to hold an id that was never added."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self.clear = self._bits.clear

    def add(self, id: str) -> None:
        if not self._bits:
            self._bits += bytes(1 << 21)
        byte, bit = divmod(int(id[-6:], 16), 8)
        self._bits[byte] |= 1 << bit

    def __contains__(self, id: str) -> bool:
        byte, bit = divmod(int(id[-6:], 16), 8)
        return bool(self._bits and self._bits[byte] >> bit & 1)


def _decode_each(messages: Sequence[Message]) -> list[Event | Exception]:
    events: list[Event | Exception] = []
    for message in messages:
        try:
            events.append(decode(message))
        except Exception as error:
            events.append(error)
    return events


class Intake:
    def __init__(
        self,
        engine: Engine,
        admitter: Admitter,
        controller: Controller,
        dead: DeadLetters,
        *,
        backlog: Backlog | None = None,
        actions_topic: str | None = None,
        control_topic: str | None = None,
        intake_topics: Mapping[str, Reach] = {},
    ) -> None:
        """A message from none of these topics, such as a file's line, may be any kind of event."""
        self._engine = engine
        self._admitter = admitter
        self._controller = controller
        self._dead = dead
        self._actions_topic = actions_topic
        self._control_topic = control_topic
        self._reaches = {
            topic: replace(it, naming=engine.key_rules.cached)
            for topic, it in intake_topics.items()
        }
        self._backlog = backlog
        self._full_until = 0.0
        self._left = _Seen()

    def has_room(self, type: str) -> bool:
        refused = self._backlog and self._backlog.refusal(type)
        return not (refused or self._is_full())

    def _is_full(self) -> bool:
        return bool(self._full_until) and _now() < self._full_until

    def line_of(self, type: str) -> str:
        """The ordered actions of every type share their scope's order."""
        naming = self._engine.key_rules.cached(type)
        return "" if naming and naming.rule.ordered else type

    async def take(
        self, messages: Sequence[Message], reading: Reading | None = None
    ) -> list[Taken]:
        """After `Unavailable`, give the same batch again. Without a `reading`, nothing is left."""
        items, types, left = await self._sort(messages, reading)
        settled = await self._admitter.stop_first(items)
        # Every error is fetched before one is raised, or asyncio would log the others as lost.
        for error in [outcome.exception() for outcome in settled.values()]:
            if isinstance(error, Unavailable):
                if isinstance(error, StoreFull):
                    self._full_until = _now() + _FULL_FOR_S
                raise error

        begun: list[Awaitable[object] | None] = []
        wait_until = _now() + _PATIENCE_S
        for n, it in enumerate(items):
            if n in left or n in settled:
                begun.append(None if n in left else settled[n])
            elif isinstance(it, Arrival):
                begun.append(await self._admitter.submit(it, wait_until))
            else:
                begun.append(
                    await self._control(it, messages[n]) if isinstance(it, Event) else None
                )

        taken: list[Taken] = []
        outage, behind = None, set()
        for n, (message, it, work) in enumerate(zip(messages, items, begun, strict=True)):
            result: object = it if isinstance(it, Exception) else None
            try:
                result = await work if work else result
            except Exception as error:
                result = error
            if reading and n in types:
                if isinstance(result, StoreFull):
                    self._full_until = _now() + _FULL_FOR_S
                    behind.add((message.place, types[n]))
                if n in left or (behind and (message.place, types[n]) in behind):
                    reading.leave(message, types[n])
                    left.add(n)
                    result = None
            if isinstance(result, Unavailable):
                outage = result
            elif isinstance(result, Exception):
                taken.append(self._letter(message, result))
            else:
                taken.append(result if isinstance(result, Admitted) else None)
        if outage:
            raise outage
        await self.publish_dead_letters([it for it in taken if isinstance(it, DeadLetter)])
        for n in left:
            if isinstance(it := items[n], Arrival):
                self._left.add(it.names.current.id)
        return taken

    async def publish_dead_letters(self, letters: Sequence[DeadLetter]) -> None:
        if letters:
            await self._dead.put(letters)
        for letter in letters:
            self._engine.observer.dead_letter(letter.code, letter.reason, via_of(letter.message))

    async def _sort(
        self, messages: Sequence[Message], reading: Reading | None
    ) -> tuple[list[_Item], dict[int, str], set[int]]:
        """What each message is, the types of the actions by place, and the places of those left."""
        items: list[_Item] = []
        types: dict[int, str] = {}
        left: set[int] = set()
        before, going_back = (reading.before, reading.again is not None) if reading else ({}, False)
        behind = {(place, self.line_of(it)) for place in before for it in before[place]}
        if reading and not (behind or going_back):
            self._left.clear()
        checker = self._admitter.checker
        crowded = behind or self._is_full() or (self._backlog and self._backlog.overload)
        events = _decode_each(messages)  # Two passes are faster than one.
        for n, (message, event) in enumerate(zip(messages, events, strict=True)):
            item: _Item = None
            try:
                if isinstance(event, Exception):
                    raise event
                if reading and going_back and reading.skips(message, event.type):
                    pass
                elif event.type.startswith("onceward.") or message.topic == self._control_topic:
                    item = await self._check_control(self._limited(event, message), message)
                else:
                    types[n] = event.type
                    event = self._limited(event, message)
                    via, at_ms = via_of(message), message.timestamp_ms
                    item = checker.at_once(event, via, at_ms)
                    item = item or await checker.prepare(event, via, received_ms=at_ms)
            except Unavailable:
                raise
            except Exception as error:
                item = error if n in types or not going_back else None
            if reading and crowded and n in types:
                line = message.place, self.line_of(types[n])
                known = going_back or self._engine.key_rules.cached(types[n])
                if line in behind or (known and not self.has_room(types[n])):
                    behind.add(line)
                    left.add(n)
                    if isinstance(item, Arrival):
                        item.left = True
                        if going_back or self._may_repeat(item, before.get(message.place, {})):
                            item.supersedes = None
            items.append(item)
        return items, types, left

    def _limited(self, event: Event, message: Message) -> Event:
        """The event with the limits of the topic that it first came from."""
        topic = message.topic
        # Whoever forges this header on the actions topic only limits itself.
        if topic == self._actions_topic and (origin := dict(message.headers).get(REDRIVEN_FROM)):
            topic = origin.decode(errors="replace")
            if topic not in self._reaches:
                raise BadInput("unauthorized", f"kafka_intake has no topic {topic[:249]!r}")
        reach = self._reaches.get(topic)
        return msgspec.structs.replace(event, reach=reach) if reach else event

    def _may_repeat(self, arrival: Arrival, before: Stretches) -> bool:
        """An event that was left before it could make it a conflict, which must stop nothing."""
        stretch = before.get(arrival.event.type)
        return bool(stretch and stretch.inherited) or arrival.names.current.id in self._left

    async def _check_control(self, event: Event, message: Message) -> Stopping | Event:
        if event.type == "onceward.cancel":
            return await self._controller.name_cancel(event, message.timestamp_ms)
        if message.topic == self._actions_topic or message.topic in self._reaches:
            raise BadInput(
                "unauthorized",
                f"of the control events, {message.topic} takes only onceward.cancel; "
                f"send {event.type[:200]} to {self._control_topic}",
            )
        return event

    async def _control(self, event: Event, message: Message) -> Awaitable[None]:
        work = asyncio.create_task(self._controller.take(event, via_of(message)))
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
