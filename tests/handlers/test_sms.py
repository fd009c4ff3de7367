"""The `sms` handler, against a stand-in for Twilio."""

from dataclasses import replace

import pytest

from onceward.errors import BadInput
from tests.handlers import cases
from tests.handlers.servers.twilio_stand_in import NO_SUCH_NUMBER


@pytest.fixture
def case(twilio):
    return cases.sms(twilio)


@pytest.fixture
async def queued(case):
    """A sidecar, an action that awaits its callback, and its external key."""
    async with case.sidecar() as sidecar:
        action = await sidecar.run(await sidecar.submit(case.type, case.fresh()))
        assert action.state == "reconciling"
        yield sidecar, action, action.effects[0]["key"]


@pytest.mark.parametrize(
    ("statuses", "state"),
    [
        (["queued", "sending"], "reconciling"),
        (["sent"], "reconciling"),
        (["sent", "sent", "undelivered"], "failed"),
        (["undelivered", "sent"], "failed"),
        (["sent", "delivered"], "succeeded"),
        (["delivered", "sent", "queued"], "succeeded"),
        (["partially_delivered"], "succeeded"),
        (["failed"], "failed"),
    ],
)
async def test_callbacks_settle_it_in_any_order(twilio, queued, statuses, state):
    sidecar, action, key = queued
    for status in statuses:
        await sidecar.callback(twilio.callback(key, status), provider="sms")
    action = await sidecar.get(action)
    assert (action.state, action.alarms, len(twilio.messages)) == (state, [], 1)


@pytest.mark.parametrize(
    ("status", "state"),
    [("delivered", "succeeded"), ("sent", "succeeded"), ("undelivered", "failed")],
)
async def test_without_a_callback_the_message_is_fetched_by_its_sid(twilio, queued, status, state):
    sidecar, action, _ = queued
    await sidecar.advance(30)
    assert len(twilio.requests) == 1
    await sidecar.advance(60)
    assert (await sidecar.get(action)).state == "reconciling"
    twilio.messages[0]["status"] = status
    await sidecar.advance(600)
    assert ((await sidecar.get(action)).state, len(twilio.messages)) == (state, 1)


@pytest.mark.parametrize(
    "answer",
    [(404, {"code": 20404}), (200, b"<p>Sign in"), (200, {"sid": "SM9", "status": "failed"})],
)
async def test_an_odd_answer_to_the_fetch_settles_nothing(twilio, queued, answer):
    sidecar, action, _ = queued
    twilio.answer = lambda request: answer
    await sidecar.advance(3 * 3600)
    assert ((await sidecar.get(action)).state, len(twilio.writes)) == ("unknown", 1)


@pytest.mark.parametrize("after_s", [0, 3 * 3600])
async def test_after_a_lost_reply_any_callback_gives_the_sid(case, twilio, after_s):
    case.proxy.lose_reply()
    async with case.sidecar() as sidecar:
        action = await sidecar.run(await sidecar.submit(case.type, case.fresh()))
        await sidecar.advance(after_s)
        twilio.messages[0]["status"] = "sent"
        await sidecar.callback(twilio.callback("key=", "sent"), provider="sms")
        await sidecar.advance(100)
        assert (await sidecar.get(action)).result["status"] == "sent"


@pytest.mark.parametrize("signs_overrides", [False, True])
@pytest.mark.parametrize(
    ("given", "asked"), [("", "rc=5&rp=all"), ("#rp=ct,5xx&ct=900", "rc=5&rp=ct,5xx&ct=900")]
)
async def test_twilio_is_asked_to_repeat_callbacks(case, twilio, given, asked, signs_overrides):
    case.section["callback_url"] += given
    async with case.sidecar() as sidecar:
        await sidecar.run(await sidecar.submit(case.type, case.fresh()))
        assert twilio.messages[0]["StatusCallback"].endswith(f"&send=1#{asked}")
        told = twilio.callback("key=", signs_overrides=signs_overrides)
        assert (await sidecar.callback(told, provider="sms")).state == "succeeded"


async def test_a_message_that_stays_queued_is_unknown_until_a_late_callback(twilio, queued):
    sidecar, action, key = queued
    await sidecar.advance(3 * 3600)
    assert (await sidecar.get(action)).state == "unknown"
    action = await sidecar.callback(twilio.callback(key), provider="sms")
    [message] = twilio.messages
    assert action.result == {"sid": message["sid"], "status": "delivered"}


async def test_a_callback_that_the_provider_did_not_sign_changes_nothing(twilio, queued):
    sidecar, action, key = queued
    signed = twilio.callback(key)
    for wrong in (
        twilio.callback(key, token="another token"),
        replace(signed, headers={}),
        replace(signed, headers={"x-twilio-signature": "é"}),
        replace(signed, body=signed.body.replace(b"=delivered", b"=failed")),
        replace(signed, query=signed.query.replace(key, "0" * 32)),
    ):
        with pytest.raises(PermissionError):
            await sidecar.callback(wrong, provider="sms")
    shared = {"x-twilio-signature": "a", "x-twilio-webhooks-signature-settings": "key=other"}
    with pytest.raises(PermissionError, match="shared key"):
        await sidecar.callback(replace(signed, headers=shared), provider="sms")
    assert (await sidecar.get(action)).state == "reconciling"


async def test_text_adds_no_recipient_and_moves_no_callback(case, twilio):
    text = "Hi&To=%2B15005550011&StatusCallback=x\n😀"
    await case.run(case.fresh(text=text))
    [message] = twilio.messages
    assert [name for name, _ in message["pairs"]] == ["To", "Body", "From", "StatusCallback"]
    assert (message["To"], message["Body"]) == ("+15005550010", text)
    with pytest.raises(BadInput, match="to"):
        await case.run(case.fresh(to="+15005550010,+15005550011"))


async def test_a_bad_number_and_one_outside_the_allowed_prefixes_fail(case, twilio):
    case.section["allowed_prefixes"] = ["+1500"]
    assert "21211" in (await case.run(case.fresh(to=NO_SUCH_NUMBER))).reason
    assert "allowed_prefixes" in (await case.run(case.fresh(to="+447700900000"))).reason
    assert (len(twilio.requests), twilio.messages) == (1, [])
