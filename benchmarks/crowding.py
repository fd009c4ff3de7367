"""What a crowd of other actions costs: in throughput, and while they only wait."""

import asyncio
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from benchmarks.footprint import count_in
from benchmarks.trial import Rig, Trial, event
from tests.support.sidecars import ROOT

CROWD = 4000
ACTIONS = 4000
GATED = "shop.order.gated"
WAITING = 20_000
WATCH_S = 30


async def measure(rig: Rig) -> dict:
    return {kind: await _compare(rig, kind) for kind in _FILLS}


async def waiting(rig: Rig) -> dict:
    fills = {"paused": _pause, "quarantined": _quarantine}
    return {kind: await _watch(rig, fill) for kind, fill in fills.items()}


async def _watch(rig: Rig, fill: Callable[[Trial, int], Awaitable[None]]) -> dict:
    async with rig.trial("onceward") as trial:
        await trial.warm_up()
        await fill(trial, rig.scaled(WAITING))
        cpu_s, writes = sum(trial.cpu_s()), _record_writes(trial)
        await asyncio.sleep(WATCH_S)
        trial.check()
        return {
            "core_share": (sum(trial.cpu_s()) - cpu_s) / WATCH_S,
            "writes": _record_writes(trial) - writes,
        }


def _record_writes(trial: Trial) -> int:
    """Every commit and claim that changes a record does so with MSET."""
    return trial.redis.call("INFO", "commandstats")["cmdstat_mset"]["calls"]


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
            trial = await stack.enter_async_context(rig.trial("onceward"))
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


async def _pause(trial: Trial, size: int) -> None:
    _command(trial, "pause", "--all")
    await trial.send([event(it) for it in trial.orders(size, expected=False)])
    await _all_wait(trial, size)


async def _quarantine(trial: Trial, size: int) -> None:
    _command(trial, "incident", "open", "stock", "count")
    await trial.send([event(it, type=GATED) for it in trial.orders(size, expected=False)])
    await _all_wait(trial, size)


def _command(trial: Trial, *words: str) -> None:
    command = [sys.executable, "-m", "onceward", *words, "--by", "bench", "--why", "a benchmark"]
    subprocess.run(command, env=trial.environment(), cwd=ROOT, check=True, capture_output=True)


async def _all_wait(trial: Trial, size: int) -> None:
    prefix = f"ow:{trial.namespace}:{{u0}}"
    waiting = f"{prefix}:index:waiting"
    await trial.until(lambda: trial.redis.call("ZCARD", waiting) == size, "holding its actions")
    await trial.until(lambda: not trial.redis.call("XLEN", f"{prefix}:outbox"), "an empty outbox")


_FILLS = {"stored": _finish, "scheduled": _schedule, "quarantined": _quarantine}
