"""What a crowd of other actions costs: stored, scheduled, paused or held ones."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.footprint import IDLE_S, count_in, drained, weight
from benchmarks.trial import Rig, Trial, event
from tests.support.sidecars import ROOT

CROWD = 40_000
ACTIONS = 4000
GATED = "shop.order.gated"


async def crowding(rig: Rig) -> dict:
    figures = {}
    for kind in ("stored", "scheduled"):
        async with rig.trial("onceward") as trial:
            await trial.warm_up()
            size = rig.scaled(CROWD)
            if kind == "stored":
                await trial.run(size)
            else:
                orders = trial.orders(size, expected=False)
                await trial.send([event(it, notbefore="2100-01-01T00:00:00Z") for it in orders])
                await trial.until(lambda n=size, it=trial: count_in(it, "pending") == n, kind)
            figures[kind] = {"actions": size, "runs": await _beside_a_new_sidecar(trial)}
            trial.check()
    return figures


async def held(rig: Rig) -> dict:
    """The whole life of actions that an incident holds, under the default settings."""
    async with rig.trial("onceward") as trial:
        figures = {"actions": (size := rig.scaled(CROWD)), "phases": {}}
        await trial.warm_up()
        _command(trial, "incident", "open", "stock", "count")
        orders = await _let_wait(trial, figures, GATED)
        figures["runs"] = await _beside_a_new_sidecar(trial)

        # The verifier fails for as long as this file exists, and adds a line each time.
        (failures := trial.ledger.with_name("failures")).touch()
        with _phase(trial, figures, "failing") as phase:
            _command(trial, "incident", "close", "stock", "count")
            await trial.until(lambda: failures.stat().st_size >= size, "its verifications")
            phase["count"] = failures.stat().st_size
        with _phase(trial, figures, "release"):
            failures.unlink()
            await _finish(trial, orders)
        trial.check()
        return figures | {"peak_mb": trial.peak_mb()}


async def paused(rig: Rig) -> dict:
    async with rig.trial("onceward") as trial:
        figures = {"actions": rig.scaled(CROWD), "phases": {}}
        await trial.warm_up()
        _command(trial, "pause", "--all")
        orders = await _let_wait(trial, figures, "shop.order.charge")
        with _phase(trial, figures, "release"):
            _command(trial, "resume", "--all")
            await _finish(trial, orders)
        trial.check()
        return figures | {"peak_mb": trial.peak_mb()}


async def _let_wait(trial: Trial, figures: dict, type: str) -> list[str]:
    """Send the crowd, which cannot go on, and watch it until every duty has come round."""
    size, before = figures["actions"], weight(trial)
    orders = trial.orders(size, expected=False)
    events = [event(it, type=type) for it in orders]
    waiting = f"{trial.prefix}:index:waiting"
    with _phase(trial, figures, "intake"):
        await trial.send(events)
        await trial.until(lambda: trial.redis.call("ZCARD", waiting) == size, "holding its actions")
        await drained(trial)
    figures["bytes"] = (weight(trial) - before) / size
    writes = _record_writes(trial)
    with _phase(trial, figures, "wait"):
        await asyncio.sleep(trial.rig.shortened(IDLE_S))
    figures["writes"] = _record_writes(trial) - writes
    return orders


async def _finish(trial: Trial, orders: list[str]) -> None:
    trial.expected += orders
    await trial.answered()


@contextmanager
def _phase(trial: Trial, figures: dict, name: str) -> Iterator[dict]:
    phase = figures["phases"][name] = {"count": figures["actions"]}
    before, began = trial.cpu_s(), time.perf_counter()
    yield phase
    phase["seconds"] = time.perf_counter() - began
    phase |= trial.cpu_since(before, phase["count"])


def _record_writes(trial: Trial) -> int:
    """Every commit and claim that changes a record does so with MSET."""
    return trial.redis.call("INFO", "commandstats")["cmdstat_mset"]["calls"]


async def _beside_a_new_sidecar(crowded: Trial) -> dict:
    rig, runs = crowded.rig, {"crowded": [], "new": []}
    async with rig.trial("onceward") as new:
        await new.warm_up()
        await new.run(rig.scaled(ACTIONS))  # The other has had more than a warm-up, too.
        pairs = [("crowded", crowded), ("new", new)]
        for turn in range(2 * rig.rounds - 1):  # They are short, and the difference is small.
            for name, trial in reversed(pairs) if turn % 2 else pairs:
                runs[name].append(await trial.run(rig.scaled(ACTIONS)))
        new.check()
    return runs


def _command(trial: Trial, *words: str) -> None:
    command = [sys.executable, "-m", "onceward", *words, "--by", "bench", "--why", "a benchmark"]
    subprocess.run(command, env=trial.environment(), cwd=ROOT, check=True, capture_output=True)
