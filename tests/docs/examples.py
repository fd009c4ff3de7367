"""Running a manual's examples. They are found by their content, on whichever page."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from onceward.demo import office, payments
from onceward.demo.provider import Provider, Script
from tests.docs.names import blocks


def pages(root):
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def examples(root, language, *parts):
    """The blocks that contain each of `parts`. There must be one."""
    every = [it for page in pages(root) for it in blocks(page.read_text(), language)]
    found = [it for it in every if all(part in it for part in parts)]
    assert found, f"no {language} example has {parts}"
    return found


def run_the_quick_start(root, folder):
    """It charges once, although the provider's reply is lost."""
    readme = (root / "README.md").read_text()
    (*_, handler), commands = (blocks(readme, it) for it in ("python", "sh"))
    (folder / "payments.py").write_text(handler)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Provider() as provider:
        provider.scripts["A-1"] = Script(lost_replies=1)
        script = commands[1].replace("http://127.0.0.1:9000", provider.url("shop"))
        printed = subprocess.check_output(["sh", "-ec", script], cwd=folder, env={"PATH": path})
    (charge,) = provider.ledger
    assert json.loads(printed)["data"]["result"] == {"charge": charge.id}


async def run_the_tests(root):
    """Those that the manual writes for the demo's handlers."""
    for source in examples(root, "python", "async def test_", "sandbox_url"):
        with Provider() as provider:
            names = {
                "payments": payments,
                "refunds": office,
                "sandbox": SimpleNamespace(charges=lambda order: provider.charges("shop", order)),
                "sandbox_url": provider.url("shop"),
            }
            exec(source, names)
            (test,) = [it for name, it in names.items() if name.startswith("test_")]
            await test()
        assert provider.ledger
