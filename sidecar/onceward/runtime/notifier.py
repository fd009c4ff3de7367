"""Telling people when an action needs them, and when that is over.

A record says what people were last told about it. While that differs from what it needs, it is on
the index `UNTOLD`, from the very commit that changed it. One sidecar empties that index in rounds,
whose phase is a fact:

1. `collecting`: each untold action is marked with the round.
2. `posting`: the marked actions become one notice for each receiver, named by the round. If the
   receiver is behind, they join the notice that already waits for it.
3. `resting`: the longer news keeps coming, the longer the rest, so a storm makes few digests.

Every write is guarded by the fact's version and can be repeated. So any sidecar can finish a round,
and one that was frozen adds nothing to it. A notice is an action that is in no list and has no
receipt. It runs on a worker of its own, and so takes no slot and waits for no pause.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import product, starmap
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from onceward.core import indexes, notices
from onceward.core.change import FactsChanged
from onceward.core.facts import encode_over
from onceward.core.identity import action_id, lane_name
from onceward.core.reach import Reach
from onceward.core.record import NOTICE
from onceward.core.rules.waits import NEEDING_A_PERSON
from onceward.errors import Unavailable
from onceward.plugins import resources
from onceward.plugins.catalog import Catalog
from onceward.runtime.brakes import Brakes, ProviderLimits
from onceward.runtime.committer import MAX_BATCH
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load_each
from onceward.runtime.waker import Waker
from onceward.runtime.worker import Worker

FACT = "notices"
_RECEIVERS = "receivers"
"""The fact through which the sidecar that makes a round knows the receivers of all the others."""
_KNOWN_MS = 3_600_000
ALARM = "notice_failed"
KEPT_MS = 24 * 3600 * 1000
_LONGEST_REST_MS = 60_000
_FINISH_S = 5
_UNLIMITED = {"*": ProviderLimits(breaker_failures=0, ramp=0)}


class Audience(Struct, frozen=True):
    when: tuple[str, ...]
    types: tuple[str, ...] | None
    scopes: tuple[str, ...] | None


_Receivers = dict[str, tuple[Audience, int]]
"""Each with the time until which it gets notices, unless a sidecar names it again."""


class _Round(Struct, frozen=True):
    salt: str
    """So that no agent can name a notice, or join its queue."""
    phase: Literal["collecting", "posting", "resting"] = "resting"
    at_ms: int = 0
    """When it began, which names it."""
    rest_ms: int = 0
    first: bool = False
    """It also looks at what format 1 stored, which is not on `UNTOLD`."""
    latest: dict[str, str] = {}
    """The id of each receiver's latest notice."""


