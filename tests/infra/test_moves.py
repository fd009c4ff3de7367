"""A namespace moves while it has actions in every state, and its old sidecar still runs."""

import asyncio
import json
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from onceward import Budget, Context, effect, handler
from onceward.app.backend import load_catalog
from onceward.app.importing import importer_for
from onceward.app.moving import Mover
from onceward.app.sidecar import Sidecar
from onceward.core.control import IncidentData
from onceward.core.indexes import indexes_of
from onceward.core.rules.operator import Answer, Decision, Override
from onceward.core.rules.reconciliation import absence_is_proof_at
from onceward.core.states import State
from onceward.errors import SetupError, Unavailable
from onceward.runtime.admit import Admitter
from onceward.runtime.committer import MAX_BATCH
from onceward.settings.load import load_settings
from onceward.store.records import Unreadable
from onceward.transport.keyfile import KeyRow
from onceward.transport.message import Event
from tests.infra import renamed_shop
from tests.support.kafka_clients import delete_topic
from tests.support.provider import Act, Hold
from tests.support.sidecars import PATIENCE_S, ROOT, Fleet, environment
from tests.support.sidecars_topics import Topics, order

TYPE = "shop.order.charge"
ANA = Decision("ana", "a test")
ORDERS = [it.value for it in State]
IMPORTED = [KeyRow("1", {"order": "old"}), KeyRow("2", {"order": "old result"}, b"{}")]
UNSENT = {"canceled", "superseded", "expired", "pending"}
ATTRIBUTES = {
    "pending": {"notbefore": "2099-01-01T00:00:00Z"},
    "expired": {"expirytime": "2020-01-01T00:00:00Z"},
    "succeeded": {"supersedes": "superseded"},
}


class World:
    def __init__(self, stack, kafka, namespace, provider):
        self.stack, self.kafka = stack, kafka
        self.shared = {
            "namespace": namespace,
            "handlers": ["tests.infra.renamed_shop"],
            "plugins": {"shop": {"url": provider.url}},
            "kafka_partitions": 2,
            "max_attempts": 3,
            "lease": 1.5,
            "backoff": 0.05,
            "shutdown_timeout": 1,
        }

    def on(self, url, durability):
        return {"kafka": self.kafka, "redis": url, "durability": durability}

    def settings(self, place):
        return load_settings(self.shared | place, {})

    async def start(self, place, roles="worker,relay"):
        settings = self.settings(place | {"roles": roles})
        sidecar = Sidecar(settings, load_catalog(settings))
        self.stack.push_async_callback(sidecar.stop)
        await sidecar.start()
        return sidecar

    async def migrate(self, place, *more, die_at=""):
        to = place["durability"]
        return await self.command(place, "migrate", "--to", to, *more, die_at=die_at)

    async def command(self, place, *arguments, die_at=""):
        module = "tests.infra.dying_mover" if die_at else "onceward"
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *arguments),
            env=environment(self.shared | place, {"DIE_AT": die_at}),
            cwd=ROOT,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await asyncio.wait_for(process.communicate(), PATIENCE_S)
        assert process.returncode == (-signal.SIGKILL if die_at else 0), output.decode()
        return output.decode()


@pytest.fixture
async def world(kafka, namespace, provider):
    async with AsyncExitStack() as stack:
        yield World(stack, kafka, namespace, provider)


async def deliver(sidecar, orders):
    admitter, answers = Admitter(sidecar.engine, sidecar.node.catalog), set()
    for it in orders:
        data, attributes = {"order": it, "invoice": it}, ATTRIBUTES.get(it, {})
        event = Event(id=it, source="test", type=TYPE, data=data, attributes=attributes)
        answers.add((await admitter.admit(event, "test")).answer)
    return answers


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (value := await condition()):
            await asyncio.sleep(0.05)
    return value


async def reach(sidecar, states):
    async def reached():
        found = {it: await sidecar.node.operations.find(TYPE, it) for it in states}
        return all(found[key].state == it for key, it in states.items()) and found

    return await until(reached)


