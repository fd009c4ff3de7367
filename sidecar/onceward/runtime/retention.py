"""Retiring finished actions once their retention has passed (R15)."""

import asyncio

from onceward.core import indexes
from onceward.core.rules import endings
from onceward.core.states import TERMINAL
from onceward.runtime.engine import Engine


async def keep_sweeping(engine: Engine, me: str) -> None:
    period_ms = min(60_000, max(1000, engine.policy.retention_ms // 10))
    while True:
        await asyncio.sleep(period_ms / 1000)
        if await engine.store.lead("retention", me, 2 * period_ms):
            await sweep(engine)


async def sweep(engine: Engine) -> None:
    ended_before_ms = engine.clock.now_ms() - engine.policy.retention_ms
    types = [it.rule.type for it in await engine.key_rules.types()]
    names = [indexes.by_state(state, type) for type in types for state in TERMINAL]
    for index, size in zip(names, await engine.store.count(names), strict=True):
        if not size:
            continue
        async for page in engine.pages(index):
            old = [it.id for it in page if it.score <= ended_before_ms]
            await asyncio.gather(*[engine.submit(id, endings.retire) for id in old])
            if len(old) < len(page):
                break
