"""Sealing what a store already holds with its current key: plaintext, or values of an old key.

Every step is a compare-and-set that changes no version, so any number of processes may do this at
once, be killed, and begin again.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from onceward.errors import SetupError, Unavailable
from onceward.store.journal import JournalStore
from onceward.store.protocol import Fact, OutboxEvent, Rewrite, Stored, walk
from onceward.store.records import Unreadable, place_of
from onceward.store.sealed.restorable import SealedRestorable
from onceward.store.sealed.store import FOLLOW_S, NO_VERSION, SealedStore
from onceward.store.sealed.vault import Forged, KeyState, Names, key_id
from onceward.store.shared import CLEAR_FACTS, ENCRYPTION

Report = Callable[[str], None]
_LOOK_S = 0.25
_PATIENCE_S = 120


async def encrypt(store: SealedStore, report: Report, warn: Report) -> None:
    """Without a journal: shut out processes that have no key, and seal all that they wrote."""
    inner, vault = store.inner, store.vault
    first = vault.pack(vault.new_state(plain=True), 1)
    vault.adopt((await inner.set_fact(ENCRYPTION, 0, first.value))[1])
    version, state = _state(store)
    if state.plain:
        await _reseal(store, report, plain=True)
        await inner.rewrite_events(partial(_sealed_event, store))
        await _finish(store, version, replace(state, plain=False), report, warn)


async def drop_plaintext(
    store: SealedRestorable, journal: JournalStore, report: Report, warn: Report
) -> None:
    """With a journal, whose recovery has rebuilt Redis: drop the frames from before that."""
    version, state = _state(store)
    if state.plain:
        await _shorten(store, journal, report)
        await _finish(store, version, replace(state, plain=False), report, warn)


async def rotate(
    store: SealedStore, journal: JournalStore | None, report: Report, warn: Report
) -> None:
    """Make the file's first key the store's, and return once nothing needs any other."""
    vault, (version, state) = store.vault, _state(store)
    used = state.used | {vault.first}
    old = (state.old | {vault.current}) - {vault.first}
    switch = vault.pack(replace(state, used=used, old=old), version + 1, vault.first)
    expect = NO_VERSION if vault.current == vault.first else version
    vault.adopt((await store.inner.set_fact(ENCRYPTION, expect, switch.value))[1])
    version, state = _state(store)
    await asyncio.sleep(2 * FOLLOW_S)
    await _reseal(store, report, plain=False)
    await _let_outbox_drain(store, report)
    if journal and isinstance(store, SealedRestorable):
        await _shorten(store, journal, report)
    await _finish(store, version, replace(state, old=frozenset(), plain=False), report, warn)
    if vault.current != vault.first or _state(store)[1].old:
        raise Unavailable("The store's keys changed meanwhile. Run this again.")


def _state(store: SealedStore) -> tuple[int, KeyState]:
    assert store.vault.state
    return store.vault.version, store.vault.state


async def _finish(
    store: SealedStore, version: int, state: KeyState, report: Report, warn: Report
) -> None:
    report("rewriting the store's files")
    if undone := await store.inner.compact():
        warn(undone)
    done = store.vault.pack(state, version + 1)
    store.vault.adopt((await store.inner.set_fact(ENCRYPTION, version, done.value))[1])


async def _reseal(store: SealedStore, report: Report, *, plain: bool) -> None:
    """It ends with a pass that finds nothing to do, since a restart of Redis upsets a walk."""
    sealed, again = 0, True
    while again:
        seen, again = 0, False
        async for page in walk(store.inner):
            if rewrites := [it for old in page if (it := _rewrite(store, old, plain))]:
                await store.inner.rewrite(rewrites)
                sealed, again = sealed + len(rewrites), True
            seen += len(page)
            report(f"encrypting records: {sealed} done, and {seen} read in this pass")
    await store.inner.rewrite_facts(partial(_resealed_fact, store, plain))


def _rewrite(store: SealedStore, old: Stored, plain: bool) -> Rewrite | None:
    current = store.vault.current
    if all(key_id(it) == current for it in (old.body, *old.parts.values())):
        return None
    if plain and not key_id(old.body):
        with suppress(Unreadable):
            if not old.tombstone:
                place = place_of(old)
                return Rewrite(old, store.seal_record(old), (place, store.seal_place(place)))
        return Rewrite(old, store.seal_record(old))
    try:
        opened = store.open_record(old)
        new = store.seal_record(opened)
        if list(new.parts) == list(old.parts):
            return Rewrite(old, new)
    except Forged:
        pass
    store.vault.refuse(f"The record of action {old.id}")
    return None


def _resealed_fact(
    store: SealedStore, plain: bool, name: str, fact: Fact
) -> tuple[str, Fact] | None:
    if name in CLEAR_FACTS or key_id(fact.value) == store.vault.current:
        return None
    if plain and not name.startswith(Names.MARK):
        return store.seal_fact(name, fact)
    return next((store.seal_fact(*it) for it in store.open_facts({name: fact}).items()), None)


def _sealed_event(store: SealedStore, event: OutboxEvent) -> OutboxEvent:
    return event if key_id(event.value) else store.seal_event(event)


async def _let_outbox_drain(store: SealedStore, report: Report) -> None:
    for shard in range(store.shards):
        for _ in range(int(_PATIENCE_S / _LOOK_S)):
            oldest = (await store.inner.read_outbox(shard, 1)).events
            if all(key_id(it.value) == store.vault.current for it in oldest):
                break
            report("waiting for a sidecar to publish the events that have the old key")
            await asyncio.sleep(_LOOK_S)
        else:
            raise SetupError(
                "Unpublished events still need the old key. Start a sidecar with the relay role, "
                "and run this again."
            )


async def _shorten(store: SealedRestorable, journal: JournalStore, report: Report) -> None:
    for _ in range(int(_PATIENCE_S / _LOOK_S)):
        if not await store.log.has_stale_frames():
            return
        report("making a checkpoint of the journal")
        if not await journal.checkpoint():
            await asyncio.sleep(_LOOK_S)
    raise Unavailable("Another process is still making a checkpoint of the journal. Try again.")
