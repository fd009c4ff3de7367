"""Who may see and do what in the console, and what it makes of bad requests."""

import asyncio
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest
from starlette.requests import Request

from onceward.app import serving
from onceward.console.drafts import Draft, seal, unseal
from onceward.console.sessions import LIFETIME_S, Sessions
from onceward.console.visit import read_form, status_of
from onceward.errors import BadInput
from onceward.settings.model import Settings
from tests.console.desk import TOKENS, bearer
from tests.support.ports import free_port
from tests.support.sidecars import PATIENCE_S, environment


def get(desk, name, path):
    return desk.http.get(desk.url + path, headers=bearer(name))


def csrf_of(desk, name):
    return re.search(r'name="csrf" value="(\w+)"', get(desk, name, "/pauses").text)[1]


def post(desk, name, path, **fields):
    fields = {"csrf": csrf_of(desk, name), "why": "a reason"} | fields
    return desk.http.post(desk.url + path, headers=bearer(name), data=fields, follow_redirects=True)


@pytest.fixture(scope="module")
def untouched(desk):
    """An unknown action and one that awaits approval, which every test here must leave alone."""
    asking = desk.propose("shop.order.refund")
    views = desk.unknown(), desk.until(asking, "awaiting_approval")
    yield views
    assert tuple(desk.view(it["id"]) for it in views) == views


def test_no_page_is_shown_without_a_credential_that_may_inspect(desk, untouched):
    for path in ("/", "/actions", f"/actions/{untouched[0]['id']}", "/dead", "/overview"):
        anonymous = desk.http.get(desk.url + path)
        assert anonymous.status_code == 401
        assert untouched[0]["key"] not in anonymous.text
        assert get(desk, "agent", path).status_code == 403
    for token, status in ((TOKENS["agent"], 403), ("wrong", 401), ("", 401)):
        answer = desk.http.post(f"{desk.url}/sign-in", data={"token": token})
        assert (answer.status_code, answer.headers.get("set-cookie")) == (status, None)


def test_each_decision_needs_its_role(desk, untouched):
    unknown, asking = untouched
    answer = {"revision": asking["revision"], "digest": asking["explanation"]["approval"]["digest"]}
    for name in ("on-call", "audit"):
        for verb in ("approve", "deny"):
            assert post(desk, name, f"/actions/{asking['id']}/{verb}", **answer).status_code == 403
    verbs = ("resolve", "cancel", "override", "acknowledge")
    paths = ["/recheck", "/pause", "/resume", "/stalled", "/dead/0/redrive", "/dead/dismiss"]
    fields = {"revision": unknown["revision"], "finding": "unverifiable", "target": "all"}
    for name in ("finance", "audit"):
        for path in paths + [f"/actions/{unknown['id']}/{verb}" for verb in verbs]:
            assert post(desk, name, path, **fields).status_code == 403, (name, path)


def test_a_form_needs_the_token_of_its_own_session(desk, untouched):
    path, revision = f"/actions/{untouched[1]['id']}/cancel", untouched[1]["revision"]
    for csrf in ("", "é", csrf_of(desk, "audit")):
        answer = post(desk, "on-call", path, csrf=csrf, revision=revision)
        assert answer.status_code == 403
        assert "not from your session" in answer.text


def test_a_host_name_that_is_not_listed_is_refused(desk):
    headers = bearer("on-call") | {"host": "elsewhere.invalid"}
    assert desk.http.get(f"{desk.url}/", headers=headers).status_code == 403


def test_a_credential_for_some_types_sees_and_touches_no_others(desk, untouched):
    own, other = untouched
    for path in ("/?limit=500", "/actions?limit=500"):
        text = get(desk, "payouts", path).text
        assert own["key"] in text
        assert other["key"] not in text
    assert "No action matches" in get(desk, "payouts", f"/actions?q={other['id']}").text
    assert "refund" not in get(desk, "payouts", "/overview").text
    for path in (f"/actions/{other['id']}", "/dead", "/dead/0", "/incidents"):
        assert get(desk, "payouts", path).status_code == 403
    cancel = f"/actions/{other['id']}/cancel"
    assert post(desk, "payouts", cancel, revision=other["revision"]).status_code == 403
    assert post(desk, "payouts", "/pause", target="all").status_code == 403
    assert post(desk, "payouts", "/recheck", action=f"{other['id']}:1").status_code == 404


def test_a_credential_for_some_types_reads_no_pause_of_another(desk):
    target = ("--type", "shop.private", "--why", "a private matter")
    for command in (["pause", "--force"], ["resume"]):
        desk.command(*command, *target)
        assert "a private matter" in get(desk, "on-call", "/pauses").text
        assert not any("private" in get(desk, "payouts", path).text for path in ("/", "/pauses"))


@pytest.mark.parametrize(("provider", "warned"), [("bank", False), ("bnak", True)])
def test_a_pause_of_a_misspelt_provider_is_refused_unless_forced(desk, provider, warned):
    fields = {"target": "provider", "provider": provider, "revision": 1}
    answer = post(desk, "on-call", "/pause", **fields)
    assert ("Did you mean &#39;bank&#39;?" in answer.text) == warned
    if warned:
        assert f"<h2>provider:{provider} " not in get(desk, "on-call", "/pauses").text
        post(desk, "on-call", "/pause", **fields, force="yes")
    cards = get(desk, "on-call", "/pauses").text.split("<section")
    desk.command("resume", "--provider", provider, "--why", "it was a test")
    (card,) = [it for it in cards if f"<h2>provider:{provider} " in it]
    assert ("may stop nothing" in card) == warned


