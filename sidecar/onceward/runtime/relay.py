"""Publishing the outbox. One sidecar at a time does it for each shard (R11)."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from onceward.errors import Unavailable
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.transport.message import Publisher

_BATCH = 2000
_MARK_AFTER_S = 0.1
"""How long a change waits for events to carry its mark, before the mark goes by itself."""
_DELIVERY_S = 0.002
"""About how long Kafka takes to finish a transaction. Trimming waits for that after a lone event,
since it would hold up a broker or a reader that shares our cores."""


class Relay:
    def __init__(self, engine: Engine, publisher_for: Callable[[int], Publisher], me: str) -> None:
        """`me` must differ between any two processes, also two runs on one pod."""
        self._engine = engine
        self._publisher_for = publisher_for
        self._me = me
        self._wake = [asyncio.Event() for _ in range(engine.store.shards)]
        self._finishing = False
        self._mark_timers: dict[int, asyncio.TimerHandle] = {}
        self._idle: dict[int, Publisher] = {}
        """By shard, the publisher of a relay that leads and has nothing to publish."""
        self._begun: set[int] = set()
        """The shards whose publisher may have begun a transaction, which must then be ended."""

    async def listen(self) -> None:
        async for shards in self._engine.store.listen("outbox"):
            for name in shards or map(str, range(len(self._wake))):
                if name.isdecimal():
                    self._wake[int(name)].set()
                else:
                    _, shard, *hint = name.split(" ")
                    self._on_change(int(shard), *hint)

    def _on_change(self, shard: int, action_id: str = "", cursor: str | None = None) -> None:
        # A timer that has run out was for a mark which another relay made.
        is_due = self._mark_time(shard) <= asyncio.get_running_loop().time()
        if action_id and (publisher := self._idle.get(shard)):
            publisher.expect(action_id, cursor)
            self._begun.add(shard)
        if is_due or cursor:  # With a cursor, the next read waits for the commit's events.
            self._wake[shard].set()

    def _mark_time(self, shard: int) -> float:
        """When the shard's mark is due, which is also when its relay wakes."""
        if shard not in self._mark_timers:
            loop = asyncio.get_running_loop()
            self._mark_timers[shard] = loop.call_later(_MARK_AFTER_S, self._wake[shard].set)
        return self._mark_timers[shard].when()

    def finish(self) -> None:
        """Have each `run` publish what is left, hand its duty on, and return."""
        self._finishing = True
        for wake in self._wake:
            wake.set()

    async def run(self, shard: int) -> None:
        loop, store = asyncio.get_running_loop(), self._engine.store
        duty, lease_ms = f"relay/{shard}", self._engine.policy.lease_ms
        while True:
            last_try = self._finishing  # The leader may have stopped before this sidecar's sends.
            if await store.lead(duty, self._me, lease_ms):
                publisher = self._publisher_for(shard)
                try:
                    await self._lead(shard, duty, publisher)
                finally:
                    await publisher.close()
                if self._finishing:
                    with suppress(Unavailable):
                        await store.lead(duty, self._me, 0)
                    return
            if last_try:
                return
            again_at = loop.time() + lease_ms / 3000
            while not self._finishing and loop.time() < again_at:
                await asyncio.sleep(min(0.5, again_at - loop.time()) + 0.001)

    async def _lead(self, shard: int, duty: str, publisher: Publisher) -> None:
        loop, store, wake = asyncio.get_running_loop(), self._engine.store, self._wake[shard]
        lease_ms = self._engine.policy.lease_ms
        renew_at = loop.time() + lease_ms / 3000
        # The last relay may have died between publishing a batch and recording that.
        if cursor := await publisher.open():
            await store.advance_outbox(shard, cursor)
        after = ""
        while True:
            if loop.time() >= renew_at:
                renew_at = loop.time() + lease_ms / 3000
                if not await store.lead(duty, self._me, lease_ms):
                    return
            wake.clear()
            finishing = self._finishing
            batch = await store.read_outbox(shard, _BATCH, after)
            after, owed = batch.cursor, batch.unmarked or shard in self._begun
            mark_at = self._mark_time(shard) if owed else float("inf")
            if batch.events or (owed and (finishing or loop.time() >= mark_at)):
                is_lone = shard in self._begun and len(batch.events) == 1
                self._begun.discard(shard)
                await publisher.publish(batch.events, batch.cursor)
                if is_lone:
                    await asyncio.sleep(_DELIVERY_S)
                await store.advance_outbox(shard, batch.cursor)
                if timer := self._mark_timers.pop(shard, None):
                    timer.cancel()
            elif finishing:
                return
            else:
                self._idle[shard] = publisher
                try:
                    await wait_for(wake, max(0.001, min(renew_at, mark_at) - loop.time()))
                finally:
                    del self._idle[shard]
