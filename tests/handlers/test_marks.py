"""What a handler leaves at a provider, by which a later version must find the effect again."""

import pytest

from tests.handlers import cases

pytestmark = pytest.mark.servers


@pytest.mark.parametrize(
    ("make", "changes", "marks"),
    [
        (cases.payment, {}, ["Idempotency-Key: KEY\r", "metadata[onceward_key]=KEY&"]),
        (cases.refund, {}, ["Idempotency-Key: KEY\r", "metadata[onceward_key]=KEY&"]),
        (cases.email, {}, ["Message-ID: <KEY@example.com>\r"]),
        (cases.sms, {}, ["%3Fkey%3DKEY%26send%3D1"]),
        (cases.webhook, {}, ["webhook-id: msg_KEY\r"]),
        (cases.calendar, {}, ["/KEY.ics ", "UID:KEY\r"]),
        (
            cases.contacts,
            {"contact": "c-7", "name": "Seven", "email": None, "as_of": "2025-03-04T09:00:00Z"},
            [
                "/ab6a0ce6317bd862e4e6e49cf88faa58.vcf ",
                "UID:ab6a0ce6317bd862e4e6e49cf88faa58\r",
                "X-ONCEWARD-KEYS:KEY\r",
                "X-ONCEWARD-MAPPING:1\r",
                "X-ONCEWARD-AS-OF:2025-03-04T09:00:00+00:00\r",
                "X-ONCEWARD-WROTE:name-9092f169630f2d45\r",
            ],
        ),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
async def test_the_marks_of_an_effect_never_change(request, make, changes, marks):
    case = make(request.getfixturevalue(cases.SERVER_OF[make]))
    case.proxy.sent.clear()
    action = await case.run(case.fresh(**changes))
    sent = case.proxy.sent.decode().replace(action.effects[0]["key"], "KEY")
    assert [mark for mark in marks if mark not in sent] == []
