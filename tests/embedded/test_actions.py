"""What `@action` makes of a function, and what a call of it gives."""

from __future__ import annotations

import asyncio
import functools
import gc
import inspect
import json
import pickle
import sys
import weakref
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, RootModel

from onceward import (
    ActionError,
    Budget,
    Clear,
    Context,
    NotApplied,
    Obsolete,
    Rejected,
    action,
    current_send,
    effect,
    handler,
)
from onceward.client.toolbox import load_tools
from onceward.embedded import Embedded
from onceward.errors import SetupError
from onceward.plugins.catalog import declared_in
from onceward.testing import DrillFailed, Sidecar, drill


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    tags: list[str] = []
    request: UUID = Field(default_factory=uuid4)


@dataclass
class Receipt:
    amount: Decimal
    day: date


def hide(function):
    return object()


@hide
@action("shop.hidden", key="order")
def hidden(order: str) -> None: ...


@pytest.fixture(autouse=True)
def no_sidecar(monkeypatch):
    monkeypatch.delenv("ONCEWARD_URL", raising=False)


def failure(call, *args, **kwargs):
    with pytest.raises(ActionError) as raised:
        call(*args, **kwargs)
    return raised.value


def test_every_spelling_of_a_call_is_one_action_with_a_typed_result(tmp_path):
    ledger = []

    @action("shop.refund", key="order")
    def refund(
        order: int,
        /,
        amount: Decimal,
        note="",
        *lines: int,
        json: str = None,  # noqa: RUF013
        **more: date,
    ) -> Receipt:
        """Refund an order."""
        ledger.append((order, str(amount), note, lines, json, more))
        return Receipt(amount, date(2030, 1, 2))

    amount, due = Decimal("12345678901234567890.10"), date(2030, 1, 1)
    with Embedded(refund, data_dir=tmp_path) as onceward:
        assert refund(7, amount) == Receipt(amount, date(2030, 1, 2))
        assert refund("007", amount=amount, note="", json=None).amount == amount
        refund(8, Decimal("1.50"), {"a": [0.1]}, 1, 2, json="x", due=due)
        (described,) = onceward.types()
    assert ledger == [
        (7, "12345678901234567890.10", "", (), None, {}),
        (8, "1.50", {"a": [0.1]}, (1, 2), "x", {"due": due}),
    ]
    assert described.description == refund.__doc__ == "Refund an order."
    assert described.schema["required"] == ["order", "amount"]
    assert next(iter(inspect.signature(refund).parameters)) == "order"


def test_a_model_arrives_as_it_was_given(tmp_path):
    seen = []

    @action("crm.update", key="contact")
    def update(contact: str, patch: Patch, rank: int = Field(default=3, gt=0)) -> None:
        seen.append((patch, rank))

    patch = Patch(email=None)
    patch.tags.append("new")
    with Embedded(update, data_dir=tmp_path):
        assert update("c-1", patch) is None
        assert failure(update, "c-2", patch, rank=0).state == "invalid"
    ((got, rank),) = seen
    assert (dict(got), rank) == (dict(patch), 3)
    assert "name" not in got.model_fields_set and "email" in got.model_fields_set
    assert patch.model_fields_set == {"email"}


class Refund(BaseModel):
    id: UUID = Field(alias="refundId")
    shop: Annotated[str, AfterValidator(str.upper)] = "A"
    cents: int = 0


def test_a_key_is_taken_from_the_fields_of_a_model(tmp_path):
    ledger, id = [], uuid4()

    @action("shop.refund", key=("req.id", "req.shop"))
    def refund(req: Refund) -> int:
        ledger.append((req.id, req.shop))
        return len(ledger)

    with Embedded(refund, data_dir=tmp_path) as onceward:
        assert [refund(Refund(refundId=id, shop=it)) for it in "aAb"] == [1, 1, 2]
        assert failure(refund, Refund(refundId=id, shop="a", cents=1)).state == "conflict"
        for spelled, shop in [(id.hex.upper(), "A"), (str(id), "a")]:
            data = {"req": {"refundId": spelled, "shop": shop}}
            onceward.submit("shop.refund", data, wait=30)
        assert onceward.find("shop.refund", [id.hex, "B"]).result == 2
        (tool,) = load_tools(None, 30, onceward)
        assert list(tool.schema["properties"]) == ["req"]
        told = refund.tool({"refundId": str(id), "shop": "b"})
    assert (json.loads(told)["result"], ledger) == (2, [(id, "A"), (id, "B")])

    @action("shop.repay", key=("asked.id", "asked.shop"), formerly=[RENAMED])
    def repay(asked: Refund) -> int:
        ledger.append(asked)

    with Embedded(repay, data_dir=tmp_path):
        assert (repay(Refund(refundId=id, shop="b")), len(ledger)) == (2, 2)


