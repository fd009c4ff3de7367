"""Doing what each leased action needs, and keeping its lease meanwhile."""

import asyncio
import contextvars
from collections.abc import Container, Sequence
from typing import Any

from onceward.core.change import Change, LeaseLost
from onceward.core.reach import SCOPES, keeps_to_scopes
from onceward.core.record import Record
from onceward.core.rules import attempts
from onceward.core.rules.attempts import Duty
from onceward.core.states import State
from onceward.errors import BadInput, Unavailable
from onceward.plugins.catalog import Catalog
from onceward.runtime.attempt import Attempt
from onceward.runtime.brakes import Brakes
from onceward.runtime.declared import FirstIntents
from onceward.runtime.engine import Engine, Lease
from onceward.runtime.gate import Gate, Reviewer
from onceward.runtime.program import Program
from onceward.runtime.reconciler import Reconciler
from onceward.runtime.sampler import Sampler
from onceward.runtime.scheduler import Scheduler
from onceward.runtime.sending import Dispatch
from onceward.runtime.stops import unsettled_predecessor
from onceward.runtime.stuck import StuckWork
from onceward.runtime.telemetry import log
from onceward.store.protocol import Stored, shard_of
from onceward.store.records import Unreadable, unpack


class Worker:
    def __init__(
        self,
        engine: Engine,
        catalog: Catalog,
        brakes: Brakes,
        me: str,
        lanes: Sequence[str],
        concurrency: int,
        handler_timeout_s: float,
    ) -> None:
        """Handlers run in a copy of the current context, which holds the open resources."""
        self._engine = engine
        self._catalog = catalog
        self._brakes = brakes
        self._gate = Gate(engine)
        self.sampler = Sampler(engine, brakes)
        self._reviewer = Reviewer(engine, catalog, self._gate)
        self.first_intents = FirstIntents(engine, brakes, me)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._handler_timeout_s = handler_timeout_s
        self._attempts: dict[Lease, Attempt] = {}
        self.scheduler = Scheduler(engine, me, lanes, concurrency, self._start_claimed)
        self._isolation = Isolation(self.scheduler, engine.policy.lease_ms / 1000)
        self.stuck = StuckWork(engine.observer, concurrency)
        self.tasks: dict[Lease, asyncio.Task[None]] = {}
        self._has_abandoned = False

    def start(
        self, record: Record, program: Program | None = None, intended: Dispatch | None = None
    ) -> None:
        """Serve a leased action in a slot that was taken for it.

        With a `program`, its attempt has begun in the commit that admitted it.
        """
        lease = Lease(self._engine, record, self.stuck)
        lease.abandoned = self._has_abandoned
        self._engine.committer.leased[record.id] = record
        work = self._serve(lease, program, intended)
        self.tasks[lease] = self._loop.create_task(work, context=self._context.copy())

    def program_of(self, record: Record, loaded: Any = None) -> Program:
        types = self._engine.key_rules.synonyms(record.handler_type)
        return Program(self._catalog, record, types, loaded)

    def _start_claimed(self, stored: Stored, lanes: Container[str]) -> str | None:
        try:
            record = unpack(stored)
        except Unreadable as error:
            self._engine.observer.alarm("unreadable_record", str(error))
            return None
        if record.lane not in lanes:  # Lists are not authenticated.
            if not record.erased:
                why = f"action {record.id} is listed in a lane that is not its own, and is not run"
                self._engine.observer.alarm("tampered", why)
            return None
        self.start(record)
        return record.lane

    async def renew(self) -> None:
        store, lease_ms = self._engine.store, self._engine.policy.lease_ms
        while True:
            await asyncio.sleep(lease_ms / 3000)
            self._stop_late_work()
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

    def _stop_late_work(self) -> None:
        late: dict[asyncio.Future[None], Lease] = {}
        for lease, task in self.tasks.items():
            attempt = self._attempts.get(lease)
            is_overdue = attempt and attempt.stop_if_overdue(self._handler_timeout_s)
            if is_overdue:
                lease.lost = True
                task.cancel()
            if is_overdue or (attempt.is_late() if attempt else task.cancelling()):
                late[task] = lease
        for lease in self.stuck.look(late):
            if attempt := self._attempts.get(lease):
                attempt.give_up()
            lease.lost = True
            self.stuck.leave_running(self.tasks[lease], lease)
            self._release(lease)

    def _release(self, lease: Lease) -> None:
        del self.tasks[lease]
        self._attempts.pop(lease, None)
        self._engine.committer.leased.pop(lease.id, None)
        if not self._isolation.leave(lease):
            self.scheduler.release(lease.lane)

    async def drain(self) -> None:
        while self.tasks:
            # The timeout is for a task that is left behind meanwhile.
            await asyncio.wait(self.tasks.values(), timeout=self._engine.policy.lease_ms / 3000)

    def abandon(self) -> None:
        """Each task begins before it is cancelled, so that it can take back an unsent intent."""
        self._has_abandoned = True
        left = {
            lease: it
            for it, lease in self.stuck.left_running.items()
            if isinstance(it, asyncio.Task)
        }
        for lease, task in (self.tasks | left).items():
            lease.abandoned = True
            self._loop.call_soon(task.cancel)

    async def _serve(
        self, lease: Lease, program: Program | None, intended: Dispatch | None
    ) -> None:
        try:
            program = program or await self._prepare(lease)
            if program is None:
                return
            if program.handler._key_validators.may_change and not await self._take_name(
                lease, program
            ):
                return
            attempt = self._attempts[lease] = Attempt(self._gate, self._brakes, lease, program)
            with self._engine.observer.span("attempt", lease.record):
                await attempt.run(intended)
            if attempt.unreadable:
                self.scheduler.stand_back(lease.lane)
        except (LeaseLost, Unavailable):
            pass  # The lease runs out, and the action is claimed again.
        except Exception:
            log.exception("the worker failed", action=lease.id)
        finally:
            if lease in self.tasks:  # Else it was left behind, and has given its slot back.
                self._release(lease)

    async def _prepare(self, lease: Lease) -> Program | None:
        """Do what a claimed action needs. Returns its program if an attempt has begun."""
        duty = await self._begin(lease)
        if lease.record.fence != lease.fence or duty is Duty.NOTHING:
            return None
        engine, program = self._engine, self.program_of(lease.record)
        if duty is Duty.RECONCILE:
            await Reconciler(engine, self.sampler, lease, program).reconcile()
        elif duty is Duty.LATE_LOOKUP:
            await Reconciler(engine, self.sampler, lease, program).look_after_the_ending()
        elif duty is Duty.RUN or await self._reviewer.review(lease, program):
            return program
        return None

    async def _begin(self, lease: Lease) -> Duty:
        record, engine = lease.record, self._engine
        brake = self._brakes.halt(record, record.brake) if record.brake else None
        if brake and brake.wait:  # It may have been woken by a resume whose signal is on its way.
            await self._brakes.refresh()
        is_next = record.links and record.state is State.PENDING
        predecessor = await unsettled_predecessor(engine, record) if is_next else None

        def begin(change: Change) -> Duty:
            return attempts.begin(change, lease.fence, predecessor)

        # A first attempt does not wait, so that its beginning shares the commit of its intent.
        # Later ones do, so that a handler that kills the process is counted and stopped.
        is_first = record.stamp.fence == 1 and record.state is State.PENDING
        if is_first or record.crashes or record.unfinished_reads:
            duty = begin(Change(record.id, record, engine.clock.now_ms(), engine.policy))
            if attempts.runs_alone(record, duty):
                await self._isolation.enter(lease)
            elif is_first and duty is Duty.RUN:
                lease.begin_with(begin)
                return Duty.RUN
        return await lease.commit(begin)

    async def _take_name(self, lease: Lease, program: Program) -> bool:
        """Claim the key as the handler's validators give it. If it is taken, this action ends."""
        if SCOPES in lease.record.remembered:
            naming = await self._engine.key_rules.ready(lease.record.type)
            if not keeps_to_scopes(lease.record, naming, program.scope_fields()):
                reason = "its handler reads its scope as one that its proposer may not use"
                await lease.commit(lambda change: attempts.reject(change, lease.fence, reason))
                return False
        if not (validated := program.validated_fields()):
            return True
        engine, record, (fields, spelled) = self._engine, lease.record, validated
        naming = await engine.key_rules.ready(record.type, program.handler._key_validators.apply_to)
        try:
            names = naming.of_action(engine.policy.namespace, record, fields)
        except BadInput:  # Such as a blank, which names nothing.
            return True
        # An action that sent before its handler had these validators has only this other name.
        separate = names.validated_only()
        if not spelled or await engine.locate(separate) != separate.current.id:
            names = separate
        owner = lease.id if names.current.id == lease.id else await engine.take_name(names, record)
        if owner != lease.id:
            await lease.commit(lambda change: attempts.end_as_repeat(change, lease.fence, owner))
        return owner == lease.id


