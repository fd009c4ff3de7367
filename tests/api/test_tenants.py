"""A credential's scopes limit all that it can do or learn."""

import re
import socket
import subprocess
import sys
import uuid
from types import SimpleNamespace

import httpx2
import pytest
from pydantic import ValidationError

from onceward.api.application import ROUTES
from onceward.client import Client
from onceward.client.context import conversation
from onceward.client.toolbox import load_tools
from onceward.console.app import build_console
from onceward.core.identity import action_id, external_key
from onceward.core.reach import Reach
from onceward.errors import SetupError
from onceward.settings.http import Credential
from onceward.settings.model import Settings
from tests.api import tenant_handlers
from tests.api.desk import HANDLERS, new_order, open_desk, token_of
from tests.support.ports import free_port
from tests.support.sidecars import environment, wait_for

UUID = "6F9619FF-8B86-4011-B42D-00C04FC964FF"
ROLES = ("agent", "viewer", "approver", "operator")
OTHERS = {
    f"{name}-{role}": {"role": role, "scopes": scopes}
    for name, scopes in (("acme", ["acme"]), ("any-acme", ["acme*", "gl?bex"]))
    for role in ROLES
}
CREDENTIALS = OTHERS | {
    "globex": {"role": "agent", "scopes": ["globex"]},
    "upper": {"role": "agent", "scopes": [UUID]},
    "pair": {"role": "agent", "scopes": [[42, "eu"]]},
    "by-old-name": {"role": "agent", "scopes": ["acme"], "types": ["t.former"]},
    "root": {"role": "agent"},
    "oncall": {"role": "operator"},
}
SETTINGS = {
    "handlers": [*HANDLERS, "tests.api.tenant_handlers"],
    "credentials": {name: it | {"token": token_of(name)} for name, it in CREDENTIALS.items()},
}
LATER = {"notbefore": "2999-01-01T00:00:00Z"}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with open_desk(tmp_path_factory.mktemp("tenants"), **SETTINGS) as made:
        assert made.propose("t.unscoped", {"note": "first"}, "root").is_success
        yield made


def note(**more):
    return {"note": uuid.uuid4().hex, **more}


THEIRS = {
    "pay-approval": "desk.scoped",
    "lose-unknown": "shop.writeonly",
    "pay-done": "shop.lookup",
}


def requests_about(order, type):
    """By route, the requests that are aimed at one of Globex's actions."""
    id = action_id("onceward", type, "globex", order)
    data, name = {"order": order, "customer": "globex"}, {"type": type, "key": order}
    why, ticked = {"reason": "because"}, {"action": f"{id}:1", "stalled": f"{id}:1"}
    key = external_key(id, "charge")
    proposals = [
        {"type": type, "data": data},
        {"type": type, "data": data | {"cents": 7}, "actionversion": 2},
        {"type": type, "data": data | {"order": "new"}, "supersedes": order},
        {"type": type, "data": data, "actionscope": "acme"},
        {"type": "onceward.cancel", "data": name | {"scope": "globex"}},
    ]
    terms = [{"q": it} for it in (id, key, order, "globex", "their-chat")]
    terms += [{"scope": "globex", "key": order}, {"correlation": "their-chat"}, {"type": type}]
    verbs = ("resolve", "retry", "approve", "deny", "cancel", "override", "acknowledge")
    return {
        "POST /v1/actions": [{"json": it} for it in proposals],
        "GET /v1/actions": [{"params": name | {"scope": "globex", "wait": 0.1}}, {"params": name}],
        "GET /v1/actions/{id}": [{}, {"params": {"wait": 0.1}}],
        "POST /v1/actions/{id}/cancel": [{"json": why}],
        "POST /v1/actions/{id}/approval": [{"json": why | {"decision": "deny", "digest": "d"}}],
        "POST /v1/actions/{id}/resolution": [{"json": why | {"finding": "unverifiable"}}],
        "POST /v1/actions/{id}/retry": [{"json": why}],
        "GET /v1/changes": [{"params": {"id": id, "wait": 0.1}}, {"params": {"wait": 0}}],
        "POST /v1/callbacks/{provider}": [{"params": {"key": key}, "json": {"status": "ok"}}],
        "GET /console/actions": [{"params": it} for it in terms],
        "GET /console/actions/{id}": [{}],
        "POST /console/actions/{id}/{verb}": [{"verb": it, "data": {}} for it in verbs],
        "POST /console/recheck": [{"data": ticked}],
        "POST /console/retry": [{"data": ticked}],
    }, id


