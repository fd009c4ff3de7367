"""The production runtime on a store in memory, able to die and start again inside one process."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from onceward.app.backend import policy_of
from onceward.app.sidecar import options_of
from onceward.core import jsonvalue
from onceward.core.change import Change, LeaseLost
from onceward.core.record import Record
from onceward.core.rules import waits
from onceward.core.rules.attempts import Brake
from onceward.core.states import State
from onceward.plugins import resources
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import Effect
from onceward.runtime.brakes import Brakes, Permit, ProviderLimits
from onceward.runtime.engine import Engine
from onceward.runtime.node import Node
from onceward.runtime.telemetry import Observer
from onceward.settings.model import Settings
from onceward.store.protocol import OutboxEvent, Write
from onceward.store.records import Encoder
from onceward.store.sqlite import SqliteStore
from onceward.transport.message import DeadLetter, Mark

_STOP_S = 5
_LEFT_RUNNING_S = 10


class Clock:
    """Give it to a sidecar or a drill, and read it in a fake provider that lags or forgets.

    It never skips while plugin code runs, so real sockets, threads and timeouts work as usual.
    """

    def __init__(self) -> None:
        self._skipped_s = 0.0

    def now(self) -> float:
        """Seconds since 1970."""
        return time.time() + self._skipped_s

    def _monotonic(self) -> float:
        return time.monotonic() + self._skipped_s

    def _skip(self, seconds: float) -> None:
        self._skipped_s += max(0.0, seconds)


class Hooks(Observer):
    """The points inside the sidecar at which a drill watches, and injects a crash."""

    async def before_intent(self, effect: Effect[Any, Any]) -> None:
        """Takes no time from the send's deadline, which has not begun."""

    def committing(self, change: Change) -> None: ...


class Host:
    """Holds what outlives a crash: the store, the clock and the published events."""

    node: Node

    def __init__(self, catalog: Catalog, settings: Settings, clock: Clock, real_time: bool) -> None:
        self._catalog = catalog
        self.policy = policy_of(settings)
        self.clock = clock
        self.hooks = Hooks()
        self._dead = False
        self.published: list[dict[str, Any]] = []
        self._options = options_of(settings)
        self._real_time = real_time
        self._store = SqliteStore(None, wall=clock.now)
        self._topics = _Topics(self.published)
        self._seen = _SeenIds()

    async def start(self) -> None:
        await self._store.open()
        await self._boot()

    async def close(self) -> None:
        self.kill()
        try:
            await self.node.stop(_STOP_S)
        finally:
            await self._store.close()

    def kill(self) -> None:
        """From this moment the process stores, sends and publishes nothing."""
        self._dead = True
        self.node.abort()

    @contextmanager
    def clients(self) -> Iterator[None]:
        """For calling plugin code from outside the worker."""
        token = resources.opened.set(self.node.clients)
        try:
            yield
        finally:
            resources.opened.reset(token)

    async def _boot(self) -> None:
        clock, observers, topics = self.clock, [self._seen, self.hooks], self._topics
        encoder = _WhileAlive(self.hooks, lambda: not self._dead and self.node is node)
        engine = Engine(
            self._store,
            self.policy,
            observers,
            encoder=encoder,
            wall=clock.now,
            monotonic=clock._monotonic,
        )
        brakes = partial(_Brakes, self.hooks.before_intent)
        node: Node = Node(
            engine, self._catalog, self._options, topics, lambda _: topics, brakes=brakes
        )
        self.node = node
        self._dead = False
        await node.start()

    async def _restart(self) -> None:
        await self.node.stop(_STOP_S)
        orphans = [it.id for it in await self.records() if it.stamp.lease_until_ms]
        await self._boot()
        for id in orphans:
            await self.node.engine.submit(id, _run_out_lease)

    async def records(self) -> list[Record]:
        return [it for it in await self.node.engine.records(list(self._seen.ids)) if it]

    async def rest(self) -> float | None:
        """Do all that is due now. Returns the time at which more is."""
        while True:
            if self._dead:
                await self._restart()
            node = self.node
            await node.engine.committer.drain()
            await asyncio.sleep(0)  # An admitted action is handed to the worker by a callback.
            if node.worker and node.worker.tasks:
                await node.worker.drain()
                continue
            if node.worker and (left_running := node.worker.stuck.left_running):  # In real time.
                await asyncio.wait(left_running, timeout=_LEFT_RUNNING_S)
                left_running.clear()
                continue
            await node.waker.sweep()
            wake_ms = await node.waker.catch_up()
            claimed = await self._store.claim(0, dict.fromkeys(node.lanes(), 0), 0)
            due_ms = min(filter(None, [wake_ms, claimed.next_due_ms]), default=None)
            if node.worker and node.worker.tasks:
                continue
            if node.worker and due_ms is not None and due_ms <= self.clock.now() * 1000:
                # It sleeps on the event loop's clock, which does not skip.
                node.worker.scheduler.wake()
            elif not (self._dead or (await self._store.depth([])).outbox):
                return None if due_ms is None else due_ms / 1000
            await asyncio.sleep(0.001)

    async def wait_until(self, when: float, *, skip: bool = False) -> None:
        """Call it at rest. `skip` skips the time even where real time was asked for."""
        left_s = when - self.clock.now() + 0.001
        if self._real_time and not skip:
            await asyncio.sleep(left_s)
        else:
            self.clock._skip(left_s)
        await self._store.ping()  # The runtime tells the time by the store's last reading.

    async def advance(self, seconds: float, *, skip: bool = False) -> None:
        until = self.clock.now() + seconds
        while (due := await self.rest()) is not None and due <= until:
            await self.wait_until(due, skip=skip)
        await self.wait_until(until, skip=skip)
        await self.rest()

    async def run(self, id: str) -> None:
        """Go on until the action, its repairs and its compensations end or wait for someone."""
        while (due := await self.rest()) is not None:
            records = await self.records()
            if not any(it.id == id and (it.stamp.waiting or it.wait) for it in records):
                records = [it for it in records if it.id == id or it.kind != "action"]
            outage = self.node.brakes.waits_out_an_outage
            if not any(_moves_by_itself(it) and not outage(it) for it in records):
                return
            await self.wait_until(due)

    def receipts(self, id: str) -> list[dict[str, Any]]:
        found = [it["data"] for it in self.published if it["type"] == "onceward.receipt"]
        return [receipt for receipt in found if receipt["action"]["id"] == id]


