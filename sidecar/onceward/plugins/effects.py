"""Effects: the only place where a handler changes the outside world."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Protocol, TypeVar, get_type_hints, overload

import msgspec
from msgspec.structs import replace

from onceward.core import jsonvalue
from onceward.core.record import Terms
from onceward.plugins.signals import Duration, require_type, to_ms
from onceward.plugins.unset import mark_unset, restore_unset
from onceward.shapes import Shape

Request = TypeVar("Request")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
ANYTHING: Shape[Any] = Shape(Any)
_MIN_READ_TIMEOUT_MS = 10_000


@dataclass(frozen=True)
class Sending:
    """The send that is under way."""

    key: str
    number: int
    """Counts the sends of this effect from 1. A negative callback should name it."""
    deadline: datetime


sending: ContextVar[Callable[[], Sending]] = ContextVar("sending")


def only_step(function: Callable[..., Any]) -> "Effect[Any, Any] | None":
    """The effect of a function that `as_handler` made. A wrapper copies the mark, and has none."""
    made, effect = getattr(function, "_onceward_performs", (None, None))
    return effect if made is function else None


def current_send() -> Sending:
    """Inside an effect: its external key, the number of this send, and its deadline."""
    try:
        return sending.get()()
    except LookupError:
        raise RuntimeError("current_send() works only inside an effect") from None


def annotations_of(function: Callable[..., Any], parameters: Sequence[str]) -> list[Any]:
    """The types of a plugin function's parameters and then of its result."""
    signature = inspect.signature(function)
    name = getattr(function, "__qualname__", repr(function))
    try:
        signature.bind(*parameters)
    except TypeError:
        raise TypeError(f"{name} must take ({', '.join(parameters)})") from None
    try:
        hints = get_type_hints(function, include_extras=True)
    except NameError as error:
        raise TypeError(f"the annotations of {name} cannot be read: {error}") from None
    names = list(signature.parameters)[: len(parameters)]
    return [hints.get(name, Any) for name in [*names, "return"]]


class _Undone(Shape[Any]):
    """An undo's request: the request and the result that it undoes, each as it was stored."""

    def load(self, raw: bytes, only_integers: bool = False) -> list[msgspec.Raw]:
        return msgspec.json.decode(raw, type=list[msgspec.Raw])

    def read_back(self, raw: bytes) -> list[msgspec.Raw]:
        return self.load(raw)

    def dump(self, value: list[msgspec.Raw]) -> bytes:
        return msgspec.json.encode(value)


