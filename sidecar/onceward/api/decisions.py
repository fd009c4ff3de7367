"""The routes that no agent may call: decisions, outcomes and incidents (R14)."""

from starlette.responses import Response

from onceward.api.models import ApprovalAnswer, Grounds, Resolution
from onceward.api.routing import Call, route
from onceward.core.control import CallbackData, IncidentData
from onceward.core.rules.operator import COMMANDS, Answer, Resolve, Retry
from onceward.core.view import ActionView
from onceward.runtime.operations import callback_of, resolution


@route(
    "POST",
    "/v1/actions/{id}/approval",
    COMMANDS[Answer].permission,
    {200: ActionView},
    tenants=True,
)
async def answer_approval(call: Call, body: ApprovalAnswer) -> Response:
    """Approve or deny an action that awaits approval."""
    answer = Answer(body.decision == "approve", body.digest)
    return await call.decide(answer, body.reason, body.revision)


@route(
    "POST",
    "/v1/actions/{id}/resolution",
    COMMANDS[Resolve].permission,
    {200: ActionView},
    tenants=True,
)
async def resolve_action(call: Call, body: Resolution) -> Response:
    """Say what became of an open effect, after looking at the provider, or correct a result."""
    command = resolution(body.finding, body.result, body.send, body.step)
    return await call.decide(command, body.reason, body.revision)


@route(
    "POST", "/v1/actions/{id}/retry", COMMANDS[Retry].permission, {200: ActionView}, tenants=True
)
async def retry_action(call: Call, body: Grounds) -> Response:
    """Have a stalled action go on from its stored steps. One that is going on is left as it is."""
    return await call.decide(Retry(), body.reason, body.revision)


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


ROUTES = [answer_approval, resolve_action, retry_action, report_outcome, report_incident]
