"""Publishing the outbox. One sidecar at a time does it for each shard (R11)."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from onceward.errors import Unavailable
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.transport.message import Publisher

_BATCH = 2000


class Relay:
    def __init__(self, engine: Engine, publisher_for: Callable[[int], Publisher], me: str) -> None:
        """`me` must differ between any two processes, also two runs on one pod."""
        self._engine = engine
        self._publisher_for = publisher_for
        self._me = me
        self._wake = [asyncio.Event() for _ in range(engine.store.shards)]
        self._finishing = False

    async def listen(self) -> None:
        async for shards in self._engine.store.listen("outbox"):
            for shard in map(int, shards) if shards else range(len(self._wake)):
                self._wake[shard].set()

    def finish(self) -> None:
        """Have each `run` publish what is left, hand its duty on, and return."""
        self._finishing = True
        for wake in self._wake:
            wake.set()

    async def run(self, shard: int) -> None:
        loop, store = asyncio.get_running_loop(), self._engine.store
        duty, lease_ms = f"relay/{shard}", self._engine.policy.lease_ms
        while True:
            if await store.lead(duty, self._me, lease_ms):
                publisher = self._publisher_for(shard)
                try:
                    await self._lead(shard, duty, publisher)
                finally:
                    await publisher.close()
                if self._finishing:
                    with suppress(Unavailable):
                        await store.lead(duty, self._me, 0)
            again_at = loop.time() + lease_ms / 3000
            while not self._finishing and loop.time() < again_at:
                await asyncio.sleep(min(0.5, again_at - loop.time()) + 0.001)
            if self._finishing:
                return

    async def _lead(self, shard: int, duty: str, publisher: Publisher) -> None:
        loop, store, wake = asyncio.get_running_loop(), self._engine.store, self._wake[shard]
        lease_ms = self._engine.policy.lease_ms
        renew_at = loop.time() + lease_ms / 3000
        # The last relay may have died between publishing a batch and recording that.
        if cursor := await publisher.open():
            await store.advance_outbox(shard, cursor)
        while True:
            if loop.time() >= renew_at:
                renew_at = loop.time() + lease_ms / 3000
                if not await store.lead(duty, self._me, lease_ms):
                    return
            wake.clear()
            finishing = self._finishing
            batch = await store.read_outbox(shard, _BATCH)
            if batch.events:
                await publisher.publish(batch.events, batch.cursor)
                await store.advance_outbox(shard, batch.cursor)
            elif finishing:
                return
            else:
                await wait_for(wake, max(0.001, renew_at - loop.time()))
