"""A run of a file exits when all that is left waits, however indirectly, for a person."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_an_ordered_action_behind_an_unknown_one_does_not_keep_the_run_going(shop):
    orders = [{"order": "A"}, {"order": "B"}, {"order": "C", "fate": "lost"}, {"order": "D"}]
    events = [{"type": "shop.in_turn", "actionscope": "c", "data": order} for order in orders]
    file = shop.folder / "events.json"
    file.write_text(json.dumps(events))
    done = shop.run(file=file)
    assert (done.returncode, shop.ledger) == (3, ["A", "B", "C"])
    assert "waits for its turn" in done.stderr


def test_an_action_held_for_a_paused_repair_does_not_keep_the_run_going(shop):
    shop.run()
    shop("pause", "--type", "shop.in_turn", "--why", "not now")
    repair = ("--repair", "shop.in_turn", "--repair-data", '{"order": "R"}')
    shop("incident", "open", "psp", "down", *repair, "--why", "it is down")
    done = shop.run({"order": "A"})
    assert (done.returncode, shop.ledger) == (3, [])
    assert "the end of the repair" in done.stderr
