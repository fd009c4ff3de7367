"""What a rule works on: a copy of one record, the time, the policy, and what a change causes."""

from typing import Any, Literal, cast
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from onceward.core.history import Entry, pack_entry
from onceward.core.record import Fence, Record, Step
from onceward.core.states import TRANSITIONS, State
from onceward.errors import BadInput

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
    """The numbers that the rules work with."""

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


class LeaseLost(Exception):
    """The worker's lease ran out or was revoked (R7)."""


class FactsChanged(Exception):
    """An incident changed between reading it and the commit that relied on it (R12)."""


class RulesChanged(Exception):
    """A deploy changed how an event is named between naming it and the commit (R16)."""


class ForbiddenMove(AssertionError):
    """A rule tried a move that the transition table does not have. This is a bug."""


def clip(text: str) -> str:
    return text if len(text) <= MAX_TEXT_CHARS else text[: MAX_TEXT_CHARS - 1] + "…"


class _NoRecord:
    """What `Change.record` is until it is set. A property would cost a call at every use."""

    def __get__(self, change: "Change", owner: object) -> Record:
        raise BadInput("not_found", f"there is no action {change.id}")


class Change:
    """Rules are functions of a change and an input. They do no I/O, and may be run again."""

    record = cast(Record, _NoRecord())
    """The copy, for a rule that needs the action to exist."""

    # Class attributes are the defaults, so that the usual change sets few of them.
    lease: Literal["keep", "take", "drop"] = "keep"
    retire: Literal["no", "tombstone", "delete"] = "no"
    needs_lease = False
    not_after_ms = 0
    facts: tuple[tuple[str, int], ...] = ()
    intake = False
    announced: tuple[tuple[Record, str], ...] = ()
    """(the record at that moment, alarm or ""): one outbox event each."""
    children: tuple["Change", ...] = ()

    lease_lapsed = False
    """Input: the store has already refused this change for want of a live lease."""
    facts_changed = False
    """Input: the store has already refused this change because a fact is not as it was read."""

    def __init__(self, id: str, before: Record | None, now_ms: int, policy: Policy) -> None:
        self.id = id
        self.before = before
        self.now_ms = now_ms
        self.policy = policy
        self.entries: list[Entry] = []
        self.after: Record | None = None
        """A rule that creates the record sets both this and `record`."""
        if before:
            self.after = self.record = replace(before)

    @property
    def dirty(self) -> bool:
        if self.before is not None and self.before.tombstone:
            return False
        if self.entries or self.lease != "keep" or self.retire != "no":
            return True
        return self.after != self.before

    def require_lease(self, fence: Fence) -> Record:
        record = self.after
        if record is None or record.fence != fence or self.lease_lapsed or self.lease != "keep":
            raise LeaseLost
        self.needs_lease = True
        return record

    def require_facts(self, facts: tuple[tuple[str, int], ...]) -> None:
        if facts and self.facts_changed:
            raise FactsChanged
        self.facts += facts

    def note(self, what: str, who: str = "", /, **detail: Any) -> None:
        entry = Entry(self.now_ms, what, who, self.policy.where, detail)
        record = self.record
        record.history += pack_entry(entry)
        record.entries += 1
        self.entries.append(entry)

    def note_repeat(self, what: str, who: str = "", /, **detail: Any) -> None:
        """Note something that can happen without end, while the history has room."""
        if self.record.entries < MAX_MINOR_ENTRIES:
            self.note(what, who, **detail)

    def move(self, state: State, reason: str = "", who: str = "", **detail: Any) -> None:
        record = self.record
        reason = reason and clip(reason)
        if state is not record.state:
            if state not in TRANSITIONS.get(record.state, ()):
                raise ForbiddenMove(f"{record.state} -> {state}")
            record.state, record.since_ms = state, self.now_ms
            if reason:
                detail["reason"] = reason
            self.note(str(state), who, **detail)
        record.reason = reason

    def park(self, state: State, due_ms: int | None, reason: str = "", who: str = "") -> None:
        """Give up the lease, and wait in a state until a time or until something happens."""
        self.move(state, reason, who)
        record = self.record
        lapse_ms = 0 if state is State.UNKNOWN else lapses_at(record)
        record.due_ms = lapse_ms if lapse_ms and (due_ms is None or lapse_ms < due_ms) else due_ms
        record.wait = None
        self.drop_lease()

    def drop_lease(self) -> None:
        self.lease, self.record.unfinished_reads = "drop", 0

    def put(self, step: Step) -> None:
        record = self.record
        for place, stored in enumerate(steps := record.steps):
            if stored.name == step.name:
                record.steps = (*steps[:place], step, *steps[place + 1 :])
                return
        record.steps += (step,)

    def link(self, relation: str, action_id: str) -> None:
        if (relation, action_id) not in self.record.links:
            self.record.links += ((relation, action_id),)

    def announce(self, alarm: str = "") -> None:
        self.announced += ((replace(self.record), alarm),)

    def alarm(self, code: str, reason: str, **detail: Any) -> None:
        if code in self.record.alarms:
            self.note_repeat("alarm", code=code, reason=clip(reason), **detail)
            return
        self.note("alarm", code=code, reason=clip(reason), **detail)
        self.record.alarms += (code,)
        self.announce(code)


def due_at(record: Record) -> int | None:
    """When a worker may claim it. The store's promotion of an ordered action does not touch the
    record, so waiting for a turn is never written into `due_ms`, where it would outlast the wait.
    """
    if record.stamp.waiting and not record.terminal:
        return lapses_at(record) or None
    return record.due_ms


def lapses_at(record: Record) -> int:
    """When the action, or an approval that it has not used, expires. 0 for never."""
    if record.stop or not (record.expires_ms or record.approvals):
        return 0
    times = [approval.expires_ms for approval in record.approvals if not approval.step]
    return min(filter(None, [record.expires_ms, *times]), default=0)
