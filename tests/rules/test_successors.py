"""A successor stops its predecessor first, and names it."""

import json

import pytest

from onceward.core.states import State
from onceward.runtime.admit import Conflict
from onceward.transport.message import Message
from tests.rules import test_pinned
from tests.rules.test_pinned import LATER, send

flags, fleet = test_pinned.flags, test_pinned.fleet

A, B, C = (f"6f1c0b52-77aa-4c1e-9d3b-0a5e4f7c2b1{n}" for n in range(3))


def message(order, **attributes):
    event = {"specversion": "1.0", "id": order, "source": "/t", "type": "t", "notbefore": LATER}
    return Message(
        "file", 0, 1, json.dumps(event | {"data": {"order": order}} | attributes).encode()
    )


@pytest.mark.parametrize("direction", [1, -1])
async def test_a_chain_in_one_batch_keeps_its_links(fleet, direction):
    sidecar = await fleet.deploy()
    chain = [message(A), message(B, supersedes=A), message(C, supersedes=B)]
    taken = await sidecar.node.intake.take(chain[::direction])
    a, b, c = await sidecar.engine.records([it.record.id for it in taken[::direction]])
    assert [it.state for it in (a, b, c)] == [State.SUPERSEDED, State.SUPERSEDED, State.PENDING]
    assert (b.links, c.links) == ((("supersedes", a.id),), (("supersedes", b.id),))


async def test_only_a_version_that_is_taken_supersedes(fleet):
    sidecar = await fleet.deploy()
    old = (await send(sidecar, A, notbefore=LATER)).record
    await send(sidecar, B, notbefore=LATER, actionversion="2")
    assert (await send(sidecar, B, supersedes=A, actionversion="1")).answer == "stale"
    with pytest.raises(Conflict):
        await send(sidecar, data={"order": B, "cents": 2}, supersedes=A, actionversion="2")
    assert (await sidecar.engine.record(old.id)).stop is None

    new = await send(sidecar, B, supersedes=A, actionversion="3", notbefore=LATER)
    assert (new.answer, new.record.links) == ("replaced", (("supersedes", old.id),))
    assert (await sidecar.engine.record(old.id)).state is State.SUPERSEDED


async def test_a_successor_is_not_leased_at_admission(fleet):
    sidecar = await fleet.deploy()
    assert (await send(sidecar, B, supersedes=A)).record.state is State.PENDING
