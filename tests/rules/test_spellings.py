"""Values that the handler sees as the same key are one action, and no others are (R16)."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv6Address
from typing import Annotated, Any
from uuid import UUID

import pytest
from pydantic import (
    BeforeValidator,
    ConfigDict,
    EmailStr,
    HttpUrl,
    IPvAnyAddress,
    StringConstraints,
    create_model,
)

from onceward import handler
from onceward.audit.erasing import erase_scope
from onceward.core.rules.operator import Decision
from onceward.errors import BadInput
from onceward.runtime.search import Query, Search
from onceward.testing import Sidecar

LATER = "2099-01-01T00:00:00Z"
ID = "6f1c0b52-77aa-4c1e-9d3b-0a5e4f7c2b19"
UUIDS = [ID, ID.upper(), ID.replace("-", ""), f"{{{ID}}}", f"urn:uuid:{ID}"]
Email = Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)]

# The first of each is the key as it is stored. Action ids depend on it, so it never changes.
SAME = [
    (UUID, UUIDS),
    (UUID | None, UUIDS),
    (UUID | str, UUIDS),
    (str | UUID, UUIDS),
    (Decimal | str, ["10.5", "10.50", 10.5]),
    (datetime | str, ["2030-01-31T09:30:00Z", "2030-01-31T10:30:00+01:00"]),
    (date | datetime, ["2030-01-31T00:00:00Z", "2030-01-31T01:00:00+01:00"]),
    (HttpUrl, ["https://example.com/", "HTTPS://Example.com:443"]),
    (IPv6Address, ["2001:db8::1", "2001:0DB8:0:0:0:0:0:1"]),
    (IPvAnyAddress, ["2001:db8::1", "2001:0DB8:0:0:0:0:0:1"]),
    (Annotated[UUID, BeforeValidator(str)], UUIDS),
    (int, ["7", 7, 7.0, "07", "+7", " 7 ", "7.0"]),
    (int, ["1000", "1_000", 1e3]),
    (int, ["1234567890123456800", 1.2345678901234568e18]),
    (float, ["1.5", "1.50", 1.5, "15e-1"]),
    (Decimal, ["10.5", "10.50", 10.5, "1.05E+1"]),
    (date, ["2030-01-31", "2030-01-31T00:00:00", 1896048000]),
    (
        datetime,
        [
            *("2030-01-31T09:30:00Z", "2030-01-31T09:30:00.000+00:00", "2030-01-31 10:30+0100"),
            *(1896082200, 1896082200000, "1896082200"),
        ],
    ),
    (datetime, ["2030-01-31T09:30:00.250000", "2030-01-31 09:30:00.25"]),
    (time, ["09:30:00", "09:30", "09:30:00.000"]),
    (time, ["09:30:00Z", "10:30+01:00"]),
    (timedelta, ["PT1H30M", "PT90M", 5400, "01:30:00"]),
    (Email, ["ana@example.com", " Ana@Example.com\n"]),
]
DIFFERENT = [
    (str, [ID, ID.upper(), "7", "07", " 7"]),
    (Any, [ID, ID.upper()]),
    (UUID | str, [ID, "order-a", "order-A"]),
    (str | Decimal, ["10.5", "10.50"]),
    (date | str, ["2030-01-31", "2030-01-31T00:00:00"]),
    (date | datetime, ["2030-01-31T00:00:00Z", "2030-01-31T00:00:00+01:00"]),
    (HttpUrl, ["https://example.com/a", "https://example.com/A"]),
    (int | str, ["7", "07"]),
    (datetime, ["2030-01-31T09:30:00Z", "2030-01-31T09:30:00", "2030-01-31T09:30:00+01:00"]),
    (Decimal, ["0.1", "0.10000000000000000001"]),
    (int, [2**53, 2**53 + 1]),
]


def keyed_by(bank, kind, config=None, **options):
    model = create_model("Payload", k=kind, s=(kind, None), __config__=config)
    charge = bank.effect("charge")

    async def run(ctx, payload: model):
        await ctx.perform(charge, ctx.key)

    return handler("t", key="k", **options)(run)


def test_an_email_address_has_case_only_before_its_domain(bank, monkeypatch):
    # Declaring the type needs an optional package, and naming an action does not.
    monkeypatch.setattr("pydantic.networks.import_email_validator", lambda: None)
    rule = keyed_by(bank, EmailStr)._rule
    assert rule.normalize({"k": " Ana@Example.COM"}) == {"k": "Ana@example.com"}


@pytest.mark.parametrize(("kind", "spellings"), SAME)
async def test_every_spelling_of_a_typed_key_is_one_action(bank, kind, spellings):
    async with Sidecar(keyed_by(bank, kind)) as sidecar:
        for spelling in reversed(spellings):
            await sidecar.run(await sidecar.submit("t", {"k": spelling}))
    assert [request for _, _, request in bank.ledger] == spellings[:1]


@pytest.mark.parametrize(("kind", "values"), DIFFERENT)
async def test_values_that_the_handler_tells_apart_are_different_actions(bank, kind, values):
    async with Sidecar(keyed_by(bank, kind)) as sidecar:
        for value in values:
            await sidecar.run(await sidecar.submit("t", {"k": value}))
    assert len(bank.ledger) == len(values)


async def test_a_models_own_string_options_count(bank):
    async with Sidecar(keyed_by(bank, str, ConfigDict(str_to_upper=True))) as sidecar:
        for spelling in ("a-1", "A-1"):
            await sidecar.run(await sidecar.submit("t", {"k": spelling}))
    assert len(bank.ledger) == 1


@pytest.mark.parametrize(("kind", "spellings"), SAME)
async def test_reads_searches_and_cancels_take_every_spelling(bank, kind, spellings):
    async with Sidecar(keyed_by(bank, kind, scope="s")) as sidecar:
        node = sidecar._host.node
        action = await sidecar.submit("t", {"k": spellings[1], "s": spellings[1]}, notbefore=LATER)
        for it in spellings:
            assert await node.operations.id_by_name("t", it, it) == action.id
        for it in filter(lambda it: isinstance(it, str), spellings):
            for query in (Query(key=it), Query(scope=it), Query(text=it), Query(key=it, scope=it)):
                found = await Search(node.engine).find(query)
                assert [record.id for record in found.records] == [action.id]
        await node.operations.cancel_by_name("t", spellings[-1], spellings[0], "agent", "")
        assert (await sidecar.get(action)).state == "canceled"


async def test_a_cancel_of_a_key_that_no_action_can_have_is_refused(bank):
    async with Sidecar(keyed_by(bank, UUID)) as sidecar:
        with pytest.raises(BadInput, match="has no valid uuid for k"):
            await sidecar._host.node.operations.cancel_by_name("t", ID[:-1], None, "agent", "")


async def test_an_actionkey_may_be_another_spelling_but_not_another_key(bank):
    async with Sidecar(keyed_by(bank, UUID)) as sidecar:
        assert (
            await sidecar.run(await sidecar.submit("t", {"k": ID}, actionkey=ID.upper()))
        ).state == "succeeded"
        with pytest.raises(BadInput, match="leave the attribute out"):
            await sidecar.submit("t", {"k": ID}, actionkey="0" * 32)


async def test_erasing_a_scope_reaches_its_spellings_only_where_they_are_one(bank):
    @handler("text", key="k", scope="s")
    async def text(ctx, payload: dict): ...

    async with Sidecar(keyed_by(bank, int, scope="s"), text) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": 1, "s": 7}))
        other = await sidecar.run(await sidecar.submit("text", {"k": 1, "s": "7"}))
        outcome = await erase_scope(sidecar._host.node.engine, b"", "007", Decision("ana", "asked"))
        assert outcome.erased == 1
        assert (await sidecar._host.node.engine.record(other.id)).scope == "7"
