from contextlib import AsyncExitStack

import pytest

from onceward.runtime.engine import Engine
from tests.store.journal.worlds import POLICY, InMemory, OnServers, join


@pytest.fixture(params=[InMemory, pytest.param(OnServers, marks=pytest.mark.servers)])
async def world(request):
    world = request.param()
    await world.start(request)
    async with AsyncExitStack() as world.stack:
        world.inner_store, world.own_log = world.inner(), world.log()
        world.store = await join(world, world.inner_store, world.own_log)
        world.engine = Engine(world.store, POLICY)
        world.unjournaled = Engine(world.inner_store, POLICY)
        """As a process that dies between the store's answer and the journal's."""
        yield world
