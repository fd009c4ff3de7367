"""A damaged record does not stop the work that walks past it (R15)."""

import pytest

from onceward.audit.erasing import erase_scope
from onceward.core.change import Change
from onceward.runtime import retention
from onceward.store.records import write_of
from onceward.testing import Sidecar
from tests.rules.test_handlers import performing
from tests.rules.test_pinned import ANA, LATER


@pytest.fixture
async def shop(bank):
    """The sidecar, the damaged action's id, and an action that is walked after it."""
    async with Sidecar(performing(bank.effect("a"), scope="s"), retention=60) as sidecar:
        node = sidecar._host.node
        first = await sidecar.run(await sidecar.submit("t", {"k": "a", "s": "acme"}))
        await sidecar.submit("t", {"k": "b", "s": "acme"}, notbefore=LATER)
        later = await node.operations.cancel_by_name("t", "b", "acme", "agent", "")
        await sidecar.advance(1)
        record = await node.engine.record(first.id)
        write = write_of(Change(record.id, record, node.engine.clock.now_ms(), node.engine.policy))
        write.body = b"\xff"
        await node.engine.store.commit(0, [write])
        yield sidecar, first.id, later.id


async def test_retention_goes_on(shop):
    sidecar, _, later = shop
    engine = sidecar._host.node.engine
    await sidecar.advance(600)
    await retention.sweep(engine)
    assert (await engine.record(later)).tombstone


async def test_erasure_goes_on_and_names_it(shop):
    sidecar, damaged, _ = shop
    outcome = await erase_scope(sidecar._host.node.engine, b"secret", "acme", ANA)
    assert (outcome.erased, outcome.waiting) == (1, {damaged: "its record cannot be read"})
