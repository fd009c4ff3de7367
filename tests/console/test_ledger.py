"""Lists and totals in Chromium, the command line and the API, held against the provider's ledger.

At the provider, a payment is of the kind `lookup` and a refund of the kind `dedup`.
"""

import json
import re
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from onceward.client import Client
from tests.console.desk import TOKENS, bearer, follow, new_key
from tests.support.provider import Act

TYPE, SCOPE = "shop.checkout", "c-ledger"
FATES = {
    "fine": "succeeded",
    "client retries": "succeeded",
    "declined": "failed",
    "no stock": "failed",
    "no refund": "failed",
    "canceled": "canceled",
    "ask": "awaiting_approval",
}


@pytest.fixture(scope="module")
def shop(desk):
    keys = {fate: f"Order-{new_key()}x" for fate in FATES}
    desk.acts[keys["declined"]] = Act(status=402)
    ids = {
        fate: desk.propose(TYPE, key, customer=SCOPE, note="ask" if fate == "canceled" else fate)
        for fate, key in keys.items()
    }
    neighbour = desk.propose(TYPE, "Theirs-1x", customer="c-neighbour", note="no stock")
    desk.until(ids["canceled"], "awaiting_approval")
    cancel = ("cancel", ids["canceled"], "--why", "not wanted", "--by", "on-call", "--json")
    cancel += (
        "--revision",
        desk.view(ids["canceled"])["revision"],
    )
    url, headers = f"{desk.sidecar.url}/v1/changes?id={ids['canceled']}", bearer("audit")
    with desk.http.stream("GET", url, headers=headers) as stream:
        desk.command(*cancel)
        streamed = stream.read().decode()
    for fate, state in FATES.items():
        desk.until(ids[fate], state)
    undos = {ids["no stock"]: "succeeded", ids["canceled"]: "succeeded", neighbour: "succeeded"}
    for id, state in (undos | {ids["no refund"]: "failed"}).items():
        desk.fleet.until(lambda id=id, state=state: desk.view(id).get("undos") == {"pay": state})
    desk.command("acknowledge", ids["client retries"], "--why", "refunded by hand")
    return SimpleNamespace(
        keys=keys, ids=ids, neighbour=neighbour, cancel=cancel, streamed=streamed
    )


def ledger(desk, kind, scope=SCOPE):
    return Counter(
        it.order for it in desk.provider.effects if it.kind == kind and scope in (None, it.customer)
    )


def rows_of(page):
    rows = page.locator("table.list tbody tr").all()
    return {row.locator("a.name").inner_text(): row.inner_text() for row in rows}


def charges_in(row):
    found = re.search(r"pay applied (?:(\d+) times )?at card", row)
    return int(found[1] or 1) if found else 0


@pytest.mark.parametrize("who", ["audit", "ledger"])
def test_a_scopes_list_shows_every_charge_and_refund_of_the_provider(desk, visit, shop, who):
    page = visit(who, f"/actions?scope={SCOPE}")
    rows, paid, refunded = rows_of(page), ledger(desk, "lookup"), ledger(desk, "dedup")
    assert (paid.total(), refunded.total()) == (7, 2)
    for key in shop.keys.values():
        assert charges_in(rows[key]) == paid[key], rows[key]
        assert ("at card, undone" in rows[key]) == bool(refunded[key]), rows[key]
    assert "not undone: its undo ended as failed" in rows[shop.keys["no refund"]]
    undone = [shop.keys[it] for it in ("no stock", "no refund", "canceled")]
    assert rows.keys() == {*shop.keys.values(), *(f"Undo of pay for {it}" for it in undone)}

    total = page.get_by_label("Total")
    expect(total).to_contain_text("Actions: 7 (1 awaiting approval, 2 succeeded, 3 failed, 1 c")
    expect(total).to_contain_text(f"with {paid.total()} effects applied")
    expect(total).to_contain_text(f"Undos: 3 ({refunded.total()} succeeded, 1 failed)")
    expect(total).to_contain_text("past their retention")
    follow(total.get_by_role("link", name="Partly applied"))
    assert rows_of(page).keys() == set(undone)
    page.get_by_label("Only").select_option("duplicate")
    follow(page.get_by_role("button", name="Search"))
    assert list(rows_of(page)) == [key for key, count in paid.items() if count > 1]


