"""What each process that can end an action does to its events before they are stored."""

import os
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from onceward.audit.seals import seal
from onceward.core.change import Change
from onceward.core.facts import encode_over
from onceward.errors import SetupError, Unavailable
from onceward.runtime.engine import Engine
from onceward.settings.observe import ObserveSettings
from onceward.store.protocol import OutboxEvent, Write
from onceward.store.records import Encoder, writes_of
from onceward.transport.signing import SigningKey

FACT = "audit"
NO_KEY = "this namespace's receipts are signed, and this process has no --receipt-key to sign them"


class _Audit(Struct, frozen=True):
    """How this namespace is audited."""

    secret: bytes
    """The key for digests. Every hash chain depends on it, so it never changes."""
    signed: bool = False
    """From the start of a sidecar that has a key, until that of one with `stop_signing`."""
    history: bool = False
    """Whether commands publish history. It is as the sidecar that started last has it."""


class Notary(Encoder):
    def __init__(self, settings: ObserveSettings) -> None:
        self.key = SigningKey.load(settings.receipt_key) if settings.receipt_key else None
        self.on_missing_key: Callable[[], None] = lambda: None
        """Called if another process starts to sign receipts, which this one cannot."""
        self._settings = settings
        self._audit = _Audit(b"")
        self._sidecar = False

    @property
    def secret(self) -> bytes:
        return self._audit.secret

    @property
    def lacks_key(self) -> bool:
        return self._audit.signed and self.key is None

    async def open(self, engine: Engine, *, sidecar: bool) -> None:
        """A command follows the sidecars, and changes nothing."""
        settings, secret, self._sidecar = self._settings, os.urandom(32), sidecar

        def update(value: bytes) -> bytes:
            audit = _read(value) if value else _Audit(secret)
            if sidecar:
                if audit.signed and not (self.key or settings.stop_signing):
                    raise SetupError(f"{NO_KEY}. To stop signing them, pass --stop-signing.")
                audit = _Audit(audit.secret, self.key is not None, settings.relay_history)
            return encode_over(value, audit)

        async def adopt(value: bytes) -> None:
            self.follow(value)
            if self.lacks_key:
                self.on_missing_key()

        engine.pinned.follow(FACT, adopt)
        await engine.pinned.update(FACT, update)

    def follow(self, fact: bytes) -> None:
        """Write as the namespace's sidecars do, going by a copy of its fact."""
        self._audit = _read(fact)

    def writes_of(self, changes: Sequence[Change]) -> list[Write]:
        history = self._settings.relay_history if self._sidecar else self._audit.history
        writes = writes_of(changes, self.secret, history)
        if self.key:
            _seal_all(writes, self.key)
        elif self.lacks_key and any(write.events for write in writes):
            # What a sidecar cannot store stays on its topic or is claimed again, for one that can.
            raise Unavailable(NO_KEY) if self._sidecar else SetupError(NO_KEY)
        return writes


def _read(value: bytes) -> _Audit:
    return msgspec.json.decode(value, type=_Audit)


def _seal_all(writes: list[Write], key: SigningKey) -> None:
    telling = [it for write in writes for it in (write, *write.children) if it.events]
    if telling:
        sealed = iter(seal([event.value for write in telling for event in write.events], key))
        for write in telling:
            write.events = tuple(
                [OutboxEvent(event.action_id, event.kind, next(sealed)) for event in write.events]
            )
