"""What every part of the runtime works with: the store, its clock, the commit path and leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product, starmap
from typing import Any, TypeVar

from onceward.core import indexes, pauses
from onceward.core.change import Change, LeaseLost, Policy, RulesChanged
from onceward.core.identity import is_action_id
from onceward.core.naming import Name, Names, Naming, alias
from onceward.core.record import Record
from onceward.core.states import TERMINAL, State
from onceward.errors import BadInput
from onceward.runtime.budgets import Budgets
from onceward.runtime.clock import Clock, Timeouts
from onceward.runtime.committer import MAX_BATCH, Committed, Committer, Rule
from onceward.runtime.keyrules import KeyRules, Validate, load_halts
from onceward.runtime.paging import load, resolve
from onceward.runtime.pinned import Pinned, update_fact
from onceward.runtime.stuck import StuckWork
from onceward.runtime.telemetry import Observer, Observers, log
from onceward.store.protocol import Position, Store
from onceward.store.records import Encoder, Unreadable, unpack

LONGEST_COMMIT_MS = 60_000
"""A move is timed when it is decided, and shows in an index or the outbox when it is stored."""
T = TypeVar("T")


def no_action(id: str) -> BadInput:
    return BadInput("not_found", f"there is no action {id[:80]}")


class Engine:
    """Made inside the event loop. It can be used once its store is open."""

    def __init__(
        self,
        store: Store,
        policy: Policy,
        observers: Sequence[Observer] = (),
        *,
        encoder: Encoder | None = None,
        wall: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self.observer = Observers(observers)
        self.clock = Clock(store, wall, monotonic)
        self.timeouts = Timeouts()
        self.pinned = Pinned(store)
        self.key_rules = KeyRules(store, self.pinned, self.clock, policy, self._alias_stored)
        self.committer = Committer(
            store, self.clock, self.pinned, self.key_rules, encoder or Encoder(), self.observer
        )
        self.submit = self.committer.submit
        self.budgets = Budgets(store, self.clock, self.committer, self.key_rules)
        self.observer.add(self.budgets)
        self.outlived = False
        """The process goes on after a stop, and so does a thread that is still sending."""

    @property
    def policy(self) -> Policy:
        return self.key_rules.policy

    async def records(self, ids: Sequence[str]) -> list[Record | None]:
        found = [unpack(stored) if stored else None for stored in await self.store.load(ids)]
        return [it if it and it.is_action else None for it in found]

    async def record(self, action_id: str) -> Record:
        found = (await self.records([action_id]))[0] if is_action_id(action_id) else None
        if found is None:
            raise no_action(action_id)
        return found

    async def locate(self, names: Names) -> str:
        """The id under which an action is stored, or would be."""
        ids = names.ids or [names.current.id]
        found, _ = await resolve(self.store, ids)
        if names.incomplete and not found:
            raise BadInput("missing_key", names.incomplete)
        return next((found[id] for id in ids if id in found), names.current.id)

    async def take_name(self, names: Names, action: Record) -> str:
        """Give an action this name too, unless it is taken. Returns the action that has it."""
        try:
            owner, _ = await self.submit(names.current.id, partial(alias, names, action), names.ids)
            return owner
        except RulesChanged:
            return await self.take_name(names, action)

    async def _alias_stored(self, naming: Naming, validate: Validate | None) -> None:
        """Give each stored action of a type the name that its repeat would have today.

        An action that changes its state meanwhile can slip past the walk. So those that have moved
        are walked again, until none of them needed an alias.
        """
        type, since_ms = naming.rule.type, 0
        states = sorted(State, key=TERMINAL.__contains__)
        lists = [indexes.UNARRIVED, *starmap(indexes.by_state, product(states, naming.types))]
        log.info("giving stored actions their new names", type=type)
        while True:
            began_ms, again = self.clock.now_ms() - LONGEST_COMMIT_MS, not since_ms
            async for page in self.pages(*lists, since_ms=since_ms):
                records = (await load(self.store, [at.id for at in page])).records
                wanted = [
                    (name, it) for it in records if (name := self._alias_for(naming, it, validate))
                ]
                taken, _ = await resolve(self.store, [name.id for name, _ in wanted])
                free = [(Names(name, ()), it) for name, it in wanted if name.id not in taken]
                again |= bool(await asyncio.gather(*[self.take_name(*it) for it in free]))
            if not again:
                return
            since_ms = max(1, began_ms)

    def _alias_for(self, naming: Naming, record: Record, validate: Validate | None) -> Name | None:
        """With `validate`, only an action that has sent needs one. Others get it when they run."""
        if record.type not in naming.types or record.kind != "action" or not record.key:
            return None
        with suppress(BadInput):  # No event can have that key today.
            namespace = self.policy.namespace
            fields = (
                validate(naming.fields_of(namespace, record)) if validate and record.steps else None
            )
            names = naming.of_action(namespace, record, fields)
            if names.current.id != record.id and (fields or not validate):
                return (names.validated_only() if validate else names).current
        return None

    async def pages(self, *indexes: str, since_ms: int = 0) -> AsyncIterator[list[Position]]:
        """Walk each index from its lowest score up to what is added while it is walked."""
        for index in indexes:
            after = Position(since_ms, "0" * 24) if since_ms else None
            until_ms = self.clock.latest_ms()
            while page := await self.store.scan(index, after=after, limit=MAX_BATCH):
                yield page
                after = page[-1]
                if len(page) < MAX_BATCH or after.score > until_ms:
                    break

    async def apply_to_index(self, index: str, rule: Rule[None]) -> None:
        async for page in self.pages(index):
            await self.apply_to(page, rule)

    async def apply_to(self, page: Sequence[Position], rule: Rule[T]) -> list[tuple[T, Record]]:
        """An unreadable record raises an alarm, has no outcome, and does not hold up the others."""
        changes, outcomes = [self.submit(position.id, rule) for position in page], []
        for outcome in await asyncio.gather(*changes, return_exceptions=True):
            if not isinstance(outcome, BaseException):
                outcomes.append(outcome)
            elif not isinstance(outcome, Unreadable):
                raise outcome
        return outcomes

    async def halts(self) -> pauses.Halts:
        return await load_halts(self.store)

    async def update_fact(self, name: str, update: Callable[[bytes], bytes]) -> None:
        await update_fact(self.store, name, update)


class Lease:
    """One worker's hold on one action."""

    lost = False
    """The store refused to renew it."""
    abandoned = False
    """The sidecar is exiting, and waits no longer."""
    _begun: Committed[Any] | None = None

    def __init__(self, engine: Engine, record: Record, stuck: StuckWork) -> None:
        self.engine = engine
        self.stuck = stuck
        self.record = record
        """As of this worker's last commit."""
        self.id = record.id
        self.fence = record.fence
        self.lane = record.lane
        self.stamp = record.stamp

    def begin_with(self, rule: Rule[T]) -> None:
        """Submit a rule without waiting for it. If it fails, nothing more is committed."""
        self._begun = self.engine.submit(self.id, partial(self._own, rule))
        self._begun.add_done_callback(self._check)

    def _check(self, begun: Committed[Any]) -> None:
        self.lost |= begun.cancelled() or begun.exception() is not None

    async def commit(self, rule: Rule[T]) -> T:
        if self._begun and self._begun.done():
            self._check(self._begun)  # Its callback may still be in line.
        if self.lost:
            raise LeaseLost
        value, self.record = await self.engine.submit(self.id, partial(self._own, rule))
        return value

    def commit_eventually(self, rule: Rule[None]) -> None:
        """Commit what this worker saw in the background, also after the lease is lost."""
        self.engine.committer.submit_until_stored(self.id, partial(self._own, rule))

    def _own(self, rule: Rule[T], change: Change) -> T:
        """An id that was deleted and used again is another action, whose fences begin anew."""
        if change.after is None or change.after.created_ms != self.record.created_ms:
            raise LeaseLost
        return rule(change)
