"""The page of budgets."""

from starlette.responses import Response

from onceward.console.pages import _limit
from onceward.console.visit import Visit


async def show(visit: Visit) -> Response:
    visit.caller.require_every_type("a budget")
    found = await visit.backend.engine.budgets.usage(visit.asked("name"), _limit(visit))
    return visit.page("budgets", budgets=found)
