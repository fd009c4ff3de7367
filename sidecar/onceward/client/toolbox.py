"""Each type as a tool for a model, in no framework's terms.

A tool never raises for an outcome. Frameworks answer an exception by telling the model to try
again, and a model that tries again with other arguments asks for a second action.

A tool keeps nothing about a run that is suspended. To resume is to make the same call again, which
is the same action, so its outcome can only come from the sidecar. Under another scope it would be
another action, so each adapter checks that first, with what its framework saves.
"""

import asyncio
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from hashlib import sha256
from time import monotonic
from typing import Any, Unpack

from onceward.client import context, schemas, wording
from onceward.client.answers import Action, ActionType
from onceward.client.clients import AsyncClient, Client
from onceward.client.connection import Address, Options
from onceward.client.flows import ANSWER_WITHIN_S, check_wait, parts_of
from onceward.client.wording import Outcome
from onceward.core.identity import key_text, value_at
from onceward.errors import BadInput, OncewardError, SetupError, Unavailable

DEFAULT_WAIT_S = 30.0
Offered = Collection[str | Callable[..., Any]] | None
"""Types by name, and the `.tool`s of `@action`s. None is every type."""

_MAX_NAME_CHARS = 64
_KEY = {
    "type": "string",
    "description": "The business identity of this action, such as `welcome-email:order-1042`. "
    "Build it from identifiers that you were given, so that it is the same whenever you mean "
    "the same action. Never use a random value, a time or a count of tries.",
}
_SCOPE = {"type": "string", "description": "The identifier of the customer that this is for."}

_lock = threading.Lock()
_last: dict[str, Future[None]] = {}
"""By scope, the end of the latest call that has not returned."""


