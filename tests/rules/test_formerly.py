"""A type with a new name, key or field names forgets no key (R16)."""

import asyncio
import uuid

import pytest
from msgspec import json
from msgspec.structs import replace
from pydantic import create_model

from onceward import Accepted, Repair, Stale, action, handler
from onceward.audit.erasing import erase_scope
from onceward.audit.inquiry import inquire
from onceward.core import indexes, lineage
from onceward.core.control import CallbackData, IncidentData, RepairData
from onceward.core.identity import KeyRule, external_key
from onceward.core.naming import Naming
from onceward.core.rules.samples import Lag, worst_lag_ms
from onceward.core.states import State
from onceward.errors import BadInput, SetupError
from onceward.plugins.catalog import Catalog
from onceward.runtime import keyrules, retention
from onceward.runtime.operations import callback_of
from onceward.runtime.search import Query, Search
from onceward.transport.kafka.consumer import as_event
from onceward.transport.message import Event, Message
from tests.rules import test_pinned
from tests.rules.test_pinned import ANA, LATER, ended

flags, fleet = test_pinned.flags, test_pinned.fleet
local = pytest.mark.parametrize("flags", ["sqlite"], indirect=True)
Order = create_model("Order", order=str, line=(int, 1), invoice=(str, "i"), cents=(int, 1))
Renamed = create_model("Renamed", number=str, amount=int)
RENAMED = {"order": "number", "cents": "amount"}


def declare(fleet, type, model=Order, **options):
    async def run(ctx, payload: model):
        return await ctx.perform(fleet.charge, payload.model_dump())

    return handler(type, **{"key": "order"} | options)(run)


def deploy(fleet, type, model=Order, **options):
    return fleet.hub(declare(fleet, type, model, **options), roles="worker")


def event(type, attributes=None, **data):
    return Event(uuid.uuid4().hex, "/test", type, data, None, attributes or {})


def send(sidecar, type, attributes=None, **data):
    return sidecar.node.admitter.admit(event(type, attributes, **data), "test")


async def done(sidecar, type, attributes=None, **data):
    return await ended(sidecar, await send(sidecar, type, attributes, **data))


async def until(sidecar, id, condition):
    async with asyncio.timeout(30):
        while not condition(record := await sidecar.engine.record(id)):
            await asyncio.sleep(0.01)
    return record


def retire_now(sidecar, record):
    def retire(change):
        change.record.due_ms, change.retire = None, "tombstone"

    return sidecar.engine.submit(record.id, retire)


def cancel(sidecar, type, key, scope=None):
    return sidecar.node.operations.cancel_by_name(type, key, scope, "agent", "")


async def test_old_and_new_pods_admit_each_order_once_on_whichever_shard(fleet, bank):
    old, hub = await deploy(fleet, "old"), await fleet.hub()

    def sends(sidecar, type, orders):
        return [send(sidecar, type, order=f"o{n}", invoice=f"i{n}") for n in orders]

    async def keep_sending():
        return [await it for it in sends(old, "old", range(30))]

    was = [{"type": "old", "key": "order"}]
    new, before = await asyncio.gather(
        deploy(fleet, "new", key="invoice", formerly=was), keep_sending()
    )
    ways = [(old, "old"), (new, "new"), (hub, "new"), (new, "old")]
    restart = deploy(fleet, "old")
    _, *after = await asyncio.gather(
        restart, *[it for way in ways for it in sends(*way, range(45))]
    )
    for admitted in (*before, *after):
        await ended(new, admitted)
    assert sorted(it["order"] for _, _, it in bank.ledger) == sorted(f"o{n}" for n in range(45))


@local
async def test_a_chain_of_names_outlasts_formerly_and_a_rollback(fleet, bank):
    hub = await fleet.hub()
    for n, (type, formerly) in enumerate([("a", ()), ("b", "a"), ("c", "b"), ("c", ()), ("a", ())]):
        pod = await deploy(fleet, type, formerly=formerly)
        await retire_now(hub, await done(hub, type, order=str(n)))
        for name in "abc"[: n + 1]:
            await done(hub, name, order=f"{name}{n}")  # The one pod serves every name.
            answers = {(await send(hub, name, order=str(it))).answer for it in range(n + 1)}
            assert answers == {"duplicate"}
        await pod.stop()
    assert len(bank.ledger) == len({it["order"] for _, _, it in bank.ledger}) == 17


