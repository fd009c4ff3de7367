"""A stop reaches the action that it means, or is refused. It never silently stops nothing."""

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
