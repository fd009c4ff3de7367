"""Stores that were written in format 2 open, whole, and their work is finished."""

import json
from collections import Counter

import pytest

from onceward.core.history import history_of
from onceward.core.states import State
from onceward.errors import SetupError
from tests.frozen import format2, stored
from tests.frozen.format2 import LARGE, PARCELS, PAUSES, Shop, eventually, propose, reach, receiving
from tests.frozen.stored import DECISION, STATES, running, until
from tests.frozen.test_format1 import finish_each_state, receipts

ON_SERVERS = [it for it in format2.NAMES if not it.startswith("sqlite")]


async def restored(name, folder, kafka=None, redis_url=None, **receivers):
    saved = stored.fixture(2, name)
    settings = format2.settings_of(name, folder, kafka, redis_url, receivers)
    for file, text in saved["files"].items():
        (settings.data_dir / file).write_text(text)
    await stored.restore(name.partition("-")[0], settings, saved["store"])
    return settings, Shop(saved["ledger"])


async def read_everything(sidecar, shop):
    operations = sidecar.node.operations
    records = {key: await until(sidecar, key, state) for key, state in STATES.items()}
    stalled = await operations.find("shop.stall", "stalled")
    assert {it.state for it in (*records.values(), stalled)} == set(State)
    assert (records["retired"].tombstone, records["retired"].had_effects) == (True, True)
    assert records["behind"].stamp.waiting
    assert json.loads(records["succeeded"].result) == {"charged": "succeeded"}
    assert json.loads(records["pending"].payload)["cents"] == 2**70
    story = [entry.what for entry in history_of(records["failed"])]
    assert story == ["admitted", "running", "remembered", "intent", "reply", "failed"]

    split = await operations.find("shop.bulk", "split")
    assert split.parts and [it.name for it in split.applied] == PARCELS
    declared = await operations.find("shop.refund", shop.declared[-1])
    assert declared.open_step.sends[0].fence[0] < 0  # It shared admission's commit.
    imported = [await operations.find("shop.credit", it) for it in ("imported", "imported-bare")]
    assert [(it.imported, it.tombstone) for it in imported] == [(True, False), (True, True)]
    assert json.loads(imported[0].result) == "cr_1"
    assert (await operations.find("shop.bonus", "aliased")).key == "ALIASED"

    (share,) = (await operations.find("shop.bonus", "ALIASED")).steps[0].charge.shares
    budget = (await format2.load(sidecar, [share.balance]))[0].balance
    assert (budget.name, budget.limit, budget.per_ms) == ("bonuses", 5, 86_400_000)
    pauses = (await operations.halts()).pauses["provider:carrier"].each
    assert [(it.by, it.why) for it in pauses] == [(it.by, it.why) for it in PAUSES]
    assert (stalled.told.needs, records["unknown"].told.needs) == (("stalled:3",), ("unknown:1",))
    unsent = await format2.notices_to(sidecar, "down")
    assert unsent and all(it.payload and not it.terminal for it in unsent)
    return records


async def finish_what_is_new(sidecar, shop):
    operations = sidecar.node.operations
    for type, order in [("credit", "imported"), ("credit", "imported-bare"), ("bonus", "aliased")]:
        assert (await propose(sidecar, type, order)).answer == "duplicate"
    for order, state in [("within", "succeeded"), ("over", "failed")]:  # 40 of 100 were spent.
        await propose(sidecar, "credit", order)
        await reach(sidecar, "credit", order, state)
    await operations.retry((await operations.find("shop.stall", "stalled")).id, DECISION)
    await reach(sidecar, "stall", "stalled", "succeeded")
    for order in shop.declared:
        await reach(sidecar, "refund", order, "succeeded")
    assert (await operations.find("shop.bulk", "split")).wait.kind == "pause"
    for pause in PAUSES:
        await operations.resume("provider:carrier", pause)
    split = await reach(sidecar, "bulk", "split", "succeeded")
    assert json.loads(split.result) == [LARGE, LARGE, PARCELS]
    return ["within", "stalled", "split", *shop.declared]


def news(receiver):
    """(event, action id), from single notices and from digests."""
    return {
        (it.get("event", event), it.get("action", it)["id"])
        for event, data in receiver.notices
        for it in data.get("actions", [data])
    }


async def finish_the_work(name, folder, *servers):
    with receiving() as up, receiving() as down:
        settings, shop = await restored(name, folder, *servers, up=up, down=down)
        async with running(settings.model_copy(update={"roles": ("consumer",)}), shop) as sidecar:
            records = await read_everything(sidecar, shop)

        async def is_over():
            return ("over", records["unknown"].id) in news(up)

        async with running(settings, shop) as sidecar:
            finished = await finish_what_is_new(sidecar, shop)
            finished += await finish_each_state(sidecar, records)
            await eventually(is_over)
    assert ("needed", records["unknown"].id) not in news(up)

    earlier = ["succeeded", "retired", "unpublished", "unverifiable", "budgeted", "aliased"]
    sent = [*finished, *earlier, "refunded", *PARCELS]
    assert Counter(order for _, order in shop.ledger) == Counter(sent)
    assert await receipts(settings) == sorted([*finished, "over", "unpublished", "unarrived"])


@pytest.mark.parametrize("name", ["sqlite", "sqlite-encrypted"])
async def test_sqlite(name, tmp_path):
    await finish_the_work(name, tmp_path)


@pytest.mark.parametrize("name", ON_SERVERS)
async def test_on_servers(name, tmp_path, kafka, own_redis):
    await finish_the_work(name, tmp_path, kafka, own_redis.url)


async def test_an_encrypted_store_needs_its_key(tmp_path):
    settings, shop = await restored("sqlite-encrypted", tmp_path)
    with pytest.raises(SetupError, match="is encrypted"):
        async with running(settings.model_copy(update={"data_key_file": None}), shop):
            pass
