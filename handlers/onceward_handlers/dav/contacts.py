"""Creating or repairing a contact in a CardDAV address book, and verifying it for the gate."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from pydantic import AfterValidator, BaseModel, Field

from onceward import (
    Context,
    Handler,
    NotApplied,
    Rejected,
    Subject,
    Verifier,
    effect,
    handler,
    verifier,
    verify,
)
from onceward_handlers.common.actions import dependencies
from onceward_handlers.common.config import Address, Closed, Line, Moment, Name, Reference
from onceward_handlers.dav import lines
from onceward_handlers.dav.cards import Card, uid_of
from onceward_handlers.dav.collection import STATUSES, XML, Collection, Location, Settings

_CLOCK_SLACK = timedelta(minutes=5)
_NEVER = datetime.min.replace(tzinfo=UTC)
_CARDDAV = "urn:ietf:params:xml:ns:carddav"

Short = Annotated[Line, AfterValidator(str.strip), Field(min_length=1, max_length=200)]


class Config(Settings):
    mapping: Name = Field(default="1", coerce_numbers_to_str=True)
    required: list[Literal["name", "email", "phone", "organization"]] = Field(
        default=["name", "email"]
    )
    owner: str = "operator"
    surface: Location | None = None


class Contact(Closed):
    reference: Reference
    contact: str = Field(min_length=1, max_length=190, description="Your own id for the person.")
    name: Short
    email: Address | None = None
    phone: str | None = Field(default=None, pattern=r"^\+?[0-9(][0-9 ().-]{1,30}[0-9]$")
    organization: Short | None = None
    as_of: Moment | None = Field(default=None, description="When these facts were true.")


class Saved(BaseModel):
    uid: str
    as_of: datetime | None


def build(section: Any) -> Iterator[Handler | Verifier]:
    config = Config.model_validate(section)
    book = Collection(config, config.timeout, "text/vcard")
    surface = Collection(config.surface, config.timeout, "text/vcard") if config.surface else book

    @effect(provider="contacts", timeout=config.timeout, settle=config.settle)
    async def card(key: str, contact: Contact) -> Saved | None:
        uid = uid_of(contact.contact)
        try:
            item = await book.get(f"{uid}.vcf")
            held = Card(item.lines) if item else Card.new(uid)
        except Exception as error:
            raise NotApplied(f"cannot read the contact: {error}") from None
        # A save that is already there is not repeated, since it would undo a later edit.
        if key not in held.keys:
            if item and not item.etag:
                raise NotApplied("the server gives no ETag, so an edit could be overwritten")
            _require_newer(contact, held)
            fields = contact.model_dump(
                exclude={"reference", "contact", "as_of"}, exclude_none=True
            )
            held.save(key, fields, config.mapping, contact.as_of)
            answer = await book.put(f"{uid}.vcf", held.lines, item.etag if item else None)
            answer.require_applied(STATUSES)
        return Saved(uid=uid, as_of=contact.as_of)

    @card.lookup
    async def find(key: str, contact: Contact) -> list[Saved]:
        uid = uid_of(contact.contact)
        item = await book.get(f"{uid}.vcf")
        found = item is not None and key in Card(item.lines).keys
        return [Saved(uid=uid, as_of=contact.as_of)] if found else []

    @handler(
        "contacts.contact.save",
        key="reference",
        scope="contact",
        ordered=True,
        depends_on=dependencies(config.depends_on, Contact),
        uses=[book.web.client],
    )
    async def save(ctx: Context, contact: Contact) -> Saved | None:
        """Create a contact, or correct the given fields of one."""
        return await ctx.perform(card, contact)

    @verifier(
        "contacts",
        owner=config.owner,
        mapping=config.mapping,
        timeout=3 * config.timeout,
        uses=[book.web.client, surface.web.client],
    )
    async def verify_contact(subject: Subject) -> list[verify.Finding]:
        return await _findings(subject, config, book, surface)

    yield from (save, verify_contact)


def _require_newer(contact: Contact, held: Card) -> None:
    if contact.as_of and contact.as_of > datetime.now(UTC) + _CLOCK_SLACK:
        raise Rejected("as_of is in the future")
    if contact.as_of and contact.as_of < (held.as_of or _NEVER):
        raise Rejected(f"the contact already holds facts as of {held.as_of}")


async def _findings(
    subject: Subject, config: Config, book: Collection, surface: Collection
) -> list[verify.Finding]:
    contact = subject.dependency.partition(":")[2]
    if not contact:
        raise ValueError("name the dependency contacts:ID, with the contact's id")
    uid = uid_of(contact)
    item = await book.get(f"{uid}.vcf")
    card = Card(item.lines) if item else Card.new(uid)
    alike = await _search(book, uid, card.fields.get("email"))
    listed = alike if surface is book else await _search(surface, uid, None)
    seen = next((it.fields for it in listed if it.first("UID") == uid), None)

    hint = subject.repair_result
    repaired = hint.get("as_of") if isinstance(hint, dict) and hint.get("uid") == uid else None
    return [
        verify.identity(expected=uid, found=[it.first("UID") for it in alike]),
        verify.mapping(expected=config.mapping, found=card.mapping),
        verify.authority(
            expected={field: "onceward" for field in config.required if field in card.fields},
            found=dict.fromkeys(card.untouched, "onceward"),
        ),
        verify.order([datetime.fromisoformat(repaired), card.as_of or _NEVER])
        if repaired
        else verify.not_applicable("order", "no repair gave an as_of"),
        verify.coverage(expected=config.required, found=list(card.fields)),
        verify.surface(source=card.fields, seen=seen),
    ]


async def _search(book: Collection, uid: str, email: str | None) -> list[Card]:
    """The cards with this UID or this address, as a client that searches the book sees them."""
    found: dict[str | None, Card] = {}
    for name, text in (("UID", uid), ("EMAIL", email)):
        if text is None:
            continue
        query = (
            f'<c:addressbook-query xmlns="DAV:" xmlns:c="{_CARDDAV}">'
            f'<prop><c:address-data/></prop><c:filter><c:prop-filter name="{name}">'
            f"<c:text-match>{escape(text)}</c:text-match>"
            "</c:prop-filter></c:filter></c:addressbook-query>"
        )
        headers = XML | {"depth": "1"}
        answer = await book.web.read("REPORT", book.web.at("/"), headers, query.encode())
        if b"<!DOCTYPE" in (body := answer.expect(207).body):
            raise ValueError("the server's XML has a DOCTYPE, which is not read")
        for response in ElementTree.fromstring(body).iter("{DAV:}response"):
            if " 507 " in response.findtext("{DAV:}status", ""):
                raise ValueError("the server cut its list short")
            content = lines.read(response.findtext(f".//{{{_CARDDAV}}}address-data", "").encode())
            if not (content or response.findtext("{DAV:}href", "").endswith("/")):
                raise ValueError("the server listed a card and did not give its content")
            # Servers match parts of a value.
            if text.lower() in map(str.lower, lines.values(content, name)):
                found[response.findtext("{DAV:}href")] = Card(content)
    return list(found.values())
