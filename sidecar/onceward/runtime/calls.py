"""Calling a plugin's code, and following the tasks and threads that it starts (R17).

A `Background` is current while its function runs, and tasks inherit it with their context. The
event loop's task factory and its `create_future` tell the current one what is started. Both are
set for good on our loop only, and a task factory that was there before still makes the tasks.

A task is the function's own work unless a library started it. A library that has answered has
done what it was asked, so the tasks that it leaves, such as a pool's keep-alive, are helpers.
Nothing here cancels anything, since what looks left behind may be somebody's connection.
"""

import asyncio
import contextvars
import inspect
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self

from onceward.plugins import resources
from onceward.plugins.effects import is_async

Started = asyncio.Future[Any] | Future[Any]
current: ContextVar["Background | None"] = ContextVar("background", default=None)
_UNSEEN = ("anyio.to_thread", "asyncio.subprocess")
_MAX_CAUSES = 10
_WRAP_FUTURE = asyncio.wrap_future.__code__


class PluginExit(Exception):
    """A plugin raised something that would otherwise stop the sidecar, such as `SystemExit`."""


def start_thread(function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
    """A thread of its own never waits in a pool's queue, and as a daemon never delays an exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def deliver(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)
            future.exception()  # Or asyncio logs it where the sidecar has stopped waiting.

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
            if resources.any_watched():
                await resources.revive(function)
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


class Background:
    """Enter it around the call of `function`, and close it once nothing more is asked of it."""

    has_work = False
    """The function has started a task or a thread. Without one, there is nothing to ask."""
    lost_track = False
    """Work was left running whose end cannot be seen."""
    _listener: Callable[[], None] | None = None
    _closed = _keeps_errors = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._loop = asyncio.get_running_loop()
        self._own: dict[Started, asyncio.Task[Any] | None] = {}
        """With the task that started each."""
        self._helpers: set[Started] = set()

    def __enter__(self) -> Self:
        if not isinstance(self._loop.get_task_factory(), _TaskFactory):
            self._loop.set_task_factory(_TaskFactory(self._loop.get_task_factory()))
            _watch_threads(self._loop)
        self._token, self._keeps_errors = current.set(self), True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:  # The collector may close a coroutine in any context.
            current.reset(self._token)
        if self._own:
            for it in [it for it in self._own if it.done() and not isinstance(it, _Task)]:
                del self._own[it]  # Only a `_Task` knows whether its outcome was read.

    def close(self) -> None:
        self._closed, self._listener = True, None
        self._own.clear()
        self._helpers.clear()

    def add(self, started: Started, *, helper: bool = False) -> None:
        if self._closed:
            return
        self.has_work = True
        if helper:
            self._helpers.add(started)
        else:
            self._own[started] = asyncio.current_task(self._loop)
        if isinstance(started, Future):
            started.add_done_callback(self.notify)
        else:
            started.add_done_callback(self._changed)

    def note_failure(self, error: BaseException | None) -> None:
        """The loop does not see anyio's threads or a subprocess, but a cancelled wait shows."""
        for _ in range(_MAX_CAUSES):
            if error is None:
                return
            if isinstance(error, asyncio.CancelledError):
                frames = traceback.walk_tb(error.__traceback__)
                self.lost_track |= any(it.f_globals.get("__name__") in _UNSEEN for it, _ in frames)
            error = error.__cause__ or error.__context__

    def note_cancel(self, job: Future[Any]) -> None:
        """A future that no pool made can be cancelled while its thread goes on."""
        self.lost_track |= job.cancelled()

    def running(self) -> list[Started]:
        """The function's own work that has not ended. A thread that a helper uses is not."""
        return [
            it
            for it, starter in self._own.items()
            if not (it.done() or (starter in self._helpers and starter and not starter.done()))
        ]

    def has_helpers(self) -> bool:
        return not all(it.done() for it in self._helpers)

    def error(self) -> BaseException | None:
        """What a part of the function's own work raised, with nobody there to catch it."""
        for it in self._own:
            if it.done() and not (it.cancelled() or _was_read(it)) and (error := it.exception()):
                return error
        return None

    async def wait(self, done: Callable[[], object], timeout_s: float) -> None:
        """Until `done()`, which is asked again whenever something ends, and after `notify`."""
        if not done():
            await asyncio.wait([self._when(done)], timeout=timeout_s)

    def outlive(self) -> "asyncio.Future[None]":
        """Follow the work past its function. The future is done, and this closed, when it ends."""
        self._keeps_errors = False
        ended = self._when(lambda: not self.running())
        ended.add_done_callback(lambda _: self.close())
        return ended

    def _when(self, done: Callable[[], object]) -> "asyncio.Future[None]":
        future: asyncio.Future[None] = self._loop.create_future()

        def look() -> None:
            if not future.done() and done():
                future.set_result(None)

        self._listener = look
        look()
        return future

    def notify(self, ended: Started | None = None) -> None:
        """Have whoever waits look again. It can be called from any thread."""
        if self._listener:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._changed, ended)

    def _changed(self, ended: Started | None) -> None:
        if ended is not None:
            self._helpers.discard(ended)
            if _was_read(ended) or not self._keeps_errors:
                self._own.pop(ended, None)
        if self._listener:
            self._listener()


