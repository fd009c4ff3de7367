"""The stream of changes, as server-sent events."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import ExitStack

from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from onceward.api.feed import Entry, Feed, Reader, action_event
from onceward.api.models import Following
from onceward.api.routing import Call, route
from onceward.api.watch import EVERYTHING, Follower, Seen

MEDIA_TYPE = "text/event-stream"
_HEARTBEAT = b":\n\n"
_HEARTBEAT_S = 15
_SUBSCRIBE_S = 10
_HEADERS = {"content-type": MEDIA_TYPE, "cache-control": "no-store"}


@route("GET", "/v1/changes", "read", {200: MEDIA_TYPE}, tenants=True)
async def stream_changes(call: Call, query: Following) -> ASGIApp:
    """Follow the changes that the outbox announces, as server-sent events.

    An `action` event holds an action as it now is, so changes in quick succession can arrive as
    one. A `missed` event says that some were lost: read again whatever matters. Do the same after
    a broken connection, which is how a slow reader is dropped. Nothing is replayed; the outbox
    topic is the complete record.
    """
    watch = call.api.watch
    if query.type:
        call.caller.require_type(query.type)
    first = await call.with_undos(call.seen(await call.record(query.id))) if query.id else None

    def wants(entry: Entry) -> bool:
        type, caller = entry.handler_type, call.caller
        return (
            (not query.type or query.type in call.engine.key_rules.synonyms(entry.type))
            and caller.covers(type)
            and caller.has(type, entry.scope)
        )

    with ExitStack() as stack:
        follower = stack.enter_context(watch.seat())
        await watch.listening(_SUBSCRIBE_S)
        watch.follow(follower, query.id or EVERYTHING)
        until = asyncio.get_running_loop().time() + (math.inf if query.wait is None else query.wait)
        if first:
            events = _one_action(follower, until, first)
        else:
            reader = stack.enter_context(watch.feed.reader(wants, call.request.state.drop))
            events = _every_action(follower, until, watch.feed, reader)
        seat = stack.pop_all()

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with seat, call.hanging_up_closes(follower):
            await StreamingResponse(events, headers=_HEADERS).stream_response(send)

    return respond


async def _one_action(follower: Follower, until: float, last: Seen) -> AsyncIterator[bytes]:
    yield action_event(last.json)
    while not last.record.terminal and await _goes_on(follower, until):
        before, last = last, follower.newest(last)
        yield _HEARTBEAT if last is before else action_event(last.json)


async def _every_action(
    follower: Follower, until: float, feed: Feed, reader: Reader
) -> AsyncIterator[bytes]:
    """Heartbeats follow the clock alone, or they would tell of changes that are not wanted."""
    clock, beat_at = asyncio.get_running_loop().time, 0.0
    while True:
        if clock() >= beat_at:
            beat_at = clock() + _HEARTBEAT_S
            yield _HEARTBEAT
        if follower.closed or clock() >= until:
            return
        await follower.wait(min(until, beat_at))
        end = feed.end
        while not follower.closed and (chunk := feed.read(reader, end)):
            yield chunk


async def _goes_on(follower: Follower, until: float) -> bool:
    """Wait for a change or the next heartbeat, unless the stream is over."""
    now = asyncio.get_running_loop().time()
    if follower.closed or now >= until:
        return False
    await follower.wait(min(until, now + _HEARTBEAT_S))
    return True


ROUTES = [stream_changes]