async def into_every_state(old, provider):
    """Each order is named for the state that it reaches. Returns what holds two of them there."""
    sending, looking = Hold(), Hold()

    def script(request):
        if request.method == "GET":
            lost = any(it.key == request.key and it.lost for it in provider.effects)
            return Act(hold_before=looking) if lost else None
        hold = sending if request.order == "running" else None
        lose = request.order in ("reconciling", "unknown", "unverifiable")
        return Act(hold_after=hold, lose=lose)

    provider.script = script
    incident = IncidentData(dependency="crm", incident="sync", status="open")
    await old.node.operations.report_incident(incident, "monitor")
    await old.node.operations.cancel_by_name(TYPE, "canceled", None, "agent", "")
    await deliver(old, [it for it in ORDERS if it not in ("superseded", "running")])
    found = await reach(old, {"unverifiable": "unknown"})
    await old.node.operations.resolve(found["unverifiable"].id, ANA, "unverifiable")
    await reach(old, {it: it for it in ORDERS if it != "running"})
    await deliver(old, ["running"])
    await until(lambda: asyncio.sleep(0, sending.arrived and looking.arrived))
    return sending, looking


@pytest.mark.parametrize(
    ("source", "to", "where", "die_at", "encrypted"),
    [
        ("fsync", "journal", "same", "with the target emptied", False),
        ("journal", "fsync", "same", "with the target emptied", True),
        ("folder", "fsync", "same", "before the target opens", False),
        ("folder", "journal", "same", "while comparing", True),
        ("fsync", "journal", "cluster", "before the fence", False),
    ],
)
async def test_every_effect_happens_once(
    world, provider, own_redis, request, tmp_path, monkeypatch, source, to, where, die_at, encrypted
):
    if encrypted:
        (tmp_path / "key").write_text("5a" * 32)
        world.shared["data_key_file"] = tmp_path / "key"
    before, after, more = world.on(own_redis.url, source), world.on(own_redis.url, to), []
    servers = [own_redis]
    if source == "folder":
        before = {"embedded": True, "data_dir": tmp_path / "data"}
        more = ["--from-dir", str(tmp_path / "data")]
    elif where == "cluster":
        from tests.support.redis_server import RedisCluster

        cluster = request.getfixturevalue("start_redis")(RedisCluster())
        after, more, servers = (
            world.on(cluster.url, to),
            ["--from-redis", own_redis.url],
            cluster.nodes,
        )

    async with importer_for(world.settings(before), TYPE, dry=False) as importer:
        assert len([it async for it in importer.run(iter(IMPORTED), ANA, dry=False)]) == 2
    first = await world.start(before)
    await deliver(first, ["tombstone"])
    buried = (await reach(first, {"tombstone": "succeeded"}))["tombstone"]
    await first.stop()
    old = await world.start(before, roles="worker")  # So its events are not published.

    def retire_now(change):
        change.record.due_ms, change.retire = None, "tombstone"

    await old.engine.submit(buried.id, retire_now)
    holds = await into_every_state(old, provider)

    await world.migrate(after, *more, die_at=die_at)
    for place in (before, after) if die_at != "before the fence" else (after,):
        with pytest.raises(SetupError, match="onceward migrate"):
            await world.start(place)
    await world.migrate(after, *more)
    with pytest.raises(Unavailable, match=r"onceward migrate|journal"):
        await deliver(old, ["refused"])
    with pytest.raises(SetupError, match="onceward migrate"):
        await world.start(before)
    for hold in holds:
        hold.release()
    for server in servers if to == "journal" else ():
        server.call("FLUSHALL")

    monkeypatch.setattr(renamed_shop, "RELEASE", "new")
    new = await world.start(after)
    operations = new.node.operations
    assert await deliver(new, [*ORDERS, "tombstone", "old", "old result"]) == {"duplicate"}
    kept = ("awaiting_approval", "quarantined", "unknown", "stalled", "failed", "pending")
    found = await reach(new, {it: it for it in (*kept, "unverifiable")})
    waiting = found["awaiting_approval"]
    await operations.decide(waiting.id, ANA, Answer(True, waiting.approvals[0].digest, None))
    await operations.decide(found["quarantined"].id, ANA, Override(("crm",)))
    await operations.resolve(found["unknown"].id, ANA, "applied", result={})
    await operations.retry(found["stalled"].id, ANA)
    await deliver(new, ["new"])
    done = {*ORDERS, "new"} - UNSENT - {"failed", "unverifiable"}
    await reach(new, dict.fromkeys(done, "succeeded"))

    async def is_published():
        return not (await new.engine.store.depth([])).outbox

    await until(is_published)
    effects = Counter(provider.applied())
    assert effects.pop("refund of failed", 1) == 1
    assert effects == dict.fromkeys({*done, "failed", "unverifiable", "tombstone"}, 1)
    topics = Topics(world.kafka, world.shared["namespace"], 2)
    try:
        await asyncio.to_thread(topics.catch_up)
    finally:
        topics.close()
    receipts = Counter(
        it["data"]["action"]["key"]
        for it in topics.events
        if it["type"] == "onceward.receipt" and it["data"]["action"]["kind"] == "action"
    )
    ended = {*ORDERS, "new", *["tombstone"] * (source != "folder")} - {"pending"}
    assert receipts == dict.fromkeys(ended, 1)


