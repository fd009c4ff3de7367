"""The pages that only read."""

from starlette.responses import Response

from onceward.audit.periods import Period
from onceward.audit.scorecard import scorecard, tables
from onceward.console import formats
from onceward.console.formats import runs
from onceward.console.visit import Visit, whole_number
from onceward.core.history import history_of
from onceward.core.rules import approvals, operator, reconciliation
from onceward.core.states import TERMINAL, State
from onceward.core.view import explain
from onceward.errors import BadInput
from onceward.runtime.paging import MAX_EXAMINED, Page
from onceward.runtime.search import Query

PAGE = 50
_HELD_SHOWN = 5
_OPEN_WITH_ACTIONS = 20
_CLOSED_SHOWN = 50


async def actions(visit: Visit) -> Response:
    page, refusal, asked = Page([]), None, visit.asked
    try:
        state = next((it for it in State if it == asked("state")), None)
        if asked("state") and state is None:
            raise BadInput("not_found", f"the states are {', '.join(State)}")
        query = Query(
            text=asked("q"),
            key=asked("key"),
            scope=asked("scope"),
            correlation=asked("correlation"),
            held_on=asked("dependency"),
            type=asked("type"),
            state=state,
            oldest_first=asked("order") == "oldest",
        )
        page = await visit.search.find(query, cursor=asked("cursor"), limit=_limit(visit))
    except BadInput as error:
        refusal = error
    only_one = len(page.records) == 1 and not page.cursor
    if only_one and list(visit.request.query_params) == ["q"] and asked("q"):
        return visit.redirect(f"/actions/{page.records[0].id}")
    types = await visit.search.types()
    return visit.page("actions", refusal, page=page, types=types, states=list(State))


async def action(visit: Visit, refusal: BadInput | None = None) -> Response:
    record = await visit.record(visit.request.path_params["id"])
    policy, step = visit.backend.engine.policy, record.open_step
    history = history_of(record)
    # After a decision, or one that was refused, the entries that its page lacked are marked.
    given = visit.typed("revision") or visit.asked("seen")
    seen = int(given) if given.isdecimal() and len(given) < 16 else len(history)
    return visit.page(
        "action",
        refusal,
        record=record,
        told=explain(record, policy),
        news=history[seen:],
        timeline=runs(history, seen),
        step=step,
        correctable=operator.correctable(record),
        quiet_ms=reconciliation.absence_is_proof_at(policy, step) if step else 0,
        approval=approvals.awaited(record) if record.state is State.AWAITING_APPROVAL else None,
        related=await visit.search.related(record),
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
        name: await visit.search.find(Query(held_on=name, oldest_first=True), limit=_HELD_SHOWN)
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
    if first := visit.asked("since") or visit.asked("until"):
        try:
            days = Period.read(first, visit.asked("until") or first)
            window = formats.calendar_window(days)
            edges_ms = window.edges(days.until_ms - 1)
        except BadInput as error:
            refusal = error
    period = Period(edges_ms[0], edges_ms[-1])
    engine, only = visit.backend.engine, None if counts.read is None else list(counts.read)
    card = await scorecard(engine, list(counts.by_type), period, limit=MAX_EXAMINED, only=only)
    endings = await visit.search.endings(counts, edges_ms)
    others = {state.value: series for state, series in endings.items()}
    succeeded = {"succeeded": others.pop("succeeded")}
    return visit.page(
        "overview",
        refusal,
        period=period,
        card=card,
        tables=tables(card),
        counts=counts,
        unfinished={state: counts.of(state) for state in State if state not in TERMINAL},
        states=[state for state in State if counts.of(state)],
        depth=None if visit.caller.scopes else await engine.store.depth([]),
        window=window,
        windows=formats.WINDOWS,
        succeeded=formats.stacked(succeeded, window, edges_ms),
        others=formats.stacked(others, window, edges_ms),
    )


def _limit(visit: Visit) -> int:
    return whole_number(visit.asked("limit") or str(PAGE), "limit")
