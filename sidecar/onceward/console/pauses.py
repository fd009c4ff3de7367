"""The page of pauses and breakers, and its forms."""

from starlette.responses import Response

from onceward.access import Denied
from onceward.console.visit import Visit, whole_number
from onceward.core import pauses
from onceward.core.breakers import Open
from onceward.errors import BadInput, before_writing
from onceward.runtime.operations import pause_targets


async def show(visit: Visit) -> Response:
    halts, types = await visit.halts(), await visit.search.types()
    known = await pause_targets(visit.backend.engine)
    return visit.page(
        "pauses",
        halts=halts,
        breakers=await visible_breakers(visit),
        types=types,
        known=known,
        liftable=[it for it in halts.pauses if _in_reach(visit, it)],
    )


async def visible_breakers(visit: Visit) -> list[Open]:
    found = [] if visit.caller.scopes else await visit.backend.operations.open_breakers()
    return [it for it in found if it.failed is None or visit.caller.covers(it.failed.handler_type)]


async def pause(visit: Visit) -> Response:
    visit.caller.require("operate")
    target = visit.typed("target")
    with before_writing():
        types = await visit.search.types()
    if target == "provider":
        if not 1 <= len(name := visit.typed("provider")) <= 200:
            raise BadInput("invalid_payload", "name the provider, in up to 200 characters")
        target = pauses.target(provider=name)
    elif target not in [pauses.target(type=it) for it in (None, *types)]:
        raise BadInput("invalid_payload", "choose what to pause")
    _require_reach(visit, target)
    decision = visit.decision(whole_number(visit.typed("revision"), "the revision"))
    await visit.backend.operations.pause(target, decision, force=bool(visit.typed("force")))
    return visit.done()


async def resume(visit: Visit) -> Response:
    visit.caller.require("operate")
    _require_reach(visit, target := visit.typed("paused"))
    revision = whole_number(visit.typed("revision"), "the revision")
    await visit.backend.operations.resume(target, visit.decision(revision))
    return visit.done()


def _in_reach(visit: Visit, target: str) -> bool:
    kind, _, name = target.partition(":")
    return visit.caller.covers(name) if kind == "type" else not visit.caller.limited


def _require_reach(visit: Visit, target: str) -> None:
    if not _in_reach(visit, target):
        raise Denied(403, f"{visit.caller.name} is limited to some types, and this pause is not")
