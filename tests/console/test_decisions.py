"""What people do in the console, in Chromium, judged by the provider's ledger."""

import json

from playwright.sync_api import expect

from tests.console.desk import follow, new_key
from tests.support.provider import Act


def submit(page, section, button, why):
    form = page.locator(f"#{section}")
    form.get_by_label("Why").fill(why)
    return follow(form.get_by_role("button", name=button, exact=True))


def shows_state(desk, page, id, state):
    desk.until(id, state)
    page.goto(f"{desk.url}/actions/{id}")
    expect(page.locator(".title .badge")).to_have_text(state)


def decided(desk, id, what):
    return [(it["who"], it["detail"]["why"]) for it in desk.history(id) if it["what"] == what]


def test_an_operator_goes_from_an_unknown_payment_to_its_receipt(desk, visit):
    belief = {"actionbelief": "it did not go through"}
    action = desk.unknown("shop.order.charge", cents=12900, attributes=belief)
    order = action["key"]
    page = visit("on-call")
    follow(page.get_by_role("link", name=order))

    look_up = page.locator("#look-up")
    for fact in ("at acquirer", '"cents": 12900', "Send 1", "the provider answered 503"):
        expect(look_up).to_contain_text(fact)
    expect(page.locator("#belief")).to_contain_text("it did not go through")
    expect(page.locator("#belief")).to_contain_text("Nothing shows yet whether acquirer applied")
    key = look_up.locator(".key").inner_text()
    (charge,) = [it for it in desk.provider.effects if it.key == key]

    page.get_by_label("It is there").check()
    page.get_by_label("Result").fill(json.dumps({"id": charge.effect_id}))
    submit(page, "resolve", "Resolve", "seen at the acquirer")
    expect(page.get_by_role("status")).to_contain_text("on-call decided applied")
    shows_state(desk, page, action["id"], "succeeded")
    expect(page.locator("#receipt")).to_contain_text(f'"id": {charge.effect_id}')
    expect(page.locator("#belief")).to_contain_text("acquirer applied it")

    receipt = desk.fleet.until(lambda: desk.fleet.topics.receipts.get(order))
    assert (receipt["state"], receipt["result"]) == ("succeeded", {"id": charge.effect_id})
    (published,) = [it for it in desk.fleet.topics.events if it["data"] == receipt]
    expect(page.locator("#receipt")).to_contain_text(published["id"])
    assert desk.provider.applied()[order] == 1
    assert decided(desk, action["id"], "resolved") == [("on-call", "seen at the acquirer")]
    page.goto(desk.url)
    expect(page.get_by_role("link", name=order)).to_have_count(0)


def test_an_approver_approves_one_held_action_and_denies_another(desk, visit):
    good, bad = [desk.propose("shop.order.refund", cents=84000) for _ in range(2)]
    keys = [desk.until(id, "awaiting_approval")["key"] for id in (good, bad)]
    page = visit("finance", "/?need=approval")
    follow(page.get_by_role("link", name=keys[0]))
    expect(page.locator("#approval")).to_contain_text("Refund 840.00 EUR to c-1")
    assert desk.provider.applied()[keys[0]] == 0
    submit(page, "answer", "Approve", "the parcel was lost")
    shows_state(desk, page, good, "succeeded")
    assert decided(desk, good, "approved") == [("finance", "the parcel was lost")]

    page.goto(f"{desk.url}/actions/{bad}")
    submit(page, "answer", "Deny", "it was delivered")
    expect(page.locator("#receipt")).to_contain_text("denied by finance: it was delivered")
    assert [desk.provider.applied()[key] for key in keys] == [1, 0]


def test_an_approval_from_a_page_that_shows_a_replaced_payload_is_refused(desk, visit):
    id = desk.propose("shop.order.refund", order := new_key(), cents=1000)
    desk.until(id, "awaiting_approval")
    page = visit("finance", f"/actions/{id}")
    desk.propose("shop.order.refund", order, cents=990000, attributes={"actionversion": 1})
    desk.fleet.until(lambda: desk.view(id)["version"] == 1)
    desk.until(id, "awaiting_approval")

    assert submit(page, "answer", "Approve", "only ten euros").status == 409
    expect(page.get_by_role("alert")).to_contain_text("changed since it was read. Version 1")
    expect(page.locator("#approval")).to_contain_text("9900.00 EUR")
    expect(page.locator("#timeline .new").first).to_contain_text("Version 1")
    expect(page.locator("#answer textarea")).to_have_value("only ten euros")
    assert desk.view(id)["state"] == "awaiting_approval"
    assert desk.provider.applied()[order] == 0


