"""Choosing the store, and what a sidecar does for it at each durability."""

import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from onceward.app.folder import was_used
from onceward.app.migration import let_sends_end
from onceward.core.change import Policy
from onceward.core.identity import KeyRule
from onceward.errors import SetupError
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.protocol import Fact, Rewritable, Store
from onceward.store.records import Encoder
from onceward.store.shared import FORMAT, no_key
from onceward.transport.message import Publisher

if TYPE_CHECKING:
    from onceward.app.folderstore import FolderStore
    from onceward.store.journal import JournalStore
    from onceward.store.journal.markers import Markers
    from onceward.store.journal.protocols import Log
    from onceward.store.redis.restorable import RestorableRedis
    from onceward.store.sealed.restorable import SealedRestorable
    from onceward.store.sealed.store import SealedStore
    from onceward.store.sealed.vault import Vault


class Serving(NamedTuple):
    """What a store's migration and recovery need of the sidecar."""

    policy: Policy
    alarm: Callable[[str, str], None]
    rules: Sequence[KeyRule]


Opener = Callable[[Serving], Awaitable[None]]
"""A sidecar's way to open a store, which also migrates it and checks for a loss."""


def make_vault(settings: Settings) -> "Vault | None":
    if settings.data_key_file is None:
        return None
    from onceward.store.sealed.vault import Vault

    return Vault(settings.data_key_file, settings.namespace)


def make_store(settings: Settings, vault: "Vault | None") -> tuple[Store, Opener]:
    """It is not yet open. Missing settings never select the embedded store."""
    if settings.embedded:
        from onceward.app.folderstore import FolderStore

        folder = FolderStore(settings)
        sealed = seal(folder, vault) if vault else None
        return sealed or folder, partial(_open_folder, settings, folder, sealed)
    redis = make_redis(settings)
    if settings.durability == "none":
        log.warning("durability is none: if Redis loses a write, an effect can be sent twice")
    if settings.durability != "journal":
        sealed = seal(redis, vault) if vault else None
        return sealed or redis, partial(_open_redis, settings, redis, sealed)
    if settings.kafka is None:
        raise SetupError("the journal is a Kafka topic: pass --kafka HOST:PORT")
    from onceward.store.journal import JournalStore
    from onceward.transport.kafka.journal import KafkaLog

    both = seal_with_log(redis, KafkaLog(settings), vault) if vault else None
    journaled = JournalStore(both, both.log) if both else JournalStore(redis, KafkaLog(settings))
    return journaled, partial(_open_journal, settings, journaled, both)


def seal(store: Store, vault: "Vault") -> "SealedStore":
    from onceward.store.sealed.store import SealedStore

    return SealedStore(cast(Rewritable, store), vault)


def seal_with_log(redis: "RestorableRedis", log: "Log", vault: "Vault") -> "SealedRestorable":
    from onceward.store.sealed.restorable import SealedRestorable

    return SealedRestorable(redis, log, vault)


def make_redis(settings: Settings, *, moving: bool = False) -> "RestorableRedis":
    if settings.redis is None:
        raise SetupError("no store is set: pass --redis URL, or --embedded to use no servers")
    from onceward.store.redis.restorable import RestorableRedis

    durability, has_key = settings.durability, settings.data_key_file is not None
    return RestorableRedis(
        settings, settings.namespace, durability=durability, has_key=has_key, moving=moving
    )


def check_marks(settings: Settings, store: "RestorableRedis") -> None:
    from onceward.transport.kafka.cursors import read_cursor

    if settings.durability == "fsync":
        store.check_marks(partial(read_cursor, settings))


async def _open_folder(
    settings: Settings, store: "FolderStore", sealed: "SealedStore | None", serving: Serving
) -> None:
    from onceward.app.folderstore import FolderStore

    if was_used(settings.data_dir):
        old = FolderStore(settings, oldest_format=1)
        try:
            await old.open()
            if await old.is_old():
                await let_sends_end(old, old.is_old, serving.rules, settings.shutdown_timeout)
                log.info("migrating the store", progress="indexing its actions")
                await old.migrate()
        finally:
            await old.close()
    await store.open()
    await store.adopt(serving.policy.where)
    if sealed:
        from onceward.app.encryption import open_encrypted

        await open_encrypted(settings, sealed, serving.rules, was_encrypted=False)


