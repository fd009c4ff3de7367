import json
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner

from onceward.cli.main import main
from tests.support import warm
from tests.support.sidecars import environment


class Shop:
    """An embedded store. `run` is a real process; the other commands run in this one."""

    def __init__(self, folder):
        self.folder = Path(folder)
        settings = {"embedded": True, "data_dir": folder / "data", "handlers": "tests.cli.shop"}
        self.env = environment(settings, {"SHOP_LEDGER": folder / "ledger"})

    @property
    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []

    def run(self, *orders, file=None):
        lines = [json.dumps({"type": "shop.charge", "data": order}) for order in orders]
        done = warm.run(["run", "--input", str(file or "-")], self.env, "\n".join(lines), 120)
        receipts = [json.loads(line)["data"] for line in done.stdout.splitlines()]
        done.receipts = {receipt["action"]["key"]: receipt for receipt in receipts}
        assert len(done.receipts) == len(receipts)
        return done

    def __call__(self, *arguments, key=None):
        named = ["--type", "shop.charge", "--key", key] if key else []
        return CliRunner().invoke(main, [*arguments, *named], env=self.env, catch_exceptions=False)

    def show(self, key):
        return json.loads(self("show", "--json", key=key).stdout)


@pytest.fixture
def shop(tmp_path):
    yield Shop(tmp_path)
    structlog.reset_defaults()
