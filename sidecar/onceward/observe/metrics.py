"""Prometheus metrics."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from onceward.core.change import Change
from onceward.core.states import TERMINAL
from onceward.errors import Unavailable
from onceward.observe import fleet
from onceward.observe.counting import Counting
from onceward.observe.instruments import Instruments
from onceward.observe.watchdog import Watchdog
from onceward.runtime.node import Node
from onceward.runtime.telemetry import Observer, log
from onceward.store.protocol import Verdict

_STORE_TIMEOUT_S = 5
_CONSTRAINTS = (Verdict.TERMINAL, Verdict.SECOND_RECEIPT, Verdict.SECOND_RELEASE)

disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the series.


class _Gauges(Collector):
    def __init__(self, gauges: list[Gauge]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterable[Gauge]:
        return self._gauges


class Metrics(Observer):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._it = Instruments(self._registry)
        self._counting = Counting(self._it)
        self._node: Node | None = None
        self._lag: Callable[[], int] = int
        self._watchdog: Watchdog | None = None
        self._reports_fleet = False
        for constraint in _CONSTRAINTS:
            self._it.refused_writes[constraint.value,].inc(0)

    def watch(self, node: Node, lag: Callable[[], int], blocked_after_s: float) -> None:
        """Begin with the gauges and the watchdog, once the node has started."""
        self._node, self._lag = node, lag
        self._watchdog = Watchdog(blocked_after_s, self._blocked)
        # Prometheus sees no increase in a series that is born at 1.
        for type, handler in node.catalog.handlers.items():
            labels = self._counting.types[type], handler._rule.consequence
            for state in TERMINAL:
                self._it.receipts[*labels, state.value].inc(0)
            for rare in (self._it.consumed_twice, self._it.overrides, self._it.false_quarantines):
                rare[labels].inc(0)
            for effects in node.catalog._effects[type].values():
                provider = self._counting.providers[effects[0].provider]
                self._it.duplicates[*labels, provider].inc(0)
                self._it.unknowns[*labels, provider].inc(0)

    async def close(self) -> None:
        """Let another sidecar report the fleet's gauges at once."""
        node, self._node = self._node, None
        if self._watchdog:
            self._watchdog.stop()
        if node and self._reports_fleet:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(0.5):
                    await node.engine.store.lead(fleet.DUTY, node.options.instance, 0)

    def committed(self, change: Change) -> None:
        try:
            self._counting.count(change)
        except Exception:  # The change is durable, and those who wait for it must hear so.
            log.exception("a change could not be counted", action=change.id)

    def refused_write(self, action_id: str, constraint: str) -> None:
        self._it.refused_writes[constraint,].inc()

    def dead_letter(self, code: str, reason: str, via: str) -> None:
        self._it.dead_letters[code,].inc()

    def alarm(self, code: str, detail: str) -> None:
        self._it.alarms[code,].inc()

    async def scrape(self) -> bytes:
        """It answers while the store is down too, and then says so."""
        gauges = await self._gauges(self._node) if self._node else []
        return generate_latest(self._registry) + generate_latest(_Gauges(gauges))

    async def _gauges(self, node: Node) -> list[Gauge]:
        engine, counting = node.engine, self._counting
        shared: list[Gauge] = []
        try:
            async with asyncio.timeout(_STORE_TIMEOUT_S):
                await engine.store.ping()
                me = node.options.instance
                self._reports_fleet = await engine.store.lead(fleet.DUTY, me, fleet.LEASE_MS)
                if self._reports_fleet:
                    shared = await fleet.read_fleet(engine, counting.types, counting.providers)
            up = True
        except (Unavailable, TimeoutError):
            up = False
        skew_s, overloaded = engine.clock.skew_ms() / 1000, bool(node.backlog.overload)
        skewed = engine.clock.skew_ms() > engine.policy.max_skew_ms
        return [
            *shared,
            Gauge("onceward_store_up", "1 if the store answered for this scrape.", up),
            Gauge("onceward_clock_skew_seconds", "Between this pod and the store.", skew_s),
            Gauge("onceward_clock_skew_exceeded", "1 while that is more than max_skew.", skewed),
            Gauge("onceward_consumer_lag", "Events behind, on this pod's partitions.", self._lag()),
            Gauge("onceward_intake_paused", "1 while the backlog or outbox is full.", overloaded),
        ]

    def _blocked(self, task: "asyncio.Task[Any]", calls: list[str]) -> None:
        node, culprit = self._node, {}
        if node and node.worker:
            for lease, serving in node.worker.tasks.copy().items():
                if serving is task:
                    type = lease.lane.partition("/")[0]
                    handler = repr(node.catalog.handlers[type])
                    culprit = {"handler": handler, "type": type, "action": lease.id}
        self._it.blocked[self._counting.types[culprit.get("type", "")],].inc()
        log.warning(
            "the event loop is blocked",
            **culprit,
            calls=calls,
            remedy="await instead, or make the effect a plain `def`, which runs in a thread",
        )
