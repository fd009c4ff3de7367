"""Stalled actions by their cause, and the form that retries those of one cause."""

from itertools import islice

from msgspec.structs import replace
from starlette.responses import Response

from onceward.console.visit import PAGE, Visit, whole_number
from onceward.core.rules.operator import Retry
from onceward.errors import before_writing
from onceward.runtime.causes import causes
from onceward.runtime.paging import MAX_EXAMINED, Page, load

_EXAMPLES = 3


async def show(visit: Visit) -> Response:
    found, cut = await causes(visit.search, most=MAX_EXAMINED)
    start = whole_number(visit.asked("cursor") or "0", "the cursor")
    if chosen := visit.asked("cause"):
        shown = [it for it in found if it.id == chosen]
        ids = [id for it in shown for id in islice(it.actions, start, start + PAGE)]
        count = sum(len(it.actions) for it in shown)
    else:
        shown, count = found[start : start + PAGE], len(found)
        ids = [id for it in shown for id in islice(it.actions, _EXAMPLES)]
    records = (await load(visit.backend.engine.store, ids)).records
    cursor = str(start + PAGE) if count > start + PAGE else ""
    return visit.page(
        "stalled",
        causes=shown,
        examples=[] if chosen else records,
        page=await visit.search.to_show(Page(records if chosen else [], cursor)),
        cut_at=MAX_EXAMINED if cut else 0,
    )


async def retry(visit: Visit) -> Response:
    """Only what had stalled when the page was read, so a second tap retries nothing twice."""
    visit.caller.require("operate")
    until_ms, decision = whole_number(visit.typed("until"), "the time"), visit.decision()
    with before_writing():
        found, _ = await causes(visit.search, most=MAX_EXAMINED)
    decisions = {
        id: replace(decision, revision=it.revision)
        for cause in found
        if cause.id == visit.typed("cause")
        for id, it in cause.actions.items()
        if it.since_ms <= until_ms
    }
    await visit.backend.operations.decide_each(decisions, Retry())
    return visit.done(retried="yes")
