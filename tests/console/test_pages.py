"""How the pages behave in Chromium: by keyboard, on a phone, and with awkward text."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from tests.console.desk import TOKENS, follow, new_key
from tests.support.sidecars_topics import Event

MARKUP = """"'></pre></textarea><b class="loose">{{ 7*7 }} &amp;</b>"""


@pytest.fixture(scope="module")
def awkward(desk):
    """The path of every page, with markup and long words wherever a user's text can show."""
    text = MARKUP + "w" * 120
    claims = {"actionbelief": text, "correlationid": text, "source": text}
    more = {"customer": text, "note": text + "\u202e001", "attributes": claims}
    desk.command("incident", "open", f"crm:{text[:150]}", text, "--why", text, "--owner", text)
    states = {
        desk.lost("shop.payout", text, **more): "unknown",
        desk.propose("shop.order.refund", text, **more): "awaiting_approval",
        desk.propose("shop.order.charge", f"{text}!", **more): "succeeded",
        desk.propose("crm.follow-up", text, customer=text[:150]): "quarantined",
    }
    desk.fleet.topics.send([Event(text.encode() + b"\xff", [(MARKUP, text.encode())])])
    desk.command("pause", "--provider", MARKUP, "--force", "--why", text)
    for id, state in states.items():
        desk.until(id, state)
    dead = desk.fleet.topics.dead
    (letter,) = desk.fleet.until(lambda: [it for it in dead if b"loose" in (it.value or b"")])
    with_text = ["/", "/actions", "/incidents", "/pauses", f"/dead/{letter.offset}"]
    others = ["/dead", "/overview", "/stalled", "/budgets", "/lookups"]
    return with_text + [f"/actions/{id}" for id in states], [*others, "/nothing"]


def test_text_stays_text_and_no_page_loads_or_breaks_anything(desk, visit, awkward):
    page, asked, errors = visit("on-call"), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    for path in awkward[0]:
        assert page.goto(desk.url + path).status == 200
        expect(page.locator("main")).to_contain_text('<b class="loose">{{ 7*7 }} &amp;')
        assert page.locator(".loose, script").count() == 0
        assert "\u202e" not in page.content()
    page.goto(desk.url + awkward[0][5])
    expect(page.locator("#payload")).to_contain_text("\\u202e001")
    page.get_by_label("Find an action").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Key, id or external key")).to_have_value(MARKUP)
    page.goto(f"{desk.url}/overview")
    expect(page.locator("svg rect.succeeded").first).to_be_visible()
    assert errors == []
    assert all(url.startswith(f"{desk.url}/") for url in asked)


