"""What is measured for every system: its speed, and its mistakes under faults."""

import asyncio
import time
from collections.abc import Sequence

import click

from benchmarks.lineup import PROVIDERS, SYSTEMS
from benchmarks.trial import Rig, event

FAULTY_ACTIONS = 600
LOST_REPLIES = 0.1
KILLS = 2
QUIET_S = 20
"""An order counts as lost once no receipt has come for this long. No peer waits longer to retry."""


async def throughput(rig: Rig, names: Sequence[str], providers: Sequence[str]) -> dict:
    """Each round runs every system, so that a slow spell of the machine falls on all alike."""
    runs = {
        provider: {name: [] for name in names if provider in SYSTEMS[name].providers}
        for provider in providers
    }
    for turn in range(rig.rounds):
        for provider, systems in runs.items():
            for name in reversed(systems) if turn % 2 else systems:
                async with rig.trial(name, provider=PROVIDERS[provider]) as trial:
                    await trial.warm_up()
                    run = await trial.run(trial.size)
                    trial.check()
                systems[name].append(run)
                click.echo(f"round {turn + 1}, {provider}, {name}: {run['per_s']:.0f}/s", err=True)
    return {provider: systems for provider, systems in runs.items() if systems}


async def faults(rig: Rig, names: Sequence[str]) -> dict:
    """Nothing here is timed, so the systems run side by side."""
    names = [name for name in names if "50ms" in SYSTEMS[name].providers]
    for name in names:
        rig.address(name)
    found = await asyncio.gather(*[_under_faults(rig, name) for name in names])
    return dict(zip(names, found, strict=True))


async def _under_faults(rig: Rig, name: str) -> dict[str, int]:
    async with rig.trial(name, provider=PROVIDERS["50ms"], lease=3, backoff=0.05) as trial:
        trial.env |= {"BENCH_TIMEOUT_S": 3, "BENCH_LOST_REPLIES": LOST_REPLIES}
        for life in range(KILLS + 1):
            trial.start()
            share = trial.orders(rig.scaled(FAULTY_ACTIONS // (KILLS + 1)))
            for first in range(0, len(share), 20):
                group = share[first : first + 20]
                await trial.send([event(it) for it in group])
                await trial.until(lambda it=group[0]: it in trial.charges(), "a charge", 0.01)
            if life < KILLS:
                trial.kill()  # The last group is charged or about to be, and has no reply yet.

        heard, heard_at = 0, time.monotonic()
        while time.monotonic() - heard_at < QUIET_S:
            await asyncio.sleep(0.5)
            if len(trial.receipts) > heard:
                heard, heard_at = len(trial.receipts), time.monotonic()
        charges, reports = trial.charges(), trial.reports()
        wrong = {it for _, it, state in reports if (state == "succeeded") != (it in charges)}
        return {
            "actions": len(trial.expected),
            "duplicates": charges.total() - len(charges),
            "losses": len(set(trial.expected) - {order for _, order, _ in reports}),
            "false_reports": len(wrong),
        }
