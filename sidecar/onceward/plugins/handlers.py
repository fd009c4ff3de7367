"""Handlers: what to do for one type of action, and the `ctx` to do it with."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar, overload

import msgspec
from pydantic import PydanticUserError

from onceward.core.identity import Former, KeyRule
from onceward.core.record import UNDO_SUFFIX
from onceward.outline import Outline, form_of, is_composite, outline_of
from onceward.plugins.effects import Effect, Request, Result, annotations_of, is_async, only_step
from onceward.plugins.signals import Duration, require_type
from onceward.plugins.validated import KeyValidators
from onceward.shapes import Shape, fields_of, json_key, path_to

Value = TypeVar("Value")
MAX_DEPENDENCIES = 16
_TYPE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,199}")
Dependencies = Sequence[str] | Callable[[Any], Iterable[str]]
Formerly = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


class Context(Protocol):
    """One attempt at one action.

    A handler may run many times. Each run must perform the same steps with the same requests,
    so anything that varies (a time, a random id, a model's draft) goes through `remember`.
    """

    @property
    def action_id(self) -> str: ...

    @property
    def type(self) -> str:
        """As the action's event named it, which may be one of the handler's former names."""

    @property
    def key(self) -> str:
        """The action's logical key."""

    @property
    def scope(self) -> str: ...

    async def perform(
        self, effect: Effect[Request, Result], request: Request, *, step: str | None = None
    ) -> Result:
        """Apply an effect once, or return what it gave when it was applied.

        Raises `Rejected` if the provider refused for good. Any other failure ends the attempt and
        cannot be handled. Steps run one at a time; name them with `step` to perform one effect
        several times.
        """

    @overload
    async def remember(self, name: str, compute: Callable[[], Awaitable[Value]]) -> Value: ...
    @overload
    async def remember(self, name: str, compute: Callable[[], Value]) -> Value: ...
    async def remember(self, name: str, compute: Callable[[], object]) -> object:
        """Compute a value once, and get the same one on every replay.

        It passes through JSON, as the return annotation of `compute` if there is one. `compute`
        must change nothing: it may run again until the next send has been recorded.
        """

    async def approval(self, summary: str, *, expires: Duration) -> str:
        """Wait, without holding a worker, until a person approves the next step. Returns who.

        A denial ends the action as `canceled`. If the step has not been sent within `expires`
        of the request, the action ends as `expired`.
        """


HandlerFunction = Callable[[Context, Any], Awaitable[Any]]


class Handler:
    """Made by `@handler`."""

    def __init__(
        self,
        function: HandlerFunction,
        rule: KeyRule,
        shapes: tuple[Shape[Any], Shape[Any]],
        depends_on: Dependencies,
        policy: str,
        uses: Sequence[object],
    ) -> None:
        self.type = rule.type
        # The rest is for the sidecar, and is no part of the handler API.
        self._function = function
        self._doc = self.__doc__ = inspect.getdoc(function) or ""
        self._rule = rule
        self._payload, self._result = shapes
        self._key_validators = KeyValidators(self._payload, (*rule.key, *rule.scope))
        self._depends_on = depends_on
        self._policy = policy
        self._uses = tuple(uses)
        self._step = only_step(function)
        """The one effect that a declared action performs with its payload, or None."""

    def __repr__(self) -> str:
        return f"{self._function.__module__}:{self._function.__qualname__}"

    @cached_property
    def _schema(self) -> dict[str, Any]:
        try:
            return self._payload.schema()
        except PydanticUserError:  # The model holds a type that JSON Schema cannot describe.
            return {}

    @cached_property
    def _scope_validators(self) -> KeyValidators:
        return KeyValidators(self._payload, self._rule.scope)

    @cached_property
    def _outline(self) -> Outline:
        return outline_of(self._payload.core_schema)

    @property
    def _declared_dependencies(self) -> list[str] | None:
        return None if callable(self._depends_on) else list(_names(self._depends_on))

    def _share_renames(self, effect: Effect[Any, Any]) -> None:
        """A stored request that is the payload has the former field names too."""
        request = effect._request
        if self._rule.fields is not None and request.annotation is self._payload.annotation:
            request.renamed = request.renamed or self._payload.renamed

    def _dependencies(self, payload: Any) -> tuple[str, ...]:
        declared = self._depends_on
        names = _names(declared(payload) if callable(declared) else declared)
        for name in names:
            require_type(str, dependency=name)
        if len(names) > MAX_DEPENDENCIES or not all(0 < len(name) <= 200 for name in names):
            raise ValueError(
                f"an action can depend on {MAX_DEPENDENCIES} names of 1 to 200 characters"
            )
        return tuple(sorted(set(names)))


def handler(
    type: str,
    *,
    key: str | Sequence[str] = (),
    scope: str | Sequence[str] = (),
    lane: str = "",
    ordered: bool = False,
    consequence: Literal["high", "low"] = "high",
    depends_on: Dependencies = (),
    policy: str = "",
    conceal: Sequence[Literal["key", "result"]] = (),
    uses: Sequence[object] = (),
    formerly: Formerly = (),
) -> Callable[[HandlerFunction], Handler]:
    """Declare `async (ctx, payload) -> result` for events of one type.

    Args:
        key: The payload fields that say which action this is, such as "order" or "order.id".
            Without them, events must carry an `actionkey`. To change `key` or `scope`, see
            `formerly`.
        scope: The payload fields that name the customer.
        lane: A payload field. Only a sidecar that lists its value under `lanes` runs the action.
        ordered: Run one scope's actions one at a time, in the order admitted.
        consequence: With "low", an event needs no key, and nothing is kept after retention.
        depends_on: Names of dependencies, or a function from the payload to them. An incident on
            one holds the action before its next send.
        policy: The version of the rules under which sends are released. A change voids releases.
        conceal: What to keep out of published events.
        uses: Effects and resources that the function reaches other than by name, through a
            registry of its own, say.
        formerly: What named its actions before, so that their keys stay used. Each item is a former
            type, or a dict of what differed: `type`, `key`, `scope`, and `renamed`, which maps
            former payload fields to today's.
    """
    items = [formerly] if isinstance(formerly, str | Mapping) else formerly
    former = tuple([_former(type, it) for it in items])
    for name in (type, *filter(None, [it.type for it in former])):
        if not _TYPE.fullmatch(name) or name.startswith("onceward.") or name.endswith(UNDO_SUFFIX):
            raise ValueError(
                f"{name!r} cannot be a type: use letters, digits and '_.:-', and neither start "
                f"with 'onceward.' nor end with {UNDO_SUFFIX!r}"
            )
    require_type(str, policy=policy, lane=lane)
    require_type(bool, ordered=ordered)
    if consequence not in ("high", "low"):
        raise ValueError(f'consequence must be "high" or "low", not {consequence!r}')
    if not set(_names(conceal)) <= {"key", "result"}:
        raise ValueError(f'conceal takes "key" and "result", not {conceal!r}')

    def declare(function: HandlerFunction) -> Handler:
        if not is_async(function):
            raise TypeError(f"the handler of {type} must be an `async def`")
        _, payload_type, result_type = annotations_of(function, ["ctx", "payload"])
        payload: Shape[Any] = Shape(payload_type)

        def fields(names: str | Sequence[str]) -> tuple[str, ...]:
            try:
                return tuple(payload.json_name(name) for name in _names(names))
            except KeyError as error:
                raise ValueError(f"the payload of {type} has no field {error}") from None

        outline = outline_of(payload.core_schema)
        naming = (*fields(key), *fields(scope))
        for field in naming:
            if is_composite(outline, field):
                raise ValueError(
                    f"{field!r} is an object or a list, so it cannot name an action of {type}; a "
                    f"key can be a field inside an object, as in key='{field}.id'"
                )
        if any(len(path_to(payload.core_schema, it)) > 1 for it in fields(scope)):
            raise ValueError(f"the scope of {type} must be a top-level field")
        members = fields_of(payload.core_schema)
        known = members and tuple(filter(None, [json_key(*it) for it in members.items()]))
        payload.renamed = tuple([it.renamed for it in former if it.renamed])
        for old, new in [pair for it in payload.renamed for pair in it.items()]:
            if old in (known or naming) or new not in (known or [new]):
                raise ValueError(
                    f"formerly says that {old!r} was renamed to {new!r}, so the payload of {type} "
                    f"must have {new!r} and not {old!r}"
                )
        rule = KeyRule(
            type=type,
            key=fields(key),
            scope=fields(scope),
            lane=fields(lane)[0] if lane else "",
            ordered=ordered,
            consequence=consequence,
            conceal=_names(conceal),
            forms={field: form for field in naming if (form := form_of(outline, field))},
            scoped=True if scope or ordered else None,
            formerly=former,
            fields=known or None,
        )
        return Handler(function, rule, (payload, Shape(result_type)), depends_on, policy, uses)

    return declare


def _former(type: str, item: object) -> Former:
    given = {"type": item} if isinstance(item, str) else item
    if isinstance(given, Mapping):
        given = {
            part: [it] if part in ("key", "scope") and isinstance(it, str) else it
            for part, it in given.items()
        }
    try:
        former = msgspec.convert(given, Former)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"formerly takes former types, and dicts of type, key, scope and renamed: {error}"
        ) from None
    if former.type == type:
        former = msgspec.structs.replace(former, type="")
    if former == Former():
        raise ValueError(f"the item {item!r} of formerly says nothing that {type} was before")
    return former


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
