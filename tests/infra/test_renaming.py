"""A type gets a new name and key while it has actions in every state (R16)."""

import asyncio
import signal

from onceward.app.sidecar import Sidecar
from onceward.core.control import IncidentData
from onceward.core.rules.operator import Answer, Decision, Override
from onceward.core.states import State
from onceward.plugins.catalog import Catalog
from onceward.runtime.search import Query, Search
from onceward.settings.load import load_settings
from tests.support.provider import Act, Hold
from tests.support.sidecars import PATIENCE_S, Fleet
from tests.support.sidecars_topics import event

OLD, NEW = "shop.order.charge", "shop.charge"
ANA = Decision("ana", "a test")
ATTRIBUTES = {
    "pending": {"notbefore": "2099-01-01T00:00:00Z"},
    "expired": {"expirytime": "2020-01-01T00:00:00Z"},
    "succeeded": {"supersedes": "superseded"},
}


async def test_every_effect_happens_once(kafka, redis_cluster, namespace, tmp_path, provider):
    """Each order is named for the state that it is in when the change comes."""
    orders = [it.value for it in State if it is not State.UNVERIFIABLE] + ["tombstone"]
    sending, looking = Hold(), Hold()

    def script(request):
        if request.method == "GET":
            lost = any(it.key == request.key and it.lost for it in provider.effects)
            return Act(hold_before=looking) if lost else None
        hold = sending if request.order == "running" else None
        return Act(hold_after=hold, lose=request.order in ("reconciling", "unknown"))

    def events(type, orders, **more):
        attributes = ATTRIBUTES if type == OLD else {}
        return [
            event(type, {"order": it, "invoice": f"i-{it}"}, **attributes.get(it, {}) | more)
            for it in orders
        ]

    async def until(states):
        async with asyncio.timeout(PATIENCE_S):
            while True:
                page = await Search(hub.engine).find(Query(type=OLD))
                found = {it.key if it.kind == "action" else "undo": it for it in page.records}
                if all(key in found and found[key].state == it for key, it in states.items()):
                    return found
                await asyncio.sleep(0.05)

    provider.script = script
    shared = {"kafka": kafka, "redis": redis_cluster.url, "namespace": namespace}
    hub = Sidecar(load_settings(shared | {"roles": "relay", "kafka_partitions": 2}, {}), Catalog())
    settings = {"handlers": ["tests.infra.renamed_shop"], "max_attempts": 3, "lease": 1.5}
    settings |= {"roles": "consumer,worker", "name": "pod"}
    with Fleet(kafka, redis_cluster.url, namespace, tmp_path, provider, **settings) as fleet:
        fleet.env |= {"SHOP_TIMEOUT": 60, "SHOP_SETTLE": 0.1}
        old = fleet.start()
        await hub.start()
        try:
            operations = hub.node.operations
            incident = IncidentData(dependency="crm", incident="sync", status="open")
            await operations.report_incident(incident, "monitor")
            await operations.cancel_by_name(OLD, "canceled", None, "agent", "")
            fleet.topics.send(events(OLD, [it for it in orders if it != "superseded"]))
            states = {it: it for it in orders} | {"tombstone": "succeeded", "undo": "stalled"}
            before = await until(states)
            fleet.until(lambda: sending.arrived and looking.arrived, "a send and a lookup")

            def retire_now(change):
                change.record.due_ms, change.retire = None, "tombstone"

            await hub.engine.submit(before["tombstone"].id, retire_now)
            old.kill()
            assert fleet.spawn(env={"RELEASE": "dying"}).wait() == -signal.SIGKILL
            await hub.engine.pinned.refresh()
            assert hub.engine.key_rules.cached(OLD).lacks_aliases
            sending.release()
            looking.release()
            fleet.start(env={"RELEASE": "new"})

            again = [*events(OLD, set(orders) - {"succeeded"}), *events(NEW, [*orders, "new"])]
            fleet.topics.send([*again, *events(NEW, ["pending"], actionversion=1)], partition=0)
            ids = {it: await operations.id_by_name(OLD, it) for it in orders}
            assert ids == {it: before[it].id for it in orders}
            approval = before["awaiting_approval"].approvals[0]
            waiting = await operations.id_by_name(NEW, "i-awaiting_approval")
            await operations.decide(waiting, ANA, Answer(True, approval.digest, None))
            await operations.decide(ids["quarantined"], ANA, Override(("crm",)))
            await operations.resolve(ids["unknown"], ANA, "applied", result={})
            await operations.retry(ids["stalled"], ANA)
            await operations.retry(before["undo"].id, ANA)
            unsent = ("canceled", "superseded", "expired")
            ended = dict.fromkeys(set(orders) - {*unsent, "failed", "tombstone"}, "succeeded")
            await until(ended | {"undo": "succeeded", "i-new": "succeeded"})
            fleet.until(lambda: fleet.topics.lag() == 0, "every event to be taken")
            fleet.topics.catch_up()
            assert len((await Search(hub.engine).find(Query(type=NEW))).records) == len(orders) + 1
        finally:
            await hub.stop()
        charged = {*orders, "new", "refund of failed"} - set(unsent)
        assert (provider.applied(), fleet.topics.dead) == (dict.fromkeys(charged, 1), [])
