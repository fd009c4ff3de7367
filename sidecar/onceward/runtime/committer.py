"""Group commit: every change that is ready shares one store call and one durability wait.

Nothing writes a record directly. A caller submits a rule, which is a pure function that changes a
copy of one record, and is told when that is durable. The committer gathers the rules that wait for
one shard, applies each action's rules in order, and sends all the results to the store in one call.
Whatever is submitted during that call forms the next batch, so batches grow with the load.

To save a read, the rules first run on a guess. For an action that this process has leased, the
guess is the record as it last wrote it. For any other action the guess is that it is new. Each
write names the version that it was based on, so the store refuses a wrong guess, and returns the
real record. The rules then run again on that. A rule that changes nothing sends no write that could
be refused, so its answer counts only if it ran on a record that was just read.

While most actions turn out not to be new, as when a topic is replayed, a batch is read first, which
costs less than a refused write. Each write is also guarded by the pinned facts, such as the key
rules. If one has changed, the committer reads it and runs the rules again.

A rule may be submitted under a name that is not its action's id: the action has a former name, or
the name is an alias. A round begins by moving each such rule to its action.

Every sidecar writes a budget's balance. One that loses that race steps aside for a random time, in
which more of its rules gather. So a larger fleet makes larger batches, and not more failed writes.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from itertools import islice
from typing import Any, TypeVar
from zlib import crc32

from msgspec import Struct

from onceward.core.change import Change, LeaseLost, Policy
from onceward.core.record import Record
from onceward.core.rules import admission
from onceward.core.rules.budgets import OnBalance
from onceward.errors import BadInput, OncewardError, StoreFull, Unavailable
from onceward.runtime.clock import Clock
from onceward.runtime.keyrules import KeyRules
from onceward.runtime.paging import resolve
from onceward.runtime.pinned import Pinned
from onceward.runtime.telemetry import Observers, log
from onceward.store.protocol import Outcome, Store, Stored, Verdict, Write, shard_of
from onceward.store.records import Encoder, Unreadable, unpack

T = TypeVar("T")
Rule = Callable[[Change], T]
Committed = asyncio.Future[tuple[T, Record]]
"""Resolves, once durable, to what the rule returned and the record afterwards."""

MAX_BATCH = 256
MAX_BATCH_BYTES = 8 * 1024 * 1024
_MAX_ROUNDS = 100
_LARGE_BATCH = 8
_RETRY_FOR_S = 3600
_FIRST_ASIDE_S, _LONGEST_ASIDE_S = 0.02, 0.16
_NO_CHANGE: Any = None
_CONSTRAINTS = (Verdict.TERMINAL, Verdict.SECOND_RECEIPT, Verdict.SECOND_RELEASE)


class Job:
    """A rule on its way to a commit. A subclass says what follows, which saves it a future."""

    candidates: Sequence[str] = ()
    """If the store has any of these ids, the rule applies to the first of those instead."""
    value: Any = None
    """What the rule returned."""
    error: Exception | None = None
    """What the rule raised, or why it could not be committed."""

    def rule(self, change: Change, /) -> Any:
        raise NotImplementedError

    def last_rule(self, change: Change) -> None:
        """Runs after all the rules that share a write of a new action. It must not raise."""

    def settle(self, record: Record) -> None:
        """Called once. Unless there is an `error`, this is the record as it is stored."""
        raise NotImplementedError


class _Awaited(Job):
    def __init__(self, rule: Rule[Any], future: Committed[Any], candidates: Sequence[str]) -> None:
        self.rule = rule  # type: ignore[method-assign]
        self._future, self.candidates = future, candidates

    def settle(self, record: Record) -> None:
        future = self._future
        if future.done():
            return
        if self.error:
            future.set_exception(self.error)
            future.exception()  # Whoever submitted it may have been cancelled since.
        else:
            future.set_result((self.value, record))


class _Evidence(Job):
    def __init__(self, rule: Rule[None], committer: "Committer", action_id: str) -> None:
        self.rule = rule  # type: ignore[method-assign]
        self._committer, self._id = committer, action_id

    def settle(self, record: Record) -> None:
        if isinstance(self.error, Unavailable):
            self._committer.spawn(self._keep_trying())

    async def _keep_trying(self) -> None:
        loop = asyncio.get_running_loop()
        until = loop.time() + _RETRY_FOR_S
        while loop.time() < until:
            await asyncio.sleep(1)
            try:
                await self._committer.submit(self._id, self.rule)
            except Unavailable:
                continue
            except LeaseLost:
                pass  # The next lease finds out where it stands.
            except OncewardError:
                break
            return
        log.error("evidence could not be stored", action=self._id)


class _Pending(Struct):
    """The rules that wait for one action, and the best guess at its record."""

    id: str
    jobs: list[Job]
    base: Record | None = None
    just_read: bool = False
    """The base was just read from the store, and so is more than a guess."""
    dangling: bool = False
    """The base is an alias whose action is gone. It is deleted before the rules run."""
    refusal: Verdict | None = None
    after_full: bool = False
    """The store had no room for an action before it, which it must not overtake."""
    rounds: int = 0
    change: Change = _NO_CHANGE
    writes: bool = False
    refuses: bool = False
    """One of its rules raised `BadInput`."""
    pinned: tuple[tuple[str, int], ...] = ()
    """The versions of the pinned facts under which the change was decided."""

    @property
    def at_alias(self) -> bool:
        return bool(self.base and self.base.alias_of and self.jobs)

    def fail(self, error: Exception) -> None:
        for job in self.jobs:
            job.error = error
        self.finish(None)

    def finish(self, record: Any) -> None:
        """The record is None only after an error, or where a rule accepts that there is none."""
        jobs, self.jobs = self.jobs, []
        for job in jobs:
            job.settle(record)


class Committer:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        pinned: Pinned,
        key_rules: KeyRules,
        encoder: Encoder,
        observer: Observers,
    ) -> None:
        self._store = store
        self._clock = clock
        self._pinned = pinned
        self._key_rules = key_rules
        self._encoder = encoder
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, dict[str, _Pending]] = {}
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._aside: dict[str, _Pending] = {}
        self._reads_first = False
        self.is_failing = False
        """The latest commit got no answer."""
        self.leased: dict[str, Record] = {}
        """The latest known record of each action that a worker of this process holds."""

    def submit(self, action_id: str, rule: Rule[T], candidates: Sequence[str] = ()) -> Committed[T]:
        future: Committed[T] = asyncio.Future(loop=self._loop)
        self.post(action_id, _Awaited(rule, future, candidates))
        return future

    def submit_until_stored(self, action_id: str, rule: Rule[None]) -> None:
        """Commit evidence in the background, through an outage. The rule may be applied twice."""
        self.post(action_id, _Evidence(rule, self, action_id))

    def post(self, action_id: str, job: Job) -> _Pending:
        """Rules for one action apply in the order posted, whether or not anyone waits."""
        queue = self._aside if action_id in self._aside else self._queue_for(action_id)
        if pending := queue.get(action_id):
            pending.jobs.append(job)
            pending.just_read = False
        else:
            pending = queue[action_id] = _Pending(action_id, [job])
        return pending

    def _queue_for(self, action_id: str) -> dict[str, _Pending]:
        shards = self._store.shards
        shard = shard_of(action_id, shards) if shards > 1 else 0
        queue = self._waiting.get(shard)
        if queue is None:
            queue = self._waiting[shard] = {}
            self.spawn(self._flush(shard, queue))
        return queue

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(list(self._tasks))

    def abort(self) -> None:
        for task in self._tasks:
            task.cancel()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # It serves every action, so its logs must not carry the trace of the one that started it.
        task = self._loop.create_task(work, context=contextvars.Context())
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)

    async def _flush(self, shard: int, queue: dict[str, _Pending]) -> None:
        batch: list[_Pending] = []
        try:
            while queue:
                batch = [queue.pop(id) for id in list(islice(queue, MAX_BATCH))]
                again = await self._round(shard, batch, queue)
                _requeue(again, queue)
                for pending in again:
                    # The first of every two rounds only finds out what the balance is.
                    if pending.base and pending.base.balance and pending.rounds % 2 == 0:
                        self._aside[pending.id] = queue.pop(pending.id)
                        self.spawn(self._come_back(pending))
        except BaseException as error:
            del self._waiting[shard]
            self.is_failing = True
            # Those behind fail too, or they would overtake in their scope's order.
            cause = error if isinstance(error, Exception) else Unavailable("the sidecar stopped")
            for pending in (*batch, *queue.values()):
                pending.fail(cause)
            if not isinstance(error, Exception):
                raise
        else:
            del self._waiting[shard]

    async def _come_back(self, pending: _Pending) -> None:
        seed = f"{self._key_rules.policy.where} {self._loop.time()}"
        longest_s = min(_FIRST_ASIDE_S * 2 ** (pending.rounds // 2 - 1), _LONGEST_ASIDE_S)
        try:
            await asyncio.sleep(longest_s * (crc32(seed.encode()) % 1000) / 1000)
        except asyncio.CancelledError:
            pending.fail(Unavailable("the sidecar stopped"))
            raise
        finally:
            del self._aside[pending.id]
        pending.base, pending.just_read = None, False
        self._queue_for(pending.id)[pending.id] = pending

    async def _round(
        self, shard: int, batch: list[_Pending], queued_after: dict[str, _Pending]
    ) -> list[_Pending]:
        """Make one commit, and return what needs another."""
        named = {it.id: it for it in batch for job in it.jobs if job.candidates}
        if named := named | {it.id: it for it in batch if it.base and it.at_alias}:
            await self._resolve(list(named.values()))
        assumed_new = [
            it for it in batch if not (it.rounds or it.just_read or it.id in self.leased)
        ]
        is_large = len(assumed_new) >= _LARGE_BATCH
        if is_large and self._reads_first:
            assumed_new = await self._read(assumed_new, batch, queued_after)
        # An answer that writes nothing has no guard, so it needs a real read.
        self._evaluate(batch)
        if needs_read := [it for it in batch if not (it.writes or it.just_read)]:
            self._evaluate(await self._read(needs_read, batch, queued_after))
        # Nor has a refusal, which may rest on a retention that has changed since.
        if refused := [it for it in batch if it.refuses]:
            await self._pinned.refresh()
            self._evaluate([it for it in refused if it.pinned != self._pinned.versions])
        again = await self._write(shard, batch, queued_after)
        if is_large:
            known = sum([it.base is not None for it in assumed_new])
            self._reads_first = 2 * known > len(assumed_new)
        return again

    async def _resolve(self, batch: list[_Pending]) -> None:
        """Move each rule to the first action that its names lead to."""
        ids = [id for it in batch for job in it.jobs for id in (*job.candidates, it.id)]
        actions, read = await resolve(self._store, ids, MAX_BATCH_BYTES)
        for pending in batch:
            jobs, pending.jobs = pending.jobs, []
            for job in jobs:
                id = next(filter(None, map(actions.get, (*job.candidates, pending.id))), pending.id)
                job.candidates = ()
                if id == pending.id:
                    pending.jobs.append(job)
                elif (moved := self.post(id, job)).jobs[0] is job and id in read:
                    self._learn(moved, read[id], None)
            if pending.id in read:
                self._learn(pending, read[pending.id], None)
                pending.dangling = pending.at_alias

    async def _read(
        self, wanted: list[_Pending], batch: list[_Pending], queued_after: dict[str, _Pending]
    ) -> list[_Pending]:
        """Returns those that fit. From the first that does not, the batch goes back in line."""
        read = size = 0
        while read < len(wanted) and size < MAX_BATCH_BYTES:
            for stored in await self._store.load([it.id for it in wanted[read:]], True):
                self._learn(wanted[read], stored, None)
                size += sum(map(len, stored.parts.values())) if stored else 0
                read += 1
        if read < len(wanted):
            cut = [it.id for it in batch].index(wanted[read].id)
            _requeue(batch[cut:], queued_after)
            del batch[cut:]
        return wanted[:read]

    async def _write(
        self, shard: int, batch: list[_Pending], queued_after: dict[str, _Pending]
    ) -> list[_Pending]:
        writing, later, size = [], [], 0
        for pending in batch:
            change = pending.change
            if pending.base and pending.at_alias and not pending.dangling:
                later.append(pending)
            elif not pending.writes:
                pending.finish(change.after)
            elif pending.after_full and change.intake:
                pending.fail(_full())
            elif size > MAX_BATCH_BYTES:
                later.append(pending)
            else:
                record = change.record
                size += 2 * (len(record.payload) + len(record.result))
                writing.append(pending)
        writing, writes = self._encode(writing)
        for pending, write in zip(writing, writes, strict=True):
            write.facts += pending.pinned
        if not writing:
            return later
        outcomes = await self._store.commit(shard, writes)
        self.is_failing = False
        verdicts = [outcome.verdict for outcome in outcomes]
        if Verdict.FACT_CHANGED in verdicts:
            await self._pinned.refresh()
        if Verdict.FULL in verdicts:
            for pending in (*later, *queued_after.values()):
                pending.after_full = True
        stored, again = [], []
        for pending, write, outcome in zip(writing, writes, outcomes, strict=True):
            if outcome.verdict is Verdict.OK and not pending.dangling:
                record = pending.change.record
                record.stamp, record.parts = outcome.stamp, write.parts
                stored.append(pending)
            elif self._runs_again(pending, outcome):
                again.append(pending)
        self._report(stored)
        return again + later

    def _report(self, stored: list[_Pending]) -> None:
        """Each stage goes over the whole batch, so that its code stays in the processor's cache."""
        changes = [it.change for it in stored if it.change.record.is_action]
        for change in changes:
            self._remember(change.record)
        self._observer.all_committed(changes)
        for pending in stored:
            pending.finish(pending.change.record)

    def _encode(self, batch: list[_Pending]) -> tuple[list[_Pending], list[Write]]:
        """A change that cannot be written fails alone, and not with all that share its commit."""
        try:
            return batch, self._encoder.writes_of([it.change for it in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].fail(error)
                return [], []
        parts = [self._encode([pending]) for pending in batch]
        return [it for kept, _ in parts for it in kept], [it for _, made in parts for it in made]

    def _evaluate(self, batch: list[_Pending]) -> None:
        now_ms, policy, pinned = self._clock.now_ms(), self._key_rules.policy, self._pinned.versions
        concealed: dict[str, tuple[str, ...]] = {}
        for pending in batch:
            pending.pinned = pinned
            pending.change = self._apply_rules(pending, now_ms, policy)
        for pending in batch:
            change = pending.change
            if change.before is None:
                for job in pending.jobs:
                    if job.error is None:
                        job.last_rule(change)
            pending.writes = change.dirty
            if pending.writes:
                record = change.record
                if record.type not in concealed:
                    concealed[record.type] = self._key_rules.concealed(record.handler_type)
                if parts := concealed[record.type]:
                    admission.conceal(change, parts)

    def _apply_rules(self, pending: _Pending, now_ms: int, policy: Policy) -> Change:
        """Apply the rules in order. If one raises, begin again without it."""
        base, held = pending.base, self.leased.get(pending.id)
        if held and not pending.just_read and (base is None or _newer(held, base)):
            base, pending.refusal = held, None
        pending.refuses = False
        for job in pending.jobs:
            job.error = None
            if base and base.balance and not isinstance(job.rule, OnBalance):
                job.error = BadInput("not_found", f"there is no action {pending.id}")
                pending.refuses = True
        jobs = () if base and base.alias_of else pending.jobs
        while True:
            change = Change(pending.id, base, now_ms, policy)
            if pending.refusal:
                change.lease_lapsed = pending.refusal is Verdict.NO_LEASE
                change.facts_changed = pending.refusal is Verdict.FACT_CHANGED
            for job in jobs:
                if job.error is None:
                    try:
                        job.value = job.rule(change)
                    except Exception as error:
                        job.error = error
                        pending.refuses |= isinstance(error, BadInput)
                        break
            else:
                break
        if pending.dangling:
            change.retire = "delete"
        return change

    def _runs_again(self, pending: _Pending, outcome: Outcome) -> bool:
        """Take a verdict that has not stored the rules' change."""
        verdict = outcome.verdict
        if verdict is Verdict.OK:  # It deleted a dangling alias.
            self._learn(pending, None, None)
            return True
        if verdict is Verdict.FULL:
            pending.fail(_full())
        # Every tombstone has the first version's stamp, so a stale write can match it.
        elif verdict in _CONSTRAINTS and not (outcome.current and outcome.current.tombstone):
            self._observer.refused_write(pending.id, verdict.value)
            pending.fail(OncewardError(f"the store refused to change {pending.id}: {verdict}"))
        elif pending.rounds >= _MAX_ROUNDS:
            pending.fail(Unavailable(f"the store kept refusing to change {pending.id}: {verdict}"))
        else:
            pending.rounds += 1
            outdated = verdict is Verdict.FACT_CHANGED and pending.pinned != self._pinned.versions
            self._learn(pending, outcome.current, None if outdated else verdict)
            return True
        return False

    def _learn(self, pending: _Pending, stored: Stored | None, refusal: Verdict | None) -> None:
        pending.just_read, pending.refusal, pending.dangling = True, refusal, False
        try:
            pending.base = unpack(stored) if stored else None
        except Unreadable as error:
            self._observer.alarm("unreadable_record", str(error))
            pending.fail(error)
            pending.base = None
        if pending.base:
            self._remember(pending.base)

    def _remember(self, record: Record) -> None:
        held = self.leased.get(record.id)
        if held and _newer(record, held):
            self.leased[record.id] = record


def _newer(one: Record, other: Record) -> bool:
    mine, theirs = one.stamp, other.stamp
    return (mine.epoch, mine.version) > (theirs.epoch, theirs.version)


def _requeue(again: list[_Pending], queue: dict[str, _Pending]) -> None:
    """Put these in front, each followed by the rules that came for its action meanwhile."""
    if again:
        for pending in again:
            if newer := queue.pop(pending.id, None):
                pending.jobs += newer.jobs
                pending.just_read = False
        rest = dict(queue)
        queue.clear()
        queue.update({pending.id: pending for pending in again} | rest)


def _full() -> StoreFull:
    return StoreFull("the store is out of memory; give Redis more, or shorten `retention`")
