"""What a deploy may change under an unfinished action: its effects and its payload's model."""

import dataclasses
import itertools
import sys
import uuid
from decimal import Decimal
from types import ModuleType, SimpleNamespace
from typing import Annotated, Literal

import pytest
from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, Field, SecretStr, create_model

from onceward import NotApplied, Rejected, effect, handler, verifier
from onceward.core import jsonvalue
from onceward.core.record import DEFAULTS
from onceward.core.rules import sends
from onceward.plugins.catalog import Catalog
from onceward.runtime.program import with_defaults
from onceward.shapes import Shape
from onceward.testing import Sidecar
from tests.rules.bank import lost, whats
from tests.rules.test_handlers import performing


def load_with_defaults(shape, raw, stored):
    return with_defaults(shape, shape.load(raw), raw, stored)


def deploy(catalog, *handlers):
    vars(catalog).update(vars(Catalog(handlers)))


def declared_in(module, bank, *script, name="send", **options):
    """One of the bank's effects, as if that module declared it."""
    inner = bank.effect(name, *script)
    inner._send.__module__ = module
    return effect(timeout=10, settle=5, name=name, **options)(inner._send)


def finding(made, matches):
    made.lookup(lambda key, request: matches)
    return made


def mailing(letter):
    @handler("mail", key="k")
    async def mail(ctx, payload):
        await ctx.perform(letter, payload)

    return mail


@pytest.fixture(params=["format 2", "format 1"])
def has_origin(request, monkeypatch):
    if request.param == "format 1":
        intend = sends.intend
        monkeypatch.setattr(
            sends, "intend", lambda a, b, intent, c: intend(a, b, replace(intent, origin=""), c)
        )
    return request.param == "format 2"


@pytest.mark.parametrize("module", ["payments", "mail"])
async def test_only_its_own_effect_settles_a_step(bank, has_origin, module):
    catalog = Catalog([performing(declared_in("payments", bank, lost()))])
    mail = mailing(finding(declared_in(module, bank), []))
    async with Sidecar(catalog) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        await sidecar.cancel(action)
        deploy(catalog, performing(declared_in("payments", bank, name="pay")), mail)
        action = await sidecar.resolve(action, "recheck")
        assert (action.state, "no longer has the effect" in action.reason) == ("unknown", True)
        deploy(catalog, performing(finding(declared_in("payments", bank), [{}])), mail)
        assert (await sidecar.resolve(action, "recheck")).state == "succeeded"
    assert bank.names == ["send"]


async def test_an_effect_of_another_module_settles_a_step_only_if_it_moved_from_there(bank):
    catalog = Catalog([performing(declared_in("payments", bank, lost()))])
    async with Sidecar(catalog) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        deploy(catalog, performing(finding(declared_in("mail", bank), [])))
        action = await sidecar.resolve(action, "recheck")
        assert action.reason.endswith("the effect 'send' of the module payments")
        moved = declared_in("billing", bank, moved_from="payments")
        deploy(catalog, performing(finding(moved, [{}])))
        assert (await sidecar.resolve(action, "recheck")).state == "succeeded"
    assert bank.names == ["send"]


async def test_an_open_step_is_not_sent_again_by_another_effect(bank):
    catalog = Catalog([performing(declared_in("payments", bank, lost(), key_window=9000))])
    async with Sidecar(catalog, backoff=100, max_backoff=100) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(1)
        deploy(catalog, performing(declared_in("mail", bank, key_window=9000)))
        assert ((await sidecar.run(action)).state, bank.sends) == ("unknown", 1)


@pytest.mark.parametrize("module", ["payments", "mail"])
async def test_a_compensation_runs_only_its_own_undo(bank, has_origin, module):
    first, second, undone = declared_in("payments", bank), declared_in(module, bank), []
    first.undo(lambda *_: undone.append("first"))
    second.undo(lambda *_: undone.append("second"))

    def refuse():
        if module == "payments":
            deploy(catalog, performing(second))
        else:
            deploy(catalog, performing(*[second] * has_origin), mailing(second))
        raise Rejected("no")

    catalog = Catalog([performing(first, bank.effect("ship", refuse))])
    async with Sidecar(catalog, max_attempts=1) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": 1}))
    assert undone == (["second"] if module == "payments" else [])


async def test_effects_are_found_through_attributes_and_in_their_module(bank, monkeypatch):
    shop = SimpleNamespace(bank=SimpleNamespace(pay=bank.effect("pay", lost())))
    monkeypatch.setitem(sys.modules, "late", ModuleType("late"))
    sys.modules["late"].note = finding(declared_in("late", bank, lost(), name="note"), [{}])

    @handler("t", key="k")
    async def handle(ctx, payload):
        from late import note

        await ctx.perform(shop.bank.pay, 1)
        await ctx.perform(note, 2)

    async with Sidecar(handle) as sidecar:
        assert (await sidecar.run(await sidecar.submit("t", {"k": 1}))).state == "succeeded"
    assert bank.names == ["pay", "note"]


