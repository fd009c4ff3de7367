"""What people are told about an action, and the actions that tell them. See `runtime.notifier`."""

from typing import Any

from msgspec import Struct, json

from onceward.core.change import Change
from onceward.core.identity import lane_name
from onceward.core.record import NOTICE, Record, Told
from onceward.core.states import State

MOST_SINGLE = 5
"""News of more actions than this becomes a digest."""
_MOST_LISTED = 100
Guard = tuple[tuple[str, int], ...]


def needs_of(record: Record) -> tuple[str, ...]:
    """Each is `KIND:WHICH`, so that a second request for approval differs from the first."""
    needs, state = [f"alarm:{code}" for code in record.alarms], record.state
    unknown = f"unknown:{sum([len(step.sends) for step in record.steps])}"
    is_rechecked = state is State.RECONCILING and record.told and unknown in record.told.needs
    holds = record.quarantine.holds if record.quarantine else ()
    if state is State.UNKNOWN or is_rechecked:
        needs.append(unknown)
    elif state is State.STALLED:
        needs.append(f"stalled:{record.attempts}")
    elif state is State.AWAITING_APPROVAL:
        needs += [f"{state}:{it.digest}" for it in record.approvals if not it.by]
    elif state is State.QUARANTINED and any(hold.owner for hold in holds):
        needs.append(f"{state}:")
    return tuple(needs)


def kinds(needs: tuple[str, ...]) -> list[str]:
    return sorted({need.partition(":")[0] for need in needs})


def is_untold(record: Record) -> bool:
    return needs_of(record) != (record.told.needs if record.told else ())


def collect(guard: Guard, round: int, change: Change) -> None:
    """An action that changes again in the same round waits for the next."""
    record = change.after
    if record and is_untold(record) and not (record.told and record.told.round == round):
        change.require_facts(guard)
        record.told = Told(round, needs_of(record), record.told.needs if record.told else ())


class News(Struct):
    """The payload of a notice. It holds ids and types, and no customer's content."""

    to: str
    round: int
    """The first that it covers. The notice's `dated_ms` is the latest."""
    first: list[dict[str, Any]] = []
    counts: dict[str, int] = {}
    """By `EVENT TYPE NEED...`."""

    def add(self, record: Record, told: Told, when: tuple[str, ...]) -> None:
        now, before = (
            tuple([need for need in needs if need.partition(":")[0] in when])
            for needs in (told.needs, told.before)
        )
        if set(now) - set(before) or (before and not now):
            event, needs = "needed" if now else "over", kinds(now or before)
            message = {"event": event, "id": record.id, "needs": needs}
            self.extend([message], {" ".join([event, record.type, *needs]): 1})

    def extend(self, first: list[dict[str, Any]], counts: dict[str, int]) -> None:
        self.first += first[: _MOST_LISTED - len(self.first)]
        for kind, count in counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + count

    def messages(self) -> list[dict[str, Any]]:
        if len(self.first) <= MOST_SINGLE:
            return self.first
        counts = []
        for kind, count in sorted(self.counts.items()):
            event, type, *needs = kind.split()
            counts.append({"event": event, "type": type, "needs": needs, "count": count})
        return [{"event": "digest", "counts": counts, "actions": self.first}]


def merge(guard: Guard, news: News, change: Change) -> bool:
    """Add the news to a notice that still waits behind another. True if that notice has it."""
    record = change.after
    if record is None:
        return False
    if record.dated_ms < news.round and record.stamp.waiting and not record.steps:
        change.require_facts(guard)
        merged = json.decode(record.payload, type=News)
        merged.extend(news.first, news.counts)
        record.payload, record.dated_ms = json.encode(merged), news.round
    return record.dated_ms >= news.round


def admit(guard: Guard, scope: str, news: News, change: Change) -> None:
    """One receiver's notices share a scope and are ordered, so "over" never comes first."""
    if change.after is None:
        change.require_facts(guard)
        change.after = change.record = Record(
            id=change.id,
            type=NOTICE,
            key="",
            scope=scope,
            lane=lane_name(NOTICE, news.to),
            ordered=True,
            payload=json.encode(news),
            dated_ms=news.round,
            created_ms=change.now_ms,
            since_ms=change.now_ms,
            due_ms=change.now_ms,
        )


def forget(change: Change) -> bool:
    """Delete a notice. True if it was never delivered."""
    record = change.after
    if record is None:
        return False
    change.retire, unsent = "delete", not record.terminal
    if unsent:
        record.state = State.EXPIRED
    return unsent
