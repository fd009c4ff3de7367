"""The code behind one action: its handler, or for a compensation the undo of one effect."""

from collections.abc import Awaitable
from typing import Any

from onceward.core import jsonvalue
from onceward.core.record import Record
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.context import Context
from onceward.plugins.effects import Effect
from onceward.plugins.evidence import ANYTHING
from onceward.plugins.signals import Rejected


class Program:
    def __init__(self, catalog: Catalog, record: Record) -> None:
        self._catalog = catalog
        self._record = record
        self._handler = catalog.handlers[record.handler_type]
        self._undoing = record.kind == "compensation"
        self.function = self._handler._function
        self.policy = "" if self._undoing else self._handler._policy

    def run(self, ctx: Context) -> Awaitable[Any]:
        if self._undoing:
            undo = self.effect("undo")
            if undo is None:
                raise LookupError(f"the effect {self._record.target!r} no longer has an undo")
            return ctx.perform(undo, jsonvalue.loads(self._record.payload))
        try:
            payload = self._handler._payload.load(self._record.payload)
        except BadInput as error:  # It was admitted by a sidecar that lacks this handler.
            raise Rejected(f"invalid payload: {error}") from None
        return self._handler._function(ctx, payload)

    def result(self, value: Any) -> bytes:
        raw = (ANYTHING if self._undoing else self._handler._result).dump(value)
        if len(raw) > jsonvalue.MAX_BYTES:
            raise ValueError(f"the handler's result is larger than {jsonvalue.MAX_BYTES} bytes")
        return raw

    def effect(self, name: str) -> Effect[Any, Any] | None:
        if not self._undoing:
            return self._catalog.effect(self._handler.type, name)
        undone = self._catalog.effect(self._handler.type, self._record.target)
        return undone._undo if undone else None

    def vouch_for(self, effect: Effect[Any, Any]) -> None:
        """Refuse an effect that could not be found again for its lookup."""
        if not isinstance(effect, Effect):
            raise TypeError(f"ctx.perform takes an @effect, not {effect!r}")
        if self.effect(effect.name) is not effect:
            raise LookupError(
                f"several effects are named {effect.name!r}; give this one its own name=, or list "
                "it in the handler's uses="
            )

    def dependencies(self) -> tuple[str, ...]:
        handler, record = self._handler, self._record
        if self._undoing or not handler._depends_on:
            return ()
        names = handler._dependencies(handler._payload.load(record.payload))
        return tuple(name for name in names if not self.clears(name))

    def clears(self, dependency: str) -> bool:
        """A repair never waits on the dependency that it is to clear (R12)."""
        return self._record.kind == "repair" and dependency == self._record.target
