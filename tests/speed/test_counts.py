"""What an action costs in round trips, commits and bytes. Unlike a time, a count can be tested."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel

from onceward import Context, action, effect, handler
from onceward.app.backend import Backend
from onceward.core.states import State
from onceward.core.text import iso
from onceward.plugins.catalog import Catalog
from onceward.runtime import intake, retention, scheduler
from onceward.runtime.node import Node, Options
from onceward.runtime.telemetry import Observer
from onceward.settings.load import load_settings
from onceward.transport.deadfile import DeadFile
from onceward.transport.message import Message
from tests.support.kafka_clients import until
from tests.support.sidecars_topics import event

BATCH = 200


class Order(BaseModel):
    order: str
    cents: int
    note: str


@effect(timeout=60, settle=1)
async def charge(key: str, order: Order) -> dict:
    return {"charge": key}


@handler("shop.plain", key="order")
async def plain(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@handler("shop.gated", key="order", depends_on=["stock"])
async def gated(ctx: Context, order: Order) -> dict:
    return await ctx.perform(charge, order)


@effect(timeout=60, settle=3600, provider="charge")
async def book(key: str, order: Order) -> dict:
    return {"charge": key}


@book.lookup
async def find(key: str, order: Order) -> list[dict]:
    return [{"charge": key}]


@handler("shop.found", key="order")
async def found(ctx: Context, order: Order) -> dict:
    return await ctx.perform(book, order)


@action("shop.declared", key="order", provider="charge", timeout=60)
async def declared(order: str, cents: int, note: str, currency: str = "eur") -> dict:
    return {"charge": order}


class Meter(Observer):
    """Runs batches through a node on real Redis, and counts what each one takes."""

    node: Node

    def __init__(self, redis):
        self.redis = redis
        self.commits = 0

    def committed(self, change):
        self.commits += 1

    def commands(self):
        stats = self.redis.call("INFO", "commandstats")
        return Counter({name: it["calls"] for name, it in stats.items() if name != "cmdstat_info"})

    async def run(self, type, numbers):
        messages = []
        for n in numbers:
            it = event(type, {"order": f"order-{n:07}", "cents": 1200, "note": "n" * 200})
            messages.append(Message("payments.actions", 0, 10**6 + n, it.value, it.headers))
        commits, commands = self.commits, self.commands()
        taken = await self.node.intake.take(messages)
        await self.node.worker.drain()
        commands = self.commands() - commands
        self.records = await self.node.engine.records([it.record.id for it in taken])
        assert {it.state for it in self.records} == {State.SUCCEEDED}
        return {
            "commits": self.commits - commits,
            "scripts": commands["cmdstat_evalsha"],
            "commands": commands.total(),
        }

    def record_bytes(self):
        keys = self.redis.call("KEYS", "*#*")
        return max(self.redis.call("MEMORY", "USAGE", key) for key in keys)


@asynccontextmanager
async def metered(redis, folder, warm=True, **more):
    flags = {"redis": redis.url, "namespace": "payments", "name": "agent-7d9c5b6f8-x2k4q"}
    settings = load_settings(flags | {"lease": 3600, "max_skew": 60} | more, {})
    meter = Meter(redis)
    backend = Backend(settings, [meter])
    options = Options(instance="one", relay=False, concurrency=4 * BATCH)
    dead = DeadFile(folder / "dead")
    meter.node = node = Node(
        backend.engine,
        Catalog([plain, gated, found, declared._onceward_handler]),
        options,
        dead,
        None,
    )
    try:
        await backend.engine.store.open()
        await node.start()
        for duty in node._duties.values():  # Their timers would put stray calls into a count.
            duty.cancel()
        await node.worker.scheduler.claim()  # It learns that no older action waits.
        await meter.run("shop.plain", [0])  # These load the scripts.
        await meter.run("shop.gated", [0])
        for first in range(10**6, 10**6 + 10 * BATCH, BATCH) if warm else ():
            await meter.run("shop.plain", range(first, first + BATCH))
            if node.brakes._provider("charge").ramp.window.size >= BATCH:
                break
        await until(lambda: asyncio.sleep(0, not node.brakes._tasks))
        yield meter
    finally:
        await node.stop(5)
        await backend.close()


@pytest.fixture
async def meter(own_redis, tmp_path):
    async with metered(own_redis, tmp_path) as meter:
        yield meter


async def test_an_action_takes_three_commits_and_no_other_round_trip(meter):
    cost = await meter.run("shop.plain", [1])
    assert (cost["commits"], cost["scripts"]) == (3, 3)
    assert cost["commands"] <= 32


async def test_a_batch_shares_its_round_trips_and_commands(meter):
    one = await meter.run("shop.plain", [1])
    many = await meter.run("shop.plain", range(2, 2 + BATCH))
    assert many == one | {"commits": 3 * BATCH}


async def test_a_declared_action_takes_two_commits_and_its_batch_two_round_trips(meter):
    await meter.run("shop.declared", [0])  # The first of a type pins that it has no scope.
    for numbers in ([1], range(2, 2 + BATCH)):
        cost = await meter.run("shop.declared", numbers)
        assert (cost["commits"], cost["scripts"]) == (2 * len(numbers), 2)


async def test_an_effect_that_is_no_sample_costs_nothing_for_its_lookup(meter):
    await meter.run("shop.found", range(1, 4))
    await meter.node.engine.committer.drain()
    without = await meter.run("shop.plain", range(1, 1 + BATCH))
    assert await meter.run("shop.found", range(4, 4 + BATCH)) == without
    assert not any(it.steps[0].request or it.steps[0].sample or it.due_ms for it in meter.records)


async def test_a_dependency_costs_a_batch_one_read_more(meter):
    cost = await meter.run("shop.gated", range(1, 1 + BATCH))
    assert (cost["commits"], cost["scripts"]) == (3 * BATCH, 4)


async def test_a_duplicate_takes_one_commit_and_its_batch_two_round_trips(meter):
    await meter.run("shop.plain", range(1, 1 + BATCH))
    cost = await meter.run("shop.plain", range(1, 1 + BATCH))
    assert (cost["commits"], cost["scripts"]) == (BATCH, 2)


async def test_a_replay_reads_first_until_new_actions_come_again(meter):
    def written():
        return meter.redis.call("INFO", "stats")["total_net_input_bytes"]

    async def cost_of(numbers):
        before = written()
        return (await meter.run("shop.plain", numbers))["scripts"], written() - before

    old, new, newer = (range(1 + n * BATCH, 1 + (n + 1) * BATCH) for n in range(3))
    await cost_of(old)
    (_, guessing), (scripts, reading) = await cost_of(old), await cost_of(old)
    assert scripts == 2
    assert reading < guessing / 2
    assert [(await cost_of(it))[0] for it in (new, newer)] == [4, 3]


async def test_a_look_for_older_actions_does_not_make_new_ones_wait_for_a_claim(meter, monkeypatch):
    monkeypatch.setattr(intake, "_PATIENCE_S", 60)
    worker = meter.node.worker.scheduler
    worker.wake()
    cost, _ = await asyncio.gather(
        meter.run("shop.plain", range(1, 1 + BATCH)), look_a_moment_later(worker)
    )
    assert (cost["commits"], cost["scripts"]) == (3 * BATCH, 4)
    assert {it.stamp.version for it in meter.records} == {3}


async def test_on_a_cluster_new_actions_do_not_wait_for_a_look_at_every_shard(meter):
    worker = meter.node.worker.scheduler
    worker._shards.append(scheduler._Shard(1, ["shop.plain"]))
    never = asyncio.get_running_loop().time() + 3600
    assert not await worker.reserve_by("shop.plain", never)


async def look_a_moment_later(worker):
    await asyncio.sleep(0)
    await worker.claim()


async def test_a_finished_record_takes_at_most_600_bytes_and_its_result(meter):
    await meter.run("shop.plain", range(1, 1 + BATCH))
    assert meter.record_bytes() <= 600 + len(json.dumps({"charge": "0" * 32}))


async def test_a_retired_action_leaves_at_most_100_bytes(own_redis, tmp_path):
    async with metered(own_redis, tmp_path, warm=False, retention=1) as meter:
        await meter.run("shop.plain", range(1, 21))
        store = meter.node.engine.store
        await store.advance_outbox(0, (await store.read_outbox(0, 100)).cursor)

        async def retired():
            await retention.sweep(meter.node.engine)
            return not own_redis.call("KEYS", "*:index:*")

        await until(retired)
        assert len(own_redis.call("KEYS", "*#*")) == 22
        assert meter.record_bytes() <= 100
        ended = meter.records[0]
        tombstone = await meter.node.engine.record(ended.id)
        assert iso(tombstone.since_ms) == iso(ended.since_ms)[:10] + "T00:00:00.000Z"
