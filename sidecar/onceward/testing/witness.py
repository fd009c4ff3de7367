"""Watches each send between a handler and its provider, and injects one path's fault."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from secrets import token_hex
from typing import Any, Literal

from onceward.errors import SetupError
from onceward.plugins.effects import Effect, current_send
from onceward.plugins.signals import Accepted, NotApplied, Rejected
from onceward.runtime import calls
from onceward.runtime.sending import misfit, result_bytes
from onceward.secrets import describe
from onceward.testing.faults import (
    CLEAN,
    CUTS,
    FAKE_ANSWERS,
    MARK,
    Cut,
    Fault,
    Interceptor,
    Send,
    cut_in_thread,
    intercepted_by,
    resolved,
    tapped,
)
from onceward.testing.report import Counts

ASK_TIMEOUT_MS = 60_000


@dataclass
class Sent:
    """One send as it truly went, whatever its caller was told."""

    step: str
    effect: Effect[Any, Any]
    key: str
    number: int
    arguments: tuple[Any, ...]
    before: Counts
    outcome: Literal["unsent", "returned", "accepted", "refused", "error"] = "unsent"
    value: Any = None
    error: str = ""
    grew: int = 0
    """How much the provider's count rose during it. It stays 0 for a plain first success."""
    interceptor: Interceptor = field(default_factory=lambda: Interceptor(writes_only=True))
    left_work: bool = False
    """The effect gave its answer while a task or a thread of its own was running."""

    @property
    def applied(self) -> bool:
        return self.outcome == "returned" or self.grew > 0

    @property
    def misfit(self) -> str:
        return misfit(self.effect, self.value, result_bytes(self.effect, self.value)[0])

    async def look_up(self) -> list[Any]:
        lookup = self.effect._lookup
        if lookup is None:
            raise SetupError(
                f"the effect {self.effect.name!r} has no lookup, so give the drill a count "
                "function that asks the provider"
            )
        return list(await calls.read(lookup, self.key, *self.arguments, timeout_ms=ASK_TIMEOUT_MS))

    async def shows_under_any_key(self, found: list[Any]) -> bool:
        """Whether its lookup goes by a business key. If not, equal matches are separate effects."""
        with suppress(Exception):
            return await replace(self, key=token_hex(16)).look_up() == found
        return False


