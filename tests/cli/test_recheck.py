import json

import pytest

from onceward.cli.commands import decisions

pytestmark = pytest.mark.slow
WHY = ("--by", "on-call", "--why", "the provider is back")
EVERY = ("resolve", "--recheck", "--all")


def test_every_unknown_action_is_rechecked_once_and_nothing_is_sent(shop, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_PAGE", 2)
    shop.run({"order": "done"}, *({"order": key, "fate": "lost"} for key in "ABC"))
    assert shop("resolve", "--recheck", *WHY).exit_code == 2
    assert shop("resolve", "--all", "--unverifiable", *WHY).exit_code == 2
    assert shop(*EVERY, *WHY, key="A").exit_code == 2
    assert "no type is named" in shop(*EVERY, "--type", "shop.chrage", *WHY).stderr
    assert shop(*EVERY, "--scope", "other", *WHY).stdout == "Rechecked 0 of 0.\n"

    assert "Left out 3 whose effect has no lookup" in shop(*EVERY, *WHY).stderr

    shop.env["SHOP_LOOKUP"] = "deployed"
    shop.run()
    told = shop(*EVERY, "--type", "shop.charge", "--json", *WHY)
    assert (told.exit_code, json.loads(told.stdout)) == (0, {"rechecked": 3, "refused": {}})
    for key in "ABC":
        decided = [it for it in shop.show(key)["history"] if it["what"] == "resolved"]
        assert [it["who"] for it in decided] == ["on-call"]
    shop.run()
    assert sorted(shop.ledger) == ["A", "B", "C", "done"]
