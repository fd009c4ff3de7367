"""A sealed store under a journal.

The journal holds what the runtime wrote, and nothing of how Redis seals it. So a Redis that has no
`KeyState` is simply rebuilt, and that is also how it is encrypted for the first time.
"""

from collections.abc import AsyncIterator, Mapping, Sequence

from msgspec.structs import replace

from onceward.errors import SetupError
from onceward.store.journal.protocols import Condition, Log, Restored
from onceward.store.journal.sealed import SealedLog
from onceward.store.protocol import Fact, OutboxEvent, Stored
from onceward.store.records import Unreadable
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.sealed.store import SealedStore
from onceward.store.sealed.vault import Forged, Vault
from onceward.store.shared import ENCRYPTION


class SealedRestorable(SealedStore):
    PASSED = (*SealedStore.PASSED, "adopt", "lead_recovery", "drop_anchors", "reopen")
    inner: RestorableRedis

    def __init__(self, inner: RestorableRedis, log: Log, vault: Vault) -> None:
        super().__init__(inner, vault)
        self.log = SealedLog(log, vault, self.follow)

    async def read_state(self) -> Fact:
        return (await self.inner.peek_facts(ENCRYPTION)).get(ENCRYPTION, Fact())

    async def inspect(self) -> Condition:
        found, fact = await self.inner.inspect(), await self.read_state()
        if fact.version:
            self.vault.adopt(fact)
            return found
        return replace(found, problem=found.problem or "it is not encrypted", replay_from=None)

    async def clear(self, identity: str, epoch: int) -> None:
        """The journal has just been read whole, so it is known which keys it needs."""
        vault, met = self.vault, self.log.keys_met
        state = vault.state or vault.new_state(plain=False)
        old = frozenset(met - {"", vault.current})
        state = replace(state, used=state.used | old, old=old, plain=state.plain or "" in met)
        await self.inner.clear(identity, epoch)
        await self._put_state(vault.pack(state, vault.version + 1))

    async def resume(self, identity: str, epoch: int, cursors: Sequence[str | None]) -> list[int]:
        deleted = await self.inner.resume(identity, epoch, cursors)
        await self._put_state((await self.inner.held_facts())[ENCRYPTION])  # Shards may differ.
        return deleted

    async def _put_state(self, fact: Fact) -> None:
        self.vault.adopt(fact)
        await self.inner.restore(facts={ENCRYPTION: fact})

    async def held(self, ids: Sequence[str]) -> dict[str, Stored]:
        return {id: self._open_held(it) for id, it in (await self.inner.held(ids)).items()}

    async def held_records(self) -> AsyncIterator[list[Stored]]:
        async for page in self.inner.held_records():
            yield list(map(self._open_held, page))

    def _open_held(self, stored: Stored) -> Stored:
        try:
            return self.open_record(stored)
        except Forged:
            raise Unreadable(self.vault.refuse("A record in Redis")) from None
        except SetupError as error:
            raise Unreadable(str(error)) from None

    async def held_ahead(self, id: str, queue: str, turn: int) -> list[str]:
        return await self.inner.held_ahead(id, self.vault.names.of(queue), turn)

    async def held_facts(self) -> dict[str, Fact]:
        return self.open_facts(await self.inner.held_facts())

    async def held_events(self) -> AsyncIterator[list[OutboxEvent]]:
        async for events in self.inner.held_events():
            yield self.open_events(events)

    async def restore(
        self,
        records: Sequence[Restored] = (),
        events: Sequence[OutboxEvent] = (),
        facts: Mapping[str, Fact] | None = None,
    ) -> None:
        await self.inner.restore(
            [
                Restored(
                    it.stamp,
                    self.seal_write(replace(it.write, stored_parts=(), events=())),
                    it.replaces and self.seal_place(it.replaces),
                )
                for it in records
            ],
            list(map(self.seal_event, events)),
            dict(self.seal_fact(*it) for it in (facts or {}).items()),
        )