class Witness:
    def __init__(self, fault: Fault, ask: Callable[[], Awaitable[Any]] | None) -> None:
        """Without `ask`, the provider is asked through the effects' own lookups."""
        self.fault = fault
        self.injected = False
        self.sends: list[Sent] = []
        self.steps: dict[str, str] = {}
        """The step of each external key."""
        self.kill: Callable[[], None] = lambda: None
        self.count_error: SetupError | None = None
        """The provider could not be asked, so the path proves nothing."""
        self.taps = ExitStack()
        """Closing it leaves the effects as they were."""
        self._ask = ask
        self._start: Counts = {}
        self._latest: Counts = {}
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._threads_before: set[int] = set()

    async def begin(self) -> None:
        self._start = await self.count()

    async def count(self) -> Counts:
        """What the provider has gained since `begin`."""
        try:
            found = await (self._ask or self._by_lookups)()
            counts = dict(found) if isinstance(found, Mapping) else {"effects": found}
            if not all(type(number) is int for number in counts.values()):
                raise TypeError(f"count returns an int or a dict of ints, not {found!r:.80}")
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else describe(error)
            self.count_error = SetupError(f"cannot count the effects at the provider: {cause}")
            raise self.count_error from error
        return {name: number - self._start.get(name, 0) for name, number in counts.items()}

    async def _by_lookups(self) -> Counts:
        counts: Counts = {}
        seen: list[tuple[str, list[Any]]] = []
        for sent in {sent.key: sent for sent in self.sends}.values():
            found = await sent.look_up()
            if not (found and (sent.step, found) in seen and await sent.shows_under_any_key(found)):
                counts[sent.step] = counts.get(sent.step, 0) + len(found)
            seen.append((sent.step, found))
        return counts

    async def before_send(self, effect: Effect[Any, Any]) -> None:
        """An effect is tapped only now, since a handler may import its module as it runs."""
        self.taps.enter_context(tapped(effect))
        self._latest = await self.count()

    def injects(self, kind: str, step: str = "") -> bool:
        """True once: when the fault of this path is due."""
        if self.injected or (self.fault.kind, self.fault.step) != (kind, step):
            return False
        self.injected = True
        return True

    def tap(
        self, effect: Effect[Any, Any], send: Send, key: str, arguments: tuple[Any, ...]
    ) -> Any:
        sent = Sent(self.steps[key], effect, key, current_send().number, arguments, self._latest)
        self.sends.append(sent)
        kind = self.fault.kind
        in_send = self.fault.arm or kind in _IN_SEND
        kind = kind if in_send and self.injects(kind, sent.step) else ""
        sent.interceptor.answer, sent.interceptor.number = FAKE_ANSWERS.get(kind), self.fault.write
        if self.fault is CLEAN:  # It runs alone, so any new thread is its own.
            self._threads_before = self._own_threads(effect)
        if not effect._terms.threaded:
            return self._send(sent, kind, lambda: send(key, *arguments))
        # The effect runs in this thread, as in production. What surrounds it runs on the loop.
        self._wait(self._prepare(kind))
        with self._recording(sent):
            cut = cut_in_thread(lambda: self._wait(self._measure_growth(sent)), _cut_error(kind))
            with cut if kind in CUTS else nullcontext():
                sent.value = send(key, *arguments)
        if inspect.isawaitable(coroutine := sent.value):
            return self._send(sent, kind, lambda: coroutine, prepared=True)
        return self._wait(self._conclude(sent, kind))

    async def _send(
        self, sent: Sent, kind: str, start: Callable[[], Any], prepared: bool = False
    ) -> Any:
        if not prepared:
            await self._prepare(kind)
        with self._recording(sent):
            work = start()
            if kind in CUTS:
                work = Cut(work, lambda: self._measure_growth(sent), _cut_error(kind))
            sent.value = await work
        return await self._conclude(sent, kind)

    async def _prepare(self, kind: str) -> None:
        if kind == "crash-before-send":
            self.kill()
            raise _Died
        if kind == "request-lost":
            raise TimeoutError("the drill lost the request")
        if kind and self.fault.arm:
            await resolved(self.fault.arm())

    @contextmanager
    def _recording(self, sent: Sent) -> Iterator[None]:
        """Keeps an exception as the value, for `_conclude` to raise."""
        sent.outcome = "error"
        try:
            with intercepted_by(sent.interceptor):
                yield
            sent.outcome = "returned"
        except Exception as error:
            sent.value, sent.error = error, describe(error)
            if isinstance(error, NotApplied | Rejected):
                sent.outcome = "refused"
            elif isinstance(error, Accepted):
                sent.outcome = "accepted"

    async def _conclude(self, sent: Sent, kind: str) -> Any:
        if self.fault is CLEAN and sent.outcome != "error":
            sent.left_work = await self._left_work(sent)
        if kind or sent.number > 1 or sent.outcome != "returned":
            await self._measure_growth(sent)
        if kind == "crash-after-send":
            self.kill()
            raise _Died
        if kind == "reply-lost" or (kind in CUTS and sent.outcome in ("returned", "accepted")):
            raise TimeoutError("the drill lost the reply")
        if kind in FAKE_ANSWERS and not _shows_a_mistake(sent):
            if sent.interceptor.injected and not sent.grew:
                sent.outcome = "error"
            raise TimeoutError("the drill lost the reply")
        if sent.outcome != "returned":
            raise sent.value
        return sent.value

    async def _left_work(self, sent: Sent) -> bool:
        followed = calls.current.get()
        for it in followed.running() if followed else ():
            if not (
                isinstance(it, asyncio.Task) and (it.cancelling() or it is asyncio.current_task())
            ):
                return True
        started = self._own_threads(sent.effect) - self._threads_before
        return bool(started) and not await self._measure_growth(sent)

    def _own_threads(self, effect: Effect[Any, Any]) -> set[int]:
        """Those that run a function of the plugin's, other than the send's own thread."""
        found = set()
        for thread, top in sys._current_frames().items():
            frames = reversed([frame for frame, _ in traceback.walk_stack(top)])
            entry = next(
                (it for it in frames if it.f_globals.get("__name__") not in _STARTERS), None
            )
            if entry and calls.is_own(entry, effect._send):
                found.add(thread)
        return found - {self._loop_thread}

    async def _measure_growth(self, sent: Sent) -> bool:
        sent.grew = sum((await self.count()).values()) - sum(sent.before.values())
        return sent.grew > 0

    def _wait(self, work: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


_IN_SEND = (
    "crash-before-send",
    "crash-after-send",
    "request-lost",
    "reply-lost",
    *CUTS,
    *FAKE_ANSWERS,
)
_STARTERS = ("threading", "concurrent.futures.thread")


def _shows_a_mistake(sent: Sent) -> bool:
    """Whether the effect's reading of a fake answer can be a mistake. If not, the reply is lost.

    An effect may trust a 200 without reading its body, as a webhook does. It may refuse what was
    not delivered, and the sidecar itself rejects a result of another type.
    """
    answer = sent.interceptor.answer
    if answer is None or not sent.interceptor.injected:
        return False
    if answer.delivered:
        return sent.outcome == "refused"
    read = sent.interceptor.parsed or MARK in repr(sent.value)
    return sent.outcome == "returned" and not sent.misfit and (read or answer.status != 200)


class _Died(Exception):
    """Ends a send whose process has been killed."""


def _cut_error(kind: str) -> OSError:
    return CUTS.get(kind, OSError)("the drill cut the connection")
