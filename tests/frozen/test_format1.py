"""Stores that were written in format 1 open, whole, and their work is finished."""

import asyncio
import json
from collections import Counter

import pytest

from onceward.core.history import history_of
from onceward.core.identity import external_key
from onceward.core.rules import approvals
from onceward.core.rules.operator import Answer
from onceward.core.rules.sends import Callback
from onceward.core.states import State
from onceward.errors import SetupError
from onceward.runtime import retention
from onceward.store.journal.protocols import Part
from onceward.transport.kafka import read_partition
from onceward.transport.message import Event
from tests.frozen import stored
from tests.frozen.stored import DECISION, STATES, Shop, event, running, until


def fixture(kind):
    return stored.fixture(1, kind)


async def finish_the_work(kind, folder, *servers, **more):
    saved, settings = fixture(kind), stored.settings_of(kind, folder, *servers, **more)
    await stored.restore(kind, settings, saved["store"])
    shop = Shop(saved["ledger"])

    async with running(settings.model_copy(update={"roles": ("consumer",)}), shop) as sidecar:
        records = {key: await until(sidecar, key, state) for key, state in STATES.items()}
        assert (await sidecar.engine.store.facts(0, [retention.UNMARKED]))[0].value
    assert {record.state for record in records.values()} == set(State) - {State.STALLED}
    assert (records["retired"].tombstone, records["behind"].stamp.waiting) == (True, True)
    assert json.loads(records["succeeded"].result) == {"charged": "succeeded"}
    assert json.loads(records["pending"].payload)["cents"] == 2**70
    story = [entry.what for entry in history_of(records["failed"])]
    assert story == ["admitted", "running", "remembered", "intent", "reply", "failed"]

    async with running(settings, shop) as sidecar:
        assert any([await retention.index_marks(sidecar.engine) for _ in range(3)])
        finished = await finish_each_state(sidecar, records)

    sent = [*finished, "succeeded", "retired", "unpublished", "unverifiable"]
    assert Counter(order for _, order in shop.ledger) == Counter(sent)
    assert await receipts(settings) == sorted([*finished, "unpublished", "unarrived"])


async def finish_each_state(sidecar, records):
    """Returns the keys that were unfinished."""
    node, operations = sidecar.node, sidecar.node.operations
    for key in STATES:
        assert (await node.admitter.admit(event(key), "again")).answer == "duplicate"
    late = Event("late", "/fixture", "shop.note", {"order": "unarrived"})
    assert (await node.admitter.admit(late, "at last")).record.state is State.CANCELED
    asking = records["awaiting_approval"]
    digest = approvals.awaited(asking).digest
    await operations.decide(asking.id, DECISION, Answer(True, digest))
    await operations.report_incident(stored.incident("closed"), "monitor")
    await operations.resolve(records["unknown"].id, DECISION, "applied", result={})
    key = external_key(records["reconciling"].id, "text")
    await operations.report(Callback(key, "applied", result=b"{}"), "psp")
    finished = [key for key in STATES if not records[key].terminal]
    for key in finished:
        await until(sidecar, key, "succeeded")
    async with asyncio.timeout(90):
        while (await sidecar.engine.store.depth([])).outbox:
            await asyncio.sleep(0.05)
    return finished


async def receipts(settings):
    events = await published(settings)
    return sorted(it["data"]["action"]["key"] for it in events if it["type"] == "onceward.receipt")


async def published(settings):
    if settings.embedded:
        return map(json.loads, (settings.data_dir / "outbox.jsonl").read_text().splitlines())
    pages = read_partition(settings, settings.topics.outbox, 0)
    return [json.loads(message.value) async for page in pages for message in page]


async def test_sqlite(tmp_path):
    await finish_the_work("sqlite", tmp_path)


@pytest.mark.parametrize("kind", ["redis", "journal"])
async def test_on_servers(kind, tmp_path, kafka, own_redis):
    await finish_the_work(kind, tmp_path, kafka, own_redis.url)


@pytest.mark.parametrize("kind", stored.KINDS)
async def test_with_a_data_key_at_the_first_start(kind, tmp_path, kafka, own_redis):
    (key := tmp_path / "data.key").write_text("ab" * 32)
    await finish_the_work(kind, tmp_path, kafka, own_redis.url, data_key_file=key)


async def test_a_journal_of_a_newer_format_is_refused(tmp_path, kafka, own_redis):
    settings = stored.settings_of("journal", tmp_path, kafka, own_redis.url)
    saved = fixture("journal")["store"]
    marker = json.loads(stored.base64.b64decode(saved[Part.MARKERS.name][0])) | {"format": 3}
    saved[Part.MARKERS.name] = [stored.base64.b64encode(json.dumps(marker).encode())]
    await stored.restore("journal", settings, saved)
    with pytest.raises(SetupError, match="has format 3, and this Onceward reads format 2"):
        async with running(settings, Shop()):
            pass
