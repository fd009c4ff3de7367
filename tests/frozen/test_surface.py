"""Each name in a release's manual still exists, or CHANGELOG.md names it beside an upgrade step."""

import re

import pytest

from tests.docs.examples import pages
from tests.docs.names import missing
from tests.frozen.releases import RELEASES, check_out
from tests.support.sidecars import ROOT

PRODUCT = ["sidecar", "handlers", "helm/onceward", "monitoring"]
SOURCES = {".py", ".yaml", ".json", ".tpl"}
FOR_CONTRIBUTORS = {"architecture.md", "contributing.md", "proof.md"}
COMPOUND = re.compile(r"--[a-z][a-z-]+|\w+(?:_|[a-z][A-Z])\w+")
"""A flag, or a name of several words. A single word could be in the source by chance."""


def words_of_the_product(root):
    files = [it for part in PRODUCT for it in (root / part).rglob("*") if it.suffix in SOURCES]
    return {word for it in files for word in COMPOUND.findall(it.read_text())}


def words_in_code(text):
    return set(COMPOUND.findall(" ".join(re.findall(r"`([^`\n]+)`", text))))


def given_up(changelog):
    """A name counts in full, or by its last part: `sidecar.port` also stands for `port`."""
    entries = [it for it in re.split(r"^(?:- |#)", changelog, flags=re.M) if "*Upgrade:*" in it]
    names = {name for it in entries for name in re.findall(r"`([^`]+)`", it)}
    return names | {re.split(r"\W", it.rstrip("=()"))[-1] for it in names}


@pytest.mark.parametrize("commit", RELEASES)
def test_no_documented_name_is_gone_without_an_upgrade_step(commit, tmp_path):
    release = check_out(commit, tmp_path, "README.md", "docs", *PRODUCT)
    # This sees what no example runs: fields, methods, metrics, alerts and the chart's values.
    removed = words_of_the_product(release) - words_of_the_product(ROOT)
    excused, gone = given_up((ROOT / "CHANGELOG.md").read_text()), {}
    for page in pages(release):
        if page.name not in FOR_CONTRIBUTORS:
            text = page.read_text()
            names = missing(text) | (words_in_code(text) & removed)
            gone |= dict.fromkeys(names - excused, page.name)
    assert gone == {}


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("```python\nfrom onceward import effect, affect\n```", "affect"),
        ("```python\nfrom onceward.gone import effect\n```", "onceward.gone"),
        ("```python\nfrom onceward.core.record import Record\n```", "Record"),
        ("```python\nfrom onceward import effect\n@effect(timeout=1, patience=1)\n```", "patience"),
        ("Run `onceward dead bury`.", "onceward dead bury"),
        ("Run `onceward list --json --loud`.", "--loud"),
        ("```yaml\nlease: 5\nleash: 5\n```", "leash"),
        ("`GET /v1/actions/ID` and `POST /v1/wishes`", "POST /v1/wishes"),
    ],
)
def test_a_name_that_does_not_exist_is_noticed(page, name):
    assert missing(page) == {name}


def test_only_an_entry_with_an_upgrade_step_excuses_a_name():
    assert given_up("- `a` is new.\n- `b.c` is gone.\n  *Upgrade:* remove it.\n") == {"b.c", "c"}