@local
async def test_an_old_pod_goes_on_after_its_canary_is_withdrawn(fleet, bank):
    old = await deploy(fleet, "old")
    await (await deploy(fleet, "new", formerly="old")).stop()
    assert (await done(old, "old", order="A")).state == "succeeded"


@local
async def test_two_types_that_were_both_in_use_become_one(fleet, bank):
    for type in ("a", "b"):
        await done(pod := await deploy(fleet, type), type, order=type)
        await pod.stop()
    pod = await deploy(fleet, "b", formerly="a")
    assert {(await send(pod, t, order=it)).answer for t in "ab" for it in "ab"} == {"duplicate"}


@local
async def test_cancels_successors_searches_and_pauses_work_under_either_name(fleet):
    old = await deploy(fleet, "old")
    a, b = [(await send(old, "old", {"notbefore": LATER}, order=it)).record for it in "AB"]
    await cancel(old, "old", "early")
    await old.stop()
    new = await deploy(fleet, "new", formerly="old")
    assert (await cancel(new, "new", "A")).id == a.id
    await cancel(new, "old", "later")
    for order in ("early", "later"):
        assert (await done(new, "new", order=order)).state == "canceled"
    c = await done(new, "new", {"supersedes": "B"}, order="C")
    assert (await new.engine.record(b.id)).state == "superseded"
    await retire_now(new, a)
    for type in ("old", "new"):
        for key, record in zip("ABC", (a, b, c), strict=True):
            assert (await new.node.operations.find(type, key)).id == record.id
            page = await Search(new.engine).find(Query(type=type, key=key))
            assert [it.id for it in page.records] == [record.id]
        assert len((await Search(new.engine).find(Query(type=type))).records) == 4
    await new.node.operations.pause("type:old", ANA)
    await new.node.brakes.refresh()
    paused = await send(new, "new", order="D")
    await until(new, paused.record.id, lambda it: it.wait)
    await new.node.operations.resume("type:old", ANA)
    assert (await ended(new, paused)).state == "succeeded"


@local
async def test_an_ordered_queue_and_a_lane_go_on_under_the_new_name(fleet, bank):
    options = {"scope": "invoice", "ordered": True, "lane": "invoice"}
    old = await deploy(fleet, "old", **options)  # It has no lane to run them in.
    for order in "AB":
        await send(old, "old", order=order, invoice="acme")
    new = declare(fleet, "new", formerly="old", **options)
    await done(await fleet.hub(new, roles="worker", lanes="acme"), "new", order="C", invoice="acme")
    assert [it["order"] for _, _, it in bank.ledger] == ["A", "B", "C"]
    with pytest.raises(SetupError, match=r'rename the type and add formerly=\["new"\]'):
        await deploy(fleet, "new", scope="invoice")


@local
async def test_a_finer_key_keeps_each_old_order_whole_and_splits_the_new_ones(fleet, bank):
    old = await deploy(fleet, "t")
    await retire_now(old, await done(old, "t", order="A", line=1))
    await done(old, "t", order="bare")
    waiting = await send(old, "t", {"notbefore": LATER}, order="W", line=1)
    new = await deploy(fleet, "t", key=("order", "line"), formerly={"key": "order"})
    assert (await send(new, "t", order="A", line=1)).answer == "duplicate"
    assert (await send(old, "t", order="bare")).answer == "duplicate"
    with pytest.raises(BadInput, match="already has this key"):
        await send(new, "t", order="A", line=2)
    with pytest.raises(BadInput, match="lacks 'line'"):
        await send(old, "t", order="unseen")
    with pytest.raises(BadInput, match="lacks 'line'"):
        await cancel(new, "t", "unseen")
    for key in ("W", ["W", 1]):
        assert (await cancel(new, "t", key)).id == waiting.record.id
    restarted = await deploy(fleet, "t")
    for line in (1, 2, 1):
        await done(restarted, "t", order="B", line=line)
    assert [it["order"] for _, _, it in bank.ledger] == ["A", "bare", "B", "B"]