def test_a_result_that_is_wrong_can_be_corrected_without_a_second_send(desk, visit):
    action = desk.unknown()
    page = visit("on-call", f"/actions/{action['id']}")
    page.get_by_label("It is there").check()
    page.get_by_label("Result").fill("{id: 7")
    assert submit(page, "resolve", "Resolve", "on the statement").status == 400
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    page.get_by_label("Result").fill("")
    assert submit(page, "resolve", "Resolve", "on the statement").status == 400
    expect(page.get_by_role("alert")).to_contain_text("not what the effect transfer returns")

    # Only the handler's own validator refuses this, and this process lacks the handler.
    decision = ("resolve", action["id"], "--applied", "--result", '{"void": 1}', "--why", "seen")
    assert desk.fleet.command(*decision, handlers=None, plugins=None).returncode == 0
    desk.fleet.until(lambda: "does not fit" in desk.view(action["id"])["reason"])
    page.goto(f"{desk.url}/actions/{action['id']}")
    page.get_by_text("Correct the result of transfer").click()
    page.get_by_label("Result").fill('{"id": 7}')
    submit(page, "correct-1", "Correct and retry", "with its id")
    assert desk.until(action["id"], "succeeded")["result"] == {"id": 7}
    assert desk.provider.applied()[action["key"]] == 1


def test_a_result_that_could_not_be_stored_must_be_given(desk, visit):
    action = desk.until(desk.propose("shop.statement"), "unknown")
    assert "resolve statement as applied" in action["explanation"]["next"]
    page = visit("on-call", f"/actions/{action['id']}")
    expect(page.locator("#cancel")).to_contain_text("Correct the result of statement first")
    page.locator("#correct-1 summary").click()
    expect(page.locator("#correct-1")).not_to_contain_text("optional")
    assert submit(page, "correct-1", "Correct and retry", "it is there").status == 400
    expect(page.get_by_role("alert")).to_contain_text("ive a result")
    page.get_by_label("Result").fill("st_1")
    submit(page, "correct-1", "Correct and retry", "it is there")
    assert desk.until(action["id"], "succeeded")["result"] == "st_1"
    assert desk.provider.applied()[action["key"]] == 1


def test_not_there_sends_again_and_is_offered_only_once_the_send_cannot_land(desk, visit):
    desk.acts[order := new_key()] = Act(status=500)
    id = desk.propose("shop.payout", order)
    early = desk.unknown("shop.invoice.mail")
    page = visit("on-call", f"/actions/{early['id']}")
    expect(page.get_by_label("It is not there")).to_be_disabled()
    page.get_by_label("Nobody can tell").check()
    submit(page, "resolve", "Resolve", "the mail host keeps no log")
    expect(page.locator("#receipt")).to_contain_text("unverifiable")

    desk.until(id, "unknown")
    choice = page.get_by_label("It is not there")
    desk.fleet.until(lambda: page.goto(f"{desk.url}/actions/{id}") and choice.is_enabled())
    choice.check()
    submit(page, "resolve", "Resolve", "not on the statement")
    assert desk.until(id, "succeeded")["effects"][0]["sends"] == 2
    assert desk.provider.applied()[order] == 1