LISTS = [
    "GET /v1/types",
    "GET /console/",
    "GET /console/overview",
    "GET /console/stalled",
    "POST /console/stalled",
    "GET /console/{path:path}",
    "POST /console/sign-out",
]
FLEET_WIDE = [
    "POST /v1/reads",
    "POST /v1/outcomes",
    "POST /v1/incidents",
    "GET /v1/drain",
    "GET /v1/budgets",
    "GET /console/budgets",
    "GET /console/incidents",
    "GET /console/lookups",
    "GET /console/pauses",
    "POST /console/pause",
    "POST /console/resume",
    "GET /console/dead",
    "GET /console/dead/{id}",
    "POST /console/dead/{verb}",
    "POST /console/dead/{id}/{verb}",
]
PUBLIC = [
    "GET /healthz",
    "GET /readyz",
    "GET /metrics",
    "POST /console/sign-in",
    "GET /console/console.css",
    "GET /console/icon.svg",
]
TIMES = re.compile(r"<time.*?</time>|<text.*?</text>|(since|until)=[^&\"]*| x=\"[\d.]+%\"")


def walk(desk, by):
    """Every answer that a credential gets, without the time of day."""
    page = desk.ask("GET", "/console/no-page", by).text
    form = {"csrf": "".join(re.findall(r'name="csrf" value="(\w+)"', page)[:1])}
    form |= {"why": "because", "revision": "1", "target": "all", "paused": "all"}

    def ask(route, id="0", verb="dismiss", **more):
        method, path = route.replace("{path:path}", "no-page").split()
        if method == "POST" and path.startswith("/console"):
            more["data"] = form | more.get("data", {})
        got = desk.ask(method, path.format(id=id, verb=verb, provider="writeonly"), by, **more)
        headers = {it: got.headers.get(it) for it in ("location", "onceward-answer")}
        return route, more, got.status_code, headers, TIMES.sub("", got.text)

    for route in PUBLIC:
        assert not re.search("globex|their-chat|lose-unknown", ask(route)[-1])
    assert {ask(route)[2] for route in FLEET_WIDE} == {403}
    answers = [ask(route) for route in LISTS]
    for order, type in THEIRS.items():
        aimed, id = requests_about(order, type)
        answers += [ask(route, id, **it) for route, requests in aimed.items() for it in requests]
    return answers


def test_the_walk_covers_every_route_and_page():
    backend = SimpleNamespace(settings=Settings(), engine=SimpleNamespace())
    backend.engine.key_rules = SimpleNamespace(cached=None)
    pages = build_console(backend).routes
    served = {f"{it.method} {it.path}" for it in ROUTES}
    served |= {f"{method} /console{it.path}" for it in pages for method in it.methods - {"HEAD"}}
    assert served == {*requests_about("o", "t")[0], *LISTS, *FLEET_WIDE, *PUBLIC}


def test_another_tenants_actions_change_no_answer_and_are_not_changed(desk):
    own = desk.propose("t.field", note(), "acme-agent", wait=60).json()
    before = {by: walk(desk, by) for by in OTHERS}
    theirs, chat = [], {"correlationid": "their-chat"}
    for order, type in THEIRS.items():
        query = {"attributes": chat, "wait": 60, "until": "blocked"}
        theirs.append(desk.propose(type, {"order": order}, "globex", **query).json())
        assert theirs[-1]["id"] == requests_about(order, type)[1]
    assert [it["state"] for it in theirs] == ["awaiting_approval", "unknown", "succeeded"]

    for by in OTHERS:
        for now, then in zip(walk(desk, by), before[by], strict=True):
            assert now == then, by
    assert [desk.ask("GET", f"/v1/actions/{it['id']}", "globex").json() for it in theirs] == theirs
    assert theirs[0]["id"] in desk.ask("GET", "/console/", "oncall").text
    for by in ("acme-viewer", "any-acme-viewer"):
        assert own["id"] in desk.ask("GET", "/console/actions", by).text
        assert "t.field <small>" in desk.ask("GET", "/console/overview", by).text


