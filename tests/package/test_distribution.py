"""The sdist, the wheel that is built from it, and installs outside the checkout."""

import email
import json
import re
import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.package.tools import PROJECT, installed, run
from tests.support.sidecars import ROOT

pytestmark = pytest.mark.slow

SOURCES = ("sidecar", "handlers")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository of the working tree's package, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("project")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=no")
    for command in (["init"], ["add", "."], [*who, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(installed("uv"), "build", "--python", sys.executable, "--out-dir", folder, cwd=project)
    return folder


def test_the_sdist_and_the_wheel_hold_every_file_of_the_packages(project, dist):
    files = [it for name in SOURCES for it in (project / name).rglob("*") if it.is_file()]
    paths = {it.relative_to(project).as_posix() for it in files}
    assert {"sidecar/onceward/py.typed", "handlers/onceward_handlers/py.typed"} <= paths
    assert {".lua", ".html", ".css"} <= {it.suffix for it in files}

    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert paths | {"LICENSE"} <= {name.partition("/")[2] for name in sdist.getnames()}
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packaged == {path.partition("/")[2] for path in paths}


def test_the_wheel_states_its_licence_and_every_extra_that_a_message_or_page_names(dist):
    info = f"onceward-{PROJECT['version']}.dist-info"
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
        assert b"Apache License" in wheel.read(f"{info}/licenses/LICENSE")
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("Apache-2.0", ">=3.11")

    texts = [it for name in SOURCES for it in (ROOT / name).rglob("*.py")]
    texts += [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "".join(it.read_text() for it in texts)
    found = re.findall(r"(?:onceward|'\.)\[([a-z,-]+)\]", text)
    assert set() < set(",".join(found).split(",")) <= set(metadata.get_all("Provides-Extra"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_and_the_main_job(source, project, dist, provider, tmp_path):
    uv, onceward = installed("uv"), tmp_path / "venv/bin/onceward"
    what = f"git+{project.as_uri()}" if source == "git" else next(dist.glob("*.whl"))
    run(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    pins = ("--constraint", ROOT / "constraints.txt")
    run(uv, "pip", "install", "--python", "venv", *pins, what, cwd=tmp_path)

    assert run(onceward, "--version", cwd=tmp_path).split()[-1] == PROJECT["version"]
    assert re.search(r"Onceward: +8 of 8 orders right", run(onceward, "demo", cwd=tmp_path))

    shutil.copy(ROOT / "tests/support/shop.py", tmp_path)
    event = json.dumps({"type": "shop.lookup", "data": {"order": "A-1", "customer": "c"}})
    (tmp_path / "events.jsonl").write_text(f"{event}\n" * 3)
    shop = ("--handlers", "shop.py", "--plugins", json.dumps({"shop": {"url": provider.url}}))
    printed = run(onceward, "run", "--embedded", *shop, "--input", "events.jsonl", cwd=tmp_path)
    assert json.loads(printed)["data"]["state"] == "succeeded"
    assert provider.applied() == {"A-1": 1}
