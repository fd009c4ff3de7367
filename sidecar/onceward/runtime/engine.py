"""What every part of the runtime works with: the store, its clock and the commit path."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

from onceward.core.identity import is_action_id
from onceward.core.naming import Names
from onceward.core.policy import Policy
from onceward.core.record import Record
from onceward.errors import BadInput
from onceward.runtime.clock import Clock
from onceward.runtime.committer import MAX_BATCH, Committer, Rule
from onceward.runtime.keyrules import KeyRules
from onceward.runtime.pinned import Pinned, update_fact
from onceward.runtime.telemetry import Observer, Observers
from onceward.store.protocol import Position, Store
from onceward.store.records import unpack
from onceward.store.writes import Encoder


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
        self.pinned = Pinned(store)
        self.key_rules = KeyRules(store, self.pinned, self.clock, policy)
        self.committer = Committer(
            store, self.clock, self.pinned, self.key_rules, encoder or Encoder(), self.observer
        )
        self.submit = self.committer.submit
        self.left_running: set[asyncio.Future[None]] = set()
        """For each send whose tasks or threads outlive it, their ending."""

    @property
    def policy(self) -> Policy:
        return self.key_rules.policy

    async def records(self, ids: Sequence[str]) -> list[Record | None]:
        return [unpack(stored) if stored else None for stored in await self.store.load(ids)]

    async def record(self, action_id: str) -> Record:
        found = (await self.records([action_id]))[0] if is_action_id(action_id) else None
        if found is None:
            raise BadInput("not_found", f"there is no action {action_id[:80]}")
        return found

    async def locate(self, names: Names) -> str:
        """The id under which an action is stored, or would be."""
        stored = await self.store.load(names.ids) if names.candidates else []
        return next((it.id for it in stored if it), names.current.id)

    async def pages(self, *indexes: str) -> AsyncIterator[list[Position]]:
        """Walk each index from its lowest score up to what is added while it is walked."""
        for index in indexes:
            after, until_ms = None, self.clock.latest_ms()
            while page := await self.store.scan(index, after=after, limit=MAX_BATCH):
                yield page
                after = page[-1]
                if len(page) < MAX_BATCH or after.score > until_ms:
                    break

    async def apply_to_index(self, index: str, rule: Rule[None]) -> None:
        async for page in self.pages(index):
            await asyncio.gather(*[self.submit(position.id, rule) for position in page])

    async def update_fact(self, name: str, update: Callable[[bytes], bytes]) -> None:
        await update_fact(self.store, name, update)