def test_bad_requests_are_told_what_is_wrong(desk, untouched):
    unknown = untouched[0]
    for path, words in {
        "/actions/xyz": "no action",
        "/actions?state=done": "the states are",
        "/actions?type=shop.nope": "no type is named",
        "/actions?cursor=x": "first page",
        "/actions?q=" + "k" * 600: "512 characters",
        "/?limit=501": "500 actions",
        "/?limit=%C2%B2": "whole number",
        "/dead/x": "dead letter has that id",
    }.items():
        answer = get(desk, "on-call", path)
        assert 400 <= answer.status_code < 500, path
        assert words in answer.text, path
        assert "default-src 'none'" in answer.headers["content-security-policy"]
    good = {"revision": unknown["revision"], "finding": "unverifiable"}
    for wrong, words in [
        ({"revision": ""}, "whole number"),
        ({"why": " "}, "say why"),
        ({"why": "y" * 1001}, "1000 characters"),
        ({"finding": "fine"}, "choose what"),
        ({"finding": "not_applied", "send": "2"}, "name the last send"),
        ({"result": "1" * 1_050_000}, "form can hold"),
    ]:
        answer = post(desk, "on-call", f"/actions/{unknown['id']}/resolve", **good | wrong)
        assert 400 <= answer.status_code < 500
        assert words in answer.text


@pytest.mark.parametrize("then", ["//elsewhere.invalid", "/../v1", "https://elsewhere.invalid"])
def test_signing_in_leads_only_to_a_page_of_the_console(desk, then):
    answer = desk.http.post(f"{desk.url}/sign-in", data={"token": TOKENS["audit"], "then": then})
    desk.http.cookies.clear()
    assert answer.headers["location"] == "/console/"


def test_a_session_ends_with_its_lifetime_or_its_token_and_cannot_be_edited():
    def sessions(at=0, namespace="shop", **tokens):
        boss = {"role": "operator", "token": "b" * 16}
        credentials = {"ann": {"role": "viewer", "token": "a" * 16} | tokens, "boss": boss}
        return Sessions(Settings(credentials=credentials, namespace=namespace), lambda: at)

    cookie = sessions().begin("a" * 16)
    assert sessions(LIFETIME_S - 1).of_cookie(cookie).caller.name == "ann"
    assert sessions(token="n" * 16, previous_token="a" * 16).of_cookie(cookie)
    assert not sessions(LIFETIME_S).of_cookie(cookie)
    assert not sessions(token="n" * 16).of_cookie(cookie)
    assert not sessions(namespace="other").of_cookie(cookie)
    for edited in (cookie.replace("ann", "boss"), cookie.replace("~0~", "~9~"), "ann~é", ""):
        assert not sessions().of_cookie(edited)


def test_a_draft_is_read_only_with_its_credentials_key():
    draft = Draft("/pause", [("why", "ñ <b>")], 409, "it changed")
    cookie = seal(draft, "ann")
    assert unseal(cookie, "ann") == draft
    assert not any([unseal(cookie, "bo"), unseal("A" + cookie, "ann"), unseal("é.é", "ann")])


@contextmanager
def alone(settings):
    settings = {"http": f"127.0.0.1:{free_port()}"} | settings
    command = [sys.executable, "-m", "onceward", "console"]
    with subprocess.Popen(command, env=environment(settings), stdout=subprocess.PIPE) as process:
        try:
            yield process, lambda: process.stdout.readline().decode().split()[-1]
        finally:
            process.kill()


def test_alone_it_makes_its_own_tokens_and_needs_no_kafka(desk, untouched):
    settings = {name: desk.fleet.settings[name] for name in ("redis", "namespace")}
    with alone(settings) as (process, last_word), httpx2.Client(trust_env=False) as http:
        url, token = last_word(), last_word()
        http.timeout = PATIENCE_S
        assert http.get(url).status_code == 401
        page = http.post(f"{url}sign-in", data={"token": token}, follow_redirects=True).text
        assert untouched[0]["key"] in http.get(url, params={"limit": 500}).text
        assert "dead letters could not be read" in page
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 0


def test_an_outage_of_the_store_is_a_page_that_says_so(desk, own_redis):
    settings = {"redis": own_redis.url, "credentials": desk.fleet.settings["credentials"]}
    with alone(settings) as (_, last_word):
        url = last_word()
        assert "No action needs a person" in desk.http.get(url, headers=bearer("audit")).text
        assert desk.http.get(f"{url}overview", headers=bearer("audit")).status_code == 200
        own_redis.kill()
        answer = desk.http.get(url, headers=bearer("audit"))
        assert answer.status_code == 503
        assert "Not available" in answer.text


async def test_a_form_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(serving, "BODY_TIMEOUT_S", 0.01)
    request = Request({"type": "http", "headers": []}, asyncio.Event().wait)
    with pytest.raises(BadInput, match="whole body") as refusal:
        await asyncio.wait_for(read_form(request), PATIENCE_S)
    assert status_of(refusal.value) == 408
