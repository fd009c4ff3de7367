"""The stream of changes, as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack

from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from onceward.api.models import Following
from onceward.api.routing import Call, route
from onceward.api.watch import EVERYTHING, Follower, is_newer
from onceward.core.record import Record

MEDIA_TYPE = "text/event-stream"
_HEARTBEAT_S = 15
_SUBSCRIBE_S = 10
_HEADERS = {"content-type": MEDIA_TYPE, "cache-control": "no-store"}


@route("GET", "/v1/changes", "read", {200: MEDIA_TYPE})
async def stream_changes(call: Call, query: Following) -> ASGIApp:
    """Follow the changes that the outbox announces, as server-sent events.

    An `action` event holds an action as it now is, so changes in quick succession can arrive as
    one. A `missed` event says that some were lost: read again whatever matters. Nothing is
    replayed; the outbox topic is the complete record.
    """
    watch = call.api.watch
    if query.type:
        call.caller.require_type(query.type)
    first = await call.record(query.id) if query.id else None
    with ExitStack() as stack:
        follower = stack.enter_context(watch.seat())
        await watch.listening(_SUBSCRIBE_S)
        watch.follow(follower, query.id or EVERYTHING)
        seat = stack.pop_all()

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with seat, call.hanging_up_closes(follower):
            events = _stream(call, query, follower, first)
            await StreamingResponse(events, headers=_HEADERS).stream_response(send)

    return respond


async def _stream(
    call: Call, query: Following, follower: Follower, last: Record | None
) -> AsyncIterator[bytes]:
    """`last` is what was last sent of the one action that is followed."""
    loop = asyncio.get_running_loop()
    until = float("inf") if query.wait is None else loop.time() + query.wait
    records = [last] if last else []
    while True:
        events = [
            # A stored result is compact JSON, so it holds no line break.
            b"event: action\ndata: %b\n\n" % call.json_of(record)
            for record in records
            if query.id or _is_wanted(call, query, record)
        ]
        if follower.missed:
            follower.missed = False
            events.insert(0, b"event: missed\ndata: {}\n\n")
        yield b"".join(events) or b":\n\n"
        if follower.closed or loop.time() >= until or (last and last.terminal):
            return
        records = await follower.take(min(until, loop.time() + _HEARTBEAT_S))
        if last:
            records = [record for record in records if is_newer(record, last)]
            last = records[-1] if records else last


def _is_wanted(call: Call, query: Following, record: Record) -> bool:
    return call.caller.covers(record.handler_type) and query.type in (None, record.type)


ROUTES = [stream_changes]
