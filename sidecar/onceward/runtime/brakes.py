"""What protects providers: pauses, circuit breakers, the ramp, and rate and concurrency limits."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from onceward.core import breakers, pauses
from onceward.core.ramp import follow
from onceward.core.record import Record, SendStatus, Wait
from onceward.core.rules.attempts import Brake
from onceward.core.rules.sends import Reply
from onceward.errors import Unavailable
from onceward.plugins.effects import Effect
from onceward.runtime.clock import wait_for
from onceward.runtime.engine import Engine
from onceward.runtime.ramp import Ramp, Seat
from onceward.runtime.telemetry import log
from onceward.runtime.waker import Waker
from onceward.store.protocol import Limit

_PROVIDER_WAIT_S = 30
_SCOPE_WAIT_S = 1
_SCOPE_WAITERS = 8
"""Short and few, since one busy scope must not fill the workers that other scopes need."""
_POLL_S = 0.05
_RETRY_LIMIT_MS = 500
_Rule = Callable[[pauses.Halts], None]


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
    ramp: int = 8


class Permit(Struct, gc=False):
    provider: str
    scope: str
    action_id: str
    began_at: float = 0
    holder: str = ""
    held: tuple[Limit, ...] = ()
    probe: str = ""
    """The open breaker that this send tries."""
    seat: Seat | None = None


class _Provider:
    def __init__(self, limits: ProviderLimits, ramp: Ramp) -> None:
        self.limits = limits
        self.is_limited = any(
            (limits.rate, limits.concurrency, limits.scope_rate, limits.scope_concurrency)
        )
        self.ramp = ramp
        self.tally = breakers.Tally()
        self.line = asyncio.Lock()
        self.turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.probed = False
        self.returned = asyncio.Event()


class Brakes:
    def __init__(self, engine: Engine, waker: Waker, limits: Mapping[str, ProviderLimits]) -> None:
        self._engine = engine
        self._waker = waker
        self._limits = limits
        self.halts = pauses.Halts()
        self._providers: dict[str, _Provider] = {}
        self._waiters: Counter[str] = Counter()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self.draining = self._closed = False

    async def refresh(self) -> None:
        self._adopt(await self._engine.halts())

    def _adopt(self, halts: pauses.Halts) -> None:
        for name, provider in self._providers.items():
            follow(provider.ramp.window, name, self.halts, halts, self._engine.clock.monotonic())
        self.halts = halts

    async def follow(self) -> None:
        async for names in self._engine.store.listen("facts"):
            if not names or pauses.FACT in names:
                await self.refresh()

    def close(self) -> None:
        """Sends that are cancelled afterwards start no task, and their permits lapse."""
        self._closed = True
        for task in self._tasks:
            task.cancel()

    def halt(self, record: Record, provider: str) -> Brake | None:
        """What forbids a send right now, if anything."""
        if self.draining:
            return Brake("draining", provider, "its sidecar is shutting down")
        clock, halts = self._engine.clock, self.halts
        if (skew_ms := clock.skew_ms()) > self._engine.policy.max_skew_ms:
            reason = f"the clocks of {self._engine.policy.where} and the store disagree"
            log.error("sends are stopped by clock skew", skew_ms=skew_ms)
            return Brake("skew", provider, reason)
        if not (halts.pauses or halts.breakers or halts.scopes):
            return None
        types = self._engine.key_rules.synonyms(record.handler_type)
        paused = pauses.brake(halts, types, provider)
        return paused or breakers.brake(halts, provider, record.scope, clock.now_ms())

    def waits_out_an_outage(self, record: Record) -> bool:
        """Whether its breaker is at its longest cooldown, after a probe of this process.

        Probes go on for as long as the outage does, so whoever waits for the action should stop.
        """
        if record.wait is None or record.wait.kind != "breaker":
            return False
        cooldown_ms = breakers.cooldown_of(self.halts, record.wait.name)
        probed = self._provider(record.brake).probed
        return probed and cooldown_ms >= self._engine.policy.max_backoff_ms

    def enter_at_once(self, record: Record, effect: Effect[Any, Any]) -> Permit | None:
        """As `enter`, where that would neither wait, ask the store nor give a brake."""
        name = effect.provider
        provider = self._provider(name)
        if provider.is_limited or record.quarantine or record.braked or self.halt(record, name):
            return None
        if breakers.in_front_of(self.halts, name, record.scope):
            return None
        permit = Permit(name, record.scope, record.id, self._engine.clock.monotonic())
        if provider.limits.ramp:
            permit.seat = Seat(record.scope or record.type, effect.name, effect._terms.timeout_ms)
            if not provider.ramp.take(permit.seat):
                return None
            provider.ramp.begin(permit.seat, permit.began_at)
        return permit

    async def enter(self, record: Record, effect: Effect[Any, Any]) -> Permit | Brake:
        """Wait for room under the provider's limits. A permit must be given to `leave`."""
        name, clock, timeout_ms = effect.provider, self._engine.clock, effect._terms.timeout_ms
        if brake := self.halt(record, name):
            return brake
        permit, provider = Permit(name, record.scope, record.id), self._provider(name)
        expires_ms = record.release.expires_ms if record.release else 0
        if record.quarantine and expires_ms <= clock.now_ms():
            return permit  # The gate will hold it again, and its next release needs the room.
        try:
            if provider.limits.ramp and not breakers.in_front_of(self.halts, name, record.scope):
                permit.seat = seat = Seat(record.scope or record.type, effect.name, timeout_ms)
                if not provider.ramp.take(seat) or record.braked:
                    brake = await self._ramp_up(provider.ramp, seat, record, name)
            if not brake and (self._limits or self.halts.breakers or self.halts.scopes):
                brake = await self._acquire(permit, record, timeout_ms)
        except BaseException:
            self.leave(permit, None)
            raise
        if brake:
            self.leave(permit, None)
            return brake
        self.start_timing(permit)
        return permit

    def start_timing(self, permit: Permit) -> None:
        """Call it again after a wait that is not the provider's doing."""
        permit.began_at = self._engine.clock.monotonic()
        if permit.seat:
            self._provider(permit.provider).ramp.begin(permit.seat, permit.began_at)

    async def _ramp_up(self, ramp: Ramp, seat: Seat, record: Record, provider: str) -> Brake | None:
        """A scope with a limit waits on that limit's list. Two lists would pass it to and fro."""
        given = self._provider(provider).limits
        is_limited = record.scope and (given.scope_rate or given.scope_concurrency)
        name = breakers.name_of(provider, record.scope) if is_limited else ramp.name_of(seat)
        wait = Wait("limit", name)
        if not (seat.taken or (is_limited and ramp.waiting(seat) >= _SCOPE_WAITERS)):
            await ramp.wait(seat, _holder(record), lambda: bool(self.halt(record, provider)))
        if not seat.taken:
            wait = replace(wait, until_ms=self._engine.clock.now_ms() + _RETRY_LIMIT_MS)
            ramping = Brake("limit", provider, f"sends to {provider} are ramping up", wait)
            return self.halt(record, provider) or ramping
        if record.braked and not is_limited:
            self._call_next(wait, ramp.waiting(seat))
        return None

    def _call_next(self, wait: Wait, waiting: int) -> None:
        """An action that may come from a list calls the next, or two while few others wait here."""
        self._waker.wake_next(wait, 2 if waiting < _SCOPE_WAITERS // 2 else 1)

    async def _acquire(self, permit: Permit, record: Record, timeout_ms: int) -> Brake | None:
        provider, scope, clock = permit.provider, record.scope, self._engine.clock
        own = self._provider(provider)
        hold_ms = 2 * timeout_ms + self._engine.policy.lease_ms
        permit.holder = _holder(record)
        if name := breakers.in_front_of(self.halts, provider, scope):
            if brake := breakers.turn(self.halts, provider, name, record, clock.now_ms()):
                return brake
            tried = provider if provider in self.halts.breakers else name
            if await self._take(permit, [Limit(f"probe/{tried}", concurrency=1)], hold_ms):
                until_ms = clock.now_ms() + self._engine.policy.lease_ms // 3
                return breakers.holding(self.halts, provider, name, until_ms)
            permit.probe = tried

        limits = self.limits_for(provider, scope)
        if not limits:
            return None
        wait = Wait("limit", limits[-1].name)
        scoped = limits[-1] if wait.name != provider else None
        async with self._place(own, record, scoped) as until:
            while wait_ms := await self._take(permit, limits, hold_ms):
                by_rate = not any(limit.concurrency for limit in limits)
                wait_s = wait_ms / 1000 if by_rate else min(wait_ms / 1000, _POLL_S)
                if self.draining or clock.monotonic() + wait_s > until:
                    wait = replace(wait, until_ms=clock.now_ms() + max(wait_ms, _RETRY_LIMIT_MS))
                    return Brake("limit", provider, f"{provider} is at its limit", wait)
                own.returned.clear()
                await wait_for(own.returned, wait_s)
        if record.braked:
            for_ramp = own.ramp.waiting(permit.seat) if permit.seat else 0
            self._call_next(wait, self._waiters[wait.name] + for_ramp)
        return None

    @asynccontextmanager
    async def _place(
        self, own: _Provider, record: Record, scoped: Limit | None
    ) -> AsyncIterator[float]:
        """A place among those who ask for a permit. Yields the time until which it may wait."""
        now = self._engine.clock.monotonic()
        if scoped is None:
            # They all wait for the same thing, so one asks at a time. Each scope, or each type that
            # has none, has one action in that line, so a flood does not fill it.
            turn = own.turns.setdefault(record.scope or record.type, asyncio.Lock())
            async with turn, own.line:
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
            permit.held += tuple(limit for limit in limits if limit.concurrency)
        return wait_ms

    def leave(self, permit: Permit, reply: Reply | None) -> None:
        """Give a permit back. `reply` is None if nothing was sent."""
        provider = self._provider(permit.provider)
        if permit.seat:
            provider.ramp.leave(permit.seat, reply.status if reply else None)
        rule = self._judge(provider, permit, reply) if reply else None
        if rule:  # This sidecar does not wait for the store to tell it.
            halts = deepcopy(self.halts)
            rule(halts)
            self._adopt(halts)
        if rule or permit.held:
            self._spawn(self._report(permit, rule))

    def _judge(self, provider: _Provider, permit: Permit, reply: Reply) -> _Rule | None:
        name, scope, given = permit.provider, permit.scope, provider.limits
        provider.probed |= bool(permit.probe)
        if reply.status not in (SendStatus.AMBIGUOUS, SendStatus.REFUSED):
            provider.tally.answer(scope, permit.began_at)
            if permit.probe:
                log.warning("breaker closed", provider=name, action=permit.action_id)
                return partial(breakers.close, name, scope, self._engine.clock.now_ms())
            return partial(breakers.hear_from, name) if name in self.halts.silent else None
        blame = None
        if permit.probe:
            blame = breakers.Blame({scope: permit.action_id} if scope else {}, permit.probe == name)
        elif given.breaker_failures and not breakers.in_front_of(self.halts, name, scope):
            failure = scope, permit.action_id, permit.began_at
            blame = provider.tally.fail(*failure, given.breaker_failures)
        if blame is None:
            return None
        whose = "provider" if blame.provider else "scope"
        log.warning("breaker opened", provider=name, of=whose, action=permit.action_id)
        cooldown = breakers.Cooldown(
            now_ms=self._engine.clock.now_ms(),
            first_ms=given.breaker_cooldown_ms,
            longest_ms=self._engine.policy.max_backoff_ms,
            retry_after_ms=reply.retry_after_ms,
            probe=bool(permit.probe),
        )
        return partial(breakers.trip, name, blame, cooldown)

    async def _report(self, permit: Permit, rule: _Rule | None) -> None:
        name = permit.provider
        with suppress(Unavailable):  # A permit lapses, and a breaker is judged again.
            if rule:
                await self._engine.update_fact(pauses.FACT, partial(breakers.rewrite, rule))
                await self.refresh()
                for listed in (name, breakers.name_of(name, permit.scope)):
                    self._waker.look_at(Wait("breaker", listed))
                if permit.probe == name and name not in self.halts.breakers:
                    for listed, own in self.halts.scopes.items():
                        if own.provider == name:  # Its cooldown has ended with the provider's.
                            self._waker.wake_next(Wait("breaker", listed), 1)
            if permit.held:
                await self._engine.store.return_permit(permit.holder, permit.held)
                self._provider(name).returned.set()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        if self._closed:
            work.close()
            return
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)

    def _provider(self, name: str) -> _Provider:
        if name not in self._providers:
            given = self._limits_of(name)
            ramp = Ramp(self._engine, name, given.ramp, self._spawn)
            self._providers[name] = _Provider(given, ramp)
        return self._providers[name]

    def limits_for(self, provider: str, scope: str) -> list[Limit]:
        """What a request must keep to: the provider's limit, and then the scope's."""
        given, name = self._limits_of(provider), breakers.name_of(provider, scope)
        scoped = _limit(name, given.scope_rate, given.scope_burst, given.scope_concurrency)
        return _limit(provider, given.rate, given.burst, given.concurrency) + scoped * bool(scope)

    def _limits_of(self, provider: str) -> ProviderLimits:
        return self._limits.get(provider) or self._limits.get("*") or ProviderLimits()


def _holder(record: Record) -> str:
    return f"{record.id}/{record.stamp.epoch}/{record.stamp.version}"


def _limit(name: str, rate: float, burst: int, concurrency: int) -> list[Limit]:
    interval_us = max(1, round(1e6 / rate)) if rate else 0
    return [Limit(name, interval_us, burst, concurrency)] if rate or concurrency else []
