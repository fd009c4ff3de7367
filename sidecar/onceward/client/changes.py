"""Reading the stream of changes. A gap in it is never silent."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onceward.client.answers import Action
from onceward.client.flows import HttpReply, Request, failure, read
from onceward.errors import Unavailable

if TYPE_CHECKING:
    import httpx2

_SILENCE_S = 60
"""A sidecar sends something every 15 seconds."""


def request(id: str | None, type: str | None) -> Request:
    query = {name: it for name, it in (("id", id), ("type", type)) if it is not None}
    return Request("GET", "/v1/changes", query, timeout_s=_SILENCE_S)


def check(url: str, response: "httpx2.Response") -> None:
    """The body of a response that is no success must have been read."""
    if not response.is_success:
        raise failure(url, HttpReply(response.status_code, response.content))


@contextmanager
def unbroken() -> Iterator[None]:
    import httpx2

    try:
        yield
    except httpx2.HTTPError as error:
        raise _gap(f"{type(error).__name__}: {error}") from None


def actions(response: "httpx2.Response", one: bool) -> Iterator[Action]:
    import httpx2

    with unbroken():
        for event in httpx2.EventSource(response, max_event_size=None):
            if action := _action_in(event):
                yield action
                if one and action.ended:
                    return
    raise _gap("the sidecar closed the stream")


async def actions_async(response: "httpx2.Response", one: bool) -> AsyncIterator[Action]:
    import httpx2

    with unbroken():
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
