"""The pages that only read."""

from functools import partial

from starlette.responses import Response

from onceward.app.letters import Described, letters_named
from onceward.audit.periods import Period
from onceward.audit.scorecard import scorecard, tables
from onceward.console import formats
from onceward.console.formats import runs
from onceward.console.visit import Visit
from onceward.core.history import history_of
from onceward.core.indexes import MARKS
from onceward.core.rules import approvals, operator, reconciliation
from onceward.core.states import TERMINAL, State
from onceward.core.text import iso
from onceward.core.view import explain
from onceward.errors import BadInput
from onceward.runtime.counts import TITLES, Counts, endings
from onceward.runtime.nearsearch import near
from onceward.runtime.paging import MAX_EXAMINED, Page
from onceward.runtime.search import Query

_HELD_SHOWN = 5
_OPEN_WITH_ACTIONS = 20
_CLOSED_SHOWN = 50


async def actions(visit: Visit) -> Response:
    search, asked = visit.search, visit.asked
    types = await search.types()
    show = partial(visit.page, "actions", types=types, states=list(State), marks=TITLES)
    try:
        query = _query(visit)
        page = await search.find(query, cursor=asked("cursor"), limit=visit.limit)
    except BadInput as refusal:
        return show(refusal, page=Page([]), total=None, near=None)
    only_one = len(page.records) == 1 and not page.cursor
    if only_one and list(visit.request.query_params) == ["q"] and asked("q"):
        return visit.redirect(f"/actions/{page.records[0].id}")
    if asked("cursor"):
        return show(page=await search.to_show(page), total=None, near=None)
    total = await search.counts(query) if page.cursor else Counts(types)
    if not page.cursor:
        total.add(page.records)
    missed = None if page.records or page.cursor or page.unreadable else await near(search, query)
    letters, letters_told = list[Described](), ""
    if missed and not (missed.filtered or visit.caller.limited):
        letters, letters_told = await letters_named(
            visit.backend, query.text or query.key or query.scope
        )
    return show(
        page=await search.to_show(Page(missed.records) if missed else page),
        total=total,
        coverage=search.coverage(query, total),
        near=missed,
        letters=letters,
        letters_told=letters_told,
    )


def _query(visit: Visit) -> Query:
    asked = visit.asked
    state = next((it for it in State if it == asked("state")), None)
    if asked("state") and state is None:
        raise BadInput("not_found", f"the states are {', '.join(State)}")
    only = next((it for it in MARKS if it == asked("only")), None)
    if asked("only") and only is None:
        raise BadInput("not_found", f"a list can keep to {', '.join(MARKS)}")
    return Query(
        text=asked("q"),
        key=asked("key"),
        scope=asked("scope"),
        correlation=asked("correlation"),
        held_on=asked("dependency"),
        type=asked("type"),
        state=state,
        only=only,
        period_ms=Period.read(asked("since"), asked("until")).edges_ms,
        oldest_first=asked("order") == "oldest",
    )


async def action(visit: Visit) -> Response:
    record = await visit.record(visit.request.path_params["id"])
    policy, step = visit.backend.engine.policy, record.open_step
    history = history_of(record)
    related = await visit.search.related(record)
    shown = await visit.search.to_show(Page([record, *[it.record for it in related]]))
    # After a decision, or one that was refused, the entries that its page lacked are marked.
    given = visit.typed("revision") or visit.asked("seen")
    seen = int(given) if given.isdecimal() and len(given) < 16 else len(history)
    return visit.page(
        "action",
        record=record,
        told=explain(record, policy),
        news=history[seen:],
        timeline=runs(history, seen),
        step=step,
        correctable=operator.correctable(record),
        quiet_ms=reconciliation.absence_is_proof_at(policy, step) if step else 0,
        approval=approvals.awaited(record) if record.state is State.AWAITING_APPROVAL else None,
        related=related,
        linked=shown.linked,
    )


async def incidents(visit: Visit) -> Response:
    visit.caller.require_every_type("an incident")
    dependencies = await visit.backend.operations.dependencies()
    sizes = await visit.search.held([it.name for it in dependencies])
    current, closed = [], []
    for dependency, size in zip(dependencies, sizes, strict=True):
        reports = sorted(dependency.incidents.values(), key=lambda it: it.at_ms)
        closed += [(dependency.name, it) for it in reports if not it.open]
        if (opened := [it for it in reports if it.open]) or size:
            current.append((dependency.name, opened, size))
    current.sort(key=lambda it: it[1][0].at_ms if it[1] else 0)
    closed.sort(key=lambda it: -it[1].at_ms)
    held = {
        name: await visit.search.to_show(
            await visit.search.find(Query(held_on=name, oldest_first=True), limit=_HELD_SHOWN)
        )
        for name, _, _ in current[:_OPEN_WITH_ACTIONS]
    }
    quarantined = (await visit.search.counts()).of(State.QUARANTINED)
    return visit.page(
        "incidents",
        current=current,
        held=held,
        closed=closed[:_CLOSED_SHOWN],
        quarantined=quarantined,
    )


async def overview(visit: Visit) -> Response:
    counts = await visit.search.counts()
    window = formats.WINDOWS.get(visit.asked("window"), formats.WINDOWS["day"])
    edges_ms, refusal = window.edges(visit.now_ms), None
    kept = {"since": iso(edges_ms[0]), "until": iso(edges_ms[-1])}
    if first := visit.asked("since") or visit.asked("until"):
        try:
            days = Period.read(first, visit.asked("until") or first)
            window = formats.calendar_window(days)
            edges_ms = window.edges(days.until_ms - 1)
            kept = {"since": iso(days.since_ms)[:10], "until": iso(days.until_ms - 1)[:10]}
        except BadInput as error:
            refusal = error
    period = Period(edges_ms[0], edges_ms[-1])
    engine = visit.backend.engine
    within = await visit.search.counts(Query(period_ms=period.edges_ms))
    only = None if within.read is None else list(within.read)
    card = await scorecard(engine, counts.types, period, limit=MAX_EXAMINED, only=only)
    ended = await endings(engine.store, within, edges_ms)
    others = {state.value: series for state, series in ended.items()}
    succeeded = {"succeeded": others.pop("succeeded")}
    return visit.page(
        "overview",
        refusal,
        period=period,
        card=card,
        tables=tables(card),
        counts=counts,
        unfinished={state: counts.of(state) for state in State if state not in TERMINAL},
        within=within,
        kept=kept,
        marks={mark: title for mark, title in TITLES.items() if within.of(mark=mark)},
        states=[state for state in State if within.of(state)],
        depth=None if visit.caller.scopes else await engine.store.depth([]),
        window=window,
        windows=formats.WINDOWS,
        succeeded=formats.stacked(succeeded, window, edges_ms),
        others=formats.stacked(others, window, edges_ms),
    )
