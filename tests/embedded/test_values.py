"""Requests and results come back from the store as they were given."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, RootModel, StringConstraints, create_model
from typing_extensions import TypedDict

from onceward import ActionError, Clear, Context, Rejected, action, effect, handler
from onceward.embedded import Embedded
from tests.support import warm
from tests.support.sidecars import environment

QUICK = {"max_skew": 0.5, "backoff": 0.01, "max_attempts": 2}
T = TypeVar("T")
Lowered = Annotated[str, StringConstraints(to_lower=True)]


class Address(BaseModel):
    city: str | None = None
    street: str | None = None


class Update(BaseModel):
    email: str | None = None
    full_name: str | None = Field(default=None, alias="fullName")
    addresses: list[Address] = []


def given(changes):
    return changes.model_dump(by_alias=True, exclude_unset=True)


def run(folder, declared, payload):
    with Embedded(declared, data_dir=folder, **QUICK) as onceward:
        return onceward.submit(declared.type, payload, wait=30)


@pytest.mark.parametrize("declared", [False, True])
def test_a_lookup_finds_a_partial_update_by_the_fields_that_were_sent(tmp_path, declared):
    ledger, payload = [], {"email": None, "addresses": [{"city": "Oslo"}]}

    @effect(timeout=0.5, settle=0)
    async def update(key: str, changes: Update) -> dict:
        ledger.append(given(changes))
        if len(ledger) == 1:
            raise ConnectionError("the reply was lost")
        return {}

    @update.lookup
    async def find(key: str, changes: Update) -> list[dict]:
        return [it for it in ledger if it == given(changes)]

    async def perform(ctx: Context, changes: Update) -> dict:
        return await ctx.perform(update, changes)

    updating = handler("t", consequence="low")(update.as_handler() if declared else perform)
    assert (run(tmp_path, updating, payload).state, ledger) == ("succeeded", [payload])


def test_an_unstored_result_is_resolved_as_none_once_the_effect_returns_nothing(tmp_path):
    ledger = []

    def mailing(returns):
        @effect(timeout=5, settle=0)
        async def mail(key: str, letter: dict) -> returns:
            ledger.append(letter)
            return "x" * 300_000

        return handler("t", key="k")(mail.as_handler())

    with Embedded(mailing(str), data_dir=tmp_path) as onceward:
        stopped = onceward.submit("t", {"k": 1}, wait=30)
    assert stopped.state == "unknown"
    with Embedded(mailing(None), data_dir=tmp_path) as onceward:
        resolve = ["resolve", stopped.id, "--applied", "--result", "null", "--why", "it is there"]
        done = warm.run(resolve, environment({"embedded": True, "data_dir": tmp_path}), "", 60)
        assert done.returncode == 0, done.stderr
        assert onceward.get(stopped.id, wait=30).state == "succeeded"
    assert ledger == [{"k": 1}]


def test_a_check_budgets_and_an_undo_get_only_the_fields_that_were_sent(tmp_path):
    contact, seen = {"email": "old@example.com", "fullName": "Ada"}, []

    @effect(timeout=5, settle=5)
    async def update(key: str, changes: Update) -> dict:
        before = {name: contact[name] for name in given(changes)}
        contact.update(given(changes))
        return before

    update.check(lambda key, changes: seen.append(given(changes)) or Clear())
    update.budgets(lambda key, changes: seen.append(given(changes)) or [])

    @update.undo
    async def restore(key: str, changes: Update, before: dict) -> None:
        contact.update({name: before.get(name) for name in given(changes)})

    @handler("t", consequence="low")
    async def updating(ctx: Context, changes: Update) -> None:
        await ctx.perform(update, changes)
        raise Rejected("a later step was refused")

    with Embedded(updating, data_dir=tmp_path) as onceward:
        (undo,) = onceward.submit("t", {"email": None}, wait=30).links
        assert onceward.get(undo.id, wait=30).state == "succeeded"
    assert contact == {"email": "old@example.com", "fullName": "Ada"}
    assert seen == [{"email": None}] * 2


def taking(kind):
    def send(key, request): ...

    send.__annotations__ = {"request": kind}
    return effect(timeout=5, settle=5)(send)


@dataclass
class Parcel:
    to: Address


class Everywhere(BaseModel, extra="allow"):
    lopsided: Address = Field(validation_alias="in", serialization_alias="out")
    parcels: tuple[Parcel, ...]
    by_number: dict[int, Address]
    rooted: RootModel[list[Address]]
    home: Address = Address(city="Oslo")
    loose: Any = None


def test_unset_fields_are_kept_at_any_depth_and_no_value_changes():
    part, made = {"street": '"city": \\'}, taking(Everywhere)
    nested = {"in": part, "parcels": [{"to": part}], "by_number": {7: part}, "rooted": [part, {}]}
    loose = [Decimal("0.10"), 0.1, 10**40, {'a": ': "é\n"}]
    request = Everywhere(**nested, loose=loose, more=1)
    (got,) = made._arguments(made._stored(request))
    assert (got, given(got), given(got.home)) == (request, given(request), {"city": "Oslo"})


class Office(Address):
    floor: int = 0


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[Address], [Office(city="Oslo")]),
        (Sequence[Address], (Address(city="Oslo"),)),
        (deque[Address], deque([Address(city="Oslo")])),
    ],
)
def test_unset_fields_are_kept_where_a_value_is_read_back_as_another_class(kind, value):
    made = taking(kind)
    ((got,),) = made._arguments(made._stored(value))
    assert given(got) == {"city": "Oslo"}


class Places(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, Address]


def test_unset_fields_are_kept_in_an_extra_field_and_under_a_respelled_key():
    made = taking(tuple[Places, dict[Lowered, Address]])
    oslo = Address(city="Oslo")
    ((places, by_name),) = made._arguments(made._stored((Places(home=oslo), {"HOME": oslo})))
    assert [given(places.home), given(by_name["home"])] == [{"city": "Oslo"}] * 2


def test_a_deploy_changes_neither_a_stored_default_nor_whether_it_was_set():
    before = create_model("Before", cents=(int, 5), note=(str, ""))
    stored = taking(before)._stored(before(note=""))
    later = taking(create_model("Later", memo=(str, "none"), amount=(int, 9)))
    later._request.renamed = ({"cents": "amount", "note": "memo"},)
    (got,) = later._arguments(stored)
    assert (got.amount, given(got)) == (5, {"memo": ""})


class Charge(BaseModel):
    cents: int


class Refund(BaseModel):
    cents: int


@dataclass(frozen=True)
class Debit:
    cents: int


@dataclass(frozen=True)
class Credit:
    cents: int


class Order(BaseModel):
    booking: Charge | Refund


class RushOrder(Order):
    pass


@dataclass
class Box(Generic[T]):
    content: T


class Bookings(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, Charge | Refund]


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (Charge | Refund, Charge(cents=5), Refund(cents=5)),
        (list[Charge] | list[Refund], [Charge(cents=5)], [Refund(cents=5)]),
        (dict[str, Debit | Credit], {"a": Debit(5)}, {"a": Credit(5)}),
        (set[Debit | Credit], {Debit(5)}, {Debit(5), Credit(6)}),
        (dict[str, Any] | Charge, {"a": 1}, Charge(cents=5)),
        (Order, Order(booking=Charge(cents=5)), RushOrder(booking=Refund(cents=5))),
        (set[tuple[Debit | Credit]], {(Debit(5),)}, {(Credit(5),)}),
        (dict[Lowered, Debit | Credit], {"a": Debit(5)}, {"A": Credit(5)}),
        (Bookings, Bookings(a=Charge(cents=5)), Bookings(copy=Refund(cents=5))),
        (tuple[Box[Debit | Credit], Box[int]], (Box(Debit(5)), Box(1)), (Box(Credit(5)), Box(1))),
        (datetime | str, "soon", "12"),
        (Decimal | str, "none", "007"),
        (list[UUID | str], [UUID(int=1)], [UUID(int=1).hex]),
    ],
)
def test_a_request_that_would_become_another_member_is_not_sent(tmp_path, kind, first, second):
    ledger = []

    @effect(timeout=5, settle=5)
    async def book(key: str, request: kind) -> None:
        ledger.append(request)

    @handler("t", consequence="low")
    async def booking(ctx: Context, payload: dict) -> None:
        await ctx.perform(book, first, step="first")
        await ctx.perform(book, second, step="second")

    ended = run(tmp_path, booking, {})
    assert (ended.state, ledger) == ("failed", [first])
    assert "another member of its union" in ended.reason


class Currency(Enum):
    EUR = "eur"


class Price(BaseModel):
    kind: Literal["price"] = "price"
    currency: Currency


def sent(folder, kind, value):
    ledger = []

    @effect(timeout=5, settle=5)
    async def book(key: str, request: kind) -> None:
        ledger.append(request)

    @handler("t", consequence="low")
    async def booking(ctx: Context, payload: dict) -> None:
        await ctx.perform(book, value)

    return run(folder, booking, {}).reason, ledger


@pytest.mark.parametrize(
    ("kind", "value"),
    [(str | UUID, UUID(int=1).hex), (Price | dict[str, Any], Price(currency=Currency.EUR))],
)
def test_the_advice_of_a_refusal_gets_the_request_sent(tmp_path, kind, value):
    reason, ledger = sent(tmp_path / "as-it-was", kind, value)
    assert ('union_mode="left_to_right"' in reason, ledger) == (True, [])
    in_order = Annotated[kind, Field(union_mode="left_to_right")]
    assert sent(tmp_path / "in-order", in_order, value)[1] == [value]


class Noted(BaseModel, extra="allow"):
    note: dict[str, Any] | Charge = {}


@pytest.mark.parametrize(
    ("kind", "value", "arrives"),
    [
        (Noted, Noted(more=Charge(cents=5)), Noted(more={"cents": 5})),
        (list[tuple[Debit | Credit]] | set[tuple[Debit | Credit]], {(Debit(5),)}, [(Debit(5),)]),
    ],
)
def test_a_value_in_which_no_model_becomes_another_is_sent(tmp_path, kind, value, arrives):
    assert sent(tmp_path, kind, value)[1] == [arrives]


def test_a_model_in_an_untyped_field_is_sent_beside_a_union_that_has_it(tmp_path):
    ship = create_model("Ship", to=(Charge | dict[str, Any], ...), metadata=(dict[str, Any], ...))
    value = ship(to=Charge(cents=1), metadata={"fee": Charge(cents=2)})
    (got,) = sent(tmp_path, ship, value)[1]
    assert (got.to, got.metadata) == (Charge(cents=1), {"fee": {"cents": 2}})


def test_a_payload_that_its_defaults_would_make_another_member_is_not_sent(tmp_path):
    ledger = []
    timed = create_model("Timed", cents=(int, ...), days=(int, ...))
    instant = create_model("Instant", cents=(int, ...), days=(int, 0))

    @effect(timeout=5, settle=5)
    async def book(key: str, request: timed | instant) -> None:
        ledger.append(request)

    ended = run(tmp_path, handler("t", consequence="low")(book.as_handler()), {"cents": 5})
    assert (ended.state, ledger) == ("failed", [])


def test_a_result_that_would_become_another_member_is_not_returned(tmp_path):
    ledger = []

    @action("t", key="order", wait=30)
    def settle(order: str) -> Charge | Refund:
        ledger.append(order)
        return Refund(cents=5)

    with Embedded(settle, data_dir=tmp_path), pytest.raises(ActionError) as raised:
        settle("A-1")
    assert (raised.value.state, ledger) == ("unknown", ["A-1"])
    assert "Refund would be read back as another member" in raised.value.detail


def test_a_value_that_would_become_another_member_is_not_remembered(tmp_path):
    def decide() -> Charge | Refund:
        return Refund(cents=5)

    @handler("t", consequence="low")
    async def deciding(ctx: Context, payload: dict) -> None:
        await ctx.remember("decision", decide)

    assert "another member of its union" in run(tmp_path, deciding, {}).reason


@pytest.mark.parametrize("kind", [str | datetime, str | Decimal, int | str])
def test_a_union_that_keeps_a_text_returns_it(tmp_path, kind):
    @action("t", key="order")
    def make(order: str) -> kind:
        return "012"

    with Embedded(make, data_dir=tmp_path):
        assert [make("A-1"), make("A-1")] == ["012", "012"]


def test_a_providers_json_is_still_converted_beside_a_union(tmp_path):
    class Paid(TypedDict):
        created: datetime
        status: Literal["paid", "open"] | str

    @action("t", key="order")
    def pay(order: str) -> Paid:
        return {"created": "2026-01-01T00:00:00+00:00", "status": "paid"}

    with Embedded(pay, data_dir=tmp_path):
        assert pay("A-1")["created"].year == 2026


def test_a_member_may_also_stand_in_an_untyped_field(tmp_path):
    changed = create_model("Changed", now=(Charge | Refund, ...), meta=(dict[str, Any], ...))

    @action("t", key="order")
    def change(order: str) -> changed:
        return changed(now=Charge(cents=1), meta={"before": Refund(cents=2)})

    with Embedded(change, data_dir=tmp_path):
        assert change("A-1").meta == {"before": {"cents": 2}}
