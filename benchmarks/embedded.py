"""`Embedded` beside DBOS on SQLite, each in a program of its own."""

import json
import subprocess
import sys
import tempfile

from benchmarks.trial import Rig
from tests.support.sidecars import ROOT, environment

LIBRARIES = {"onceward": "Onceward, `Embedded`", "dbos": "DBOS on SQLite"}
CALLS = 1000
THREADS = 16


async def measure(rig: Rig) -> dict:
    runs = {name: [] for name in LIBRARIES}
    for turn in range(rig.rounds):
        for name in sorted(LIBRARIES, reverse=bool(turn % 2)):
            with tempfile.TemporaryDirectory(prefix="onceward-bench-") as folder:
                command = [sys.executable, "-m", "benchmarks.systems.library", name, folder]
                command += [str(rig.scaled(CALLS)), str(THREADS)]
                env = environment({}, {"BENCH_LEDGER": f"{folder}/ledger"})
                printed = subprocess.check_output(command, env=env, cwd=ROOT, timeout=300)
            runs[name].append(json.loads(printed))
    return runs
