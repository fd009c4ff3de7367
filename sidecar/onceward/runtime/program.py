"""The code behind one action: its handler, or for a compensation the undo of one effect."""

import inspect
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, get_type_hints

from onceward.core import jsonvalue
from onceward.core.record import DEFAULTS, Record, Step
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import ANYTHING, Effect
from onceward.plugins.handlers import Context
from onceward.runtime import defaults
from onceward.shapes import Shape

_shape_of: Callable[[Any], Shape[Any]] = lru_cache(maxsize=256)(Shape)


class UnreadablePayload(Exception):
    """This sidecar's model refuses a payload that was admitted. Another release may read it."""


def payload_of(record: Record) -> Any:
    """As JSON values, with the defaults that its handler was given."""
    payload = jsonvalue.loads(record.payload, max_depth=jsonvalue.MAX_DEPTH + 1)  # An undo's pair.
    return defaults.put(payload, defaults.read(record.remembered.get(DEFAULTS, b"")))


class Program:
    def __init__(self, catalog: Catalog, record: Record) -> None:
        self._catalog = catalog
        self._record = record
        self._handler = catalog.handlers[record.handler_type]
        self._undoing = record.kind == "compensation"
        self._defaults = record.remembered.get(DEFAULTS, b"")
        self._load_error: Exception | None = None
        self.renamer = self._handler._renamer
        self.function = self._handler._function
        self.policy = "" if self._undoing else self._handler._policy

    def run(self, ctx: Context, unsaved: dict[str, bytes]) -> Awaitable[Any]:
        """`unsaved` is given what must be durable no later than the next intent."""
        record = self._record
        if self._undoing:
            undo = self.effect("undo", record.origin)
            if undo is None:
                raise LookupError(f"the handler no longer has an undo of {record.target!r}")
            return ctx.perform(undo, undo._request.load(record.payload))
        if self._load_error:
            raise self._load_error
        payload = self._payload()
        if self._defaults != record.remembered.get(DEFAULTS, b""):
            unsaved[DEFAULTS] = self._defaults
        return self._handler._function(ctx, payload)

    def renamed(self) -> tuple[dict[str, Any], bool] | None:
        """What `Renamer.renamed` gives, for an action that has yet to send."""
        record, renamer = self._record, self.renamer
        if record.steps or record.kind != "action":
            return None
        try:
            payload = self._payload()
        except Exception as error:  # The handler must not run without its name.
            self._load_error = error
            return None
        return renamer.renamed(payload, record.payload)

    def _payload(self) -> Any:
        shape, raw = self._handler._payload, self._record.payload
        try:
            payload, self._defaults = defaults.load(shape, raw, self._defaults)
        except BadInput as error:
            raise UnreadablePayload(f"the handler's model refuses the payload: {error}") from None
        return payload

    def result(self, value: Any) -> bytes:
        raw = (ANYTHING if self._undoing else self._handler._result).dump(value)
        if len(raw) > jsonvalue.MAX_BYTES:
            raise ValueError(f"the handler's result is larger than {jsonvalue.MAX_BYTES} bytes")
        return raw

    def effect(self, name: str, origin: str) -> Effect[Any, Any] | None:
        if not self._undoing:
            return self._catalog.effect(self._handler.type, name, origin)
        undone = self._catalog.effect(self._handler.type, self._record.target, self._record.origin)
        return undone._undo if undone else None

    def effect_of(self, step: Step) -> Effect[Any, Any] | None:
        """The effect that sent a step, which alone may settle it."""
        effect = self.effect(step.effect, step.origin)
        return effect if effect and effect.provider == step.provider else None

    def origin(self, effect: Effect[Any, Any]) -> str:
        if not isinstance(effect, Effect):
            raise TypeError(f"ctx.perform takes an @effect, not {effect!r}")
        if self._undoing:
            return self._record.origin
        return self._catalog.origin(self._handler.type, effect)

    def dependencies(self) -> tuple[str, ...]:
        handler = self._handler
        if self._undoing or not handler._depends_on:
            return ()
        names = handler._dependencies(self._payload())
        return tuple(name for name in names if not self.clears(name))

    def clears(self, dependency: str) -> bool:
        """A repair never waits on the dependency that it is to clear (R12)."""
        return self._record.kind == "repair" and dependency == self._record.target


def same_request(effect: Effect[Any, Any], stored: bytes, raw: bytes) -> bool:
    """Both are read with today's model, so a field added with a default is no difference."""
    if stored == raw:
        return True
    try:
        both = [effect._request.dump(effect._request.load(it)) for it in (stored, raw)]
    except BadInput:
        return False
    return len({jsonvalue.canonical(jsonvalue.loads(it)) for it in both}) == 1


def shape_returned_by(compute: Callable[[], Any]) -> Shape[Any]:
    try:
        hints = get_type_hints(compute, include_extras=True) if inspect.isroutine(compute) else {}
    except (NameError, TypeError):
        hints = {}
    return _shape_of(hints.get("return", Any))
