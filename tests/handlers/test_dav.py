"""The `calendar` and `contacts` handlers, against Radicale."""

import re
import secrets
from datetime import UTC, datetime

import httpx2
import pytest

from onceward import Repair
from onceward.errors import BadInput
from onceward.testing import Sidecar
from onceward_handlers import entries
from onceward_handlers.dav.cards import uid_of
from tests.handlers import cases

pytestmark = pytest.mark.servers

AWKWARD = "a;b,c:d\\ne\\ " + "é😀" * 30 + '"'
MONDAY, TUESDAY = "2025-03-03T00:00:00Z", "2025-03-04T00:00:00Z"


def path_of(case, name=""):
    return httpx2.URL(case.section["url"]).path + name


def edit(radicale, case, contact, old, new, save_as=None):
    """Change a card as a person's own client would."""
    text = cases.dav(radicale, "GET", path_of(case, f"{uid_of(contact)}.vcf")).text
    assert old in text
    path = path_of(case, f"{save_as or uid_of(contact)}.vcf")
    cases.dav(radicale, "PUT", path, text.replace(old, new)).raise_for_status()


def in_front(scripted, radicale, case, **answers):
    """Put a gateway before Radicale. Each answer is for a method: `(request, forward) -> reply`."""

    def forward(request, path=None):
        names = ("authorization", "content-type", "depth", "if-match", "if-none-match")
        headers = {name: it for name, it in request.headers.items() if name in names}
        url = radicale.direct + (path or request.path)
        reply = cases.direct.request(request.method, url, headers=headers, content=request.body)
        return reply.status_code, reply.content, {"etag": reply.headers.get("etag", "")}

    def answer(request):
        return (
            answers[request.method](request, forward)
            if request.method in answers
            else forward(request)
        )

    scripted.answer = answer
    case.section["url"] = scripted.url + path_of(case)


def under_its_own_address(request, forward):
    new = "if-none-match" in request.headers
    return forward(request, new and f"{request.path.rpartition('/')[0]}/{secrets.token_hex(4)}")


def lines_of(radicale, case, *names):
    text = cases.dav(radicale, "GET", path_of(case)).text
    return sorted(it for it in text.splitlines() if re.match(rf"({'|'.join(names)})[;:]", it))


BOTH = pytest.mark.parametrize("make", [cases.calendar, cases.contacts])
SIGN_IN = b"<html><form><input type=password></form></html>"


@BOTH
@pytest.mark.parametrize("page", [(200, SIGN_IN), (201, SIGN_IN), (200, b"")])
async def test_a_success_that_stored_nothing_is_not_believed(radicale, scripted, make, page):
    case, pages = make(radicale), [page]
    in_front(scripted, radicale, case, PUT=lambda it, on: pages.pop() if pages else on(it))
    action = await case.run(payload := case.fresh())
    assert (action.state, action.effects[0]["sends"], case.count(payload)) == ("succeeded", 2, 1)


@BOTH
@pytest.mark.parametrize("status", [200, 400, 403, 409, 412, 415])
async def test_an_odd_answer_to_a_write_that_was_stored_is_a_success(
    radicale, scripted, make, status
):
    case = make(radicale)
    in_front(scripted, radicale, case, PUT=lambda it, on: on(it) and (status, b"Hm"))
    action = await case.run(payload := case.fresh(), max_attempts=1)
    assert (action.state, action.effects[0]["sends"], case.count(payload)) == ("succeeded", 1, 1)


@BOTH
async def test_a_refusal_is_final_once_the_item_is_seen_to_be_absent(radicale, scripted, make):
    case = make(radicale)
    in_front(scripted, radicale, case, PUT=lambda *_: (415, b""))
    action = await case.run(case.fresh())
    assert (action.state, action.effects[0]["sends"]) == ("failed", 1)


