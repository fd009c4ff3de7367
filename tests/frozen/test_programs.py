"""The programs of a release's manual and examples run, unchanged, on this code."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from onceward.plugins.catalog import load
from onceward.plugins.configured import Configuration
from tests.docs.examples import run_the_quick_start, run_the_tests
from tests.docs.names import blocks
from tests.frozen.releases import FORMAT_1, check_out
from tests.notices.conftest import SECRET
from tests.support.sidecars import environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out(FORMAT_1, tmp_path_factory.mktemp("release"), "README.md", "docs", "examples")


def test_the_quick_start(release, tmp_path):
    run_the_quick_start(release, tmp_path)


async def test_the_tests(release):
    await run_the_tests(release)


def test_an_agent_that_calls_three_times_refunds_once(release):
    command = [sys.executable, "examples/agents/with_mcp.py"]
    printed = subprocess.check_output(command, cwd=release, env=environment({}), text=True)
    *calls, ledger = printed.splitlines()
    (refund,) = json.loads(ledger.removeprefix("The provider's ledger:"))
    assert [json.loads(it.partition(" ")[2])["result"] for it in calls] == [refund] * 3


def test_each_ready_made_handler_takes_its_configuration_and_events(release, monkeypatch):
    """Nothing is sent."""
    pages = set((release / "docs/handlers").glob("*.md")) - {release / "docs/handlers/README.md"}
    assert len(pages) == 9
    for text in (page.read_text() for page in pages):
        for variable in re.findall(r"\{env: (\w+)\}", text):
            monkeypatch.setenv(variable, SECRET)
        sections = yaml.safe_load(blocks(text, "yaml")[0])["plugins"]
        for site in sections.get("browser", {}).values():
            site["chromium"] = sys.executable  # Any program will do, since none is started.
        catalog = load(["onceward_handlers.entries"], Configuration(sections), installed=False)
        events = list(map(json.loads, blocks(text, "json")))
        assert {it["type"] for it in events} == set(catalog.handlers)
        for it in events:
            catalog.handlers[it["type"]]._payload.load(json.dumps(it["data"]).encode())
