"""The manual's examples run, its links lead somewhere, and the names that it shows exist."""

import importlib.util
import re

import pytest

from onceward.core.states import diagram
from onceward.demo import payments
from onceward.testing import Sidecar
from scripts import settings_page
from tests.docs import names
from tests.docs.examples import examples, pages, run_the_quick_start, run_the_tests
from tests.support.ports import free_port
from tests.support.sidecars import ROOT

PAGES = pages(ROOT)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return names.blocks(page.read_text(), language)


def test_the_readmes_handler_is_the_one_that_the_demo_runs():
    shown = blocks(ROOT / "README.md", "python")[-1]
    assert (ROOT / payments.__file__).read_text().endswith(shown)


@pytest.mark.slow
def test_the_readmes_commands_charge_once_when_the_reply_is_lost(tmp_path):
    run_the_quick_start(ROOT, tmp_path)


@pytest.mark.slow
async def test_the_manuals_tests_pass():
    await run_the_tests(ROOT)


async def test_the_references_handler_loads_and_classifies_a_refused_connection(tmp_path):
    source = examples(ROOT, "python", '"shop.order.charge"', "@resource", "NotApplied")[-1]
    (path := tmp_path / "shop.py").write_text(source)
    spec = importlib.util.spec_from_file_location("shop", path)
    spec.loader.exec_module(shop := importlib.util.module_from_spec(spec))
    psp = {"url": f"http://127.0.0.1:{free_port()}", "token": "not-a-secret"}
    async with Sidecar(shop, plugins={"psp": psp}, max_attempts=1) as sidecar:
        order = {"order": "A", "cents": 1}
        action = await sidecar.run(await sidecar.submit("shop.order.charge", order))
    assert (action.state, action.effects[0]["state"]) == ("stalled", "not_applied")


def test_the_generated_parts_are_current():
    assert examples(ROOT, "mermaid", "stateDiagram") == [diagram() + "\n"]
    assert settings_page.PATH.read_text() == settings_page.build(), "run scripts/schemas"


def test_the_readme_leads_to_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    handlers = (ROOT / "docs/handlers/README.md").read_text()
    for page in PAGES[1:]:
        assert f"]({page.relative_to(ROOT)})" in manual or f"]({page.name})" in handlers, page


@each_page
def test_the_imports_keywords_commands_flags_settings_and_routes_exist(page):
    assert names.missing(page.read_text()) == set()


@each_page
def test_onceward_is_never_installed_by_a_name_that_a_stranger_could_hold(page):
    assert not re.search(r"pip install ['\"]?onceward", page.read_text())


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
