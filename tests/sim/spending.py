"""Budgets, judged by the provider's ledger and its own times (R21)."""

import asyncio
from collections import defaultdict

from onceward.core import indexes
from onceward.errors import Unavailable
from onceward.store.records import unpack
from tests.sim.links import at_once

_SWEEPS = 3
"""A worker that has lost its lease can still reserve during a sweep. The next gives that back."""


def exceeded(ledger):
    """Each line has its `budgets`, as [name, amount, limit, per]."""
    spent = defaultdict(list)
    for line in ledger:
        for name, amount, limit, per_s in line.get("budgets", ()):
            spent[name].append((line["at"], amount))
            used = sum(it for at, it in spent[name] if per_s is None or at >= line["at"] - per_s)
            if used > limit:
                yield name, f"the provider applied {used} of {limit} by {line['at']:.3f}"


def balances(world):
    ids = [it.id for it in at_once(world.store.scan(indexes.BUDGETS, limit=100))]
    return [unpack(it).balance for it in at_once(world.store.load(ids))]


def strays(world):
    records = world.watch.records
    held = [(balance.name, id) for balance in balances(world) for id in balance.reserved]
    return [(name, id) for name, id in held if not (id in records and records[id].open_step)]


async def sweep_and_judge(world):
    """At rest, only open effects hold reservations, and the rest is what the provider has."""
    for _ in range(_SWEEPS):
        await world.rest()
        try:
            await (await world.command_line()).engine.budgets.sweep()
        except Unavailable:
            return
        if not strays(world):
            break
        await asyncio.sleep(0.1)
    for name, id in strays(world):
        world.violate("stray_reservation", name, f"{id} has no open effect")
    records = world.watch.records
    for balance in balances(world):
        lines = [it.get("budgets", ()) for it in world.provider.ledger]
        applied = sum(it[1] for each in lines for it in each if it[0] == balance.name)
        counted = balance.spent_within(balance.per_ms, world.now_ms()) + balance.reserved_amount()
        # What an operator gave up on counts as spent for good, whatever evidence comes later.
        in_doubt = any(it.open_step or it.state == "unverifiable" for it in records.values())
        is_exact = not (in_doubt or world.watch.has_retired())
        if balance.longest_ms > 10**9 and (counted < applied or (is_exact and counted > applied)):
            world.violate("false_balance", balance.name, f"it counts {counted}, not {applied}")