@pytest.mark.parametrize(("who", "others"), [("audit", 1), ("ledger", 0)])
def test_the_overview_counts_undos_apart_and_its_links_keep_the_period(
    desk, visit, shop, who, others
):
    first, last = (time.strftime("%F", time.gmtime(time.time() + it)) for it in (-86400, 86400))
    page = visit(who, f"/overview?since={first}&until={last}")
    table, links = {}, {}
    for section in page.locator("#by-type tbody").all():
        (title, *states), *rows = [it.split("\t") for it in section.locator("tr").all_inner_texts()]
        for type, *cells in rows:
            table[title, type] = dict(zip(states, map(int, cells), strict=True))
        links[title] = section.get_by_role("row").filter(has_text=TYPE).get_by_role("link")
    actions, undos = table["Actions", TYPE], table["Undos", TYPE]
    assert (actions["succeeded"], actions["failed"], actions["total"]) == (
        2,
        3 + others,
        7 + others,
    )
    assert undos["succeeded"] == ledger(desk, "dedup", None if others else SCOPE).total()
    assert (undos["failed"], table["Duplicated", TYPE]["total"]) == (1, 1)
    assert table["Partly applied", TYPE]["total"] == 3 + others
    succeeded = sum(row["succeeded"] for (title, _), row in table.items() if title == "Actions")
    expect(page.locator(".legend .succeeded")).to_have_text(f"{succeeded} succeeded")

    follow(links["Undos"].last)
    assert len(rows_of(page)) == undos["total"]
    expect(page.get_by_label("From")).to_have_value(first)
    page.get_by_label("Until").fill(first)
    follow(page.get_by_role("button", name="Search"))
    assert rows_of(page) == {}
    page.goto(f"{desk.url}/overview?since={first}")
    assert page.locator("#by-type, svg rect").count() == 0


def test_the_command_line_and_the_api_say_the_same(desk, shop):
    listed = desk.run("list", "--scope", SCOPE)
    paid = ledger(desk, "lookup")
    for fate, key in shop.keys.items():
        (row,) = [it for it in listed.stdout.splitlines() if it.startswith(shop.ids[fate])]
        assert charges_in(row) == paid[key]
    assert f"Undo of pay for {shop.keys['no refund']}" in listed.stdout
    assert "with 7 effects applied" in listed.stderr
    counts = json.loads(desk.command("list", "--counts", "--type", TYPE, "--json"))
    assert counts["by_type"][TYPE]["succeeded"] == 2
    assert counts["apart"]["undo"][TYPE]["succeeded"] == ledger(desk, "dedup", None).total()
    twice = desk.view(shop.ids["client retries"])
    assert (twice["alarms"], twice["duplicates"]) == ([], 1)


def test_the_client_a_stream_a_decision_and_the_gauge_tell_undos_apart(desk, shop):
    with Client(desk.sidecar.url, token=TOKENS["audit"]) as client:
        twice, undone = (client.get(shop.ids[it]) for it in ("client retries", "no stock"))
    assert (twice.duplicates, twice.erased, undone.undos) == (1, False, {"pay": "succeeded"})
    url, headers = f"{desk.sidecar.url}/v1", bearer("on-call")
    stream = desk.http.get(f"{url}/changes?id={undone.id}", headers=headers)
    assert '"undos":{"pay":"succeeded"}' in stream.text
    assert '"undos":{"pay":' in shop.streamed
    assert json.loads(desk.command(*shop.cancel))["undos"] == {"pay": "succeeded"}
    again = {"reason": "not wanted", "revision": shop.cancel[-1]}
    answer = desk.http.post(
        f"{url}/actions/{shop.ids['canceled']}/cancel", json=again, headers=headers
    )
    assert answer.json()["undos"] == {"pay": "succeeded"}
    line = f'onceward_actions{{consequence="high",state="succeeded",type="{TYPE}"}} 2.0'
    assert line in desk.http.get(f"{desk.sidecar.url}/metrics").text


def test_a_near_miss_is_offered_and_a_dead_letter_is_pointed_to(desk, visit, shop):
    page, key = visit("audit"), shop.keys["fine"]

    def search(text):
        page.get_by_label("Find an action").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return page.locator("main")

    expect(search(f"“{key.upper()}\u200b”.")).to_contain_text("Did you mean this one?")
    assert list(rows_of(page)) == [key]
    expect(search("'Nothing-1'")).to_contain_text("Looked up “'Nothing-1'”, “Nothing-1”")
    refused = new_key()
    desk.propose(TYPE, refused, cents="many")
    dead = desk.fleet.topics.dead
    desk.fleet.until(lambda: any(refused.encode() in (it.value or b"") for it in dead))
    follow(search(f'"{refused.upper()}".').get_by_role("link", name=refused))
    assert "/dead/" in page.url
    assert "Dead letter " in desk.run("list", refused).stderr

    page = visit("ledger")
    expect(search(key.lower())).to_contain_text("Did you mean this one?")
    for theirs in ("theirs-1X", shop.neighbour[:10], refused):
        expect(search(theirs)).to_contain_text("compared the 10 newest")
        assert page.locator("main table").count() == 0
