"""The examples run as their README says, with no API key."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.sidecars import ROOT, environment

pytestmark = pytest.mark.slow

SCRIPTS = ["with_langgraph", "with_mcp", "with_openai_agents", "with_pydantic_ai"]


def run(script):
    env = {name: it for name, it in environment({}).items() if not name.endswith("_API_KEY")}
    command = [sys.executable, f"examples/agents/{script}.py"]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def runs():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(SCRIPTS, pool.map(run, SCRIPTS), strict=True))


@pytest.mark.parametrize("script", SCRIPTS)
def test_three_calls_leave_one_effect_in_the_providers_ledger(runs, script):
    done = runs[script]
    assert done.returncode == 0, done.stderr
    *calls, ledger = done.stdout.splitlines()
    (refund,) = json.loads(ledger.removeprefix("The provider's ledger:"))
    assert [json.loads(it.partition(" ")[2])["result"] for it in calls] == [refund] * 3
    assert len({it.partition(" ")[0] for it in calls}) > 1, "no call had a new id"
