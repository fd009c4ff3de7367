"""A successor stops its predecessor first, and names it."""

import json

import pytest

from onceward.core.states import State
from onceward.runtime import retention
from onceward.runtime.admit import Conflict
from onceward.testing import Sidecar
from onceward.transport.message import Message
from tests.rules import test_pinned
from tests.rules.bank import lost
from tests.rules.test_handlers import performing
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


@pytest.mark.parametrize("gap", ["retention has passed", "the first stop is not stored yet"])
async def test_the_end_of_a_chain_waits_for_an_open_effect_at_its_start(bank, gap):
    charge = performing(bank.effect("a", lost(), lookup=False), key="k")
    async with Sidecar(charge, retention=60) as sidecar:
        engine = sidecar._host.node.engine
        a = await sidecar.run(await sidecar.submit("t", {"k": "a"}))
        if gap == "retention has passed":
            b = await sidecar.submit("t", {"k": "b"}, supersedes="a")
        else:
            b = await sidecar.submit("t", {"k": "b"}, notbefore=LATER)
            await engine.submit(b.id, lambda change: change.link("supersedes", a.id))
        c = await sidecar.submit("t", {"k": "c"}, supersedes="b")

        async def much_later():
            for _ in range(2):
                await sidecar.advance(600)
                await retention.sweep(engine)
            return await sidecar.get(c)

        assert (a.state, (await much_later()).state, len(bank.ledger)) == ("unknown", "pending", 1)
        await sidecar.resolve(a, "applied", {})
        assert ((await much_later()).state, len(bank.ledger)) == ("succeeded", 2)
        assert (await engine.record(b.id)).tombstone


async def test_a_long_chain_waits_too(bank):
    async with Sidecar(performing(bank.effect("a", lost(), lookup=False), key="k")) as sidecar:
        await sidecar.run(await sidecar.submit("t", {"k": "0"}))
        for n in range(1, 130):
            last = await sidecar.submit("t", {"k": str(n)}, supersedes=str(n - 1))
        await sidecar.advance(60)
        assert ((await sidecar.get(last)).state, len(bank.ledger)) == ("pending", 1)