def test_a_tenant_decides_on_its_own_actions(desk):
    action = desk.blocked("desk.scoped", {"order": "pay-own"}, "acme-agent")
    assert action["id"] in desk.ask("GET", "/console/", "acme-approver").text
    assert desk.ask("GET", f"/console/actions/{action['id']}", "acme-approver").is_success
    digest = action["explanation"]["approval"]["digest"]
    answer = {"decision": "approve", "reason": "fine", "digest": digest}
    desk.ask("POST", f"/v1/actions/{action['id']}/approval", "acme-approver", json=answer)
    assert desk.ending(action["id"], "acme-agent")["result"]["customer"] == "acme"


def test_a_stream_has_no_byte_for_the_changes_of_others(desk):
    headers = {"authorization": f"Bearer {token_of('acme-viewer')}"}
    with desk.http.stream("GET", "/v1/changes", headers=headers) as stream:
        lines = filter(None, stream.iter_lines())
        assert next(lines) == ":"
        for by in ("globex", "globex", "globex"):
            desk.propose("t.field", note(), by, wait=60)
        desk.propose("t.unscoped", note(), "root", wait=60)
        own = desk.propose("t.field", note(), "acme-agent", wait=60).json()
        assert next(lines) == "event: action"
        assert own["id"] in next(lines)


@pytest.mark.parametrize(
    ("by", "type", "scope"),
    [
        ("acme-agent", "t.field", "acme"),
        ("acme-agent", "t.attribute", "acme"),
        ("upper", "t.uuid", UUID.lower()),
        ("pair", "t.pair", '["42","eu"]'),
    ],
)
def test_an_only_scope_is_supplied(desk, by, type, scope):
    data, early = note(), note()
    action = desk.propose(type, data, by, wait=60).json()
    assert (action["state"], action["scope"]) == ("succeeded", scope)
    found = desk.ask("GET", "/v1/actions", by, params={"type": type, "key": data["note"]})
    assert found.json() == desk.ending(action["id"], by) == action

    desk.propose("onceward.cancel", {"type": type, "key": early["note"]}, by)
    assert desk.propose(type, early, by).json()["state"] == "canceled"

    (tool,) = load_tools([type], 60, desk.url, token=token_of(by))
    assert not {"customer", "region", "actionscope"} & {*tool.schema["properties"]}
    outcome = tool.call(data)
    assert (outcome.state, outcome.more["id"]) == ("succeeded", action["id"])
    with conversation(scope="globex" if type != "t.pair" else [7, "eu"]):
        assert tool.call(data).state in ("refused", "invalid")


def test_several_scopes_leave_the_choice_and_need_one(desk):
    by = "any-acme-agent"
    for type, code in (("t.field", "invalid_payload"), ("t.attribute", "missing_key")):
        assert desk.propose(type, note(), by).json()["code"] == code
    assert desk.propose("t.field", note(customer="acme-eu"), by).is_success
    assert desk.propose("t.field", note(customer="*"), by).status_code == 403
    (tool,) = load_tools(["t.field"], 60, desk.url, token=token_of(by))
    assert "customer" in tool.schema["required"]


def test_a_tenant_has_no_unscoped_type_or_action(desk):
    id = desk.propose("t.unscoped", data := note(), "root", wait=60).json()["id"]
    name = {"type": "t.unscoped", "key": data["note"]}
    for by in ("acme-agent", "any-acme-agent"):
        assert desk.ask("GET", f"/v1/actions/{id}", by).status_code == 404
        assert desk.ask("GET", "/v1/actions", by, params=name).status_code == 403
        assert desk.propose("t.unscoped", data, by).status_code == 403
        assert desk.propose("onceward.cancel", name, by).status_code == 403
        with Client(desk.url, token=token_of(by)) as client:
            assert "t.unscoped" not in [it.type for it in client.types()]


def test_a_former_type_name_has_the_same_limits(desk):
    action = desk.propose("t.former", data := note(), "by-old-name", wait=60).json()
    assert desk.ending(action["id"], "by-old-name")["result"] == "acme"
    assert desk.propose("t.renamed", data, "by-old-name").json()["id"] == action["id"]
    assert desk.propose("t.field", data, "by-old-name").status_code == 403
    for type in ("t.former", "t.renamed"):
        assert desk.propose(type, data | {"customer": "acme"}, "globex").status_code == 403
        name = {"type": type, "key": data["note"], "scope": "acme"}
        assert desk.ask("GET", "/v1/actions", "globex", params=name).status_code == 404


