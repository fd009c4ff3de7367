"""Prometheus metrics."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from onceward.core import breakers, indexes
from onceward.core.change import Change, due_at
from onceward.core.rules.samples import Lag
from onceward.core.states import TERMINAL, TRANSITIONS, State
from onceward.errors import Unavailable
from onceward.observe.counting import Counting, Instruments, Names
from onceward.observe.watchdog import Watchdog
from onceward.runtime.counts import from_indexes
from onceward.runtime.engine import Engine
from onceward.runtime.node import Node
from onceward.runtime.operations import Operations
from onceward.runtime.paging import load_each
from onceward.runtime.sampler import lags
from onceward.runtime.telemetry import Observer, log
from onceward.store.protocol import Position, Store, Verdict

DUTY = "metrics"
LEASE_MS = 120_000
"""Renewed by each scrape, so it must outlast the scrape interval."""


async def read_fleet(
    engine: Engine, types: Names, providers: Names, places: dict[str, Position]
) -> list[Gauge]:
    """`places` keeps, from one call to the next, how far the search for overdue actions has got."""
    store, operations, now_ms = engine.store, Operations(engine), engine.clock.now_ms()
    rules = [it.rule for it in await engine.key_rules.types()]
    cells = [(rule, state) for rule in rules for state in State]
    names = [indexes.by_state(state, rule.type) for rule, state in cells]
    *sizes, alarms = await store.count([*names, indexes.ALARMS])

    # An undo that succeeded is no success of its type. One that has stalled must still alert.
    ended = await from_indexes(store, [it.type for it in rules], list(TERMINAL), None)

    counts: Counter[tuple[str, ...]] = Counter()
    ages_ms: dict[tuple[str, ...], int] = {}
    overdue_ms = Counter[str]()
    for (rule, state), index, size in zip(cells, names, sizes, strict=True):
        labels = types[rule.type], rule.consequence, state.value
        counts[labels] += ended.cells["action", rule.type, state] if state in TERMINAL else size
        if state in TRANSITIONS:
            oldest = await store.scan(index, limit=1) if size else []
            ages_ms[labels] = max([ages_ms.get(labels, 0), *(now_ms - it.score for it in oldest)])
            if state is State.PENDING:
                is_old = any(it.score < now_ms - _OVERDUE_FROM_MS for it in oldest)
                wait_ms = await _overdue_ms(store, index, places, now_ms) if is_old else 0
                overdue_ms[labels[0]] = max(overdue_ms[labels[0]], wait_ms)

    by_state = ["type", "consequence", "state"]
    actions = Gauge("onceward_actions", "Actions in the store.", labels=by_state)
    for values, count in counts.items():
        actions.add_metric(values, count)
    ages = Gauge(
        "onceward_oldest_action_age_seconds", "The longest stay in a state.", labels=by_state
    )
    for values, age_ms in ages_ms.items():
        ages.add_metric(values, age_ms / 1000)
    overdue = Gauge("onceward_overdue_seconds", "The longest wait for a worker.", labels=["type"])
    for type, wait_ms in overdue_ms.items():
        overdue.add_metric([type], wait_ms / 1000)

    halts = await operations.halts()
    failing = Gauge("onceward_breaker_open", "1 while sends are held back.", labels=["provider"])
    for provider in {providers[name] for name in breakers.of_providers(halts, now_ms)}:
        failing.add_metric([provider], 1)
    scopes = Gauge(
        "onceward_scope_breakers_open", "Scopes that are held back.", labels=["provider"]
    )
    braked = Counter(providers[it.provider] for it in breakers.of_scopes(halts, now_ms).values())
    for provider, count in braked.items():
        scopes.add_metric([provider], count)
    depth = await store.depth([rule.type for rule in rules if not rule.lane])
    paused = sum(len(it.each) for it in halts.pauses.values())
    incidents = sum(len(it.holds(now_ms)) for it in await operations.dependencies())
    return [
        actions,
        ages,
        failing,
        scopes,
        overdue,
        *await _read_lags(engine, types, providers),
        await _read_budgets(engine, types),
        Gauge("onceward_due_actions", "Actions that wait for a worker.", sum(depth.due.values())),
        Gauge("onceward_unacknowledged_alarms", "Actions with an alarm.", alarms),
        Gauge("onceward_open_incidents", "Incidents that are open.", incidents),
        Gauge("onceward_pauses", "Pauses that are in force.", paused),
        Gauge("onceward_outbox_events", "Events not yet published.", depth.outbox),
        Gauge("onceward_outbox_age_seconds", "The oldest one's age.", depth.outbox_age_ms / 1000),
    ]


async def _overdue_ms(store: Store, index: str, places: dict[str, Position], now_ms: int) -> int:
    """Only its record shows an action in a lane that no worker serves, since lanes are data.

    Each call reads one page of the pending actions, and stays there while it has an overdue one.
    """
    page = await store.scan(index, after=places.get(index), limit=_PENDING_READ)
    old = [it for it in page if it.score < now_ms - _OVERDUE_FROM_MS]
    waits_ms = [
        now_ms - max(due_ms, it.since_ms)
        async for it in load_each(store, [at.id for at in old])
        if (due_ms := due_at(it)) is not None
    ]
    if (longest_ms := max([0, *waits_ms])) < _OVERDUE_FROM_MS:
        places.pop(index, None)
        if len(old) == _PENDING_READ:
            places[index] = old[-1]
    return longest_ms


async def _read_lags(engine: Engine, types: Names, providers: Names) -> list[Gauge]:
    """An effect that has several lanes is as slow as the slowest."""
    effects: defaultdict[tuple[str, ...], list[Lag]] = defaultdict(list)
    for lag in await lags(engine):
        effects[types[lag.type], providers[lag.provider], lag.effect].append(lag)
    gauge = partial(Gauge, labels=["type", "provider", "effect"])
    observed = gauge("onceward_lookup_lag_seconds", "How long confirmed effects took to show.")
    declared = gauge("onceward_lookup_settle_seconds", "The effect's declared settle.")
    lagging = gauge("onceward_lookup_lagging", "1 while the lookup breaks that bound.")
    for labels, lanes in effects.items():
        if measured := [it.observed_ms for it in lanes if it.observed_ms is not None]:
            observed.add_metric(labels, max(measured) / 1000)
        declared.add_metric(labels, min(it.declared_ms for it in lanes) / 1000)
        lagging.add_metric(labels, any(it.alarmed for it in lanes))
    return [observed, declared, lagging]


async def _read_budgets(engine: Engine, types: Names) -> Gauge:
    """Names hold customers, so the budgets of one type and window share a series."""
    fullest: dict[tuple[str, str], float] = {}
    windows = Names()
    for it in await engine.budgets.usage(limit=_BUDGETS_READ):
        labels = types[it.type], windows[f"{it.per:.12g}" if it.per else "none"]
        used = (float(it.spent) + float(it.reserved)) / (float(it.limit) or inf)
        fullest[labels] = max(fullest.get(labels, 0), used)
    text = "Of the fullest among the budgets that were used last."
    gauge = Gauge("onceward_budget_used_ratio", text, labels=["type", "per"])
    for labels, used in fullest.items():
        gauge.add_metric(labels, used)
    return gauge


_BUDGETS_READ = 200
_PENDING_READ = 50
_OVERDUE_FROM_MS = 600_000
_STORE_TIMEOUT_S = 5
_CONSTRAINTS = (Verdict.TERMINAL, Verdict.SECOND_RECEIPT, Verdict.SECOND_RELEASE)


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Metrics(Observer):
    def __init__(self) -> None:
        self._process = ProcessCollector(registry=None)
        self._it = Instruments()
        self._counting = Counting(self._it)
        self._node: Node | None = None
        self._lag: Callable[[], int] = int
        self._watchdog: Watchdog | None = None
        self._reports_fleet = False
        self._places: dict[str, Position] = {}
        self._scraping: asyncio.Task[bytes] | None = None
        for constraint in _CONSTRAINTS:
            self._it.refused_writes[constraint.value,] += 0

    def watch(self, node: Node, lag: Callable[[], int], blocked_after_s: float) -> None:
        """Begin with the gauges and the watchdog, once the node has started."""
        self._node, self._lag = node, lag
        self._watchdog = Watchdog(blocked_after_s, self._blocked)
        # Prometheus sees no increase in a series that is born at 1.
        for type, handler in node.catalog.handlers.items():
            labels = self._counting.types[type], handler._rule.consequence
            for state in TERMINAL:
                self._it.receipts[*labels, state.value] += 0
            for rare in (self._it.consumed_twice, self._it.overrides, self._it.false_quarantines):
                rare[labels] += 0
            for effects in node.catalog._effects[type].values():
                if effects[0]._budgets:
                    self._it.over_budget[labels] += 0
                provider = self._counting.providers[effects[0].provider]
                self._it.duplicates[*labels, provider] += 0
                self._it.unknowns[*labels, provider] += 0

    async def close(self) -> None:
        """Let another sidecar report the fleet's gauges at once."""
        node, self._node = self._node, None
        if self._watchdog:
            self._watchdog.stop()
        if node and self._reports_fleet:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(0.5):
                    await node.engine.store.lead(DUTY, node.options.instance, 0)

    def committed(self, change: Change) -> None:
        try:
            self._counting.count(change)
        except Exception:  # The change is durable, and those who wait for it must hear so.
            log.exception("a change could not be counted", action=change.id)

    def refused_write(self, action_id: str, constraint: str) -> None:
        self._it.refused_writes[constraint,] += 1

    def dead_letter(self, code: str, reason: str, via: str) -> None:
        self._it.dead_letters[code,] += 1

    def alarm(self, code: str, detail: str) -> None:
        self._it.alarms[code,] += 1

    async def scrape(self) -> bytes:
        """Scrapes that overlap share one reading, or a flood of them would block the loop."""
        if not self._scraping or self._scraping.done():
            self._scraping = asyncio.create_task(self._scrape())
        return await asyncio.shield(self._scraping)

    async def _scrape(self) -> bytes:
        """It answers while the store is down too, and then says so."""
        gauges = await self._gauges(self._node) if self._node else []
        return generate_latest(_Families([*self._process.collect(), *self._it.families(), *gauges]))

    async def _gauges(self, node: Node) -> list[Gauge]:
        engine, counting = node.engine, self._counting
        shared: list[Gauge] = []
        try:
            async with asyncio.timeout(_STORE_TIMEOUT_S):
                await engine.store.ping()
                me = node.options.instance
                self._reports_fleet = await engine.store.lead(DUTY, me, LEASE_MS)
                if self._reports_fleet:
                    shared = await read_fleet(
                        engine, counting.types, counting.providers, self._places
                    )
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
                    handler = repr(node.catalog.handler_of(node.engine.key_rules.synonyms(type)))
                    culprit = {"handler": handler, "type": type, "action": lease.id}
        self._it.blocked[self._counting.types[culprit.get("type", "")],] += 1
        log.warning(
            "the event loop is blocked",
            **culprit,
            calls=calls,
            remedy="await instead, or make the effect a plain `def`, which runs in a thread",
        )
