"""What protects providers: pauses, circuit breakers, and rate and concurrency limits."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import pauses
from onceward.core.identity import digest
from onceward.core.record import Record, SendStatus, Wait
from onceward.core.rules.attempts import Brake
from onceward.core.rules.sends import Reply
from onceward.errors import Unavailable
from onceward.plugins.effects import Effect
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.runtime.telemetry import log
from onceward.runtime.waker import Waker
from onceward.store.protocol import Limit

_PROVIDER_WAIT_S = 30
_SCOPE_WAIT_S = 1
_SCOPE_WAITERS = 8
"""Short and few, since one busy scope must not fill the workers that other scopes need."""
_POLL_S = 0.05
_RETRY_LIMIT_MS = 500


class ProviderLimits(Struct, frozen=True, kw_only=True):
    """0 switches a limit off. Rates are sends a second, over the whole fleet."""

    rate: float = 0
    burst: int = 1
    concurrency: int = 0
    scope_rate: float = 0
    scope_burst: int = 1
    scope_concurrency: int = 0
    breaker_failures: int = 10
    breaker_cooldown_ms: int = 5_000


class Permit(Struct):
    provider: str
    began_at: float
    holder: str = ""
    held: list[Limit] = []
    probe: bool = False


class _Health:
    def __init__(self) -> None:
        self.failures = 0
        self.good_at = float("-inf")
        """When the latest send that the provider answered began."""
        self.line = asyncio.Lock()
        self.turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.probed = False
        self.returned = asyncio.Event()


class Brakes:
    def __init__(self, engine: Engine, waker: Waker, limits: Mapping[str, ProviderLimits]) -> None:
        self._engine = engine
        self._waker = waker
        self._limits = limits
        self._default = limits.get("*", ProviderLimits())
        self.halts = pauses.Halts()
        self._health: defaultdict[str, _Health] = defaultdict(_Health)
        self._waiters: Counter[str] = Counter()
        self._tasks: dict[asyncio.Task[None], None] = {}
        self.draining = False

    async def refresh(self) -> None:
        self.halts = await self._engine.halts()

    async def follow(self) -> None:
        async for names in self._engine.store.listen("facts"):
            if not names or pauses.FACT in names:
                await self.refresh()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def halt(self, type: str, provider: str) -> Brake | None:
        """What forbids a send right now, if anything."""
        if self.draining:
            return Brake("draining", provider, "its sidecar is shutting down")
        clock = self._engine.clock
        if (skew_ms := clock.skew_ms()) > self._engine.policy.max_skew_ms:
            reason = f"the clocks of {self._engine.policy.where} and the store disagree"
            log.error("sends are stopped by clock skew", skew_ms=skew_ms)
            return Brake("skew", provider, reason)
        return pauses.brake(self.halts, type, provider, clock.now_ms())

    def waits_out_an_outage(self, record: Record) -> bool:
        """Whether its breaker is at its longest cooldown, after a probe of this process.

        Probes go on for as long as the outage does, so whoever waits for the action should stop.
        """
        if record.wait is None or record.wait.kind != "breaker":
            return False
        cooldown_ms = self.halts.cooldowns.get(record.wait.name, 0)
        probed = self._health[record.wait.name].probed
        return probed and cooldown_ms >= self._engine.policy.max_backoff_ms

    async def enter(self, record: Record, effect: Effect[Any, Any]) -> Permit | Brake:
        """Wait for room under the provider's limits. A permit must be given to `leave`."""
        provider = effect.provider
        if brake := self.halt(record.handler_type, provider):
            return brake
        permit = Permit(provider, self._engine.clock.monotonic())
        if provider not in self.halts.breakers and not self._limits:
            return permit
        expires_ms = record.release.expires_ms if record.release else 0
        if record.quarantine and expires_ms <= self._engine.clock.now_ms():
            return permit  # The gate will hold it again, and its next release needs the room.
        permit.holder = f"{record.id}/{record.stamp.epoch}/{record.stamp.version}"
        try:
            brake = await self._acquire(permit, record, effect._terms.timeout_ms)
        except BaseException:
            self.leave(permit, None)
            raise
        if brake:
            self.leave(permit, None)
        permit.began_at = self._engine.clock.monotonic()
        return brake or permit

    async def _acquire(self, permit: Permit, record: Record, timeout_ms: int) -> Brake | None:
        provider, scope, clock = permit.provider, record.scope, self._engine.clock
        given = self._limits_of(provider)
        hold_ms = 2 * timeout_ms + self._engine.policy.lease_ms
        if provider in self.halts.breakers:
            if await self._take(permit, [Limit(f"probe/{provider}", concurrency=1)], hold_ms):
                until_ms = clock.now_ms() + self._engine.policy.lease_ms // 3
                return pauses.open_breaker(provider, until_ms)
            permit.probe = True

        own = _limit(provider, given.rate, given.burst, given.concurrency)
        name = f"{provider}/{digest(scope)[:16]}"
        scoped = _limit(name, given.scope_rate, given.scope_burst, given.scope_concurrency)
        limits = own + (scoped if scope else [])
        if not limits:
            return None
        health, wait = self._health[provider], Wait("limit", limits[-1].name)
        async with self._place(health, record, None if limits == own else scoped[0]) as until:
            while wait_ms := await self._take(permit, limits, hold_ms):
                by_rate = not any(limit.concurrency for limit in limits)
                wait_s = wait_ms / 1000 if by_rate else min(wait_ms / 1000, _POLL_S)
                if self.draining or clock.monotonic() + wait_s > until:
                    wait = replace(wait, until_ms=clock.now_ms() + max(wait_ms, _RETRY_LIMIT_MS))
                    return Brake("limit", provider, f"{provider} is at its limit", wait)
                health.returned.clear()
                await wait_for(health.returned, wait_s)
        if record.braked:  # It may come from the limit's list, so it calls the next from there.
            self._waker.wake_next(wait, 2 if self._waiters[wait.name] < _SCOPE_WAITERS // 2 else 1)
        return None

    @asynccontextmanager
    async def _place(
        self, health: _Health, record: Record, scoped: Limit | None
    ) -> AsyncIterator[float]:
        """A place among those who ask for a permit. Yields the time until which it may wait."""
        now = self._engine.clock.monotonic()
        if scoped is None:
            # They all wait for the same thing, so one asks at a time. Each scope, or each type that
            # has none, has one action in that line, so a flood does not fill it.
            turn = health.turns.setdefault(record.scope or record.type, asyncio.Lock())
            async with turn, health.line:
                yield now + _PROVIDER_WAIT_S
            return
        self._waiters[scoped.name] += 1
        try:
            yield now + (_SCOPE_WAIT_S if self._waiters[scoped.name] <= _SCOPE_WAITERS else 0)
        finally:
            self._waiters[scoped.name] -= 1
            if not self._waiters[scoped.name]:
                del self._waiters[scoped.name]

    async def _take(self, permit: Permit, limits: list[Limit], hold_ms: int) -> int:
        wait_ms = await self._engine.store.take_permit(permit.holder, limits, hold_ms)
        if not wait_ms:
            permit.held += [limit for limit in limits if limit.concurrency]
        return wait_ms

    def leave(self, permit: Permit, reply: Reply | None) -> None:
        """Give a permit back. `reply` is None if nothing was sent."""
        judged = self._judge(permit, reply) if reply else None
        if judged or permit.held:
            task = asyncio.create_task(self._report(permit, judged))
            self._tasks[task] = None
            task.add_done_callback(self._tasks.pop)

    def _judge(self, permit: Permit, reply: Reply) -> Callable[[], Awaitable[None]] | None:
        provider, health = permit.provider, self._health[permit.provider]
        health.probed |= permit.probe
        if reply.status not in (SendStatus.AMBIGUOUS, SendStatus.REFUSED):
            health.failures, health.good_at = 0, max(health.good_at, permit.began_at)
            return (lambda: self._set_breaker(provider, None)) if permit.probe else None
        # Timeouts report last. One that a later send has outdone says nothing about now.
        if permit.began_at >= health.good_at:
            health.failures += 1
        given = self._limits_of(provider)
        tripped = 0 < given.breaker_failures <= health.failures
        if not (permit.probe or (tripped and provider not in self.halts.breakers)):
            return None
        health.failures = 0
        # Each probe can leave one more effect open, so a long outage gets few of them.
        last_ms = self.halts.cooldowns.get(provider, 0) if permit.probe else 0
        doubled_ms = min(2 * last_ms, self._engine.policy.max_backoff_ms)
        cooldown_ms = max(given.breaker_cooldown_ms, doubled_ms)
        until_ms = self._engine.clock.now_ms() + max(cooldown_ms, reply.retry_after_ms)
        self.halts.breakers[provider] = until_ms
        return lambda: self._set_breaker(provider, until_ms, cooldown_ms)

    async def _report(self, permit: Permit, judged: Callable[[], Awaitable[None]] | None) -> None:
        with suppress(Unavailable):  # A permit lapses, and a breaker is judged again.
            if judged:
                await judged()
            if permit.held:
                await self._engine.store.return_permit(permit.holder, permit.held)
                self._health[permit.provider].returned.set()

    async def _set_breaker(self, provider: str, until_ms: int | None, cooldown_ms: int = 0) -> None:
        update = partial(pauses.set_breaker, provider, until_ms, cooldown_ms)
        log.warning("breaker opened" if until_ms else "breaker closed", provider=provider)
        await self._engine.update_fact(pauses.FACT, update)
        if until_ms is None:
            await self.refresh()
        self._waker.look_at(Wait("breaker", provider))

    def _limits_of(self, provider: str) -> ProviderLimits:
        return self._limits.get(provider, self._default)


def _limit(name: str, rate: float, burst: int, concurrency: int) -> list[Limit]:
    interval_us = max(1, round(1e6 / rate)) if rate else 0
    return [Limit(name, interval_us, burst, concurrency)] if rate or concurrency else []
