"""Values as the console's pages spell and plot them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from time import gmtime, strftime
from typing import Any

import msgspec
from markupsafe import Markup

from onceward.audit.periods import DAY_MS, Period
from onceward.core.history import Entry
from onceward.core.indexes import is_partial
from onceward.core.ledger import UNREAD, Linked, lines_of, title_of
from onceward.core.record import Record, SendStatus, Step
from onceward.core.text import iso, printable, span
from onceward.core.view import belief_was_erased, tombstone_summary
from onceward.errors import BadInput

_MAX_INDENTED_BYTES = 4_000_000

ALARMS = {
    "duplicate": "The provider holds several objects under one key.",
    "contradiction": "Evidence contradicts what was recorded.",
    "lookup_lags": "Its lookup did not show this confirmed effect within settle.",
    "repair_failed": "This repair failed, so what waits for it stays held.",
    "compensation_failed": "This compensation failed, so an applied effect was not undone.",
}

SENDS = {
    SendStatus.IN_FLIGHT: "in flight",
    SendStatus.AMBIGUOUS: "no usable reply",
    SendStatus.LOST: "its worker was lost",
    SendStatus.ACCEPTED: "accepted, outcome to follow",
    SendStatus.APPLIED: "applied",
    SendStatus.REFUSED: "not applied",
    SendStatus.REJECTED: "rejected",
    SendStatus.ABSENT: "not found at the provider",
}

_TONES = {
    "good": ("succeeded", "applied", "approved", "released"),
    "bad": ("failed", "unverifiable", "alarm", "duplicate", "denied", "lease_lost"),
    "warn": ("unknown", "stalled", "open", "ambiguous"),
    "ask": ("awaiting_approval", "approval", "resolved", "retried", "acknowledged"),
    "held": ("quarantined", "held", "hold"),
    "busy": ("running", "reconciling", "intent"),
}
_STANDINGS = {
    "applied": "good",
    "undone": "plain",
    "open": "warn",
    "duplicate": "bad",
    "not_undone": "bad",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words}


def visible(value: Any) -> Any:
    """Applied to all that a template prints, before it is escaped."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value, keep="\t\n\r")


def tone(word: str) -> str:
    return _TONE_OF.get(word, "plain")


def entry_tone(entry: Entry) -> str:
    if entry.what == "verification":
        return "good" if entry.detail.get("passed") else "bad"
    if entry.what == "lookup":
        return "warn" if entry.detail.get("error") else "busy"
    return tone(entry.detail.get("outcome") or entry.what)


def words(name: str) -> str:
    return name.replace("_", " ")


def sentence(text: str) -> str:
    text = text.strip()
    # A first word such as `charge:` or `crm.sync` is a name, and keeps its case.
    opening = text[:1].upper() if text.partition(" ")[0].isalpha() else text[:1]
    return opening + text[1:] + ("" if text.endswith((".", "?", "…")) else ".")


def number(count: int) -> str:
    return f"{count:,}"


def moment(at_ms: int, layout: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return strftime(layout, gmtime(at_ms // 1000))


def clock(at_ms: int) -> str:
    return iso(at_ms)[11:-1]


def pretty(raw: bytes | None) -> str:
    """Indented if it is JSON. Numbers keep every digit, since nothing is parsed into values."""
    # Indenting can multiply the length by the depth, which the count of brackets bounds.
    if raw and len(raw) * (raw.count(b"[") + raw.count(b"{")) <= _MAX_INDENTED_BYTES:
        with suppress(msgspec.DecodeError, RecursionError):
            raw = msgspec.json.format(raw, indent=2)
    return text(raw)


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def details(entry: Entry) -> str:
    return pretty(msgspec.json.encode({"who": entry.who, "where": entry.where, **entry.detail}))


def truth(step: Step) -> str:
    """What the evidence says about one effect."""
    if step.matches > 1:
        return f"{step.provider} holds {step.matches} objects under its key."
    if step.matches:
        return f"{step.provider} applied it."
    if step.open:
        return f"Nothing shows yet whether {step.provider} applied it."
    if step.rejection is not None:
        return f"{step.provider} rejected it{': ' if step.rejection else '.'}{step.rejection}"
    return f"{step.provider} did not apply it."


def runs(history: Sequence[Entry], seen: int) -> list[tuple[list[Entry], bool]]:
    """Entries in a row that say the same, and whether they come after the first `seen`."""

    def saying(numbered: tuple[int, Entry]) -> tuple[object, ...]:
        at, entry = numbered
        # Each redelivery has its own event id and offset, which its opened entry still shows.
        about = entry.detail.get("answer") if entry.what == "delivered" else entry.detail
        return at >= seen, entry.what, entry.who, about

    return [
        ([entry for _, entry in run], bool(same[0]))
        for same, run in groupby(enumerate(history), saying)
    ]


def gist(record: Record) -> str:
    """One line on why an action stands where it does."""
    if record.alarms:
        return " ".join(ALARMS.get(alarm, alarm) for alarm in record.alarms)
    if record.tombstone:
        return tombstone_summary(record)
    if not record.terminal and (asked := [it for it in record.approvals if not it.by]):
        return asked[0].summary
    holds = record.quarantine.holds if record.quarantine else ()
    for hold in holds:
        if hold.owner:
            return f"{hold.dependency} waits for {hold.owner}: {hold.needs}"
    if record.erased:
        return "Its content was erased."
    return sentence(record.reason) if record.reason else ""


def label(record: Record, linked: Linked = UNREAD) -> str:
    return title_of(record, linked)


def effects(record: Record, linked: Linked) -> list[tuple[str, str]]:
    """Each line with its tone. The unusual come first, since a row shows only a few."""
    lines = sorted(lines_of(record, linked), key=lambda it: it.standing in ("applied", "undone"))
    return [(it.text, _STANDINGS[it.standing]) for it in lines]


FILTERS: list[Callable[..., object]] = [tone, entry_tone, words, sentence, number, span, moment]
FILTERS += [clock, iso, pretty, text, details, truth, label, gist, effects]
FILTERS += [belief_was_erased, is_partial]


_MINUTE_MS = 60_000
_MAX_DAYS = 92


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


def calendar_window(period: Period) -> Window:
    days, rest_ms = divmod(period.until_ms - period.since_ms, DAY_MS)
    if rest_ms or period.since_ms % DAY_MS or days > _MAX_DAYS:
        raise BadInput("refused", f"choose up to {_MAX_DAYS} whole days, or use onceward scorecard")
    if days == 1:
        return replace(WINDOWS["day"])  # A copy, so that the page does not mark the rolling day.
    return Window("Days", "day", days, DAY_MS, (days // 6 + 1) * DAY_MS, "%b %d")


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
