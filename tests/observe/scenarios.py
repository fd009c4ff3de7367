"""A sidecar on a clock that skips, with its metrics, and what happens to it in these tests."""

from contextlib import asynccontextmanager

from prometheus_client.parser import text_string_to_metric_families

from onceward.observe.metrics import Metrics
from onceward.testing import Sidecar
from tests.audit import bank


def samples(text):
    return [it for family in text_string_to_metric_families(text) for it in family.samples]


class Watched(Sidecar):
    @property
    def node(self):
        return self._host.node

    async def do(self, type, ref, attributes=None, **fields):
        payload = {"ref": ref, "customer": "carol", **fields}
        return await self.run(await self.submit(f"bank.{type}", payload, **attributes or {}))

    async def read(self):
        """A function from a metric's name and some labels to the sum of those series."""
        found = samples((await self.metrics.scrape()).decode())
        return lambda name, **labels: sum(
            it.value
            for it in found
            if it.name == f"onceward_{name}" and labels.items() <= it.labels.items()
        )


@asynccontextmanager
async def watched(*declared, blocked_after=60, **settings):
    bank.reset()
    async with Watched(*declared or [bank], **settings) as sidecar:
        sidecar.metrics = Metrics()
        sidecar.node.engine.observer.add(sidecar.metrics)
        sidecar.metrics.watch(sidecar.node, int, blocked_after)
        try:
            yield sidecar
        finally:
            await sidecar.metrics.close()
