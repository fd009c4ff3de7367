"""The page of lookups: how late each shows an effect, beside what its handler declares."""

from starlette.responses import Response

from onceward.console.visit import Visit
from onceward.core.rules.samples import Lag
from onceward.runtime.sampler import lags


async def visible(visit: Visit) -> list[Lag]:
    """A tenant sees none, since a lane or an alarm may be another's."""
    found = [] if visit.caller.scopes else await lags(visit.backend.engine)
    return [it for it in found if visit.caller.covers(it.type)]


async def show(visit: Visit) -> Response:
    def trouble(it: Lag) -> tuple[bool, float]:
        return bool(it.alarmed), (it.observed_ms or 0) / max(it.declared_ms, 1)

    return visit.page("lookups", lags=sorted(await visible(visit), key=trouble, reverse=True))