async def test_an_effect_that_could_not_be_found_again_is_not_sent(bank):
    @handler("t", key="k")
    async def handle(ctx, payload):
        await ctx.perform(bank.effect("pay"), 1)

    async with Sidecar(handle, max_attempts=1) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
    assert (bank.sends, "uses=" in action.reason) == (0, True)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    "value",
    ["x" * (jsonvalue.MAX_BYTES - 2), nested(jsonvalue.MAX_DEPTH), Decimal("10.50")],
    ids=["largest", "deepest", "decimal"],
)
async def test_whatever_was_sent_can_be_undone(bank, value):
    undone = []

    @effect(timeout=1, settle=1)
    async def upload(key, request):
        return request

    @upload.undo
    async def remove(key, request, result):
        undone.append(repr((request, result)))
        raise TimeoutError

    remove.lookup(lambda key, request, result: [{} for _ in undone])

    @handler("t", key="k")
    async def handle(ctx, payload):
        await ctx.perform(upload, value)
        raise Rejected("no")

    async with Sidecar(handle) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": 1}))
        await sidecar.advance(60)
        assert "succeeded" in [it["data"].get("state") for it in sidecar.events]
    assert undone == [repr((value, value))]


@dataclasses.dataclass
class Line:
    item: str
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Address(BaseModel):
    label: int = Field(default_factory=itertools.count().__next__, alias="Label")


class Order(BaseModel):
    k: int
    token: SecretStr = SecretStr("hidden")
    lines: list[Line]
    ship_to: Address
    bill_to: Address = Field(default_factory=Address)


ORDER = {"k": 1, "lines": [{"item": "a"}, {"item": "b"}], "ship_to": {}}


def watching(model, seen, pay, **options):
    @handler("t", key="k", **options)
    async def handle(ctx, order: model):
        seen.append(order)
        await ctx.perform(pay, order.model_dump(mode="json"))

    return handle


async def test_every_reader_of_a_payload_gets_the_same_defaults(bank):
    seen, subjects = [], []
    pay = bank.effect("pay", lost())
    handle = watching(Order, seen, pay, depends_on=lambda it: seen.append(it) or ["crm"])
    verify = verifier("crm")(lambda subject: subjects.append(subject) or [])
    async with Sidecar(handle, verify) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", ORDER))
        assert (action.state, whats(action, "remembered")) == ("succeeded", [])
        assert (len(seen), seen) == (3, [seen[0]] * 3)
        assert seen[-1].model_dump(exclude_unset=True) == seen[0].model_dump(exclude_unset=True)
        assert not (await sidecar._host.node.engine.record(action.id)).remembered

        await sidecar.incident("crm")
        held = await sidecar.run(await sidecar.submit("t", ORDER | {"k": 2}))
        await sidecar.incident("crm", "closed")
        await sidecar.run(held)
    assert subjects[0].payload["lines"][1]["id"] == str(seen[3].lines[1].id) != seen[0].lines[1].id


@pytest.mark.parametrize(("version", "currency"), [(0, "EUR"), (1, "USD")])
async def test_a_default_outlasts_a_deploy_but_not_a_higher_version(bank, version, currency):
    pay = bank.effect("pay", NotApplied(retry_after=600))
    old, new = (create_model("M", k=int, currency=(str, it)) for it in ("EUR", "USD"))
    catalog = Catalog([watching(old, [], pay)])
    async with Sidecar(catalog) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(1)
        assert DEFAULTS in (await sidecar._host.node.engine.record(action.id)).remembered
        deploy(catalog, watching(new, [], pay))
        await sidecar.run(await sidecar.submit("t", {"k": 1}, actionversion=version))
    assert [request["currency"] for _, _, request in bank.ledger] == [currency]


def test_nothing_is_kept_of_a_payload_that_needs_no_default():
    assert load_with_defaults(Shape(Address), b'{"Label":1}', b"")[1] == b""


class Login(BaseModel):
    token: SecretStr
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Awkward(BaseModel):
    limit: float | None = float("inf")
    login: Login = Field(default_factory=lambda: Login(token="hidden"))
    lines: Annotated[list[Line], AfterValidator(lambda it: it[::-1])]


def test_a_default_that_would_come_back_wrong_is_not_put_in():
    shape, raw = Shape(Awkward), b'{"lines":[{"item":"a","id":"%b"},{"item":"b"}]}' % (b"1" * 32)
    again, _ = load_with_defaults(shape, raw, load_with_defaults(shape, raw, b"")[1])
    assert (again.limit, again.login.token.get_secret_value()) == (float("inf"), "hidden")
    assert [line.id.hex == "1" * 32 for line in again.lines] == [False, True]


async def test_a_payload_that_this_release_cannot_read_waits_for_one_that_can(bank):
    pay = bank.effect("pay", NotApplied(retry_after=60))
    new, old = (create_model("M", k=int, by=it) for it in (Literal["air", "sea"], Literal["sea"]))
    catalog = Catalog([watching(new, [], pay)])
    async with Sidecar(catalog, backoff=50, max_backoff=50) as sidecar:
        action = await sidecar.submit("t", {"k": 1, "by": "air"})
        await sidecar.advance(1)
        deploy(catalog, watching(old, [], pay))
        await sidecar.advance(65)
        action = await sidecar.get(action)
        assert (action.state, "UnreadablePayload" in action.reason) == ("pending", True)
        deploy(catalog, watching(new, [], pay))
        assert (await sidecar.run(action)).state == "succeeded"
