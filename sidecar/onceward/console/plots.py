"""The geometry of the overview's plots, in percent, so that the browser scales them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onceward.console.formats import moment

_MINUTE_MS = 60_000


@dataclass(frozen=True)
class Window:
    title: str
    each: str
    bars: int
    bar_ms: int
    label_ms: int
    layout: str = "%H:%M"

    def edges(self, now_ms: int) -> list[int]:
        end_ms = (now_ms // self.bar_ms + 1) * self.bar_ms
        return list(range(end_ms - self.bars * self.bar_ms, end_ms + 1, self.bar_ms))


WINDOWS = {
    "hour": Window("Hour", "minute", 60, _MINUTE_MS, 15 * _MINUTE_MS),
    "day": Window("Day", "half hour", 48, 30 * _MINUTE_MS, 360 * _MINUTE_MS),
    "week": Window("Week", "4 hours", 42, 240 * _MINUTE_MS, 1440 * _MINUTE_MS, "%a"),
}


@dataclass(frozen=True)
class Bar:
    series: str
    title: str
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    top: int
    labels: list[tuple[float, str]]
    totals: dict[str, int]


def stacked(series: Mapping[str, Sequence[int]], window: Window, edges_ms: Sequence[int]) -> Plot:
    top = _round_up(max(map(sum, zip(*series.values(), strict=True))))
    slot, bars, labels = 100 / window.bars, [], []
    for at, start_ms in enumerate(edges_ms[:-1]):
        y = 100.0
        for name, counts in series.items():
            if counts[at]:
                height = max(100 * counts[at] / top, 1)  # One among a million is still seen.
                y -= height
                title = f"{counts[at]:,} {name} from {moment(start_ms, '%a %H:%M UTC')}"
                bars.append(Bar(name, title, (at + 0.12) * slot, y, slot * 0.76, height))
        if start_ms % window.label_ms == 0:
            labels.append((at * slot, moment(start_ms, window.layout)))
    return Plot(bars, top, labels, {name: sum(counts) for name, counts in series.items()})


def _round_up(highest: int) -> int:
    """An even round number, so that the middle line is a whole one too."""
    unit: int = 10 ** (len(str(highest)) - 1)
    return next(unit * step for step in (2, 4, 6, 8, 10) if unit * step >= highest)