async def test_a_killed_import_is_run_again_and_outlives_redis(
    world, provider, own_redis, tmp_path
):
    place, file = world.on(own_redis.url, "journal"), tmp_path / "keys.txt"
    old = await world.start(place)
    holds = await into_every_state(old, provider)
    used = [f"used {n}" for n in range(MAX_BATCH + 20)]
    file.write_text("\n".join([*used[:10], *ORDERS, *used[10:]]))
    command = ("import", str(file), "--type", TYPE, "--why", "cut-over", "--json")
    await world.command(place, *command, die_at="with keys in Redis and not in the journal")
    counts = json.loads((await world.command(place, *command)).splitlines()[-1])
    assert counts["imported"] > 0 < counts["imported_before"]
    for hold in holds:
        hold.release()
    await old.stop()
    own_redis.call("FLUSHALL")

    new = await world.start(place)
    answers = await asyncio.gather(*[deliver(new, [it]) for it in [*ORDERS, *used]])
    assert set().union(*answers) == {"duplicate"}
    await deliver(new, ["new"])
    stopped = dict.fromkeys(["pending", "awaiting_approval", "quarantined"], "superseded")
    done = dict.fromkeys(["new", "running", "reconciling", "succeeded"], "succeeded")
    found = await reach(new, stopped | done | {it: it for it in UNSENT - {"pending"}})
    assert {key for key, it in found.items() if it.imported} == {*stopped, *UNSENT}
    sent = [*done, "unknown", "unverifiable", "stalled", "failed"]
    assert provider.applied() == dict.fromkeys(sent, 1)


def test_a_frozen_sidecar_that_wakes_after_the_move_sends_nothing(
    kafka, namespace, provider, own_redis, tmp_path
):
    """The reply to one action waits in its socket, and the next waits for its turn."""
    held, there = Hold(), f"{own_redis.url}/1"
    provider.script = lambda it: Act(hold_after=held)
    with Fleet(kafka, own_redis.url, namespace, tmp_path, provider) as fleet:
        old = fleet.start(name="pod")
        fleet.topics.send([order("ordered", it) for it in ("sent", "next")], partition=0)
        fleet.until(lambda: held.arrived and not fleet.topics.lag())
        old.freeze()
        moved = fleet.command(
            "migrate",
            "--to",
            "fsync",
            "--from-redis",
            own_redis.url,
            redis=there,
            shutdown_timeout=1,
        )
        assert moved.returncode == 0, moved.stderr
        held.release()
        fleet.topics.send([order("ordered", it) for it in ("sent", "next", "new")], partition=0)
        old.thaw()
        fleet.until(lambda: "onceward migrate" in old.log)
        assert provider.applied() == {"sent": 1}
        old.kill()
        fleet.start(name="pod", redis=there)
        assert {it["state"] for it in fleet.receipts(3).values()} == {"succeeded"}
    assert provider.applied() == {"sent": 1, "next": 1, "new": 1}


async def test_a_moved_store_says_how_to_change_its_durability(world, own_redis, tmp_path):
    folder = {"embedded": True, "data_dir": str(tmp_path / "data")}
    await (await world.start(folder)).stop()
    await world.migrate(world.on(own_redis.url, "fsync"), "--from-dir", folder["data_dir"])
    with pytest.raises(SetupError, match="to change the durability, run `onceward migrate`"):
        await world.start(world.on(own_redis.url, "journal"))


async def test_a_folder_is_moved_once_an_unused_store_is_deleted(
    world, provider, own_redis, tmp_path
):
    old = await world.start({"embedded": True, "data_dir": str(tmp_path / "data")})
    await deliver(old, ["a"])
    await reach(old, {"a": "succeeded"})
    await old.stop()
    place = world.on(own_redis.url, "journal")
    await (await world.start(place)).stop()
    settings = world.settings(place)
    with pytest.raises(SetupError, match="If a sidecar started before the move"):
        await Mover(settings, "journal", tmp_path / "data", print).run()

    for topic in (settings.topics.journal, settings.topics.outbox):
        await delete_topic(settings, topic)
    own_redis.call("FLUSHDB")
    said = await world.migrate(place, "--from-dir", str(tmp_path / "data"))
    assert f"--namespace {settings.namespace}, --durability journal" in said
    assert await deliver(await world.start(place), ["a"]) == {"duplicate"}
    assert provider.applied() == {"a": 1}


