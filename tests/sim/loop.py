"""An asyncio loop in virtual time, on which several processes can be frozen or killed."""

import asyncio
from collections import deque
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from heapq import heappop, heappush

from onceward.errors import BadInput, Unavailable

MAX_CALLBACKS = 300_000

PROCESS: ContextVar["Process"] = ContextVar("process")


class Stuck(Exception):
    """The run makes no headway: it spins, or everything waits for ever."""


class _Handle:
    __slots__ = ("args", "callback", "context", "due")

    def __init__(self, callback, args, context):
        self.callback = callback
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.callback = None

    def when(self):
        return self.due


class Process:
    """Whatever runs in its context belongs to it, tasks and timers included."""

    def __init__(self, loop, name):
        self.loop = loop
        self.name = name
        self.dead = False
        self.held = None
        """While it is frozen, the callbacks that fell due."""
        self.fuse = 0
        self.blow = None
        """Called after `fuse` more of its callbacks, which reaches the gaps between any two."""
        self.context = Context()
        self.context.run(PROCESS.set, self)

    def spawn(self, work):
        return self.loop.create_task(work, context=self.context.copy())

    def after(self, delay_s, callback, *args):
        return self.loop.call_later(delay_s, callback, *args, context=self.context)

    def kill(self):
        """As `kill -9`: nothing of it runs again, not even a `finally` block."""
        self.dead = True

    def freeze(self):
        if self.held is None:
            self.held = []

    def thaw(self):
        if self.held is not None:
            self.loop.ready.extendleft(reversed(self.held))
            self.held = None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self, on_error):
        self.now = 0.0
        self.ready = deque()
        self._timers = []
        self._count = 0
        self._factory = None
        self._on_error = on_error
        # Held to the end, or the collector would run the `finally` blocks of a killed process.
        self._tasks = []

    def time(self):
        return self.now

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        self.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        self._count += 1
        handle.due = self.now + delay
        heappush(self._timers, (handle.due, self._count, handle))
        return handle

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.now, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        if context is not None and PROCESS not in context:
            context.run(PROCESS.set, PROCESS.get())
        if self._factory:
            task = self._factory(self, coro, name=name, context=context)
        else:
            task = asyncio.Task(coro, loop=self, name=name, context=context)
        self._tasks.append(task)
        return task

    def get_task_factory(self):
        return self._factory

    def set_task_factory(self, factory):
        self._factory = factory

    def set_default_executor(self, executor):
        """No thread runs in virtual time."""

    def call_exception_handler(self, context):
        """Only destructors call this here, and when they run is not part of a schedule."""

    def run(self, main):
        """Run until the task `main` is done. A loop runs once."""
        asyncio._set_running_loop(self)
        try:
            self._run(main)
            for task in self._tasks:
                if task.done() and not task.cancelled() and task._log_traceback:
                    error = task.exception()
                    if not (isinstance(error, Unavailable | BadInput) and self._is_held(task)):
                        self._on_error(error)
        finally:
            self._on_error = lambda error: None
            self.ready = deque(maxlen=0)
            asyncio._set_running_loop(None)

    def _is_held(self, task):
        """Whether its owner has yet to look at it, and was cut short by a kill or the run's end."""
        for owner in self._tasks:
            call = owner.get_coro()
            while frame := getattr(call, "cr_frame", None):
                for value in frame.f_locals.values():
                    if value is task or (type(value) is dict and task in value.values()):
                        return True
                call = call.cr_await
        return False

    def _run(self, main):
        ready, timers = self.ready, self._timers
        for _ in range(MAX_CALLBACKS):
            if ready:
                handle = ready.popleft()
            elif main.done():
                return
            elif timers:
                when, _, handle = heappop(timers)
                if when > self.now and handle.callback is not None:
                    self.now = when
            else:
                raise Stuck("nothing is left to run")
            process = handle.context[PROCESS]
            if handle.callback is None:
                continue
            if process.dead:
                if handle.args and isinstance(handle.args[0], asyncio.Task):
                    handle.args[0]._log_traceback = False  # The kill came before its listener ran.
                continue
            if process.held is not None:
                process.held.append(handle)
                continue
            try:
                handle.context.run(handle.callback, *handle.args)
            except Exception as error:
                self._on_error(error)
            if process.fuse:
                process.fuse -= 1
                if not process.fuse:
                    process.blow()
        raise Stuck(f"{MAX_CALLBACKS} callbacks ran, and the time is {self.now:.3f}")

    def close(self):
        """Unwind what is left. The run is judged by now, so whatever that does is ignored."""
        asyncio._set_running_loop(self)
        for task in self._tasks:
            for _ in range(10):
                with suppress(BaseException):
                    task.get_coro().close()
                    break
        asyncio._set_running_loop(None)
        self._tasks.clear()
        self._timers.clear()
