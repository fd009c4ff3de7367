"""What each process that can end an action does to its events before they are stored."""

import os
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.audit.seals import seal
from onceward.core.change import Change
from onceward.runtime.engine import Engine
from onceward.runtime.telemetry import log
from onceward.settings.observe import ObserveSettings
from onceward.store.protocol import OutboxEvent, Write
from onceward.store.writes import write_of
from onceward.transport.signing import SigningKey

FACT = "audit"


class _Custom(Struct, frozen=True):
    """How this namespace is audited, as the sidecar that started last has it."""

    secret: bytes
    """The key for digests. Every hash chain depends on it, so it never changes."""
    signed: bool = False
    history: bool = False


class Notary:
    def __init__(self, settings: ObserveSettings) -> None:
        self.key = SigningKey.load(settings.receipt_key) if settings.receipt_key else None
        self._custom = _Custom(b"", self.key is not None, settings.relay_history)

    @property
    def secret(self) -> bytes:
        return self._custom.secret

    async def open(self, engine: Engine, *, sidecar: bool) -> None:
        """Take over the engine's writes. A command follows the sidecars, and changes nothing."""
        own = self._custom

        def update(value: bytes) -> bytes:
            stored = _read(value) if value else replace(own, secret=os.urandom(32))
            self._custom = replace(own, secret=stored.secret) if sidecar else stored
            return msgspec.json.encode(self._custom)

        (fact,) = await engine.store.facts(0, [FACT])
        if update(fact.value) != fact.value:
            await engine.update_fact(FACT, update)
        engine.committer.writes_of = self.writes_of

    def follow(self, fact: bytes) -> None:
        """Write as the namespace's sidecars do, going by a copy of its fact."""
        self._custom = _read(fact)

    def writes_of(self, changes: Sequence[Change]) -> list[Write]:
        custom = self._custom
        writes = [write_of(change, custom.secret, custom.history) for change in changes]
        if self.key:
            _seal_all(writes, self.key)
        elif custom.signed and any(write.events for write in writes):
            log.warning("the sidecars sign their events, but this has no --receipt-key to do so")
        return writes


def _read(value: bytes) -> _Custom:
    return msgspec.json.decode(value, type=_Custom)


def _seal_all(writes: list[Write], key: SigningKey) -> None:
    telling = [it for write in writes for it in (write, *write.children) if it.events]
    if telling:
        sealed = iter(seal([event.value for write in telling for event in write.events], key))
        for write in telling:
            write.events = tuple(
                [OutboxEvent(event.action_id, event.kind, next(sealed)) for event in write.events]
            )
