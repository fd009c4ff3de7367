"""`--durability journal`: a store that may forget, made durable by a log that does not."""

from onceward.store.journal.frames import published_mark
from onceward.store.journal.recovery import Duties
from onceward.store.journal.store import JournalStore

__all__ = ["Duties", "JournalStore", "published_mark"]
