"""The `http` handler takes only positive proof for "applied" and for "absent" (R17)."""

import json
import re
from uuid import UUID

import pytest
import yaml

from tests.handlers import cases
from tests.handlers.test_http import LIST, answers, declared, key_sent

ID = {"result": {"id": "/id"}}
PAGE = b"\n<!-- gateway --><html lang=en>Sign in</html>"
OTHER = {"ref": "other"}
CURSOR = {"by": "cursor", "at": "/n", "parameter": "page"}
NUMBER = {"by": "number", "parameter": "page", "first": 1}


async def after_a_lost_send(server, get, **changes):
    """The first send gets 500, and a second would succeed. Gives the state and the sends."""

    def answer(request):
        if request.method == "POST":
            return 201 if server.writes[1:] else 500, {}
        got = get(request) if callable(get) else get
        return got if isinstance(got, tuple) else (200, got)

    server.answer = answer
    lookup = changes if "path" in changes else LIST | changes
    action = await declared(server, lookup=lookup).run({"id": "1"}, backoff=100)
    assert not action.alarms
    return action.state, len(server.writes)


FOUND, RESENT, NO_EVIDENCE = ("succeeded", 1), ("succeeded", 2), ("unknown", 1)


@pytest.mark.parametrize(
    ("answer", "call"),
    [
        ((200, PAGE), ID),
        ((200, PAGE), {}),
        ((200, PAGE), ID | {"statuses": {200: "applied"}}),
        ((200, {"ok": False}), {}),
        ((200, {"errors": [{"message": "no"}], "id": 1}), ID),
        ((200, {"Status": "error"}), {}),
        ((200, {"status": "FAILED", "id": 1}), ID),
        ((200, {"status": "fail"}), {}),
        ((201, {"id": None}), ID),
        ((204, b""), ID),
        ((200, {"state": "no"}), {"result": {"id": "/id", "state": "/state"}}),
    ],
)
async def test_a_success_without_its_proof_is_ambiguous(scripted, answer, call):
    answers(scripted, answer)
    action = await declared(scripted, **call).run({"id": "1"})
    assert (action.state, len(scripted.writes)) == ("unknown", 1)


@pytest.mark.parametrize(
    ("answer", "call", "result"),
    [
        ((200, b"OK"), {}, {}),
        ((200, {"id": 0, "errors": [], "text": "<html>"}), ID, {"id": 0}),
        ((201, {"id": 1, "error": "what was filed"}), ID, {"id": 1}),
        ((200, PAGE), {"statuses": {200: "applied"}}, {}),
        ((409, b"It exists."), ID | {"statuses": {409: "applied"}}, {"id": None}),
        ((200, {"done": 1}), ID | {"applied_if": {"/done": 1}}, {"id": None}),
    ],
)
async def test_a_success_with_its_proof_is_applied(scripted, answer, call, result):
    answers(scripted, answer)
    action = await declared(scripted, **call).run({"id": "1"})
    assert (action.state, action.result) == ("succeeded", result)


async def test_a_missing_result_is_named_and_the_rest_of_the_reply_is_not_stored(scripted):
    answers(scripted, (201, {"ID": 1, "client_secret": "hunter22"}))
    action = await declared(scripted, **ID).run({"id": "1"})
    assert "HTTP 201 lacks the declared result at /id" in str(action.history)
    assert "hunter22" not in str(action.history)


async def test_the_lookup_supplies_a_result_that_the_reply_lacks(scripted):
    answers(
        scripted, (204, b""), lambda _: (200, {"items": [{"ref": key_sent(scripted), "id": 7}]})
    )
    action = await declared(scripted, lookup=LIST | ID, **ID).run({"id": "1"})
    assert (action.result, len(scripted.writes)) == ({"id": 7}, 1)


@pytest.mark.parametrize(
    ("page", "pages"),
    [
        ({"items": [OTHER], "next_cursor": "2"}, CURSOR),
        ({"items": [OTHER], "onward": "abc"}, CURSOR),
        ({"items": [], "meta": {"after": 17}}, CURSOR),
        ({"items": [OTHER], "n": None, "has_more": True}, CURSOR),
        ({"items": [], "nextPageToken": "2"}, CURSOR | {"optional": True}),
        ({"items": [], "links": [{"rel": "next", "href": "/2"}]}, "link_header"),
        ({"items": [OTHER], "@odata.nextLink": "/2"}, "none"),
        ({"items": [OTHER], "total_count": 2}, "none"),
        ((200, {"items": [OTHER]}, {"x-total-count": "2"}), "none"),
        ({"items": [], "total": 1}, NUMBER),
        ({"items": [], "incomplete_results": True}, "none"),
        ({"items": None, "errors": ["the database is down"]}, "none"),
        ({"items": [], "ok": False}, "none"),
    ],
)
async def test_a_list_that_may_go_on_is_no_proof_of_absence(scripted, page, pages):
    assert await after_a_lost_send(scripted, page, pages=pages) == NO_EVIDENCE


