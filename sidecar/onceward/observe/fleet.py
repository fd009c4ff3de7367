"""Gauges of the whole namespace. One sidecar at a time reports them, so they can be summed."""

from collections import Counter

from prometheus_client.core import GaugeMetricFamily as Gauge

from onceward.core import indexes
from onceward.core.states import TRANSITIONS, State
from onceward.observe.instruments import Names
from onceward.runtime.engine import Engine
from onceward.runtime.operations import Operations

DUTY = "metrics"
LEASE_MS = 120_000
"""Renewed by each scrape, so it must outlast the scrape interval."""


async def read_fleet(engine: Engine, types: Names, providers: Names) -> list[Gauge]:
    store, operations, now_ms = engine.store, Operations(engine), engine.clock.now_ms()
    rules = [it.rule for it in await engine.key_rules.types()]
    cells = [(rule, state) for rule in rules for state in State]
    names = [indexes.by_state(state, rule.type) for rule, state in cells]
    *sizes, alarms = await store.count([*names, indexes.ALARMS])

    counts: Counter[tuple[str, ...]] = Counter()
    ages_ms: dict[tuple[str, ...], int] = {}
    for (rule, state), index, size in zip(cells, names, sizes, strict=True):
        labels = types[rule.type], rule.consequence, state.value
        counts[labels] += size
        if state in TRANSITIONS:
            oldest = await store.scan(index, limit=1) if size else []
            ages_ms[labels] = max([ages_ms.get(labels, 0), *(now_ms - it.score for it in oldest)])

    by_state = ["type", "consequence", "state"]
    actions = Gauge("onceward_actions", "Actions in the store.", labels=by_state)
    for values, count in counts.items():
        actions.add_metric(values, count)
    ages = Gauge(
        "onceward_oldest_action_age_seconds", "The longest stay in a state.", labels=by_state
    )
    for values, age_ms in ages_ms.items():
        ages.add_metric(values, age_ms / 1000)

    halts = await operations.halts()
    breakers = Gauge("onceward_breaker_open", "1 while sends are held back.", labels=["provider"])
    for provider in {providers[name] for name in halts.breakers}:
        breakers.add_metric([provider], 1)
    depth = await store.depth([rule.type for rule in rules if not rule.lane])
    incidents = sum(len(it.holds(now_ms)) for it in await operations.dependencies())
    return [
        actions,
        ages,
        breakers,
        Gauge("onceward_due_actions", "Actions that wait for a worker.", sum(depth.due.values())),
        Gauge("onceward_unacknowledged_alarms", "Actions with an alarm.", alarms),
        Gauge("onceward_open_incidents", "Incidents that are open.", incidents),
        Gauge("onceward_pauses", "Pauses that are in force.", len(halts.pauses)),
        Gauge("onceward_outbox_events", "Events not yet published.", depth.outbox),
        Gauge("onceward_outbox_age_seconds", "The oldest one's age.", depth.outbox_age_ms / 1000),
    ]
