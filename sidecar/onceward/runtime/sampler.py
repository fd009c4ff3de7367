"""Keeping samples of confirmed effects, and what they tell about their lookups (R18).

The usual action costs nothing here but a note in memory: the newest confirmed effect of its kind,
and of its scope. That becomes a sample only if an effect in doubt has no later control. Whoever
needs one sets a fact, and each worker that hears of it gives up its own.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import product

from msgspec import json
from msgspec.structs import replace

from onceward.core import indexes
from onceward.core.change import Change
from onceward.core.facts import encode_over
from onceward.core.record import Record, Sample, Step
from onceward.core.rules import samples, sends
from onceward.core.rules.samples import Confirmed, Control, Lag
from onceward.runtime.brakes import Brakes
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load
from onceward.runtime.telemetry import Observer
from onceward.store.protocol import Limit, Position

_LAG, _WANTED = "lag/", "wanted/"
_MAX_SCOPES = 1000
_MAX_SCOPE_BYTES = 16 * 1024
_LOOK_EVERY_US, _LOOKS_AT_ONCE = 1_000_000, 30
"""The whole fleet's lookups of the samples of one effect and lane."""
_CONTROL_WAIT_S = 5
_POLL_S = 0.05


async def lags(engine: Engine) -> list[Lag]:
    """The declared and the observed lag of each effect whose lookup has been tried on a sample."""
    facts = await engine.store.list_facts(_LAG)
    found = [json.decode(fact.value, type=Lag) for fact in facts.values()]
    return sorted(found, key=lambda it: (it.type, it.lane, it.effect))


def _read_lag(value: bytes) -> Lag | None:
    return json.decode(value, type=Lag) if value else None


