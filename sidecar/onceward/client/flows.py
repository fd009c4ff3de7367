"""Each call of the client as the requests and pauses that it takes, with no I/O.

A flow yields a `Request` and is sent its `HttpReply`, or yields seconds to pause. So the sync and
the async client retry alike.
"""

import random
from collections.abc import Generator, Mapping, Sequence
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onceward.client.answers import Action, ActionType, Conflict, Refused
from onceward.client.connection import Connection
from onceward.core import jsonvalue
from onceward.errors import BadInput, OncewardError, Unavailable
from onceward.transport.sdk import envelope_of

if TYPE_CHECKING:
    from cloudevents.core.base import BaseCloudEvent

T = TypeVar("T")
Until = Literal["ended", "blocked"]
Name = str | int | Sequence[str | int]
"""A key or a scope: one value, or one for each of the handler's fields."""

MAX_WAIT_S = 300
"""Of one request. A longer wait takes several."""
ANSWER_WITHIN_S = 30
_MAX_PAUSE_S = 2
_MAX_DEPTH = 3 * jsonvalue.MAX_DEPTH


class Attributes(TypedDict, total=False):
    key: str | None
    """Says which action this is. Only for a type whose handler has no `key=`."""
    scope: str | None
    """The customer. Only for a type whose handler has no `scope=`."""
    version: int | None
    supersedes: str | None
    not_before: datetime | None
    expires: datetime | None
    correlation: str | None
    belief: str | None
    traceparent: str | None


_ATTRIBUTES = {
    "key": "actionkey",
    "scope": "actionscope",
    "version": "actionversion",
    "supersedes": "supersedes",
    "not_before": "notbefore",
    "expires": "expirytime",
    "correlation": "correlationid",
    "belief": "actionbelief",
    "traceparent": "traceparent",
}


class Request(Struct, frozen=True):
    method: str
    path: str
    query: Mapping[str, Any] = {}
    body: bytes | None = None
    timeout_s: float = ANSWER_WITHIN_S


class HttpReply(Struct, frozen=True):
    status: int
    """0 if there was no answer. Then `body` says why."""
    body: bytes
    headers: Mapping[str, str] = {}


Flow = Generator[Request | float, HttpReply, T]


def submit(
    to: Connection,
    type: "str | BaseCloudEvent",
    data: Any,
    wait: float,
    until: Until,
    given: Attributes,
) -> Flow[Action]:
    return (yield from _follow(to, _submission(type, data, given), wait, until))


def call(
    to: Connection, type: str, data: Any, wait: float, given: Attributes
) -> Flow[tuple[Action, bytes]]:
    """With the action comes its result as it was stored, in which 1.10 is not 1.1."""
    action, body = yield from _watch(to, _submission(type, data, given), wait, "blocked")
    return action, bytes(msgspec.json.decode(body, type=_Stored).result)


