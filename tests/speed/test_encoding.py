"""What lies between a finished change and Redis's answer, in bytes and in calls."""

import cProfile
import json
import pstats
import uuid

import pytest

from onceward.observe.metrics import Metrics
from onceward.store.records import Encoder
from onceward.store.redis.records import commit_arguments
from onceward.transport.message import Message
from tests.speed.test_counts import BATCH, metered
from tests.store.helpers import ident, write
from tests.support.sidecars_topics import event


async def finish(node, numbers, scopes):
    """The benchmark's events, each in one of so many scopes."""
    messages = []
    for n in numbers:
        head = {"id": str(uuid.uuid4()), "source": "/agents/checkout"}
        data = {"order": f"order-{n:07}", "cents": 1200, "note": "n" * 200}
        it = event("shop.found", data, actionscope=f"customer-{n % scopes}", **head)
        messages.append(Message("payments.actions", 0, n, it.value, it.headers))
    await node.intake.take(messages)
    await node.worker.drain()


async def test_a_scoped_action_takes_at_most_600_bytes_and_its_result(own_redis, tmp_path):
    def weight():
        keys = own_redis.call("KEYS", "*#*") + own_redis.call("KEYS", "*:index:*")
        return sum(own_redis.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in keys)

    async with metered(own_redis, tmp_path, warm=False) as meter:
        before = weight()
        await finish(meter.node, range(BATCH), scopes=BATCH // 10)
    assert own_redis.call("ZCARD", "ow:payments:{u0}:index:state:succeeded:shop.found") == BATCH
    assert (weight() - before) / BATCH <= 600 + len(json.dumps({"charge": "0" * 32}))


def test_the_writes_of_a_batch_share_their_terms_across_scopes():
    fields = {"facts": (("rules", 1),), "index_remove": ("running",), "index_add": (("done", 7),)}
    writes = [write(ident(n), scope=f"{n:016x}", **fields) for n in range(BATCH)]
    args, _ = commit_arguments(0, writes)
    assert len(args["terms"]) == 1


@pytest.fixture
async def changes(own_redis, tmp_path):
    async with metered(own_redis, tmp_path) as meter:
        meter.committed = (found := []).append
        await meter.run("shop.plain", range(1, 1 + BATCH))
        return found


def test_an_actions_changes_are_encoded_and_counted_in_few_calls(changes):
    metrics = Metrics()
    with cProfile.Profile() as profile:
        commit_arguments(0, Encoder().writes_of(changes))
        for change in changes:
            metrics.committed(change)
    assert pstats.Stats(profile).total_calls / BATCH <= 175
