"""Moving a namespace to another durability or another store, with all that it holds.

The markers in Kafka say which store a namespace has, so they decide a move too.

1. A marker begins it. From then on no sidecar starts, and one under `journal` commits nothing.
2. The source is fenced, which stops processes that are running or frozen. So are its relays.
3. For a move to `journal`, the source is written to the journal and compared with it. A marker then
   makes the journal the source, so that the same Redis can be emptied.
4. The target is filled as by a recovery, under a new identity and fenced, and is compared.
5. A marker ends the move, and the target is opened. The source stays fenced.

A run that finds a move unfinished begins it again with a marker of its own. Each marker names the
one before it, so of two runs at once only the later can end the move.
"""

import asyncio
import secrets
from collections import Counter
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal, cast

from msgspec.structs import replace
from pydantic import SecretStr

from onceward.app.backend import policy_of, require_kafka
from onceward.app.folder import was_used
from onceward.app.folderstore import MovingFolder
from onceward.app.migration import let_sends_end
from onceward.app.stores import (
    check_marks,
    make_redis,
    make_store,
    make_vault,
    notarized,
    seal,
    seal_with_log,
)
from onceward.errors import SetupError, Unavailable
from onceward.settings.model import Settings
from onceward.store.journal import Duties, copies
from onceward.store.journal.fold import Fold, folded
from onceward.store.journal.frames import Frame, Marker, Move, new_tag
from onceward.store.journal.markers import (
    Markers,
    append_frame,
    append_marker,
    read_markers,
    require_frame,
)
from onceward.store.journal.protocols import Anchor, Log, Part, Restorable, Tip
from onceward.store.journal.recovery import append_cut, fill
from onceward.store.journal.store import HORIZON_S
from onceward.store.journal.witness import refuse_loss
from onceward.store.redis.restorable import RestorableRedis
from onceward.store.sealed.store import SealedStore
from onceward.store.shared import ENCRYPTION, FORMAT, no_key, not_migrated
from onceward.transport.kafka import ensure_topics
from onceward.transport.kafka.journal import KafkaLog

_OVERTAKEN = "Another process has written a marker for this namespace meanwhile. Run this again."