class ActionTool:
    """It holds no connection, so it can be called from any thread or event loop."""

    def __init__(
        self,
        name: str,
        type: ActionType,
        wait: float,
        url: Address,
        options: Options,
        hide_scope: bool = False,
    ) -> None:
        self.name = name
        self.description = type.description or f"Perform the action {type.type}."
        self.ordered = type.ordered
        self._type, self._wait, self._url, self._options = type, wait, url, options
        self._scope = type.scope or (["actionscope"] if type.scoped or type.ordered else [])
        self._hidden = self._scope if hide_scope or type.supplied_scope else []

        schema = self._payload = schemas.portable(type.schema)
        is_union = "anyOf" in schema and "properties" not in schema  # No model API takes one here.
        self._wrapped = is_union or schema.get("type") != "object"
        if not self._wrapped or type.key or type.scope:
            # The sidecar needs these even where the payload has a default, or declares nothing.
            known = schema.get("properties", ())
            key = [outer if (outer := it.partition(".")[0]) in known else it for it in type.key]
            schema = schemas.with_fields(schema, [*key, *type.scope], self._hidden)
        if self._wrapped:
            schema = {"type": "object", "properties": {"data": schema}, "required": ["data"]}
        self._added = {} if type.key else {"actionkey": _KEY}
        if self._scope and not type.scope:
            self._added["actionscope"] = _SCOPE
        added = {name: it for name, it in self._added.items() if name not in self._hidden}
        self.schema: dict[str, Any] = schema | {
            "properties": schema["properties"] | added,
            "required": list(dict.fromkeys([*schema["required"], *added])),
        }

    def call(self, arguments: Any, on_queued: Callable[[], object] = lambda: None) -> Outcome:
        """`on_queued` is called once no later call can overtake this one."""
        url, until = self._address(), monotonic() + self._wait
        try:
            scope = self._given_scope()
        except (BadInput, Unavailable) as error:  # The sidecar was asked for it.
            return self._outcome(error)
        try:
            submission, line = self._submission(arguments, scope)
            with in_line(line) as before, Client(url, **self._options) as client:
                on_queued()
                if before:  # Not without end: the loop of that call may be blocked or stopped.
                    futures.wait([before], self._wait + 2 * ANSWER_WITHIN_S)
                    _pass(before)
                return self._outcome(client.submit(**submission, wait=max(0, until - monotonic())))
        except (OncewardError, ValueError) as error:
            return self._outcome(error)

    async def call_async(
        self, arguments: Any, on_queued: Callable[[], object] = lambda: None
    ) -> Outcome:
        url, until = self._address(), monotonic() + self._wait
        try:
            scope = self._given_scope()
        except (BadInput, Unavailable) as error:  # The sidecar was asked for it.
            return self._outcome(error)
        try:
            submission, line = self._submission(arguments, scope)
            with in_line(line) as before:
                on_queued()
                if before:
                    patience_s = self._wait + 2 * ANSWER_WITHIN_S
                    with suppress(TimeoutError):
                        await asyncio.wait_for(asyncio.wrap_future(before), patience_s)
                    _pass(before)
                async with AsyncClient(url, **self._options) as client:
                    wait = max(0, until - monotonic())
                    return self._outcome(await client.submit(**submission, wait=wait))
        except (OncewardError, ValueError) as error:
            return self._outcome(error)

    def key_and_scope(self, arguments: Any) -> list[Any]:
        """What this call would submit in this conversation. Raises if it cannot be submitted."""
        given, _ = self._submission(arguments, self._given_scope())
        return [
            [value_at(given["data"], it) for it in fields] or given.get(name, "")
            for name, fields in (("key", self._type.key), ("scope", self._type.scope))
        ]

    async def require_submitted(self, arguments: Any) -> None:
        """Raises unless this call, in this conversation, names an action that exists."""
        try:
            key, scope = self.key_and_scope(arguments)
            async with AsyncClient(self._address(), **self._options) as client:
                found = await client.find(self._type.type, key, scope)
        except (BadInput, ValueError):  # It cannot be submitted either, and the model is told why.
            return
        if not found:
            raise SetupError(
                f"the action that {self.name} waits for is under another scope or past its "
                "retention, so its call would be a second action; resume it with the same "
                "`conversation(scope=...)`"
            )

    def _address(self) -> Address:
        return self._url

    def _as_json(self, data: Any) -> Any:
        return data

    def _supplied_scope(self) -> list[Any]:
        return self._type.supplied_scope

    def _given_scope(self) -> dict[str, Any]:
        """By field. A mistake here is the application's and not the model's, so it is raised."""
        given, type = context.current()._scope, self._type.type
        if not self._hidden:
            if self._scope and given is not None:
                raise SetupError(
                    f"the tool of {type} lets the model choose the scope, which this conversation "
                    "gives; make it with hide_scope=True"
                )
            return {}
        if given is None:
            given = self._supplied_scope() or None
        if given is None:
            raise SetupError(
                f"{type} was not run, since it takes its scope from the application. Run the "
                "agent inside `with conversation(scope=...)`."
            )
        if not self._type.scope:
            return {"actionscope": key_text(given, "scope")}
        if len(parts := parts_of(given)) != len(self._hidden):
            raise SetupError(f"the scope of {type} has one value for each of {self._hidden}")
        pairs = zip(self._hidden, parts, strict=True)
        return {name: str(it) if schemas.is_text(self._payload, name) else it for name, it in pairs}

    def _submission(
        self, arguments: Any, scope: dict[str, Any]
    ) -> tuple[dict[str, Any], str | None]:
        """The framework's id of the call is not in it: a model that re-plans gets a new one.

        With it comes the scope, if the type is ordered.
        """
        if not isinstance(arguments, dict):
            raise ValueError("the arguments must be a JSON object")
        fields = self.schema["properties"]
        data = {it: arguments[it] for it in arguments if it in fields or it not in schemas.CALL_IDS}
        names = {name: scope.get(name, data.pop(name, None)) for name in self._added}
        for name, value in names.items():
            if value in (None, ""):
                raise ValueError(f"{name} is missing")
        payload = data.get("data") if self._wrapped else data
        if self._wrapped and (self._type.key or self._type.scope):
            payload = schemas.fit(payload, {"type": "object"})
        named = {"required": [*self._payload.get("required", ()), *self._type.key, *self._scope]}
        payload = schemas.fit(payload, self._payload | named)
        if self._type.scope and isinstance(payload, dict):
            payload |= scope
        payload = self._as_json(payload)
        submission = {name.removeprefix("action"): it for name, it in names.items()} | {
            "type": self._type.type,
            "data": payload,
            "until": "blocked",
            "correlation": context.current()._correlation,
        }
        if not self.ordered:
            return submission, None
        values = (payload if isinstance(payload, dict) else {}) | names
        return submission, key_text([values.get(it) for it in self._scope], "the scope")

    def _outcome(self, answer: Action | Exception) -> Outcome:
        conversation = context.current()
        if isinstance(answer, Exception):
            outcome, secrets = wording.of_error(answer), []
        else:
            conversation._saw(answer)
            outcome, secrets = wording.of_action(answer), [answer.correlation]
        for given in (conversation._scope, conversation._correlation):
            secrets += [] if given is None else map(str, parts_of(given))
        return wording.redacted(outcome, secrets, self._hidden)