RENAMED = {"type": "shop.refund", "renamed": {"req": "asked"}}


@pytest.mark.parametrize("kind", [Decimal, Any])
def test_a_result_keeps_the_scale_of_its_decimals(tmp_path, kind):
    def price(amount):
        return Decimal(amount)

    price.__annotations__ = {"return": kind}
    price = action("shop.price", key="amount")(price)
    with Embedded(price, data_dir=tmp_path):
        for amount in ("1.10", "2.1", "3.0", "4.00", "1.10"):
            assert repr(price(amount)) == repr(Decimal(amount))


async def test_a_plain_wrapper_around_an_async_function_is_awaited(tmp_path):
    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @action("shop.mail", key="order")
    @logged
    async def mail(order: str) -> bool:
        return asyncio.get_running_loop() is loop

    loop = asyncio.get_running_loop()
    async with Embedded(mail, data_dir=tmp_path):
        assert await mail("A-1") is True
        assert json.loads(await mail.tool("A-2"))["result"] is True


Doubled = Annotated[int, AfterValidator(lambda it: it * 2)]


def test_an_argument_that_would_change_on_the_way_is_refused(tmp_path):
    ledger = []

    @action("shop.pay", key="order")
    def pay(order: str, note=None, cents: Doubled = 0):
        ledger.append(order)

    with Embedded(pay, data_dir=tmp_path):
        for wrong in ({"note": date.today()}, {"note": object()}, {"cents": 5}):
            assert failure(pay, "A-1", **wrong).state == "invalid"
        with pytest.raises(TypeError, match="order"):
            pay()
    assert not ledger


class Converted(BaseModel):
    value: Doubled