class Effect(Generic[Request, Result]):
    """Made by `@effect`, and sent by `ctx.perform`."""

    def __init__(
        self,
        send: Callable[..., Any],
        name: str,
        provider: str,
        terms: Terms,
        undoes: "Effect[Any, Any] | None" = None,
        moved_from: Sequence[str] = (),
    ) -> None:
        if undoes:
            result = annotations_of(send, ["key", "request", "result"])[-1]
            request: Any = Any
        else:
            _, request, result = annotations_of(send, ["key", "request"])
        self.name = name
        self.provider = provider
        self.__doc__ = send.__doc__
        # The rest is for the sidecar, and is no part of the handler API.
        self._send = send
        self._modules: tuple[str, ...] = (send.__module__, *moved_from)
        self._terms = replace(terms, threaded=not is_async(send))
        self._request: Shape[Request] = _Undone(request) if undoes else Shape(request)
        self._result: Shape[Result] = Shape(result)
        self._undoes = undoes
        self._lookup: Callable[..., Any] | None = None
        self._poll: Callable[..., Any] | None = None
        self._check: Callable[..., Any] | None = None
        self._budgets: Callable[..., Any] | None = None
        self._undo: Effect[Any, Any] | None = None

    def __repr__(self) -> str:
        return f"<effect {self.name} of {self._send.__module__}>"

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            f"an effect is not called directly: use `await ctx.perform({self.name}, request)`"
        )

    def as_handler(self) -> Callable[[Any, Request], Awaitable[Result]]:
        """A function for `handler(...)` that performs this effect with its payload, and no more.

        It has this effect's types and docstring. Like an `@action`, it saves a commit.
        """

        async def perform(ctx: Any, payload: Any) -> Any:
            return await ctx.perform(self, payload)

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(perform, name, getattr(self._send, name, ""))
        types = self._request.annotation, self._result.annotation
        perform.__annotations__ = dict(zip(("payload", "return"), types, strict=True))
        vars(perform)["_onceward_performs"] = perform, self
        return perform

    @overload
    def lookup(self, find: Function, /) -> Function: ...
    @overload
    def lookup(self, /, *, proves_absence: bool) -> Callable[[Function], Function]: ...
    def lookup(self, find: Any = None, /, *, proves_absence: bool = True) -> Any:
        """Declare how to list what the provider holds under a key: `(key, request) -> list`.

        It must return every match, over all pages, and raise if it cannot tell. Pass
        `proves_absence=False` where a match proves a send but an empty list proves nothing.
        """

        require_type(bool, proves_absence=proves_absence)

        def declare(find: Function) -> Function:
            annotations_of(find, ["key", "request", "result"][: 3 if self._undoes else 2])
            self._lookup = find
            self._terms = replace(self._terms, lookup=True, proves_absence=proves_absence)
            return find

        return declare(find) if find else declare

    def poll(self, ask: Function, /) -> Function:
        """Declare `(key, reference) -> Report | None`: what became of an accepted request.

        It is given the `reference` of `Accepted`, from `timeout` plus `settle` after the send
        until it reports an outcome. None and any exception settle nothing.
        """
        annotations_of(ask, ["key", "reference"])
        self._poll = ask
        self._terms = replace(self._terms, poll=True)
        return ask

    def check(self, check: Function, /) -> Function:
        """Declare `(key, request) -> Clear | Stale | Obsolete`, run before each new intent.

        It also runs while the action is held, so it must only read. If it raises, the action
        is held.
        """
        annotations_of(check, ["key", "request", "result"][: 3 if self._undoes else 2])
        self._check = check
        return check

    def budgets(self, name_them: Function, /) -> Function:
        """Declare `(key, request) -> list[Budget]`: what a send takes, and of which budgets.

        Past a limit nothing is sent, and `ctx.perform` raises `OverBudget`. The function may run
        more than once, so it must only read. It can refuse the step with `Rejected`. Any other
        exception fails the attempt.
        """
        annotations_of(name_them, ["key", "request", "result"][: 3 if self._undoes else 2])
        self._budgets = name_them
        return name_them

    @overload
    def undo(self, send: Callable[..., Any], /) -> "Effect[Any, Any]": ...
    @overload
    def undo(
        self,
        /,
        *,
        timeout: Duration | None = None,
        settle: Duration | None = None,
        key_window: Duration | None = None,
        callback_within: Duration | None = None,
    ) -> "Callable[[Callable[..., Any]], Effect[Any, Any]]": ...
    def undo(
        self,
        send: Any = None,
        /,
        *,
        timeout: Duration | None = None,
        settle: Duration | None = None,
        key_window: Duration | None = None,
        callback_within: Duration | None = None,
    ) -> Any:
        """Declare `(key, request, result)`, which reverses this effect if its action ends partial.

        The undo is an effect itself, with its own key, and takes a `.lookup` of the same three
        arguments. `timeout` and `settle` default to this effect's.
        """

        def declare(send: Callable[..., Any]) -> Effect[Any, Any]:
            terms = _terms(
                self._terms.timeout_ms / 1000 if timeout is None else timeout,
                self._terms.settle_ms / 1000 if settle is None else settle,
                key_window,
                callback_within,
            )
            self._undo = Effect(send, "undo", self.provider, terms, self)
            self._terms = replace(self._terms, undo=True)
            return self._undo

        return declare(send) if send else declare

    @property
    def _read_timeout_ms(self) -> int:
        """For its lookup, poll, check and budgets."""
        return max(self._terms.timeout_ms, _MIN_READ_TIMEOUT_MS)

    def _stored(self, request: Request) -> bytes:
        raw = self._request.dump(request)
        return mark_unset(self._request, request, raw) if self._request.stores_defaults else raw

    def _arguments(self, stored: bytes, is_new: bool = False) -> tuple[Any, ...]:
        """What follows the key in a call. An undo's request is the undone request and result."""
        request: Any = (self._request.read_back if is_new else self._request.load)(stored)
        if self._undoes is None:
            return (restore_unset(self._request, request, stored),)
        if len(request) < 2:
            raise ValueError(
                f"the result of {self._undoes.name} could not be stored, so undo it by hand"
            )
        first, second = map(bytes, request)
        return *self._undoes._arguments(first), self._undoes._result.load(second)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def _terms(
    timeout: Duration,
    settle: Duration,
    key_window: Duration | None = None,
    callback_within: Duration | None = None,
) -> Terms:
    terms = Terms(
        to_ms(timeout, "timeout"),
        to_ms(settle, "settle"),
        to_ms(key_window or 0, "key_window"),
        to_ms(callback_within or 0, "callback_within"),
    )
    if not terms.timeout_ms:
        raise ValueError("timeout must be more than 0")
    if terms.key_window_ms and terms.key_window_ms <= terms.timeout_ms + terms.settle_ms:
        raise ValueError("key_window must be longer than timeout plus settle, or be left out")
    return terms


class _Declare(Protocol):
    @overload
    def __call__(
        self, send: Callable[[str, Request], Awaitable[Result]], /
    ) -> Effect[Request, Result]: ...
    @overload
    def __call__(self, send: Callable[[str, Request], Result], /) -> Effect[Request, Result]: ...


def effect(
    *,
    timeout: Duration,
    settle: Duration,
    name: str | None = None,
    provider: str | None = None,
    key_window: Duration | None = None,
    callback_within: Duration | None = None,
    moved_from: str | Sequence[str] = (),
) -> _Declare:
    """Declare `(key, request) -> result`: one write to a provider, with its own retries off.

    Args:
        timeout: How long one send may take. An `async def` is cancelled then. A plain `def`
            runs in a thread, cannot be cancelled, and is waited for.
        settle: How long after the timeout a request may still take effect and show up in the
            lookup. Too short a time here is what can cause a duplicate.
        name: The step's name, and so a part of its external key. It defaults to the function's,
            and must not change while actions are open.
        provider: Names the provider to operators, in limits and in metrics. It defaults to `name`.
        key_window: How long the provider itself deduplicates by `key`.
        callback_within: How long to wait for a callback before an open effect is `unknown`.
        moved_from: The modules that declared this effect earlier, so that it settles and undoes
            the steps that were sent from there.
    """
    require_type(str, name=name or "", provider=provider or "")
    modules = [moved_from] if isinstance(moved_from, str) else list(moved_from)
    for module in modules:
        require_type(str, moved_from=module)
    terms = _terms(timeout, settle, key_window, callback_within)

    def declare(send: Any, /) -> Any:
        effect_name = name or send.__name__
        return Effect(send, effect_name, provider or effect_name, terms, moved_from=modules)

    return declare


def digest_of(evidence: Any) -> str:
    """Enough to tell later what was seen, without keeping it."""
    if evidence is None:
        return ""
    return jsonvalue.fingerprint(jsonvalue.loads(ANYTHING.dump(evidence))).hex()
