"""Follows docs/first-plugin.md: writes its files, runs its commands, and expects its output."""

import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "first-plugin.md"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def environment_of_a_reader(folder):
    """A virtual environment that sees Onceward and pytest, and takes installs for itself."""
    venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    lines = [f"import site; site.addsitedir({it!r})\n" for it in site.getsitepackages()]
    (own / "outer.pth").write_text("".join(lines))
    for tool in ("pip", "pytest", "onceward"):
        script = folder / "bin" / tool
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -P -m {tool} "$@"\n')
        script.chmod(0o755)
    return os.environ | {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The reader has no plugins but ours.
        "PYTEST_ADDOPTS": "-p onceward",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "isolation: off".
    }


@pytest.mark.slow
def test_the_page_leads_from_an_empty_folder_to_a_tested_plugin(tmp_path):
    environment = environment_of_a_reader(tmp_path / "venv")
    folder, printed, checked = tmp_path, "", 0
    for language, title, text in BLOCK.findall(PAGE.read_text()):
        if title:
            (folder / title).write_text(text)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-e", "-c", f"{text}pwd"],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, text + done.stdout + done.stderr
            printed, folder = done.stdout, Path(done.stdout.splitlines()[-1])
        else:
            assert language == "text"
            for line in text.splitlines():
                assert line.strip() in printed, printed
            checked += 1
    assert checked == 4
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/parcels*"))
