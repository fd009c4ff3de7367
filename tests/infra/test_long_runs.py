"""The runs that are too long for the suite can at least be started."""

import subprocess
import sys

import pytest

from tests.support.sidecars import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", ["infra.soak", "infra.gitea", "sim.mutate", "e2e.measure", "package.measure_memory"]
)
def test_its_imports_still_fit_the_source(module):
    command = [sys.executable, "-c", f"import tests.{module}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
