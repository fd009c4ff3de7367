"""What came of the actions of a period, counted from their records and histories.

An action belongs to the period in which it ended or, while it is unfinished, last changed its
state. So periods add up, and the states' indexes find their actions. Nothing is counted as actions
run, and late evidence is in the next scorecard.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct, field

from onceward.audit.periods import FOREVER_MS, Period
from onceward.audit.stored import action_ids, in_pages, state_indexes
from onceward.core import indexes
from onceward.core.history import Entry, history_of
from onceward.core.identity import Kind
from onceward.core.indexes import group_of
from onceward.core.record import Record, Step
from onceward.core.states import TERMINAL, State
from onceward.core.text import iso
from onceward.runtime.engine import Engine
from onceward.runtime.paging import load_each
from onceward.store.protocol import Position

_KINDS: tuple[Kind, ...] = ("action", "compensation", "repair")
_SETTLED = {State.PENDING, State.STALLED, *TERMINAL}
_HOLD_ENDS = {"release_consumed", "replaced", *TERMINAL}


class Score(Struct):
    kind: Kind
    type: str = ""
    provider: str = ""
    consequence: str = ""
    intended: int = 0
    states: Counter[str] = field(default_factory=Counter)
    no_effect: int = 0
    one_effect: int = 0
    several_effects: int = 0
    in_doubt: int = 0
    """None is known to be applied, and one is open. With the three above, this makes `intended`."""
    effects: int = 0
    """The objects that the providers are known to hold."""
    duplicates: int = 0
    """Those of them that are not the first under their external key."""
    duplicates_per_million: float | None = None
    unknowns: int = 0
    settled_by: Counter[str] = field(default_factory=Counter)
    stalls: int = 0
    quarantines: int = 0
    quarantine_ms: int = 0
    overrides: int = 0
    prevented: Counter[str] = field(default_factory=Counter)
    """By the reasons of the metric `onceward_unsafe_sends_prevented_total`."""


class Scorecard(Struct):
    since: str | None
    until: str | None
    actions: Score
    undos: Score
    repairs: Score
    rows: list[Score]
    """An action that sent to two providers is in the row of each, and once in its total."""
    kept_since: str | None
    """Set if retention may have removed actions of the period: those that ended before this."""
    unread: int
    """Records of the period that are not counted, being damaged or past the limit."""


Section = tuple[str, list[tuple[Score, dict[str, str]]]]
"""The title of one kind of action, and its rows with their cells by column."""


async def size_of(engine: Engine, types: Sequence[str], period: Period) -> int:
    edges_ms = [period.since_ms, period.until_ms]
    return (await engine.store.histogram(state_indexes(types), edges_ms))[0]


async def scorecard(
    engine: Engine,
    types: Sequence[str],
    period: Period,
    *,
    limit: int = 0,
    only: Sequence[str] | None = None,
    done: Callable[[int], None] = lambda _records: None,
) -> Scorecard:
    """With `limit`, no more records are read: those with an alarm, and the newest of each state.

    With `only`, the actions with these ids are read, and no others.
    """
    await engine.pinned.refresh()
    now_ms = engine.clock.now_ms()
    usual = {it.rule.type: it.providers for it in await engine.key_rules.types()}
    totals = {kind: Score(kind) for kind in _KINDS}
    rows: dict[tuple[Kind, str, str, str], Score] = {}
    damaged: list[str] = []
    read = size = 0
    pages = action_ids(engine, types, period)
    if only is not None:
        pages = in_pages(list(only))
    elif limit:
        newest, size = await _newest(engine, types, period, limit)
        pages = in_pages(newest)
    async for ids in pages:
        async for record in load_each(engine.store, ids, damaged):
            if record.handler_type not in types or not period.holds(
                record.since_ms, record.since_ms
            ):
                continue
            read += 1
            if group_of(record) == "unproposed":
                continue
            steps: defaultdict[str, list[Step]] = defaultdict(list)
            for step in record.steps:
                steps[step.provider].append(step)
            named = usual.get(record.handler_type, [])
            own, consequence = {}, "high" if record.high_consequence else "low"
            for provider in list(steps) or (named if len(named) == 1 else [""]):
                name = record.kind, record.type, provider, consequence
                own[provider] = rows.get(name) or rows.setdefault(name, Score(*name))
                _count_effects(own[provider], record, steps[provider])
            _count_effects(totals[record.kind], record, record.steps)
            _count_history(record, history_of(record), own, now_ms)
        done(len(ids))
    unread = size - read if size > limit else len(damaged)
    for row in rows.values():
        _add_history(totals[row.kind], row)
    for it in (*totals.values(), *rows.values()):
        if it.intended and not unread:  # What was read is no fair sample.
            it.duplicates_per_million = round(1e6 * it.duplicates / it.intended, 1)
    kept_ms = engine.policy.remembers_from_ms(now_ms)
    return Scorecard(
        iso(period.since_ms) if period.since_ms else None,
        iso(period.until_ms) if period.until_ms < FOREVER_MS else None,
        totals["action"],
        totals["compensation"],
        totals["repair"],
        [rows[name] for name in sorted(rows)],
        iso(kept_ms) if period.since_ms < kept_ms else None,
        unread,
    )


async def _newest(
    engine: Engine, types: Sequence[str], period: Period, limit: int
) -> tuple[list[str], int]:
    """Ids, and how many the period has. Rare states come first, so that they are read whole."""
    store, names = engine.store, state_indexes(types)
    used = [name for name, size in zip(names, await store.count(names), strict=True) if size]
    edges_ms = [period.since_ms, period.until_ms]
    sizes = sorted([((await store.histogram([name], edges_ms))[0], name) for name in used])
    total, ids = sum(size for size, _ in sizes), set[str]()
    if total > limit:
        sizes.insert(0, ((await store.histogram([indexes.ALARMS], edges_ms))[0], indexes.ALARMS))
    end = Position(period.until_ms, "0" * 24)
    for at, (size, name) in enumerate(sizes):
        if share := min(size, (limit - len(ids)) // (len(sizes) - at)):
            ids.update(it.id for it in await store.scan(name, after=end, limit=share, reverse=True))
    return sorted(ids), total


def _count_effects(score: Score, record: Record, steps: Sequence[Step]) -> None:
    effects = sum([step.matches for step in steps])
    in_doubt = not effects and any(step.open for step in steps)
    score.intended += 1
    score.states[record.state.value] += 1
    score.no_effect += not (effects or in_doubt)
    score.one_effect += effects == 1
    score.several_effects += effects > 1
    score.in_doubt += in_doubt
    score.effects += effects
    score.duplicates += sum([step.matches - 1 for step in steps if step.matches])


def _count_history(
    record: Record, history: list[Entry], scores: dict[str, Score], now_ms: int
) -> None:
    """What happened counts for the provider of the step that was last heard of."""
    providers = {step.name: step.provider for step in record.steps}
    score = next(iter(scores.values()))
    evidence, held_ms, stopped, ended = "", 0, False, False
    for entry in history:
        what, detail = entry.what, entry.detail
        score = scores.get(providers.get(detail.get("step", ""), ""), score)
        if what == State.UNKNOWN:
            score.unknowns += not evidence  # After a recheck it is still the same one.
            score.prevented["unknown"] += not evidence
            evidence = "recheck"
        elif evidence and what in _SETTLED:
            score.settled_by[evidence] += 1
            evidence = ""
        elif evidence:
            evidence = _evidence(entry) or evidence

        if what == "held" and not held_ms:
            held_ms = entry.at_ms
            score.quarantines += 1
            score.prevented["quarantined"] += 1
        elif held_ms and what in _HOLD_ENDS:
            score.quarantine_ms += entry.at_ms - held_ms
            held_ms = 0

        score.stalls += what == State.STALLED
        score.overrides += what == "released" and bool(detail.get("waives"))
        stopped, ended = stopped or what == "stop", ended or what in TERMINAL
        if what == "delivered":
            score.prevented[f"{detail['answer']}_delivery"] += 1
        elif what == "stop":
            score.prevented[detail["asked"]] += 1
        elif what == "lookup" and detail.get("matches") and not ended:
            score.prevented["already_applied"] += 1
        elif what == "postponed" and detail["cause"] == "skew":
            score.prevented["clock_skew"] += 1
        elif what == "release_voided" and not stopped:
            score.prevented[what] += 1
    if held_ms:
        score.quarantine_ms += max(0, now_ms - held_ms)


def _evidence(entry: Entry) -> str:
    """What settled an unknown action, if it goes on or ends after this entry."""
    what, detail = entry.what, entry.detail
    if what == "resolved" and "matches" in detail:
        return "export"
    if what == "resolved":
        return {"applied": "operator", "not_applied": "operator"}.get(it := detail["finding"], it)
    return what if what in ("lookup", "poll", "callback", "reply", "stop") else ""


def _add_history(total: Score, row: Score) -> None:
    for name in ("unknowns", "settled_by", "stalls", "quarantines", "quarantine_ms", "overrides"):
        setattr(total, name, getattr(total, name) + getattr(row, name))
    total.prevented += row.prevented


def tables(card: Scorecard) -> list[list[Section]]:
    """A scorecard in words, for the command and the console. A total is a row with no type."""
    kinds = []
    for title, total in {
        "Actions": card.actions,
        "Undos": card.undos,
        "Repairs": card.repairs,
    }.items():
        if rows := [it for it in card.rows if it.kind == total.kind]:
            kinds.append((title, [*rows, total] if len(rows) > 1 else rows))
    return [
        [(title, [(it, cells(it)) for it in rows]) for title, rows in kinds]
        for cells in (_outcomes, _troubles)
        if kinds
    ]


def _outcomes(score: Score) -> dict[str, str]:
    ended = sum(score.states[state] for state in TERMINAL)
    succeeded, failed = score.states[State.SUCCEEDED], score.states[State.FAILED]
    return {
        "intended": f"{score.intended:,}",
        "succeeded": f"{succeeded:,}",
        "failed": f"{failed:,}",
        "other ending": f"{ended - succeeded - failed:,}",
        "unfinished": f"{score.intended - ended:,}",
        "no effect": f"{score.no_effect:,}",
        "one effect": f"{score.one_effect:,}",
        "several effects": f"{score.several_effects:,}",
        "in doubt": f"{score.in_doubt:,}",
    }


def _troubles(score: Score) -> dict[str, str]:
    rate, settled = score.duplicates_per_million, score.settled_by.most_common()
    return {
        "duplicates": f"{score.duplicates:,}",
        "per million": "-" if rate is None else f"{rate:,.1f}".removesuffix(".0"),
        "unknowns": f"{score.unknowns:,}",
        "settled by": ", ".join(f"{count:,} {name}" for name, count in settled) or "-",
        "stalls": f"{score.stalls:,}",
        "in quarantine": f"{score.quarantine_ms / 1000:,.1f} s" if score.quarantines else "-",
        "overrides": f"{score.overrides:,}",
        "sends prevented": f"{score.prevented.total():,}",
    }
