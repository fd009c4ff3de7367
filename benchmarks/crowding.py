"""Throughput beside a crowd of other actions, and beside ten times as many."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

from benchmarks.footprint import count_in
from benchmarks.trial import Rig, Trial, event
from tests.support.sidecars import ROOT

CROWD = 4000
ACTIONS = 4000
GATED = "shop.order.gated"


async def measure(rig: Rig) -> dict:
    return {kind: await _compare(rig, kind) for kind in _FILLS}


async def _compare(rig: Rig, kind: str) -> dict:
    runs = {"few": [], "many": []}
    rounds = 2 * rig.rounds - 1  # They are short, and a tenth is little beside the noise.
    # The runs add stored actions to both sides, so the factor of ten holds at the middle round.
    added = rounds * ACTIONS // 2 if kind == "stored" else 0
    async with AsyncExitStack() as stack:
        trials = {}
        for name, size in (
            ("many", rig.scaled(10 * CROWD + 9 * added)),
            ("few", rig.scaled(CROWD)),
        ):
            # A held action is reviewed at once. With this backoff, its next review falls after
            # the runs, which so measure the size of the store and not the work of reviews.
            trial = await stack.enter_async_context(rig.trial("onceward", backoff=300))
            await trial.warm_up()
            await _FILLS[kind](trial, size)
            trials[name] = trial
        for turn in range(rounds):
            for name in sorted(trials, reverse=bool(turn % 2)):
                runs[name].append(await trials[name].run(rig.scaled(ACTIONS)))
        for trial in trials.values():
            trial.check()
    return runs


async def _finish(trial: Trial, size: int) -> None:
    await trial.run(size)


async def _schedule(trial: Trial, size: int) -> None:
    orders = trial.orders(size, expected=False)
    await trial.send([event(it, notbefore="2100-01-01T00:00:00Z") for it in orders])
    await trial.until(lambda: count_in(trial, "pending") == size, "scheduling")


async def _quarantine(trial: Trial, size: int) -> None:
    report = ["incident", "open", "stock", "count", "--by", "bench", "--why", "a benchmark"]
    command = [sys.executable, "-m", "onceward", *report]
    subprocess.run(command, env=trial.environment(), cwd=ROOT, check=True, capture_output=True)
    await trial.send([event(it, type=GATED) for it in trial.orders(size, expected=False)])
    await trial.until(lambda: count_in(trial, "quarantined", GATED) == size, "quarantining")
    for _ in range(600):  # Until the first reviews are over.
        before = trial.cpu_s()[0]
        await asyncio.sleep(0.3)
        if trial.cpu_s()[0] - before < 0.03:
            break


_FILLS = {"stored": _finish, "scheduled": _schedule, "quarantined": _quarantine}