class Divided(BaseModel):
    """A second conversion gives 0, which no later one changes."""

    value: Annotated[int, AfterValidator(lambda it: it // 10)]


class Written(BaseModel):
    value: Annotated[int, PlainSerializer(lambda it: it * 100)]


@dataclass
class Initialised:
    value: int

    def __post_init__(self):
        self.value *= 100


class Encoded(BaseModel, ser_json_bytes="base64"):
    value: bytes


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("kind", [Converted, Divided, Written, Initialised, Encoded])
async def test_a_request_that_would_be_converted_twice_is_not_sent(kind, declared):
    ledger = []

    async def charge(key, request):
        ledger.append(request)

    async def pay(ctx, request):
        await ctx.perform(send, request)

    charge.__annotations__ = pay.__annotations__ = {"request": kind}
    send = effect(timeout=5, settle=5)(charge)
    paying = handler("shop.pay", consequence="low")(send.as_handler() if declared else pay)
    async with Sidecar(paying) as sidecar:
        ended = await sidecar.run(await sidecar.submit(paying, {"value": "12"}))
    assert (ledger, ended.state) == ([], "failed")
    assert "changes when it is read back" in ended.reason


async def test_a_result_that_would_be_converted_twice_is_in_no_receipt():
    ledger = []

    @action("shop.pay", key="order")
    async def pay(order: str) -> Converted:
        ledger.append(order)
        return Converted(value=12)

    async with Sidecar(pay) as sidecar:
        ended = await sidecar.run(await sidecar.submit(pay, {"order": "A-1"}))
    assert (ledger, ended.state, ended.result) == (["A-1"], "unknown", None)


async def test_a_remembered_value_is_not_converted_twice():
    seen = []

    def quote() -> Converted:
        return Converted(value=12)

    @handler("shop.quote", consequence="low")
    async def quoting(ctx: Context, request: dict) -> None:
        seen.append(await ctx.remember("quote", quote))

    async with Sidecar(quoting) as sidecar:
        ended = await sidecar.run(await sidecar.submit(quoting, {}))
    assert (seen, ended.state) == ([], "failed")


class Tidied(BaseModel):
    currency: Annotated[str, AfterValidator(str.lower)] = "EUR"
    tags: Annotated[list[int], AfterValidator(lambda it: list(set(it)))]


async def test_validators_that_only_tidy_a_value_stop_nothing():
    @effect(timeout=5, settle=5)
    async def tag(key: str, request: Tidied) -> Tidied:
        return request

    tagging = handler("shop.tag", consequence="low")(tag.as_handler())
    async with Sidecar(tagging) as sidecar:
        ended = await sidecar.run(await sidecar.submit(tagging, {"tags": [7, 15, 7]}))
    assert (ended.result["currency"], sorted(ended.result["tags"])) == ("eur", [7, 15])


def test_a_call_without_a_result_raises_with_the_action_and_the_advice(tmp_path):
    ledger = []

    @action("shop.charge", key="order")
    def charge(order: str, cents: int) -> str:
        if order == "declined":
            raise Rejected("the card was declined")
        ledger.append(order)
        raise TimeoutError

    with Embedded(charge, data_dir=tmp_path):
        lost, again = failure(charge, "A-1", 5), failure(charge, "A-1", 5)
        other, declined = failure(charge, "A-1", 6), failure(charge, "declined", 5)
    assert ledger == ["A-1"]
    assert (lost.state, again.state, lost.action.effects[0].sends) == ("unknown", "unknown", 1)
    assert "Do not try again" in lost.advice and lost.advice in str(lost)
    assert isinstance(lost.__cause__, TimeoutError)
    assert (other.state, other.id, other.action) == ("conflict", lost.id, None)
    assert "cents" in other.detail
    assert (declined.state, declined.action.reason) == ("failed", "the card was declined")
    assert pickle.loads(pickle.dumps(lost)).action == lost.action


def test_it_never_runs_around_onceward(tmp_path):
    ledger = []

    @action("shop.mail", key="order")
    def mail(order: str):
        ledger.append(order)

    @action("shop.outer", key="order")
    def outer(order: str):
        mail(order)

    @handler("shop.whole", key="order")
    async def whole(ctx: Context, order: dict):
        mail(order["order"])

    with pytest.raises(SetupError, match="ONCEWARD_URL is not set"):
        mail("A-1")
    with Embedded(outer, data_dir=tmp_path), pytest.raises(SetupError, match="no open Embedded"):
        mail("A-1")
    with Embedded(mail, outer, whole, data_dir=tmp_path, max_attempts=1) as onceward:
        assert "inside an action" in str(failure(outer, "A-1").__cause__)
        stalled = onceward.submit("shop.whole", {"order": "A-1"}, wait=30, until="blocked")
        assert "inside an action" in stalled.reason
        with Embedded(mail, data_dir=tmp_path / "other"), pytest.raises(SetupError, match="both"):
            mail("A-1")
    assert not ledger


class Shop:
    def __init__(self):
        self.ledger = []

    def refund(self, order: str) -> int:
        self.ledger.append(order)
        return len(self.ledger)


def test_a_method_is_decorated_on_its_object(tmp_path):
    with pytest.raises(TypeError, match="is a method"):
        action("shop.refund", key="order")(Shop.refund)
    refund = action("shop.refund", key="order")(Shop().refund)
    with Embedded(refund, data_dir=tmp_path):
        assert [refund("A-1"), refund("A-2"), refund("A-1")] == [1, 2, 1]


def test_mistakes_in_a_declaration_are_named():
    def takes_client(order: str, client: Shop): ...
    def takes_model(req: Refund): ...
    def yields(order: str):
        yield

    declare = action("shop.refund", key="order")
    refund = declare(lambda order, cents: None)
    for mistake, words in [
        (lambda: declare(takes_client), "stored as JSON"),
        (lambda: action("a", key="req")(takes_model), "key='req.id'"),
        (lambda: action("a", key="req.order")(takes_model), "no field 'order'"),
        (lambda: action("a", key="req.id", scope="req.shop")(takes_model), "top-level"),
        (lambda: declare(yields), "generator"),
        (lambda: declare(lambda invoice: None), "no field 'order'"),
        (lambda: action("shop.refund", key=()), "its key"),
        (lambda: action("shop.refund", key="order", key_window=900), "needs settle"),
        (lambda: refund.lookup(lambda key, order: []), "needs settle"),
        (lambda: refund.check(lambda key, amount: Clear()), "any of: order, cents"),
        (lambda: refund.check(lambda order, cents: Clear()), "external key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()


def test_a_module_declares_an_action_that_another_decorator_hides():
    assert [it.type for it in declared_in(sys.modules[__name__])] == ["shop.hidden"]


async def test_a_check_and_an_undo_take_the_arguments_by_name():
    undone = []

    @action("shop.book", key="trip", settle=5)
    async def book(trip: str, seats: int) -> str:
        return f"booked {trip}"

    @book.check
    def still_wanted(key, seats):
        return Clear() if seats else Obsolete("no seats")

    @book.undo
    def cancel(key, trip, result):
        undone.append((trip, result))

    @cancel.lookup
    def find(key, **given):
        return [given]

    async with Sidecar(book) as sidecar:
        for seats, state in [(0, "superseded"), (1, "succeeded")]:
            proposed = await sidecar.submit(book, {"trip": f"T-{seats}", "seats": seats})
            assert (await sidecar.run(proposed)).state == state
    undo, request = declared_in(book)[0]._step._undo, {"trip": "T-1", "seats": 1}
    undo._send("key", request, "booked T-1")
    assert undone == [("T-1", "booked T-1")]
    assert undo._lookup("key", request, "booked T-1") == [request | {"result": "booked T-1"}]


@pytest.mark.parametrize("kind", ["write-only", "lookup", "blind lookup"])
async def test_an_action_is_drilled(kind):
    ledger = []

    @action("shop.refund", key="order", settle=30)
    def refund(order: str, cents: int) -> str:
        ledger.append((current_send().key, order))
        return order

    if kind != "write-only":

        @refund.lookup
        async def find(key: str, order: str) -> list[str]:
            return [order for it in ledger if it[0] == key and kind == "lookup"]

    drilling = drill(refund, {"order": "{{fresh}}", "cents": 5}, count=lambda _: len(ledger))
    if kind == "blind lookup":
        with pytest.raises(DrillFailed):
            await drilling
    else:
        assert len((await drilling).paths) > 10
        assert len(ledger) == len({order for _, order in ledger}) > 5


@pytest.mark.parametrize("setting", [{"data_dir": "data"}, {"http": "127.0.0.1:1"}])
def test_the_test_kit_refuses_a_setting_that_it_would_ignore(setting):
    with pytest.raises(SetupError, match=f"takes no {next(iter(setting))}"):
        Sidecar(sys.modules[__name__], **setting)


@pytest.mark.parametrize("guard", ["check", "budgets"])
def test_a_guard_holds_although_it_was_declared_after_the_start(tmp_path, guard):
    ledger = []

    @action("shop.refund", key="order")
    def refund(order: int) -> None:
        ledger.append(order)

    with Embedded(refund, data_dir=tmp_path):
        for order in range(20):  # The ramp opens, so that an intent can share admission's commit.
            refund(order)
        answer = {"check": Obsolete("too late"), "budgets": [Budget("all", amount=2, limit=1)]}
        getattr(refund, guard)(lambda key: answer[guard])
        failure(refund, 20)
    assert ledger == list(range(20))


def test_an_action_that_nothing_refers_to_is_collected():
    @action("shop.refund", key="order")
    async def refund(order: int) -> None: ...

    declared = weakref.ref(declared_in(refund)[0])
    del refund
    gc.collect()
    assert declared() is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_wrapper_around_a_handler_of_one_effect_is_never_skipped(tmp_path, wrapped):
    seen = []

    @effect(provider="shop", timeout=5, settle=5)
    async def send(key: str, request: dict[str, int]) -> int:
        return request["order"]

    perform = send.as_handler()

    @functools.wraps(perform)
    async def noting(ctx, payload):
        seen.append(payload["order"])
        return await perform(ctx, payload)

    declared = handler("shop.send", key="order")(noting if wrapped else perform)
    with Embedded(declared, data_dir=tmp_path) as onceward:
        results = [onceward.submit("shop.send", {"order": n}, wait=10).result for n in range(20)]
    assert (results, seen) == (list(range(20)), results if wrapped else [])


class Address(BaseModel):
    city: str | None = None
    street: str | None = None


class Update(BaseModel):
    email: str | None = None
    name: str | None = None
    active: bool = True
    addresses: list[Address] = []
    tags: list[str] = Field(default_factory=list)


@pytest.mark.parametrize("declared", [False, True])
async def test_a_partial_update_sends_only_its_fields_also_when_it_is_sent_again(declared):
    ledger, given = [], {"email": None, "addresses": [{"city": "Oslo"}]}

    @effect(timeout=5, settle=5)
    async def update(key: str, changes: Update) -> None:
        ledger.append(changes.model_dump(exclude_unset=True))
        if len(ledger) == 1:
            raise NotApplied("try later")

    async def run(ctx: Context, changes: Update) -> None:
        await ctx.perform(update, changes)

    updating = handler("crm.update", consequence="low")(update.as_handler() if declared else run)
    async with Sidecar(updating) as sidecar:
        ended = await sidecar.run(await sidecar.submit(updating, given))
    assert (ledger, ended.state) == ([given, given], "succeeded")


class Move(BaseModel):
    to: Annotated[Address, PlainSerializer(lambda it: it.model_dump())]


async def test_a_serializer_that_writes_every_field_does_not_make_them_set():
    @action("crm.move", key="changes.to.city", timeout=5)
    async def move(changes: Move) -> dict:
        return changes.to.model_dump(exclude_unset=True)

    async with Sidecar(move) as sidecar:
        ended = await sidecar.run(await sidecar.submit(move, {"changes": {"to": {"city": "Oslo"}}}))
    assert ended.result == {"city": "Oslo"}


async def test_a_field_that_the_handler_changed_in_place_counts_as_set():
    @effect(timeout=5, settle=5)
    async def update(key: str, changes: Update) -> dict:
        return changes.model_dump(exclude_unset=True)

    @handler("crm.update", consequence="low")
    async def updating(ctx: Context, changes: Update) -> dict:
        changes.addresses.append(Address(city="Oslo"))
        return await ctx.perform(update, changes)

    async with Sidecar(updating) as sidecar:
        ended = await sidecar.run(await sidecar.submit(updating, {}))
    assert ended.result == {"addresses": [{"city": "Oslo"}]}


class Addresses(RootModel[list[Address]]):
    def __iter__(self):
        return iter(self.root)


class Purge(BaseModel):
    keys: Addresses
    soft: bool = False


async def test_a_model_that_dict_cannot_read_is_sent_as_it_was_given():
    @effect(timeout=5, settle=5)
    async def purge(key: str, request: Purge) -> dict:
        return request.model_dump(exclude_unset=True)

    purging, given = handler("crm.purge", consequence="low")(purge.as_handler()), {"keys": [{}]}
    async with Sidecar(purging) as sidecar:
        assert (await sidecar.run(await sidecar.submit(purging, given))).result == given


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def test_a_member_of_a_union_keeps_the_tag_that_is_its_default(tmp_path):
    @action("vet.book", key="visit")
    def book(visit: str, pet: Cat | Dog) -> str:
        return type(pet).__name__

    with Embedded(book, data_dir=tmp_path):
        assert [book("1", Dog()), book("2", Cat())] == ["Dog", "Cat"]


async def test_the_test_kit_keeps_the_scale_of_a_decimal():
    @action("shop.price", key="order")
    async def price(order: str, amount: Decimal) -> str:
        return str(amount)

    async with Sidecar(price) as sidecar:
        submitted = await sidecar.submit(price, {"order": "A-1", "amount": Decimal("2.50")})
        assert (await sidecar.run(submitted)).result == "2.50"
