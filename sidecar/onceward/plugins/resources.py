"""Clients that open at start-up and close at shutdown."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

Client = TypeVar("Client")

opened: ContextVar[Mapping["Resource[Any]", Any]] = ContextVar("opened")
"""The resources of the sidecar that runs the current task."""


class Resource(Generic[Client]):
    """Made by `@resource`. Call it to get the client."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not (inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function)):
            raise TypeError(f"the resource {function.__name__} must `yield` its client once")
        self.name: str = function.__name__
        self._function = function

    def __call__(self) -> Client:
        try:
            return cast(Client, opened.get()[self])
        except LookupError:
            raise RuntimeError(
                f"the resource {self.name} is not open; list it in the handler's uses="
            ) from None

    async def _open(self, stack: AsyncExitStack, *config: Any) -> Any:
        if inspect.isasyncgenfunction(self._function):
            return await stack.enter_async_context(asynccontextmanager(self._function)(*config))
        return stack.enter_context(contextmanager(self._function)(*config))


def resource(function: Callable[..., AsyncIterator[Client] | Iterator[Client]]) -> Resource[Client]:
    """Declare a generator that opens a client, yields it, and closes it.

    If it takes an argument, it is given the `plugins.<its name>` section of the configuration,
    as the type that the argument is annotated with.
    """
    return Resource(function)
