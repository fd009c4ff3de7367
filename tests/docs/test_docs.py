"""The manual's examples run, its links lead somewhere, and its commands exist."""

import importlib.util
import re
import shlex

import click
import pytest

from onceward.cli.main import main
from onceward.core.states import diagram
from onceward.demo import payments
from onceward.testing import Sidecar
from scripts import settings_page
from tests.support.ports import free_port
from tests.support.sidecars import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_handler_is_the_one_that_the_demo_runs():
    (shown,) = blocks(ROOT / "README.md", "python")
    assert (ROOT / payments.__file__).read_text().endswith(shown)


async def test_the_references_handler_loads_and_classifies_a_refused_connection(tmp_path):
    (path := tmp_path / "shop.py").write_text(blocks(ROOT / "docs/handlers.md", "python")[0])
    spec = importlib.util.spec_from_file_location("shop", path)
    spec.loader.exec_module(shop := importlib.util.module_from_spec(spec))
    psp = {"url": f"http://127.0.0.1:{free_port()}", "token": "not-a-secret"}
    async with Sidecar(shop, plugins={"psp": psp}, max_attempts=1) as sidecar:
        order = {"order": "A", "cents": 1}
        action = await sidecar.run(await sidecar.submit("shop.order.charge", order))
    assert (action.state, action.effects[0]["state"]) == ("failed", "not_applied")


def test_the_generated_parts_are_current():
    assert blocks(ROOT / "docs/guarantees.md", "mermaid") == [diagram() + "\n"]
    assert settings_page.PATH.read_text() == settings_page.build(), "run scripts/schemas"


@each_page
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
            assert anchor in anchors, link


@each_page
def test_commands_and_their_flags_exist(page):
    text = page.read_text().replace("\\\n", " ")
    quoted = re.findall(r"`(onceward [a-z][^`\n]*)`", text)
    for line in quoted + re.findall(r"^(onceward [a-z].*)", text, re.MULTILINE):
        words, command = shlex.split(line.split(" | ")[0], comments=True)[1:], main
        while isinstance(command, click.Group) and words:
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        known = {flag for it in command.params for flag in it.opts + it.secondary_opts}
        used = {word.split("=")[0] for word in words if word.startswith("--")}
        assert used <= known | {"--help"}, line