class Mover:
    def __init__(
        self,
        settings: Settings,
        to: Literal["fsync", "journal"],
        source: SecretStr | Path | None,
        report: copies.Report,
    ) -> None:
        """`settings` name the target. Without a `source`, that is the same Redis."""
        if settings.embedded or settings.redis is None:
            raise SetupError(
                "The settings name the target, so pass --redis and --kafka. An embedded folder is "
                "the source, with --from-dir and without --embedded."
            )
        require_kafka(settings)
        self._settings = settings = settings.model_copy(update={"durability": to})
        self._to, self._report, self._stack = to, report, AsyncExitStack()
        self._origin = None if source == settings.redis else source
        self._vault = make_vault(settings)
        self._target = self._redis(settings)
        self._log: Log = KafkaLog(settings)
        self._stack.push_async_callback(self._log.close)
        self._filled = cast(Restorable, self._target)
        if self._vault:
            sealed = seal_with_log(self._target, self._log, self._vault)
            self._filled, self._log = cast(Restorable, sealed), sealed.log

    def _redis(self, settings: Settings) -> RestorableRedis:
        made = make_redis(settings, moving=True)
        self._stack.push_async_callback(made.close)
        return made

    def _sealed(self, store: RestorableRedis | MovingFolder) -> SealedStore | None:
        return seal(store, self._vault) if self._vault else None

    async def run(self) -> Counter[str] | None:
        """Returns how many of each kind were moved, or None if nothing was left to move."""
        async with self._stack:
            topics = self._settings.topics
            there = await self._target.inspect()
            await ensure_topics(self._settings, [topics.outbox, topics.journal])
            markers = await read_markers(self._log, moving=True)
            if markers.format < FORMAT:
                raise not_migrated("The namespace")
            counts = None
            if move := await self._plan(markers, there.identity, there.used):
                counts = await self._move(markers, move)
            await self._open_target()
            return counts

    async def _plan(self, markers: Markers, there: str, used: bool) -> Move | None:
        """Check both sides, and change nothing."""
        begun = markers.unfinished
        journaled = not begun.source if begun else markers.durability == "journal"
        if not (begun or self._origin) and journaled == (self._to == "journal"):
            if not (markers.all or used):
                raise SetupError(
                    "This Redis holds no store to move. Check --redis and --namespace."
                )
            return None
        identity = await self._open_source(markers, journaled)
        moved_to = await self._source.moved_to()
        arrived = moved_to == markers.identity == there and markers.durability == self._to
        if arrived and not begun:
            return None
        target = begun.target if begun else secrets.token_hex(8)
        if moved_to not in ("", target):
            raise SetupError("The source has already been moved. Check --redis and --kafka.")
        own = (begun and begun.source) or markers.identity
        if not (identity or journaled):
            raise SetupError("The source holds no store to move. Check it, and --namespace.")
        if own and identity not in ((own, target, "") if journaled else (own,)):
            raise SetupError(
                "The source is not the store that Kafka knows for this namespace, and two stores "
                "cannot be merged. Check the source, --kafka and --namespace. If they are right, "
                'see "If a sidecar started before the move" in docs/migrate.md.'
            )
        if used and self._origin and there != target:
            raise SetupError(
                "The target already holds a store of this namespace, and two stores cannot be "
                "merged. Choose a Redis or a database that has none."
            )
        await self._follow_encryption(markers, journaled)
        left = self._source.address if isinstance(self._source, RestorableRedis) else ""
        left = "" if left == self._target.address else left
        return Move(source="" if journaled else identity, target=target, left=left)

    async def _open_source(self, markers: Markers, journaled: bool) -> str:
        """Returns its identity."""
        self._source: RestorableRedis | MovingFolder
        if isinstance(self._origin, Path):
            if not was_used(self._origin):
                raise SetupError(f"{self._origin} holds no store; pass the sidecar's --data-dir")
            own = {"embedded": True, "data_dir": self._origin, "durability": "fsync"}
            self._source_settings = self._settings.model_copy(update=own)
            self._source = folder = MovingFolder(self._source_settings)
            self._stack.push_async_callback(folder.close)
            await folder.open()
            await folder.require_one_namespace()
            return folder.identity
        witnessed = markers.durability == "fsync"
        durability = "journal" if journaled else "fsync" if witnessed else "none"
        settings = self._source_settings = self._settings.model_copy(
            update={"redis": self._origin or self._settings.redis, "durability": durability}
        )
        self._source = redis = self._redis(settings)
        check_marks(settings, redis)
        found = await redis.inspect()
        if found.format < FORMAT:
            raise not_migrated("The source")
        if journaled and not markers.unfinished:
            await require_frame(self._log, found.anchor)
        elif not journaled and found.identity and not await self._has_left(redis, markers):
            refuse_loss(markers if witnessed else Markers([], 0), found)
            redis.adopt(found.identity, 0, Tip())
        return found.identity

    async def _has_left(self, redis: RestorableRedis, markers: Markers) -> bool:
        return not markers.unfinished and bool(await redis.moved_to())

    async def _follow_encryption(self, markers: Markers, journaled: bool) -> None:
        source, vault = self._source, self._vault
        peek = source.peek_facts if isinstance(source, RestorableRedis) else source.list_facts
        fact = (await peek(ENCRYPTION)).get(ENCRYPTION)
        if vault is None:
            if fact or markers.encrypted:
                raise no_key("The source")
            return
        if fact:
            vault.adopt(fact)
        if not (fact or (journaled and markers.encrypted)) or (vault.state and vault.state.plain):
            raise SetupError(
                "The source is not encrypted. Start a sidecar on it with this key first; or move "
                "it without the key, and then start the sidecars with it."
            )

    async def _move(self, markers: Markers, move: Move) -> Counter[str]:
        source, log = self._source, self._log
        self._last = markers.last_move_tag
        if move.source and not self._origin and self._to == "fsync":  # It is called off.
            await self._mark(move, ends=move.source)
            return Counter()
        if not markers.unfinished:
            await self._try_reading(move)
            await self._let_sends_end()
        self._report("fencing the source")
        epoch = await self._mark(move)
        await source.fence(move.target)
        if await source.moved_to() != move.target:
            raise Unavailable(_OVERTAKEN)
        if not move.source:
            await asyncio.sleep(1.05 * HORIZON_S)  # For the last writes of the old epoch.
            await log.fence_relays(max(it.shards for it in markers.all))
        else:
            relays = source if isinstance(source, MovingFolder) else log
            for shard, cursor in enumerate(await relays.fence_relays(source.shards)):
                await source.advance_outbox(shard, cursor or "")

        def reading(what: str) -> copies.Report:
            return lambda progress: self._report(f"reading the {what}: {progress}")

        def read_source() -> AbstractAsyncContextManager[Fold]:
            return copies.copy_of(source, self._sealed(source), reading("source"))

        if move.source and self._to == "journal":
            async with read_source() as copy:
                cut = await append_cut(log, epoch, Unavailable(_OVERTAKEN))
                await copies.journal(
                    copy, log, epoch, cut.offset, lambda it: self._report(f"journaling: {it}")
                )
        cut = await append_cut(log, epoch, Unavailable(_OVERTAKEN))
        from_journal = not move.source or self._to == "journal"

        def progress(done: int, total: int) -> None:
            reading("journal")(f"{100 * done // total}%")

        async with folded(log, cut.offset, progress) if from_journal else read_source() as fold:
            if move.source and from_journal:
                async with read_source() as copy:
                    copies.compare(copy, fold)
                move = replace(move, source="")
                await self._mark(move)
            await self._fill(fold, move.target, epoch, cut)
            target = self._target
            async with (  # The source is read again, since a restart of Redis upsets a walk.
                nullcontext(fold) if from_journal else read_source() as before,
                copies.copy_of(target, self._sealed(target), reading("target")) as after,
            ):
                self._report("comparing both sides")
                counts = copies.compare(before, after)
        await self._mark(replace(move, filled_in=epoch), ends=move.target)
        return counts

    async def _try_reading(self, move: Move) -> None:
        """A damaged record or journal is found while the sidecars can still go on."""
        source, log = self._source, self._log
        self._report("checking that the source can be read")
        if move.source:
            reading = copies.copy_of(source, self._sealed(source), lambda _: None)
        else:
            reading = folded(log, await append_frame(log, Frame(0)))
        async with reading:
            pass

    async def _let_sends_end(self) -> None:
        """A reply that comes after the fence cannot be stored, and leaves its effect open."""

        async def always() -> bool:
            return True

        self._report("letting the sends in flight end")
        settings = self._source_settings
        store, _ = make_store(settings, make_vault(settings))
        try:
            with suppress(Unavailable):
                await store.open()
                await let_sends_end(store, always, [], settings.shutdown_timeout)
        finally:
            await store.close()

    async def _fill(self, fold: Fold, identity: str, epoch: int, cut: Anchor) -> None:
        settings, target = self._settings, self._filled
        duties = Duties(policy_of(settings), "", encoder_under=partial(notarized, settings))
        self._report("emptying the target")
        await self._target.inspect()
        await target.clear(identity, epoch)
        stamped = epoch if self._to == "journal" else 0
        await fill(target, self._log, fold, duties, stamped, self._report, whole=True)
        await target.reopen(cut)
        self._target.adopt(identity, epoch, Tip())
        await self._target.fence(identity)  # It changes nothing, but waits for the disk.

    async def _mark(self, move: Move, ends: str = "") -> int:
        """`ends` is the identity of the store that the namespace then has. Returns the epoch."""
        marker = Marker(
            durability=self._to,
            identity=ends,
            shards=max(self._source.shards, self._target.shards),
            at_ms=self._target.reading.store_ms,
            by=policy_of(self._settings).where,
            why="it was moved" if ends else "it is being moved",
            encrypted=bool(self._vault),
            move=replace(move, tag=new_tag(), follows=self._last),
        )
        epoch = await append_marker(self._log, marker)
        markers = await read_markers(self._log, moving=True)
        if markers.moves[-1:] != [marker]:
            raise Unavailable(_OVERTAKEN)
        self._last = markers.last_move_tag
        return epoch

    async def _open_target(self) -> None:
        end = await self._log.end(Part.FRAMES)  # First, since a later move would need its frames.
        markers = await read_markers(self._log)
        if markers.moves:
            last = markers.moves[-1]
            journaled = last.durability == "journal"
            await self._target.settle(last, markers.all.index(last) + 1 if journaled else 0)
            if end and not journaled:  # No checkpoint would ever remove their payloads.
                await self._log.drop_frames_before(end)
