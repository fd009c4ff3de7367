"""The routes for agents: propose, read and cancel."""

import asyncio
from contextlib import nullcontext

import msgspec
from msgspec.structs import replace
from starlette.responses import Response

from onceward.access import Denied
from onceward.api.models import ByKey, Cancellation, ShortEvent, Types, TypeView, Waiting
from onceward.api.problems import Overloaded
from onceward.api.routing import (
    CORRELATION,
    Call,
    convert,
    media_type,
    parse,
    read_json_body,
    route,
)
from onceward.api.tools import definitions, payload_schema
from onceward.api.watch import Follower, Seen
from onceward.core import jsonvalue
from onceward.core.control import Cancel
from onceward.core.record import Record
from onceward.core.rules import operator
from onceward.core.states import State
from onceward.core.view import ActionView
from onceward.errors import Unavailable
from onceward.runtime.operations import as_name, as_named
from onceward.transport.cloudevents import complete, decode_http
from onceward.transport.message import Event

_BLOCKED = (State.UNKNOWN, State.STALLED, State.AWAITING_APPROVAL)


@route("POST", "/v1/actions", "propose", {200: ActionView, 202: ActionView}, tenants=True)
async def propose_action(call: Call, query: Waiting) -> Response:
    """Propose an action. It is safe to send again.

    The body is a short event, a CloudEvent in structured mode, or the payload of one in binary
    mode with its attributes in `ce-` headers. The answer is 202 once the action is durable, or
    with `wait` 200 as soon as it has ended. The header `Onceward-Answer` is `accepted`,
    `duplicate`, `replaced` or `stale`. An `onceward.cancel` event cancels an action by its type,
    key and scope, also one that has not arrived yet.
    """
    sidecar, event = call.api.sidecar, await _read_event(call)
    call.request.scope[CORRELATION] = event.attributes.get("correlationid", "")
    if event.type == "onceward.cancel":
        return await call.show(await _cancel_by_name(call, event), 202)
    if event.type.startswith("onceward."):
        raise Denied(403, "of the control events, an agent can send only onceward.cancel")
    call.caller.require_type(event.type)
    if sidecar.stopping:
        raise Unavailable("the sidecar is stopping")
    refusal = sidecar.node.backlog.refusal(event.type)
    if refusal and not await sidecar.node.admitter.knows(event):
        # The reason counts every tenant's actions.
        raise Overloaded("too much work waits" if call.caller.scopes else refusal)

    # The seat comes first, so that a 429 always means that nothing was admitted.
    with call.api.watch.seat() if query.wait else nullcontext() as follower:
        admitted = await sidecar.node.admitter.admit(event, "http", proposer=call.caller.name)
        record = as_named(admitted.record, event.type)
        seen = await _wait(call, follower, record, query) if follower else call.seen(record)
    response = await call.show(seen, 200 if query.wait and seen.record.terminal else 202)
    response.headers["location"] = f"/v1/actions/{record.id}"
    response.headers["onceward-answer"] = admitted.answer.value
    return response


@route("GET", "/v1/actions/{id}", "read", {200: ActionView}, tenants=True)
async def get_action(call: Call, query: Waiting) -> Response:
    """Read an action by its id, or wait for it."""
    return await _read(call, await call.record(call.request.path_params["id"]), query)


@route("GET", "/v1/actions", "read", {200: ActionView}, tenants=True)
async def find_action(call: Call, query: ByKey) -> Response:
    """Read an action by its type, key and scope, or wait for it."""
    key, scope = as_name(query.key), as_name(query.scope)
    record = await call.operations.find(query.type, key, scope, call.caller)
    return await _read(call, record, query)


@route("POST", "/v1/actions/{id}/cancel", "cancel", {200: ActionView}, tenants=True)
async def cancel_action(call: Call, body: Cancellation) -> Response:
    """Send nothing more for an action. What is already sent may still make it succeed."""
    if call.caller.may(operator.COMMANDS[operator.Cancel].permission):
        return await call.decide(operator.Cancel(), body.reason, body.revision)
    record = await call.record(call.request.path_params["id"])
    return await call.show(
        await call.operations.cancel_by_id(record.id, call.caller.name, body.reason)
    )


@route("GET", "/v1/types", "read", {200: Types}, tenants=True)
async def list_types(call: Call) -> Response:
    """The types that the caller may use, with the schemas of their payloads."""
    described = await call.engine.key_rules.types()
    namings = await call.engine.key_rules.namings()
    tools = definitions(call)
    types = [
        TypeView(
            type=it.rule.type,
            description=tools.get(it.rule.type, {}).get("description", it.description),
            schema=payload_schema(tools[it.rule.type]) if it.rule.type in tools else it.schema,
            key=list(it.rule.key),
            scope=list(it.rule.scope),
            scoped=bool(namings[it.rule.type].rule.scoped or call.caller.scopes),
            supplied_scope=[*call.caller.scope_fields(namings[it.rule.type]).values()],
            ordered=it.rule.ordered,
            consequence=it.rule.consequence,
        )
        for it in described
        if call.caller.covers(it.rule.type)
    ]
    return Response(msgspec.json.encode(Types(types, tools)), media_type="application/json")


async def _read_event(call: Call) -> Event:
    request = call.request
    body, headers = await read_json_body(request), request.headers.items()
    enveloped = media_type(request).startswith("application/cloudevents")
    if body and (enveloped or not any(name.startswith("ce-") for name, _ in headers)):
        given = parse(body, "not_cloudevent")
        if isinstance(given, dict) and "specversion" not in given and not enveloped:
            convert(given, ShortEvent)  # A misspelt `actionkey` must not pass as an extension.
            given = complete(given, f"/callers/{call.caller.name}")
        body = jsonvalue.dumps(given)
    return replace(decode_http(headers, body), reach=call.caller)


async def _cancel_by_name(call: Call, event: Event) -> Record:
    it = convert(event.data, Cancel, "data")
    return await call.operations.cancel_by_name(
        it.type, it.key, it.scope, call.caller.name, it.reason, event.time_ms, call.caller
    )


async def _read(call: Call, record: Record, query: Waiting) -> Response:
    seen = call.seen(record)
    if query.wait and not _is_answer(record, query):
        with call.api.watch.seat() as follower:
            seen = await _wait(call, follower, record, query)
    return await call.show(seen)


async def _wait(call: Call, follower: Follower, record: Record, query: Waiting) -> Seen:
    seen = call.seen(record)
    if _is_answer(record, query):
        return seen
    loop = asyncio.get_running_loop()
    until = loop.time() + query.wait
    call.api.watch.follow(follower, record.id)
    with call.hanging_up_closes(follower):
        while not (_is_answer(seen.record, query) or follower.closed):
            if loop.time() >= until:
                return call.seen(await _latest(call, seen.record))
            await follower.wait(until)
            seen = follower.newest(seen)
    return seen


async def _latest(call: Call, record: Record) -> Record:
    """Not every move is signalled. The action is durable, so an outage now is no error."""
    try:
        async with asyncio.timeout(1):
            return await call.engine.record(record.id)
    except (Unavailable, TimeoutError):
        return record


def _is_answer(record: Record, query: Waiting) -> bool:
    return record.terminal or (query.until == "blocked" and record.state in _BLOCKED)


ROUTES = [propose_action, find_action, get_action, cancel_action, list_types]
