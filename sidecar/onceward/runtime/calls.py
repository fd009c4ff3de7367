"""Calling a plugin's function, which may be a plain `def`."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onceward.plugins.effects import is_async


class PluginExit(Exception):
    """A plugin raised something that would otherwise stop the sidecar, such as `SystemExit`."""


def start_thread(function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
    """A thread of its own never waits in a pool's queue, and as a daemon never delays an exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def deliver(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, function(*args)
        except BaseException as error:
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome = future.set_exception, error if ordinary else PluginExit(repr(error))
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, *outcome)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


async def read(function: Callable[..., Any], *args: Any, timeout_ms: int) -> Any:
    """Call what only reads: a lookup, a check or a verifier. It can be left behind when late."""
    try:
        async with asyncio.timeout(timeout_ms / 1000) as timeout:
            value = function(*args) if is_async(function) else await start_thread(function, *args)
            return await value if inspect.isawaitable(value) else value
    except TimeoutError:
        if timeout.expired():
            raise TimeoutError(f"no answer within {timeout_ms / 1000:g} s") from None
        raise
    except (Exception, GeneratorExit):
        raise
    except BaseException as error:
        # A plugin that awaits a cancelled task raises `CancelledError`, though we were not.
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise PluginExit(repr(error)) from None
