"""The page of budgets: which are about to refuse an effect, and what holds their room."""

from decimal import Decimal

from starlette.responses import Response

from onceward.console.visit import PAGE, Visit, whole_number
from onceward.core.budgets import Usage, total
from onceward.runtime.paging import MAX_PAGE, load

_HOLDERS_SHOWN = 3


def shares(it: Usage) -> tuple[float, float]:
    """The percentages that are spent, and that are spent or reserved. They can pass 100."""
    limit, spent = Decimal(it.limit), Decimal(it.spent)
    if not limit:
        return 100, 100
    return float(100 * spent / limit), float(100 * total([spent, Decimal(it.reserved)]) / limit)


async def show(visit: Visit) -> Response:
    visit.caller.require_every_type("a budget")
    engine, name = visit.backend.engine, visit.asked("name")
    latest = await engine.budgets.usage(limit=MAX_PAGE)
    found = [it for it in latest if name.casefold() in it.name.casefold()]
    found.sort(key=lambda it: -shares(it)[1])
    if name:
        found = await engine.budgets.usage(name) + [it for it in found if it.name != name]
    start = whole_number(visit.asked("cursor") or "0", "the cursor")
    shown = found[start : start + PAGE]
    ids = [id for it in shown for id in it.reserved_by[:_HOLDERS_SHOWN]]
    return visit.page(
        "budgets",
        budgets=[(it, *shares(it)) for it in shown],
        used_up=sum(not Decimal(it.left) for it in found),
        holders={it.id: it for it in (await load(engine.store, ids)).records},
        holders_shown=_HOLDERS_SHOWN,
        cut_at=MAX_PAGE if len(latest) == MAX_PAGE else 0,
        cursor=start + PAGE if len(found) > start + PAGE else "",
    )
