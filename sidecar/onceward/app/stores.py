"""Choosing the store, and what a sidecar does for it at each durability."""

import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

from onceward.core.policy import Policy
from onceward.errors import SetupError
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.protocol import Fact, Store
from onceward.store.writes import Encoder
from onceward.transport.message import Publisher

if TYPE_CHECKING:
    from onceward.app.folderstore import FolderStore
    from onceward.store.journal import JournalStore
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
    settings: Settings, store: Store, policy: Policy, alarm: Callable[[str, str], None]
) -> None:
    """Open a store from `make_store` as a sidecar, which also guards against its loss (R13)."""
    if settings.embedded:
        await store.open()
        await cast("FolderStore", store).adopt(policy.where)
        return
    from onceward.store.journal import Duties
    from onceward.store.journal.markers import read_markers, switch_error
    from onceward.store.journal.witness import open_witnessed
    from onceward.transport.kafka.journal import KafkaLog

    if settings.durability == "journal":
        cast("JournalStore", store).duties = Duties(
            policy,
            secrets.token_hex(8),
            settings.journal_checkpoint if "relay" in settings.roles else 0,
            lambda facts: _notarized(settings, facts),
            alarm=alarm,
        )
        await store.open()
        return
    witness = KafkaLog(settings)
    try:
        if settings.durability == "fsync":
            await open_witnessed(cast("RestorableRedis", store), witness, policy.where)
        elif (await read_markers(witness)).durability == "journal":
            raise switch_error("journal")
        else:
            await store.open()
    finally:
        await witness.close()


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
