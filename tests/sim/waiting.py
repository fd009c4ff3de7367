"""Who waits for whom, and that waiting costs nothing (R20)."""

import asyncio

from tests.sim.links import at_once
from tests.support.checker import OWNED

_SPELLS = 8
_BUSY_SPELLS = 5
"""A slow call or a dead pod's lease can still cause a write in the first few."""


def ahead_of(record, records):
    return [
        it
        for it in records.values()
        if it.ordered and it.scope == record.scope and it.stamp.turn < record.stamp.turn
        if not it.terminal
    ]


def predecessors(record, records):
    """The unfinished actions that it supersedes, also by way of others."""
    for how, id in record.links:
        if how == "supersedes" and (old := records.get(id)):
            yield from [] if old.terminal else [old]
            yield from predecessors(old, records)


def is_queued(record, records):
    """Whether it waits for an action that needs an operator.

    That is its repair, one that it supersedes, or one that is ahead in its scope.
    """
    if record.state == "quarantined":
        awaited = [records.get(it.repair_id) for it in record.quarantine.holds if it.owner]
    else:
        awaited = ahead_of(record, records) if record.ordered and not record.terminal else []
    if record.state == "pending" and record.wait:
        awaited += [it for it in predecessors(record, records) if it.steps]
    return any(it and (it.state in OWNED or is_queued(it, records)) for it in awaited)


def _awaits_a_person(record, records):
    if record.state == "quarantined":  # A check or a verifier is rightly asked again.
        return not any(it.by_check or it.repair or not it.owner for it in record.quarantine.holds)
    if record.state == "pending":
        return "operator paused" in record.reason or is_queued(record, records)
    return record.state in OWNED or record.state == "awaiting_approval"


async def stand_still(world):
    """With no faults, and nobody acting, the actions that wait must soon be left alone."""

    def stamps():
        records = world.watch.records
        left = [it for it in records.values() if not it.terminal]
        closed = world.journal and world.journal.server.problem
        if not closed and all(_awaits_a_person(it, records) for it in left):
            return [it and it.stamp for it in at_once(world.store.load([it.id for it in left]))]

    busy = 0
    for _ in range(_SPELLS):
        before = stamps()
        if before == []:
            return
        await asyncio.sleep(world.policy.lease_ms / 1000)
        after = stamps()
        if before and before == after:
            world.reach("waiting cost nothing")
            return
        busy += bool(before and after)
    if busy >= _BUSY_SPELLS:
        world.violate("busy_waiting", "the run", "actions are written although nothing changes")
