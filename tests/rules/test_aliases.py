"""An action that is stored under one name is found under the others that it has (R16)."""

import asyncio
from contextlib import AsyncExitStack
from datetime import datetime
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
from msgspec.structs import replace
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    SecretStr,
    create_model,
    model_validator,
)

from onceward import handler
from onceward.client import wording
from onceward.client.answers import Action
from onceward.core import indexes
from onceward.core.states import State
from onceward.core.view import view_of
from onceward.errors import BadInput, SetupError, Unavailable
from onceward.runtime.engine import Engine
from onceward.runtime.keyrules import ActionType
from onceward.runtime.search import Query, Search
from onceward.store.journal import recovery
from onceward.store.journal.frames import record_entry
from onceward.store.records import write_of
from tests.rules import test_pinned
from tests.rules.test_pinned import LATER, cancel, ended, published, send

flags, fleet = test_pinned.flags, test_pinned.fleet
Lower = Annotated[str, AfterValidator(str.lower)]


def keyed(type, **more):
    return create_model("Order", order=(type, ...), **more)


class Tier(Enum):
    GOLD = "gold"
    IRON = "iron"

    @classmethod
    def _missing_(cls, value):
        return cls(value.lower())


class Whole(keyed(str)):
    @model_validator(mode="after")
    def lower(self):
        self.order = self.order.lower()
        return self


async def outcomes(sidecar, *orders):
    return [(await ended(sidecar, await send(sidecar, it))).state for it in orders]


@pytest.mark.parametrize(
    ("model", "one", "other"),
    [
        (keyed(Lower), ["Ab", "aB", "ab"], "c"),
        (keyed(Lower), ["ab", "AB"], "C"),
        (keyed(Annotated[str, BeforeValidator(str.strip)]), ["a ", " a"], "b "),
        (keyed(Annotated[Lower, PlainSerializer(lambda _: "*")]), ["Ab", "aB"], "C"),
        (keyed(Annotated[str, AfterValidator(lambda it: f"x{it.lower()}")]), ["A", "a"], "xa"),
        (keyed(Annotated[Lower, AfterValidator(SecretStr)]), ["Ab", "aB"], "Cd"),
        (keyed(Path), ["a//b", "a/b/", "a/b"], "a/c"),
        (keyed(Fraction), ["0.5", "2/4"], "1/3"),
        (keyed(ByteSize), ["1KB", 1000], "1KiB"),
        (keyed(bool), ["yes", "on"], "no"),
        (keyed(Tier), ["GOLD", "Gold"], "IRON"),
        (Whole, ["Ab", "aB"], "C"),
        (create_model("Aliased", number=(Lower, Field(alias="order"))), ["Ab", "aB"], "C"),
    ],
)
async def test_keys_that_a_handler_reads_as_one_make_one_effect(fleet, bank, model, one, other):
    await fleet.deploy(model)
    hub = await fleet.hub()
    await outcomes(hub, *one, other)
    assert [key for _, _, key in bank.ledger] == [one[0], other]


async def test_of_spellings_that_arrive_together_one_sends_and_the_rest_name_it(fleet, bank):
    worker = await fleet.deploy(keyed(Lower))
    admitted = await asyncio.gather(*[send(worker, it) for it in ("Abc", "aBc", "abC", "ABC")])
    records = [await ended(worker, it) for it in admitted]
    (sent,) = [it for it in records if it.state == "succeeded"]
    assert [it.state for it in records if sent.id in it.reason] == ["superseded"] * 3
    again = await send(worker, "abc")
    assert (again.answer, again.record.id, len(bank.ledger)) == ("duplicate", sent.id, 1)
    assert len(await published(worker)) == 4
    repeat = next(it for it in records if it is not sent)
    shown = msgspec.convert(msgspec.to_builtins(view_of(repeat, worker.engine.policy)), Action)
    assert "asked for before" in wording.of_action(shown).message
    with pytest.raises(BadInput, match="already has this key"):
        await send(worker, data={"order": "abc", "cents": 2})
    with pytest.raises(BadInput, match="cannot supersede itself"):
        await send(worker, "abc", supersedes=sent.key)


@pytest.mark.parametrize("repeat", ["ab", "aB"])
@pytest.mark.parametrize("scope", [{}, {"actionscope": "stray"}])
async def test_what_was_sent_before_the_validator_or_in_a_scope_counts(fleet, bank, repeat, scope):
    old = await fleet.deploy(keyed(Lower if scope else str))
    await ended(old, await send(old, "Ab", **scope))
    await old.stop()
    worker = await fleet.deploy(keyed(Lower), flags={"unscoped": "t"})
    assert await outcomes(worker, repeat, "Cd") == ["superseded", "succeeded"]
    assert [key for _, _, key in bank.ledger] == ["Ab", "Cd"]


def test_only_a_model_that_can_change_a_key_is_asked_for_it():
    def may_change(model):
        async def run(ctx, payload: model): ...

        return handler("t", key="order")(run)._key_validators.may_change

    assert not may_change(keyed(str, note=(Lower, ""), urgent=(bool, False)))
    assert may_change(keyed(Lower, note=(Lower, "")))


@pytest.mark.parametrize("consequence", ["high", "low"])
@pytest.mark.parametrize("later", ["ab", "aB", "Ab"])
async def test_an_alias_lasts_as_long_as_its_action_is_remembered(fleet, bank, consequence, later):
    worker = await fleet.deploy(keyed(Lower), consequence=consequence)
    first = await ended(worker, await send(worker, "Ab"))

    def retire(change):
        change.retire = "tombstone" if change.record.high_consequence else "delete"

    await worker.engine.submit(first.id, retire)
    for order in (later, "ab", "AB"):
        try:
            await outcomes(worker, order)
        except BadInput as error:
            assert error.code == "conflict"
    assert len(bank.ledger) == (1 if consequence == "high" else 2)


