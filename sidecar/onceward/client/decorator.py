"""`@action`: a function whose calls go through Onceward."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial, wraps
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    get_type_hints,
    overload,
)

from pydantic import BeforeValidator, WithJsonSchema

from onceward.client import context, flows, schemas, wording
from onceward.client.answers import Action, ActionError, ActionType
from onceward.client.clients import AsyncClient, Client
from onceward.client.connection import Address, Connection, Options, Target
from onceward.client.toolbox import ActionTool, tool_names
from onceward.core.identity import key_text
from onceward.errors import BadInput, SetupError, Unavailable
from onceward.plugins import actions, resources
from onceward.plugins.actions import Arguments, Function, Step, is_awaited
from onceward.plugins.effects import effect
from onceward.plugins.handlers import Dependencies, Formerly, Handler, handler
from onceward.plugins.signals import Duration, to_ms

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_DEFAULT_S = 60
_TAKEOVER_S = 30
"""Time for a dead process's lease to run out, and for a lookup."""


class Served(NamedTuple):
    folder: str
    types: Collection[str]
    failures: dict[str, Exception]


served: dict[Target, Served] = {}
"""By each open `Embedded`."""


class ActionFunction(Protocol[P, R]):
    """Made by `@action`. It is a real function, since frameworks inspect their tools."""

    __name__: str
    type: str

    @property
    def tool(self) -> Callable[..., Any]:
        """The same for a model: it returns each outcome as JSON text with advice.

        It has no parameter for the scope, which it takes from `conversation` or from a credential
        with one scope. That of an ordered action is an `async def`.
        """

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def lookup(self, find: Function, /) -> Function: ...
    @overload
    def lookup(self, /, *, proves_absence: bool) -> Callable[[Function], Function]: ...
    def check(self, check: Function, /) -> Function: ...
    def budgets(self, name_them: Function, /) -> Function: ...
    def poll(self, ask: Function, /) -> Function: ...
    @overload
    def undo(self, send: Callable[..., Any], /) -> Step: ...
    @overload
    def undo(self, /, **terms: Duration) -> Callable[[Callable[..., Any]], Step]: ...


def action(
    type: str,
    *,
    key: str | Sequence[str],
    scope: str | Sequence[str] = (),
    timeout: Duration = _DEFAULT_S,
    settle: Duration | None = None,
    wait: Duration | None = None,
    provider: str | None = None,
    key_window: Duration | None = None,
    callback_within: Duration | None = None,
    lane: str = "",
    ordered: bool = False,
    consequence: Literal["high", "low"] = "high",
    depends_on: Dependencies = (),
    policy: str = "",
    conceal: Sequence[Literal["key", "result"]] = (),
    uses: Sequence[object] = (),
    formerly: Formerly = (),
) -> Callable[[Callable[P, R]], ActionFunction[P, R]]:
    """Make a function that does one write take effect at most once for each key.

    A call goes through the open `Embedded`, or else the sidecar at $ONCEWARD_URL. It returns the
    result, or raises `ActionError`. The other options are those of `@handler` and `@effect`.

    Args:
        key: The parameters that say which action this is, or their fields, as in "request.id".
        timeout: How long the function may take. An `async def` is cancelled then.
        settle: How long after the timeout a request may still take effect and show up. A lookup
            or a `key_window` needs it, since too short a time can then cause a duplicate.
        wait: How long a call waits for the ending. The default outlasts one lost reply.
    """
    if not isinstance(type, str) or not key:
        raise TypeError('name the action and its key, as in @action("shop.refund", key="order")')
    if key_window and settle is None:
        raise TypeError("key_window needs settle=: how late a request may still take effect")
    as_handler = handler(
        type,
        key=key,
        scope=scope,
        lane=lane,
        ordered=ordered,
        consequence=consequence,
        depends_on=depends_on,
        policy=policy,
        conceal=conceal,
        uses=uses,
        formerly=formerly,
    )
    as_effect = effect(
        name=actions.STEP,
        provider=provider or type,
        timeout=timeout,
        settle=_DEFAULT_S if settle is None else settle,
        key_window=key_window,
        callback_within=callback_within,
    )
    if ordered and not scope:
        raise TypeError("ordered needs scope=: the parameter whose actions take turns")
    wait_ms = None if wait is None else to_ms(wait, "wait")

    def decorate(function: Callable[P, R]) -> ActionFunction[P, R]:
        declared, step = actions.declare(function, as_handler, as_effect)
        bound_s = (step._terms.timeout_ms + step._terms.settle_ms) / 1000 + _TAKEOVER_S
        wait_s = bound_s if wait_ms is None else wait_ms / 1000
        made = _caller(function, declared, wait_s)
        parts = Step(declared, step, settles=settle is not None)
        vars(made).update({it: getattr(parts, it) for it in vars(Step) if not it.startswith("_")})
        vars(made)["tool"] = _tool(function, declared, wait_s)
        return cast(ActionFunction[P, R], made)

    return decorate


def _caller(function: Callable[..., Any], declared: Handler, wait_s: float) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def flow(to: Connection, args: Any, kwargs: Any) -> flows.Flow[tuple[Action, bytes]]:
        data = _arguments(declared).as_json(signature.bind(*args, **kwargs).arguments)
        _require_scope(declared, data)
        given = flows.Attributes(correlation=context.current()._correlation)
        return flows.call(to, declared.type, data, wait_s, given)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with Client(_target(declared.type)) as client:
                answer = client._run(flow(client._to, args, kwargs))
        except (BadInput, Unavailable) as error:
            raise _error(wording.of_error(error), None) from error
        return _result(declared, *answer)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            async with AsyncClient(_target(declared.type)) as client:
                answer = await client._run(flow(client._to, args, kwargs))
        except (BadInput, Unavailable) as error:
            raise _error(wording.of_error(error), None) from error
        return _result(declared, *answer)

    made = wraps(function)(call_async if is_awaited(function) else call)
    vars(made).update(type=declared.type, _onceward_handler=declared)
    return made


