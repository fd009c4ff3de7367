"""The `webhook` handler, with the `standardwebhooks` library as its receiver."""

import base64

import pytest

from tests.handlers import cases

OTHER_SECRET = "whsec_" + base64.b64encode(b"another secret, as long as need be").decode()


async def test_the_payload_is_only_data(scripted, bystander):
    case = cases.webhook(scripted)
    payload = case.fresh(url=bystander.url, type='x", "type": "y', headers={"a": "b\r\nc: d"})
    action = await case.run(payload)
    [message] = scripted.taken
    assert (message["type"], message["data"]) == (case.type, payload)
    assert message["id"] == action.result["id"] == f"msg_{action.effects[0]['key']}"
    assert scripted.requests[0].target == "/hooks"


async def test_a_resend_has_the_same_id_and_bytes(scripted):
    case = cases.deduplicated_webhook(scripted)
    case.proxy.lose_reply()
    assert (await case.run(case.fresh())).state == "succeeded"
    first, second = scripted.requests
    assert (first.body, first.headers["webhook-id"]) == (second.body, second.headers["webhook-id"])


@pytest.mark.parametrize(
    ("secret", "state"),
    [([OTHER_SECRET, cases.WEBHOOK_SECRET], "succeeded"), (OTHER_SECRET, "stalled")],
)
async def test_a_receiver_needs_one_of_the_secrets(scripted, secret, state):
    case = cases.webhook(scripted)
    case.section["billing"]["secret"] = secret
    assert (await case.run(case.fresh())).state == state
    assert len(scripted.taken) == (state == "succeeded")


@pytest.mark.parametrize(
    ("status", "state"), [(202, "succeeded"), (410, "failed"), (500, "unknown")]
)
async def test_a_receiver_that_promised_nothing_gets_one_delivery(scripted, status, state):
    case = cases.webhook(scripted)
    scripted.answer = lambda _: (status, b"")
    assert ((await case.run(case.fresh())).state, len(scripted.requests)) == (state, 1)


@pytest.mark.parametrize(
    ("body", "statuses", "state"),
    [
        (b"OK", {}, "succeeded"),
        (b"<!DOCTYPE html><title>Sign in</title>", {}, "unknown"),
        (b"<!DOCTYPE html><title>Thanks</title>", {200: "applied"}, "succeeded"),
        ({"success": False}, {}, "unknown"),
    ],
)
async def test_a_sign_in_page_or_an_error_is_no_delivery(scripted, body, statuses, state):
    case = cases.webhook(scripted)
    case.section["billing"]["statuses"] = statuses
    scripted.answer = lambda _: (200, body)
    assert ((await case.run(case.fresh())).state, len(scripted.requests)) == (state, 1)


async def test_the_documented_receiver_need_not_deduplicate(scripted):
    case = cases.webhook(scripted)
    ours = {name: case.section["billing"][name] for name in ("url", "secret")}
    case.section["billing"] = cases.documented_section("webhook")["billing"] | ours
    case.proxy.lose_reply()
    assert ((await case.run(case.fresh())).state, len(scripted.taken)) == ("unknown", 1)
