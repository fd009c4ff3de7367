"""Running many seeds."""

import gc
import multiprocessing
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from time import process_time

from tests.sim.scenario import Scenario

_CHUNK = 250


@dataclass
class Tally:
    seeds: int = 0
    actions: int = 0
    sends: int = 0
    virtual_s: float = 0
    cpu_s: float = 0
    reached: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    """(seed, its first violation)."""

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def run(seeds: range, having=()) -> Tally:
    tally, began = Tally(len(seeds)), process_time()
    # The collector's passes over a world that is still in use would take a fifth of the time.
    gc.disable()
    try:
        for seed in seeds:
            world = Scenario(seed, having)
            if violations := world.play():
                tally.failures.append((seed, violations[0]))
            tally.actions += len(world.watch.records)
            tally.sends += len(world.provider.sends)
            tally.virtual_s += world.loop.now
            tally.reached.update(world.reached)
            del world
            gc.collect(0)
    finally:
        gc.enable()
    tally.cpu_s = process_time() - began
    return tally


def run_in_chunks(seeds: range, jobs: int, having=()) -> Iterator[Tally]:
    chunks = [seeds[start : start + _CHUNK] for start in range(0, len(seeds), _CHUNK)]
    run_chunk = partial(run, having=having)
    if jobs == 1:
        yield from map(run_chunk, chunks)
    else:
        with multiprocessing.Pool(jobs) as pool:
            yield from pool.imap(run_chunk, chunks)
