"""Rate and concurrency limits, inside a transaction that the caller holds."""

import sqlite3
from collections.abc import Sequence

from onceward.store.protocol import Limit
from onceward.store.shared import PERMIT_HINT_MS


def take_permit(
    db: sqlite3.Connection, holder: str, limits: Sequence[Limit], hold_ms: int, now_us: int
) -> int:
    now_ms = now_us // 1000
    db.execute("DELETE FROM rates WHERE next_us <= ?", (now_us,))
    db.execute("DELETE FROM permits WHERE until_ms <= ?", (now_ms,))
    wait_ms = 0
    rates = []
    for limit in limits:
        if limit.interval_us:
            found = db.execute("SELECT next_us FROM rates WHERE name = ?", (limit.name,)).fetchone()
            next_us = found[0] if found else now_us
            early_us = next_us - now_us - (limit.burst - 1) * limit.interval_us
            wait_ms = max(wait_ms, -(-early_us // 1000))
            rates.append((limit.name, next_us + limit.interval_us))
        if limit.concurrency:
            held, first_lapse_ms = db.execute(
                "SELECT count(*), min(until_ms) FROM permits WHERE name = ? AND holder != ?",
                (limit.name, holder),
            ).fetchone()
            if held >= limit.concurrency:
                wait_ms = max(wait_ms, min(first_lapse_ms - now_ms, PERMIT_HINT_MS))
    if not wait_ms:
        db.executemany("REPLACE INTO rates VALUES (?, ?)", rates)
        db.executemany(
            "REPLACE INTO permits VALUES (?, ?, ?)",
            [(limit.name, holder, now_ms + hold_ms) for limit in limits if limit.concurrency],
        )
    return wait_ms
