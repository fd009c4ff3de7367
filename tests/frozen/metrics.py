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
        families = asyncio.run(_of_a_sidecar(folder))
    yield from (f"{it.name}{{{','.join(it._labelnames)}}} is a {it.type}" for it in families)
    for group in yaml.safe_load(RULES.read_text())["groups"]:
        yield from (f"rule {it.get('alert') or it['record']}" for it in group["rules"])


async def _of_a_sidecar(folder):
    """A scrape would leave out the labels of whatever has no sample yet."""
    sidecar = Sidecar(Settings(embedded=True, data_dir=folder), Catalog([shop.charge_order]))
    try:
        await sidecar.start()
        gauges = await sidecar.metrics._gauges(sidecar.node)
        return [*sidecar.metrics._it.families(), *gauges]
    finally:
        await sidecar.stop()
