"""A sidecar's types as the tools of an MCP server. Needs the extra `mcp`."""

import asyncio
import json
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any

import uvicorn
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from msgspec import Struct, to_builtins
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from onceward.app.serving import Limits, config_of
from onceward.client import flows, wording
from onceward.client.answers import ActionType, Refused
from onceward.client.clients import AsyncClient
from onceward.client.connection import Address, Options
from onceward.client.context import conversation
from onceward.client.toolbox import ActionTool, in_line, tools_for
from onceward.core import jsonvalue
from onceward.errors import OncewardError, SetupError, Unavailable

_INSTRUCTIONS = (
    "Each tool that changes something performs one business action at most once, however often it "
    "is called. Follow the `message` of its result. Never change an argument to get past a result "
    "that says to stop."
)
_RETRY_FOR_S = 10
"""With the default wait, this stays within the minute that MCP clients commonly allow."""
_SCOPE, _CORRELATION = "onceward/scope", "onceward/correlation"
"""In a call's `_meta`, which the client's application writes and its model cannot."""
_ARRIVALS = ""
"""The line of the calls whose tool is being looked up. No scope is empty."""


class _Offer(Struct):
    types: list[ActionType]
    tools: dict[str, dict[str, Any]] = {}
    """A wrapped server's own definitions. One that is no type only reads."""


def build_server(
    url: Address, only: Collection[str] | None, wait: float, hide_scope: bool = False
) -> Server[Any]:
    def options_of(context: ServerRequestContext[Any]) -> Options:
        # Over HTTP each caller brings its own token, or this would lend one to any process.
        own = Options() if context.request is None else Options(token=_token(context.request))
        return own | Options(retry_for=_RETRY_FOR_S)

    async def load(options: Options) -> dict[str, tuple[types.Tool, ActionTool | None]]:
        offer = flows.read(await _ask(url, options, flows.Request("GET", "/v1/types")), _Offer)
        reads = offer.tools.keys() - {it.type for it in offer.types}
        writes = None if only is None else [it for it in only if it not in reads]
        offered: list[tuple[types.Tool, ActionTool | None]] = [
            (_describe(it, offer.tools.get(it._type.type, {})), it)
            for it in tools_for(offer.types, writes, wait, url, options, hide_scope)
        ]
        for name in sorted(reads if only is None else reads & {*only}):
            offered.append((types.Tool.model_validate(_plain(offer.tools[name])), None))
        return {it[0].name: it for it in offered}

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        try:
            offered = await load(options_of(context))
        except OncewardError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        return types.ListToolsResult(tools=[it for it, _ in offered.values()])

    async def call_tool(
        context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        options, arguments = options_of(context), call.arguments or {}
        with ExitStack() as place:
            before = place.enter_context(in_line(_ARRIVALS))
            try:
                offered = await load(options)
            except OncewardError as error:  # An earlier call may have got in, so this advises too.
                return _result(wording.of_error(error))
            if call.name not in offered:
                raise MCPError(types.INVALID_PARAMS, f"there is no tool {call.name[:80]!r}")
            if tool := offered[call.name][1]:
                if before and tool.ordered:
                    await asyncio.wrap_future(before)
                place.close()  # The call takes its place in its scope's line before any other runs.
                return await _call(tool, arguments, dict(call.meta or {}))
        try:
            body = jsonvalue.dumps({"tool": call.name, "arguments": arguments})
            answer = await _ask(url, options, flows.Request("POST", "/v1/reads", body=body))
        except (OncewardError, ValueError) as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return types.CallToolResult.model_validate_json(answer)

    server: Server[Any] = Server(
        "onceward",
        version=version("onceward"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    server.middleware.clear()  # The SDK's tracing.
    return server


async def _call(tool: ActionTool, arguments: Any, meta: dict[str, Any]) -> types.CallToolResult:
    try:
        with conversation(scope=meta.get(_SCOPE), correlation=meta.get(_CORRELATION)):
            result = _result(await tool.call_async(arguments))
    except (SetupError, ValueError) as error:
        remedy = f"Over MCP, that is --hide-scope with {_SCOPE} in the call's _meta."
        raise MCPError(types.INVALID_PARAMS, f"{str(error).rstrip('.')}. {remedy}") from None
    if _CORRELATION in meta:
        result.meta = {_CORRELATION: meta[_CORRELATION]}
    return result


async def _ask(url: Address, options: Options, request: flows.Request) -> bytes:
    async with AsyncClient(url, **options) as client:
        return (await client._run(flows.ask(client._to, request))).body


def _token(request: Any) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return str(token) if scheme.lower() == "bearer" else ""


def _plain(definition: Any) -> Any:
    return json.loads(jsonvalue.dumps(definition))


def _result(outcome: wording.Outcome) -> types.CallToolResult:
    """A number that no float holds is a string, in the text too, so that it stays exact."""
    content = to_builtins(outcome.as_dict())
    return types.CallToolResult(
        content=[types.TextContent(text=jsonvalue.dumps(content).decode())],
        structured_content=content,
        is_error=outcome.state == "invalid",  # Clients answer an error with another try.
    )


def _describe(tool: ActionTool, own: dict[str, Any]) -> types.Tool:
    """Without a wrapped tool's output schema, since its result comes inside an outcome."""
    hints = own.get("annotations", {}) | {"idempotentHint": True, "readOnlyHint": False}
    schema = tool.schema
    if own and not tool._hidden:  # It stays as the server wrote it, but for what names the action.
        schema = own.get("inputSchema", schema)
        fields = schema.get("properties", {}) | tool._added
        schema = schema | {"properties": fields, "required": tool.schema["required"]}
    return types.Tool(
        name=own.get("name", tool.name),
        title=own.get("title"),
        description=tool.description,
        input_schema=_plain(schema),
        annotations=types.ToolAnnotations.model_validate(hints),
    )


async def serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


async def serve_http(server: Server[Any], url: Address, listener: socket.socket) -> None:
    """Streamable HTTP at /mcp, for no web page: neither an origin nor a foreign host passes."""
    hosts = ["127.0.0.1:*", "localhost:*"]
    app = server.streamable_http_app(
        stateless_http=True, transport_security=TransportSecuritySettings(allowed_hosts=hosts)
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await _refusal(url, Request(scope)) if scope["type"] == "http" else None
        await (refusal or app)(scope, receive, send)

    config = config_of(guarded, Limits(max_waiters=1000))
    config.lifespan = "on"
    await uvicorn.Server(config).serve([listener])


async def _refusal(url: Address, request: Request) -> ASGIApp | None:
    """The sidecar judges the token. If it is down, the tool's result says so."""
    options = Options(token=_token(request), retry_for=0)
    try:
        with suppress(Unavailable):
            await _ask(url, options, flows.Request("GET", "/v1/types"))
    except (Refused, SetupError) as error:  # The second is for a token that no header can hold.
        status = error.status if isinstance(error, Refused) else 401
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": -32001, "message": str(error)}}
        return JSONResponse(body, status, {"www-authenticate": 'Bearer realm="onceward"'})
    return None