class _Stored(Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")


def _submission(type: "str | BaseCloudEvent", data: Any, given: Attributes) -> Request:
    # No id: the sidecar derives it from the content. It is the key of a low-consequence type that
    # has no other, so a random one would make a second action of a second call.
    if not isinstance(type, str) and data is not None:
        raise TypeError("an event has its own data")
    event = {"type": type, "data": data} if isinstance(type, str) else envelope_of(type)
    for name, value in given.items():
        if name not in _ATTRIBUTES:
            raise TypeError(f"there is no option {name!r}")
        if isinstance(value, datetime) and value.utcoffset() is None:
            raise ValueError(f"{name} needs a time zone")
        if value is not None:
            event[_ATTRIBUTES[name]] = value.isoformat() if isinstance(value, datetime) else value
    return Request("POST", "/v1/actions", body=jsonvalue.dumps(event))


def get(to: Connection, id: str, wait: float, until: Until) -> Flow[Action]:
    return _follow(to, Request("GET", _path_of(id)), wait, until)


def find(
    to: Connection, type: str, key: Name, scope: Name, wait: float, until: Until
) -> Flow[Action | None]:
    request = Request(
        "GET", "/v1/actions", {"type": type, "key": parts_of(key), "scope": parts_of(scope)}
    )
    try:
        return (yield from _follow(to, request, wait, until))
    except Refused as refusal:
        if refusal.code != "not_found":
            raise
        return None


def cancel(to: Connection, id: str, reason: str) -> Flow[Action]:
    body = jsonvalue.dumps({"reason": reason})
    reply = yield from ask(to, Request("POST", f"{_path_of(id)}/cancel", body=body))
    return read(reply.body, Action)


def cancel_by_key(to: Connection, type: str, key: Name, scope: Name, reason: str) -> Flow[Action]:
    named = {"type": type, "key": parts_of(key), "scope": parts_of(scope) or None, "reason": reason}
    body = jsonvalue.dumps({"type": "onceward.cancel", "data": named})
    reply = yield from ask(to, Request("POST", "/v1/actions", body=body))
    return read(reply.body, Action)


def types(to: Connection) -> Flow[list[ActionType]]:
    reply = yield from ask(to, Request("GET", "/v1/types"))
    return read(reply.body, _Types).types


class _Types(Struct):
    types: list[ActionType]


class _Problem(Struct):
    code: str
    detail: str
    id: str = ""
    fields: list[str] = []


def read(body: bytes, model: type[T]) -> T:
    try:
        return msgspec.convert(jsonvalue.loads(body, max_depth=_MAX_DEPTH), model)
    except (BadInput, msgspec.ValidationError):
        raise Unavailable("the answer is not a sidecar's; check its URL") from None


def check_wait(wait: float) -> None:
    if not 0 <= wait < float("inf"):
        raise ValueError("wait is a finite number of seconds, 0 or more")


def _follow(to: Connection, request: Request, wait: float, until: Until) -> Flow[Action]:
    return (yield from _watch(to, request, wait, until))[0]


def _watch(
    to: Connection, request: Request, wait: float, until: Until
) -> Flow[tuple[Action, bytes]]:
    check_wait(wait)
    wait_until = monotonic() + wait
    reply = yield from ask(to, request, wait_until, until)
    action, body = read(reply.body, Action), reply.body
    answer: Any = reply.headers.get("onceward-answer")
    correlation = action.correlation
    while monotonic() < wait_until and not (
        action.ended or (until == "blocked" and action.blocked)
    ):
        yield 0.05  # A sidecar that is stopping answers at once.
        try:
            reply = yield from ask(to, Request("GET", _path_of(action.id)), wait_until, until)
            action, body = read(reply.body, Action), reply.body
        except OncewardError:
            break  # The action exists, and an error here would be taken to say that it does not.
    return replace(action, answer=answer, correlation=correlation or action.correlation), body


def ask(
    to: Connection, request: Request, wait_until: float = 0, until: Until = "ended"
) -> Flow[HttpReply]:
    """One request, tried again until it succeeds, is refused, or `retry_for` has passed."""
    give_up_at, pause_s, in_doubt = 0.0, 0.05, False
    while True:
        wait_s = round(min(wait_until - monotonic(), MAX_WAIT_S), 3)
        if wait_s > 0:
            query = {**request.query, "wait": wait_s, "until": until}
            reply = yield replace(request, query=query, timeout_s=wait_s + ANSWER_WITHIN_S)
        else:
            reply = yield request
        if 200 <= reply.status < 300:
            return reply
        error = failure(to.name, reply)
        if isinstance(error, Refused):
            if in_doubt and error.status in (401, 403):  # An earlier try may have got in.
                raise Unavailable(f"{to.name} gave no answer, and then refused: {error}")
            raise error

        in_doubt = in_doubt or reply.status != 429
        give_up_at = give_up_at or monotonic() + to.retry_for_s
        left_s = give_up_at - monotonic()
        if left_s <= 0:
            raise error
        asked = reply.headers.get("retry-after", "")
        least_s = int(asked) if asked.isascii() and asked.isdigit() else 0
        yield min(left_s, least_s + pause_s * random.random())
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)


def failure(url: str, reply: HttpReply) -> Refused | Unavailable:
    if reply.status in (0, 408, 429) or reply.status >= 500:
        return Unavailable(f"the sidecar at {url} is not available: {_cause(reply)}")
    problem = read(reply.body, _Problem)
    if problem.code == "conflict" and problem.id:
        return Conflict(problem.detail, problem.id, problem.fields)
    return Refused(problem.code, problem.detail, reply.status)


def _cause(reply: HttpReply) -> str:
    try:
        return read(reply.body, _Problem).detail
    except Unavailable:
        return f"it answered {reply.status}" if reply.status else reply.body.decode()


def _path_of(id: str) -> str:
    if not id.strip("."):
        raise ValueError(f"{id!r} is not an action's id")
    return f"/v1/actions/{quote(id, safe='')}"


def parts_of(name: Name) -> list[str | int]:
    if isinstance(name, str | int):
        return [] if name == "" else [name]
    return list(name)
