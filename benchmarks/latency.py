"""From an event's send to its receipt's arrival, with the instant provider."""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack

import httpx2

from benchmarks.trial import Rig, Trial, event

SAMPLES = 200
REST_S = 0.02
TICKS = 400
TICK_S = 0.01


async def measure(rig: Rig, names: Sequence[str]) -> dict:
    """The bare loop is always there, since the others are told by how far they are above it."""
    ours = [name for name in ("declared", "onceward") if name in names]
    samples = {name: defaultdict(list) for name in ("bare", *ours)}
    async with AsyncExitStack() as stack:
        trials = {name: await stack.enter_async_context(rig.trial(name)) for name in samples}
        for trial in trials.values():
            await trial.warm_up()
        client = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False))
        for _ in range(rig.scaled(SAMPLES)):
            for name, trial in trials.items():
                samples[name]["unloaded"].append(await _one_event(trial))
            for name in ours:
                samples[name]["http"].append(await _one_request(trials[name], client))
        for name in ours:
            full_per_s = (await trials[name].run(trials[name].size))["per_s"]
            samples[name]["half_load"] = await _paced(
                trials[name], full_per_s / 2, rig.scaled(TICKS)
            )
        for trial in trials.values():
            trial.check()
    return {
        name: {case: _summary(seconds) for case, seconds in cases.items()}
        for name, cases in samples.items()
    }


async def _one_event(trial: Trial) -> float:
    await asyncio.sleep(REST_S)
    events = [event(it) for it in trial.orders(1)]
    began = time.perf_counter()
    await trial.send(events)
    await trial.answered()
    return trial.receipts[-1][0] - began


async def _one_request(trial: Trial, client: httpx2.AsyncClient) -> float:
    await asyncio.sleep(REST_S)
    body, headers = event(*trial.orders(1)), {"content-type": "application/cloudevents+json"}
    url, began = f"http://127.0.0.1:{trial.port}/v1/actions?wait=30", time.perf_counter()
    reply = await client.post(url, content=body, headers=headers, timeout=40)
    seconds = time.perf_counter() - began
    if reply.json().get("state") != "succeeded":
        raise RuntimeError(f"The action did not succeed: {reply.text}")
    await trial.answered()
    return seconds


async def _paced(trial: Trial, per_s: float, ticks: int) -> list[float]:
    """Timed from when each event was due, so that a sender that falls behind hides nothing."""
    groups = [trial.orders(max(1, round(per_s * TICK_S))) for _ in range(ticks)]
    batches = [[event(it) for it in group] for group in groups]
    began = time.perf_counter()
    for tick, batch in enumerate(batches):
        await asyncio.sleep(began + tick * TICK_S - time.perf_counter())
        await trial.send(batch)
    await trial.answered()
    due = {order: began + tick * TICK_S for tick, group in enumerate(groups) for order in group}
    return [at - due[order] for at, order, _ in trial.reports() if order in due]


def _summary(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"median_ms": cuts[49] * 1000, "p99_ms": cuts[98] * 1000, "samples": len(seconds)}
