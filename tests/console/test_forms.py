"""Forms that are stale, sent twice or interrupted, in Chromium, judged by the provider's ledger."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from onceward.app import status
from onceward.cli import actions
from tests.console.desk import TOKENS, bearer, follow, new_key
from tests.console.test_decisions import decided, submit
from tests.console.test_guards import alone, csrf_of
from tests.console.test_inbox import refuse
from tests.support.provider import Act
from tests.support.sidecars_topics import event
from tests.support.tcp_proxy import TcpProxy, in_a_thread


class Outage(TcpProxy):
    """It is down from the moment that it has lost a reply, or when told, until it is mended."""

    down = False

    async def _serve(self, from_client, to_client):
        if not self.down:
            dropped = self.dropped
            await super()._serve(from_client, to_client)
            if self.dropped > dropped:
                self._tasks.discard(asyncio.current_task())
                await self._fail()

    async def _fail(self):
        self.down = True
        await self.cut()

    def fail(self):
        asyncio.run_coroutine_threadsafe(self._fail(), self._server.get_loop()).result(60)


@pytest.fixture(scope="module")
def second(desk):
    """Another console process, which has no handlers, and the proxy between it and Redis."""
    settings = desk.fleet.settings
    port = urlsplit(settings["redis"]).port
    with in_a_thread(Outage(port)) as proxy:
        own = {name: settings[name] for name in ("namespace", "credentials", "kafka")}
        own |= {"redis": settings["redis"].replace(str(port), str(proxy.port))}
        with alone(own) as (_, last_word):
            yield last_word().rstrip("/"), proxy


@pytest.fixture(scope="module")
def lost_charges(desk):
    """A charge takes seconds to become unknown, so they all start together."""
    return [desk.lost("shop.order.charge", customer=new_key()) for _ in range(3)]


def fields_of(page, section):
    form = page.locator(f"#{section} form")
    return form.evaluate("it => Object.fromEntries(new FormData(it))")


def press(page, button):
    return follow(page.get_by_role("button", name=button)).status


def test_a_form_outlives_a_duplicate_delivery_and_a_failed_lookup(desk, lost_charges, visit):
    action = desk.until(lost_charges.pop(), "unknown")
    asking = desk.until(desk.propose("shop.order.refund"), "awaiting_approval")
    page = visit("on-call", f"/actions/{action['id']}")
    approver = visit("finance", f"/actions/{asking['id']}")
    for it in (action, asking):
        desk.propose(it["type"], it["key"], customer=it["scope"])
        desk.fleet.until(lambda it=it: desk.view(it["id"])["revision"] > it["revision"])
    recheck = {"finding": "recheck", "reason": "it may be back"}
    url = f"{desk.sidecar.url}/v1/actions/{action['id']}/resolution"
    assert desk.http.post(url, json=recheck, headers=bearer("on-call")).is_success
    desk.until(action["id"], "unknown")

    page.get_by_label("It is there").check()
    page.get_by_label("Result").fill('{"id": 1}')
    assert submit(page, "resolve", "Resolve", "seen").status == 200
    assert submit(approver, "answer", "Approve", "checked").status == 200
    for it in (action, asking):
        desk.until(it["id"], "succeeded")
        assert desk.provider.applied()[it["key"]] == 1


def test_a_form_that_is_sent_again_at_either_console_counts_once(desk, visit, second):
    desk.acts[order := new_key()] = Act(status=500)
    id = desk.until(desk.propose("shop.payout", order), "unknown")["id"]
    page = visit("on-call")
    choice = page.get_by_label("It is not there")
    desk.fleet.until(lambda: page.goto(f"{desk.url}/actions/{id}") and choice.is_enabled())
    expect(page.get_by_label("Recheck")).to_have_count(0)
    choice.check()
    page.locator("#resolve").get_by_label("Why").fill("not on the statement")
    fields = fields_of(page, "resolve")
    # The first of two taps is stored, and the browser shows the answer to the second.
    assert page.request.post(f"{second[0]}/actions/{id}/resolve", form=fields).ok
    assert press(page, "Resolve") == 200
    expect(page.get_by_role("status")).to_contain_text("Recorded")

    desk.until(id, "succeeded")
    path = f"{desk.url}/actions/{id}/resolve"
    assert page.request.post(path, form=fields).ok
    assert page.request.post(path, form=fields | {"finding": "unverifiable"}).status == 409
    assert decided(desk, id, "resolved") == [("on-call", "not on the statement")]
    assert desk.view(id)["effects"][0]["sends"] == 2
    assert desk.provider.applied()[order] == 1


def test_an_approval_counts_once_in_the_console_and_the_api(desk, visit):
    ids = [desk.propose("shop.order.refund") for _ in range(2)]
    tapped, posted = [desk.until(id, "awaiting_approval") for id in ids]
    page = visit("finance", f"/actions/{tapped['id']}")
    page.get_by_label("Why").fill("checked")
    taps = "it => { it.submit(); setTimeout(() => it.submit(), 20); }"
    page.locator("#answer form").evaluate(taps)
    expect(page.get_by_role("status")).to_contain_text("finance gave approval")

    answer = {"decision": "approve", "reason": "checked", "revision": posted["revision"]}
    answer["digest"] = posted["explanation"]["approval"]["digest"]
    url = f"{desk.sidecar.url}/v1/actions/{posted['id']}/approval"
    for _ in range(2):
        assert desk.http.post(url, json=answer, headers=bearer("finance")).is_success
    for it in (tapped, posted):
        desk.until(it["id"], "succeeded")
        assert decided(desk, it["id"], "approved") == [("finance", "checked")]
        assert desk.provider.applied()[it["key"]] == 1


def test_an_outage_and_a_lost_reply_are_told_apart_and_keep_the_text(desk, visit, second):
    (url, proxy), action = second, desk.unknown("shop.booking")
    page = visit("on-call")
    page.goto(f"{url}/actions/{action['id']}")
    page.get_by_label("It is there").check()
    page.get_by_label("Result").fill("ch_1")
    why = 'line 4 of "the statement"\n<b>of today</b>'
    proxy.fail()
    assert submit(page, "resolve", "Resolve", why).status == 503
    expect(page.locator("main")).to_contain_text("Nothing was recorded this time.")
    assert page.url.startswith(f"{url}/actions/{action['id']}?")
    assert page.reload().request.method == "GET"
    expect(page.get_by_label("Why")).to_have_value(why)
    assert desk.view(action["id"])["revision"] == action["revision"]

    proxy.down, interrupted = False, page.url
    page.reload()
    assert desk.view(action["id"])["revision"] == action["revision"]
    proxy.drop_reply_to(b"of today")
    assert press(page, "Send it again") == 503
    expect(page.locator("main")).to_contain_text("may or may not have been recorded")
    assert desk.until(action["id"], "succeeded")["result"] == "ch_1"
    assert press(page, "Send it again") == 503
    expect(page.locator("main")).to_contain_text("Your earlier try may have been")

    proxy.down = False
    assert press(page, "Send it again") == 200
    expect(page.get_by_role("status")).to_contain_text("Recorded")
    assert page.goto(interrupted).status == 200
    assert decided(desk, action["id"], "resolved") == [("on-call", why)]
    assert desk.provider.applied()[action["key"]] == 1


def test_text_outlives_a_sign_in_and_an_action_that_ended(desk, visit):
    action = desk.unknown("shop.booking")
    page = visit("on-call", address := f"/actions/{action['id']}")
    page.get_by_label("It is there").check()
    page.get_by_label("Result").fill("ch_2")
    page.context.clear_cookies()
    assert submit(page, "resolve", "Resolve", "a long story").status == 401
    for token in ("mistyped", TOKENS["on-call"]):
        page.get_by_label("Token").fill(token)
        press(page, "Sign in")
    expect(page.get_by_label("Why")).to_have_value("a long story")
    assert TOKENS["on-call"] not in page.content()
    assert desk.view(action["id"])["state"] == "unknown"

    other = ("--result", "7", "--by", "bo", "--why", "me", "--revision", action["revision"])
    for _ in range(2):
        desk.command("resolve", action["id"], "--applied", *other)
        assert desk.until(action["id"], "succeeded")["result"] == "7"
    assert press(page, "Send it again") == 409
    expect(page.get_by_role("alert")).to_contain_text("bo decided applied: me. It has ended as")
    assert page.url.startswith(f"{desk.url}{address}?")
    page.context.clear_cookies(name=f"onceward-{desk.fleet.settings['namespace']}")
    page.reload()
    page.get_by_label("Token").fill(TOKENS["on-call"])
    press(page, "Sign in")
    for text in ("a long story", "ch_2"):
        expect(page.locator("#typed")).to_contain_text(text)


def test_a_console_without_the_handler_asks_for_the_fields_of_the_result(desk, visit, second):
    action = desk.unknown("shop.wire")
    page = visit("on-call")
    page.goto(f"{second[0]}/actions/{action['id']}")
    page.get_by_label("It is there").check()
    page.get_by_label("id text").fill("0042")
    page.get_by_label("cents").fill("1.00 EUR")
    page.get_by_label("status").select_option("pending")
    assert submit(page, "resolve", "Resolve", "seen").status == 400
    expect(page.get_by_role("alert")).to_contain_text("cents: Input should be a valid integer")
    page.get_by_label("cents").fill("100")
    assert press(page, "Resolve") == 200
    result = desk.until(action["id"], "succeeded")["result"]
    assert result == {"id": "0042", "cents": 100, "status": "pending"}


def test_signing_out_deletes_what_was_typed_on_every_page(desk, visit):
    page = visit("on-call")
    for action in (desk.unknown("shop.wire"), desk.unknown("shop.wire")):
        page.goto(f"{desk.url}/actions/{action['id']}")
        page.get_by_label("It is there").check()
        page.get_by_label("id text").fill("0042")
        page.get_by_label("cents").fill("1.00 EUR")
        page.get_by_label("status").select_option("pending")
        assert submit(page, "resolve", "Resolve", "seen").status == 400
    assert sum("/actions/" in it["path"] for it in page.context.cookies()) == 2
    page.goto(desk.url)
    follow(page.get_by_role("button", name="Sign out"))
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []


def test_no_door_offers_or_takes_a_recheck_without_a_lookup(desk, lost_charges):
    charge, headers = desk.until(lost_charges.pop(), "unknown"), bearer("on-call")
    payout = desk.unknown(customer=charge["scope"])
    for action, offered in ((payout, False), (charge, True)):
        query = {"scope": action["scope"], "type": action["type"]}
        page = desk.http.get(f"{desk.url}/actions", params=query, headers=headers).text
        assert ("Recheck ticked" in page) == (f'value="{action["id"]}:' in page) == offered

    url = f"{desk.sidecar.url}/v1/actions/{payout['id']}/resolution"
    answer = desk.http.post(url, json={"finding": "recheck", "reason": "x"}, headers=headers)
    assert answer.is_client_error
    assert "has no lookup" in answer.text
    recheck = ("resolve", "--recheck", "--why", "it may be back")
    assert "has no lookup" in desk.run(*recheck, payout["id"], status=1).stderr
    every = desk.run(*recheck, "--all", "--scope", charge["scope"])
    assert (every.stdout, "Left out 1" in every.stderr) == ("Rechecked 1 of 1.\n", True)
    assert desk.view(payout["id"])["revision"] == payout["revision"]


def test_text_that_is_too_large_for_a_cookie_is_kept_in_place(desk, second):
    (url, proxy), action, headers = second, desk.unknown(), bearer("on-call")
    form = {"csrf": csrf_of(desk, "on-call"), "why": "seen", "result": secrets.token_hex(4000)}
    form |= {"finding": "applied", "revision": action["revision"]}
    path = f"/actions/{action['id']}/resolve"
    proxy.fail()
    unsent = desk.http.post(url + path, headers=headers, data=form)
    proxy.down = False
    refused = desk.http.post(desk.url + path, headers=headers, data=form)
    assert (unsent.status_code, refused.status_code) == (503, 400)
    assert form["result"] in unsent.text
    assert form["result"] in refused.text


def test_a_pause_whose_reply_is_lost_counts_once_even_after_it_was_lifted(desk, visit, second):
    (url, proxy), page = second, visit("on-call")
    page.goto(f"{url}/pauses")
    page.get_by_label("What", exact=True).select_option("type:shop.wire")
    proxy.drop_reply_to(b"a wire fraud")
    assert submit(page, "pause", "Pause", "a wire fraud").status == 503
    expect(page.locator("main")).to_contain_text("may or may not have been recorded")
    proxy.down = False
    desk.command("resume", "--type", "shop.wire", "--by", "bo", "--why", "a false alarm")
    assert press(page, "Send it again") == 409
    expect(page.get_by_role("alert")).to_contain_text("lifted; bo last resumed it: a false alarm")
    paused = page.locator("section.warn", has_text="type:shop.wire")
    expect(paused).to_have_count(0)
    assert press(page, "Pause") == 200
    paused.get_by_label("Why resume").fill("it is over")
    follow(paused.get_by_role("button"))
    expect(paused).to_have_count(0)


def test_a_bulk_form_whose_reply_is_lost_counts_once(desk, lost_charges, visit, second):
    (url, proxy), action = second, desk.until(lost_charges.pop(), "unknown")
    page = visit("on-call")
    page.goto(f"{url}/actions?scope={action['scope']}&tick=unknown")
    page.get_by_label("Why recheck").fill("the line is mended")
    proxy.drop_reply_to(b"the line is mended")
    assert press(page, "Recheck ticked") == 503
    expect(page.locator("main")).to_contain_text("may or may not have been recorded")
    proxy.down = False
    assert press(page, "Send it again") == 200
    expect(page.get_by_role("heading", level=1)).to_have_text("Rechecking 1 of 1")
    assert decided(desk, action["id"], "resolved") == [("on-call", "the line is mended")]


def test_a_redrive_that_loses_the_store_at_its_lock_delivers_nothing(desk, visit, second):
    (url, proxy), page, order = second, visit("on-call"), new_key()
    offset = refuse(desk, event("shop.payout", {"order": order, "cents": "many"}), order)
    page.goto(f"{url}/dead/{offset}")
    proxy.drop_reply_to(b"letter:")
    assert submit(page, "redrive", "Redrive", "try it").status == 503
    expect(page.locator("main")).to_contain_text("Nothing was recorded this time.")
    proxy.down = False
    follow(page.get_by_role("link", name="Go back"))
    expect(page.locator("#redrive")).to_be_visible()
    assert sum(order.encode() in (it.value or b"") for it in desk.fleet.topics.dead) == 1


@pytest.mark.parametrize(
    "words",
    [
        ("cancel", "0" * 24),
        ("retry", "--all"),
        ("pause", "--all"),
        ("resume", "--all"),
        ("dead", "dismiss", "0"),
    ],
)
def test_a_command_says_that_nothing_was_recorded(desk, second, monkeypatch, words):
    proxy, real = second[1], actions.connect

    @asynccontextmanager
    async def connect_and_fail(settings):
        async with real(settings) as backend:
            proxy.fail()
            yield backend

    monkeypatch.setattr(actions, "connect", connect_and_fail)
    redis = f"redis://127.0.0.1:{proxy.port}"
    try:
        for _ in ("once it has connected", "while it connects"):
            told = desk.run(*words, "--why", "x", redis=redis, status=status.UNAVAILABLE)
            assert told.stderr.count("nothing was recorded") == 1
    finally:
        proxy.down = False


def test_the_api_tells_an_outage_from_a_lost_reply(desk, second):
    proxy, action, headers = second[1], desk.unknown(), bearer("on-call")
    api = desk.fleet.start(redis=f"redis://127.0.0.1:{proxy.port}", roles=["relay"])
    url = f"{api.url}/v1/actions/{action['id']}/resolution"
    body = {"finding": "unverifiable", "reason": "no log is kept", "revision": action["revision"]}
    try:
        proxy.drop_reply_to(b"no log is kept")
        lost, down = (desk.http.post(url, json=body, headers=headers) for _ in range(2))
    finally:
        proxy.down = False
        api.terminate()
        api.wait()
    assert (lost.status_code, "nothing was recorded" in lost.text) == (503, False)
    assert (down.status_code, "nothing was recorded" in down.text) == (503, True)
    assert decided(desk, action["id"], "resolved") == [("on-call", "no log is kept")]


def test_the_proposer_is_not_offered_the_approval(desk, visit):
    id = desk.propose("shop.order.refund", attributes={"source": "finance"})
    desk.until(id, "awaiting_approval")
    page = visit("finance", f"/actions/{id}")
    expect(page.locator("#answer")).to_contain_text("You proposed this action")
    expect(page.locator("#answer button")).to_have_count(0)


@pytest.mark.parametrize(
    ("path", "home"),
    [
        ("/pause", "/pauses"),
        ("/resume", "/pauses"),
        ("/recheck", "/"),
        ("/retry", "/"),
        ("/stalled", None),
        ("/dead/redrive", "/dead"),
        ("/dead/0-1/dismiss", "/dead/0-1"),
    ],
)
def test_every_other_form_keeps_its_text_and_has_an_address_that_opens(desk, second, path, home):
    (url, proxy), headers = second, bearer("on-call")
    form = {"csrf": csrf_of(desk, "on-call"), "why": "a long story"}
    proxy.fail()
    answer = desk.http.post(url + path, headers=headers, data=form, follow_redirects=True)
    proxy.down = False
    assert answer.status_code == 503
    assert "Nothing was recorded this time." in answer.text
    assert ">a long story</textarea>" in answer.text
    assert (
        "a long story"
        in desk.http.post(desk.url + path, headers=headers, data=form, follow_redirects=True).text
    )
    opened = desk.http.get(desk.url + path, headers=headers)
    assert opened.headers.get("location") == (home and f"/console{home}")
    assert not opened.is_error
