"""What can be known of the image without a container engine."""

import re
import sys

import pytest
import yaml
from packaging.requirements import Requirement

from tests.package.tools import PROJECT, installed, run
from tests.support.sidecars import ROOT

CONSTRAINTS = ROOT / "constraints.txt"
EXTRAS = re.findall(r"--extra (\S+)", CONSTRAINTS.read_text())


def pins(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


def test_the_dockerfile_passes_hadolint():
    assert run(installed("hadolint"), "--failure-threshold", "style", "Dockerfile") == ""


def test_the_build_context_holds_exactly_what_is_copied():
    copies = re.findall(r"^COPY ([^-].*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(copies).split())
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    assert all((ROOT / name).exists() for name in copied)


def test_each_pin_is_one_version_and_names_no_registry():
    for line in pins(CONSTRAINTS.read_text()):
        assert re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; .+)?", line)
    assert "://" not in CONSTRAINTS.read_text()


def test_the_pins_satisfy_the_project():
    pinned = dict(line.split()[0].split("==") for line in pins(CONSTRAINTS.read_text()))
    extras = [it for extra in EXTRAS for it in PROJECT["optional-dependencies"][extra]]
    for needed in map(Requirement, PROJECT["dependencies"] + extras):
        assert pinned[needed.name] in needed.specifier, needed


@pytest.mark.slow
def test_no_indirect_dependency_is_left_unpinned():
    resolved = run(
        *(installed("uv"), "pip", "compile", "pyproject.toml", "--constraint", CONSTRAINTS),
        *("--python", sys.executable, "--universal", "--python-version", "3.11"),
        *("--no-header", "--no-annotate", *(f"--extra={it}" for it in EXTRAS)),
    )
    versions = [
        {it.split()[0] for it in pins(text)} for text in (resolved, CONSTRAINTS.read_text())
    ]
    assert versions[0] == versions[1]


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_pin_has_a_wheel_for_the_images_python(machine):
    """The base has no compiler."""
    [version] = re.findall(r"BASE=python:([\d.]+)-slim-bookworm", (ROOT / "Dockerfile").read_text())
    resolved = run(
        *(installed("uv"), "pip", "compile", "pyproject.toml", "--constraint", CONSTRAINTS),
        *("--python", sys.executable, "--python-version", version, "--only-binary", ":all:"),
        *("--python-platform", f"{machine}-manylinux_2_36", *(f"--extra={it}" for it in EXTRAS)),
    )
    assert "aiokafka==" in resolved


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "helm/onceward/Chart.yaml").read_text())
    assert chart["appVersion"] == PROJECT["version"]
