import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

SHOP = """
from pathlib import Path
from onceward import Context, effect, handler

LEDGER = Path("ledger")

def entries():
    return [line.split() for line in LEDGER.read_text().splitlines()]

def count(order):
    return sum(entry[1] == order["order"] for entry in entries())

@effect(timeout=TIMEOUT, settle=0)
async def charge(key: str, order: dict) -> str:
    print("charging")
    with LEDGER.open("a") as ledger:
        print(key, order["order"], file=ledger)
    return key

@charge.lookup
async def find(key: str, order: dict) -> list[str]:
    return [entry[0] for entry in entries() if entry[FIELD] == key]

@handler("shop.charge", key="order")
async def pay(ctx: Context, order: dict) -> str:
    return await ctx.perform(charge, order)
"""
EVENT = '{"type": "shop.charge", "data": {"order": "A-{{fresh}}"}}'
ONLY_OUR_PLUGIN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p onceward"}
COUNTED = ("--count", "shop:count", "--skip-waits", "--sandbox")


@pytest.fixture
def shop(tmp_path):
    class Shop:
        ledger = tmp_path / "ledger"

        def write(self, field=0, timeout=60):
            source = SHOP.replace("FIELD", str(field)).replace("TIMEOUT", str(timeout))
            (tmp_path / "shop.py").write_text(source)

        def run(self, command, stdin=subprocess.DEVNULL):
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            return subprocess.run(
                command,
                shell=isinstance(command, str),
                cwd=tmp_path,
                env=os.environ | ONLY_OUR_PLUGIN | {"PATH": path, "COLUMNS": "60"},
                stdin=stdin,
                capture_output=True,
                text=True,
            )

        def drill(self, *flags, event="sample event.json", **options):
            return self.run(["onceward", "drill", event, "--handlers", "shop", *flags], **options)

    Shop.ledger.touch()
    (tmp_path / "sample event.json").write_text(EVENT)
    Shop().write()
    return Shop()


@pytest.mark.parametrize("parallel", ["1", "12"])
def test_the_report_shows_belief_ledger_and_verdict_with_and_without_onceward(shop, parallel):
    done = shop.drill(*COUNTED, "--parallel", parallel)

    assert done.returncode == 0, done.stderr
    row = r"charge:reply-lost +succeeded +2 +duplicate +succeeded +1 +effect +ok"
    assert re.search(row, done.stdout)
    assert "12 of 12 paths passed. Duplicates: 0 with Onceward, 8 without." in done.stdout
    assert len(shop.ledger.read_text().splitlines()) == 12 + 12 + 8


def test_a_failure_is_in_every_report_and_its_command_reruns_just_that_path(shop, tmp_path):
    shop.write(field=1)

    done = shop.drill(*COUNTED, "--no-compare", "--json", "--junit", "out/drill.xml")

    report = json.loads(done.stdout)
    failed = {path["name"]: path for path in report["paths"] if not path["passed"]}
    assert (done.returncode, report["passed"]) == (1, False)
    lost = failed["charge:reply-lost"]
    assert (lost["onceward"]["verdict"], lost["without"]) == ("duplicate", None)
    assert [mistake["code"] for mistake in lost["mistakes"]] == ["lookup_misses"]
    suite = ElementTree.parse(tmp_path / "out/drill.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("12", str(len(failed)))
    assert lost["rerun"] in suite.find("testcase[@name='charge:reply-lost']/failure").text

    again = shop.run(lost["rerun"])
    assert again.returncode == 1
    assert f"  rerun: {lost['rerun']}\n" in again.stdout
    assert "1 of 2 paths passed" in again.stdout


def test_by_default_it_waits_in_real_time_and_counts_by_the_lookups(shop):
    shop.write(timeout=1)
    done = shop.drill("--sandbox", "--json", "--only", "charge:request-lost", event=EVENT)
    report = json.loads(done.stdout)
    assert (done.returncode, report["counted_by"]) == (0, "lookup")
    assert report["paths"][1]["seconds"] > 1


@pytest.mark.parametrize(("typed", "status"), [(None, 2), (b"y\n", 2), (b"sandbox\n", 0)])
def test_nothing_is_sent_until_the_user_says_that_it_is_a_sandbox(shop, typed, status):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed or b"")
    stdin = terminal if typed else subprocess.DEVNULL
    done = shop.drill("--skip-waits", "--only", "clean", stdin=stdin)
    os.close(keyboard)
    os.close(terminal)

    assert (done.returncode, bool(shop.ledger.read_text())) == (status, status == 0)
    assert "sandbox" in done.stderr


@pytest.mark.parametrize(
    ("event", "flags", "message"),
    [
        ("missing.json", (), "cannot read missing.json"),
        (f"{EVENT}\n{EVENT}", (), "exactly one sample event"),
        ('{"type": "shop.refund"}', (), "there are: shop.charge"),
        ('{"type": "shop.charge", "data": {}}', (), "the payload lacks 'order'"),
        (EVENT, ("--count", "shop:total"), "cannot load --count shop:total"),
        (EVENT, ("--junit", "ledger/drill.xml"), "cannot write ledger/drill.xml"),
    ],
)
def test_a_drill_that_cannot_run_says_why_and_sends_nothing(shop, event, flags, message):
    done = shop.drill("--sandbox", *flags, event=event)
    assert (done.returncode, shop.ledger.read_text()) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_pytest_plugin_prints_a_command_that_reruns_one_path(shop, tmp_path):
    shop.write(field=1)
    (tmp_path / "test_shop.py").write_text(
        "import shop\n"
        "def test_pay(onceward_drill):\n"
        "    onceward_drill(shop, {'order': '{{fresh}}'}, count=shop.count)\n"
    )

    rerun = re.search(r"rerun: (.*reply-lost.*)", shop.run(["pytest", "-q"]).stdout)[1]

    assert rerun == "ONCEWARD_TEST_PATH=charge:reply-lost pytest test_shop.py::test_pay"
    assert "1 of 2 paths failed" in shop.run(rerun).stdout


def test_loading_the_pytest_plugin_imports_nothing_else(shop):
    script = (
        "import sys, pytest; before = set(sys.modules); import onceward.testing.plugin; "
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = shop.run([sys.executable, "-c", script]).stdout.split()
    assert loaded == ["onceward", "onceward.testing", "onceward.testing.plugin"]
