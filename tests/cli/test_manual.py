"""The commands of docs/operations.md and docs/audit.md, run as they are written."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import openpyxl
import pytest

from tests.docs.test_docs import blocks
from tests.support.sidecars import ROOT

pytestmark = pytest.mark.slow
OPERATIONS, AUDIT = ROOT / "docs/operations.md", ROOT / "docs/audit.md"


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.fixture
def here(shop, monkeypatch):
    """The shop's folder, with the files that the pages name."""
    monkeypatch.chdir(shop.folder)
    shutil.copy(ROOT / "tests/cli/shop.py", "shop.py")
    event = json.dumps({"type": "shop.charge", "data": {"order": "A"}})
    for name in ("event.json", "events.jsonl"):
        (shop.folder / name).write_text(event)

    def run(*words):
        env = shop.env | {"ONCEWARD_HANDLERS": "shop.py"}
        command = [sys.executable, "-m", "onceward", *words]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    return run


def test_each_way_to_settle_an_unknown(shop):
    rows = re.findall(r"\| `onceward (resolve ACTION .*?)` \|", OPERATIONS.read_text())
    shop.run(*({"order": str(at), "fate": "lost"} for at in range(len(rows))))
    applied, absent, recheck, unverifiable = (
        shop(*shlex.split(row.replace("ACTION", shop.show(str(at))["id"])), "--why", "I looked")
        for at, row in enumerate(rows)
    )
    assert "is pending" in applied.stdout
    assert "is pending" in absent.stdout or "may still take effect" in absent.stderr
    assert "has no lookup" in recheck.stderr
    assert "is unverifiable" in unverifiable.stdout


def test_a_file_is_run_and_dead_letters_are_redriven(shop, here):
    listing, redrive, run = (it for it in commands(OPERATIONS) if it[0] in ("dead", "run"))
    assert json.loads(here(*run).stdout)["data"]["state"] == "succeeded"
    assert shop(*listing).stdout == "There is no dead letter.\n"
    assert shop(*redrive).stdout == "Redrove 0 of 0.\n"


def test_receipts_are_signed_exported_and_verified(shop, here):
    keygen, run, export, verify, *_, erase, lookup = commands(AUDIT)
    (shop.folder / "keyring.yaml").write_text(f"keys:\n  - {shop(*keygen).stdout}")
    assert here(*run[:-1], "--input", "events.jsonl").returncode == 0
    assert shop(*export).exit_code == 0
    assert "good signatures: 2" in shop(*verify).stdout
    assert "has nothing of customer-42" in shop(*erase).stdout
    assert "no_lookup" in here(*lookup).stdout


def test_an_export_is_reconciled_and_a_month_is_counted(shop, here):
    shop.run({"order": "A"})
    workbook, foreign = openpyxl.Workbook(), "f" * 32
    workbook.active.append(["Onceward key", "Created (UTC)", "Status"])
    workbook.active.append([foreign, "2026-05-15 12:00", "Paid"])
    workbook.save("may.xlsx")
    (shop.folder / "may.csv").write_text(f"reference,Charge ID\n{foreign},ch_1\n")
    lines = [["psp" if word == "stripe" else word for word in it] for it in commands(AUDIT)]
    sheet, record, scorecard = (shop(*it) for it in lines if it[0] in ("reconcile", "scorecard"))
    assert (sheet.exit_code, record.exit_code, scorecard.exit_code) == (1, 1, 0)
    assert "foreign" in sheet.stdout
    assert "missing" not in sheet.stdout
    assert "missing" in record.stdout
