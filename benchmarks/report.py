"""A run's figures as Markdown tables, and as a plot."""

from collections.abc import Iterable, Iterator
from statistics import median

from benchmarks.embedded import LIBRARIES, THREADS
from benchmarks.lineup import SYSTEMS

_PROVIDERS = {"instant": "Instant provider", "50ms": "50 ms provider", "http": "HTTP provider"}
_OURS = {"declared": "`@action` is", "onceward": "A handler is"}
_LATENCIES = {"unloaded": "unloaded", "half_load": "at half its throughput", "http": "over HTTP"}
_PHASES = {
    "intake": "Taking them in",
    "wait": "Waiting",
    "failing": "A verification that fails",
    "release": "Releasing and sending",
}


def tables(figures: dict) -> Iterator[str]:
    for provider, speeds in figures.get("throughput", {}).items():
        ours = [it for it in _OURS if it in speeds]
        head = [_PROVIDERS[provider], "Actions/s", "Range", "CPU µs", "Redis µs"]
        yield _table([*head, *map(_OURS.get, ours)], [_speed(it, speeds, ours) for it in speeds])
    if faults := figures.get("faults"):
        head = ["Lost replies and kill -9", "Actions", "Duplicates", "Losses", "False reports"]
        yield _table(head, [[SYSTEMS[name].label, *it.values()] for name, it in faults.items()])
    if latency := figures.get("latency"):
        yield _table(["Latency", "Median ms", "p99 ms", "Above the bare loop"], _latencies(latency))
    if embedded := figures.get("embedded"):
        head = ["With no server", "New call, ms", "Repeated call, ms"]
        rows = [
            [LIBRARIES[name], *(_figure(median(run[it] for run in runs)) for it in runs[0])]
            for name, runs in embedded.items()
        ]
        yield _table([*head, f"Calls/s, {THREADS} threads", "CPU µs"], rows)
    costs = {
        f"A {kind} delivery, in a backlog": it for kind, it in figures.get("duplicates", {}).items()
    }
    if alone := figures.get("alone"):
        costs["A new delivery, alone"] = [alone]
    if costs:
        rows = [[label, *_cpu(runs)] for label, runs in costs.items()]
        yield _table(["One delivery to a handler", "CPU µs", "Redis µs"], rows)
    if rows := list(_footprint(figures)):
        yield _table(["One sidecar", "Measured"], rows)
    if imports := figures.get("imports"):
        head = ["Keys imported", "Keys/s", "Bytes in Redis", "Peak MB", "With a hundredth"]
        yield _table(head, [[_figure(it) for it in imports.values()]])
    crowds = {kind: figures[kind] for kind in ("held", "paused") if kind in figures}
    for kind, crowd in crowds.items():
        head = [
            f"{crowd['actions']:,} {kind} actions",
            "Seconds",
            "CPU µs",
            "Redis µs",
            "Of a core",
        ]
        yield _table(head, [_phase(*it) for it in crowd["phases"].items()])
    if rows := list(_crowds(figures.get("crowding", {}) | crowds)):
        yield _table(["A crowd of actions", "Measured"], rows)
    yield "\n".join(f"{name}: {value}" for name, value in figures["setting"].items())


def _speed(name: str, speeds: dict, ours: list[str]) -> list[str]:
    runs = speeds[name]
    per_s = [it["per_s"] for it in runs]
    own_us, redis_us = _cpu(runs)
    on_redis = name != "bare" and not SYSTEMS[name].server
    return [
        SYSTEMS[name].label,
        _figure(median(per_s)),
        f"{_figure(min(per_s))} to {_figure(max(per_s))}",
        own_us,
        redis_us if on_redis else "",
        *("" if it == name else _ratio(speeds[it], runs) for it in ours),
    ]


def _latencies(latency: dict) -> Iterator[list[str]]:
    bare_ms = latency["bare"]["unloaded"]["median_ms"]
    for case, words in _LATENCIES.items():
        for name, cases in latency.items():
            if it := cases.get(case):
                compared = case == "unloaded" and name != "bare"
                above = _figure(it["median_ms"] - bare_ms) if compared else ""
                label = f"{SYSTEMS[name].label}, {words}"
                yield [label, _figure(it["median_ms"]), _figure(it["p99_ms"]), above]