@pytest.mark.parametrize(
    "refusal",
    [
        (403, b'<error xmlns="DAV:"><no-uid-conflict/></error>'),
        (400, b"Calendar object with uid already exists in this calendar collection."),
    ],
)
async def test_an_event_whose_uid_is_taken_is_booked(radicale, scripted, refusal):
    case = cases.calendar(radicale)
    in_front(scripted, radicale, case, PUT=lambda *_: refusal)
    assert (await case.run(case.fresh())).state == "succeeded"


@BOTH
async def test_an_item_is_found_under_the_servers_own_address(radicale, scripted, make):
    case = make(radicale)
    in_front(scripted, radicale, case, PUT=lambda *it: under_its_own_address(*it) and (502, b""))
    action = await case.run(payload := case.fresh())
    assert (action.state, len(scripted.writes), case.count(payload)) == ("succeeded", 1, 1)


async def test_a_card_is_changed_under_the_servers_own_address(radicale, scripted):
    case = cases.contacts(radicale)
    in_front(scripted, radicale, case, PUT=under_its_own_address)
    for name in ("Ada", "Ada King"):
        assert (await case.run(case.fresh(contact="c", name=name))).state == "succeeded"
    assert [it.fn.value for it in cases.held(radicale, case)] == ["Ada King"]


@pytest.mark.parametrize(
    "listing",
    [
        (200, SIGN_IN),
        (207, b""),
        (207, b"<html/>"),
        (501, b""),
        (207, b'<multistatus xmlns="DAV:"><response><href>/a</href></response></multistatus>'),
        (207, b'<multistatus xmlns="DAV:"/>', {"age": "86400"}),
    ],
)
async def test_only_a_whole_fresh_list_shows_that_an_event_is_absent(radicale, scripted, listing):
    case = cases.calendar(radicale)
    in_front(scripted, radicale, case, PUT=lambda *_: (502, b""), REPORT=lambda *_: listing)
    action = await case.run(case.fresh())
    assert (action.state, len(scripted.writes)) == ("unknown", 1)


async def test_a_card_that_has_lost_its_keys_proves_nothing(radicale):
    case = cases.contacts(radicale)
    case.proxy.lose_reply(then=lambda: edit(radicale, case, "c", "X-ONCEWARD-", "X-OTHER-"))
    action = await case.run(case.fresh(contact="c"))
    assert (action.state, action.effects[0]["sends"]) == ("unknown", 1)


@pytest.mark.parametrize(
    ("edited", "saves", "left"),
    [
        ("EMAIL;TYPE=HOME:h@x\r\nEMAIL:a@x", "b", ["EMAIL:b@x", "EMAIL;TYPE=HOME:h@x"]),
        ("EMAIL;TYPE=HOME:a@x\r\nEMAIL:a@x", "b", ["EMAIL:b@x", "EMAIL;TYPE=HOME:a@x"]),
        ("EMAIL:h@x", "bc", ["EMAIL:c@x", "EMAIL:h@x"]),
        ("EMAIL;TYPE=WORK:a@x", "b", ["EMAIL;TYPE=WORK:b@x"]),
        ("EMAIL:a@x\r\nEMAIL:h@x", "h", ["EMAIL:h@x"]),
        ("EMAIL:a@x\r\nEMAIL:h@x", "hhbc", ["EMAIL:c@x", "EMAIL:h@x"]),
    ],
)
async def test_a_save_replaces_only_the_address_that_a_save_added(radicale, edited, saves, left):
    case = cases.contacts(radicale)
    await case.run(case.fresh(contact="c", email="a@x"))
    edit(radicale, case, "c", "EMAIL:a@x", edited)
    for letter in saves:
        await case.run(case.fresh(contact="c", email=f"{letter}@x"))
    assert lines_of(radicale, case, "EMAIL") == left


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("FN:Ada", "FN:Ada", ["FN:Ada King", "N:Ada King;;;;"]),
        ("FN:Ada", "FN:Countess", ["FN:Ada King", "N:Ada King;;;;", "NICKNAME:Countess"]),
        ("N:Ada;;;;", "N:Byron;Ada;;Lady;", ["FN:Ada King", "N:Byron;Ada;;Lady;"]),
    ],
)
async def test_a_save_keeps_a_name_that_a_person_gave(radicale, old, new, left):
    case = cases.contacts(radicale)
    await case.run(case.fresh(contact="c", name="Ada"))
    edit(radicale, case, "c", old, new)
    await case.run(case.fresh(contact="c", name="Ada King"))
    assert lines_of(radicale, case, "FN", "N", "NICKNAME") == left


