"""A resource that dies is opened again, and nothing is sent on it meanwhile."""

import asyncio
from types import SimpleNamespace

import pytest

from onceward import action, resource
from onceward.client.inprocess import AsyncHttp
from onceward.embedded import Embedded
from onceward.testing import Sidecar


def shop(kind):
    """A provider behind one connection, on which every send is ambiguous once it has dropped."""
    world = SimpleNamespace(up=True, opened=[], closed=[], ledger=[])

    def connect():
        if not world.up:
            raise ConnectionError("refused")
        world.opened.append(made := SimpleNamespace(dropped=asyncio.Event()))
        return made

    def plain():
        yield (made := connect())
        world.closed.append(made)

    async def coroutine():
        yield (made := connect())
        world.closed.append(made)

    async def with_a_task():
        async def read():
            await made.dropped.wait()
            raise ConnectionError("reset")

        made = connect()
        try:
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(read())
                yield made
                reader.cancel()
        finally:
            world.closed.append(made)

    line = resource(locals()[kind])
    if kind != "with_a_task":
        line.alive(lambda client: not client.dropped.is_set())

    @action("shop.send", key="order", timeout=30, settle=0)
    async def send(order: str) -> None:
        if line().dropped.is_set():
            raise ConnectionError("broken pipe")
        world.ledger.append(order)

    @action("shop.other", key="order")
    async def other(order: str) -> None: ...

    return world, send, other


@pytest.mark.parametrize("kind", ["plain", "coroutine", "with_a_task"])
async def test_no_action_is_unknown_for_a_connection_that_had_dropped(kind):
    world, send, other = shop(kind)
    async with Sidecar(send, other, max_attempts=2) as sidecar:

        async def run(type, order):
            return await sidecar.run(await sidecar.submit(type, {"order": order}))

        world.opened[-1].dropped.set()
        assert (await run(send, "A")).attempts == 1
        world.up = False
        world.opened[-1].dropped.set()
        held = await run(send, "B")
        assert (held.state, held.effects[0]["state"]) == ("stalled", "not_applied")
        assert (await run(other, "C")).state == "succeeded"
        world.up = True
        assert (await sidecar.run(await sidecar.retry(held))).state == "succeeded"
    assert (world.ledger, len(world.opened), world.closed) == (["A", "B"], 3, world.opened)


async def test_readiness_names_a_resource_that_cannot_be_opened_again(tmp_path):
    world, send, _ = shop("coroutine")
    embedded = Embedded(send, data_dir=tmp_path, max_attempts=1)
    async with embedded as client:

        async def probe_after(order):
            await client.submit("shop.send", {"order": order}, wait=60, until="blocked")
            response = await AsyncHttp(embedded).request(method="GET", url="/readyz")
            return response.status_code, response.text

        world.up = False
        world.opened[-1].dropped.set()
        cause = "cannot open the resource coroutine: ConnectionError: refused"
        assert await probe_after("A") == (503, cause)
        world.up = True
        assert await probe_after("B") == (200, "ok")
