"""The first page: what needs a person."""

import asyncio

from starlette.responses import Response

from onceward.app.letters import describe
from onceward.console import lookups, pauses
from onceward.console.visit import PAGE, Visit
from onceward.errors import SetupError, Unavailable
from onceward.runtime.search import NEEDS
from onceward.transport.message import DeadLetter, is_full

_DEAD_WAIT_S = 3
_LETTERS_SHOWN = 5


async def show(visit: Visit) -> Response:
    need = next((it for it in NEEDS if it == visit.asked("need")), None)
    search = visit.search
    page = await search.needing_a_person(need, cursor=visit.asked("cursor"), limit=visit.limit)
    letters, dead_trouble = await _oldest_letters(visit)
    return visit.page(
        "inbox",
        need=need,
        page=await search.to_show(page),
        counts=await search.counts(),
        paused=() if visit.caller.scopes else (await visit.halts()).pauses,
        breakers=await pauses.visible_breakers(visit),
        lagging=[it for it in await lookups.visible(visit) if it.alarmed],
        letter_count=len(letters[:PAGE]),
        letters=await describe(visit.backend, letters[:_LETTERS_SHOWN]),
        more_letters=is_full(letters, PAGE + 1),
        dead_trouble=dead_trouble,
    )


async def _oldest_letters(visit: Visit) -> tuple[list[DeadLetter], str]:
    """An outage of Kafka must not keep an operator from the actions."""
    if visit.caller.limited:
        return [], ""
    try:
        async with asyncio.timeout(_DEAD_WAIT_S):
            return await visit.backend.dead.page(limit=PAGE + 1), ""
    except (Unavailable, SetupError, TimeoutError) as error:
        return [], str(error) or f"no answer came in {_DEAD_WAIT_S} seconds"
