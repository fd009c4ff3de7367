"""The code behind one action, and what makes each run of it the same as the last (R6).

That code is the action's handler, or for a compensation the undo of one effect. Every attempt gives
it the same payload, though the defaults of the payload's type may change.

A default can read the clock, draw a random id, or be changed by a deploy. So an action keeps the
defaults that were filled in, each under its path in the payload. Where a later reading would fill
in something else, the kept value is put into the JSON first, so that validators see it too.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_type_hints

import msgspec

from onceward.core import jsonvalue
from onceward.core.record import DEFAULTS, Record, Step
from onceward.errors import BadInput
from onceward.plugins.catalog import Catalog
from onceward.plugins.effects import ANYTHING, Effect
from onceward.plugins.handlers import Context
from onceward.plugins.unset import leave_unset
from onceward.plugins.validated import KeyValidators
from onceward.shapes import Shape

_shape_of: Callable[[Any], Shape[Any]] = lru_cache(maxsize=256)(Shape)
Path = tuple[str | int, ...]
Defaults = dict[Path, Any]
_MASKED = b'"**********"'
"""How a secret is written."""
_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(list[tuple[Path, Any]]).decode


class UnreadablePayload(Exception):
    """This sidecar's model refuses a payload that was admitted. Another release may read it."""


def payload_of(record: Record) -> Any:
    """As JSON values, with the defaults that its handler was given."""
    payload = jsonvalue.loads(record.payload, max_depth=jsonvalue.MAX_DEPTH + 1)  # An undo's pair.
    return _put_defaults(payload, _read_defaults(record.remembered.get(DEFAULTS, b"")))


class Program:
    _load_error: Exception | None = None

    def __init__(
        self, catalog: Catalog, record: Record, types: Sequence[str], loaded: Any = None
    ) -> None:
        """`types` are all the names that the action's type has had.

        `loaded` is the payload as admission has just read it, which saves one reading.
        """
        self._catalog = catalog
        self._record = record
        self._types = types
        self._loaded = loaded
        handler = catalog.handler_of(types)
        assert handler
        self.handler = handler
        self._undoing = record.kind == "compensation"
        self.defaults = record.remembered.get(DEFAULTS, b"")
        self.policy = "" if self._undoing else handler._policy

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
        payload = self.payload()
        if self.defaults != record.remembered.get(DEFAULTS, b""):
            unsaved[DEFAULTS] = self.defaults
        return self.handler._function(ctx, payload)

    def validated_fields(self) -> tuple[dict[str, Any], bool] | None:
        """What `KeyValidators.fields_in` gives, for an action that has yet to send."""
        return None if self._record.steps else self._validated(self.handler._key_validators)

    def scope_fields(self) -> dict[str, Any] | None:
        """As validators give them to a version that has yet to send. None if they have no text."""
        validators = self.handler._scope_validators
        if not (validators.may_change and all(step.void for step in self._record.steps)):
            return {}
        if validated := self._validated(validators):
            return validated[0]
        return {} if self._load_error else None  # With that error, the handler does not run.

    def _validated(self, validators: KeyValidators) -> tuple[dict[str, Any], bool] | None:
        if self._record.kind != "action":
            return None
        try:
            payload = self.payload()
        except Exception as error:  # The handler must not run without its name.
            self._load_error = error
            return None
        return validators.fields_in(payload, self._record.payload)

    def payload(self) -> Any:
        """A copy of its own for each caller."""
        shape, raw = self.handler._payload, self._record.payload
        payload, self._loaded = self._loaded, None
        try:
            if payload is None:
                payload = shape.load(raw)
            if shape.has_defaults:
                payload, self.defaults = with_defaults(shape, payload, raw, self.defaults)
        except BadInput as error:
            raise UnreadablePayload(f"the handler's model refuses the payload: {error}") from None
        return payload

    def result(self, value: Any) -> bytes:
        raw = (ANYTHING if self._undoing else self.handler._result).dump(value)
        if len(raw) > jsonvalue.MAX_BYTES:
            raise ValueError(f"the handler's result is larger than {jsonvalue.MAX_BYTES} bytes")
        return raw

    def effect(self, name: str, origin: str) -> Effect[Any, Any] | None:
        if not self._undoing:
            return self._catalog.effect(self.handler.type, name, origin)
        undone = self._catalog.effect(self.handler.type, self._record.target, self._record.origin)
        return undone._undo if undone else None

    def effect_of(self, step: Step) -> Effect[Any, Any] | None:
        """The effect that sent a step, which alone may settle it."""
        effect = self.effect(step.effect, step.origin)
        if effect is None or effect.provider == step.provider:
            return effect
        # An `@action` that names no provider has its type as one.
        return effect if effect.provider in self._types and step.provider in self._types else None

    def origin(self, effect: Effect[Any, Any]) -> str:
        if not isinstance(effect, Effect):
            raise TypeError(f"ctx.perform takes an @effect, not {effect!r}")
        if self._undoing:
            return self._record.origin
        return self._catalog.origin(self.handler.type, effect)

    @property
    def is_gated(self) -> bool:
        return bool(self.policy or self.handler._depends_on)

    def dependencies(self) -> tuple[str, ...]:
        handler = self.handler
        if self._undoing or not handler._depends_on:
            return ()
        names = handler._dependencies(self.payload())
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