@pytest.mark.parametrize(
    ("page", "pages"),
    [
        ({"items": None, "total": 0}, "none"),
        ({"items": None}, NUMBER),
        ({"items": [OTHER], "n": None, "kind": "list", "nextSyncToken": "x"}, CURSOR),
        ({"items": [OTHER], "n": False}, CURSOR),
        ({"items": [OTHER]}, CURSOR),
        ({"items": [], "kind": "list"}, CURSOR),
        ({"items": [OTHER], "kind": "list", "has_more": False}, CURSOR),
        ({"items": [OTHER], "kind": "list", "total": 1}, CURSOR),
        ({"items": [OTHER], "kind": "list"}, CURSOR | {"optional": True}),
    ],
)
async def test_a_list_that_has_ended_proves_absence(scripted, page, pages):
    assert await after_a_lost_send(scripted, page, pages=pages) == RESENT


async def test_a_pointer_that_led_to_a_page_may_be_left_out_of_the_last(scripted):
    def page(request):
        return {"items": [OTHER], "kind": "list"} | ({} if request.query else {"n": "2"})

    assert await after_a_lost_send(scripted, page, pages=CURSOR) == RESENT


@pytest.mark.parametrize(
    "empty", [(200, {"items": []}, {"link": '<?page=2>; rel="next"'}), {"items": [], "more": True}]
)
async def test_an_empty_page_with_more_to_come_is_read_past(scripted, empty):
    def page(request):
        pages = {"1": empty, "2": {"items": [{"ref": key_sent(scripted)}]}}
        return pages.get(request.query["page"], {"items": []})

    assert await after_a_lost_send(scripted, page, pages=NUMBER) == FOUND


@pytest.mark.parametrize("move", ["back", "on"])
async def test_an_item_that_changes_its_page_is_found_once(scripted, move):
    def page(request):
        ours, number = {"ref": key_sent(scripted)}, int(request.query["page"])
        before, after = [OTHER, ours], [ours]
        if move == "on":
            before, after = after, before
        is_first_read = len(scripted.requests) == 2
        return {"items": (before if is_first_read else after)[number - 1 : number]}

    assert await after_a_lost_send(scripted, page, pages=NUMBER) == FOUND
    assert len(scripted.requests) <= 4  # One lookup was enough.


@pytest.mark.parametrize(
    "stored",
    [
        lambda key: {"ref": key, "title": "10"},
        lambda key: {"ref": str(UUID(key)), "title": "1"},
        lambda key: {"ref": None, "title": "1", "meta": {"reference": key}},
    ],
)
async def test_an_item_that_holds_the_key_is_never_no_match(scripted, stored):
    equals = {"/ref": "${key}", "/title": "${data.id}"}

    def page(_):
        return {"items": [stored(key_sent(scripted))]}

    assert await after_a_lost_send(scripted, page, equals=equals) == NO_EVIDENCE


async def test_an_item_that_the_provider_only_tidied_is_a_match(scripted):
    equals = {"/ref": "${key}", "/title": " On  fire ", "/amount": "1.50"}

    def page(_):
        return {"items": [{"ref": key_sent(scripted).upper(), "title": "on fire", "amount": 1.5}]}

    assert await after_a_lost_send(scripted, page, equals=equals) == FOUND


@pytest.mark.parametrize(
    ("document", "lookup", "outcome"),
    [
        ({"id": "KEY"}, {}, FOUND),
        ({"state": "paid"}, {"equals": {"/state": "paid"}}, FOUND),
        ({"state": "open"}, {"equals": {"/state": "paid"}}, NO_EVIDENCE),
        ({"found": False}, {}, NO_EVIDENCE),
        ({"error": "there is no KEY"}, {}, NO_EVIDENCE),
        ({"last": "other"}, {"path": "/orders/1", "equals": {"/last": "${key}"}}, RESENT),
    ],
)
async def test_the_one_object_must_show_that_it_is_ours(scripted, document, lookup, outcome):
    def get(_):
        return json.dumps(document).replace("KEY", key_sent(scripted)).encode()

    lookup = {"path": "/things/${key}"} | lookup
    assert await after_a_lost_send(scripted, get, **lookup) == outcome


async def test_the_documented_statuses_do_not_resend_after_a_proxys_503(scripted):
    manual = (cases.ROOT / "docs/handlers/README.md").read_text()
    statuses = yaml.safe_load(re.search(r"statuses: (\{.*?\})", manual)[1])
    answers(scripted, (503, b""))
    action = await declared(scripted, statuses=statuses).run({"id": "1"})
    assert (action.state, len(scripted.writes)) == NO_EVIDENCE