@local
async def test_a_coarser_key_is_used_up_by_any_of_its_old_actions(fleet, bank):
    old = await deploy(fleet, "t", key=("order", "line"))
    a = await done(old, "t", order="A", line=1)
    await retire_now(old, await done(old, "t", order="T", line=1))
    new = await deploy(fleet, "t", formerly={"key": ["order", "line"]})
    assert {(await send(new, "t", order=it, line=1)).answer for it in "AT"} == {"duplicate"}
    with pytest.raises(BadInput, match="already has this key"):
        await send(new, "t", order="A", line=2)
    with pytest.raises(BadInput, match="lacks 'line', which named actions of t before"):
        await send(new, "t", order="T")
    assert ((await new.node.operations.find("t", "A")).id, len(bank.ledger)) == (a.id, 2)


async def pass_retention(sidecar, record):
    engine, store = sidecar.engine, sidecar.engine.store
    for shard in range(store.shards):
        await store.advance_outbox(shard, (await store.read_outbox(shard, 100)).cursor)
    engine.clock.now_ms = lambda: record.since_ms + 2 * engine.policy.retention_ms
    await retention.sweep(engine)


def erase(sidecar, record):
    return erase_scope(sidecar.engine, b"secret", record.scope, ANA)


@local
@pytest.mark.parametrize("forget", [pass_retention, erase])
async def test_a_change_that_would_miss_nameless_actions_is_refused(fleet, bank, forget):
    acme, fine = {"actionscope": "acme"}, {"key": ["order", "line"]}
    old = await deploy(fleet, "t", **fine)
    record = await done(old, "t", acme, order="A", line=1, invoice="i")
    await old.stop()
    await forget(await fleet.hub(), record)
    hub = await fleet.hub()
    assert (await hub.engine.record(record.id)).key == ""
    with pytest.raises(SetupError, match="erased or kept past retention"):
        await deploy(fleet, "t", formerly=fine)
    with pytest.raises(SetupError, match="erased or kept past retention"):
        await fleet.hub(unscoped="t")
    await deploy(fleet, "t", key=("order", "line", "invoice"), formerly=fine)
    again = await send(hub, "t", acme, order="A", line=1, invoice="i")
    assert (again.record.id, len(bank.ledger)) == (record.id, 1)


@local
@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ({}, {"scope": "invoice", "formerly": {"scope": []}}, True),
        ({"scope": "line"}, {"scope": "invoice", "formerly": {"scope": "line"}}, True),
        ({}, {"key": ["order", "line"], "formerly": {"key": "order"}}, False),
        (
            {"scope": "invoice"},
            {"scope": "invoice", "key": ["order", "line"], "formerly": {"key": "order"}},
            False,
        ),
    ],
)
async def test_erasure_can_tell_that_a_type_had_another_scope(fleet, bank, old, new, differs):
    await done(await deploy(fleet, "t", **old), "t", order="A", line=1, invoice="i")
    naming = await (await deploy(fleet, "t", **new)).engine.key_rules.get("t")
    assert naming.had_another_scope == differs


@local
async def test_a_tombstone_counts_although_its_type_is_low_consequence_by_then(fleet, bank):
    record = await done(await deploy(fleet, "t"), "t", {"actionscope": "acme"}, order="A")
    await deploy(fleet, "t", consequence="low")
    await pass_retention(await fleet.hub(), record)
    with pytest.raises(SetupError, match="kept past retention"):
        await fleet.hub(unscoped="t")


@local
async def test_a_tombstone_counts_under_the_key_that_it_was_stored_with(fleet, bank):
    fine = {"key": ["order", "line"]}
    record = await done(await deploy(fleet, "t", **fine), "t", order="A", line=1, invoice="i")
    await deploy(fleet, "t", key="invoice", formerly=fine)
    await pass_retention(await fleet.hub(), record)
    with pytest.raises(SetupError, match="kept past retention"):
        await deploy(fleet, "t", formerly={"key": "invoice"})


@local
async def test_a_sweep_passes_an_action_that_another_has_just_retired(fleet, bank):
    worker, hub = await deploy(fleet, "t"), await fleet.hub()
    first, second = [await done(worker, "t", order=it) for it in "AB"]
    scan = hub.engine.store.scan

    async def scan_and_retire(*args, **options):
        page = await scan(*args, **options)
        await retire_now(worker, first)
        return page

    hub.engine.store.scan = scan_and_retire
    await pass_retention(hub, second)
    assert (await hub.engine.record(second.id)).tombstone


@local
async def test_a_low_consequence_key_can_get_coarser_after_retention(fleet, bank):
    old = await deploy(fleet, "t", key=("order", "line"), consequence="low")
    await pass_retention(await fleet.hub(), await done(old, "t", order="A", line=1))
    new = await deploy(fleet, "t", formerly={"key": ["order", "line"]}, consequence="low")
    assert new.engine.key_rules.cached("t").rule.key == ("order",)


