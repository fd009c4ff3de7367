"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, generate_latest

from onceward.core.change import Change
from onceward.runtime.telemetry import Observer


class Metrics(Observer):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._receipts = Counter(
            "onceward_receipts", "Actions that ended.", ["type", "state"], registry=self._registry
        )

    def committed(self, change: Change) -> None:
        for record, alarm in change.announced:
            if record.terminal and not alarm:
                self._receipts.labels(record.type, record.state).inc()

    async def scrape(self) -> bytes:
        return generate_latest(self._registry)
