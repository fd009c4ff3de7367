"""Follows docs/first-plugin.md: writes its files, runs its commands, and expects its output."""

import os
import re
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.ports import free_port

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


def run(commands, folder, environment, log):
    """What they printed. A sidecar that they leave running is stopped."""
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", commands],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, commands + log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text()


@pytest.mark.slow
def test_the_page_leads_from_an_empty_folder_to_a_plugin_on_kafka_and_redis(
    kafka, redis_url, namespace, tmp_path
):
    page = PAGE.read_text()
    for there, here in {
        "127.0.0.1:9092": kafka,
        "redis://127.0.0.1:6379": redis_url,
        "127.0.0.1:8473": f"127.0.0.1:{free_port()}",
        "namespace: parcels": f"namespace: {namespace}",
    }.items():
        assert there in page
        page = page.replace(there, here)
    environment = environment_of_a_reader(tmp_path / "venv")
    folder, printed, checked = tmp_path, "", 0
    for language, title, text in BLOCK.findall(page):
        if title:
            (folder / title).write_text(text)
        elif language == "sh":
            printed = run(f"{text}pwd", folder, environment, tmp_path / "printed")
            folder = Path(printed.splitlines()[-1])
        elif language != "console":  # The reader's environment, which is made above.
            assert language == "text"
            for line in text.splitlines():
                assert line.strip() in printed, printed
            checked += 1
    assert checked == 5
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/parcels*"))
