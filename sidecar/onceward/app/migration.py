"""Moving a namespace from format 1 to format 2, which the first new sidecar does as it starts.

Format 2 extends format 1, so no record is converted, and there are only three steps.

1. `let_sends_end`. Sidecars of format 1 may be running. Their sends in flight are given time to
   end, since a reply that could not be stored would leave its effect open.
2. The store is marked as format 2, and from then on it refuses those sidecars. In SQLite that is
   one transaction, and in Redis one script for each shard. With a journal it is a recovery, whose
   marker has the new format.
3. `finish`. Actions that format 1 put off with a timer are made due, so that they join a wait list.

Each step can be repeated, also by several sidecars at once, and a sidecar works only after the
last. So whichever starts after a kill does what is left. The indexes of marks are filled in later,
by `retention.index_marks`, since that reads every record.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from onceward.core import indexes, pauses
from onceward.core.change import Change
from onceward.core.facts import encode_over
from onceward.core.identity import KeyRule
from onceward.core.record import Record, SendStatus
from onceward.core.states import State
from onceward.errors import SetupError, Unavailable
from onceward.runtime import keyrules, retention
from onceward.runtime.engine import Engine
from onceward.runtime.paging import MAX_PAGE, load
from onceward.runtime.pinned import update_fact
from onceward.runtime.telemetry import log
from onceward.store.protocol import Store
from onceward.store.shared import FORMAT

_FINISHED = f"format/{FORMAT}"
"""A fact that is set once the last step is done."""
_STOP_MS = 3000
_LOOK_S = 0.5
_REPORT_EVERY = 10_000


async def let_sends_end(
    store: Store, is_old: Callable[[], Awaitable[bool]], rules: Sequence[KeyRule], wait_s: float
) -> None:
    """Stop new sends, and wait for those in flight. Refuses handlers that could not take over.

    It stops them by opening every provider's breaker for a few seconds at a time. Unlike a pause,
    that ends by itself if this process is killed, and it leaves the operators' pauses alone.
    """
    clock = asyncio.get_running_loop().time
    give_up_at = clock() + wait_s
    with suppress(Unavailable):  # Such as when another sidecar is ahead. Waiting is not for safety.
        if conflicts := await keyrules.conflicts(store, rules):
            raise SetupError(conflicts[0])
        log.info("migrating the store", progress="stopping the old sidecars")
        types = await keyrules.described_types(store)
        providers = {name for it in types for name in it.providers}
        while await is_old():
            await store.ping()
            stop = partial(_open_breakers, providers, store.reading.store_ms + _STOP_MS)
            await update_fact(store, pauses.FACT, stop)
            await asyncio.sleep(_LOOK_S)
            await store.ping()
            sends = sum([await _sends_in_flight(store, it.rule.type) for it in types])
            if not sends:
                return
            if clock() >= give_up_at:
                log.warning("migrating the store while sends are in flight", sends=sends)
                return
            log.info("migrating the store", progress=f"waiting for {sends} sends in flight")


def _open_breakers(providers: set[str], until_ms: int, value: bytes) -> bytes:
    """These have no cooldown, which tells them from the breakers of failing providers."""
    halts = pauses.read_halts(value)
    for name in providers:
        halts.breakers[name] = max(halts.breakers.get(name, 0), until_ms)
    return encode_over(value, halts)


def _close_breakers(value: bytes) -> bytes:
    halts = pauses.read_halts(value)
    halts.breakers = {name: at for name, at in halts.breakers.items() if name in halts.cooldowns}
    return encode_over(value, halts)


async def _sends_in_flight(store: Store, type: str) -> int:
    count, after, index = 0, None, indexes.by_state(State.RUNNING, type)
    began_ms = store.reading.store_ms
    while page := await store.scan(index, after=after, limit=MAX_PAGE):
        for record in (await load(store, [it.id for it in page])).records:
            if record.stamp.lease_until_ms > began_ms:
                count += sum(it.sends[-1].status is SendStatus.IN_FLIGHT for it in record.steps)
        after = page[-1]
        if after.score > began_ms:  # What has begun since then will not send.
            break
    return count


async def finish(engine: Engine) -> None:
    """Every sidecar calls it on its open store. Once it is done, it costs one read."""
    store = engine.store
    finished, brakes = await store.facts(0, [_FINISHED, pauses.FACT])
    halts = pauses.read_halts(brakes.value)
    if halts.breakers.keys() - halts.cooldowns.keys():
        await engine.update_fact(pauses.FACT, _close_breakers)
    if finished.version:
        return
    types = await keyrules.described_types(store)
    pending = [indexes.by_state(State.PENDING, it.rule.type) for it in types]
    total, done = sum(await store.count(pending)), 0
    async for page in engine.pages(*pending):
        if done % _REPORT_EVERY < len(page):
            log.info("migrating the store", progress=f"pending actions: {done} of {total}")
        records = (await load(store, [it.id for it in page])).records
        await asyncio.gather(*[engine.submit(it.id, _end_timer) for it in records if _timed(it)])
        done += len(page)
    if types:
        await engine.update_fact(retention.UNMARKED, lambda _: b"1")
    await store.set_fact(_FINISHED, 0, b"")
    if types:
        log.info("migrated the store", to_format=FORMAT)


def _timed(record: Record) -> bool:
    """It is stopped by a pause, a breaker or a limit, but is on no list that their end wakes."""
    return record.state is State.PENDING and bool(record.brake) and record.wait is None


def _end_timer(change: Change) -> None:
    if (record := change.after) and _timed(record):
        record.due_ms = change.now_ms