def _arguments(declared: Handler) -> Arguments:
    return cast(Arguments, declared._step and declared._step._request)


def _require_scope(declared: Handler, data: dict[str, Any]) -> None:
    """The function itself may be in a tool list, where a model chooses each argument."""
    given, fields = context.current()._scope, declared._rule.scope
    if given is None or not fields:
        return
    if key_text([data.get(it) for it in fields], "the scope") != key_text(given, "scope"):
        raise SetupError(f"{declared.type} was not run for another scope than its conversation's")


class _Tool(ActionTool):
    """It needs no sidecar to be made, and finds one at each call as its function does."""

    def __init__(self, declared: Handler, wait: float, url: Address, options: Options) -> None:
        rule, self._shape = declared._rule, _arguments(declared)
        self._supplied: dict[tuple[str | None, ...], list[Any]] = {}
        type = ActionType(
            type=rule.type,
            description=declared._doc,
            schema=declared._schema or {"type": "object"},
            key=list(rule.key),
            scope=list(rule.scope),
            ordered=rule.ordered,
            consequence=rule.consequence,
        )
        name = tool_names([declared._function.__name__])[declared._function.__name__]
        super().__init__(name, type, wait, url, options, hide_scope=True)

    def _address(self) -> Address:
        return self._url or _target(self._type.type)

    def _supplied_scope(self) -> list[Any]:
        """Asked once for each credential, and not awaited, so that ordered calls stay in order."""
        if not isinstance(url := self._address(), str):
            return []
        whose = url, os.environ.get("ONCEWARD_TOKEN"), os.environ.get("ONCEWARD_TOKEN_FILE")
        if not self._supplied.get(whose):
            with Client(url, **self._options) as client:
                supplied = {it.type: it.supplied_scope for it in client.types()}
            self._supplied[whose] = supplied.get(self._type.type, [])
        return self._supplied[whose]

    def _as_json(self, data: Any) -> Any:
        return self._shape.as_json(data)


def _tool(function: Callable[..., Any], declared: Handler, wait_s: float) -> Callable[..., Any]:
    """A framework makes the schema from the signature, so that has no scope and no reference."""
    tool, hints = _Tool(declared, wait_s, None, {}), get_type_hints(function, include_extras=True)
    parameters, ignored = [], set(schemas.CALL_IDS)
    for name, it in inspect.signature(function).parameters.items():
        field, kind = declared._payload.json_name(name), hints.get(name, it.empty)
        if field in tool._hidden:
            ignored.add(name)
            continue
        ignored.discard(name)
        nested = "$ref" in str(declared._schema.get("properties", {}).get(field))
        if nested and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            schema = tool.schema["properties"][field]
            read = BeforeValidator(partial(schemas.fit, schema=schema))
            kind = Annotated[kind, read, WithJsonSchema(schema)]
        parameters.append(it.replace(annotation=kind))
    signature = inspect.Signature(parameters, return_annotation=str)

    def bind(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return signature.bind(
            *args, **{k: v for k, v in kwargs.items() if k not in ignored}
        ).arguments

    def call(*args: Any, **kwargs: Any) -> str:
        return tool.call(bind(args, kwargs)).as_json()

    async def call_async(*args: Any, **kwargs: Any) -> str:
        return (await tool.call_async(bind(args, kwargs))).as_json()

    # Frameworks start a turn's coroutines in order, but their threads in none.
    made = wraps(function)(call_async if is_awaited(function) or tool.ordered else call)
    typed = {it.name: it.annotation for it in parameters if it.annotation is not it.empty}
    made.__annotations__ = typed | {"return": str}
    vars(made).update(type=declared.type, _onceward_handler=declared, __signature__=signature)
    vars(made)["_onceward_tool"] = partial(_Tool, declared)
    return made


def _target(type: str) -> Target | str:
    if resources.opened.get(None) is not None:  # No cancel, gate or drill would reach this write.
        raise SetupError(
            f"{type} was called inside an action or a handler. Call one action after the other, "
            "or write a @handler with an @effect for each write."
        )
    found = {folder: it for it, (folder, types, _) in served.copy().items() if type in types}
    if len(found) > 1:
        raise SetupError(f"{type} is open in both {' and '.join(found)}; keep it in one folder")
    if target := next(iter(found.values()), os.environ.get("ONCEWARD_URL")):
        return target
    raise SetupError(
        f"{type} was not run, since no open Embedded has it and ONCEWARD_URL is not set. Call it "
        "inside `with Embedded(...)`, or set ONCEWARD_URL to a sidecar's."
    )


def _result(declared: Handler, answer: Action, result: bytes) -> Any:
    if wording.has_result(answer):
        try:
            return declared._result.load(result)
        except BadInput as error:  # It ended under another release of the function.
            outcome = wording.of_action(answer)
            outcome.more["detail"] = f"Its result does not fit the function's type: {error}"
            raise _error(outcome, answer) from None
    noted = [it.failures.get(step.key) for it in served.copy().values() for step in answer.effects]
    raise _error(wording.of_action(answer), answer) from next(filter(None, noted), None)


def _error(outcome: wording.Outcome, answer: Action | None) -> ActionError:
    more = outcome.more
    detail = more.get("detail") or f"They differ in: {', '.join(more['fields']) or 'a value'}."
    return ActionError(outcome.state, outcome.message, detail, more.get("id"), answer)
