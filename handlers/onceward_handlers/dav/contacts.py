"""Creating or repairing a contact in a CardDAV address book, and verifying it for the gate."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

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
from onceward_handlers.common.actions import cap, dependencies
from onceward_handlers.common.config import Address, Closed, Line, Moment, Name, Reference
from onceward_handlers.common.outcomes import Ambiguous
from onceward_handlers.dav.cards import Card, uid_of
from onceward_handlers.dav.collection import (
    ADDRESS_BOOK,
    Collection,
    Item,
    Location,
    NoSearch,
    Settings,
    require_stored,
)

_CLOCK_SLACK = timedelta(minutes=5)
_NEVER = datetime.min.replace(tzinfo=UTC)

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
    book = Collection(config, config.timeout, ADDRESS_BOOK)
    surface = Collection(config.surface, config.timeout, ADDRESS_BOOK) if config.surface else book

    @effect(provider="contacts", timeout=config.timeout, settle=config.settle)
    async def card(key: str, contact: Contact) -> Saved | None:
        uid = uid_of(contact.contact)
        try:
            item = await _item_to_change(book, uid)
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
            answer = await book.put(uid, held.lines, over=item)
            await require_stored(answer, lambda: find(key, contact), conflict="not_applied")
        return Saved(uid=uid, as_of=contact.as_of)

    @card.lookup
    async def find(key: str, contact: Contact) -> list[Saved]:
        uid = uid_of(contact.contact)
        cards = [Card(item.lines) for item in await book.find(uid)]
        if cards and not any(it.keys for it in cards):
            raise Ambiguous("a client has removed the card's X-ONCEWARD-KEYS")
        return [Saved(uid=uid, as_of=contact.as_of) for it in cards if key in it.keys]

    cap(card, config.budgets, Contact.model_fields)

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


async def _item_to_change(book: Collection, uid: str) -> Item | None:
    try:
        items = await book.find(uid)
    except NoSearch:  # Its address is free, and such a server has no other way to name a card.
        return None
    if len(items) > 1:
        raise ValueError(f"{len(items)} cards have the UID {uid}; merge them")
    return items[0] if items else None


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
    items = await book.find(uid)
    card = Card(items[0].lines) if items else Card.new(uid)
    alike = await _search(book, uid, card.fields.get("email"))
    listed = alike if surface is book else await _search(surface, uid, None)
    seen = next((it.fields for it in listed if it.uid == uid), None)

    hint = subject.repair_result
    repaired = hint.get("as_of") if isinstance(hint, dict) and hint.get("uid") == uid else None
    return [
        verify.identity(expected=uid, found=[it.uid for it in alike]),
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
    found = await book.search("UID", uid)
    if email:
        found |= await book.search("EMAIL", email)
    return [Card(content) for content in found.values()]