def _footprint(figures: dict) -> Iterator[list[str]]:
    if idle := figures.get("idle"):
        yield ["Start to ready", f"{idle['ready_s']:.2f} s"]
        yield ["Memory, idle", f"{idle['idle_mb']:.1f} MB"]
        yield ["Memory, 1,000 effects in flight", f"{idle['in_flight_mb']:.1f} MB"]
        yield ["Idle CPU, of a core", f"{idle['core_share']:.2%}"]
        yield ["Idle Redis commands", f"{idle['commands_per_s']:.1f}/s"]
    if stored := figures.get("stored"):
        for kind, what in (("plain", "a finished action"), ("scoped", "one with a scope")):
            size = stored[kind]["action_bytes"] - stored[kind]["result_bytes"]
            yield [f"Redis for {what}, less its result", f"{size:.0f} bytes"]
        size = max(it["tombstone_bytes"] for it in stored.values())
        yield ["Redis for a tombstone", f"{size:.0f} bytes"]


def _phase(name: str, phase: dict) -> list[str]:
    share = (phase["cpu_us"] + phase["redis_cpu_us"]) * phase["count"] / 1e6 / phase["seconds"]
    each = ["", ""] if name == "wait" else _cpu([phase])
    return [_PHASES[name], _figure(phase["seconds"]), *each, _figure(share * 100) + "%"]


def _crowds(crowds: dict) -> Iterator[list[str]]:
    for kind, crowd in crowds.items():
        what = f"{crowd['actions']:,} {kind} actions"
        if runs := crowd.get("runs"):
            yield [f"Throughput beside {what}", _ratio(runs["crowded"], runs["new"])]
        if "phases" in crowd:
            yield [f"Writes of records while {what} wait", str(crowd["writes"])]
            yield [f"Redis for each of {what}", f"{crowd['bytes']:,.0f} bytes"]
            yield [f"The sidecar's peak memory with {what}", f"{crowd['peak_mb']:.0f} MB"]


def _ratio(runs: list[dict], others: list[dict]) -> str:
    """Of speeds: the median of the rounds' own ratios."""
    return _figure(median(a["per_s"] / b["per_s"] for a, b in zip(runs, others, strict=True))) + "x"


def _cpu(runs: list[dict]) -> list[str]:
    return [f"{median(it[whose] for it in runs):,.0f}" for whose in ("cpu_us", "redis_cpu_us")]


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _table(head: list[str], rows: Iterable[list]) -> str:
    cells = [[str(it) for it in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def plot(speeds: dict) -> str:
    """An SVG of each system's median speed and range, on one linear scale."""
    left, width, row = 215, 235, 24
    # An HTTP client's cost hides the differences, so that provider is drawn only if it is alone.
    speeds = {provider: it for provider, it in speeds.items() if provider != "http"} or speeds
    most = max(run["per_s"] for it in speeds.values() for runs in it.values() for run in runs)
    first = next(iter(speeds.values()))
    names = [name for name in first if all(name in it for it in speeds.values())]
    names.sort(key=lambda it: -median(run["per_s"] for run in first[it]))
    parts = []
    for line, name in enumerate(names):
        y, label = 44 + line * row, SYSTEMS[name].label.replace("`", "")
        parts.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{label}</text>')
        colour = "#1f6feb" if label.startswith("Onceward") else "#a8b1bb"
        for column, systems in enumerate(speeds.values()):
            x, per_s = left + column * (width + 60), [it["per_s"] for it in systems[name]]
            low, middle, high = (it(per_s) / most * width for it in (min, median, max))
            parts += [
                f'<rect x="{x}" y="{y - 8}" width="{middle:.1f}" height="16" fill="{colour}"/>',
                f'<path d="M{x + low:.1f} {y}H{x + high:.1f}" stroke="#222"/>',
                f'<text x="{x + high + 5:.1f}" y="{y + 4}">{median(per_s):,.0f}</text>',
            ]
    for column, provider in enumerate(speeds):
        x, title = left + column * (width + 60), f"{_PROVIDERS[provider]}, actions/s"
        parts.append(f'<text x="{x}" y="22" font-weight="bold">{title}</text>')
    size = f'width="{left + len(speeds) * (width + 60)}" height="{40 + len(names) * row}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
