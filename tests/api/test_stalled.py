"""A stalled action, and its tombstone, as agents, models and operators see them."""

import json
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from onceward.cli.main import main
from onceward.client import Client, wording
from onceward.core.change import Policy
from onceward.core.record import Record
from onceward.core.states import State
from onceward.core.view import view_of
from tests.api.desk import credentials, new_order, open_desk, token_of
from tests.support.sidecars import wait_for

WHY = {"reason": "the fix is deployed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stalled")


@pytest.fixture(scope="module")
def desk(folder):
    with open_desk(folder, credentials=credentials(), max_attempts=1, retention=1) as made:
        yield made


@pytest.fixture
def client(desk):
    with Client(desk.url, token=token_of("bot")) as made:
        yield made


def test_it_blocks_and_only_an_operator_retries_it(desk, client):
    order = new_order()
    action = client.submit("desk.buggy", order, wait=60, until="blocked")
    assert (action.state, action.blocked, action.ended) == ("stalled", True, False)
    message = wording.of_action(action).message
    assert "These steps were done: charge. Nothing else was done." in message
    assert "do not do it another way" in message
    assert "Nothing was done." in wording.of_action(replace(action, effects=[])).message
    metrics = desk.ask("GET", "/metrics").text.splitlines()
    assert any('"stalled"' in it and "desk.buggy" in it and it.endswith(" 1.0") for it in metrics)

    path = f"/v1/actions/{action.id}/retry"
    assert desk.ask("POST", path, "bot", json=WHY).status_code == 403
    assert desk.ask("POST", path, "oncall", json={}).status_code == 422
    assert desk.ask("POST", path, "oncall", json=WHY | {"revision": 1}).status_code == 409
    assert desk.ask("POST", path, "oncall", json=WHY).is_success
    assert (client.get(action.id, wait=60).state, desk.effects(order)) == ("succeeded", 1)


def test_a_result_is_corrected_while_it_is_stalled(desk, client):
    order = new_order("lose")
    id = client.submit("desk.reads", order, wait=60, until="blocked").id
    for result, state in [({"di": 7}, "stalled"), ({"id": 7}, "succeeded")]:
        found = WHY | {"finding": "applied", "result": result}
        assert desk.ask("POST", f"/v1/actions/{id}/resolution", "oncall", json=found).is_success
        assert client.get(id, wait=60, until="blocked").state == state
    assert desk.effects(order) == 1


def test_the_tombstone_of_a_charged_action_says_what_it_knows(desk, client, folder):
    order, first_day = new_order(), datetime.now(UTC).date().isoformat()
    id = client.submit("desk.buggy", order, wait=60, until="blocked").id
    client.cancel(id)
    wait_for(lambda: client.get(id).retired, "the tombstone")

    view = desk.ending(id, "bot")
    assert (view["state"], view["partial"], view["created_at"]) == ("canceled", True, None)
    assert view["since"] in (first_day, datetime.now(UTC).date().isoformat())
    again = client.submit("desk.buggy", order)
    assert (view["type"], again.type) == ("", "desk.buggy")
    assert client.find("desk.buggy", order["order"]).type == "desk.buggy"
    assert "a part of it was done" in wording.of_action(again).message
    assert "perhaps after a part" in wording.of_action(replace(again, partial=None)).message
    assert "result" not in wording.of_action(replace(again, state="succeeded")).more

    def command(*words):
        flags = ["--embedded", "--data-dir", str(folder / "data")]
        return CliRunner().invoke(main, [*words, *flags]).stdout

    assert json.loads(command("show", id, "--json"))["partial"] is True
    page = desk.ask("GET", f"/console/actions/{id}", "auditor").text
    for text in (command("show", id), command("list", id), page):
        assert "At least one effect was applied" in text
        assert "1970-" not in text
    assert desk.effects(order) == 1


@pytest.mark.parametrize(("state", "partial"), [(State.FAILED, None), (State.SUCCEEDED, False)])
def test_a_tombstone_of_format_1_does_not_guess(state, partial):
    record = Record(id="a", type="", key="", lane="", created_ms=0, since_ms=0, tombstone=True)
    view = view_of(replace(record, state=state), Policy(namespace="n", where="here"))
    assert view.partial is partial
    assert "is not known" in view.explanation.summary