def test_a_validator_cannot_move_an_action_to_another_tenant(desk):
    theirs = desk.propose("t.moved", data := note(customer="globex"), "globex", wait=60).json()
    for moved in (
        data | {"customer": "acme/globex"},
        note(customer="acme/globex"),
        note(customer="acme/"),
    ):
        action = desk.propose("t.moved", moved, "any-acme-agent", wait=60)
        assert (action.json()["state"], action.json()["links"]) == ("failed", [])
        assert theirs["id"] not in action.text
    within = desk.propose("t.moved", note(customer="acme/acme-eu"), "any-acme-agent", wait=60)
    assert within.json()["result"] == "acme-eu"


@pytest.mark.parametrize(
    ("how", "customer", "state"),
    [(how, "acme/globex", "failed") for how in ("note", "customer", "whole")]
    + [("note", "acme", "succeeded")],
)
def test_a_scope_that_a_validator_has_made_unreadable_is_not_the_tenants(
    desk, how, customer, state
):
    action = desk.propose("t.hidden", note(customer=customer, how=how), "any-acme-agent", wait=60)
    assert action.json()["state"] == state


def test_the_tool_of_an_action_function_takes_its_credentials_only_scope(desk, monkeypatch):
    tool, data = tenant_handlers.function.tool, note()
    monkeypatch.setenv("ONCEWARD_URL", desk.url)
    for by, result in (("acme-agent", "for ACME"), ("globex", "for GLOBEX")):
        monkeypatch.setenv("ONCEWARD_TOKEN", token_of(by))
        assert result in tool(**data)
    for by in ("root", "any-acme-agent"):
        monkeypatch.setenv("ONCEWARD_TOKEN", token_of(by))
        with pytest.raises(SetupError, match="with conversation"):
            tool(**data)
    monkeypatch.setenv("ONCEWARD_TOKEN", token_of("nobody"))
    assert "no credential has this token" in tool(**data)


def test_a_tool_that_only_reads_is_not_offered_to_a_tenant(desk):
    for by, offered in (("root", True), ("acme-agent", False), ("any-acme-agent", False)):
        assert ("t.reads" in desk.ask("GET", "/v1/types", by).text) == offered


@pytest.mark.parametrize(("asked", "sent"), [("t.former", "t.renamed"), ("t.renamed", "t.former")])
def test_a_stream_of_one_type_has_its_every_name(desk, asked, sent):
    headers = {"authorization": f"Bearer {token_of('acme-viewer')}"}
    with desk.http.stream("GET", f"/v1/changes?type={asked}&wait=30", headers=headers) as stream:
        lines = filter(None, stream.iter_lines())
        assert next(lines) == ":"
        desk.propose("t.field", note(), "acme-agent", wait=60)
        desk.propose(sent, note(), "globex", wait=60)
        own = desk.propose(sent, note(), "acme-agent", wait=60).json()
        assert next(lines) == "event: action"
        assert own["id"] in next(lines)


def test_a_key_from_before_a_type_was_scoped_is_used_and_shows_nothing(tmp_path):
    done, waiting = note(), note()
    with open_desk(tmp_path, **SETTINGS) as desk:
        old = desk.propose("t.unscoped", done, "root", wait=60).json()
        pending = desk.propose("t.unscoped", waiting, "root", attributes=LATER).json()
    with open_desk(tmp_path, **SETTINGS, scoped=["t.unscoped"]) as desk:
        by, name = "acme-agent", {"type": "t.unscoped", "key": waiting["note"]}
        for refused in (
            desk.propose("t.unscoped", done, by),
            desk.propose("t.unscoped", waiting | {"more": 1}, by, attributes={"actionversion": 2}),
            desk.propose("t.unscoped", note(), by, attributes={"supersedes": waiting["note"]}),
            desk.propose("onceward.cancel", name, by),
        ):
            assert (refused.status_code, refused.json()["code"]) == (409, "refused")
            assert not re.search(f"{old['id']}|{pending['id']}|secret", refused.text)
        missing = desk.ask("GET", "/v1/actions", by, params=name)
        assert (missing.status_code, pending["id"] in missing.text) == (404, False)
        assert desk.ask("GET", f"/v1/actions/{pending['id']}", "root").json() == pending


