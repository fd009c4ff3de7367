"""The numbers that the rules work with."""

from zlib import crc32

from msgspec import Struct

MAX_STEPS = 100
MAX_CONTENT_BYTES = 2 * 1024 * 1024
"""Of an action's requests, results and remembered values. With its compensations and its events,
a record must fit in one record of the journal."""
MAX_TEXT_CHARS = 1000
MAX_MINOR_ENTRIES = 500
"""Past this many history entries, repeats (deliveries, failed lookups) are no longer written."""
MAX_ENTRIES_TO_REPLACE = 1000
"""Each version adds entries that must be kept, so past this many no new one is taken."""
MAX_DELAY_MS = 24 * 3600 * 1000


class Policy(Struct, frozen=True, kw_only=True):
    namespace: str
    where: str
    """This sidecar's name, for the history."""
    lease_ms: int = 15_000
    max_attempts: int = 10
    """Failed attempts in a row, with no effect applied between them."""
    backoff_ms: int = 1_000
    max_backoff_ms: int = 300_000
    reconcile_budget_ms: int = 3_600_000
    max_skew_ms: int = 1_000
    release_ttl_ms: int = 60_000
    retention_ms: int = 7 * 24 * 3600 * 1000
    shortest_retention_ms: int = 0
    forgotten_ms: int = 0
    """Under that shorter retention, actions that ended up to this time may have been deleted."""

    def remembers_from_ms(self, now_ms: int) -> int:
        """No action that ended at this time or later has been deleted."""
        under_shorter_ms = min(self.forgotten_ms, now_ms - self.shortest_retention_ms)
        return max(now_ms - self.retention_ms, under_shorter_ms)

    def backoff(self, action_id: str, tries: int) -> int:
        """Doubles with each try. The jitter comes from the id, which keeps the rules pure."""
        ceiling = min(self.max_backoff_ms, self.backoff_ms << min(max(tries - 1, 0), 30))
        return ceiling - ceiling * (crc32(f"{action_id}{tries}".encode()) % 1000) // 2000