class Sampler(Observer):
    def __init__(self, engine: Engine, brakes: Brakes) -> None:
        self._engine = engine
        self._brakes = brakes
        self.started_ms = engine.clock.now_ms()
        self._due_ms: dict[str, int] = {}
        self._newest: dict[str, Confirmed] = {}
        self._newest_of_scope: dict[str, Confirmed] = {}

    def committed(self, change: Change) -> None:
        if (confirmed := samples.confirmed_by(change)) is None:
            return
        name, scope = indexes.samples_of(change.record, confirmed.step), change.record.scope
        if (due_ms := self._due_ms.get(name, 0)) <= change.now_ms:
            self._due_ms[name] = samples.next_sample_at(due_ms, change.now_ms)
            self._keep(confirmed)
            return
        if self._newest.get(name, confirmed).place_ms <= confirmed.place_ms:
            self._newest[name] = confirmed
        if scope and len(confirmed.step.request) <= _MAX_SCOPE_BYTES:
            recent, index = self._newest_of_scope, indexes.of_scope(name, scope)
            if not recent.pop(index, None) and len(recent) >= _MAX_SCOPES:
                del recent[next(iter(recent))]
            recent[index] = confirmed

    def _keep(self, confirmed: Confirmed | None) -> None:
        if confirmed:
            rule = partial(samples.keep, confirmed)
            self._engine.committer.submit_until_stored(confirmed.id, rule)

    async def follow(self) -> None:
        async for facts in self._engine.store.listen("facts"):
            for fact in facts or [_WANTED + name for name in self._newest]:
                self._keep(self._newest.pop(fact.removeprefix(_WANTED), None))

    def _names(self, record: Record, step: Step) -> list[str]:
        """Of an effect's samples, under each name that its type has had with this lane field."""
        rules, own = self._engine.key_rules, record.handler_type
        if len(types := rules.synonyms(own)) == 1:
            return [indexes.samples_of(record, step)]
        lanes = [it + record.lane.removeprefix(own) for it in rules.synonyms_by_lane(own)]
        # An `@action` that names no provider has its type as one.
        providers = types if step.provider in types else [step.provider]
        return [
            indexes.samples_of(replace(record, lane=lane), replace(step, provider=provider))
            for lane, provider in product(lanes, providers)
        ]

    async def ask_for_controls(self, record: Record, step: Step) -> None:
        """One request serves all effects in doubt that could have landed by then."""
        engine = self._engine
        for name in self._names(record, step):
            (fact,), now_ms = await engine.store.facts(0, [_WANTED + name]), engine.clock.now_ms()
            if int(fact.value or 0) < now_ms - 2 * engine.policy.max_skew_ms:
                await engine.store.set_fact(_WANTED + name, fact.version, b"%d" % now_ms)

    async def choices(self, record: Record, step: Step) -> list[samples.Choice]:
        """A scope may have an account of its own, so its own controls come first."""
        names, found = self._names(record, step), []
        for scope in dict.fromkeys([record.scope, ""]):
            lists = [indexes.of_scope(it, scope) for it in names] if scope else names
            choice = await self._choice(lists, names, step)
            noted = self._newest_of_scope if scope else self._newest
            for index in lists:
                if not choice.later and (newest := noted.pop(index, None)):
                    await self._engine.submit(newest.id, partial(samples.keep, newest))
                    choice = await self._choice(lists, names, step)
            found.append(choice)
            if choice.brackets:
                break
        return found

    async def _choice(self, lists: list[str], names: list[str], doubted: Step) -> samples.Choice:
        store, count = self._engine.store, samples.NEIGHBOURS
        sent, landed = (
            Position(ms, "0" * 24) for ms in (doubted.sends[-1].at_ms, samples.landed_by(doubted))
        )
        near: list[Position] = []
        for index in lists:
            if last := await store.scan(index, limit=1, reverse=True):
                near += last + await store.scan(index, after=sent, limit=count, reverse=True)
                near += await store.scan(index, after=sent, limit=2)
                near += await store.scan(index, after=landed, limit=count)
        ids = list(dict.fromkeys(it.id for it in near))
        found = [
            Control(record, step, step.sample)
            for record in ((await load(store, ids)).records if ids else [])
            for step in record.steps
            if step.sample and indexes.samples_of(record, step) in names
        ]
        return samples.choose(self._engine.policy, doubted, found)

    async def bound_ms(self, record: Record, step: Step) -> int:
        facts = await self._engine.store.facts(0, [_LAG + it for it in self._names(record, step)])
        known = [lag for it in facts if (lag := _read_lag(it.value))]
        return samples.bound_for(step, samples.worst_lag_ms(self._engine.policy, known))

    @asynccontextmanager
    async def permit(self, it: Control, holder: str, *, needed: bool) -> AsyncIterator[bool]:
        """Whether there is room to look up a sample. Only one that is `needed` waits for it."""
        engine, store = self._engine, self._engine.store
        limits = self._brakes.limits_for(it.step.provider, it.record.scope)
        if not needed:
            name = indexes.samples_of(it.record, it.step)
            limits.append(Limit(name, _LOOK_EVERY_US, _LOOKS_AT_ONCE))
        until = engine.clock.monotonic() + (_CONTROL_WAIT_S if needed else 0)
        hold_ms = 2 * it.step.terms.timeout_ms + engine.policy.lease_ms
        while limits and await store.take_permit(holder, limits, hold_ms):
            if engine.clock.monotonic() >= until:
                yield False
                return
            await asyncio.sleep(_POLL_S)
        yield True
        if held := [limit for limit in limits if limit.concurrency]:
            await store.return_permit(holder, held)

    async def observe(self, was: Control, sample: Sample) -> Lag:
        engine, name = self._engine, _LAG + indexes.samples_of(was.record, was.step)
        (fact,), was_set = await engine.store.facts(0, [name]), False
        while not was_set:
            known, now_ms = _read_lag(fact.value), engine.clock.now_ms()
            lag = samples.observe(engine.policy, known, was, sample, now_ms, self.started_ms)
            if lag == known:
                break
            value = encode_over(fact.value, lag)
            was_set, fact = await engine.store.set_fact(name, fact.version, value)
        return lag

    async def take(self, was: Control, lookup: sends.Lookup) -> Control:
        """Record what a lookup said about a sample. The lag comes first, and decides the alarm."""
        engine, shows = self._engine, bool(lookup.matches)
        at_ms = engine.clock.latest_ms() if shows else lookup.began_ms
        sample = samples.after_lookup(engine.policy, was.step, was.sample, shows, at_ms)
        if lookup.error or (sample == was.sample and lookup.matches <= was.step.matches):
            return was
        lag = await self.observe(was, sample)

        def rule(change: Change) -> None:
            if change.after and change.after.created_ms == was.record.created_ms:
                samples.take_lookup(change, was.step.name, shows, at_ms, lag.alarmed == change.id)
                if lookup.matches > was.step.matches:
                    sends.take_lookup(change, was.step.name, lookup)

        await engine.submit(was.record.id, rule)
        return Control(was.record, was.step, sample)