def _moves_by_itself(record: Record) -> bool:
    if record.state is State.RECONCILING and (step := record.open_step):
        return not step.terms.callback_within_ms
    waits_for_others = record.stamp.waiting or record.state is State.QUARANTINED
    return not waits_for_others and waits.moves_at(record) is not None


def _run_out_lease(change: Change) -> None:
    # Waiting for it would take real time at a real provider, and show nothing about a handler.
    change.record.due_ms, change.lease = change.now_ms, "drop"


class _SeenIds(Observer):
    def __init__(self) -> None:
        self.ids: dict[str, None] = {}

    def committed(self, change: Change) -> None:
        self.ids.update(dict.fromkeys(it.id for it in (change, *change.children)))


class _WhileAlive(Encoder):
    def __init__(self, hooks: Hooks, alive: Callable[[], bool]) -> None:
        self._hooks = hooks
        self._alive = alive

    def writes_of(self, changes: Sequence[Change]) -> list[Write]:
        for change in changes:
            self._hooks.committing(change)
        if not self._alive():
            raise LeaseLost
        return super().writes_of(changes)


class _Brakes(Brakes):
    def __init__(
        self, hook: Callable[[Effect[Any, Any]], Awaitable[None]], *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._hook = hook

    def _limits_of(self, provider: str) -> ProviderLimits:
        """A test's provider is never cold, and its sends may wait for one another."""
        return replace(super()._limits_of(provider), ramp=0)

    def enter_at_once(self, record: Record, effect: Effect[Any, Any]) -> None:
        """Every intent gets a commit of its own, so that a fault can come before it."""

    async def enter(self, record: Record, effect: Effect[Any, Any]) -> Permit | Brake:
        await self._hook(effect)
        return await super().enter(record, effect)


class _Topics:
    """Stands where the topics would. Bad input is raised to the test, so no letter is kept."""

    def __init__(self, published: list[dict[str, Any]]) -> None:
        self._published = published
        self._cursor: str | None = None

    async def open(self) -> str | None:
        return self._cursor

    def expect(self, action_id: str, cursor: str | None) -> None: ...

    async def publish(self, events: Sequence[OutboxEvent], cursor: str) -> None:
        self._published += [
            jsonvalue.loads(it.value, max_depth=jsonvalue.MAX_DEPTH + 8)
            for it in events
            if it.kind != "history"
        ]
        self._cursor = cursor

    async def close(self) -> None: ...

    async def put(self, letters: Sequence[DeadLetter]) -> None: ...

    async def page(
        self, *, after: str | None = None, limit: int, marked: bool = False
    ) -> list[DeadLetter]:
        return []

    async def get(self, ids: Sequence[str]) -> list[DeadLetter]:
        return []

    async def mark(self, ids: Sequence[str], mark: Mark) -> None: ...