async def _open_redis(
    settings: Settings, store: "RestorableRedis", sealed: "SealedStore | None", serving: Serving
) -> None:
    from onceward.store.journal.markers import read_markers, switch_error
    from onceward.store.journal.witness import open_witnessed, witness_encryption
    from onceward.transport.kafka.journal import KafkaLog

    witness = KafkaLog(settings)
    try:
        markers = await read_markers(witness)
        if markers.durability == "journal":
            raise switch_error("journal")
        if markers.encrypted and not sealed:
            raise no_key("The store")
        if (await store.inspect()).format < FORMAT:
            await _migrate_redis(settings, markers, serving.rules)
        if settings.durability == "fsync":
            check_marks(settings, store)
            await open_witnessed(store, witness, serving.policy.where)
        else:
            await store.open()
        if sealed:
            from onceward.app.encryption import open_encrypted

            await open_encrypted(settings, sealed, serving.rules, was_encrypted=markers.encrypted)
            if settings.durability == "fsync" and not markers.encrypted:
                await witness_encryption(store, witness, serving.policy.where)
    finally:
        await witness.close()


async def _open_journal(
    settings: Settings, store: "JournalStore", sealed: "SealedRestorable | None", serving: Serving
) -> None:
    from onceward.store.journal import Duties
    from onceward.store.journal.markers import read_markers
    from onceward.transport.kafka.journal import KafkaLog

    journal = KafkaLog(settings)
    try:
        markers = await read_markers(journal)
    finally:
        await journal.close()
    if markers.format < FORMAT:
        await _migrate_redis(settings, markers, serving.rules)
    elif sealed:
        from onceward.app.encryption import before_recovery

        await before_recovery(settings, sealed, markers, serving.rules)
    store.duties = Duties(
        serving.policy,
        secrets.token_hex(8),
        settings.journal_checkpoint if "relay" in settings.roles else 0,
        partial(notarized, settings),
        alarm=serving.alarm,
        ping_s=1,
    )
    await store.open()
    if sealed:
        from onceward.app.encryption import after_recovery

        await after_recovery(sealed, store)


async def _migrate_redis(settings: Settings, markers: "Markers", rules: Sequence[KeyRule]) -> None:
    """With a journal this only lets the sends end, and opening the store does the rest."""
    from onceward.store.journal.markers import Markers, require_own_store
    from onceward.store.journal.protocols import Tip
    from onceward.store.journal.witness import refuse_loss

    async def is_old() -> bool:
        return (await old.inspect()).format < FORMAT

    old, journaled = make_redis(settings), settings.durability == "journal"
    try:
        found = await old.inspect()
        if journaled:
            require_own_store(markers, found)
        else:
            refuse_loss(markers if settings.durability == "fsync" else Markers([], 0), found)
        if not found.problem:
            old.adopt(found.identity, found.epoch, Tip(), oldest_format=1)
            await let_sends_end(old, is_old, rules, settings.shutdown_timeout)
        if not journaled:
            await old.migrate()
    finally:
        await old.close()


def notarized(settings: Settings, facts: Mapping[str, Fact]) -> Encoder:
    from onceward.audit import notary

    own = notary.Notary(settings)
    if notary.FACT in facts:
        own.follow(facts[notary.FACT].value)
    return own


def make_publisher(settings: Settings, shard: int, vault: "Vault | None") -> Publisher:
    """The publisher to Kafka that goes with the store."""
    from onceward.transport.kafka import KafkaPublisher
    from onceward.transport.kafka.cursors import CopyingPublisher
    from onceward.transport.kafka.journal import MarkingPublisher

    if settings.durability == "fsync":
        return CopyingPublisher(settings, shard)
    if settings.durability != "journal":
        return KafkaPublisher(settings, shard)
    return MarkingPublisher(settings, shard, vault.seal_frame if vault else bytes)
