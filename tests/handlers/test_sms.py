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
        (["sent", "sent", "undelivered"], "succeeded"),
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


async def test_without_a_callback_it_is_unknown_until_a_late_one(twilio, queued):
    sidecar, action, key = queued
    await sidecar.advance(2 * 3600)
    assert (await sidecar.get(action)).state == "unknown"
    action = await sidecar.callback(twilio.callback(key), provider="sms")
    [message] = twilio.messages
    assert action.result == {"sid": message["sid"], "status": "sent"}


async def test_a_callback_that_the_provider_did_not_sign_changes_nothing(twilio, queued):
    sidecar, action, key = queued
    signed = twilio.callback(key)
    for wrong in (
        twilio.callback(key, token="another token"),
        replace(signed, headers={}),
        replace(signed, headers={"x-twilio-signature": "é"}),
        replace(signed, body=signed.body.replace(b"=sent", b"=failed")),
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