class _Task(asyncio.Task[Any]):
    """Knows whether anybody has asked for its outcome."""

    read = False

    def result(self) -> Any:
        self.read = True
        return super().result()

    def exception(self) -> BaseException | None:
        self.read = True
        return super().exception()

    def __await__(self) -> Generator[Any, None, Any]:
        self.read |= self.done()  # Otherwise the waiter calls `result` when it is woken.
        return super().__await__()


def _was_read(started: Started) -> bool:
    return isinstance(started, _Task) and started.read


class _TaskFactory:
    def __init__(
        self, earlier: Callable[..., Any] | None, wrap: Callable[[Any], Any] | None = None
    ) -> None:
        self._earlier = earlier
        self._wrap = wrap

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, /, **options: Any) -> Any:
        context = options.get("context")
        owner = current.get() if context is None else context.get(current)
        own = owner is not None and is_own(_starter(), owner.function)
        if self._wrap and owner is not None and asyncio.iscoroutine(coro):
            coro = self._wrap(coro)
        if self._earlier:
            task = self._earlier(loop, coro, **options)
        else:
            task = (_Task if own else asyncio.Task)(coro, loop=loop, **options)
        if owner is not None:
            owner.add(task, helper=not own)
        return task


@contextmanager
def hooked(loop: asyncio.AbstractEventLoop, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Follow work on a loop that is not ours, only for now. New tasks' coroutines are wrapped."""
    earlier, create_future = loop.get_task_factory(), vars(loop).get("create_future")
    if isinstance(earlier, _TaskFactory):
        yield
        return
    loop.set_task_factory(ours := _TaskFactory(earlier, wrap))
    _watch_threads(loop)
    try:
        yield
    finally:
        if loop.get_task_factory() is ours:
            loop.set_task_factory(earlier)
        del vars(loop)["create_future"]
        if create_future:
            vars(loop)["create_future"] = create_future


def _starter() -> FrameType:
    """The code that asked for a task, also through `gather`, `shield` and the like."""
    frame = sys._getframe(2)
    while frame.f_back and _package(frame.f_globals.get("__name__")) == "asyncio":
        frame = frame.f_back
    return frame


def is_own(frame: FrameType, function: Callable[..., Any]) -> bool:
    """Whether code is of the function's package, or else of no installed one."""
    package = _package(frame.f_globals.get("__name__"))
    if package == "onceward" or package in sys.stdlib_module_names:
        return False
    path = frame.f_code.co_filename
    installed = "site-packages" in path or "dist-packages" in path
    return not installed or package == _package(function.__module__)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _watch_threads(loop: asyncio.AbstractEventLoop) -> None:
    """Every wait for a pool's thread goes through `wrap_future`, which asks the loop for a future.

    That is all that a loop is told, so the thread's own future is read from the caller's frame.
    """
    create_future = loop.create_future

    def create_and_watch() -> asyncio.Future[Any]:
        if (owner := current.get()) and (frame := sys._getframe(1)).f_code is _WRAP_FUTURE:
            caller = frame.f_back or frame
            pooled = caller.f_code.co_name == "run_in_executor"
            # A client whose name lookup hangs has sent nothing, and says so.
            if not (pooled and caller.f_locals.get("func") is socket.getaddrinfo):
                owner.add(job := frame.f_locals["future"])
                if not pooled:
                    job.add_done_callback(owner.note_cancel)
        return create_future()

    loop.create_future = create_and_watch  # type: ignore[method-assign]
