"""Going through the stored actions once each, while they move."""

from collections.abc import AsyncIterator, Iterable, Sequence

from onceward.audit.periods import Period
from onceward.core import indexes
from onceward.core.record import Record
from onceward.core.states import TERMINAL, TRANSITIONS, State
from onceward.runtime.committer import MAX_BATCH
from onceward.runtime.engine import Engine
from onceward.store.protocol import load_in_pieces
from onceward.store.records import unpack


def state_indexes(types: Sequence[str], states: Iterable[State] = State) -> list[str]:
    return [indexes.by_state(state, type) for state in states for type in types]


async def records_of(engine: Engine, ids: Sequence[str]) -> AsyncIterator[Record]:
    """Those that are stored, read about a megabyte at a time. A damaged one raises."""
    async for piece in load_in_pieces(engine.store, ids):
        for record in map(unpack, filter(None, piece)):
            if not record.alias_of:
                yield record


async def action_ids(
    engine: Engine, types: Sequence[str], ended: Period
) -> AsyncIterator[list[str]]:
    """Pages of the actions that ended in a period, and then of all that are unfinished."""
    # Unfinished actions move between indexes, so they are listed first, quickly and twice.
    moving = state_indexes(types, TRANSITIONS) * 2
    unfinished = {it.id: None async for page in engine.pages(*moving) for it in page}
    for index in state_indexes(types, TERMINAL):
        async for page in engine.pages(index, since_ms=ended.since_ms):
            yield [it.id for it in page if it.score < ended.until_ms and it.id not in unfinished]
            if page[-1].score >= ended.until_ms:
                break
    async for ids in in_pages(list(unfinished)):
        yield ids


async def in_pages(ids: list[str]) -> AsyncIterator[list[str]]:
    for at in range(0, len(ids), MAX_BATCH):
        yield ids[at : at + MAX_BATCH]
