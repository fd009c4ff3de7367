"""The metrics of a sidecar with their labels, and the alerts and ratios that are made of them."""

import asyncio
import tempfile
from pathlib import Path

import yaml

from onceward.app.sidecar import Sidecar
from onceward.plugins.catalog import Catalog
from onceward.settings.model import Settings
from tests.cli import shop

RULES = Path(__file__).parents[2] / "monitoring/alerts.yaml"


def metrics():
    with tempfile.TemporaryDirectory() as folder:
        instruments, gauges = asyncio.run(_of_a_sidecar(folder))
    for it in instruments:
        if getattr(it, "_name", "").startswith("onceward_"):
            yield f"{it._name}{{{','.join(it._labelnames)}}} is a {it._type}"
    yield from (f"{it.name}{{{','.join(it._labelnames)}}} is a gauge" for it in gauges)
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        yield from (f"rule {it.get('alert') or it['record']}" for it in group["rules"])


async def _of_a_sidecar(folder):
    """A scrape would leave out the labels of whatever has no sample yet."""
    sidecar = Sidecar(Settings(embedded=True, data_dir=folder), Catalog([shop.charge_order]))
    try:
        await sidecar.start()
        gauges = await sidecar.metrics._gauges(sidecar.node)
        return list(sidecar.metrics._registry._collector_to_names), gauges
    finally:
        await sidecar.stop()
