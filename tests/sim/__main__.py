"""Run the sidecar under seeded faults in virtual time, and judge each run by the ledger."""

import argparse
import sys

from tests.sim.branches import BRANCHES, ENOUGH_SEEDS, unreached
from tests.sim.runner import Tally, run_in_chunks
from tests.sim.scenario import FEATURES, Scenario


def _positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", type=_positive, metavar="N", help="run this many seeds")
    which.add_argument("--seed", type=int, metavar="S", help="print the timeline of one seed")
    parser.add_argument("--from", dest="first", type=int, default=0, metavar="S", help="first seed")
    parser.add_argument("--jobs", type=_positive, default=1, metavar="J", help="processes to use")
    parser.add_argument(
        "--with",
        dest="having",
        action="append",
        default=[],
        choices=FEATURES,
        help="a feature that every seed has; the rare ones then also come more often",
    )
    given = parser.parse_args()

    if given.seed is not None:
        world = Scenario(given.seed, given.having)
        violations = world.play()
        print(world.story())
        return 1 if violations else 0

    total = Tally()
    seeds = range(given.first, given.first + given.seeds)
    command = " ".join(["scripts/simulate", *(f"--with {name}" for name in given.having)])
    for tally in run_in_chunks(seeds, given.jobs, given.having):
        total.add(tally)
        for seed, violation in tally.failures:
            print(f"{command} --seed {seed}  # {str(violation).splitlines()[0]}", flush=True)
        if total.seeds % 5000 == 0:
            print(f"{total.seeds:,} seeds, {len(total.failures)} failed", file=sys.stderr)
    for branch in sorted({*total.reached, *BRANCHES}):
        print(f"{total.reached[branch]:>10,}  {branch}")
    print(
        f"{total.seeds:,} seeds from {given.first}: {len(total.failures)} with a violation. "
        f"{total.actions:,} actions, {total.sends:,} sends, {total.virtual_s / 3600:.1f} virtual "
        f"hours, {1000 * total.cpu_s / total.seeds:.0f} ms of CPU a seed."
    )
    missed = unreached(total.reached) if total.seeds >= ENOUGH_SEEDS and not given.having else []
    if missed:
        print(f"Never reached: {'; '.join(missed)}")
    return 1 if total.failures or missed else 0


if __name__ == "__main__":
    sys.exit(main())
