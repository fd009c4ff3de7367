"""The embedded store: one SQLite file, or memory."""

from onceward.store.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
