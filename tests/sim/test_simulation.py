"""The fixed set of seeds, and what makes a seed worth trusting."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onceward.core.change import ForbiddenMove
from onceward.errors import Unavailable
from tests.sim import runner
from tests.sim.branches import ENOUGH_SEEDS, unreached
from tests.sim.loop import Process
from tests.sim.mutate import mutated
from tests.sim.mutations import MUTATIONS
from tests.sim.scenario import Scenario
from tests.sim.world import World


def story(seed):
    world = Scenario(seed)
    world.play()
    return world.story()


@pytest.mark.slow
@pytest.mark.timeout(1200)  # It only computes, and shares the cores with the other workers.
def test_the_fixed_seeds_break_nothing_and_reach_every_rare_branch():
    tally = runner.run(range(ENOUGH_SEEDS))
    assert [f"scripts/simulate --seed {seed}: {why}" for seed, why in tally.failures] == []
    assert unreached(tally.reached) == []


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process_in_another_order():
    seeds = range(60)
    code = (
        f"from {__name__} import story\n"
        f"print('\\n'.join(reversed([story(seed) for seed in reversed({seeds})])))"
    )
    other = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.splitlines() == "\n".join(map(story, seeds)).splitlines()
    assert other.stderr == ""


def test_a_killed_process_runs_nothing_more_and_a_frozen_one_goes_on_later():
    ran = []

    async def work(name):
        try:
            await asyncio.sleep(1)
        finally:
            ran.append((name, asyncio.get_running_loop().time()))

    async def schedule(world):
        killed, frozen = Process(world.loop, "killed"), Process(world.loop, "frozen")
        doomed = killed.spawn(work("killed"))
        frozen.spawn(work("frozen"))
        await asyncio.sleep(0.5)
        killed.kill()
        doomed.cancel()
        frozen.freeze()
        await asyncio.sleep(2)
        frozen.thaw()
        await asyncio.sleep(1)
        assert ran == [("frozen", 2.5)]

    assert World().run(schedule) == []


def test_an_exception_that_the_runtime_survives_is_a_violation():
    def rule(change):
        raise ForbiddenMove

    async def schedule(world):
        pod = world.add_pod()
        await pod.started
        pod.after(0, pod.engine.committer.submit_until_stored, "0" * 24, rule)
        await asyncio.sleep(1)

    assert [violation.name for violation in World().run(schedule)] == ["unexpected_error"]


@pytest.mark.parametrize(
    ("error", "held", "violations"),
    [
        (Unavailable, "alone", 0),
        (Unavailable, "dict", 0),
        (Unavailable, "", 1),
        (KeyError, "alone", 1),
    ],
)
def test_only_an_outage_or_a_refusal_whose_owner_has_yet_to_look_may_go_unseen(
    error, held, violations
):
    async def fail():
        raise error("it failed")

    async def own():
        tasks = {"one": asyncio.create_task(fail())}
        task = tasks.pop("one") if held == "alone" else None
        if held:
            await asyncio.sleep(1000)
            await (task or tasks["one"])

    async def schedule(world):
        world.outside.spawn(own())
        await asyncio.sleep(1)

    assert len(World().run(schedule)) == violations


def test_a_failure_whose_listener_was_killed_first_is_no_violation():
    async def schedule(world):
        process = Process(world.loop, "killed")

        async def fail():
            process.kill()
            raise Unavailable("it failed")

        process.spawn(fail()).add_done_callback(asyncio.Task.exception, context=process.context)
        await asyncio.sleep(1)

    assert World().run(schedule) == []


def test_every_rule_has_a_mutation_that_still_fits_the_code():
    assert {it.rule for it in MUTATIONS} == {f"R{number}" for number in range(1, 22)}
    for mutation in MUTATIONS:
        compile(mutated(mutation), mutation.file, "exec")
