"""Waking the requests that wait for a change, whichever sidecar made it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from onceward.api.problems import Overloaded
from onceward.core.identity import is_action_id
from onceward.core.record import Record
from onceward.errors import Unavailable
from onceward.runtime.committer import MAX_BATCH
from onceward.runtime.engine import Engine
from onceward.runtime.telemetry import log
from onceward.store.protocol import Stored
from onceward.store.records import Unreadable, unpack

EVERYTHING = "*"
MAX_UNREAD = 1000
"""A follower that is further behind is told that it missed changes."""
_MAX_STALE = 10_000
_RETRY_S = 0.5


class Follower:
    """One request's unread changes: the latest of each action."""

    def __init__(self) -> None:
        self.id = ""
        self.closed = False
        self.missed = False
        self._unread: dict[str, Record] = {}
        self._woken = asyncio.Event()

    def tell(self, record: Record) -> None:
        if len(self._unread) >= MAX_UNREAD:
            self._unread.clear()
            self.missed = True
        self._unread[record.id] = record
        self._woken.set()

    def tell_missed(self) -> None:
        self.missed = True
        self._woken.set()

    def close(self) -> None:
        self.closed = True
        self._woken.set()

    async def take(self, until: float) -> list[Record]:
        """Return once woken, or at the loop time `until`."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._woken.wait()
        self._woken.clear()
        unread, self._unread = self._unread, {}
        return list(unread.values())


class Watch:
    """All followers share one subscription, and one read for each batch of changes."""

    def __init__(self, engine: Engine, max_followers: int) -> None:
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
            raise Overloaded(f"{len(self._followers)} requests wait, and max_waiters is reached")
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
        for follower in self._by_id.get(EVERYTHING, ()):
            follower.tell_missed()

    def _mark(self, ids: list[str]) -> None:
        self._stale.update(dict.fromkeys(filter(is_action_id, ids)))
        if self._stale:
            self._work.set()

    async def _read(self) -> None:
        while await self._work.wait():
            self._work.clear()
            while ids := list(islice(self._stale, MAX_BATCH)):
                for id in ids:
                    del self._stale[id]
                try:
                    self._hand_out(await self._engine.store.load(ids))
                except Exception as error:
                    if not isinstance(error, Unavailable):
                        log.error("changes could not be read", exc_info=error)
                    await asyncio.sleep(_RETRY_S)
                    self._look_at_everything()

    def _hand_out(self, found: list[Stored | None]) -> None:
        for stored in filter(None, found):
            with suppress(Unreadable):  # The worker raises the alarm. It must hold up no other.
                record = unpack(stored)
                for id in (record.id, EVERYTHING):
                    for follower in self._by_id.get(id, ()):
                        follower.tell(record)


def is_newer(one: Record, other: Record) -> bool:
    """A shared read may have begun before a follower's own."""
    if one.terminal and not other.terminal:
        return True
    return (one.stamp.epoch, one.stamp.version) > (other.stamp.epoch, other.stamp.version)