def test_a_bulk_recheck_settles_what_it_can_and_a_duplicate_is_acknowledged(desk, visit):
    scope = new_key()
    ids = [desk.lost("shop.order.charge", customer=scope) for _ in range(3)]
    plain, twice, changed = [desk.until(id, "unknown") for id in ids]
    headers = {"idempotency-key": twice["effects"][0]["key"]}
    desk.http.post(f"{desk.provider.url}/lookup", json={"order": twice["key"]}, headers=headers)
    page = visit("on-call", f"/actions?scope={scope}")
    follow(page.get_by_role("link", name="Tick every unknown"))
    expect(page.locator("input:checked")).to_have_count(3)
    desk.propose("shop.order.charge", plain["key"], customer=scope)
    desk.fleet.until(lambda: desk.view(plain["id"])["revision"] > plain["revision"])
    desk.command("cancel", changed["id"], "--why", "the customer asked")
    desk.blind.clear()

    page.get_by_label("Why recheck").fill("the acquirer is back")
    follow(page.get_by_role("button", name="Recheck ticked"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Rechecking 2 of 3")
    expect(page.get_by_role("row", name=changed["key"])).to_contain_text("the customer asked")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Rechecking 2 of 3")
    expect(page.locator("main")).not_to_contain_text("not recorded")
    desk.until(plain["id"], "succeeded")
    assert desk.until(twice["id"], "succeeded")["alarms"] == ["duplicate"]
    assert desk.view(changed["id"])["state"] == "unknown"
    assert desk.provider.applied()[plain["key"]] == 1

    page.goto(f"{desk.url}/?need=alarm")
    follow(page.get_by_role("link", name=twice["key"]))
    expect(page.locator("#belief")).to_contain_text("acquirer holds 2 objects")
    submit(page, "acknowledge", "Acknowledge", "refunded the second")
    assert desk.view(twice["id"])["alarms"] == []


def test_an_incident_shows_what_it_holds_which_can_be_overridden_or_canceled(desk, visit):
    scope = new_key()
    repair = ["--repair", "crm.resync", "--repair-data", '{"job": "1"}', "--owner", "crm-team"]
    desk.command("incident", "open", f"crm:{scope}", "gap", "--why", "updates were lost", *repair)
    ids = [desk.propose("crm.follow-up", customer=scope) for _ in range(2)]
    sent, dropped = [desk.until(id, "quarantined", owner="crm-team") for id in ids]

    page = visit("on-call", "/?need=hold")
    expect(page.get_by_role("row", name=sent["key"])).to_contain_text("waits for crm-team")
    page.goto(f"{desk.url}/?need=alarm")
    follow(page.get_by_role("link", name=f"Repair of crm:{scope}"))
    expect(page.locator(".related li", has_text="held for this repair")).to_have_count(2)
    follow(page.get_by_role("link", name="Incidents"))
    incident = page.locator("section", has_text=f"crm:{scope}")
    expect(incident).to_contain_text("Holds 2 actions")

    follow(incident.get_by_role("link", name=sent["key"]))
    page.get_by_text("Override the hold").click()
    page.get_by_label(f"crm:{scope}").check()
    submit(page, "override", "Override", "checked by phone")
    shows_state(desk, page, sent["id"], "succeeded")
    expect(page.locator("aside")).to_contain_text("on-call overrode the hold")

    page.goto(f"{desk.url}/actions/{dropped['id']}")
    page.get_by_text("Cancel the action").click()
    submit(page, "cancel", "Cancel it", "no longer wanted")
    shows_state(desk, page, dropped["id"], "canceled")
    assert [desk.provider.applied()[it["key"]] for it in (sent, dropped)] == [1, 0]


def test_stalled_actions_are_retried_in_bulk_and_singly(desk, visit):
    scope = new_key()
    ids = [desk.propose("shop.payout.note", customer=scope) for _ in range(2)]
    actions = [desk.until(id, "stalled") for id in ids]
    page = visit("on-call", "/?need=stalled")
    expect(page.get_by_role("row", name=actions[0]["key"])).to_contain_text("KeyError")
    follow(page.get_by_role("link", name="Tick every stalled"))
    page.get_by_label("Why retry").fill("deployed")
    follow(page.get_by_role("button", name="Retry ticked"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Retrying 2 of 2")

    shows_state(desk, page, ids[0], "stalled")
    expect(page.locator("#correct-1")).to_have_count(0)
    submit(page, "retry", "Retry", "deployed again")
    whys = [("on-call", "deployed"), ("on-call", "deployed again")]
    assert decided(desk, ids[0], "retried") == whys
    assert [desk.provider.applied()[it["key"]] for it in actions] == [1, 1]


def test_a_wrong_result_is_corrected_while_the_action_is_stalled(desk, visit):
    action = desk.unknown("shop.payout.note")
    desk.command("resolve", action["id"], "--applied", "--result", "{}", "--why", "seen")
    page = visit("on-call")
    shows_state(desk, page, action["id"], "stalled")
    page.get_by_text("Correct the result of transfer").click()
    page.get_by_label("Result a JSON object").fill('{"note": "paid"}')
    submit(page, "correct-1", "Correct and retry", "read it again")
    assert desk.until(action["id"], "succeeded")["result"] == "paid"
    assert desk.provider.applied()[action["key"]] == 1
