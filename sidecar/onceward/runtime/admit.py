"""Turning an event into an action, whichever way it came.

Stops go first. Before any action of a batch can run, the batch's cancels are durable, and so is the
stop of each action that one of it supersedes. An action that a later event of its batch stops is
admitted in the same commit as that stop, so no worker can claim it in between.
"""

import asyncio
from collections.abc import Awaitable, Generator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.change import Change, RulesChanged
from onceward.core.reach import SCOPES
from onceward.core.record import Record
from onceward.core.rules import admission
from onceward.core.rules.admission import Answer
from onceward.errors import BadInput, OncewardError, StoreFull
from onceward.plugins.catalog import Catalog
from onceward.runtime.arrivals import Arrival, Checker
from onceward.runtime.committer import Job
from onceward.runtime.engine import Engine
from onceward.runtime.program import Program
from onceward.runtime.sending import Dispatch
from onceward.runtime.stops import Stopping
from onceward.runtime.worker import Worker
from onceward.transport.message import Event


class Conflict(BadInput):
    """The same key came with another payload. The first one stands (R10)."""

    def __init__(self, record: Record, fields: list[str]) -> None:
        differs = f"it differs in {', '.join(fields)}" if fields else "its payload differs"
        super().__init__(
            "conflict",
            f"the action {record.id} already has this key, and is {record.state}; {differs}. "
            "Use a new key for a new action, or a higher actionversion to replace one that has "
            "sent nothing.",
        )
        self.action_id = record.id
        self.fields = fields


class Admitted(Struct, frozen=True, gc=False):
    answer: Answer
    record: Record


class Admitter:
    def __init__(self, engine: Engine, catalog: Catalog, worker: Worker | None = None) -> None:
        self._engine = engine
        self.checker = Checker(engine, catalog)
        self._worker = worker
        self.lanes: dict[str, str] = {}
        """The type of each lane that was admitted to since this was last cleared."""

    async def admit(self, event: Event, via: str, *, proposer: str = "") -> Admitted:
        """Return once the action is durable. Raises `BadInput`, or its subclass `Conflict`."""
        return await (await self.begin(event, via, proposer=proposer))

    async def knows(self, event: Event) -> bool:
        """Whether the event's action is stored, so that to admit it adds nothing to the backlog."""
        id = await self._engine.locate((await self.checker.prepare(event, "")).names)
        return (await self._engine.store.load([id]))[0] is not None

    async def begin(
        self, event: Event, via: str, *, proposer: str = "", received_ms: int | None = None
    ) -> Awaitable[Admitted]:
        """Put one event in line for the next commit."""
        arrival = await self.checker.prepare(event, via, proposer, received_ms)
        stopped = await self.stop_first([arrival])
        return stopped[0] if stopped else await self.submit(arrival)

    async def stop_first(self, batch: Sequence[object]) -> dict[int, asyncio.Future[Any]]:
        """Commit the stops of a batch's `Arrival`s and `Stopping`s, with the actions before them.

        Returns the outcomes of the items that this has settled, by their place in the batch.
        """
        if all(isinstance(it, Arrival) and not it.supersedes for it in batch):
            return {}
        stops = await self._stops_of(batch)
        last_stop = {it.names.current.id: n for n, it in stops.items()}
        settled: dict[int, asyncio.Future[Any]] = {}
        stopping: dict[int, asyncio.Future[Any]] = {}
        for n, it in enumerate(batch):  # It never waits, so one action's rules share a commit.
            if n in stops:
                stopping[n] = asyncio.ensure_future(stops[n].submit())
            if isinstance(it, Arrival):
                it.has_stopped = n in stops
                if not it.left and n < last_stop.get(it.names.current.id, 0):
                    settled[n] = asyncio.ensure_future(self._submit(it, None))
        await asyncio.gather(*stopping.values(), *settled.values(), return_exceptions=True)
        # A successor fails with its stop, since it must not run beside what it supersedes.
        return settled | {
            n: it for n, it in stopping.items() if it.exception() or batch[n] is stops[n]
        }

    async def _stops_of(self, batch: Sequence[object]) -> dict[int, Stopping]:
        """A successor that would be refused stops nothing, so each is first tried on a copy."""
        engine, stops = self._engine, {}
        copies: dict[str, Change] = {}
        if successors := [it.names for it in batch if isinstance(it, Arrival) and it.supersedes]:
            ids = [await engine.locate(it) for it in successors]
            for names, id, record in zip(successors, ids, await engine.records(ids), strict=True):
                copies[names.current.id] = Change(id, record, engine.clock.now_ms(), engine.policy)
        for n, it in enumerate(batch):
            with suppress(OncewardError, RulesChanged):  # The commit finds the same.
                if isinstance(it, Stopping):
                    stops[n] = it
                elif isinstance(it, Arrival) and (copy := copies.get(it.names.current.id)):
                    answer = self._apply(it, copy, take=False)
                    if it.supersedes and answer not in admission.REFUSALS:
                        stops[n] = it.supersedes
                if n in stops and (copy := copies.get(stops[n].names.current.id)):
                    stops[n].rule(copy)
        return stops

    async def submit(self, arrival: Arrival, wait_until: float = 0) -> Awaitable[Admitted]:
        """Put an event in line for the next commit, so that many keep their order and share it.

        Until the loop time `wait_until`, it may wait for a slot of this sidecar's worker.
        """
        proposal, worker = arrival.proposal, self._worker
        if worker and proposal.readable and not (proposal.rule.ordered or proposal.links):
            lane, scheduler = proposal.lane, worker.scheduler
            if scheduler.has_memory_for(lane, len(proposal.payload)) and (
                scheduler.reserve(lane) or await scheduler.reserve_by(lane, wait_until)
            ):
                return self._submit(arrival, worker)
        return self._submit(arrival, None)

    def _submit(self, arrival: Arrival, worker: Worker | None) -> "_Admission":
        self.lanes[arrival.proposal.lane] = arrival.event.type
        job = _Admission(self, arrival, worker)
        self._engine.committer.post(arrival.names.current.id, job)
        return job

    def _apply(self, arrival: Arrival, change: Change, take: bool) -> Answer:
        event, names, latest = arrival.event, arrival.names, arrival.proposal
        current, links = self._engine.key_rules.cached(event.type), latest.links
        if current and current is not arrival.naming:
            by, at_ms = latest.proposer, arrival.received_ms
            again = self.checker.check(current, event, "", by, at_ms)
            if again.names != names or current.renamings != arrival.naming.renamings:
                raise RulesChanged
            latest = again.proposal
        if links or change.after or names.incomplete or change.id != names.current.id:
            name = names.stored_at(change)
            event.reach.require_own(event.type, names, change.after)
            latest = replace(latest, key=name.key, scope=name.scope, links=links)
            if name != names.current:
                namespace = change.policy.namespace
                stored = arrival.naming.spelled_as(namespace, change.record, event.data)
                latest = replace(latest, spellings=(*latest.spellings, *stored))
        answer = admission.admit(change, latest, arrival.delivery, take)
        taken = event.reach.scopes and answer in (Answer.ACCEPTED, Answer.REPLACED)
        if taken and not change.record.terminal:  # Only a worker can run the handler's validators.
            change.record.remembered = {SCOPES: jsonvalue.dumps(event.reach.scopes)}
        return answer


