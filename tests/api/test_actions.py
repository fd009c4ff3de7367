"""Proposing, reading, following and canceling over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from onceward.api.routing import MAX_BODY_BYTES
from tests.api.desk import new_order, token_of

JSON = {"content-type": "application/json"}


def problem_of(response):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == response.status_code
    assert problem["type"] and problem["title"] and problem["detail"]
    return response.status_code, problem["code"]


def events_of(response):
    """The actions in a stream of changes."""
    lines = response.iter_lines()
    for line in lines:
        if line == "event: action":
            yield json.loads(next(lines).removeprefix("data: "))


def test_an_action_is_answered_once_durable_and_can_then_be_awaited(desk):
    order = new_order("hold")
    response = desk.propose("shop.lookup", order)
    assert response.status_code == 202
    assert "result" not in response.json()
    desk.release(order)
    action = desk.ask("GET", response.headers["location"], params={"wait": 60}).json()
    assert (action["id"], action["state"]) == (response.json()["id"], "succeeded")
    assert desk.effects(order) == 1


def test_every_form_of_one_event_is_one_action_with_one_result(desk):
    order = new_order("lose")
    envelope = {"specversion": "1.0", "id": "1", "source": "/tests", "type": "shop.lookup"}
    forms = [
        {"json": {"type": "shop.lookup", "data": order}},
        {"json": envelope | {"data": order}},
        {
            "content": json.dumps(envelope | {"id": "2", "data": order}),
            "headers": {"content-type": "application/cloudevents+json; charset=utf-8"},
        },
        {"json": order, "headers": {f"ce-{name}": it for name, it in envelope.items()}},
    ]
    with ThreadPoolExecutor(12) as pool:
        responses = list(
            pool.map(lambda form: desk.ask("POST", "/v1/actions?wait=60", **form), forms * 3)
        )
    assert {it.status_code for it in responses} == {200}
    assert len({(it.json()["id"], it.json()["result"]["id"]) for it in responses}) == 1
    answers = sorted(it.headers["onceward-answer"] for it in responses)
    assert answers == ["accepted", *["duplicate"] * 11]
    assert desk.effects(order) == 1


def test_a_wait_that_runs_out_gives_the_action_as_it_stands(desk):
    order = new_order("hold")
    desk.propose("shop.lookup", order)
    desk.held(order)
    response = desk.propose("shop.lookup", order, wait=0.05)
    assert (response.status_code, response.json()["state"]) == (202, "running")
    desk.release(order)


def test_a_wait_can_end_when_a_person_is_needed(desk):
    response = desk.propose("shop.writeonly", new_order("lose"), wait=300, until="blocked")
    action = response.json()
    assert (response.status_code, action["state"]) == (202, "unknown")
    assert action["explanation"]["look_up"]["key"] == desk.provider.sends[-1].key


def test_a_conflict_names_the_action_and_the_fields(desk):
    order = new_order(cents=1, note="a")
    first = desk.propose("shop.lookup", order, wait=60).json()
    response = desk.propose("shop.lookup", order | {"cents": 2})
    assert problem_of(response) == (409, "conflict")
    assert (response.json()["id"], response.json()["fields"]) == (first["id"], ["cents"])
    assert desk.effects(order) == 1


@pytest.mark.parametrize(
    ("query", "body", "expected"),
    [
        ("", b"", (400, "not_cloudevent")),
        ("", b"{", (400, "not_cloudevent")),
        ("", b"[]", (400, "not_cloudevent")),
        ("", b"\xff\xfe", (400, "not_cloudevent")),
        ("", b'{"specversion":"1.0","type":"desk.echo"}', (400, "not_cloudevent")),
        ("", b"[" * 5000 + b"]" * 5000, (422, "too_deep")),
        ("", b'{"data":{}}', (422, "invalid_payload")),
        ("", b'{"type":"desk.low","data":{"order":"a"},"key":"k"}', (422, "invalid_payload")),
        ("", b'{"type":"shop.lookup","data":{"order":[]}}', (422, "invalid_payload")),
        ("", b'{"type":"desk.keyless","data":{"order":"a"}}', (422, "missing_key")),
        ("", b'{"type":"shop.nothing"}', (404, "unknown_type")),
        ("", b'{"type":"onceward.approve"}', (403, "unauthorized")),
        ("", b" " * (MAX_BODY_BYTES + 1), (413, "too_large")),
        *[
            (query, b'{"type":"desk.low","data":{"order":"a"}}', (400, "bad_request"))
            for query in ("wait=301", "wait=-1", "wait=nan", "wait=", "wiat=1", "wait=1&wait=2")
        ],
    ],
    ids=lambda it: str(it)[:40],
)
def test_bad_input_is_refused_with_its_cause(desk, query, body, expected):
    response = desk.ask("POST", f"/v1/actions?{query}", content=body, headers=JSON)
    assert problem_of(response) == expected
    assert desk.effects({"order": "a"}) == 0


def test_a_whole_number_may_be_written_with_a_point(desk):
    action = desk.propose("shop.lookup", new_order(), attributes={"actionversion": 2.0}).json()
    assert action["version"] == 2


def test_the_console_is_mounted(guarded):
    page = guarded.ask("GET", "/console", follow_redirects=True)
    assert page.headers["content-type"].startswith("text/html")
    assert page.url.path.startswith("/console/")


def test_a_body_without_a_length_is_cut_off_at_the_limit(desk):
    connection = HTTPConnection("127.0.0.1", desk.sidecar.port, timeout=60)
    connection.putrequest("POST", "/v1/actions")
    connection.putheader("transfer-encoding", "chunked")
    connection.endheaders(b"%x\r\n%b\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1)))
    assert connection.getresponse().status == 413
    connection.close()


def test_a_wrong_route_or_method_is_a_problem_too(desk):
    assert problem_of(desk.ask("GET", "/v2/actions")) == (404, "no_route")
    assert problem_of(desk.ask("GET", f"/v1/actions/{'0' * 24}")) == (404, "not_found")
    response = desk.ask("DELETE", "/v1/actions")
    assert (problem_of(response), response.headers["allow"]) == ((405, "no_route"), "POST, GET")


def test_an_action_is_found_by_a_key_of_several_fields(desk):
    line = {"order": new_order()["order"] + " &?/#é", "line": 2}
    action = desk.propose("desk.line", line).json()

    def find(key):
        return desk.ask("GET", "/v1/actions", params={"type": "desk.line", "key": key})

    assert find([line["order"], 2]).json()["id"] == find(action["key"]).json()["id"] == action["id"]
    assert find(json.dumps([line["order"], 2], indent=1)).json()["id"] == action["id"]
    assert problem_of(find([line["order"], 3])) == (404, "not_found")
    assert problem_of(find(line["order"])) == (422, "missing_key")


def test_a_lookup_without_its_scope_is_not_told_that_nothing_happened(desk):
    response = desk.ask("GET", "/v1/actions?type=shop.lookup&key=a")
    assert problem_of(response) == (422, "missing_key")


def test_a_cancel_stops_an_action_that_has_not_been_sent(desk):
    order = new_order()
    later = {"notbefore": "2999-01-01T00:00:00Z"}
    id = desk.propose("shop.lookup", order, attributes=later).json()["id"]
    assert desk.ask("POST", f"/v1/actions/{id}/cancel").json()["state"] == "canceled"
    assert desk.effects(order) == 0


def test_a_cancel_that_comes_first_is_remembered(desk):
    order = new_order()
    name = {"type": "shop.lookup", "key": order["order"], "scope": "c"}
    assert desk.propose("onceward.cancel", name).status_code == 202
    assert desk.propose("shop.lookup", order, wait=60).json()["state"] == "canceled"
    assert desk.effects(order) == 0


def test_a_replayed_cancel_of_a_forgotten_action_is_refused_as_on_kafka(desk):
    name = {"type": "desk.low", "key": new_order()["order"]}
    response = desk.propose("onceward.cancel", name, attributes={"time": "2001-01-01T00:00:00Z"})
    assert problem_of(response) == (422, "too_old")


def test_the_types_come_with_their_schemas(desk):
    types = {it["type"]: it for it in desk.ask("GET", "/v1/types").json()["types"]}
    lookup = types["shop.lookup"]
    assert (lookup["key"], lookup["scope"]) == (["order"], ["customer"])
    assert lookup["description"].startswith("Charge an order")
    assert lookup["schema"]["properties"]["cents"]["type"] == "integer"


def test_the_stream_of_one_action_runs_from_its_state_to_its_ending(desk):
    order = new_order("hold")
    id = desk.propose("shop.lookup", order).json()["id"]
    desk.held(order)
    with desk.http.stream("GET", f"/v1/changes?id={id}") as response:
        events = events_of(response)
        assert next(events)["state"] == "running"
        desk.release(order)
        assert [it["state"] for it in events] == ["succeeded"]


def test_the_stream_shows_only_the_types_of_the_credential(guarded):
    headers = {"authorization": f"Bearer {token_of('clerk')}"}
    with guarded.http.stream("GET", "/v1/changes", headers=headers) as response:
        guarded.propose("shop.lookup", new_order(), "bot", wait=60)
        own = guarded.propose("desk.low", new_order(), "bot", wait=60).json()
        assert next(events_of(response))["id"] == own["id"]
