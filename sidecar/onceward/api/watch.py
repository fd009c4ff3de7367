"""Waking the requests that wait for a change, whichever sidecar made it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import msgspec

from onceward.api.feed import MISSED, Entry, Feed, action_event
from onceward.api.problems import Overloaded
from onceward.core.change import Policy
from onceward.core.identity import is_action_id
from onceward.core.ledger import Linked
from onceward.core.record import Record
from onceward.core.view import view_of
from onceward.errors import Unavailable
from onceward.runtime.engine import Engine
from onceward.runtime.paging import undos_at_hand
from onceward.runtime.telemetry import log
from onceward.store.protocol import Stored
from onceward.store.records import Unreadable, unpack

EVERYTHING = "*"
_MAX_STALE = 10_000
_BATCH = 64
"""Records that are read at once. Each can be large."""
_RETRY_S = 0.5


@dataclass
class Seen:
    """An action at one moment. It is encoded once, however many requests are given it."""

    record: Record
    policy: Policy
    linked: Linked | None = None

    @cached_property
    def json(self) -> bytes:
        return msgspec.json.encode(view_of(self.record, self.policy, self.linked or {}))


class Follower:
    """A request that waits for one action, or for the feed."""

    def __init__(self) -> None:
        self.id = ""
        self.closed = False
        self._latest: Seen | None = None
        self._woken = asyncio.Event()

    def wake(self, latest: Seen | None = None) -> None:
        self._latest = latest
        self._woken.set()

    def close(self) -> None:
        self.closed = True
        self._woken.set()

    async def wait(self, until: float) -> None:
        """Return once woken, or at the loop time `until`."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._woken.wait()
        self._woken.clear()

    def newest(self, known: Seen) -> Seen:
        """A shared read may have begun before the follower's own."""
        if self._latest is None:
            return known
        new, old = self._latest.record, known.record
        later = (new.stamp.epoch, new.stamp.version) > (old.stamp.epoch, old.stamp.version)
        return self._latest if later or (new.terminal and not old.terminal) else known


class Watch:
    """All followers share one subscription, and one read for each batch of changes."""

    def __init__(self, engine: Engine, max_followers: int) -> None:
        self.feed = Feed()
        self._engine = engine
        self._max_followers = max_followers
        self._followers: set[Follower] = set()
        self._by_id: dict[str, set[Follower]] = {}
        self._stale: dict[str, None] = {}
        self._work = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._listening = asyncio.Event()

    @contextmanager
    def seat(self) -> Iterator[Follower]:
        if len(self._followers) >= self._max_followers:
            limits = "max_waiters or the limit on open files"
            raise Overloaded(f"{len(self._followers)} requests wait, and {limits} is reached")
        if not self._tasks:  # A sidecar that nobody waits on pays for no subscription.
            self._tasks = [asyncio.create_task(duty()) for duty in (self._listen, self._read)]
        follower = Follower()
        self._followers.add(follower)
        try:
            yield follower
        finally:
            self._followers.remove(follower)
            if peers := self._by_id.get(follower.id):
                peers.remove(follower)
                if not peers:
                    del self._by_id[follower.id]

    def follow(self, follower: Follower, id: str) -> None:
        """An action is read again, since it may have changed after the caller saw it."""
        follower.id = id
        self._by_id.setdefault(id, set()).add(follower)
        self._mark([id])

    async def listening(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._listening.wait()
        except TimeoutError:
            raise Unavailable("the store does not answer") from None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for follower in self._followers:
            follower.close()

    async def _listen(self) -> None:
        async for ids in self._engine.store.listen("changed"):
            self._listening.set()
            if not ids or len(self._stale) > _MAX_STALE + self._max_followers:
                self._look_at_everything()
            elif EVERYTHING in self._by_id:
                self._mark(ids)
            else:
                self._mark([id for id in ids if id in self._by_id])

    def _look_at_everything(self) -> None:
        self._stale.clear()
        self._mark(list(self._by_id))
        self._announce([MISSED])

    def _mark(self, ids: list[str]) -> None:
        self._stale.update(dict.fromkeys(filter(is_action_id, ids)))
        if self._stale:
            self._work.set()

    async def _read(self) -> None:
        while await self._work.wait():
            self._work.clear()
            while ids := list(islice(self._stale, _BATCH)):
                for id in ids:
                    del self._stale[id]
                try:
                    await self._hand_out(await self._engine.store.load(ids))
                    await asyncio.sleep(0)  # SQLite never yields, and readers must get a turn.
                except Exception as error:
                    if not isinstance(error, Unavailable):
                        log.error("changes could not be read", exc_info=error)
                    await asyncio.sleep(_RETRY_S)
                    self._look_at_everything()

    async def _hand_out(self, found: list[Stored | None]) -> None:
        records, entries = [], []
        for stored in filter(None, found):
            with suppress(Unreadable):  # The worker raises the alarm. It must hold up no other.
                records.append(unpack(stored))
        linked = await undos_at_hand(self._engine.store, records)
        for record in records:
            seen = Seen(record, self._engine.policy, linked)
            for follower in self._by_id.get(record.id, ()):
                follower.wake(seen)
            if EVERYTHING in self._by_id:
                about = record.type, record.handler_type, record.scope
                entries.append(Entry(action_event(seen.json), *about))
        self._announce(entries)

    def _announce(self, entries: list[Entry]) -> None:
        self.feed.extend(entries)
        for follower in self._by_id.get(EVERYTHING, ()):
            follower.wake()