def test_every_page_fits_a_phone_and_names_its_controls(desk, visit, awkward):
    page = visit("on-call", viewport={"width": 340, "height": 700})
    unnamed = """[...document.querySelectorAll('input:not([type=hidden]), select, textarea')]
        .filter(it => !it.labels.length && !it.ariaLabel).map(it => it.name)"""
    for path in awkward[0] + awkward[1]:
        page.goto(desk.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
        assert page.evaluate(unnamed) == [], path
        assert page.locator("h1").count() == 1, path


def test_an_unknown_is_found_and_resolved_by_keyboard_alone(desk, visit):
    action = desk.unknown()
    page = visit(None)
    keys = page.keyboard

    def tab_to(selector):
        for _ in range(40):
            keys.press("Tab")
            if page.evaluate("it => document.activeElement.matches(it)", selector):
                style = "getComputedStyle(document.activeElement).outlineStyle"
                assert page.evaluate(style) == "solid"
                return
        pytest.fail(f"Tab never reached {selector}")

    def enter():
        with page.expect_navigation():
            keys.press("Enter")

    expect(page.get_by_label("Token")).to_be_focused()
    keys.insert_text(TOKENS["on-call"])
    enter()
    tab_to("[type=search]")
    keys.insert_text(action["effects"][0]["key"])
    enter()
    expect(page.get_by_role("heading", level=1)).to_have_text(action["key"])
    tab_to(".skip")
    keys.press("Enter")
    tab_to("[value=applied]")
    keys.press("Space")
    tab_to("#result-1")
    keys.insert_text('{"id": 1}')
    tab_to("#why-resolve")
    keys.insert_text("on the statement")
    tab_to("#resolve button")
    enter()
    assert desk.until(action["id"], "succeeded")["result"] == {"id": 1}


def test_a_search_is_walked_in_pages_and_repeats_are_folded(desk, visit):
    scope, keys = new_key(), [new_key() for _ in range(3)]
    ids = [desk.propose("shop.order.charge", key, customer=scope) for key in keys]
    revision, *_ = [desk.until(id, "succeeded")["revision"] for id in ids]
    for _ in range(4):
        desk.propose("shop.order.charge", keys[0], customer=scope)
    page = visit("audit", f"/actions?scope={scope}&state=succeeded&limit=2")
    found = page.locator("a.name").all_inner_texts()
    follow(page.get_by_role("link", name="Next page"))
    expect(page.get_by_role("link", name="First page")).to_be_visible()
    assert sorted(found + page.locator("a.name").all_inner_texts()) == sorted(keys)

    desk.fleet.until(lambda: desk.view(ids[0])["revision"] == revision + 4)
    page.goto(f"{desk.url}/actions/{ids[0]}")
    expect(page.locator("#timeline li", has_text="Delivered again")).to_contain_text("4 times")


def test_the_content_policy_stops_script_and_inline_style(visit):
    page = visit("on-call")
    effects = page.evaluate("""() => {
        const script = document.createElement('script');
        script.textContent = 'document.title = "ran"';
        document.body.append(script);
        document.body.setAttribute('style', 'display: none');
        return [document.title == 'ran', getComputedStyle(document.body).display == 'none'];
    }""")
    assert effects == [False, False]


def test_a_page_on_another_port_can_neither_post_a_form_nor_frame_the_console(desk, visit):
    action = desk.unknown()
    page = visit("on-call", f"/actions/{action['id']}")
    csrf = page.locator("[name=csrf]").first.input_value()
    fields = {"csrf": csrf, "revision": action["revision"], "finding": "unverifiable", "why": "x"}
    inputs = "".join(f'<input name="{name}" value="{it}">' for name, it in fields.items())
    html = f"""<iframe src="{desk.url}/"></iframe><form method="post"
        action="{desk.url}/actions/{action["id"]}/resolve">{inputs}<button>Go</button></form>"""

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + html.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        Thread(target=other.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other.server_port}/")
        finally:
            other.shutdown()
    assert not page.frames[1].url.startswith(desk.url)
    follow(page.get_by_role("button", name="Go"))
    expect(page.get_by_role("alert")).to_contain_text("another origin")
    assert desk.view(action["id"])["state"] == "unknown"


def test_signing_out_ends_the_session_in_every_tab(desk, visit):
    action = desk.unknown()
    page = visit("on-call", f"/actions/{action['id']}")
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"]
    assert TOKENS["on-call"] not in cookie["value"]
    other = page.context.new_page()
    other.goto(desk.url)
    follow(other.get_by_role("button", name="Sign out"))
    expect(other.get_by_label("Token")).to_be_visible()

    page.get_by_label("Nobody can tell").check()
    page.locator("#why-resolve").fill("late")
    follow(page.get_by_role("button", name="Resolve"))
    expect(page.get_by_role("alert")).to_contain_text("nothing was done")
    assert desk.view(action["id"])["state"] == "unknown"


def test_the_overview_shows_the_commands_scorecard_for_a_calendar_period(desk, visit):
    desk.unknown()
    days = [time.strftime("%Y-%m-%d", time.gmtime(time.time() + it)) for it in (-86400, 86400)]
    page = visit("audit", "/overview")
    page.get_by_label("First day").fill(days[0])
    page.get_by_label("Last day").fill(days[1])
    follow(page.get_by_role("button", name="Show"))
    expect(page.locator("main")).to_contain_text(f"from {days[0]} 00:00:00 UTC")

    shown = {}
    for table in page.locator("table.score").all():
        row = table.get_by_role("row").filter(has_text="shop.payout").first
        names, cells = (
            it.locator("th, td").all_inner_texts() for it in (table.locator("tr").first, row)
        )
        shown |= zip(names, cells, strict=True)
    card = json.loads(desk.command("scorecard", "--since", days[0], "--until", days[1], "--json"))
    score = next(it for it in card["rows"] if it["type"] == "shop.payout")
    assert (int(shown["intended"]), int(shown["unknowns"])) == (
        score["intended"],
        score["unknowns"],
    )
    assert score["unknowns"] > 0

    page.goto(f"{desk.url}/overview?since=2020-01-01")
    expect(page.locator("main")).to_contain_text("This period has no action.")
    expect(page.locator("main")).to_contain_text("Retention may have removed")
    assert page.goto(f"{desk.url}/overview?since=2020-01-01&until=2026-01-01").status >= 400
    expect(page.locator("main")).to_contain_text("up to 92 whole days")
