"""The production store: Redis or Valkey, alone, under Sentinel, or as a Cluster."""

from onceward.store.redis.store import RedisStore

__all__ = ["RedisStore"]