async def test_an_old_pod_does_not_rebuild_the_emptied_source(world, provider, own_redis):
    here, there = world.on(own_redis.url, "journal"), world.on(f"{own_redis.url}/1", "journal")
    old = await world.start(here)
    await deliver(old, ["before"])
    await reach(old, {"before": "succeeded"})
    await old.stop()
    await Mover(world.settings(there), "journal", world.settings(here).redis, print).run()
    new = await world.start(there)
    await deliver(new, ["after"])
    await reach(new, {"after": "succeeded"})
    own_redis.call("FLUSHDB")
    with pytest.raises(SetupError, match="onceward migrate"):
        await world.start(here)
    await new.stop()
    own_redis.call("FLUSHALL")
    assert await deliver(await world.start(there), ["before", "after"]) == {"duplicate"}
    assert provider.applied() == {"before": 1, "after": 1}


class Interrupted(Exception):
    pass


async def test_a_move_can_be_called_off_and_a_used_target_is_refused(world, provider, own_redis):
    here, other = world.on(own_redis.url, "fsync"), world.on(f"{own_redis.url}/1", "fsync")
    old = await world.start(here)
    await deliver(old, ["a"])
    await reach(old, {"a": "succeeded"})
    await old.stop()
    await (
        await world.start({"redis": other["redis"], "durability": "none"} | {"kafka": world.kafka})
    ).stop()
    source = world.settings(here).redis
    with pytest.raises(SetupError, match="already holds a store"):
        await Mover(world.settings(other), "fsync", source, print).run()

    def interrupt(progress):
        if progress.startswith("journaling"):
            raise Interrupted

    with pytest.raises(Interrupted):
        await Mover(world.settings(here), "journal", None, interrupt).run()
    await Mover(world.settings(here), "fsync", None, print).run()
    assert await deliver(await world.start(here), ["a"]) == {"duplicate"}
    assert provider.applied() == {"a": 1}


async def test_a_damaged_record_is_named_before_anything_is_fenced(world, provider, own_redis):
    here = world.on(own_redis.url, "fsync")
    old = await world.start(here)
    id = "ab" * 12
    own_redis.call(
        "SET", f"ow:{world.shared['namespace']}:{{u0}}#".encode() + bytes.fromhex(id), b"\x80?"
    )
    with pytest.raises(Unreadable, match=id):
        await Mover(world.settings(here), "journal", None, print).run()
    await deliver(old, ["a"])
    await reach(old, {"a": "succeeded"})


async def test_of_two_runs_only_the_later_ends_the_move(world, provider, own_redis, monkeypatch):
    here, there = world.on(own_redis.url, "fsync"), world.on(f"{own_redis.url}/1", "fsync")
    old = await world.start(here)
    await deliver(old, ["a"])
    await reach(old, {"a": "succeeded"})
    await old.stop()
    source, settings = world.settings(here).redis, world.settings(there)
    frozen = Mover(settings, "fsync", source, print)
    fill = frozen._fill

    async def overtaken(*arguments):
        assert (await Mover(settings, "fsync", source, print).run())["actions"] == 1
        await fill(*arguments)

    monkeypatch.setattr(frozen, "_fill", overtaken)
    with pytest.raises(Unavailable):
        await frozen.run()
    assert await Mover(settings, "fsync", source, print).run() is None
    assert await deliver(await world.start(there), ["a"]) == {"duplicate"}
    assert provider.applied() == {"a": 1}


