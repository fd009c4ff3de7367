"""Dead letters, pauses, causes and budgets in Chromium, judged by the provider's ledger."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from playwright.sync_api import expect

from onceward.core.identity import action_id
from tests.console.desk import follow, new_key
from tests.console.test_decisions import submit
from tests.support.provider import Act
from tests.support.sidecars import PATIENCE_S
from tests.support.sidecars_topics import Event, event


def tap_twice(page, form):
    """Post a form twice at once, with the page's session."""
    url, fields = form.evaluate("it => [it.action, Object.fromEntries(new FormData(it))]")
    cookies = {it["name"]: it["value"] for it in page.context.cookies()}

    def tap(_):
        with httpx2.Client(trust_env=False, cookies=cookies, timeout=PATIENCE_S) as http:
            return http.post(url, data=fields, follow_redirects=True).status_code

    with ThreadPoolExecutor() as pool:
        return list(pool.map(tap, range(2)))


def refuse(desk, sent, text):
    desk.fleet.topics.send([sent])
    dead = desk.fleet.topics.dead
    return desk.fleet.until(lambda: [it.offset for it in dead if text.encode() in it.value])[0]


def propose(desk, type, **fields):
    desk.fleet.topics.send([event(type, {"order": (order := new_key()), **fields})])
    return order, action_id(desk.fleet.settings["namespace"], type, "", order)


@pytest.fixture(scope="module")
def early(desk):
    """The order of an event that was refused, before its handler was deployed."""
    refuse(desk, event("shop.late", {"order": (order := new_key())}), order)
    late = desk.fleet.start(handlers=["tests.console.late"], roles=["worker"])
    yield order
    late.kill()


def test_a_double_redrive_delivers_once_and_shows_who_why_and_its_action(desk, visit, early):
    page = visit("on-call", "/dead")
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name=early, exact=True))
    expect(row).to_contain_text("shop.late")
    follow(row.get_by_role("link"))
    page.locator("#redrive").get_by_label("Why").fill("its handler is deployed")
    assert tap_twice(page, page.locator("#redrive form")) == [200, 200]
    assert follow(page.get_by_role("button", name="Redrive")).status == 200

    id = action_id(desk.fleet.settings["namespace"], "shop.late", "", early)
    desk.until(id, "succeeded")
    desk.fleet.topics.catch_up()
    desk.fleet.until(lambda: not desk.fleet.topics.lag())
    deliveries = [it["what"] for it in desk.history(id) if it["what"] in ("admitted", "delivered")]
    assert (deliveries, desk.provider.applied()[early]) == (["admitted"], 1)
    page.reload()
    expect(page.locator("#mark")).to_contain_text("It was redriven by on-call")
    expect(page.locator("#mark")).to_contain_text("its handler is deployed")
    expect(page.locator("#action")).to_contain_text("succeeded")
    page.goto(f"{desk.url}/dead")
    expect(page.get_by_role("row", name=early)).to_have_count(0)
    follow(page.get_by_role("link", name="Also show"))
    expect(row).to_contain_text("Redriven by on-call: Its handler is deployed")
    follow(row.get_by_role("link", name="The action"))
    assert page.url.endswith(id)


def test_a_redrive_that_is_refused_again_says_so_and_what_is_left_is_dismissed(desk, visit):
    desk.until(desk.propose("shop.payout", order := new_key()), "succeeded")
    other = event("shop.payout", {"order": order, "customer": "c-1", "cents": 7})
    page = visit("on-call", f"/dead/{refuse(desk, other, order)}")
    submit(page, "redrive", "Redrive", "try it")
    desk.fleet.until(lambda: page.reload() and "refused again," in page.content())
    follow(page.locator("#mark").get_by_role("link"))
    late = visit("on-call", page.url.removeprefix(desk.url))
    submit(page, "dismiss", "Dismiss", "the first amount is right")
    assert submit(late, "dismiss", "Dismiss", "a second opinion").status == 409
    expect(late.get_by_role("alert")).to_contain_text("already dismissed by on-call")
    expect(late.locator("#typed")).to_contain_text("a second opinion")
    expect(page.locator("#mark")).to_contain_text("It was dismissed by on-call")
    assert desk.provider.applied()[order] == 1

    junk = [f"junk {new_key()}" for _ in range(2)]
    offsets = [refuse(desk, Event(junk[0].encode(), []), junk[0])]
    offsets += [refuse(desk, event("shop.typo", {"order": junk[1]}), junk[1])]
    for offset in offsets:
        page.goto(f"{desk.url}/dead/{offset}")
        expect(page.locator("#redrive")).to_contain_text("would be refused again")
        expect(page.get_by_role("button", name="Redrive")).to_have_count(0)
    page.goto(f"{desk.url}/dead")
    for text in junk:
        page.get_by_role("row", name=text).get_by_role("checkbox").check()
    page.get_by_label("Why").fill("a load test")
    follow(page.get_by_role("button", name="Dismiss ticked"))
    expect(page.get_by_role("status")).to_contain_text("Dismissed 2")
    for text in (order, *junk):
        expect(page.get_by_role("row", name=text)).to_have_count(0)