async def test_text_stays_within_its_calendar_field(radicale):
    case = cases.calendar(radicale)
    lines = ["x", "ATTENDEE:mailto:b@example.org", "END:VEVENT", "BEGIN:VEVENT", "UID:2"]
    payload = case.fresh(summary=AWKWARD, location=AWKWARD, description="\r\n".join(lines))
    action = await case.run(payload)
    [event] = cases.held(radicale, case)
    assert set(event.contents) == {
        *("uid", "dtstamp", "dtstart", "dtend", "summary", "location", "description")
    }
    assert (event.summary.value, event.location.value) == (AWKWARD, AWKWARD)
    assert (event.description.value, event.uid.value) == ("\n".join(lines), action.result["uid"])
    assert event.dtstart.value == datetime(2027, 3, 1, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    "wrong",
    [
        {"start": "2027-03-01T10:00:00"},
        {"end": "2027-03-01T09:00:00Z"},
        {"start": "0001-01-01T00:00:00+05:00"},
        {"summary": "a\nATTENDEE:mailto:b@example.org"},
    ],
)
async def test_an_event_that_cannot_be_booked_as_meant_is_refused(radicale, wrong):
    case = cases.calendar(radicale)
    with pytest.raises(BadInput, match=next(iter(wrong))):
        await case.run(case.fresh(**wrong))


async def test_an_event_that_is_already_there_is_not_overwritten(radicale):
    case = cases.calendar(radicale)
    payload = case.fresh()
    await case.run(payload, namespace="same")
    # A sidecar with an empty store sends under the same key again.
    action = await case.run(payload | {"summary": "overwritten"}, namespace="same")
    assert action.state == "succeeded"
    assert [it.summary.value for it in cases.held(radicale, case)] == [payload["summary"]]


@pytest.mark.parametrize("make", [cases.calendar, cases.contacts])
async def test_a_collection_that_is_gone_does_not_read_as_no_match(radicale, make):
    case = make(radicale)
    case.proxy.lose_reply(then=lambda: cases.dav(radicale, "DELETE", path_of(case)))
    action = await case.run(case.fresh())
    assert action.state == "unknown"
    assert "no collection" in action.reason


async def test_text_stays_within_its_card_field_and_the_id_within_the_book(radicale):
    case = cases.contacts(radicale)
    await case.run(case.fresh(contact="../../other/x?y", name=AWKWARD, organization="A;B"))
    [card] = cases.held(radicale, case)
    assert (card.fn.value, card.n.value.family, card.org.value) == (AWKWARD, AWKWARD, ["A;B"])
    with pytest.raises(BadInput, match="name"):
        await case.run(case.fresh(name="a\r\nEMAIL:b@example.org"))


async def test_a_repair_keeps_other_fields_and_an_edit_made_meanwhile(radicale):
    case = cases.contacts(radicale)
    await case.run(case.fresh(contact="c", phone="+1 555 0100"))
    note = "NOTE:Met in Oslo\r\nEND:VCARD"
    case.proxy.before_write(lambda: edit(radicale, case, "c", "END:VCARD", note))
    action = await case.run(case.fresh(contact="c", email="new@example.org"))
    [card] = cases.held(radicale, case)
    assert (action.state, action.effects[0]["sends"]) == ("succeeded", 2)
    assert (card.email.value, card.tel.value) == ("new@example.org", "+1 555 0100")
    assert card.note.value == "Met in Oslo"


