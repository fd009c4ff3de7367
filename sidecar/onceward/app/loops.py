"""Choosing the application's event loop on which an action's `async def` runs."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onceward.core import jsonvalue
from onceward.plugins.actions import Arguments
from onceward.plugins.catalog import Catalog, reachable
from onceward.plugins.handlers import Handler
from onceward.plugins.resources import Resource
from onceward.runtime.guests import Guest


class Loops:
    """That of a caller who waits for the action, else `home`, and else the runtime's own."""

    def __init__(self, catalog: Catalog, home: asyncio.AbstractEventLoop | None) -> None:
        self._home = home
        self._handlers = {type: it for type, it in catalog.handlers.items() if _is_guest(it)}
        self._callers: dict[object, tuple[object, asyncio.AbstractEventLoop]] = {}

    @contextmanager
    def awaiting(self, body: bytes) -> Iterator[None]:
        call = object()
        with suppress(Exception):  # It is no proposal, or one that admission will refuse.
            event = jsonvalue.loads(body, keep_scale=True)
            handler = self._handlers[event["type"]]
            payload = handler._payload.load(jsonvalue.dumps(event["data"]))
            self._callers[call] = _name(handler, payload), asyncio.get_running_loop()
        try:
            yield
        finally:
            self._callers.pop(call, None)

    def run(
        self, handler: Handler, payload: Any, start: Callable[[], Awaitable[Any]]
    ) -> Awaitable[Any]:
        name = _name(handler, payload) if isinstance(payload, dict) else None  # Not for a poll.
        callers = [loop for it, loop in self._callers.copy().values() if it == name]
        for loop in (*callers, self._home) if handler.type in self._handlers else ():
            if loop and loop.is_running():
                return Guest(handler._function, start).run_on(loop)
        return start()


def _is_guest(handler: Handler) -> bool:
    """An async resource is opened on the runtime's loop, so its users stay there."""
    return isinstance(handler._step and handler._step._request, Arguments) and not any(
        isinstance(it, Resource) and inspect.isasyncgenfunction(it._function)
        for it in reachable([handler._step, *handler._uses])
    )


def _name(handler: Handler, payload: dict[str, Any]) -> object:
    return handler.type, handler._key_validators._values(payload)
