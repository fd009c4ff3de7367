"""Waking the actions that wait for a pause, a breaker, a permit, an incident or another action.

Such an action has no due time, so it costs nothing while it waits. Its record says what it waits
for, and all that wait for the same thing are on one wait list. A list is an index, so it is written
in the record's own commit and comes back with it after a recovery.

Waking compares what a list waits for with what is true now, and so needs no memory of what has
happened. Whoever ends a wait or joins a list does that at once. One worker also keeps going round
the lists, which catches what a process left undone when it died.
"""

import asyncio
from contextlib import suppress

from onceward.core import breakers, indexes
from onceward.core.change import Change
from onceward.core.record import Wait
from onceward.core.rules import waits
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load
from onceward.runtime.telemetry import Observer
from onceward.store.protocol import Position
from onceward.store.records import Unreadable

_LAST_ID = "f" * 24
_LISTS_A_TURN = 50
"""So that sweeping takes a bounded share of a worker's time, however many lists there are."""
_HEAD = 8
"""A list's first actions, of which the first readable one is tried."""
_NEXT_TRY_MS = 20


async def wake_all(engine: Engine, wait: Wait) -> None:
    await engine.apply_to_index(indexes.wait_list(wait)[0], waits.wake)


class Waker(Observer):
    def __init__(self, engine: Engine, me: str) -> None:
        self._engine = engine
        self._me = me
        self._timers: dict[Wait, int] = {}
        """When to look at a list."""
        self._wanted: dict[Wait, int] = {}
        """How many actions of a list to wake, since there are permits for them."""
        self._joined: dict[Wait, set[str]] = {}
        """The actions that this process put on each limit's list. It watches those they lead."""
        self._followed: dict[str, None] = {}
        """The actions whose progress others may be waiting for."""
        self._work = asyncio.Event()

    def committed(self, change: Change) -> None:
        before, record = change.before, change.record
        if record.wait and (before is None or before.wait != record.wait):
            if record.wait.kind == "limit":
                self._joined.setdefault(record.wait.listed, set()).add(record.id)
                self._work.set()
            else:
                self.look_at(record.wait)
        is_followed = record.kind == "repair" or (record.stop and record.steps)
        if is_followed and before and waits.progress_of(before) != waits.progress_of(record):
            self._followed[record.id] = None
            self._work.set()

    def look_at(self, wait: Wait, at_ms: int = 0) -> None:
        listed = wait.listed
        self._timers[listed] = min(self._timers.get(listed, at_ms), at_ms)
        self._work.set()

    def wake_next(self, wait: Wait, count: int) -> None:
        self._wanted[wait] = self._wanted.get(wait, 0) + count
        self._work.set()

    async def run(self) -> None:
        clock = self._engine.clock
        while True:
            self._work.clear()
            next_ms = await self.catch_up()
            wait_ms = self._engine.policy.lease_ms if next_ms is None else next_ms - clock.now_ms()
            await wait_for(self._work, max(1, wait_ms) / 1000)

    async def catch_up(self) -> int | None:
        """Do what is due, and return when more is. Whatever an error loses, a sweep finds again."""
        engine = self._engine
        followed, self._followed = self._followed, {}
        for id in followed:
            await engine.apply_to_index(indexes.linking_to(id), waits.wake)
        wanted, self._wanted = self._wanted, {}
        await asyncio.gather(*[self._wake_first(wait, count) for wait, count in wanted.items()])
        joined, self._joined = self._joined, {}
        await asyncio.gather(*[self._watch_if_first(wait, ids) for wait, ids in joined.items()])
        now_ms = engine.clock.now_ms()
        due = [wait for wait, at_ms in self._timers.items() if at_ms <= now_ms]
        for wait in due:
            self._timers.pop(wait, None)
            await self._look(wait)
        return min(self._timers.values(), default=None)

    async def keep_sweeping(self) -> None:
        engine, after = self._engine, None
        while True:
            await asyncio.sleep(engine.policy.lease_ms / 3000)
            (waiting,) = await engine.store.count([indexes.WAITING])
            if waiting and await engine.store.lead("wake", self._me, engine.policy.lease_ms):
                after = await self._sweep_some(after)

    async def sweep(self) -> None:
        """Look at every list."""
        after = None
        while after := await self._sweep_some(after):
            pass

    async def _sweep_some(self, after: Position | None) -> Position | None:
        """One action of each list says what the list waits for. Returns where to go on from."""
        store = self._engine.store
        for _ in range(_LISTS_A_TURN):
            first = await store.scan(indexes.WAITING, after=after, limit=1)
            if not first:
                return None
            page = await load(store, [first[0].id])
            wait = page.records[0].wait if page.records else None
            if wait:
                await self._look(wait.listed)
            after = Position(first[0].score, _LAST_ID) if wait else first[0]
        return after

    async def _look(self, wait: Wait) -> None:
        engine = self._engine
        if wait.kind == "change":
            names, ids = [name for name, _ in wait.facts], [id for id, _ in wait.actions]
            versions = [it.version for it in await engine.store.facts(0, names)] if names else []
            with suppress(Unreadable):  # It has its own alarm, and the other lists must go on.
                records = dict(zip(ids, await engine.records(ids), strict=True)) if ids else {}
                if waits.has_changed(wait, dict(zip(names, versions, strict=True)), records):
                    await wake_all(engine, wait)
            return
        if wait.kind == "limit":
            await self._try_first(wait, 0)
            return
        current = await engine.halts()
        if wait.kind == "breaker" and (probe_ms := breakers.probe_at(current, wait.name)):
            await self._try_first(wait, probe_ms)
        elif wait.kind == "breaker" or wait.name not in current.pauses:
            await wake_all(engine, wait)

    async def _try_first(self, wait: Wait, from_ms: int) -> None:
        """Wake a list's first action, whose send finds out whether the way is clear."""
        engine = self._engine
        first = await engine.store.scan(indexes.wait_list(wait)[0], limit=_HEAD)
        for record in (await load(engine.store, [it.id for it in first])).records[:1]:
            at_ms = max(from_ms, record.wait.until_ms if record.wait else 0)
            if at_ms > engine.clock.now_ms():
                self.look_at(wait, at_ms)
            else:
                await engine.submit(record.id, waits.wake)
                # It may not get as far as a send. If it has to wait again, it is first again.
                self.look_at(wait, engine.clock.now_ms() + _NEXT_TRY_MS)

    async def _watch_if_first(self, wait: Wait, ids: set[str]) -> None:
        first = await self._engine.store.scan(indexes.wait_list(wait)[0], limit=1)
        if first and first[0].id in ids:
            self.look_at(wait)

    async def _wake_first(self, wait: Wait, count: int) -> None:
        engine = self._engine
        first = await engine.store.scan(indexes.wait_list(wait)[0], limit=count)
        await engine.apply_to(first, waits.wake)