async def test_a_lost_reply_does_not_undo_a_later_edit(radicale):
    case = cases.contacts(radicale)
    case.proxy.lose_reply(then=lambda: edit(radicale, case, "c", "FN:Old", "FN:Edited"))
    assert (await case.run(case.fresh(contact="c", name="Old"))).state == "succeeded"
    assert [it.fn.value for it in cases.held(radicale, case)] == ["Edited"]


async def test_older_facts_and_future_ones_do_not_replace_what_is_there(radicale):
    case = cases.contacts(radicale)
    await case.run(case.fresh(contact="c", name="New", as_of=TUESDAY))
    for as_of in (MONDAY, "2999-01-01T00:00:00Z"):
        assert (await case.run(case.fresh(contact="c", as_of=as_of))).state == "failed"
    assert [it.fn.value for it in cases.held(radicale, case)] == ["New"]


@pytest.mark.parametrize(
    "spoilt", [None, "identity", "mapping", "authority", "order", "coverage", "surface"]
)
async def test_a_held_action_is_released_only_if_the_repaired_contact_verifies(radicale, spoilt):
    contacts, calendar = cases.contacts(radicale), cases.calendar(radicale)
    calendar.section["depends_on"] = "contacts:${data.location}"
    facts = contacts.fresh(contact="c", name="Ada", as_of=TUESDAY)
    # Only the whole address counts as another card for the same person.
    await contacts.run(contacts.fresh(email=f"x{facts['email']}"))
    changes = {
        "identity": (f"UID:{uid_of('c')}", "UID:twin", "twin"),
        "mapping": ("MAPPING:1", "MAPPING:0"),
        "authority": ("FN:Ada", "FN:Eve"),
        "order": ("AS-OF:2025-03-04", "AS-OF:2025-03-03"),
    }
    if spoilt in changes:
        contacts.proxy.lose_reply(then=lambda: edit(radicale, contacts, "c", *changes[spoilt]))
    if spoilt == "coverage":
        contacts.section["required"] = ["name", "phone"]
    if spoilt == "surface":
        contacts.section["surface"] = cases.contacts(radicale).section

    booking = calendar.fresh(location="c")
    plugins = {"contacts": contacts.section, "calendar": calendar.section}
    async with Sidecar(entries.contacts, entries.calendar, plugins=plugins) as sidecar:
        await sidecar.incident("contacts:c", repair=Repair(contacts.type, facts))
        action = await sidecar.run(await sidecar.submit(calendar.type, booking))
    if spoilt:
        assert (action.state, calendar.count(booking)) == ("quarantined", 0)
        assert f"verification of {spoilt} (" in str(action.explanation)
    else:
        assert (action.state, calendar.count(booking)) == ("succeeded", 1)


@pytest.mark.parametrize(("href", "state"), [("/twin.vcf", "quarantined"), ("/", "succeeded")])
async def test_a_listed_card_that_cannot_be_read_fails_the_verification(
    radicale, scripted, href, state
):
    contacts, calendar = cases.contacts(radicale), cases.calendar(radicale)
    calendar.section["depends_on"] = "contacts:${data.location}"
    contacts.section["surface"] = {"url": scripted.url}
    unread = f"<response><href>{href}</href><status>HTTP/1.1 403 Forbidden</status></response>"

    def with_one_more(request):
        listed = cases.dav(radicale, "REPORT", path_of(contacts), request.body).text
        return 207, listed.replace("</multistatus>", f"{unread}</multistatus>").encode()

    scripted.answer = with_one_more
    plugins = {"contacts": contacts.section, "calendar": calendar.section}
    async with Sidecar(entries.contacts, entries.calendar, plugins=plugins) as sidecar:
        repair = Repair(contacts.type, contacts.fresh(contact="c"))
        await sidecar.incident("contacts:c", repair=repair)
        booking = await sidecar.submit(calendar.type, calendar.fresh(location="c"))
        assert (await sidecar.run(booking)).state == state