def test_a_tombstone_is_found_only_by_a_name_in_the_tenants_scopes(tmp_path):
    with open_desk(tmp_path, **SETTINGS, retention=1) as desk:
        id = desk.propose("t.field", data := note(), "globex", wait=60).json()["id"]
        wait_for(lambda: desk.ending(id, "root").get("retired"), "burial")
        name = {"type": "t.field", "key": data["note"], "scope": "globex"}
        assert desk.ask("GET", "/v1/actions", "globex", params=name).json()["retired"]
        assert desk.propose("t.field", data, "globex").headers["onceward-answer"] == "duplicate"
        assert desk.ask("GET", "/v1/actions", "acme-agent", params=name).status_code == 404
        assert desk.ask("GET", f"/v1/actions/{id}", "acme-agent").status_code == 404
        for by in ("acme-viewer", "any-acme-viewer"):
            for terms in ({"q": id}, {"key": data["note"], "scope": "globex"}):
                page = desk.ask("GET", "/console/actions", by, params=terms)
                assert "No action matches" in page.text


def test_an_erased_action_is_a_duplicate_for_its_tenant_and_none_for_others(tmp_path):
    with open_desk(tmp_path, **SETTINGS) as desk:
        id = desk.propose("t.field", data := note(), "globex", wait=60).json()["id"]
        erase = ["erase", "--scope", "globex", "--why", "asked", "--yes"]
        env = environment({"embedded": True, "data_dir": tmp_path / "data"})
        subprocess.run([sys.executable, "-m", "onceward", *erase], env=env, check=True, timeout=90)
        assert desk.ending(id, "root")["scope"] == ""
        assert desk.propose("t.field", data, "globex").headers["onceward-answer"] == "duplicate"
        assert desk.ask("GET", f"/v1/actions/{id}", "any-acme-agent").status_code == 404


def test_a_full_backlog_gives_a_tenant_no_count_and_no_known_key(tmp_path):
    with open_desk(tmp_path, **SETTINGS, max_backlog=2, concurrency=1) as desk:
        desk.propose("shop.lookup", blocker := new_order("hold"), "root")
        desk.held(blocker)
        wait_for(lambda: desk.propose("shop.lookup", new_order(), "root").is_error, "overload")
        own = desk.propose("shop.lookup", new_order(customer="acme"), "acme-agent")
        assert (own.status_code, re.findall(r"\d", own.json()["detail"])) == (429, [])
        for order in (blocker, new_order()):
            assert desk.propose("shop.lookup", order, "acme-agent").status_code == 403
        desk.release(blocker)


@pytest.mark.slow
async def test_mcp_over_http_serves_each_caller_as_its_own_tenant(desk, request):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    port, data = free_port(), note(customer="initech")
    command = [sys.executable, "-m", "onceward", "mcp", "--url", desk.url, "--port", str(port)]
    server, url = subprocess.Popen(command), f"http://127.0.0.1:{port}/mcp"
    request.addfinalizer(lambda: (server.kill(), server.wait()))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens, "the MCP server")
    for by, scope in (("acme-agent", "acme"), ("globex", "globex")):
        headers = {"authorization": f"Bearer {token_of(by)}"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=90) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            tools = {it.name: it for it in (await client.list_tools()).tools}
            assert "t_unscoped" not in tools
            assert list(tools["t_field"].input_schema["properties"]) == ["note"]
            assert (await client.call_tool("t_field", data)).structured_content["result"] == scope


@pytest.mark.parametrize(
    ("pattern", "scope", "matches"),
    [
        ("acme", "acme-eu", False),
        ("acme", "acme\n", False),
        ("acme", "Acme", False),
        ("acme", "*", False),
        ("acme-*", "acme-eu", True),
        ("*-eu", "acme-eu", True),
        ("*", "", False),
        ("a?c", "abc", False),
        ("a[bc]", "ab", False),
        ("a[bc]?*", "a[bc]?d", True),
        (["acme", "*"], '["acme","eu"]', True),
        (["acme", "*"], '["acme2","eu"]', False),
    ],
)
def test_only_a_star_in_a_credential_is_special(pattern, scope, matches):
    credential = Credential(role="agent", token=token_of("a"), scopes=[pattern])
    assert Reach(scopes=credential.scopes).has("t", scope) == matches


@pytest.mark.parametrize(
    "given",
    [{"scopes": it} for it in ([], None, "acme", [""], [None], [True], [1.10])]
    + [{"scopes": ["acme"], "role": it} for it in ("provider", "monitor", "drain")],
)
def test_scopes_that_could_be_misread_are_refused(given):
    with pytest.raises(ValidationError, match="scope"):
        Credential(**{"role": "agent", "token": token_of("a")} | given)
