"""Following plugin code that outlives its attempt, such as a thread that hangs (R17, R20).

Python can end neither a thread nor a task that ignores its cancellation. Such work is left to run,
and its slot goes to other actions. Only a restart gets rid of it, so liveness fails once there is
too much.
"""

import asyncio
import threading
from typing import TYPE_CHECKING, Any

from onceward.runtime.telemetry import Observer

if TYPE_CHECKING:
    from onceward.runtime.engine import Lease

_LOOKS = 3
"""Looks, and not seconds, since all work is late just after the process was frozen."""
_STUCK_PER_SLOT = 5
_SPARE_THREADS = 1000


class StuckWork:
    def __init__(self, observer: Observer, concurrency: int) -> None:
        self._observer = observer
        self._most_stuck = _STUCK_PER_SLOT * concurrency
        self.left_running: dict[asyncio.Future[None], Lease] = {}
        """The ending of each task or thread that has outlived its attempt."""
        self._looks: dict[asyncio.Future[Any], int] = {}
        """For each piece of work that is late, how often in a row it was found so."""

    def leave_running(self, ending: asyncio.Future[None], lease: "Lease") -> None:
        self.left_running[ending] = lease
        ending.add_done_callback(lambda _: self.left_running.pop(ending, None))

    def look(self, attempts: dict[asyncio.Future[None], "Lease"]) -> list["Lease"]:
        """Look at these late attempts and at what is left running. Returns the newly stuck ones."""
        late = self.left_running | attempts
        self._looks = {it: self._looks.get(it, 0) + 1 for it in late}
        stuck = [it for it, looks in self._looks.items() if looks == _LOOKS]
        for it in stuck:
            detail = (
                f"code of the action {late[it].id} runs past its timeout, and cannot be stopped"
            )
            self._observer.alarm("stuck_work", detail)
        return [attempts[it] for it in stuck if it in attempts]

    def why_restart(self) -> str:
        stuck = sum(looks >= _LOOKS for looks in self._looks.values())
        if stuck >= self._most_stuck:
            return f"{stuck} tasks or threads of handlers are stuck"
        # A lookup, a check or a verifier that hangs in a thread is not followed, but is seen here.
        if (threads := threading.active_count()) >= self._most_stuck + _SPARE_THREADS:
            return f"{threads} threads have not ended"
        return ""