async def test_queues_budgets_aliases_and_indexes_move_too(world, own_redis, tmp_path):
    """A folder moves to one Redis under `journal`, and that to another."""
    sent = []

    @effect(timeout=5, settle=0)
    async def pay(key: str, order: Payment) -> None:
        sent.append(order.order)

    @pay.budgets
    async def caps(key: str, order: Payment) -> list[Budget]:
        return [Budget("all", amount=1, limit=3)]

    @pay.lookup
    async def find(key: str, order: Payment) -> list[None]:
        return [None] * sent.count(order.order)

    @handler("t.pay", key="order", scope="customer", ordered=True)
    async def run(ctx: Context, order: Payment) -> None:
        if order.order == "b":
            await ctx.approval("pay it", expires=3600)
        await ctx.perform(pay, order)

    start = partial(start_with, world, handler=run)
    old = await start({"embedded": True, "data_dir": tmp_path})
    first, waiting, *_ = [await submit(old, it) for it in "Abcd"]
    waiting = await settled(old, "b", "awaiting_approval")
    lists = list(indexes_of(await old.engine.record(first.id)) | indexes_of(waiting))
    sizes = await old.engine.store.count(lists)
    await old.stop()
    one, other = world.on(own_redis.url, "journal"), world.on(f"{own_redis.url}/1", "journal")
    counts = await Mover(world.settings(one), "journal", tmp_path, print).run()
    assert (counts["actions"], counts["aliases"], counts["budgets"]) == (4, 1, 1)
    await Mover(world.settings(other), "journal", world.settings(one).redis, print).run()
    with pytest.raises(SetupError, match="onceward migrate"):
        await start(one)
    new = await start(other)
    assert await new.engine.store.count(lists) == sizes
    assert await new.node.operations.id_by_name("t.pay", "a", "c") == first.id
    await new.node.operations.decide(
        waiting.id, ANA, Answer(True, waiting.approvals[0].digest, None)
    )
    await settled(new, "d", "failed")
    assert sent == ["a", "b", "c"]


async def start_with(world, place, handler):
    settings = world.settings(place | {"roles": "worker", "handlers": [], "plugins": {}})
    sidecar = Sidecar(settings, load_catalog(settings, [handler]))
    world.stack.push_async_callback(sidecar.stop)
    await sidecar.start()
    return sidecar


async def submit(sidecar, order):
    event = Event(id=order, source="t", type="t.pay", data={"order": order, "customer": "c"})
    return (await Admitter(sidecar.engine, sidecar.node.catalog).admit(event, "t")).record


async def settled(sidecar, order, state):
    async def reached():
        return (record := await submit(sidecar, order)).state == state and record

    return await until(reached)


@pytest.mark.parametrize("copied_by", ["a recovery", "a move"])
async def test_a_copy_conceals_what_a_later_deploy_conceals(world, own_redis, copied_by):
    async def run(ctx: Context, order: Payment) -> None:
        await ctx.approval(f"pay {order.order}", expires=3600)

    async def unpublished(sidecar):
        return {it.value for it in (await sidecar.engine.store.read_outbox(0, 100)).events}

    place = world.on(own_redis.url, "journal")
    old = await start_with(world, place, handler("t.pay", key="order")(run))
    await submit(old, "private")
    earlier = await until(lambda: unpublished(old))
    await old.stop()
    concealing = handler("t.pay", key="order", conceal=["key"])(run)
    await (await start_with(world, place, concealing)).stop()
    if copied_by == "a move":
        place = world.on(own_redis.url, "fsync")
        await Mover(world.settings(place), "fsync", None, print).run()
    else:
        own_redis.call("FLUSHALL")
    (again,) = await unpublished(await start_with(world, place, concealing)) - earlier
    assert b"private" not in again


async def test_a_reservation_from_before_a_move_to_fsync_is_given_back(world, own_redis):
    tries = []

    @effect(timeout=0.5, settle=0)
    async def pay(key: str, order: Payment) -> None:
        tries.append(key)
        if len(tries) == 1:
            raise ConnectionError("the request was lost")

    @pay.budgets
    async def caps(key: str, order: Payment) -> list[Budget]:
        return [Budget("all", amount=1, limit=1)]

    @handler("t.pay", key="order")
    async def run(ctx: Context, order: Payment) -> None:
        await ctx.perform(pay, order)

    old = await start_with(world, world.on(own_redis.url, "journal"), run)
    unknown = await settled(old, "a", "unknown")
    await old.stop()
    after = world.on(own_redis.url, "fsync")
    await Mover(world.settings(after), "fsync", None, print).run()
    new = await start_with(world, after, run)
    proof_ms = absence_is_proof_at(new.engine.policy, unknown.steps[0])
    await until(lambda: asyncio.sleep(0, new.engine.clock.now_ms() > proof_ms))
    await new.node.operations.resolve(unknown.id, ANA, "not_applied", send=1)
    await settled(new, "a", "succeeded")
    assert len(tries) == 2


class Payment(BaseModel):
    order: Annotated[str, AfterValidator(str.lower)]
    customer: str
