"""Routes as data, and what is checked before any of them runs.

The server and the OpenAPI file are both made from these declarations.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from onceward.access import Access, Caller, Permission, check_origin
from onceward.api.lifecycle import Lifecycle
from onceward.api.watch import Follower, Seen, Watch
from onceward.app.serving import Limits, read_within
from onceward.app.sidecar import Sidecar
from onceward.core import jsonvalue
from onceward.core.record import Record
from onceward.core.rules.operator import Command, Decision
from onceward.errors import BadInput, Unavailable, before_writing
from onceward.runtime.paging import undos_at_hand
from onceward.transport.cloudevents import MAX_EVENT_BYTES

MAX_BODY_BYTES = MAX_EVENT_BYTES
CORRELATION = "onceward.correlation"
"""In the ASGI scope: that of the request's event, which its answer gives back."""

T = TypeVar("T")
Run = Callable[..., Awaitable[ASGIApp]]

_LISTS = ("key", "scope")
_VERBATIM = ("data", "result")


class Api:
    """What the requests to one sidecar share."""

    def __init__(self, sidecar: Sidecar) -> None:
        self.sidecar = sidecar
        self.access = Access(sidecar.settings, sidecar.engine.key_rules.cached)
        self.limits = Limits(sidecar.settings.max_waiters)
        self.watch = Watch(sidecar.engine, self.limits.max_waiters)
        self.lifecycle = Lifecycle(sidecar)
        self.callbacks = 0
        """How many receivers are running."""

    def require_started(self) -> None:
        if not self.sidecar.started:
            raise Unavailable("the sidecar is starting")


class Call:
    """One request of a known caller."""

    def __init__(self, api: Api, request: Request, caller: Caller) -> None:
        self.api = api
        self.request = request
        self.caller = caller
        self.engine = api.sidecar.engine
        self.operations = api.sidecar.node.operations

    async def record(self, id: str) -> Record:
        return await self.caller.record(self.engine, id)

    async def decide(self, command: Command, why: str, revision: int | None = None) -> Response:
        """On the action that the path names."""
        with before_writing():
            record = await self.record(self.request.path_params["id"])
        decision = Decision(self.caller.name, why, revision)
        return await self.show(await self.operations.decide(record.id, decision, command))

    def seen(self, record: Record) -> Seen:
        return Seen(record, self.engine.policy)

    async def with_undos(self, seen: Seen) -> Seen:
        linked = await undos_at_hand(self.engine.store, [seen.record])
        return Seen(seen.record, seen.policy, linked) if linked else seen

    async def show(self, action: Record | Seen, status: int = 200) -> Response:
        seen = action if isinstance(action, Seen) else self.seen(action)
        seen = await self.with_undos(seen)
        if (own := self.request.scope.get(CORRELATION)) and own != seen.record.correlation:
            seen = Seen(replace(seen.record, correlation=own), seen.policy, seen.linked)
        return Response(seen.json, status, media_type="application/json")

    @contextmanager
    def hanging_up_closes(self, follower: Follower) -> Iterator[None]:
        async def notice() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            follower.close()

        task = asyncio.create_task(notice())
        try:
            yield
        finally:
            task.cancel()


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    permission: Permission | None
    """With None, `run` takes `(api, request)` and decides by itself whom it serves."""
    run: Run
    """It takes a `Call`, and a `query` and a `body` if it is annotated with them."""
    answers: Mapping[int, Any]
    """By status, the type of the body."""
    tenants: bool = False
    """It keeps to the caller's scopes. Otherwise a credential that has any is refused."""

    @property
    def query(self) -> Any:
        return self.run.__annotations__.get("query")

    @property
    def body(self) -> Any:
        return self.run.__annotations__.get("body")

    async def serve(self, api: Api, request: Request) -> ASGIApp:
        if self.permission is None:
            return await self.run(api, request)
        check_origin(request.headers)
        api.access.check_host(request.headers)
        caller = api.access.authenticate(request.headers)
        caller.require(self.permission)
        caller.require_served(self.tenants)
        api.require_started()
        arguments = {}
        if self.query:
            arguments["query"] = _read_query(request, self.query)
        if self.body:
            raw = await read_json_body(request)
            arguments["body"] = convert(parse(raw or b"{}", "bad_request"), self.body)
        return await self.run(Call(api, request, caller), **arguments)


def route(
    method: str,
    path: str,
    permission: Permission | None,
    answers: Mapping[int, Any],
    *,
    tenants: bool = False,
) -> Callable[[Run], Route]:
    return lambda run: Route(method, path, permission, run, answers, tenants)


async def read_body(request: Request) -> bytes:
    too_large = f"a body can have {MAX_BODY_BYTES} bytes; send a reference to large data"
    return await read_within(request, MAX_BODY_BYTES, too_large)


async def read_json_body(request: Request) -> bytes:
    """Refuses the media types of a form, which any web page can post."""
    body, media = await read_body(request), media_type(request)
    if body and media and not media.endswith(("/json", "+json")):
        raise BadInput("not_json", f"the body is {media[:60]!r}; send it as application/json")
    return body


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def parse(body: bytes, code: str) -> Any:
    try:
        value = jsonvalue.loads(body, max_depth=jsonvalue.MAX_DEPTH + 1, keep_scale=True)
    except BadInput as error:
        if error.code == "too_deep":
            raise
        raise BadInput(code, f"the body cannot be read: {error}") from None
    if isinstance(value, dict):  # To JSON Schema, and so to some clients, 2.0 is an integer.
        for name, it in value.items():
            if name not in _VERBATIM and isinstance(it, float | Decimal) and it == int(it):
                value[name] = int(Decimal(str(it)))  # The float 1e23 is not quite that.
    return value


def convert(value: Any, model: type[T], what: str = "the body") -> T:
    try:
        return msgspec.convert(value, model)
    except msgspec.ValidationError as error:
        raise BadInput("invalid_payload", f"{what}: {str(error)[:300]}") from None


def _read_query(request: Request, model: type[T]) -> T:
    given: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name in _LISTS:
            given.setdefault(name, []).append(value)
        elif name in given:
            raise BadInput("bad_request", f"the query has {name[:60]!r} twice; keep one")
        else:
            given[name] = value
    try:
        if "wait" in given:
            given["wait"] = float(given["wait"])
        return msgspec.convert(given, model)
    except msgspec.ValidationError as error:
        raise BadInput("bad_request", f"the query: {str(error)[:300]}") from None
    except ValueError:
        raise BadInput("bad_request", "wait is a number of seconds, such as 30") from None
