"""Retiring finished actions once their retention has passed (R15)."""

import asyncio
from contextlib import suppress

from onceward.core import indexes
from onceward.core.change import Change
from onceward.core.indexes import unusual_marks
from onceward.core.rules import endings
from onceward.core.states import TERMINAL, State
from onceward.runtime.engine import LONGEST_COMMIT_MS, Engine
from onceward.runtime.paging import load_each
from onceward.runtime.stops import predecessors_of, unsettled_predecessor
from onceward.store.protocol import Position, Verdict, shard_of
from onceward.store.records import Unreadable, write_of

UNMARKED = "format/unmarked"
"""A fact that has a value while records of format 1 are missing from the indexes of their marks."""


async def keep_sweeping(engine: Engine, me: str) -> None:
    marked = False
    while True:
        period_ms = min(60_000, max(1000, engine.policy.retention_ms // 10))
        await asyncio.sleep(period_ms / 1000)
        if await engine.store.lead("retention", me, 2 * period_ms):
            await sweep(engine)
            marked = marked or await index_marks(engine)


async def index_marks(engine: Engine) -> bool:
    """Write each unusual record again, with all of its indexes. False if that must be repeated."""
    store, whole = engine.store, True
    if not (await store.facts(0, [UNMARKED]))[0].value:
        return True
    types = [it.rule.type for it in await engine.key_rules.types()]
    async for page in engine.pages(*[indexes.by_state(at, it) for it in types for at in State]):
        async for record in load_each(store, [it.id for it in page]):
            if unusual_marks(record) and not record.tombstone:
                write = write_of(Change(record.id, record, engine.clock.now_ms(), engine.policy))
                write.index_add = tuple(indexes.indexes_of(record).items())
                (outcome,) = await store.commit(shard_of(record.id, store.shards), [write])
                whole &= outcome.verdict is Verdict.OK
    if whole:
        await engine.update_fact(UNMARKED, lambda _: b"")
    return whole


async def sweep(engine: Engine) -> None:
    # The time comes first, so that a retention that is raised meanwhile covers what this deletes.
    now_ms = engine.clock.now_ms()
    await engine.pinned.refresh()
    await engine.budgets.sweep()  # First, since it reads actions that are about to be retired.
    expired_ms = now_ms - engine.policy.retention_ms
    types = [it.rule.type for it in await engine.key_rules.types()]
    names = [indexes.by_state(state, type) for type in types for state in TERMINAL]
    for index, size in zip(names, await engine.store.count(names), strict=True):
        if not size:
            continue
        async for page in engine.pages(index):
            if page[0].score > expired_ms:
                break
            until_ms = min(expired_ms, await _published_until_ms(engine))
            old = [it for it in page if it.score <= until_ms]
            await _retire(engine, old)
            if len(old) < len(page):
                break


async def _retire(engine: Engine, page: list[Position]) -> None:
    """A successor is kept while its predecessor is unsettled, since it may lead a third to it."""

    def unless_successor(change: Change) -> bool:
        return not predecessors_of(change.after) and endings.retire(change)

    found, now_ms = load_each(engine.store, [it.id for it in page]), engine.clock.now_ms()
    permanent = (it async for it in found if endings.leaves_tombstone(it, now_ms))
    await engine.key_rules.note_losing_names(permanent)
    for _, record in await engine.apply_to(page, unless_successor):
        with suppress(Unreadable):  # That predecessor has its own alarm, and may be unsettled.
            if predecessors_of(record) and not await unsettled_predecessor(engine, record):
                await engine.submit(record.id, endings.retire)


async def _published_until_ms(engine: Engine) -> int:
    """Stored endings up to this time have had their receipts published.

    Until then a record is kept, since a recovery may have to write its receipt again.
    """
    now_ms, depth = engine.clock.now_ms(), await engine.store.depth([])
    return now_ms - depth.outbox_age_ms - LONGEST_COMMIT_MS if depth.outbox else now_ms