class _Admission(Job):
    """Awaiting it needs a future only until its commit, so a batch of them makes one in all."""

    _record: Record | None = None
    _is_settled = False
    _waiter: "asyncio.Future[None] | None" = None
    _program: Program | None = None
    _intended: Dispatch | None = None
    _may_intend = True

    def __init__(self, admitter: Admitter, arrival: Arrival, worker: Worker | None) -> None:
        """`worker` has kept a slot for the action."""
        self._admitter = admitter
        self._arrival = arrival
        self._worker = worker
        self.candidates = arrival.names.ids

    def rule(self, change: Change) -> Answer:
        arrival = self._arrival
        if self._intended:  # A slow store refuses every intent as late, and must still admit.
            self._intended.leave()
            self._may_intend = False
        self._program = self._intended = None
        answer = self._admitter._apply(arrival, change, self._worker is not None)
        if arrival.supersedes and not (arrival.has_stopped or answer in admission.REFUSALS):
            raise RulesChanged  # Its copy was refused, so it has yet to stop its predecessor.
        if answer is Answer.CONFLICT and not change.dirty:
            # No write guards it, as with a tombstone. A refusal has the key rules read again.
            raise Conflict(change.record, arrival.differing_fields(change.record))
        return answer

    def last_rule(self, change: Change) -> None:
        """A new version or a cancel that shares the write has taken the lease away by now."""
        if (worker := self._worker) and self.value is Answer.ACCEPTED and change.lease == "take":
            self._program = worker.program_of(change.record, self._arrival.loaded)
            if self._may_intend:
                self._intended = worker.first_intents.intend(change, self._program)

    def settle(self, record: Record) -> None:
        self._record, self._is_settled = record, True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        if (worker := self._worker) is None:
            return
        if self._program and not self.error:
            worker.start(record, self._program, self._intended)
            return
        worker.scheduler.release(self._arrival.proposal.lane)
        if self._intended:
            self._intended.leave()
            if not isinstance(self.error, StoreFull):
                worker.first_intents.take_back(self._intended)

    def __await__(self) -> Generator[Any, None, Admitted]:
        if not self._is_settled:
            self._waiter = asyncio.get_running_loop().create_future()
            yield from self._waiter
        if isinstance(self.error, RulesChanged):
            return (yield from self._again().__await__())
        if self.error:
            raise self.error
        assert self._record
        if self.value is Answer.CONFLICT:
            raise Conflict(self._record, self._arrival.differing_fields(self._record))
        return Admitted(self.value, self._record)

    async def _again(self) -> Admitted:
        it = self._arrival
        by, at_ms = it.proposal.proposer, it.received_ms
        return await (
            await self._admitter.begin(it.event, it.delivery.via, proposer=by, received_ms=at_ms)
        )