@local
async def test_an_invoice_is_not_taken_for_the_order_with_its_number(fleet, bank):
    old = await deploy(fleet, "t")
    waiting = await send(old, "t", {"notbefore": LATER}, order="17", invoice="3")
    new = await deploy(fleet, "t", key="invoice", formerly={"key": "order"})
    await done(new, "t", order="5", invoice="17")
    await done(new, "t", order="6", invoice="5")
    assert ((await cancel(new, "t", "3")).id, len(bank.ledger)) == (waiting.record.id, 2)


@local
@pytest.mark.parametrize(("was", "now"), [((), "invoice"), ("invoice", ())])
async def test_a_scope_can_be_added_and_dropped(fleet, bank, was, now):
    old = await deploy(fleet, "t", scope=was)
    await retire_now(old, await done(old, "t", order="A", invoice="acme"))
    new = await deploy(fleet, "t", scope=now, formerly={"scope": was})
    for order in "ABB":
        await done(new, "t", order=order, invoice="acme")
    assert len(bank.ledger) == 2


@local
async def test_renamed_fields_make_no_conflict_and_no_second_effect(fleet, bank):
    old, hub = await deploy(fleet, "t"), await fleet.hub()
    await retire_now(old, await done(old, "t", order="A", cents=5))
    await old.stop()
    waiting = await send(hub, "t", order="B", cents=6)
    await deploy(fleet, "t", Renamed, key="number", formerly={"renamed": RENAMED})
    await ended(hub, waiting)
    await done(hub, "t", order="C", cents=7)
    for order, cents in zip("ABC", (5, 6, 7), strict=True):
        assert (await send(hub, "t", number=order, amount=cents)).answer == "duplicate"
        assert (await send(hub, "t", order=order, cents=cents)).answer == "duplicate"
        with pytest.raises(BadInput, match="already has this key"):
            await send(hub, "t", number=order, amount=9)
    assert [it.get("amount") for _, _, it in bank.ledger] == [None, 6, 7]
    reused = create_model("Reused", __base__=Renamed, order=str)
    with pytest.raises(SetupError, match="were one field before"):
        await deploy(fleet, "t", reused, key="number")


@local
async def test_an_open_action_function_is_settled_and_undone_under_its_new_names(fleet):
    ledger, undone = [], []

    @action("old", key="order", settle=1)
    def before(order: str, cents: int) -> str:
        ledger.append(order)
        raise ConnectionResetError

    @before.lookup
    def broken(key, order):
        raise ConnectionResetError

    @action("new", key="number", settle=1, formerly={"type": "old", "renamed": RENAMED})
    def after(number: str, amount: int) -> str:
        ledger.append(number)
        return number

    @after.lookup
    def find(key, number):
        return [it for it in ledger if it == number]

    @after.undo
    def undo(key, number, amount, result):
        undone.append((number, amount, result))

    old = await fleet.hub(before._onceward_handler, roles="worker", backoff=0.01, max_backoff=0.05)
    admitted = await send(old, "old", order="A", cents=5)
    await until(old, admitted.record.id, lambda it: it.state is State.RECONCILING)
    await old.stop()
    new = await fleet.hub(after._onceward_handler, roles="worker")
    assert ((await ended(new, admitted)).state, ledger) == ("succeeded", ["A"])
    effect = after._onceward_handler._step._undo
    pair = effect._arguments(b'[{"order":"A","cents":5},"A"]')
    effect._send("key", *pair)
    assert undone == [("A", 5, "A")]


@local
async def test_a_callback_for_the_new_name_settles_a_send_of_the_old(fleet):
    def accepts(order: str) -> str:
        raise Accepted

    before = action("old", key="order", callback_within=600)(accepts)
    after = action("new", key="order", callback_within=600, formerly="old")(accepts)
    old = await fleet.hub(before._onceward_handler, roles="worker")
    admitted = await send(old, "old", order="A")
    await until(old, admitted.record.id, lambda it: it.state is State.RECONCILING)
    await old.stop()
    new = await fleet.hub(after._onceward_handler, roles="worker")
    applied = callback_of(
        CallbackData(key=external_key(admitted.record.id, "call"), outcome="applied", result="r")
    )
    with pytest.raises(BadInput, match="no effect has the external key"):
        await new.node.operations.report(applied, "psp", provider="other")
    await new.node.operations.report(applied, "psp", provider="new")
    assert (await ended(new, admitted)).result == b'"r"'


