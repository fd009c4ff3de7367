"""The routes that no agent may call: approvals, resolutions, outcomes and incidents (R14)."""

from starlette.responses import Response

from onceward.api.models import ApprovalAnswer, Resolution
from onceward.api.routing import Call, route
from onceward.core.control import CallbackData, IncidentData
from onceward.core.rules.operator import Decision
from onceward.core.view import ActionView
from onceward.runtime.operations import callback_of


@route("POST", "/v1/actions/{id}/approval", "approve", {200: ActionView})
async def answer_approval(call: Call, body: ApprovalAnswer) -> Response:
    """Approve or deny an action that awaits approval."""
    record = await call.record(call.request.path_params["id"])
    record = await call.operations.answer_approval(
        record.id,
        Decision(call.caller.name, body.reason),
        approve=body.decision == "approve",
        digest=body.digest,
    )
    return call.show(record)


@route("POST", "/v1/actions/{id}/resolution", "operate", {200: ActionView})
async def resolve_action(call: Call, body: Resolution) -> Response:
    """Say what became of an open effect, after looking at the provider."""
    record = await call.record(call.request.path_params["id"])
    decision = Decision(call.caller.name, body.reason, body.revision)
    record = await call.operations.resolve(
        record.id, decision, body.finding, result=body.result, send=body.send, step=body.step
    )
    return call.show(record)


@route("POST", "/v1/outcomes", "report", {204: None})
async def report_outcome(call: Call, body: CallbackData) -> Response:
    """Report the outcome of an effect. The credential's name must be the effect's provider."""
    name = call.caller.name
    await call.operations.report(callback_of(body), name, provider=name)
    return Response(status_code=204)


@route("POST", "/v1/incidents", "incident", {204: None})
async def report_incident(call: Call, body: IncidentData) -> Response:
    """Open, reopen or close an incident. It is in force on every shard when this answers."""
    call.caller.require_every_type("an incident")
    await call.operations.report_incident(body, call.caller.name)
    return Response(status_code=204)


ROUTES = [answer_approval, resolve_action, report_outcome, report_incident]