class Isolation:
    """Runs one suspect at a time, while its worker runs nothing else (R20).

    `core.rules.suspects` says which actions are suspects. One that waits here keeps its lease, but
    has no slot and has not begun, so it is not blamed if another ends the process. Suspects and
    other actions have the worker by turns, so that neither waits for all of the others.
    """

    def __init__(self, scheduler: Scheduler, turn_s: float) -> None:
        self._scheduler = scheduler
        self._turn_s = turn_s
        self._turn_ends_at = 0.0
        self._suspects: set[Lease] = set()
        self._line = asyncio.Lock()
        self._running: Lease | None = None

    async def enter(self, lease: Lease) -> None:
        """Give back the action's slot, and wait until it can run alone."""
        scheduler, loop = self._scheduler, asyncio.get_running_loop()
        self._suspects.add(lease)
        scheduler.release(lease.lane)
        await self._line.acquire()
        self._running = lease
        if scheduler.closed and loop.time() >= self._turn_ends_at:
            scheduler.open()
            await scheduler.wait_until(lambda: False, self._turn_s)
        if not (scheduler.closed or lease.lost):
            scheduler.closed = True
            # An action of many slow steps must not keep the whole worker waiting.
            await scheduler.wait_until(scheduler.is_idle, 2 * self._turn_s)
            self._turn_ends_at = loop.time() + self._turn_s
        if scheduler.stopped or lease.lost:
            raise LeaseLost

    def leave(self, lease: Lease) -> bool:
        """False if the action never entered, and so still has its slot."""
        if lease not in self._suspects:
            return False
        self._suspects.remove(lease)
        if self._running is lease:
            self._running = None
            self._line.release()
        if not self._suspects:
            self._scheduler.open()
        return True
