"""The sync and the async client, which carry out the same flows."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from onceward.client import flows
from onceward.client.answers import Action, ActionType
from onceward.client.connection import Address, Connection, Options
from onceward.client.flows import Attributes, Flow, HttpReply, Name, Request, Until, failure, read
from onceward.errors import Unavailable

if TYPE_CHECKING:
    import httpx2
    from cloudevents.core.base import BaseCloudEvent

T = TypeVar("T")

_NOTHING = HttpReply(0, b"")
_CONNECT_WITHIN_S = 5
_SILENCE_S = 60
"""A sidecar sends something every 15 seconds."""


class Client:
    """Threads may share one. Every method is safe to call again, and tries again by itself.

    A method raises `Refused` for a request that can never succeed, and `Unavailable` if there
    was no answer for `retry_for` seconds. No state of an action is an exception.
    """

    def __init__(self, url: Address = None, **options: Unpack[Options]) -> None:
        self._to = Connection(url, options)
        self._http = self._to.http()

    def submit(
        self,
        type: "str | BaseCloudEvent",
        data: Any = None,
        *,
        wait: float = 0,
        until: Until = "ended",
        **attributes: Unpack[Attributes],
    ) -> Action:
        """Propose an action, and return it once it is durable.

        Args:
            type: The action's type, or a whole event of the CloudEvents SDK.
            data: The payload, as JSON values. A Decimal is sent as an exact number.
            wait: Seconds to wait for its ending. After that it is returned as it stands.
            until: With "blocked", the wait also ends when it needs a person.

        Raises:
            Conflict: The key is taken by an action with another payload.
            Unavailable: It may or may not have been admitted. Submit the same again.
        """
        return self._run(flows.submit(self._to, type, data, wait, until, attributes))

    def get(self, id: str, *, wait: float = 0, until: Until = "ended") -> Action:
        return self._run(flows.get(self._to, id, wait, until))

    def find(
        self, type: str, key: Name, scope: Name = "", *, wait: float = 0, until: Until = "ended"
    ) -> Action | None:
        """The action with this key, or None if none has been admitted."""
        return self._run(flows.find(self._to, type, key, scope, wait, until))

    def cancel(self, id: str, *, reason: str = "") -> Action:
        """Send nothing more. What is already sent may still make the action succeed."""
        return self._run(flows.cancel(self._to, id, reason))

    def cancel_by_key(self, type: str, key: Name, scope: Name = "", *, reason: str = "") -> Action:
        """As `cancel`, for agents only. It also holds for an action that has not arrived yet."""
        return self._run(flows.cancel_by_key(self._to, type, key, scope, reason))

    def types(self) -> list[ActionType]:
        """The types that this credential may use."""
        return self._run(flows.types(self._to))

    @contextmanager
    def changes(
        self, *, id: str | None = None, type: str | None = None
    ) -> Iterator[Iterator[Action]]:
        """Follow the changes from the moment that the block is entered.

        With `id` it gives that action as it is, and stops after its ending. It does not try
        again: where changes may have been missed, it raises `Unavailable`.
        """
        arguments = _arguments(self._to, _changes_request(id, type))
        with ExitStack() as stack:
            with _broken_is_a_gap():
                response = stack.enter_context(self._http.stream(**arguments))
                if not response.is_success:
                    response.read()
            _require_success(self._to.name, response)
            yield read_changes(response, id is not None)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, flow: Flow[T]) -> T:
        import httpx2

        try:
            step = next(flow)
            while True:
                reply = _NOTHING
                if isinstance(step, Request):
                    try:
                        reply = _reply(self._http.request(**_arguments(self._to, step)))
                    except httpx2.RequestError as error:
                        reply = _no_reply(error)
                else:
                    time.sleep(step)
                step = flow.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result


class AsyncClient:
    """`Client` for asyncio. Cancelling a call does not cancel its action."""

    def __init__(self, url: Address = None, **options: Unpack[Options]) -> None:
        self._to = Connection(url, options)
        self._http = self._to.async_http()

    async def submit(
        self,
        type: "str | BaseCloudEvent",
        data: Any = None,
        *,
        wait: float = 0,
        until: Until = "ended",
        **attributes: Unpack[Attributes],
    ) -> Action:
        return await self._run(flows.submit(self._to, type, data, wait, until, attributes))

    async def get(self, id: str, *, wait: float = 0, until: Until = "ended") -> Action:
        return await self._run(flows.get(self._to, id, wait, until))

    async def find(
        self, type: str, key: Name, scope: Name = "", *, wait: float = 0, until: Until = "ended"
    ) -> Action | None:
        return await self._run(flows.find(self._to, type, key, scope, wait, until))

    async def cancel(self, id: str, *, reason: str = "") -> Action:
        return await self._run(flows.cancel(self._to, id, reason))

    async def cancel_by_key(
        self, type: str, key: Name, scope: Name = "", *, reason: str = ""
    ) -> Action:
        return await self._run(flows.cancel_by_key(self._to, type, key, scope, reason))

    async def types(self) -> list[ActionType]:
        return await self._run(flows.types(self._to))

    @asynccontextmanager
    async def changes(
        self, *, id: str | None = None, type: str | None = None
    ) -> AsyncIterator[AsyncIterator[Action]]:
        arguments = _arguments(self._to, _changes_request(id, type))
        async with AsyncExitStack() as stack:
            with _broken_is_a_gap():
                response = await stack.enter_async_context(self._http.stream(**arguments))
                if not response.is_success:
                    await response.aread()
            _require_success(self._to.name, response)
            yield read_changes_async(response, id is not None)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, flow: Flow[T]) -> T:
        import asyncio

        import httpx2

        try:
            step = next(flow)
            while True:
                reply = _NOTHING
                if isinstance(step, Request):
                    try:
                        reply = _reply(await self._http.request(**_arguments(self._to, step)))
                    except httpx2.RequestError as error:
                        reply = _no_reply(error)
                else:
                    await asyncio.sleep(step)
                step = flow.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result


def _arguments(to: Connection, request: Request) -> dict[str, Any]:
    import httpx2

    return {
        "method": request.method,
        "url": to.url + request.path,
        "params": request.query,
        "content": request.body,
        "headers": to.headers() | ({"content-type": "application/json"} if request.body else {}),
        "timeout": httpx2.Timeout(request.timeout_s, connect=_CONNECT_WITHIN_S),
    }


def _reply(response: "httpx2.Response") -> HttpReply:
    return HttpReply(response.status_code, response.content, response.headers)


def _no_reply(error: Exception) -> HttpReply:
    return HttpReply(0, f"{type(error).__name__}: {error}".encode(errors="replace"))


def _changes_request(id: str | None, type: str | None) -> Request:
    query = {name: it for name, it in (("id", id), ("type", type)) if it is not None}
    return Request("GET", "/v1/changes", query, timeout_s=_SILENCE_S)


def _require_success(url: str, response: "httpx2.Response") -> None:
    """The body of a response that is no success must have been read."""
    if not response.is_success:
        raise failure(url, HttpReply(response.status_code, response.content))


@contextmanager
def _broken_is_a_gap() -> Iterator[None]:
    import httpx2

    try:
        yield
    except httpx2.HTTPError as error:
        raise _gap(f"{type(error).__name__}: {error}") from None


def read_changes(response: "httpx2.Response", one: bool) -> Iterator[Action]:
    """A gap in the stream is never silent."""
    import httpx2

    with _broken_is_a_gap():
        for event in httpx2.EventSource(response, max_event_size=None):
            if action := _action_in(event):
                yield action
                if one and action.ended:
                    return
    raise _gap("the sidecar closed the stream")


async def read_changes_async(response: "httpx2.Response", one: bool) -> AsyncIterator[Action]:
    import httpx2

    with _broken_is_a_gap():
        async for event in httpx2.EventSource(response, max_event_size=None):
            if action := _action_in(event):
                yield action
                if one and action.ended:
                    return
    raise _gap("the sidecar closed the stream")


def _action_in(event: "httpx2.ServerSentEvent") -> Action | None:
    if event.event == "missed":
        raise _gap("the sidecar says so")
    return read(event.data.encode(), Action) if event.event == "action" else None


def _gap(cause: str) -> Unavailable:
    return Unavailable(f"changes may be missed ({cause}); follow anew, then read what matters")
