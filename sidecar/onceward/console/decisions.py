"""The forms that change something. Each becomes a `Decision`, as on the command line."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from starlette.responses import Response

from onceward.console.visit import Visit, whole_number
from onceward.core.identity import is_action_id
from onceward.core.record import Record
from onceward.core.rules.operator import (
    COMMANDS,
    Acknowledge,
    Answer,
    Cancel,
    Command,
    Finding,
    Override,
    Resolve,
    Retry,
    step_meant,
)
from onceward.core.states import State
from onceward.errors import BadInput, Unavailable, before_writing
from onceward.runtime import results
from onceward.runtime.operations import resolution
from onceward.runtime.paging import MAX_PAGE

_FOLLOW_S = (0.05, 0.1, 0.15, 0.3, 0.4, 0.5, 0.5)


def _resolution(visit: Visit, record: Record) -> Resolve:
    finding = next((it for it in get_args(Finding) if it == visit.typed("finding")), None)
    if finding is None:
        raise BadInput("invalid_payload", "choose what the provider shows")
    name, result = visit.form.get("step"), None
    if finding == "applied":
        assert visit.offers
        step = record.step(name) if name else step_meant(record, None)
        result = results.read_fields(visit.offers.result_outline(record, step), visit.form)
    send = whole_number(visit.typed("send"), "the send") if visit.typed("send") else None
    return resolution(finding, result, send, name)


_FORMS: dict[str, tuple[type[Command], Callable[[Visit, Record], Command]]] = {
    "resolve": (Resolve, _resolution),
    "retry": (Retry, lambda *_: Retry()),
    "approve": (Answer, lambda visit, _: Answer(True, visit.typed("digest"))),
    "deny": (Answer, lambda visit, _: Answer(False, visit.typed("digest"))),
    "cancel": (Cancel, lambda *_: Cancel()),
    "override": (Override, lambda visit, _: Override(tuple(visit.form.getlist("dependency")))),
    "acknowledge": (Acknowledge, lambda *_: Acknowledge()),
}


async def decide(visit: Visit) -> Response:
    verb = visit.request.path_params["verb"]
    if verb not in _FORMS:
        raise BadInput("not_found", f"the decisions are {', '.join(_FORMS)}")
    command, parse = _FORMS[verb]
    visit.caller.require(COMMANDS[command].permission)
    with before_writing():
        record = await visit.record(visit.request.path_params["id"])
    revision = whole_number(visit.typed("revision"), "the revision")
    decision = visit.decision(revision)
    record = await visit.backend.operations.decide(record.id, decision, parse(visit, record))
    await _follow(visit, record)
    return visit.done(seen=revision)


async def _follow(visit: Visit, record: Record) -> None:
    """Give a worker a moment, so that the next page usually shows what came of the decision."""
    with suppress(Unavailable, BadInput):
        for pause_s in _FOLLOW_S:
            if record.state not in (State.PENDING, State.RUNNING, State.RECONCILING):
                return
            await asyncio.sleep(pause_s)
            record = await visit.record(record.id)


async def recheck(visit: Visit) -> Response:
    return await _decide_ticked(visit, "action", Resolve("recheck"), "rechecking")


async def retry(visit: Visit) -> Response:
    return await _decide_ticked(visit, "stalled", Retry(), "retrying")


async def _decide_ticked(visit: Visit, field: str, command: Command, doing: str) -> Response:
    visit.caller.require(COMMANDS[type(command)].permission)
    chosen = [it.partition(":") for it in dict.fromkeys(visit.form.getlist(field))]
    if not 1 <= len(chosen) <= MAX_PAGE:
        state = "stalled" if isinstance(command, Retry) else "unknown"
        raise BadInput("invalid_payload", f"for {doing}, tick from 1 to {MAX_PAGE} {state} actions")
    decisions = {id: visit.decision(whole_number(it, "a revision")) for id, _, it in chosen}
    with before_writing():
        found = await visit.backend.engine.records([*filter(is_action_id, decisions)])
    records = [it for it in found if it and visit.search.sees(it)]
    if len(records) < len(decisions):
        raise BadInput("not_found", "some of these actions are not there; open the list again")
    errors = await visit.backend.operations.decide_each(decisions, command)
    outcomes = [(record, str(errors.get(record.id, ""))) for record in records]
    return visit.page("decided", outcomes=outcomes, doing=doing)
