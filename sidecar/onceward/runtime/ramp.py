"""The line for one provider's window on this sidecar. `core/ramp.py` decides the window's size."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import takewhile
from typing import Any

from msgspec import Struct

from onceward.core import breakers, ramp
from onceward.core.record import SendStatus
from onceward.errors import Unavailable
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.store.protocol import Limit

_WAIT_S = 30
_STANDSTILL_S = 1
_WAITERS = 8
_POLL_S, _SLOWEST_POLL_S = 0.05, 0.25
_REST_S = 0.2
_ANNOUNCE_S = 2


class Seat(Struct, eq=False, gc=False):
    """One send's place, in the window or else under one of the fleet's permits."""

    sender: str
    effect: str
    timeout_ms: int
    taken: bool = False
    holder: str = ""
    """Of the permit, if it has one."""


class _Waiter(Struct):
    seat: Seat
    holder: str
    since: float
    is_halted: Callable[[], bool]
    done: "asyncio.Future[None]"


class _Line(Struct):
    waiters: deque[_Waiter]
    moved_at: float

    def sends_away(self, place: int, now: float) -> bool:
        """A line that stands still holds only a few slots, so that other senders get the rest."""
        return place >= _WAITERS and now - self.moved_at > _STANDSTILL_S


class Ramp:
    def __init__(
        self,
        engine: Engine,
        provider: str,
        permits: int,
        spawn: Callable[[Coroutine[Any, Any, Any]], None],
    ) -> None:
        self._engine = engine
        self._now = engine.clock.monotonic
        self._name = f"ramp/{provider}"
        self._shares = ramp.shares(permits)
        self._spawn = spawn
        self.window = ramp.Window()
        self._used = 0
        self._in_flight: dict[Seat, float] = {}
        """When each began, the oldest first."""
        self._lines: dict[str, _Line] = {}
        """By sender, with the one whose turn it is first."""
        self._tending = False
        self._pause_s = _POLL_S
        self._moves_until = float("-inf")
        """Until then, the window's next answer can be expected, so no permit is asked for."""
        self._widening = Limit(f"widening/{provider}", concurrency=1)
        """Sidecars whose windows widen keep this permit taken, so that the others can tell."""
        self._announce_at = float("-inf")
        self._returned = asyncio.Event()

    def name_of(self, seat: Seat) -> str:
        return breakers.name_of(self._name, seat.sender)

    def waiting(self, seat: Seat) -> int:
        line = self._lines.get(seat.sender)
        return len(line.waiters) if line else 0

    def take(self, seat: Seat) -> bool:
        if not (self._used or self._in_flight):
            self.window.wake(self._now())
        if self._used + 1 <= self.window.size:
            self._used, seat.taken = self._used + 1, True
        return seat.taken

    async def wait(self, seat: Seat, holder: str, is_halted: Callable[[], bool]) -> None:
        """Until the seat is taken, or the action should wait in the store instead."""
        now, done = self._now(), asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(seat.sender, _Line(deque(), now))
        if line.sends_away(len(line.waiters), now):
            return
        if not line.waiters:
            self._pause_s = _POLL_S
        line.waiters.append(_Waiter(seat, holder, now, is_halted, done))
        if not self._tending:
            self._tending = True
            self._spawn(self._tend())
        await done

    def begin(self, seat: Seat, now: float) -> None:
        self._in_flight.pop(seat, None)
        self._in_flight[seat] = now

    def leave(self, seat: Seat, status: SendStatus | None) -> None:
        """`status` is None if nothing was sent."""
        if not seat.taken:
            return
        window, now = self.window, self._now()
        began_at = self._in_flight.pop(seat, now)
        if status is SendStatus.AMBIGUOUS:
            window.fail(began_at, now)
        elif status not in (None, SendStatus.REFUSED):
            window.answer(began_at, now)
            patience_s = ramp.overdue_after(now - began_at)
            if not seat.holder and window.needs_no_permit(self._shares[1]):
                self._moves_until = now + patience_s
            if seat.holder or 2 * (self._used - 1) >= window.size or self._lines:
                late = takewhile(lambda it: it[1] < now - patience_s, self._in_flight.items())
                overdue = {it.sender for it, _ in late} if window.is_careful(now) else ()
                timeout_s = seat.timeout_ms / 1000
                wider = window.widen(seat.effect, seat.sender, began_at, now, timeout_s, overdue)
                if wider and self._lines and now >= self._announce_at:
                    self._announce_at = now + _ANNOUNCE_S
                    self._spawn(self._take("widens", [self._widening], 2000 * _ANNOUNCE_S))
        if seat.holder:
            failed = status is SendStatus.AMBIGUOUS and window.is_careful(now)
            self._spawn((self._fail if failed else self._give_back)(seat.holder, seat))
        else:
            self._used -= 1
        while self._lines and self._used + 1 <= window.size:
            self._used += self._call_next(next(iter(self._lines)), "")

    def _call_next(self, sender: str, holder: str) -> bool:
        """Seat the first of a line, which then goes behind the other lines."""
        line = self._lines.pop(sender, None)
        while line and line.waiters:
            waiter = line.waiters.popleft()
            if not waiter.done.done():
                waiter.seat.taken, waiter.seat.holder, line.moved_at = True, holder, self._now()
                waiter.done.set_result(None)
                if line.waiters:
                    self._lines[sender] = line
                return True
        return False

    async def _tend(self) -> None:
        """One task asks the store for the whole sidecar, while the window does not move."""
        try:
            while self._lines:
                self._returned.clear()
                if self._now() < self._moves_until or not await self._ask():
                    await wait_for(self._returned, self._pause_s)
                    self._pause_s = min(1.1 * self._pause_s, _SLOWEST_POLL_S)
                    self._send_away()
        finally:
            self._tending = False

    async def _ask(self) -> bool:
        sender = next(iter(self._lines))
        self._lines[sender] = line = self._lines.pop(sender)
        seat, holder = line.waiters[0].seat, line.waiters[0].holder
        taken = await self._take(holder, self._limits(seat), ramp.hold_ms(seat.timeout_ms))
        if taken and not self._call_next(sender, holder):
            await self._give_back(holder, seat)
        return taken

    async def _take(self, holder: str, limits: list[Limit], hold_ms: int) -> bool:
        with suppress(Unavailable):
            return not await self._engine.store.take_permit(holder, limits, hold_ms)
        return False

    def _send_away(self) -> None:
        now = self._now()
        for sender, line in list(self._lines.items()):
            for place, it in enumerate(line.waiters):
                leaves = line.sends_away(place, now) or now - it.since > _WAIT_S
                if not it.done.done() and (leaves or it.is_halted()):
                    it.done.set_result(None)
            line.waiters = deque(it for it in line.waiters if not it.done.done())
            if not line.waiters:
                del self._lines[sender]

    async def _fail(self, holder: str, seat: Seat) -> None:
        """A provider that answers others is full, so the permit is kept from use.

        One that answers nobody may be down, and only more failures can open its breaker.
        """
        await asyncio.sleep(_REST_S)
        if await self._take("asking", [self._widening], 1):
            await self._give_back(holder, seat)
        else:
            await self._take(holder, self._limits(seat), ramp.LONGEST_HOLD_MS)

    async def _give_back(self, holder: str, seat: Seat) -> None:
        with suppress(Unavailable):  # It lapses.
            await self._engine.store.return_permit(holder, self._limits(seat))
        self._returned.set()

    def _limits(self, seat: Seat) -> list[Limit]:
        shares = zip((self._name, self.name_of(seat)), self._shares, strict=True)
        return [Limit(name, concurrency=it) for name, it in shares]
