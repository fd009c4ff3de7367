"""Choosing the store."""

from onceward.errors import SetupError
from onceward.runtime.telemetry import log
from onceward.settings.model import Settings
from onceward.store.protocol import Store

STORE_FILE = "store.sqlite"


def make_store(settings: Settings) -> Store:
    """It is not yet open. Missing settings never select the embedded store."""
    if settings.embedded:
        from onceward.store.sqlite import SqliteStore

        return SqliteStore(settings.data_dir / STORE_FILE)
    if settings.redis is None:
        raise SetupError("no store is set: pass --redis URL, or --embedded to use no servers")
    from onceward.store.redis import RedisStore

    if settings.durability == "none":
        log.warning("durability is none: if Redis loses a write, an effect can be sent twice")
    if settings.durability == "journal":
        raise SetupError("this build has no journal; use --durability fsync")
    return RedisStore(settings, settings.namespace, durability=settings.durability)
