"""Claiming due actions, keeping their leases, and doing what each one needs."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Sequence

from onceward.core import indexes
from onceward.core.change import Change, LeaseLost
from onceward.core.record import Record
from onceward.core.rules import attempts, gate
from onceward.core.rules.attempts import Duty
from onceward.core.states import State
from onceward.errors import Unavailable
from onceward.plugins.catalog import Catalog
from onceward.runtime import reconciler
from onceward.runtime.attempt import Attempt
from onceward.runtime.brakes import Brakes
from onceward.runtime.clock import wait_for
from onceward.runtime.committer import MAX_BATCH
from onceward.runtime.engine import Engine
from onceward.runtime.gate import Gate
from onceward.runtime.lease import Lease
from onceward.runtime.program import Program
from onceward.runtime.review import Reviewer
from onceward.runtime.slots import Slots
from onceward.runtime.telemetry import log
from onceward.store.protocol import Stored, shard_of
from onceward.store.records import Unreadable, unpack


class Worker:
    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        brakes: Brakes,
        lanes: Sequence[str],
        concurrency: int,
        handler_timeout_s: float,
    ) -> None:
        """Handlers run in a copy of the current context, which holds the open resources."""
        self._engine = engine
        self._catalog = catalog
        self._brakes = brakes
        self._gate = Gate(engine)
        self._reviewer = Reviewer(engine, catalog, self._gate)
        self._context = contextvars.copy_context()
        self._handler_timeout_s = handler_timeout_s
        self._lanes = deque(lanes)
        self._slots = Slots(lanes, concurrency)
        self._backlog = [set(lanes) for _ in range(engine.store.shards)]
        """By shard, the lanes that may have due actions."""
        self._behind: set[str] = set()
        """The lanes in which actions are known to wait for a slot."""
        self._look_at = [0.0] * engine.store.shards
        self._wake = asyncio.Event()
        self._freed = asyncio.Event()
        self._attempts: dict[Lease, Attempt] = {}
        self.tasks: dict[Lease, asyncio.Task[None]] = {}

    def reserve(self, lane: str) -> bool:
        """Keep a slot for an action that is being admitted, unless older ones wait for it."""
        if self._brakes.draining or not self._slots.room(lane):
            return False
        for lanes in self._backlog:
            if lane in lanes:
                return False
        self._slots.take(lane)
        return True

    async def reserve_by(self, lane: str, until: float) -> bool:
        """As `reserve`, but wait until a loop time for a busy slot, which saves a claim.

        In a lane that is behind, the action must join the line anyway. A look for older actions
        is waited for too, unless it must go through several shards.
        """
        loop = asyncio.get_running_loop()
        while lane in self._lanes and lane not in self._behind and not self._brakes.draining:
            if loop.time() >= until:
                if until:
                    self._behind.add(lane)
                break
            if len(self._backlog) > 1 and any(lane in lanes for lanes in self._backlog):
                break
            self._freed.clear()
            await wait_for(self._freed, max(0.001, until - loop.time()))
            if self.reserve(lane):
                return True
        return False

    def unreserve(self, lane: str) -> None:
        self._slots.take(lane, -1)
        self._freed.set()
        if any(self._backlog):
            self._wake.set()

    def start(self, record: Record, *, begun: bool = False) -> None:
        """Serve a leased action in a slot that was taken for it."""
        lease = Lease(self._engine, record)
        self._engine.committer.leased[record.id] = record
        work = self._serve(lease, begun)
        self.tasks[lease] = asyncio.create_task(work, context=self._context.copy())

    async def listen(self) -> None:
        async for lanes in self._engine.store.listen("due"):
            self.wake(lanes)

    def wake(self, lanes: Sequence[str] = ()) -> None:
        """Look for due actions now, in these lanes or in all."""
        if ours := set(self._lanes).intersection(lanes or self._lanes):
            for backlog in self._backlog:
                backlog |= ours
            self._wake.set()

    async def claim(self) -> None:
        """Sleeps until a signal or the next due time. It also looks once in each lease period,
        which is early enough to learn of any lease before it runs out."""
        loop = asyncio.get_running_loop()
        shards = deque(range(len(self._backlog)))
        while True:
            self._wake.clear()
            shards.rotate()
            self._lanes.rotate()
            claimed = [await self._claim_from(shard) for shard in shards]
            if not any(claimed):
                await wait_for(self._wake, max(0.001, min(self._look_at) - loop.time()))

    async def _claim_from(self, shard: int) -> bool:
        engine, backlog, loop = self._engine, self._backlog[shard], asyncio.get_running_loop()
        if loop.time() >= self._look_at[shard]:
            backlog.update(self._lanes)
            self._look_at[shard] = loop.time() + engine.policy.lease_ms / 1000
        wanted = self._slots.take_among([it for it in self._lanes if it in backlog], MAX_BATCH)
        if not wanted:
            return False
        idle = {lane: 0 for lane in self._lanes if lane not in backlog}
        backlog.difference_update(wanted)  # A signal during the call marks them again.
        unused = dict(wanted)
        try:
            claimed = await engine.store.claim(shard, wanted | idle, engine.policy.lease_ms)
            for record in filter(None, map(self._readable, claimed.records)):
                unused[record.lane] -= 1
                self.start(record)
        except BaseException:
            backlog.update(wanted)
            raise
        finally:
            for lane, count in unused.items():
                self._slots.take(lane, -count)
        full = [lane for lane, count in unused.items() if not count]
        backlog.update(full)
        self._behind = self._behind.difference(wanted).union(full)
        self._freed.set()
        if claimed.next_due_ms is not None:
            wait_s = (claimed.next_due_ms - engine.clock.now_ms()) / 1000
            if full and wait_s <= 0:  # That is a full lane's backlog, which hides the others' time.
                wait_s = 0.1
            self._look_at[shard] = min(self._look_at[shard], loop.time() + wait_s)
        return True

    def _readable(self, stored: Stored) -> Record | None:
        try:
            return unpack(stored)
        except Unreadable as error:
            self._engine.observer.alarm("unreadable_record", str(error))
            return None

    async def renew(self) -> None:
        store, lease_ms = self._engine.store, self._engine.policy.lease_ms
        while True:
            await asyncio.sleep(lease_ms / 3000)
            for lease, attempt in list(self._attempts.items()):
                if attempt.stop_if_overdue(self._handler_timeout_s):
                    lease.lost = True
                    self.tasks[lease].cancel()
            by_shard: dict[int, list[Lease]] = {}
            for lease in self.tasks:
                if not lease.lost:
                    by_shard.setdefault(shard_of(lease.id, store.shards), []).append(lease)
            for shard, leases in by_shard.items():
                held = [(lease.id, lease.lane, lease.stamp) for lease in leases]
                for lease, kept in zip(
                    leases, await store.renew(shard, held, lease_ms), strict=True
                ):
                    lease.lost |= not kept

    async def drain(self) -> None:
        while self.tasks:
            await asyncio.wait(list(self.tasks.values()))

    def abandon(self) -> None:
        for lease, task in self.tasks.items():
            lease.abandoned = True
            task.cancel()

    async def _serve(self, lease: Lease, begun: bool) -> None:
        engine = self._engine
        try:
            duty = Duty.RUN if begun else await self._begin(lease)
            record = lease.record
            if record.fence == lease.fence and duty is not Duty.NOTHING:
                await self._do(duty, lease, Program(self._catalog, record))
            if record.kind == "repair" and lease.record.terminal:
                await engine.apply_to_index(indexes.linking_to(lease.id), gate.nudge)
        except (LeaseLost, Unavailable):
            pass  # The lease runs out, and the action is claimed again.
        except Exception:
            log.exception("the worker failed", action=lease.id)
        finally:
            del self.tasks[lease]
            self._attempts.pop(lease, None)
            engine.committer.leased.pop(lease.id, None)
            self.unreserve(lease.lane)

    async def _begin(self, lease: Lease) -> Duty:
        record, engine = lease.record, self._engine
        brake = None
        if record.brake and record.state is State.PENDING:
            brake = self._brakes.halt(record.handler_type, record.brake)
            if brake and brake.cause in ("paused", "breaker"):
                # This claim may come of a resume whose signal is still on its way.
                await self._brakes.refresh()
                brake = self._brakes.halt(record.handler_type, record.brake)

        def begin(change: Change) -> Duty:
            return attempts.begin(change, lease.fence, brake)

        # A first attempt does not wait, so that its beginning shares the commit of its intent.
        # Later ones do, so that a handler that kills the process is counted and stopped.
        if record.stamp.fence == 1 and record.state is State.PENDING:
            trial = Change(record.id, record, engine.clock.now_ms(), engine.policy)
            if begin(trial) is Duty.RUN:
                lease.begin_with(begin)
                return Duty.RUN
        return await lease.commit(begin)

    async def _do(self, duty: Duty, lease: Lease, program: Program) -> None:
        engine = self._engine
        if duty is Duty.RUN:
            attempt = Attempt(engine, self._gate, self._brakes, lease, program)
            self._attempts[lease] = attempt
            with engine.observer.span("attempt", lease.record):
                await attempt.run()
        elif duty is Duty.RECONCILE:
            await reconciler.reconcile(engine, lease, program)
        elif duty is Duty.REVIEW:
            await self._reviewer.review(lease, program)
        else:
            await reconciler.audit(engine, lease, program)
