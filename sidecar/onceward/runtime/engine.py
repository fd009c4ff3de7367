"""What every part of the runtime works with: the store, its clock and the commit path."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

from onceward.core.identity import is_action_id
from onceward.core.policy import Policy
from onceward.core.record import Record
from onceward.errors import BadInput, Unavailable
from onceward.runtime.clock import Clock
from onceward.runtime.committer import MAX_BATCH, Committer, Rule
from onceward.runtime.keyrules import KeyRules
from onceward.runtime.telemetry import Observer, Observers
from onceward.store.protocol import Position, Store
from onceward.store.records import unpack

_MAX_FACT_ROUNDS = 100


class Engine:
    """Made inside the event loop. It can be used once its store is open."""

    def __init__(
        self,
        store: Store,
        policy: Policy,
        observers: Sequence[Observer] = (),
        *,
        wall: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self.policy = policy
        self.observer = Observers(observers)
        self.clock = Clock(store, wall, monotonic)
        self.committer = Committer(store, self.clock, policy, self.observer)
        self.submit = self.committer.submit
        self.left_running: set[asyncio.Future[None]] = set()
        """For each send whose tasks or threads outlive it, their ending."""
        self.key_rules = KeyRules(store)

    async def records(self, ids: Sequence[str]) -> list[Record | None]:
        return [unpack(stored) if stored else None for stored in await self.store.load(ids)]

    async def record(self, action_id: str) -> Record:
        found = (await self.records([action_id]))[0] if is_action_id(action_id) else None
        if found is None:
            raise BadInput("not_found", f"there is no action {action_id[:80]}")
        return found

    async def pages(self, index: str) -> AsyncIterator[list[Position]]:
        """Walk an index from its lowest score up to what is added while it is walked."""
        after, until_ms = None, self.clock.latest_ms()
        while page := await self.store.scan(index, after=after, limit=MAX_BATCH):
            yield page
            after = page[-1]
            if len(page) < MAX_BATCH or after.score > until_ms:
                return

    async def apply_to_index(self, index: str, rule: Rule[None]) -> None:
        async for page in self.pages(index):
            await asyncio.gather(*[self.submit(position.id, rule) for position in page])

    async def update_fact(self, name: str, update: Callable[[bytes], bytes]) -> None:
        """Change a fact by compare-and-set. It is on every shard when this returns."""
        (fact,) = await self.store.facts(0, [name])
        for _ in range(_MAX_FACT_ROUNDS):
            was_set, fact = await self.store.set_fact(name, fact.version, update(fact.value))
            if was_set:
                return
        raise Unavailable(f"{name} kept changing; try again")