def with_defaults(shape: Shape[Any], value: Any, raw: bytes, stored: bytes) -> tuple[Any, bytes]:
    """The payload that `raw` gave with its stored defaults, and those to store from here on."""
    kept, given = _read_defaults(stored), jsonvalue.loads(raw, keep_scale=True)
    # A value that cannot be written or read back is not kept. If it matters, the replay diverges.
    with suppress(Exception):
        filled = dict(_filled(given, shape.sketch(value), ()))
        changed = {it for it in kept if it in filled and _encode(kept[it]) != _encode(filled[it])}
        if changed:
            _put_defaults(
                given, {path: old for path, old in kept.items() if _within(path, changed)}
            )
            fresh, value = value, shape.load(jsonvalue.dumps(given))
            leave_unset(value, fresh)
            filled = dict(_filled(given, shape.sketch(value), ()))
        if new := [it for it in filled.items() if it[0] not in kept and _MASKED not in _encode(it)]:
            written = _encode([*kept.items(), *new])
            stored = written if len(written) <= jsonvalue.MAX_BYTES else stored
    return value, stored


def _read_defaults(stored: bytes) -> Defaults:
    return dict(_decode(stored)) if stored else {}


def _put_defaults(payload: Any, defaults: Defaults) -> Any:
    for path, value in defaults.items():
        place = payload
        with suppress(LookupError, TypeError):  # A deploy has given the payload another form.
            for part in path[:-1]:
                place = place[part]
            place[path[-1]] = value
    return payload


def _within(path: Path, paths: set[Path]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))


def _filled(given: Any, whole: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(given, dict) and isinstance(whole, dict):
        for name, value in whole.items():
            if name in given:
                yield from _filled(given[name], value, (*path, name))
            else:
                yield (*path, name), value
    elif isinstance(given, list) and isinstance(whole, list) and _same_order(given, whole):
        for index, pair in enumerate(zip(given, whole, strict=True)):
            yield from _filled(*pair, (*path, index))


def _same_order(given: list[Any], whole: list[Any]) -> bool:
    """A set or a validator can reorder items, and then a position names another item."""
    items = [it for it in given if isinstance(it, dict)]
    for name in set(items[0]).intersection(*items) if items else ():
        before, after = (
            [repr(it.get(name)) for it in side if isinstance(it, dict)] for side in (given, whole)
        )
        if before != after and sorted(before) == sorted(after):
            return False
    return len(given) == len(whole)
