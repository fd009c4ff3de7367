"""The handler and the effect that `@action` makes of one function."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Annotated, Any, NotRequired, TypeVar, get_type_hints, overload

from pydantic import Field, PydanticUserError, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from onceward.core import jsonvalue
from onceward.errors import BadInput
from onceward.plugins.effects import Effect, is_async
from onceward.plugins.handlers import Handler, HandlerFunction
from onceward.plugins.unset import set_unless_default
from onceward.shapes import Shape, explain

Function = TypeVar("Function", bound=Callable[..., Any])
Payload = dict[str, Any]

STEP, ORIGIN = "call", "@action"
"""Stored in place of the function's name and module, so that it can be renamed, moved or run as
`__main__` while actions are open."""

Placement = Callable[[Handler, Payload, Callable[[], Awaitable[Any]]], Awaitable[Any]]
placement: ContextVar[Placement | None] = ContextVar("placement", default=None)
"""Runs an action's `async def` on the event loop that it belongs to, if that is not this one."""

failures: ContextVar[dict[str, Exception]] = ContextVar("failures")
"""What the latest sends raised, by external key, for a caller in this process to show."""
_MAX_FAILURES = 100

by_module: dict[str, dict[str, Handler]] = {}
"""A module's actions by qualified name. Another decorator may hide them from its namespace."""


class Arguments(Shape[Payload]):
    """A call's arguments by name. A model among them still knows which fields were not set."""

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation)
        self._options["exclude_unset"] = True
        self.stores_defaults &= self.runs_code_to_dump  # A serializer can ignore that option.

    def dump(self, value: Payload) -> bytes:
        return super().dump(
            set_unless_default(deepcopy(value)) if "model" in self._kinds else value
        )

    def as_json(self, given: Mapping[str, Any]) -> Any:
        """Refuses what the function would not get back as it was given."""
        try:
            value = self._adapter.validate_python(given, by_name=True)
            data = self._decode(self.dump(value))
        except ValidationError as error:
            raise BadInput("invalid_payload", explain(error)) from None
        except ValueError as error:
            raise BadInput("invalid_payload", f"an argument {error}") from None
        for name, it in self.load(jsonvalue.dumps(data)).items():
            if it != value[name]:
                raise BadInput(
                    "invalid_payload",
                    f"{name} would change on its way through JSON; annotate it with its exact "
                    "type, whose validators must leave a valid value as it is",
                )
        return data


