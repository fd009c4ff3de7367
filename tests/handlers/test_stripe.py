"""The `stripe` handler, against localstripe and against Stripe's documented errors."""

import json
import time

import pytest

from onceward.errors import BadInput
from tests.handlers import cases

pytestmark = pytest.mark.servers


def intents(stripe, payload):
    customer = payload["customer"]
    return cases.stripe_api(stripe, "GET", "payment_intents", customer=customer, limit=999)["data"]


@pytest.mark.parametrize("reply_lost", [False, True])
async def test_a_declined_card_fails_the_action_and_is_tried_once(stripe, reply_lost):
    case = cases.payment(stripe)
    payload = case.fresh(payment_method="pm_card_chargeCustomerFail")
    if reply_lost:
        case.proxy.lose_reply()
    action = await case.run(payload)
    assert (action.state, action.receipt["partial"]) == ("failed", False)
    assert "402" in action.reason
    assert [it["status"] for it in intents(stripe, payload)] == ["requires_payment_method"]


async def test_a_payment_is_found_beyond_the_first_page(stripe):
    case = cases.payment(stripe)
    case.section["api_key"] = "sk_test_plain"
    payload = case.fresh()
    for _ in range(101):
        fields = {"customer": payload["customer"], "amount": 1, "currency": "eur"}
        cases.stripe_api(stripe, "POST", "payment_intents", **fields)
    case.proxy.lose_reply()
    action = await case.run(payload)
    assert (action.result["id"], case.count(payload)) == (intents(stripe, payload)[101]["id"], 1)


async def test_a_payment_that_awaits_its_customer_is_neither_a_success_nor_sent_again(stripe):
    case = cases.payment(stripe)
    card = {"number": "4000002760003184", "exp_month": 1, "exp_year": 2099, "cvc": "123"}
    fields = {f"card[{name}]": value for name, value in card.items()}
    method = cases.stripe_api(stripe, "POST", "payment_methods", type="card", **fields)
    payload = case.fresh(payment_method=method["id"])
    action = await case.run(payload)
    assert (action.state, action.effects[0]["sends"]) == ("unknown", 1)
    assert "requires_action" in action.reason


async def test_a_replayed_answer_does_not_report_a_refund_that_has_failed_since(scripted):
    def refund(status):
        key = scripted.writes[0].headers["idempotency-key"]
        about = {"object": "refund", "id": "re_1", "amount": 1, "currency": "eur"}
        return about | {"status": status, "metadata": {"onceward_key": key}}

    def answer(request):
        if request.path.endswith("/re_1"):
            return 200, refund("failed")
        listed = {"object": "list", "has_more": False, "data": [refund("failed")]}
        return 200, refund("pending") if request.body else listed

    scripted.answer = answer
    section = {"url": scripted.proxy.url, "api_key": "sk_test_scripted"}
    case = cases.Case("stripe", section, "stripe.refund.create", dict, len, scripted.proxy)
    case.proxy.lose_reply()
    action = await case.run({"reference": "1", "payment_intent": "pi_1", "amount": 1})
    assert (action.state, len(scripted.writes)) == ("failed", 2)
    assert "re_1 is failed" in action.reason


async def test_an_empty_description_is_left_out(stripe):
    case = cases.payment(stripe)
    case.proxy.sent.clear()
    assert (await case.run(case.fresh(description=""))).state == "succeeded"
    assert b"amount=500" in case.proxy.sent and b"description" not in case.proxy.sent


async def test_text_adds_no_parameter_and_the_amount_is_limited(stripe):
    case = cases.payment(stripe)
    case.section["max_amount"] = 500
    payload = case.fresh(reference="a&amount=9&metadata[onceward_key]=x")
    action = await case.run(payload)
    [made] = intents(stripe, payload)
    assert made["amount"] == 500
    assert made["metadata"] == {
        "onceward_key": action.effects[0]["key"],
        "onceward_reference": payload["reference"],
    }
    assert "max_amount" in (await case.run(payload | {"amount": 501})).reason
    for wrong in ({"customer": "cus_1/../x"}, {"amount": 1.5}, {"transfer_data": {}}):
        with pytest.raises(BadInput):
            await case.run(payload | wrong)
    assert len(intents(stripe, payload)) == 1