async def test_an_alias_holds_no_key_and_is_restored_with_no_receipt_or_index(fleet):
    worker = await fleet.deploy(keyed(Lower))
    await outcomes(worker, "Private")
    naming = await worker.engine.key_rules.get("t")
    id = naming.of_key(worker.engine.policy.namespace, "private", None).current.id
    (stored,) = await worker.engine.store.load([id])
    change = recovery._change_to(record_entry(stored, 1), False, 1, 2, worker.engine.policy)
    assert "rivate" not in repr(change.record)
    write = write_of(change)
    assert (write.events, write.index_add, write.due_ms) == ((), (), None)


@pytest.mark.parametrize(
    ("type", "stored", "repeat"),
    [
        (int, "007", 7),
        (datetime, "2030-01-01T12:00:00+02:00", "2030-01-01T10:00:00Z"),
        (datetime, 1893492000, "2030-01-01T11:00:00+01:00"),
    ],
)
async def test_a_key_that_gets_a_type_stays_used_in_any_spelling(fleet, bank, type, stored, repeat):
    old, hub = await fleet.deploy(keyed(str | int)), await fleet.hub()
    first = await ended(hub, await send(hub, stored))
    await old.stop()
    await fleet.deploy(keyed(type))
    again = await send(hub, repeat)
    assert (again.answer, again.record.id, len(bank.ledger)) == ("duplicate", first.id, 1)
    assert (await Search(hub.engine).find(Query(key=str(repeat)))).records[0].id == first.id


async def test_a_walk_that_was_killed_is_finished_before_an_event_is_named(fleet, monkeypatch):
    old, hub = await fleet.deploy(keyed(str)), await fleet.hub()
    stored = await asyncio.gather(*[send(old, f"00{n}", notbefore=LATER) for n in range(1, 301)])
    await old.stop()
    take_name, taken = Engine.take_name, []

    async def dies(engine, names, action):
        if len(taken) == 100:
            raise Unavailable("killed")
        taken.append(action.id)
        return await take_name(engine, names, action)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "take_name", dies)
        with pytest.raises(Unavailable, match="killed"):
            types = await hub.engine.key_rules.types()
            rule = replace(types[0].rule, forms={"order": ("int",)})
            await Engine(hub.engine.store, hub.engine.policy).key_rules.pin(ActionType(rule))
    again = await asyncio.gather(*[send(hub, str(n)) for n in range(1, 301)])
    assert [it.record.id for it in again] == [it.record.id for it in stored]
    assert (await cancel(hub, 300)).id == stored[-1].record.id
    monkeypatch.delattr(Engine, "pages")
    await fleet.deploy(keyed(int))


async def test_an_action_that_moves_during_the_walk_gets_its_alias(fleet, monkeypatch):
    old, hub = await fleet.deploy(keyed(str)), await fleet.hub()
    id = (await send(old, "007", notbefore=LATER)).record.id
    await old.stop()
    await hub.engine.submit(id, lambda change: change.park(State.RECONCILING, None))
    pages = Engine.pages

    async def moves(engine, *lists, since_ms=0):
        for name in lists:
            if name == indexes.by_state(State.RECONCILING, "t"):
                await engine.submit(id, lambda change: change.park(State.PENDING, None))
            async for page in pages(engine, name, since_ms=since_ms):
                yield page

    monkeypatch.setattr(Engine, "pages", moves)
    await fleet.deploy(keyed(int))
    assert (await send(hub, 7)).record.id == id


async def test_a_type_that_a_stray_message_made_scoped_can_lose_its_scope(fleet, bank):
    worker = await fleet.deploy(keyed(str))
    await cancel(worker, "stopped", "acme")
    await ended(worker, await send(worker, "sent", actionscope="acme"))
    with pytest.raises(BadInput, match="start a sidecar with --unscoped t"):
        await send(worker, "new")
    await fleet.hub(unscoped="t")
    assert await outcomes(worker, "stopped", "sent", "new") == ["canceled", *["succeeded"] * 2]
    with pytest.raises(BadInput, match="have no scope"):
        await send(worker, "new", actionscope="acme")
    await fleet.hub(scoped="t")
    assert (await send(worker, "new", actionscope="acme")).answer == "duplicate"
    assert [key for _, _, key in bank.ledger] == ["sent", "new"]


async def test_a_type_whose_scope_tells_actions_apart_keeps_it(fleet):
    worker = await fleet.deploy(keyed(str))
    for scope in ("acme", "zenith"):
        await send(worker, "1", actionscope=scope, notbefore=LATER)
    with pytest.raises(SetupError, match="one key in two scopes"):
        await fleet.hub(unscoped="t")
    with pytest.raises(SetupError, match="both name 't'"):
        await fleet.hub(scoped="t", unscoped="t")
    await fleet.deploy(keyed(str), ordered=True)
    with pytest.raises(SetupError, match="has scope= or ordered="):
        await fleet.hub(unscoped="t")


async def test_an_alias_outlives_the_loss_of_redis(bank, own_redis, kafka, namespace):
    flags = {"redis": own_redis.url, "kafka": kafka, "kafka_partitions": 1}
    flags |= {"namespace": namespace, "durability": "journal"}
    for orders in (["Ab"], ["ab", "aB"]):
        async with AsyncExitStack() as stack:
            worker = await test_pinned.Fleet(bank, stack, flags).deploy(keyed(Lower))
            states = await outcomes(worker, *orders)
        own_redis.call("FLUSHALL")
    assert (states, len(bank.ledger)) == (["succeeded", "superseded"], 1)
