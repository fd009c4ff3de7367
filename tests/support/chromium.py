"""Finds or installs the browser that tests drive with Playwright."""

import os
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support.tools import cache_dir, cache_lock, missing

VARIABLE = "ONCEWARD_TEST_CHROMIUM"
PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")

# Without these, Chromium calls its maker's servers at every start.
QUIET_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
)
# The window's own controls and a spare process are more than half of the cost of a page.
UNUSED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess"
)


@cache
def lean_chromium() -> str:
    """The `executable_path` for Playwright, whose --disable-features a second one would replace."""
    # Playwright's driver is a Node.js program, which this spares half of its start.
    os.environ.setdefault("NODE_COMPILE_CACHE", str(cache_dir() / "node"))
    script = f"""#!/bin/sh
for flag; do
  shift
  case $flag in --disable-features=*) flag=$flag,{UNUSED_FEATURES};; esac
  set -- "$@" "$flag"
done
exec {shlex.quote(str(chromium_path()))} "$@"
"""
    path = cache_dir() / "lean-chromium"
    with cache_lock(path.name):
        if not (path.exists() and path.read_text() == script):
            path.write_text(script)
        path.chmod(0o755)
    return str(path)


def chromium_path() -> Path:
    """The browser named by the variable, else the one on PATH, else Debian's."""
    if named := os.environ.get(VARIABLE):
        if not (found := shutil.which(named)):
            raise RuntimeError(f"{VARIABLE}={named} is not a program. Correct it or unset it.")
        return Path(found)
    remedy = f"Put chromium on PATH, or set {VARIABLE} to it."
    # Locked before looking, since the program is on PATH before its install has finished.
    with cache_lock("chromium"):
        if not _on_path() and os.geteuid() == 0 and shutil.which("apt-get"):
            _install(remedy)
        return _on_path() or missing("Chromium", remedy)


def _on_path() -> Path | None:
    return next((Path(found) for found in map(shutil.which, PROGRAMS) if found), None)


def _install(remedy: str) -> None:
    for step in (["update"], ["install", "-y", "--no-install-recommends", "chromium"]):
        done = subprocess.run(
            ["apt-get", "-q", "-o", "DPkg::Lock::Timeout=120", *step],
            env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"},
            capture_output=True,
            text=True,
            timeout=900,
        )
        if done.returncode:
            missing("Chromium", f"{remedy} Installing it failed:\n{done.stderr[-1500:]}")