@local
async def test_a_key_can_move_from_the_attribute_to_a_field(fleet, bank):
    await done(await deploy(fleet, "t", key=()), "t", {"actionkey": "A"}, order="A")
    with pytest.raises(SetupError, match=r'"renamed": {"actionkey": "THAT_FIELD"}'):
        await deploy(fleet, "t", formerly={"key": []})
    new = await deploy(fleet, "t", formerly={"renamed": {"actionkey": "order"}})
    assert (await send(new, "t", order="A")).answer == "duplicate"


@local
async def test_a_start_that_would_forget_keys_is_refused_with_the_remedy(fleet):
    old = await deploy(fleet, "old")
    refusals = {
        'formerly=[{"key": "order"}]': declare(fleet, "old", key="invoice"),
        'formerly=[{"type": "old", "key": "order"}]': declare(
            fleet, "new", key="invoice", formerly="old"
        ),
        "the field 'order', and cannot be worked out": declare(
            fleet, "old", Renamed, key="number", formerly={"key": "order"}
        ),
    }
    for words, changed in refusals.items():
        with pytest.raises(SetupError) as refusal:
            await fleet.hub(changed, roles="worker")
        assert words in str(refusal.value)
        assert await keyrules.conflicts(old.engine.store, [changed._rule]) == [str(refusal.value)]
    assert await old.engine.key_rules.get("old") == Naming(
        rule=KeyRule(type="old", key=("order",)), outline=old.engine.key_rules.cached("old").outline
    )
    with pytest.raises(SetupError, match="handle the type old"):
        Catalog([declare(fleet, "old"), declare(fleet, "new", formerly="old")])
    await deploy(fleet, "new", formerly="old")
    with pytest.raises(SetupError, match="old and new are names of one type"):
        await fleet.hub(declare(fleet, "old"), declare(fleet, "new"), roles="worker")


@local
@pytest.mark.parametrize(
    ("key", "formerly"),
    [("order", "charge"), ("invoice", {"type": "pay", "key": "order"}), ("invoice", "shop.chrage")],
)
async def test_a_misspelt_former_type_is_refused_where_it_could_mean_another(fleet, key, formerly):
    old = await deploy(fleet, "shop.charge")
    changed = declare(fleet, "new", key=key, formerly=formerly)
    with pytest.raises(SetupError, match=r"never had.* shop\.charge") as refusal:
        await fleet.hub(changed, roles="worker")
    assert await keyrules.conflicts(old.engine.store, [changed._rule]) == [str(refusal.value)]
    assert list(await old.engine.key_rules.namings()) == ["shop.charge"]
    await deploy(fleet, "unlike", key="line", formerly="never.here")
    await fleet.hub(changed, declare(fleet, "shop.charge"), roles="worker")
    await fleet.hub(changed, roles="worker")


@local
async def test_a_topic_of_plain_json_can_keep_its_former_type(fleet, bank):
    def record(type, order):
        value = f'{{"order": "{order}", "cents": 5}}'.encode()
        return as_event(Message(topic="orders", partition=0, offset=0, value=value), type)

    old = await deploy(fleet, "old")
    await ended(old, *await old.node.intake.take([record("old", "A")]))
    await old.stop()
    was = {"type": "old", "renamed": RENAMED}
    new = await deploy(fleet, "new", Renamed, key="number", formerly=was)
    for type in ("old", "new"):
        for admitted in await new.node.intake.take([record(type, it) for it in "AB"]):
            await ended(new, admitted)
    assert [it.get("number") for _, _, it in bank.ledger] == [None, "B"]


