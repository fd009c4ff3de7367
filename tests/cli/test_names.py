"""Naming an action, and arguments that are no text."""

import json

import pytest

pytestmark = pytest.mark.slow
WHY = ("--by", "on-call", "--why", "looked it up")
SPACED = '[ "A", 7 ]'


@pytest.fixture
def line(shop):
    """An action with a key of two fields, which awaits approval."""
    shop.run()
    shop("send", "shop.line", "--data", '{"order": "A", "line": 7}')
    shop.run()
    return json.loads(shop("list", "--json", "--key", "A", "--key", "7").stdout)


def test_every_spelling_of_a_key_of_several_fields_names_one_action(shop, line):
    for key in (["A", "--key", "7"], [line["key"]], [SPACED]):
        shown = shop("show", "--json", "--type", "shop.line", "--key", *key)
        assert json.loads(shown.stdout)["id"] == line["id"]
    assert "is a list: order, line" in shop("show", "--type", "shop.line", "--key", "A").stderr
    assert "check its spelling" in shop("show", "--type", "shop.lien", "--key", SPACED).stderr


def test_a_signed_approval_names_its_action_as_a_cancel_does(shop, line):
    key, keyring = shop.folder / "boss.key", shop.folder / "keyring.yaml"
    entry = shop("keygen", "boss", "--role", "approver", "--out", str(key)).stdout
    keyring.write_text(f"keys:\n  - {entry}")
    data = {"type": "shop.line", "key": SPACED, "digest": line["explanation"]["approval"]["digest"]}
    signed = ("--keyring", str(keyring), "--sign", str(key))
    assert shop("send", "onceward.approve", "--data", json.dumps(data), *signed).exit_code == 0
    shop.run()
    assert shop.ledger == ["A"]


def test_an_argument_that_cannot_be_used_gets_a_message(shop):
    shop.run()
    latin1 = "caf\udce9"
    assert "is not UTF-8" in shop("pause", "--all", "--why", latin1).stderr
    assert "is not UTF-8" in shop("show", key=latin1).stderr
    assert "there is no file" in shop("send", "x" * 5000).stderr
    assert "200 characters" in shop("pause", "--provider", "x" * 201, *WHY).stderr


def test_an_error_cannot_write_to_the_terminal(shop):
    shop.run()
    shop("pause", "--provider", "\x1b[2J", "--force", *WHY)
    assert "paused: provider:\\x1b[2J" in shop("resume", "--all", *WHY).stderr
