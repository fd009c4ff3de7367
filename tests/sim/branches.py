"""The rare branches that a set of seeds must reach, or its silence would prove little."""

from onceward.core.states import TRANSITIONS

ENOUGH_SEEDS = 2000
"""A shorter run is not expected to reach them all."""


def _each(prefix, *names):
    return [f"{prefix}{name}" for name in names]


RARE_MOVES = {
    "awaiting_approval -> reconciling",
    "awaiting_approval -> superseded",
    "quarantined -> failed",
    "quarantined -> reconciling",
    "quarantined -> stalled",
    "reconciling -> expired",
    "reconciling -> superseded",
    "stalled -> reconciling",
    "stalled -> superseded",
    "unknown -> expired",
    "unknown -> failed",
    "unknown -> superseded",
}
"""Too rare for a short run. tests/schedules/test_transitions.py makes each of them."""

MOVES = [f"{source} -> {to}" for source, moves in TRANSITIONS.items() for to in moves]

BRANCHES = [
    *(move for move in MOVES if move not in RARE_MOVES),
    *_each("delivered: ", "duplicate", "stale", "conflict"),
    *_each("reply: ", "applied", "refused", "rejected", "ambiguous", "accepted"),
    *_each("callback: ", "applied", "not_applied", "rejected"),
    *_each("resolved: ", "applied", "not_applied", "recheck", "unverifiable"),
    *_each("postponed: ", "paused", "skew", "draining", "breaker", "limit"),
    *_each("waits for: ", "pause", "breaker", "limit", "change"),
    *_each("poll: ", "applied", "not_applied", "rejected", "accepted"),
    *_each("an odd answer: ", "lookup", "poll"),
    *_each("a repeat was found under ", "its name", "a former name", "another type"),
    *_each("held: ", "check", "incident"),
    *_each("verification: ", True, False),
    *_each("lookup: ", True, False),
    *_each("guard failed: ", "stale", "no_lease", "late", "fact_changed"),
    *_each("dead letter: ", "conflict", "too_old", "unauthorized", "refused"),
    *_each("retired: ", "tombstone", "delete"),
    *_each("sent for a ", "repair", "compensation"),
    *_each("commit ran ", "unanswered", "after its caller gave up"),
    *_each("claim ran ", "unanswered", "after its caller gave up"),
    "publish ran unanswered",
    *("lease_lost", "replaced", "remembered", "approved", "denied", "release_voided", "sent again"),
    *("store lost", "the store was lost while closed", "checkpoint"),
    "only the journal's tail was replayed",
    *_each("an ", "intent was lost with the store", "ending was lost with the store"),
    *_each("a stop ", "waits for its action", "for a deleted action"),
    *("retried", "two operators retried at once", "a retry found that its approval had lapsed"),
    *("a record was split", "a split record was restored", "a checkpoint copied a split record"),
    "the writer of a part died before it journaled",
    *("waiting cost nothing", "an action parked after its list was woken", "a waker died part way"),
    *("superseded in its own batch", "sent at the end of a chain of successors"),
    "an action was given an alias",
    "a batch was read first",
    *("an intent shared admission's commit", "an unconfirmed intent was taken back"),
    "a scope was braked",
    *("reserved", "over_budget", "postponed: budget"),
    "a suspect ran",
    "a reply came after its lease",
    "a lookup missed what was applied",
    *("a control was missing", "a lookup's lag raised an alarm"),
    "a hasty operator was refused",
    "the provider recognised a key",
]


def unreached(reached):
    return [branch for branch in BRANCHES if not reached[branch]]
