"""Counts of commands, keys and bytes, which unlike timings are the same on every machine."""

import asyncio

from onceward.store.protocol import TOMBSTONE_BYTES, LeaseOp, Retire
from tests.store.helpers import LONG_MS, claim_ids, event, ident, redis_store, use_everything, write


def commands(server):
    stats = server.call("INFO", "commandstats")
    return sum(stat["calls"] for name, stat in stats.items() if name != "cmdstat_info")


async def run_batch(store, ids):
    """An action's usual three commits."""
    take = {
        "lease": LeaseOp.TAKE,
        "lease_ms": LONG_MS,
        "index_add": (("open", 1),),
        "intake": True,
    }
    end = {"lease": LeaseOp.DROP, "terminal": 1, "due_ms": 2**45, "index_remove": ("open",)}
    stamps = [None] * len(ids)
    for fields in (take, {"needs_lease": True}, end):
        writes = [
            write(i, stamp, events=(event(i, "receipt"),) * (fields is end), **fields)
            for i, stamp in zip(ids, stamps, strict=True)
        ]
        outcomes = await store.commit(0, writes)
        assert {outcome.verdict for outcome in outcomes} == {"ok"}
        stamps = [outcome.stamp for outcome in outcomes]


async def test_a_batch_costs_as_few_commands_as_one_action(own_redis):
    costs = []
    async with redis_store(own_redis.url) as store:
        for first, size in ((0, 1), (1, 1), (2, 256)):
            before = commands(own_redis)
            await run_batch(store, [ident(first + n) for n in range(size)])
            costs.append(commands(own_redis) - before)
    assert costs[1] == costs[2] <= 32


async def test_an_idle_claim_is_six_commands_and_no_write(own_redis):
    async with redis_store(own_redis.url) as store:
        await claim_ids(store)
        before, size = commands(own_redis), own_redis.call("INFO")["aof_current_size"]
        await claim_ids(store)
        assert commands(own_redis) - before == 6
        assert own_redis.call("INFO")["aof_current_size"] == size


async def test_a_tombstones_key_and_value_take_at_most_100_bytes(own_redis):
    fields = {"terminal": 1, "retire": Retire.TOMBSTONE, "body": b"t" * TOMBSTONE_BYTES}
    async with redis_store(own_redis.url, "payments") as store:
        await store.commit(0, [write(ident(1), **fields)])
    (key,) = own_redis.call("KEYS", "*#*")
    assert own_redis.call("MEMORY", "USAGE", key) <= 100


async def test_finished_work_leaks_no_keys(own_redis):
    async with redis_store(own_redis.url) as store:
        for n in range(5):
            await use_everything(store, ident(16 * n))
        await asyncio.gather(*(store.commit(0, []) for _ in range(3)))
    lives = {key.decode(): own_redis.call("PTTL", key) for key in own_redis.call("KEYS", "*")}
    lasting = {key.removeprefix("ow:ns:{u0}") for key, life in lives.items() if life == -1}
    assert lasting == {":meta", ":facts", ":outbox"}
    assert own_redis.call("XLEN", "ow:ns:{u0}:outbox") == 0
    assert sum(":call:" in key for key in lives) == 3, "one for each call in flight at once"
