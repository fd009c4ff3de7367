"""Keeps this process in the journal's current epoch, recovers the store, and makes checkpoints."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import structlog
from msgspec import Struct, json

from onceward.errors import SetupError, StoreLost, Unavailable
from onceward.store.journal.fold import folded
from onceward.store.journal.frames import Form, Frame, batches_of, decode_frame
from onceward.store.journal.markers import (
    NEW,
    OLD,
    read_markers,
    require_frame,
    require_own_store,
)
from onceward.store.journal.protocols import Log, Part, Restorable, Tip
from onceward.store.journal.recovery import Duties, recover
from onceward.store.journal.writer import Writer
from onceward.store.protocol import Store
from onceward.store.shared import FORMAT, not_migrated

_LEASE_MS = 4000
_RETRY_S = 0.2
_RETRY_REFUSED_S = 30
_PROMPT_TRIES = 3
_LONGEST_WAIT_S = 600
_LOOK_FOR_CHECKPOINT_S = 60
_CHECKPOINT_DUTY = "checkpoint"
_CHECKPOINT_FACT = "journal/checkpoint"
_CHECKPOINT_LEASE_MS = 15_000
_REST_FACTOR = 10
"""A large journal is left alone for this many times as long as its checkpoint took."""
_OWN_FRAMES = 8
"""Recording a checkpoint adds a few frames, which are no reason for another."""

T = TypeVar("T")
logger = structlog.get_logger()


class Keeper:
    def __init__(self, store: Restorable, log: Log, horizon_s: float) -> None:
        self._store = store
        self._log = log
        self._horizon_s = horizon_s
        self._writer: Writer | None = None
        self._tip = Tip()
        self._progress = ""
        self._backoff = _Backoff()
        self._failure = ""
        """Why this process's last recovery failed."""
        self._closed = Unavailable("The store is not open.")
        self._lost = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def writer(self) -> Writer:
        if self._writer is None:
            raise type(self._closed)(str(self._closed))
        return self._writer

    def lost(self, writer: Writer, why: str) -> None:
        if writer is self._writer:
            writer.close()
            self._writer, self._closed = None, StoreLost(why)
            self._lost.set()

    async def start(self, journaled: Store, duties: Duties | None) -> None:
        if self._tasks:
            return
        while self._writer is None:
            try:
                await self._join(duties)
            except StoreLost as error:
                if duties is None:
                    raise
                self._note(error)
                await asyncio.sleep(_RETRY_S)
        self._tasks.append(asyncio.create_task(self._keep_joined(duties), name="journal"))
        if duties and duties.ping_s:
            self._tasks.append(asyncio.create_task(self._keep_in_touch(duties), name="ping"))
        if duties and duties.checkpoint_s:
            work = self._keep_checkpointing(journaled, duties)
            self._tasks.append(asyncio.create_task(work, name="checkpoint"))

    async def stop(self) -> None:
        tasks, self._tasks = self._tasks, []
        if self._writer:
            self._writer.close()
        self._writer, self._closed = None, Unavailable("The store is not open.")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_joined(self, duties: Duties | None) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            await self._lost.wait()
            began = clock()
            while self._writer is None:
                try:
                    await self._join(duties)
                except Unavailable as error:
                    self._note(error)
                    await asyncio.sleep(_RETRY_S)
                except Exception as error:
                    self._closed = StoreLost(f"The store cannot be recovered: {error}")
                    logger.error("the store cannot be recovered", error=str(error))
                    await asyncio.sleep(_RETRY_REFUSED_S)
            self._lost.clear()
            closed_s = round(clock() - began, 2)
            logger.info("the store is open again", epoch=self._writer.epoch, closed_s=closed_s)

    async def _keep_in_touch(self, duties: Duties) -> None:
        """No action then waits for a read of the journal because the sidecar was idle."""
        while True:
            await asyncio.sleep(duties.ping_s)
            if writer := self._writer:
                try:
                    await self._store.ping()
                except StoreLost as error:
                    self.lost(writer, str(error))
                except (Unavailable, SetupError):
                    pass  # The other calls meet the same fault, and report it.

    def _note(self, error: Unavailable) -> None:
        if not isinstance(error, StoreLost) and str(error) != str(self._closed):
            logger.warning("the recovery waits for a server", error=str(error))
        self._closed = error

    async def _join(self, duties: Duties | None) -> None:
        """One try. Raises `StoreLost` while the store is closed and not ours to recover."""
        problem = await self._adopt(ours=False)
        if not problem:
            return
        if duties is None and problem == OLD:
            raise not_migrated("The journal")
        if duties is None:
            raise StoreLost(f"The store is closed ({problem}). A running sidecar recovers it.")
        if wait_s := self._backoff.wait_s(asyncio.get_running_loop().time()):
            cause = f" Here: {self._failure}" if self._failure else ""
            raise StoreLost(
                f"The store is closed, and {self._backoff.failures} recoveries have failed. The "
                f"next begins in {wait_s:.0f} s, or when a sidecar starts.{cause}"
            )
        self._progress = "starting"
        if not await self._store.lead_recovery(duties.holder, self._progress, _LEASE_MS):
            raise StoreLost("The store is closed while another sidecar recovers it.")
        # Look again: another recovery may have ended just before the lease was won.
        if problem := await self._adopt(ours=True):
            try:
                await self._recover(duties, problem)
            except Exception as error:
                self._failure = str(error)
                raise
            await self._adopt(ours=True)
        with suppress(Unavailable):
            await self._store.lead_recovery(duties.holder, "", 0)

    async def _adopt(self, *, ours: bool) -> str:
        """Join the current epoch, or return why the store must be recovered first."""
        found = await self._store.inspect()  # First, so that its epoch cannot outrun the markers.
        if found.problem and found.recovery and not ours:
            raise StoreLost(f"The store is closed while it is recovered: {found.recovery}.")
        markers = await read_markers(self._log)
        require_own_store(markers, found)
        if not markers.epoch:
            return NEW
        if markers.format < FORMAT:
            return OLD
        # Before any marker is written, which would keep a mirror from catching up.
        anchor = max(filter(None, [found.anchor, self._tip.anchor]), default=None)
        await require_frame(self._log, anchor)
        if found.problem or found.epoch != markers.epoch:
            self._backoff.see(markers.epoch, asyncio.get_running_loop().time())
            return found.problem or "it is behind the journal"
        self._tip = Tip(anchor, anchor.offset if anchor else -1)
        writer = Writer(self._log, found.epoch, self._horizon_s, self._tip)
        self._tip.catch_up = writer.catch_up
        self._store.adopt(found.identity, found.epoch, self._tip)
        await self._store.ping()  # An older copy that was loaded without a restart closes here.
        self._backoff, self._failure, self._writer = _Backoff(found.epoch), "", writer
        return ""

    async def _recover(self, duties: Duties, why: str) -> None:
        def report(progress: str) -> None:
            self._progress = progress
            self._closed = StoreLost(f"The store is closed while it is recovered: {progress}.")

        async def lead(lease_ms: int) -> bool:
            if lost:
                logger.info("recovering", progress=self._progress)
            return await self._store.lead_recovery(duties.holder, self._progress, lease_ms)

        if lost := why != NEW:
            logger.warning("recovering the store from the journal", why=why)
        work = recover(self._store, self._log, duties, self._horizon_s, why, report)
        if (restored := await _while_leading(work, lead, _LEASE_MS)) is None:
            raise StoreLost("The store is closed while another sidecar recovers it.")
        if lost:
            logger.info("recovered the store", records=restored.records, whole=restored.whole)

    async def _keep_checkpointing(self, journaled: Store, duties: Duties) -> None:
        period_s = duties.checkpoint_s
        while True:
            await asyncio.sleep(min(period_s, _LOOK_FOR_CHECKPOINT_S))
            if (writer := self._writer) is None:
                continue
            try:
                if await checkpoint_if_due(journaled, self._log, writer, duties.holder, period_s):
                    logger.info("made a checkpoint of the journal")
            except StoreLost:
                pass  # That has its own alarm, and a closed store adds nothing to the journal.
            except Exception as error:
                duties.alarm("checkpoint_failed", f"The journal grows until one succeeds: {error}")