class Notifier:
    def __init__(
        self, engine: Engine, catalog: Catalog, audiences: Mapping[str, Audience], alone: bool
    ) -> None:
        """With `alone`, no other sidecar is counted on to tell what is left at a stop."""
        self._engine = engine
        self._catalog = catalog
        self._audiences = audiences
        self._alone = alone
        self._lanes = [lane_name(NOTICE, name) for name in audiences]

    async def open(
        self, stack: AsyncExitStack, me: str
    ) -> dict[str, Callable[[], Awaitable[None]]]:
        """Returns its duties."""
        engine, lanes = self._engine, self._lanes
        self._brakes = Brakes(engine, Waker(engine, me), _UNLIMITED)
        token = resources.opened.set(await self._catalog.open(stack))
        worker = Worker(engine, self._catalog, self._brakes, me, lanes, 2 * len(lanes), 60)
        resources.opened.reset(token)
        self.worker = worker
        return {
            "notices": partial(self._keep_telling, me),
            "notices/receivers": self._keep_known,
            "notices/claim": worker.scheduler.run,
            "notices/due": worker.scheduler.listen,
            "notices/renew": worker.renew,
        }

    async def finish(self) -> None:
        """Wait a little for what can be sent at once. The rest is sent after the next start."""
        is_idle = self.worker.scheduler.is_idle
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_FINISH_S):
                if self._alone:
                    await self._tell(hurry=True)
                    while not (is_idle() and not await self._any_due() and is_idle()):
                        await asyncio.sleep(0.02)
                self._brakes.draining = self.worker.scheduler.closed = True
                await self.worker.drain()

    async def _any_due(self) -> bool:
        return any((await self._engine.store.depth(self._lanes)).due.values())

    async def _keep_known(self) -> None:
        while True:
            await self._engine.update_fact(_RECEIVERS, self._with_own)
            await asyncio.sleep(_KNOWN_MS / 4000)

    def _with_own(self, stored: bytes) -> bytes:
        now_ms = self._engine.clock.now_ms()
        known = json.decode(stored or b"{}", type=_Receivers)
        own = {name: (it, now_ms + _KNOWN_MS) for name, it in self._audiences.items()}
        return json.encode({name: it for name, it in known.items() if it[1] > now_ms} | own)

    async def _receivers(self) -> dict[str, Audience]:
        (fact,) = await self._engine.store.facts(0, [_RECEIVERS])
        known = json.decode(self._with_own(fact.value), type=_Receivers)
        return {name: it for name, (it, _) in known.items()}

    async def _keep_telling(self, me: str) -> None:
        engine = self._engine
        while True:
            await asyncio.sleep(engine.policy.lease_ms / 3000)
            if await engine.store.lead(FACT, me, engine.policy.lease_ms):
                await self._tell(hurry=False)

    async def _tell(self, *, hurry: bool) -> None:
        """Go on from the stored phase until it is time to rest."""
        store, began_ms = self._engine.store, self._engine.clock.now_ms()
        (fact,) = await store.facts(0, [FACT])
        while True:
            round = json.decode(fact.value, type=_Round) if fact.value else _Round("")
            if round.phase == "resting":
                rested = began_ms > round.at_ms + (0 if hurry else round.rest_ms)
                if fact.value and not (rested and any(await store.count([indexes.UNTOLD]))):
                    return await self._forget_old()
            else:  # A compare-and-set that fails copies the fact to every shard.
                await store.set_fact(FACT, -1, b"")
            with suppress(FactsChanged):  # Another sidecar is ahead, as the next line finds.
                round = await self._next(round, ((FACT, fact.version),))
            _, fact = await store.set_fact(FACT, fact.version, encode_over(fact.value, round))

    async def _next(self, round: _Round, guard: notices.Guard) -> _Round:
        engine, tick_ms = self._engine, self._engine.policy.lease_ms // 3
        if round.phase == "resting":
            now_ms = max(engine.clock.now_ms(), round.at_ms + 1)
            goes_on = now_ms < round.at_ms + 2 * round.rest_ms + tick_ms
            salt, rest_ms = round.salt or secrets.token_hex(8), round.rest_ms if goes_on else 0
            return _Round(salt, "collecting", now_ms, rest_ms, not round.salt, round.latest)
        if round.phase == "collecting":
            lists = [indexes.UNTOLD]
            if round.first:
                types = await engine.key_rules.namings()
                lists += starmap(indexes.by_state, product(NEEDING_A_PERSON, types))
                lists += indexes.ALARMS, indexes.OWNED
            async for page in engine.pages(*lists):
                await engine.apply_to(page, partial(notices.collect, guard, round.at_ms))
            return replace(round, phase="posting")
        longer_ms = min(2 * round.rest_ms or tick_ms, _LONGEST_REST_MS)
        all_news, latest = await self._news(round), dict(round.latest)
        for news in all_news:
            id, scope = latest.get(news.to), f"{round.salt}/{news.to}"
            if not (id and (await engine.submit(id, partial(notices.merge, guard, news)))[0]):
                latest[news.to] = action_id(engine.policy.namespace, NOTICE, scope, str(news.round))
                await engine.submit(latest[news.to], partial(notices.admit, guard, scope, news))
        return replace(round, phase="resting", rest_ms=longer_ms if all_news else 0, latest=latest)

    async def _news(self, round: _Round) -> list[notices.News]:
        engine, naming = self._engine, self._engine.key_rules.cached
        await engine.pinned.refresh()
        receivers = [
            (
                notices.News(name, round.at_ms),
                it,
                Reach(types=it.types, scopes=it.scopes, naming=naming),
            )
            for name, it in (await self._receivers()).items()
        ]
        async for page in engine.pages(indexes.TOLD, since_ms=round.at_ms):
            async for record in load_each(engine.store, [it.id for it in page]):
                for news, audience, reach in receivers:
                    if record.told and reach.sees(record):
                        news.add(record, record.told, audience.when)
        return [news for news, _, _ in receivers if news.first]

    async def _forget_old(self) -> None:
        engine = self._engine
        for it in await engine.store.scan(indexes.NOTICES, limit=MAX_BATCH):
            if it.score > engine.clock.now_ms() - KEPT_MS:
                break
            unsent, record = await engine.submit(it.id, notices.forget)
            if unsent and (name := record.lane.partition("/")[2]) in await self._receivers():
                engine.observer.alarm(ALARM, f"a notice to {name} was given up after a day")
