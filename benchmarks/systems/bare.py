"""The ceiling: an aiokafka loop that stores nothing, and tries again after an error."""

from contextlib import suppress

import uvloop

from benchmarks.systems import provider
from benchmarks.systems.common import TRIES, consume


async def perform(order: dict) -> dict | None:
    for _ in range(TRIES):
        with suppress(ConnectionError):
            return await provider.charge(order["order"])


if __name__ == "__main__":
    uvloop.run(consume(perform))
