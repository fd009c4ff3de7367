"""One session with a server: its tools, and calls that are each made once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from onceward import NotApplied
from onceward_handlers.common.outcomes import USUAL, Ambiguous
from onceward_handlers.common.web import MAX_PAGES, NEVER_SENT, client_for, excerpt
from onceward_handlers.mcp.child import Child, log
from onceward_handlers.mcp.config import Remote, Server

Json = dict[str, Any]

_LIST_WITHIN_S = 8
"""Less than a resource has for saying that it is alive."""
_CONNECT_S = 5
_client = partial(Client, cache=None, validate_tool_results=False)
_MADE_UP_OVER_HTTP = (
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.INTERNAL_ERROR,
    types.CONNECTION_CLOSED,
)
"""The SDK reports an answer that it cannot use with these or `PARSE_ERROR`, as a server would."""


class Unreachable(Exception):
    """No session could be begun."""


class _RefusedUnread(httpx2.RequestError):
    """The server refused a request before it read the message."""


class Link:
    def __init__(self, name: str, server: Server, tools: dict[str, Json]) -> None:
        """`tools` is kept up to date with the server's definitions, by name."""
        self.name = name
        self.tools = tools
        self.unavailable = ""
        """Why nothing may be sent at present."""
        self._server = server
        self._child = Child(name, server) if server.command else None
        self._client: Client | None = None
        self._calls = self._overdue = 0

    @asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(self._server.start_timeout):
                    self._client = await self._connect(stack)
                    await self._list_tools()
                    begun = stack.pop_all()
        except Exception as error:
            self._client, cause = None, _cause(error)
            if self._child and self._child.last_output:
                cause += f"; it said: {self._child.last_output}"
            raise Unreachable(f"no session with the MCP server {self.name}: {cause}") from None
        async with begun:
            yield
            has_died = self._child and not self._child.is_running
        if has_died and self._child and (said := self._child.last_output):
            log.warning("the MCP server %s has ended; it said: %s", self.name, said)

    async def _connect(self, stack: AsyncExitStack) -> Client:
        if self._child:
            try:  # The handshake first, since the newer greeting can crash an older server.
                client = _client(self._child.transport(), mode="legacy")
                return await stack.enter_async_context(client)
            except* ConnectionClosedError:
                raise
            except* MCPError:
                pass
            return await stack.enter_async_context(_client(self._child.transport()))
        server = self._server
        assert isinstance(server, Remote)
        http = await stack.enter_async_context(client_for(server, _CONNECT_S))
        http.headers.update(server.auth.as_headers() if server.auth else {})
        http.event_hooks["response"].append(_note_refusal)
        transport = streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=server.max_response_bytes,
            keep_open_on_network_error=True,
        )
        return await stack.enter_async_context(_client(transport))

    async def is_alive(self) -> bool:
        """It is asked before each call, so a call finds a live server and its present tools."""
        if not self._client or (self._child and not self._child.is_running):
            return False
        try:
            async with asyncio.timeout(_LIST_WITHIN_S):
                await self._list_tools()
        except Exception as error:
            self.unavailable = (
                f"the MCP server {self.name} does not list its tools: {_cause(error)}"
            )
            # One that takes calls in turn is silent while it works, and must be left to finish.
            return self._calls > 0 and not isinstance(error, SessionNotFoundError)
        self.unavailable = ""
        return True

    async def _list_tools(self) -> None:
        assert self._client
        tools: dict[str, Json] = {}
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools |= {it.name: as_json(it) for it in page.tools}
            if not (cursor := page.next_cursor):
                self.tools.clear()
                self.tools.update(tools)
                return
        raise ValueError(f"its tools fill more than {MAX_PAGES} pages")

    def schema(self, tool: str) -> Json:
        """Raises `NotApplied` unless the tool can be called now."""
        if self.unavailable or self._overdue:
            raise NotApplied(self.unavailable or f"the MCP server {self.name} is late with a call")
        if tool not in self.tools:
            raise NotApplied(f"the MCP server {self.name} has no tool {tool}")
        return dict(self.tools[tool]["inputSchema"])

    async def call(self, tool: str, arguments: Json) -> Json:
        """An error that only the server can have sent comes back as a result with `isError`."""
        self.schema(tool)
        assert self._client
        session = self._client.session
        self._calls += 1
        try:
            # Not `Client.call_tool`, which calls again after some answers.
            result = await session.call_tool(tool, arguments)
        except SessionNotFoundError:
            raise NotApplied(f"the session with {self.name} had expired") from None
        except ConnectionClosedError as error:
            cause = error.__cause__
            # The SDK resumes a broken answer with a GET, whose failure proves nothing.
            if isinstance(cause, (*NEVER_SENT, _RefusedUnread)) and cause.request.method == "POST":
                raise NotApplied(f"the call did not reach {self.name}: {_cause(error)}") from None
            raise ConnectionError(f"{self.name} gave no answer: {_cause(error)}") from None
        except MCPError as error:
            text = f"MCP error {error.code}: {error.message}"
            made_up = error.code in _MADE_UP_OVER_HTTP and not self._child
            if made_up or error.code == types.PARSE_ERROR:
                raise Ambiguous(excerpt(text)) from None
            return {"content": [{"type": "text", "text": text}], "isError": True}
        finally:
            self._calls -= 1
        try:  # This may list the tools, and a refusal of that request says nothing of the call.
            if not result.is_error:
                await session.validate_tool_result(tool, result)
        except MCPError as error:
            raise Ambiguous(f"the answer could not be checked: {_cause(error)}") from None
        return as_json(result)

    async def write(self, tool: str, arguments: Json, timeout: float) -> Json:
        """As `call`, for a caller that is cancelled after `timeout`.

        A server is free to carry on with a call that is cancelled. So the call gets as long again,
        and then a child is killed. It is a task of the effect, so `settle` counts from its end.
        """

        async def call_to_its_end() -> Json:
            call = asyncio.create_task(self.call(tool, arguments))
            if not (await asyncio.wait([call], timeout=timeout))[0]:
                self._overdue += bool(self._child)  # Its death would leave more calls in doubt.
                await asyncio.wait([call], timeout=timeout)
                if self._child and not call.done():
                    await self._child.kill()
                self._overdue -= bool(self._child)
                call.cancel()
            return await call

        task = asyncio.create_task(call_to_its_end())
        # Not `shield`, which logs a traceback for an error that comes after the caller has left.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.wait([task])
        return task.result()


def as_json(model: types.Tool | types.CallToolResult) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _note_refusal(response: httpx2.Response) -> None:
    """The SDK does not tell the status of an answer."""
    if USUAL.get(response.status_code) == "not_applied":
        raise _RefusedUnread(f"HTTP {response.status_code}", request=response.request)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, MCPError) and isinstance(error.__cause__, (*NEVER_SENT, _RefusedUnread)):
        error = error.__cause__
    return (error.message if isinstance(error, MCPError) else str(error)) or type(error).__name__
