"""Every process follows the store, however long ago it started (R16)."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel, create_model

from onceward import handler
from onceward.app.sidecar import Sidecar
from onceward.core.control import IncidentData
from onceward.core.rules.operator import Decision
from onceward.errors import BadInput, SetupError, Unavailable
from onceward.plugins.catalog import Catalog
from onceward.runtime import retention
from onceward.settings.load import load_settings
from onceward.transport.message import Event
from onceward.transport.signing import SigningKey

LATER = "2099-01-01T00:00:00Z"
ID = "6f1c0b52-77aa-4c1e-9d3b-0a5e4f7c2b19"
ANA = Decision("ana", "a test")


class Order(BaseModel):
    order: uuid.UUID
    cents: int = 1


class Fleet:
    """Sidecars of one namespace. None has the role `relay`, so the outbox keeps every event."""

    def __init__(self, bank, stack, flags):
        self.charge, self._stack, self._flags = bank.effect("charge", provider="psp"), stack, flags

    async def hub(self, *handlers, **flags):
        settings = load_settings({"roles": "consumer"} | self._flags | flags, {})
        sidecar = Sidecar(settings, Catalog(handlers))
        self._stack.push_async_callback(sidecar.stop)
        await sidecar.start()
        return sidecar

    async def deploy(self, model=Order, flags=None, **options):
        charge = self.charge

        async def run(ctx, payload: model):
            return await ctx.perform(charge, ctx.key)

        declared = handler("t", **{"key": "order"} | options)(run)
        return await self.hub(declared, roles="worker", **flags or {})


@pytest.fixture(params=["sqlite", pytest.param("cluster", marks=pytest.mark.servers)])
def flags(request, tmp_path, namespace):
    if request.param == "sqlite":
        return {"embedded": True, "data_dir": tmp_path / "data"}
    cluster, kafka = request.getfixturevalue("redis_cluster"), request.getfixturevalue("kafka")
    return {"redis": cluster.url, "kafka": kafka, "kafka_partitions": 1, "namespace": namespace}


@pytest.fixture
async def fleet(bank, flags):
    async with AsyncExitStack() as stack:
        yield Fleet(bank, stack, flags)


async def send(sidecar, order=ID, time_ms=None, data=None, **attributes):
    event = Event(uuid.uuid4().hex, "/test", "t", data or {"order": order}, time_ms, attributes)
    return await sidecar.node.admitter.admit(event, "test")


async def ended(sidecar, admitted):
    async with asyncio.timeout(30):
        while not (record := await sidecar.engine.record(admitted.record.id)).terminal:
            await asyncio.sleep(0.01)
    return record


async def published(sidecar):
    store = sidecar.engine.store
    batches = [await store.read_outbox(shard, 1000) for shard in range(store.shards)]
    return [json.loads(event.value) for batch in batches for event in batch.events]


def cancel(sidecar, key=ID, scope=None):
    return sidecar.node.operations.cancel_by_name("t", key, scope, "agent", "")


async def test_a_hub_names_and_checks_a_payload_as_its_handler_would(fleet, bank):
    hub, _ = await fleet.hub(), await fleet.deploy()
    with pytest.raises(BadInput, match="cents: Input should be a valid integer"):
        await send(hub, data={"order": ID, "cents": "five"})
    first = await send(hub, data={"order": ID.upper(), "cents": "5"})
    assert (await send(hub, data={"order": ID, "cents": "5"})).answer == "duplicate"
    assert ((await ended(hub, first)).state, len(bank.ledger)) == ("succeeded", 1)


async def test_a_hub_follows_a_new_payload_model_both_ways(fleet):
    await fleet.deploy()
    await send(hub := await fleet.hub(), notbefore=LATER)
    await fleet.deploy(create_model("Wider", __base__=Order, cents=(int | str, 1)))
    await send(hub, data={"order": "1" * 32, "cents": "five"}, notbefore=LATER)
    await fleet.deploy(create_model("Stricter", __base__=Order, currency=str))
    with pytest.raises(BadInput, match="currency: Field required"):
        await send(hub, "2" * 32)


async def test_an_old_and_a_new_key_rule_side_by_side_admit_each_order_once(fleet, bank):
    old = await fleet.deploy(create_model("Untyped", order=str))
    orders = [str(uuid.UUID(int=0xABC000 + n)).upper() for n in range(60)]
    before = [await send(old, order) for order in orders[:20]]

    async def keep_sending():
        return [await send(old, order) for order in orders[20:]]

    new, during = await asyncio.gather(fleet.deploy(), keep_sending())
    more = [str(uuid.UUID(int=0xDEF000 + n)).upper() for n in range(20)]
    after = await asyncio.gather(*[send(it, order) for order in orders + more for it in (new, old)])
    for admitted in (*before, *during, *after):
        await ended(new, admitted)
    assert sorted(key.upper() for _, _, key in bank.ledger) == orders + more


async def test_a_pod_that_missed_a_new_key_rule_finds_no_conflict_with_a_tombstone(fleet, bank):
    old = await fleet.deploy(create_model("Untyped", order=str))
    first = await ended(old, await send(old, ID.upper()))
    await old.stop()
    idle = await fleet.hub()
    await idle.engine.key_rules.get("t")
    new = await fleet.deploy()

    def retire(change):
        change.retire = "tombstone" if change.record.terminal else None

    await new.engine.submit(first.id, retire)
    assert ((await send(idle, ID)).answer, len(bank.ledger)) == ("duplicate", 1)


async def test_a_rollback_of_a_key_rule_forgets_no_key(fleet, bank):
    await ended(new := await fleet.deploy(), await send(new, ID.upper()))
    old = await fleet.deploy(create_model("Untyped", order=str))
    assert (await send(old, ID.upper())).answer == "duplicate"
    other = ID.replace("6", "a")
    answers = [(await send(old, it)).answer for it in (other.upper(), other)]
    assert answers == ["accepted", "duplicate"]


@pytest.mark.parametrize("first", [{}, {"actionscope": "acme"}])
async def test_the_first_action_says_whether_a_type_is_scoped(fleet, first):
    worker, hub = await fleet.deploy(), await fleet.hub()
    await send(worker, notbefore=LATER, **first)
    other = {} if first else {"actionscope": "acme"}
    for refused in (send(hub, **other), cancel(hub, scope=other.get("actionscope"))):
        with pytest.raises(BadInput, match=r"actions of t have (a|no) scope"):
            await refused
    assert await published(hub) == []
    assert (await cancel(hub, scope=first.get("actionscope"))).state == "canceled"


async def test_of_two_first_actions_that_disagree_on_the_scope_one_is_refused(fleet):
    worker, hub = await fleet.deploy(), await fleet.hub()
    both = await asyncio.gather(send(worker), send(hub, actionscope="acme"), return_exceptions=True)
    assert sorted(type(it).__name__ for it in both) == ["Admitted", "BadInput"]


async def test_a_type_that_is_made_scoped_keeps_its_used_keys(fleet):
    worker = await fleet.deploy()
    await send(worker)
    await fleet.hub(scoped="t")
    with pytest.raises(BadInput, match="have a scope"):
        await send(worker, "1" * 32)
    assert (await send(worker, actionscope="acme")).answer == "duplicate"
    for scope in ("acme", "zenith"):
        assert (await send(worker, "1" * 32, actionscope=scope)).answer == "accepted"
    with pytest.raises(SetupError, match="`scoped` names 'tt', which no handler is for"):
        await fleet.hub(scoped="tt")


async def test_a_hub_conceals_what_a_later_deploy_conceals_also_of_earlier_actions(fleet):
    await fleet.deploy()
    await send(hub := await fleet.hub(), notbefore=LATER)
    await fleet.deploy(conceal=["key"])
    await cancel(hub)
    await cancel(hub, "1" * 32)
    events = await published(hub)
    assert [it["data"]["concealed"] for it in events] == [["key"]] * 2
    assert ID not in json.dumps(events)


async def test_an_old_pod_that_restarts_does_not_undo_a_workers_concealment(fleet):
    new = await fleet.deploy(conceal=["result"])
    await (await fleet.deploy()).stop()
    await ended(new, await send(new))
    assert [it["data"]["result"] for it in await published(new)] == [None]


async def test_only_a_sidecar_that_is_given_a_retention_changes_it(fleet):
    worker = await fleet.deploy(consequence="low", flags={"retention": 30 * 86400})
    hub, now_ms = await fleet.hub(), worker.engine.clock.now_ms()
    assert (await send(hub, time_ms=now_ms - 20 * 86400_000)).answer == "accepted"
    await fleet.hub(retention=3600)
    with pytest.raises(BadInput, match="older than `retention`"):
        await send(worker, "1" * 32, now_ms - 7200_000)


async def test_a_sweeper_deletes_by_the_stores_retention(fleet):
    relay = await fleet.hub(retention=1)
    worker = await fleet.deploy(consequence="low", flags={"retention": 3600})
    record = await ended(worker, await send(worker))
    relay.engine.clock.now_ms = lambda: record.since_ms + 600_000
    store = relay.engine.store
    for shard in range(store.shards):
        await store.advance_outbox(shard, (await store.read_outbox(shard, 100)).cursor)
    await retention.sweep(relay.engine)
    assert (await send(worker)).answer == "duplicate"
    relay.engine.clock.now_ms = lambda: record.since_ms + 3601_000
    await retention.sweep(relay.engine)
    assert await relay.engine.records([record.id]) == [None]


async def test_a_longer_retention_does_not_take_events_whose_actions_may_be_gone(fleet):
    worker = await fleet.deploy(consequence="low", flags={"retention": 3600})
    hub, now_ms = await fleet.hub(retention=86400), worker.engine.clock.now_ms()
    with pytest.raises(BadInput, match="older than `retention`"):
        await send(hub, time_ms=now_ms - 7200_000)
    worker.engine.clock.now_ms = lambda: now_ms + 7200_000
    assert (await send(worker, time_ms=now_ms, notbefore=LATER)).answer == "accepted"


async def test_a_type_that_was_low_consequence_refuses_its_old_events(fleet):
    await fleet.deploy(consequence="low")
    worker = await fleet.deploy()
    with pytest.raises(BadInput, match="older than `retention`"):
        await send(worker, time_ms=worker.engine.clock.now_ms() - 8 * 86400_000)


async def test_a_process_without_the_key_ends_nothing_once_receipts_are_signed(fleet, tmp_path):
    keyless = await fleet.deploy()
    await send(keyless, notbefore=LATER)
    SigningKey.generate("sidecar").save(tmp_path / "key")
    signing = await fleet.deploy(flags={"receipt_key": tmp_path / "key"})
    with pytest.raises(Unavailable, match="no --receipt-key"):
        await cancel(keyless)
    assert "no --receipt-key" in await keyless.why_not_ready()
    await ended(signing, await send(keyless, "1" * 32))
    await cancel(signing)
    assert [bool(it.get("seal")) for it in await published(signing)] == [True, True]

    with pytest.raises(SetupError, match="pass --stop-signing"):
        await fleet.hub()
    assert (await cancel(await fleet.hub(stop_signing=True), "2" * 32)).state == "canceled"


@pytest.mark.parametrize(
    ("target", "hint"), [("provider:PSP", "Did you mean 'psp'"), ("type:refund", "There are: t")]
)
async def test_a_pause_that_would_stop_nothing_is_refused_unless_forced(fleet, target, hint):
    operations = (await fleet.deploy()).node.operations
    with pytest.raises(BadInput, match=hint):
        await operations.pause(target, ANA)
    assert (await operations.halts()).pauses == {}
    await operations.pause(target, ANA, force=True)
    assert list((await operations.halts()).pauses) == [target]


async def test_so_is_an_incident_that_would_hold_nothing(fleet):
    def report(dependency, **more):
        data = IncidentData(dependency=dependency, incident="1", status="open", **more)
        return hub.node.operations.report_incident(data, "monitor")

    hub, _ = await fleet.hub(), await fleet.deploy(depends_on=["crm-sync"])
    await report("crm-sync")
    with pytest.raises(BadInput, match="Did you mean 'crm-sync'"):
        await report("crm-snyc")
    await report("ledger", force=True)
    await fleet.deploy(depends_on=lambda order: [f"bank-{order.cents}"])
    await report("bank-7")
    with pytest.raises(BadInput, match="Did you mean 'crm-sync'"):
        await report("CRM_sync")
    names = [it.name for it in await hub.node.operations.dependencies()]
    assert names == ["bank-7", "crm-sync", "ledger"]


async def test_an_old_pod_admits_what_only_the_newer_model_accepts(fleet):
    old = await fleet.deploy()
    await fleet.deploy(create_model("Order", order=uuid.UUID, cents=(float, 1)))
    admitted = await send(old, data={"order": ID, "cents": 1.5})
    assert (admitted.answer, admitted.record.state) == ("accepted", "pending")
    assert (await ended(old, admitted)).state == "succeeded"
    with pytest.raises(BadInput, match="cents"):
        await send(old, data={"order": str(uuid.uuid4()), "cents": "many"})