def load_tools(
    types: Offered, wait: float, url: Address, hide_scope: bool = False, **options: Unpack[Options]
) -> list[ActionTool]:
    check_wait(wait)
    given = [types] if isinstance(types, str) or callable(types) else list(types or ())
    names, tools = [it for it in given if isinstance(it, str)], []
    if names or types is None:
        with Client(url, **options) as client:
            tools = tools_for(client.types(), names or None, wait, url, options, hide_scope)
    for function in [it for it in given if not isinstance(it, str)]:
        if not hasattr(function, "_onceward_tool"):
            raise TypeError(f"{function!r:.80} is neither a type nor the `.tool` of an @action")
        tools.append(function._onceward_tool(wait, url, options))
    return tools


def tools_for(
    offered: Sequence[ActionType],
    types: Collection[str] | None,
    wait: float,
    url: Address,
    options: Options,
    hide_scope: bool = False,
) -> list[ActionTool]:
    check_wait(wait)
    known = {it.type: it for it in offered}
    wanted = list(dict.fromkeys(types or ()))
    if missing := [type for type in wanted if type not in known]:
        there = ", ".join(known) or "none"
        raise SetupError(f"this credential has no type {missing[0]!r}; it has: {there}")
    names = tool_names(list(known))
    chosen = known if types is None else wanted
    return [ActionTool(names[type], known[type], wait, url, options, hide_scope) for type in chosen]


def tool_names(types: list[str]) -> dict[str, str]:
    """Model APIs take only letters, digits, `_` and `-`."""
    names = {type: re.sub(r"[^A-Za-z0-9_-]", "_", type) for type in types}
    uses = Counter(names.values())
    for type, name in names.items():
        if uses[name] > 1 or len(name) > _MAX_NAME_CHARS:
            names[type] = f"{name[: _MAX_NAME_CHARS - 9]}_{sha256(type.encode()).hexdigest()[:8]}"
    return names


@contextmanager
def in_line(scope: str | None) -> Iterator[Future[None] | None]:
    """Keeps a scope's calls of ordered types in the order in which they were made.

    The call takes its place at once, and is given the earlier call to wait for, if there is one.
    """
    if scope is None:
        yield None
        return
    mine: Future[None] = Future()
    mine.set_running_or_notify_cancel()  # So a waiter that is cancelled cannot cancel it.
    with _lock:
        before, _last[scope] = _last.get(scope), mine

    def leave(_: object = None) -> None:
        with _lock:
            if _last.get(scope) is mine:
                del _last[scope]
        _pass(mine)

    try:
        yield before
    finally:
        if before:
            before.add_done_callback(leave)
        else:
            leave()


def _pass(place: Future[None]) -> None:
    """No call waits for this place again."""
    with suppress(futures.InvalidStateError):
        place.set_result(None)
