"""The store of embedded mode, whose folder keeps to one store and one namespace (R13, R16).

A store cannot tell that it is whole, so two files beside it do. `store.id` names it before anything
is sent, and the outbox's cursor says how far it had come. A store that is missing, is another one
or is behind that cursor has forgotten sends, and stays closed until a person accepts the loss.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import msgspec
from msgspec import msgpack

from onceward.app.folder import IDENTITY_FILE, OUTBOX_FILE, STORE_FILE, size_of, was_used
from onceward.core import indexes
from onceward.core.identity import action_id
from onceward.core.states import State
from onceward.errors import BadInput, SetupError, StoreLost
from onceward.runtime.keyrules import described_types
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.protocol import Fact, OutboxEvent
from onceward.store.records import Unreadable, unpack
from onceward.store.shared import ENCRYPTION, FORMAT, NAMESPACES, moved
from onceward.store.sqlite import SqliteStore, schema
from onceward.transport.linefile import LineFile, with_lock
from onceward.transport.outboxfile import FilePublisher, published_in

FENCE = "moved"
"""The table by which `onceward migrate` marks a store that it has left."""
_SAMPLE = 100


class _Identity(msgspec.Struct):
    """A line of `store.id`. The last one counts, and the others tell of accepted losses."""

    identity: str
    at_ms: int
    by: str
    why: str


class FolderStore(SqliteStore):
    moving = False

    def __init__(self, settings: Settings, oldest_format: int = FORMAT) -> None:
        folder = settings.data_dir
        super().__init__(folder / STORE_FILE)
        self.oldest_format = oldest_format
        self.has_key = settings.data_key_file is not None
        self._folder = folder.absolute()
        self._namespace = settings.namespace
        self._outbox = FilePublisher(folder / OUTBOX_FILE)

    async def open(self) -> None:
        """Raises `StoreLost`, or `SetupError` for another namespace than the folder's."""
        if loss := await self._open_unless_lost():
            await self.close()
            raise StoreLost(
                f"{self._folder} has lost its store: {loss}. Nothing is sent, since an action that "
                f"it forgot could be sent twice. Stop every sidecar. Then put the latest "
                f"{STORE_FILE} back, with its -wal file if it has one; or check recent actions at "
                "their providers and run `onceward reopen --embedded --accept-loss`."
            )
        if await self.moved_to() and not self.moving:
            await self.close()
            raise moved(f"The store in {self._folder}")
        await self._namespaces()

    async def moved_to(self) -> str:
        """The identity of the store that takes its place, if it is fenced."""
        with self._transaction() as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (FENCE,)).fetchone():
                return ""
            return str(db.execute(f"SELECT target FROM {FENCE}").fetchone()[0])

    async def is_old(self) -> bool:
        with self._transaction() as db:
            return schema.format_of(db) < FORMAT

    async def migrate(self) -> None:
        await asyncio.to_thread(schema.migrate, self._folder / STORE_FILE)

    async def adopt(self, by: str) -> None:
        """Tie the folder to this open store and namespace. A sidecar does so before it sends."""
        await self.set_fact(NAMESPACES, 0, msgspec.json.encode(await self._namespaces()))
        await self._namespaces()  # Another sidecar may have been first.
        await self._record_identity(by, "")

    async def accept_loss(self, by: str, check_key: Callable[[Fact], None] | None) -> str:
        """Go on with whatever is left, and return what the loss was."""
        self.oldest_format = 1  # Only a sidecar migrates, and none does so with a lost store.
        loss = await self._open_unless_lost() if was_used(self._folder) else ""
        if not loss:
            raise BadInput("refused", "no loss of this store is known, so there is none to accept")
        await super().open()
        (state,) = await self.facts(0, [ENCRYPTION])
        if state.version and check_key:
            check_key(state)
        await self._record_identity(by, loss)
        await self._outbox.forget_cursor()
        return loss

    async def _open_unless_lost(self) -> str:
        # The witnesses first, since a store exists before they name it.
        cursor, named = self._outbox.cursor(), await self._named_identity()
        if was_used(self._folder) and not size_of(self._folder / STORE_FILE):
            return f"{STORE_FILE} is missing or empty"  # To open it would delete its -wal file.
        if not was_used(self._folder):
            log.info("starting a new store", data_dir=str(self._folder))
        await super().open()
        if named and named != self.identity:
            return f"{STORE_FILE} is another store than {IDENTITY_FILE} names"
        if cursor and not self.has_reached(cursor):
            return f"{STORE_FILE} does not know of events that are in {OUTBOX_FILE}"
        return ""

    async def _named_identity(self) -> str:
        path = self._folder / IDENTITY_FILE
        return await with_lock(path, _last_identity) if size_of(path) else ""

    async def _record_identity(self, by: str, loss: str) -> None:
        def work(file: LineFile) -> None:
            if loss or not file.size:
                line = _Identity(self.identity, time.time_ns() // 1_000_000, by, loss)
                file.append([msgspec.json.encode(line)])

        await with_lock(self._folder / IDENTITY_FILE, work)

    async def _namespaces(self) -> list[str]:
        """Those that the folder serves, of which ours must be one."""
        (fact,) = await self.facts(0, [NAMESPACES])
        if fact.version:
            names = msgspec.json.decode(fact.value, type=list[str])
        else:
            names = await self._namespaces_in_use()
        if self._namespace not in names:
            own = f"the namespace {names[0]}" if names else "another namespace"
            raise SetupError(
                f"{self._folder} belongs to {own}, not to {self._namespace}. The namespace is part "
                "of every action's identity, so each would be sent again. Pass --namespace "
                f"{names[0] if names else 'as before'}."
            )
        return names

    async def _namespaces_in_use(self) -> list[str]:
        """Events name their namespace. An action that has published none can only confirm one."""

        def sources(file: LineFile) -> set[str]:
            return {it.source.removeprefix("/onceward/") for _, it in published_in(file)}

        path = self._folder / OUTBOX_FILE
        names = await with_lock(path, sources) if size_of(path) else set()
        fits = await self._fitting_ids()
        if any(fits) or not (fits or names):
            names.add(self._namespace)
        return sorted(names)

    async def _fitting_ids(self) -> list[bool]:
        """For some actions of each type and state, whether our namespace gives them their id."""
        fits = []
        for type in [it.rule.type for it in await described_types(self)]:
            for state in State:
                page = await self.scan(indexes.by_state(state, type), limit=_SAMPLE)
                for stored in filter(None, await self.load([it.id for it in page])):
                    with suppress(Unreadable):
                        it = unpack(stored)
                        if it.key and it.kind == "action":
                            fits.append(it.id == action_id(self._namespace, type, it.scope, it.key))
        return fits


def _last_identity(file: LineFile) -> str:
    identity = ""
    for _, line in file.lines(0):
        with suppress(msgspec.DecodeError):  # Such as a blank line from an editor.
            identity = msgspec.json.decode(line, type=_Identity).identity
    return identity


class MovingFolder(FolderStore):
    """The folder as the source of `onceward migrate`."""

    moving = True

    async def fence(self, target: str) -> None:
        """Triggers also stop the processes that have the file open. `target` is hex digits."""
        with self._transaction(write=True) as db:
            db.execute(f"CREATE TABLE IF NOT EXISTS {FENCE} AS SELECT '{target}' AS target")
            for table in ("actions", "facts", "duties"):
                for change in ("INSERT", "UPDATE", "DELETE"):
                    db.execute(
                        f"CREATE TRIGGER IF NOT EXISTS {FENCE}_{table}_{change} BEFORE {change} ON "
                        f"{table} BEGIN SELECT RAISE(ABORT, 'onceward migrate moved it'); END"
                    )

    async def require_one_namespace(self) -> None:
        if len(names := await self._namespaces()) > 1:
            raise SetupError(
                f"The folder holds the namespaces {names}, which cannot be told apart."
            )

    async def fence_relays(self, shards: int) -> list[str | None]:
        return [await self._outbox.open()]

    async def held_events(self) -> AsyncIterator[list[OutboxEvent]]:
        query, after = "SELECT seq, events FROM outbox WHERE seq > ? ORDER BY seq LIMIT 1", 0
        while True:
            with self._transaction() as db:
                if not (row := db.execute(query, (after,)).fetchone()):
                    return
            after = row[0]
            yield msgpack.decode(row[1], type=list[OutboxEvent])
