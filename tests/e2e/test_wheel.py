"""The package as a user installs it: a wheel and its declared dependencies, and nothing else."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checker import check
from tests.support.sidecars import ROOT, environment

PLUGIN_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "shop-plugin"
version = "1"
dependencies = ["onceward"]

[project.entry-points."onceward.handlers"]
shop = "shop_plugin"
"""


def run(*command, cwd, settings=None):
    env = environment(settings or {}, {"UV_SYSTEM_CERTS": 1})
    env.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_an_installed_wheel_runs_a_plugin_of_another_package_once(provider, tmp_path):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
    assert uv, "This test needs uv. Run scripts/test, which installs it."
    (package := tmp_path / "plugin" / "shop_plugin").mkdir(parents=True)
    (package.parent / "pyproject.toml").write_text(PLUGIN_PROJECT)
    shutil.copy(ROOT / "tests/support/shop.py", package / "__init__.py")
    run(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", ".", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("onceward-*.whl")
    run(uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(uv, "pip", "install", "--python", "venv", wheel, package.parent, cwd=tmp_path)

    provider.lose = 0.2
    names = [f"order-{number}" for number in range(50)]
    events = [{"type": "shop.lookup", "data": {"order": it, "customer": "c"}} for it in names]
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events * 2)))

    def receipts():
        command = ["run", "--embedded", "--data-dir", "data", "--input", "events.jsonl"]
        settings = {"plugins": {"shop": {"url": provider.url}}}
        printed = run(tmp_path / "venv/bin/onceward", *command, cwd=tmp_path, settings=settings)
        return sorted(printed.splitlines())

    first = receipts()
    assert provider.applied() == dict.fromkeys(names, 1)
    assert any(it.lost for it in provider.effects)
    assert len(first) == 50
    assert not check(ledger=provider.ledger(), outbox=first, submitted=names)

    sends = len(provider.sends)
    assert receipts() == first
    assert len(provider.sends) == sends
