"""Choosing the store, and what a sidecar does for it at each durability."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from onceward.app.folder import was_used
from onceward.app.migration import let_sends_end
from onceward.core.change import Policy
from onceward.core.identity import KeyRule
from onceward.errors import SetupError
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.protocol import Fact, Store
from onceward.store.shared import FORMAT
from onceward.store.writes import Encoder
from onceward.transport.message import Publisher

if TYPE_CHECKING:
    from onceward.app.folderstore import FolderStore
    from onceward.store.journal import JournalStore
    from onceward.store.journal.markers import Markers
    from onceward.store.redis.restorable import RestorableRedis


def make_store(settings: Settings) -> Store:
    """It is not yet open. Missing settings never select the embedded store."""
    if settings.embedded:
        from onceward.app.folderstore import FolderStore

        return FolderStore(settings.data_dir, settings.namespace)
    redis = make_redis(settings)
    if settings.durability == "none":
        log.warning("durability is none: if Redis loses a write, an effect can be sent twice")
    if settings.durability != "journal":
        return redis
    if settings.kafka is None:
        raise SetupError("the journal is a Kafka topic: pass --kafka HOST:PORT")
    from onceward.store.journal import JournalStore
    from onceward.transport.kafka.journal import KafkaLog

    return JournalStore(redis, KafkaLog(settings))


def make_redis(settings: Settings) -> "RestorableRedis":
    if settings.redis is None:
        raise SetupError("no store is set: pass --redis URL, or --embedded to use no servers")
    from onceward.store.redis.restorable import RestorableRedis

    return RestorableRedis(settings, settings.namespace, durability=settings.durability)


async def open_to_serve(
    settings: Settings,
    store: Store,
    policy: Policy,
    alarm: Callable[[str, str], None],
    rules: Sequence[KeyRule],
) -> None:
    """Open a store from `make_store` as a sidecar, which also migrates it and checks for a loss."""
    if settings.embedded:
        await _migrate_folder(settings, rules)
        await store.open()
        await cast("FolderStore", store).adopt(policy.where)
        return
    from onceward.store.journal import Duties
    from onceward.store.journal.markers import read_markers, switch_error
    from onceward.store.journal.witness import open_witnessed
    from onceward.transport.kafka.journal import KafkaLog

    witness = KafkaLog(settings)
    try:
        markers = await read_markers(witness)
        if markers.durability == "journal" != settings.durability:
            raise switch_error("journal")
        redis = cast("RestorableRedis", store)
        if (markers if settings.durability == "journal" else await redis.inspect()).format < FORMAT:
            await _migrate_redis(settings, markers, rules)
        if settings.durability == "fsync":
            await open_witnessed(redis, witness, policy.where)
            return
    finally:
        await witness.close()
    if settings.durability == "journal":
        cast("JournalStore", store).duties = Duties(
            policy,
            secrets.token_hex(8),
            settings.journal_checkpoint if "relay" in settings.roles else 0,
            lambda facts: _notarized(settings, facts),
            alarm=alarm,
        )
    await store.open()


async def _migrate_folder(settings: Settings, rules: Sequence[KeyRule]) -> None:
    from onceward.app.folderstore import FolderStore

    if not was_used(settings.data_dir):
        return
    old = FolderStore(settings.data_dir, settings.namespace, oldest_format=1)
    try:
        await old.open()
        if await old.is_old():
            await let_sends_end(old, old.is_old, rules, settings.shutdown_timeout)
            log.info("migrating the store", progress="indexing its actions")
            await old.migrate()
    finally:
        await old.close()


async def _migrate_redis(settings: Settings, markers: "Markers", rules: Sequence[KeyRule]) -> None:
    """With a journal this only lets the sends end, and opening the store does the rest."""
    from onceward.store.journal.markers import Markers, require_own_store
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
            old.adopt(found.identity, found.epoch, oldest_format=1)
            await let_sends_end(old, is_old, rules, settings.shutdown_timeout)
        if not journaled:
            await old.migrate()
    finally:
        await old.close()


def _notarized(settings: Settings, facts: Mapping[str, Fact]) -> Encoder:
    from onceward.audit import notary

    own = notary.Notary(settings)
    if notary.FACT in facts:
        own.follow(facts[notary.FACT].value)
    return own


def make_publisher(settings: Settings, shard: int) -> Publisher:
    """The publisher to Kafka that goes with the store."""
    from onceward.transport.kafka import KafkaPublisher
    from onceward.transport.kafka.journal import MarkingPublisher

    kind = MarkingPublisher if settings.durability == "journal" else KafkaPublisher
    return kind(settings, shard)
