"""Naming the code that blocks the event loop, while it still does."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_FRAMES_SHOWN = 8

Report = Callable[["asyncio.Task[Any]", list[str]], None]
"""Gets the task and its innermost calls. It runs in the watchdog's thread."""


class Watchdog:
    """A thread that asks the loop for a sign of life, once in each `limit_s`."""

    def __init__(self, limit_s: float, report: Report) -> None:
        """Made inside the event loop."""
        self._limit_s = limit_s
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._stopped.wait(self._limit_s / 2):
                self._ask()

    def _ask(self) -> None:
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        suspect = reported = None
        while not (answered.wait(self._limit_s / 2) or self._stopped.is_set()):
            if self._loop.is_closed():
                return
            # A loop that is only busy is slow to answer too, but is not in one task both times.
            task = asyncio.current_task(self._loop)
            if task is not None and task is suspect and task is not reported:
                reported = task
                self._report(task, self._calls())
            suspect = task

    def _calls(self) -> list[str]:
        frames = traceback.walk_stack(sys._current_frames()[self._loop_thread])
        calls = [
            f"{it.f_code.co_filename}:{line} in {it.f_code.co_qualname}" for it, line in frames
        ]
        return calls[:_FRAMES_SHOWN]
