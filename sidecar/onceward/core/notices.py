"""What people are told about an action, and the actions that tell them. See `runtime.notifier`."""

from collections import Counter
from typing import Any

from onceward.core.change import Change
from onceward.core.record import NOTICE, Record, Told
from onceward.core.states import State

MOST_SINGLE = 5
"""A round with more actions than this for one receiver becomes a digest."""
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


def admit(guard: Guard, scope: str, lane: str, payload: bytes, change: Change) -> None:
    """One receiver's notices share a scope and are ordered, so "over" never comes first."""
    if change.after is None:
        change.require_facts(guard)
        change.after = change.record = Record(
            id=change.id,
            type=NOTICE,
            key="",
            scope=scope,
            lane=lane,
            ordered=True,
            payload=payload,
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


class News:
    """What one round has for one receiver. It holds ids and types, and no customer's content."""

    def __init__(self, when: tuple[str, ...]) -> None:
        self._when = when
        self._first: list[dict[str, Any]] = []
        self._counts: Counter[tuple[str, str, tuple[str, ...]]] = Counter()

    def add(self, record: Record, told: Told) -> None:
        now, before = (
            tuple([need for need in needs if need.partition(":")[0] in self._when])
            for needs in (told.needs, told.before)
        )
        if set(now) - set(before) or (before and not now):
            event, needs = "needed" if now else "over", kinds(now or before)
            self._counts[event, record.type, tuple(needs)] += 1
            if len(self._first) < _MOST_LISTED:
                self._first.append({"event": event, "id": record.id, "needs": needs})

    def messages(self) -> list[dict[str, Any]]:
        if len(self._first) <= MOST_SINGLE:
            return self._first
        counts = [
            {"event": event, "type": type, "needs": needs, "count": count}
            for (event, type, needs), count in sorted(self._counts.items())
        ]
        return [{"event": "digest", "counts": counts, "actions": self._first}]
