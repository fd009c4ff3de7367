"""Stalled actions on the command line."""

import json

import pytest

from onceward.cli.commands import decisions

pytestmark = pytest.mark.slow
WHY = ("--by", "on-call", "--why", "the fix is deployed")


def test_stalled_actions_are_listed_and_retried_singly_or_all(shop, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_PAGE", 2)
    shop.env["ONCEWARD_MAX_ATTEMPTS"] = "1"
    orders = [{"order": key, "fate": "buggy"} for key in "ABCDE"]
    run = shop.run(*orders)
    assert (run.returncode, run.receipts) == (3, {})
    assert run.stderr.count("It has stalled") == 5
    assert shop("list", "--needs-person").stdout.count("KeyError") == 5
    assert json.loads(shop("list", "--counts", "--json").stdout)["needs"]["stalled"] == 5

    assert "is canceled" in shop("cancel", *WHY, key="E").stdout
    assert "only a stalled one" in shop("retry", *WHY, key="E").stderr
    for _ in range(2):
        assert "is pending" in shop("retry", *WHY, key="A").stdout
    assert shop("show", key="A").stdout.count("on-call retried it: the fix is deployed") == 1
    assert shop("retry", *WHY).exit_code == shop("retry", "--all", *WHY, key="B").exit_code == 2
    assert shop("retry", "--all", "--scope", "other", *WHY).stdout == "Retried 0 of 0.\n"
    told = shop("retry", "--all", "--type", "shop.charge", "--json", *WHY)
    assert json.loads(told.stdout) == {"retried": 3, "refused": {}}

    shop.env["SHOP_MENDED"] = "1"
    run = shop.run(*orders[:4])
    assert (run.returncode, {run.receipts[it]["state"] for it in "ABCD"}) == (0, {"succeeded"})
    assert sorted(shop.ledger) == list("ABCDE")


def test_a_result_is_corrected_while_it_is_stalled(shop):
    shop.env["ONCEWARD_MAX_ATTEMPTS"] = "1"
    shop.run()
    shop("send", "shop.receipt", "--data", '{"order": "A", "fate": "lost"}')
    resolve = ("resolve", "--type", "shop.receipt", "--key", "A", *WHY, "--applied", "--result")
    shop.run()
    shop(*resolve, '{"id": "A"}')
    shop.run()
    assert "KeyError" in shop("list", "--state", "stalled").stdout
    assert "not what the effect charge returns" in shop(*resolve, "1").stderr
    assert shop(*resolve, '{"charge": "A"}').exit_code == 0
    assert (shop.run().receipts["A"]["result"], shop.ledger) == ("A", ["A"])