@pytest.mark.parametrize(
    ("status", "error", "outcome"),
    [
        (400, {"type": "invalid_request_error"}, "rejected"),
        (400, {"type": "idempotency_error"}, "ambiguous"),
        (400, {"type": "invalid_request_error", "code": "rate_limit"}, "refused"),
        (400, None, "ambiguous"),
        (401, {"type": "invalid_request_error"}, "refused"),
        (409, {"code": "idempotency_key_in_use"}, "ambiguous"),
        (429, {"code": "lock_timeout"}, "refused"),
        (500, {"type": "api_error"}, "ambiguous"),
    ],
)
async def test_errors_are_read_by_what_they_prove_and_the_sdk_never_retries(
    scripted, status, error, outcome
):
    body = json.dumps({"error": error}).encode() if error else b"<html>A proxy's page</html>"
    failure, nothing = (
        (status, body, {"stripe-should-retry": "true"}),
        {"object": "list", "data": []},
    )
    scripted.answer = lambda it: failure if it.body else (200, nothing | {"has_more": False})
    section = {"url": scripted.url, "api_key": "sk_test_scripted"}
    case = cases.Case("stripe", section, "stripe.refund.create", dict, len, scripted.proxy)
    action = await case.run({"reference": "1", "payment_intent": "pi_1", "amount": 1})
    assert {it["outcome"] for it in action.history if it["what"] == "reply"} == {outcome}
    keys = [it.headers["idempotency-key"] for it in scripted.writes]
    assert keys == [action.effects[0]["key"]] * action.effects[0]["sends"]
    assert not any("x-stripe-client-telemetry" in it.headers for it in scripted.requests)


ORDER = {"reference": "1", "customer": "cus_1", "payment_method": "pm_1"}
ORDER |= {"amount": 1, "currency": "eur"}
INCIDENT = (500, {"error": {"type": "api_error"}})


def scripted_payment(server, created, held):
    """Stripe answers each write with `created`, or with the payment. `held()` is its state."""

    def payment():
        key = server.writes[0].headers["idempotency-key"]
        about = {"object": "payment_intent", "id": "pi_1", "amount": 1, "currency": "eur"}
        return about | {"metadata": {"onceward_key": key}} | held()

    def answer(request):
        if request.body or request.path.endswith("/pi_1"):
            return created or (200, payment())
        return 200, {"object": "list", "has_more": False, "data": [payment()] if held() else []}

    server.answer = answer
    section = {"url": server.proxy.url, "api_key": "sk_test_scripted"}
    return cases.Case("stripe", section, "stripe.payment.create", dict, len, server.proxy)


@pytest.mark.parametrize(
    "left", [{}, {"status": "requires_payment_method", "last_payment_error": None}]
)
async def test_a_replayed_500_stays_open_for_stripe_to_complete(scripted, left):
    held = dict(left)
    case = scripted_payment(scripted, INCIDENT, lambda: held)
    async with case.sidecar() as sidecar:
        action = await sidecar.run(await sidecar.submit(case.type, ORDER))
        assert (action.state, action.receipt) == ("unknown", None)
        held["status"] = "succeeded"
        action = await sidecar.resolve(action, "recheck")
    assert (action.state, action.result["id"]) == ("succeeded", "pi_1")


async def test_an_invalid_request_fails_although_its_first_reply_was_lost(scripted):
    case = scripted_payment(scripted, (400, {"error": {"type": "invalid_request_error"}}), dict)
    case.proxy.lose_reply()
    assert (await case.run(ORDER)).state == "failed"


@pytest.mark.parametrize(
    ("ending", "state"),
    [("succeeded", "succeeded"), ("requires_payment_method", "failed"), ("processing", "unknown")],
)
async def test_a_processing_payment_ends_as_it_does_at_stripe(scripted, ending, state):
    def held():
        return {"status": "processing" if len(scripted.requests) < 4 else ending}

    action = await scripted_payment(scripted, None, held).run(ORDER)
    assert action.state == state
    assert state != "succeeded" or action.result["status"] == "succeeded"


async def test_a_debit_that_failed_after_its_key_expired_is_not_made_again(scripted):
    held = {"status": "processing", "created": int(time.time()) - 4 * 86400}
    case = scripted_payment(scripted, None, lambda: held)
    async with case.sidecar() as sidecar:
        action = await sidecar.run(await sidecar.submit(case.type, ORDER))
        held["status"] = "canceled"
        action = await sidecar.resolve(action, "recheck")
    assert (action.state, len(scripted.writes)) == ("failed", 1)