async def _while_leading(
    work: Coroutine[Any, Any, T], lead: Callable[[int], Awaitable[bool]], lease_ms: int
) -> T | None:
    """Extend a lease until the work ends. If the lease is lost, cancel the work and return None."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=lease_ms / 4000))[0]:
            if not await lead(lease_ms):
                return None
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


class _Backoff:
    """Spaces out recoveries that keep failing, since each leaves a marker that is never deleted.

    It counts the markers since the store closed, so it holds for a fleet as for one sidecar.
    """

    def __init__(self, open_in: int | None = None) -> None:
        """`open_in` is the last epoch that this process joined."""
        self.failures = 0
        self._epoch = open_in
        self._seen_at = 0.0

    def see(self, epoch: int, now: float) -> None:
        """The store is still closed in this epoch."""
        if self._epoch is not None and epoch > self._epoch:
            self.failures += epoch - self._epoch
            self._seen_at = now
        self._epoch = epoch

    def wait_s(self, now: float) -> float:
        if self.failures < _PROMPT_TRIES:
            return 0
        doubled_s = 1 << min(self.failures - _PROMPT_TRIES, 30)
        return max(0, self._seen_at + min(doubled_s, _LONGEST_WAIT_S) - now)


class _LastCheckpoint(Struct):
    at_ms: int = 0
    took_ms: int = 0
    end: int = 0


async def checkpoint(store: Store, log: Log, writer: Writer) -> int:
    """Append the journal's fold, drop all that came before, and return the offset after it.

    It reads only the journal, so a store that is being lost meanwhile cannot spoil it.
    """
    epoch = writer.epoch
    cut = await writer.append([Frame(epoch)])
    await store.ping()  # The new frames then tell of as many writes as those that are dropped.
    async with folded(log, cut) as fold:
        entries = chain(fold.facts(), fold.records(), fold.new_deletions(), fold.unpublished())
        for batch in batches_of(entries):
            await writer.append([Frame(epoch, batch, copied=True)])
        for marks in fold.new_marks():
            await writer.append([Frame(epoch, marks=marks, copied=True)])
    last = await writer.append([Frame(epoch, complete_from=cut)])
    await store.ping()  # It takes an anchor to every shard, which can then do without those frames.
    await log.drop_frames_before(cut)
    return last + 1


async def _is_idle_since(log: Log, offset: int) -> bool:
    """Even one record is a reason for a checkpoint, since it may be an erasure."""
    end = await log.end(Part.FRAMES)
    # A topic that has replaced a lost one may end before that offset.
    if not 0 <= end - offset <= _OWN_FRAMES:
        return False
    frames = [it async for page in log.read(Part.FRAMES, end, offset, False) for it in page]
    return all(it.form is Form.FACT for frame in frames for it in decode_frame(*frame).entries)


async def checkpoint_if_due(
    store: Store, log: Log, writer: Writer, holder: str, period_s: float
) -> bool:
    """With a period of 0 one is always due."""
    lead = partial(store.lead, _CHECKPOINT_DUTY, holder)
    if not await lead(_CHECKPOINT_LEASE_MS):
        return False
    await store.ping()
    began_ms = store.reading.store_ms
    (fact,) = await store.facts(0, [_CHECKPOINT_FACT])
    last = json.decode(fact.value, type=_LastCheckpoint) if fact.version else _LastCheckpoint()
    if period_s and began_ms - last.at_ms < max(period_s * 1000, _REST_FACTOR * last.took_ms):
        return False
    if period_s and await _is_idle_since(log, last.end):
        return False

    end = await _while_leading(checkpoint(store, log, writer), lead, _CHECKPOINT_LEASE_MS)
    if end is None:
        return False
    await store.ping()
    now_ms = store.reading.store_ms
    await store.set_fact(
        _CHECKPOINT_FACT, fact.version, json.encode(_LastCheckpoint(now_ms, now_ms - began_ms, end))
    )
    if not period_s:
        await lead(0)
    return True