@local
async def test_a_lookups_lag_and_controls_serve_the_new_name(fleet):
    def deployed(type, **options):
        @action(type, key="order", settle=1, **options)
        def charge(order: str) -> str:
            if order == "lost":
                raise Accepted
            return order

        @charge.lookup
        def find(key, order):
            return [order] if order != "lost" else []

        return fleet.hub(charge._onceward_handler, roles="worker")

    old = await deployed("old")
    first = await done(old, "old", order="A")
    first = await until(old, first.id, lambda it: it.steps[0].sample)
    await old.stop()
    new, (step,) = await deployed("new", formerly="old"), first.steps
    lag = Lag("old", "old", step.effect, "old", 1000, 60_000, new.engine.clock.now_ms())
    name = "lag/" + indexes.samples_of(first, step)
    await new.engine.update_fact(name, lambda _: json.encode(lag))
    lost = await send(new, "new", order="lost")
    doubted = await until(new, lost.record.id, lambda it: it.state is State.RECONCILING)
    sampler = new.node.worker.sampler
    assert await sampler.bound_ms(doubted, doubted.open_step) == 120_000
    since = replace(lag, observed_ms=5, observed_at_ms=2 * new.engine.policy.reconcile_budget_ms)
    assert worst_lag_ms(new.engine.policy, [replace(lag, observed_at_ms=0), since]) == 15_000
    (choice,) = await sampler.choices(doubted, doubted.open_step)
    assert [it.record.id for it in choice.latest] == [first.id]


@local
@pytest.mark.parametrize("type", ["old", "t"])
async def test_a_lookup_without_the_store_asks_under_every_declared_name(fleet, type):
    await done(await deploy(fleet, type), type, order="A", invoice="1")
    changed = declare(fleet, "t", key="invoice", formerly={"type": type, "key": "order"})
    new = await fleet.hub(changed, roles="worker")
    await done(new, "t", order="B", invoice="2")
    for order, invoice, outcome in (
        ("A", "1", "found"),
        ("B", "2", "found"),
        ("C", "3", "not_found"),
    ):
        asked = event("t", order=order, invoice=invoice)
        found = await inquire(Catalog([changed]), new.engine.policy.namespace, asked)
        assert {it.outcome for it in found.effects} == {outcome}


@pytest.mark.parametrize(
    ("formerly", "words"),
    [
        ("t", "says nothing"),
        ("no good", "cannot be a type"),
        ([7], "takes former types"),
        ({"keys": "a"}, "unknown field `keys`"),
        ({"renamed": {"order": "line"}}, "must have 'line' and not 'order'"),
        ({"renamed": {"a": "b"}}, "must have 'b' and not 'a'"),
    ],
)
def test_a_mistake_in_formerly_is_named(formerly, words):
    with pytest.raises(ValueError, match=words):
        declare(None, "t", formerly=formerly)


def test_a_type_without_former_names_has_none_to_read():
    naming = lineage.declared({}, declare(None, "t")._rule)
    assert naming.of_event("n", {"order": "A"}, {}, "", "").candidates == ()


def repairing(repair, type, **options):
    async def run(ctx, payload: Order):
        return await ctx.perform(repair, payload.order)

    return handler(type, key="order", **options)(run)


async def repair_of(sidecar, order):
    def has_ended(record):
        return record.quarantine and record.quarantine.holds[0].repair_state == "succeeded"

    held = await until(sidecar, (await send(sidecar, "t", order=order)).record.id, has_ended)
    return held.quarantine.holds[0].repair_id


@local
@pytest.mark.parametrize("ran", ["sync", "backfill"])
async def test_a_repair_is_not_done_again_when_its_type_is_merged_with_another(fleet, bank, ran):
    repair, gated = bank.effect("repair"), declare(fleet, "t", depends_on=["crm"])
    both = repairing(repair, "sync"), repairing(repair, "backfill")
    old = await fleet.hub(gated, *both, roles="worker")
    asked = RepairData(ran, {"order": "all"})
    opened = IncidentData(dependency="crm", incident="i", status="open", repair=asked)
    await old.node.operations.report_incident(opened, "ana")
    first = await repair_of(old, "o1")
    await old.stop()
    new = await fleet.hub(gated, repairing(repair, "backfill", formerly=["sync"]), roles="worker")
    assert (await repair_of(new, "o2"), bank.names) == (first, ["repair"])


@local
async def test_checks_share_a_repair_under_each_of_its_names(fleet, bank):
    repair, gated, name = bank.effect("repair"), declare(fleet, "t"), "sync"
    fleet.charge.check(lambda key, order: Stale("crm", repair=Repair(name, {"order": "all"})))
    old = await fleet.hub(gated, repairing(repair, name), roles="worker")
    first = await repair_of(old, "o1")
    await old.stop()
    name = "backfill"
    new = await fleet.hub(gated, repairing(repair, name, formerly=["sync"]), roles="worker")
    assert (await repair_of(new, "o2"), bank.names) == (first, ["repair"])
