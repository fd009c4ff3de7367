"""A stop reaches the action that it means, or is refused. It never silently stops nothing."""

from contextlib import suppress

import pytest

from onceward.errors import BadInput
from onceward.runtime import retention
from onceward.testing import Sidecar
from onceward.transport.message import Event
from tests.rules.test_handlers import performing

LATER = "2099-01-01T00:00:00Z"


@pytest.mark.parametrize("spelling", ['["A","1"]', '["A", "1"]', '["A", 1]'])
async def test_supersedes_takes_a_key_of_several_fields_as_any_json(bank, spelling):
    async with Sidecar(performing(bank.effect("a"), key=("k", "n"))) as sidecar:
        old = await sidecar.submit("t", {"k": "A", "n": 1}, notbefore=LATER)
        await sidecar.submit("t", {"k": "A", "n": 2}, supersedes=spelling)
        assert (await sidecar.get(old)).state == "superseded"


@pytest.mark.parametrize("spelling", ["A", "A/1", '["A"]', '["A", 1, 2]'])
async def test_supersedes_that_cannot_be_a_key_is_refused(bank, spelling):
    async with Sidecar(performing(bank.effect("a"), key=("k", "n"))) as sidecar:
        with pytest.raises(BadInput, match="is a list: k, n"):
            await sidecar.submit("t", {"k": "A", "n": 2}, supersedes=spelling)


async def test_a_cancel_names_every_field_of_key_and_scope(bank):
    async with Sidecar(performing(bank.effect("a"), key=("k", "n"), scope=("s", "u"))) as sidecar:
        action = await sidecar.submit("t", {"k": "A", "n": 1, "s": "x", "u": "y"}, notbefore=LATER)
        cancel = sidecar._host.node.operations.cancel_by_name
        for key, scope in ((["A", 1, 2], ["x", "y"]), (["A", 1], "x")):
            with pytest.raises(BadInput, match="is a list"):
                await cancel("t", key, scope, "agent", "")
        await cancel("t", '["A", 1]', ["x", "y"], "agent", "")
        assert (await sidecar.get(action)).state == "canceled"


async def test_a_cancel_event_with_a_field_too_many_still_cancels(bank):
    async with Sidecar(performing(bank.effect("a"))) as sidecar:
        action = await sidecar.submit("t", {"k": "A"}, notbefore=LATER)
        data = {"type": "t", "key": "A", "by": "the planner"}
        await sidecar._host.node.controller.take(Event("1", "/a", "onceward.cancel", data), "test")
        assert (await sidecar.get(action)).state == "canceled"


async def test_a_cancel_that_is_older_than_retention_gives_no_false_receipt(bank):
    async with Sidecar(performing(bank.effect("a"), consequence="low"), retention=60) as sidecar:
        node = sidecar._host.node
        cancel = Event("1", "/a", "onceward.cancel", {"type": "t", "key": "A"})
        sent_ms = node.engine.clock.now_ms()
        await sidecar.run(await sidecar.submit("t", {"k": "A"}))
        await sidecar.advance(600)
        await retention.sweep(node.engine)
        with pytest.raises(BadInput, match="older than `retention`"):
            await node.controller.take(cancel, "test", sent_ms)
        assert [it["data"]["state"] for it in sidecar.events] == ["succeeded"]


async def test_a_higher_version_for_another_lane_is_a_conflict(bank):
    post = performing(bank.effect("a"), key="k", lane="account")
    async with Sidecar(post, lanes=["north"]) as sidecar:
        await sidecar.submit("t", {"k": 1, "account": "north"}, notbefore=LATER)
        with pytest.raises(BadInput, match="it differs in account"):
            await sidecar.submit("t", {"k": 1, "account": "south"}, actionversion=2)
        await sidecar.advance(60)
    assert bank.ledger == []


UNSET = ["0001-01-01T00:00:00Z", "1969-12-31T23:59:59.999Z", "1970-01-01T00:00:00-05:00"]


@pytest.mark.parametrize("attribute", ["time", "expirytime"])
@pytest.mark.parametrize("unset", UNSET)
async def test_an_unset_time_is_no_time(bank, attribute, unset):
    async with Sidecar(performing(bank.effect("a"), key="k", consequence="low")) as sidecar:
        assert (
            await sidecar.run(await sidecar.submit("t", {"k": 1}, **{attribute: unset}))
        ).state == "succeeded"


@pytest.mark.parametrize("ahead_s", [600, 5400, 10**9])
async def test_an_event_that_is_dated_ahead_never_runs_again(bank, ahead_s):
    note = performing(bank.effect("a"), key="k", consequence="low")
    async with Sidecar(note, retention=3600) as sidecar:
        node = sidecar._host.node
        event = Event("1", "/test", "t", {"k": 1}, node.engine.clock.now_ms() + ahead_s * 1000)
        for _ in range(30):
            with suppress(BadInput):
                id = (await node.admitter.admit(event, "test")).record.id
            await sidecar.advance(400)
            await retention.sweep(node.engine)
        (left,) = await node.engine.records([id])
    assert len(bank.ledger) == 1
    assert left is None if ahead_s < 3600 else left.tombstone


@pytest.mark.parametrize("name", ["not_before", "expiry-time", "action_scope"])
async def test_an_attribute_with_a_separator_in_its_name_is_refused(bank, name):
    async with Sidecar(performing(bank.effect("a"), key="k")) as sidecar:
        with pytest.raises(BadInput, match=f"'{name}' is spelled"):
            await sidecar.submit("t", {"k": 1}, **{name: LATER})