class Step:
    """An action's effect, or its undo. What is declared on it takes the arguments by name."""

    def __init__(self, handler: Handler, effect: Effect[Any, Any], settles: bool) -> None:
        self._handler = handler
        self._effect = effect
        self._settles = settles

    @overload
    def lookup(self, find: Function, /) -> Function: ...
    @overload
    def lookup(self, /, *, proves_absence: bool) -> Callable[[Function], Function]: ...
    def lookup(self, find: Any = None, /, *, proves_absence: bool = True) -> Any:
        """Declare `(key, <arguments>) -> list`: every match that the provider holds."""
        if find is None:
            return partial(self.lookup, proves_absence=proves_absence)
        if proves_absence and not self._settles:
            raise TypeError(
                f"a lookup needs settle= on the @action of {self._handler.type}: for how many "
                "seconds after its timeout a request may still take effect and show up"
            )
        self._effect.lookup(proves_absence=proves_absence)(self._by_name(find))
        return find

    def check(self, check: Function, /) -> Function:
        """Declare `(key, <arguments>) -> Clear | Stale | Obsolete`, run before each send."""
        self._effect.check(self._by_name(check))
        return check

    def budgets(self, name_them: Function, /) -> Function:
        """Declare `(key, <arguments>) -> list[Budget]`. Past a limit, the action fails unsent."""
        self._effect.budgets(self._by_name(name_them))
        return name_them

    def poll(self, ask: Function, /) -> Function:
        """Declare `(key, reference) -> Report | None`: what became of an accepted request."""
        self._effect.poll(self._placed(ask, lambda key, reference: ask(key, reference)))
        return ask

    def undo(self, send: Any = None, /, **terms: Any) -> Any:
        """Declare `(key, <arguments>, result)`, which reverses it. The options are an effect's."""
        if send is None:
            return partial(self.undo, **terms)
        undo = self._effect.undo(**terms)(self._by_name(send, undoes=True))
        return Step(self._handler, undo, self._settles or "settle" in terms)

    def _by_name(self, function: Callable[..., Any], undoes: bool = False) -> Callable[..., Any]:
        known = list(self._handler._payload.annotation.__annotations__)
        if undoes or self._effect._undoes:
            if "result" in known:
                raise TypeError("an undo is given `result`, so rename that parameter of the action")
            known.append("result")
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[1:]
        names = [it.name for it in parameters if it.name in known or it.default is it.empty]
        if any(it.kind is it.VAR_KEYWORD for it in parameters):
            names = known
        try:
            if next(iter(signature.parameters), None) in known:  # It would be given the key.
                raise TypeError
            signature.bind("key", **{name: None for name in names if name in known})
        except TypeError:
            raise TypeError(
                f"{function.__qualname__} must take the external key, under a name of its own, "
                f"and then by name any of: " + ", ".join(known)
            ) from None

        def call(key: str, payload: Payload, result: Any = None) -> Any:
            given = {"result": result, **payload}
            return function(key, **{name: given[name] for name in names if name in known})

        return self._placed(function, call)

    def _placed(self, function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
        return _adapted(function, call, lambda: self._handler)


def is_awaited(function: Callable[..., Any]) -> bool:
    """A decorator's plain `def` around an `async def` hands its coroutine on."""
    return is_async(inspect.unwrap(function, stop=is_async))


def _adapted(
    function: Callable[..., Any], call: Callable[..., Any], handler: Callable[[], Handler]
) -> Callable[..., Any]:
    """`call`, under the name of `function`, and async if that is."""

    async def call_async(key: str, request: Any, *result: Any) -> Any:
        if place := placement.get():
            return await place(handler(), request, partial(call, key, request, *result))
        return await call(key, request, *result)

    return _named_as(function, call_async if is_awaited(function) else call)


def _named_as(function: Callable[..., Any], made: Function) -> Function:
    update_wrapper(made, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
    del made.__wrapped__  # type: ignore[attr-defined]  # It has a signature of its own.
    made.__annotations__ = {}
    return made


def declare(
    function: Callable[..., Any],
    as_handler: Callable[[HandlerFunction], Handler],
    as_effect: Callable[[Any], Effect[Any, Any]],
) -> tuple[Handler, Effect[Any, Any]]:
    signature = _signature_of(function)
    name, parameters = function.__qualname__, signature.parameters.values()
    rest = {it.name for it in parameters if it.kind is it.VAR_KEYWORD}
    named = {it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)}

    positional = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]
    is_plain = len(positional) == len(parameters)

    def start(payload: Payload) -> Any:
        if is_plain:
            return function(*map(payload.__getitem__, positional))
        bound = signature.bind_partial()
        bound.arguments.update(payload)
        for it in rest & payload.keys():  # No member of `**rest` may stand in for the key or scope.
            bound.arguments[it] = {k: v for k, v in payload[it].items() if k not in named}
        return function(*bound.args, **bound.kwargs)

    def call(key: str, payload: Payload) -> Any:
        with _NotingFailure(key):
            return start(payload)

    async def call_async(key: str, payload: Payload) -> Any:
        with _NotingFailure(key):
            return await start(payload)

    send = _adapted(function, call_async if is_awaited(function) else call, lambda: handler)
    try:
        hints = get_type_hints(function, include_extras=True)
        payload, result = _payload_of(function.__name__, signature, hints), hints.get("return", Any)
        send.__annotations__ = {"return": result}
        effect = as_effect(send)
        effect._request, effect._modules = Arguments(payload), (ORIGIN,)
        handler = as_handler(effect.as_handler())
    except NameError as error:
        raise TypeError(f"the annotations of {name} cannot be read: {error}") from None
    except PydanticUserError as error:
        raise TypeError(
            f"the arguments and the result of {name} are stored as JSON, so take a client or a "
            f"context from elsewhere: {error.message.partition('. ')[0]}"
        ) from None
    if "<locals>" not in name and inspect.isfunction(function):
        by_module.setdefault(function.__module__, {})[f"{name} {handler.type}"] = handler
    return handler, effect


class _NotingFailure:
    def __init__(self, key: str) -> None:
        self._key = key

    def __enter__(self) -> None:
        failures.get({}).pop(self._key, None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            noted = failures.get({})
            noted[self._key] = error
            for old in list(noted)[:-_MAX_FAILURES]:
                noted.pop(old, None)


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise TypeError(f"@action takes a function, not {function!r:.80}; put it next to the `def`")
    name, signature = function.__qualname__, inspect.signature(function)
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError(f"{name} is a generator, and an action returns one result")
    if next(iter(signature.parameters), "") in ("self", "cls"):
        raise TypeError(
            f"{name} is a method, and after a restart there would be no object to call it on; "
            f"decorate it on the object: action(...)(the_object.{function.__name__})"
        )
    return signature


def _payload_of(name: str, signature: inspect.Signature, hints: Mapping[str, Any]) -> Any:
    fields = {}
    for it in signature.parameters.values():
        kind, default = hints.get(it.name, Any), it.default
        if it.kind is it.VAR_POSITIONAL:
            kind, default = tuple[kind, ...], ()  # type: ignore[valid-type]
        elif it.kind is it.VAR_KEYWORD:
            kind, default = dict[str, kind], {}  # type: ignore[valid-type]
        elif default is None and kind is not Any:
            kind = kind | None
        if default is not it.empty:
            field = default if isinstance(default, FieldInfo) else Field(default=default)
            kind = Annotated[kind, field]
            kind = kind if field.is_required() else NotRequired[kind]
        fields[it.name] = kind
    return with_config(extra="forbid")(TypedDict(name, fields))  # type: ignore[operator]
