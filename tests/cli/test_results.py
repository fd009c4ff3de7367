"""A result that the effect could not have returned."""

import pytest

from onceward.console import server
from onceward.core.rules.operator import Decision
from onceward.runtime.keyrules import KeyRules
from tests.support.ports import free_port

pytestmark = pytest.mark.slow
WHY = ("--by", "on-call", "--why", "looked it up")


def test_a_wrong_result_is_refused_where_the_handler_is_at_hand(shop):
    shop.run({"order": "A", "fate": "lost"})
    refused = shop("resolve", "--applied", "--result", '"ch_1"', *WHY, key="A")
    assert refused.exit_code == 1
    assert "not what the effect charge returns: Input should be an object" in refused.stderr
    assert shop.show("A")["effects"][0]["state"] == "open"


def test_the_console_has_the_handlers_at_hand_too(shop, monkeypatch):
    shop.run({"order": "A", "fate": "lost"})
    id = shop.show("A")["id"]

    async def resolve(backend, _listener):
        await backend.operations.resolve(id, Decision("on-call", "I looked"), "applied")

    monkeypatch.setattr(server, "serve", resolve)
    http = f"127.0.0.1:{free_port()}"
    assert "not what the effect charge returns" in shop("console", "--http", http).stderr


def test_without_the_handler_the_store_judges_and_any_step_can_be_corrected(shop, monkeypatch):
    shop.run()
    shop("send", "shop.twice", "--data", '{"order": "A", "fate": "lost"}')

    name = ("--type", "shop.twice", "--key", "A")

    def resolve(step, result, *more):
        told = shop("resolve", *name, "--step", step, "--applied", "--result", result, *WHY, *more)
        assert told.exit_code == 0, told.stderr
        return told

    unchecked = ("--handlers", "not_installed_here")
    shop.run()
    resolve("first", '{"n": 1}')
    shop.run()
    refused = shop(
        "resolve", *name, "--applied", "--result", "2", *WHY, *unchecked, "--step", "second"
    )
    assert "Input should be an object" in refused.stderr
    with monkeypatch.context() as older:  # As in a store whose sidecars pinned no effects.
        older.setattr(KeyRules, "effect_of", lambda *_: None)
        assert "only against" in resolve("second", "2", *unchecked).stderr
    assert "the result of 'second' does not fit" in shop.run().stderr
    resolve("first", '{"n": 10}')
    assert not shop.run().receipts
    resolve("second", '{"n": 20}')
    assert shop.run().receipts["A"]["result"] == [{"n": 10}, {"n": 20}]
    assert shop.ledger == ["A", "A"]