def test_stalled_actions_are_grouped_by_cause_and_one_cause_is_retried_once(
    desk, visit, early, tmp_path
):
    mended = tmp_path / "mended"
    same = [propose(desk, "shop.shipment", cents=it, note=str(mended)) for it in (5, 250, 9000)]
    other = propose(desk, "shop.shipment")
    for _, id in (*same, other):
        desk.until(id, "stalled")
    page = visit("on-call")
    follow(page.get_by_role("link", name="Stalled by cause"))
    group = page.locator("section", has_text="LookupError: no carrier takes … for … cents")
    follow(group.get_by_role("link", name="List all 3"))
    assert sorted(page.locator("td a.name").all_inner_texts()) == sorted(it for it, _ in same)

    # They stall again, and a third tap on the same form must not retry them anew.
    group.get_by_label("Why").fill("too soon")
    assert tap_twice(page, group.locator("form")) == [200, 200]
    for _, id in same:
        desk.until(id, "stalled")
    mended.touch()
    follow(group.get_by_role("button", name="Retry all 3"))
    group.get_by_label("Why").fill("a carrier is signed")
    follow(group.get_by_role("button", name="Retry all 3"))
    expect(group).to_have_count(0)
    for _, id in same:
        desk.until(id, "succeeded")
    retries = [it["detail"]["why"] for it in desk.history(same[0][1]) if it["what"] == "retried"]
    assert retries == ["too soon", "a carrier is signed"]
    assert desk.view(other[1])["state"] == "stalled"
    assert [desk.provider.applied()[order] for order, _ in (*same, other)] == [1, 1, 1, 1]
    desk.command("cancel", other[1], "--why", "it has no address")

    assert "shop.shipment" not in visit("payouts", "/stalled").content()
    desk.fleet.until(lambda: page.goto(f"{desk.url}/lookups") and "shipment" in page.content())
    expect(page.get_by_role("row", name="shop.shipment")).to_contain_text("Its settle is")
    assert "shop.shipment" not in visit("payouts", "/lookups").content()


def test_each_pause_is_kept_and_is_lifted_by_itself(desk, visit):
    page = visit("on-call", "/pauses")
    page.get_by_label("What", exact=True).select_option("provider")
    page.locator("#provider").fill("bank")
    page.locator("#pause").get_by_label("Why").fill("maintenance")
    assert tap_twice(page, page.locator("#pause form")) == [200, 200]
    page.reload()
    card = page.locator("section.warn", has_text="provider:bank")
    expect(card.get_by_role("button")).to_have_text(["Resume"])
    id = desk.propose("shop.payout", order := new_key())
    desk.fleet.until(lambda: "maintenance" in desk.view(id).get("reason", ""))
    limited = visit("payouts", "/pauses").locator("section.warn", has_text="provider:bank")
    expect(limited).to_contain_text("only an operator of every type")
    expect(limited.get_by_role("button")).to_have_count(0)

    desk.command("pause", "--provider", "bank", "--by", "bo", "--why", "fraud")
    card.get_by_label("Why resume").fill("it is over")
    assert tap_twice(page, card.locator("form")) == [200, 200]
    desk.fleet.until(lambda: desk.view(id).get("reason") == "bo paused provider:bank: fraud")
    page.reload()
    expect(card).to_contain_text("By bo")
    expect(card).not_to_contain_text("maintenance")
    assert desk.provider.applied()[order] == 0
    card.get_by_label("Why resume").fill("bo agrees")
    follow(card.get_by_role("button", name="Resume"))
    desk.until(id, "succeeded")
    assert desk.provider.applied()[order] == 1


def test_budgets_show_the_fullest_first_and_what_holds_their_room(desk, visit, early):
    name = new_key()
    desk.acts[held := new_key()] = Act(lose=True)
    data = {"order": held, "customer": f"{name}-full", "cents": 4000}
    desk.fleet.topics.send([event("shop.late", data)])
    for customer, cents in ((f"{name}-full", 6000), (f"{name}-low", 1000)):
        desk.until(propose(desk, "shop.late", customer=customer, cents=cents)[1], "succeeded")
    desk.until(action_id(desk.fleet.settings["namespace"], "shop.late", "", held), "unknown")
    page = visit("audit", f"/budgets?name={name.upper()}")
    rows = page.locator("tbody tr")
    desk.fleet.until(lambda: page.reload() and "1,000 spent" in page.content())
    expect(rows.locator(".state")).to_have_text(["used up", "10% used"])
    expect(rows.first).to_contain_text("6,000 spent and 4,000 reserved, of 10,000 in any day")
    expect(rows.first).to_contain_text(f"Reserved by {held} unknown")
