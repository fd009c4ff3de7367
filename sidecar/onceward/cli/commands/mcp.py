import asyncio
from importlib.util import find_spec

import click

from onceward.client.connection import DEFAULT_URL, Connection
from onceward.client.toolbox import DEFAULT_WAIT_S
from onceward.errors import missing_extra


@click.command("mcp")
@click.option("--url", help=f"The sidecar. [default: $ONCEWARD_URL or {DEFAULT_URL}]")
@click.option("--type", "types", multiple=True, help="Offer only this type. Can be repeated.")
@click.option(
    "--wait",
    type=click.IntRange(0, 3600),
    default=round(DEFAULT_WAIT_S),
    show_default=True,
    help="Seconds that a tool call waits for its action's ending.",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="Serve streamable HTTP at http://127.0.0.1:PORT/mcp instead of stdio.",
)
def command(url: str | None, types: tuple[str, ...], wait: int, port: int | None) -> None:
    """Offer a running sidecar's handlers as MCP tools.

    Over stdio the credential is $ONCEWARD_TOKEN or $ONCEWARD_TOKEN_FILE. Over HTTP each caller
    sends its own bearer token.
    """
    if find_spec("mcp") is None:
        raise missing_extra("mcp", "onceward mcp")
    from onceward.app.serving import listen
    from onceward.client.mcp import build_server, serve_http, serve_stdio

    server = build_server(Connection(url, {}).url, types or None, wait)
    if port is None:
        asyncio.run(serve_stdio(server))
        return
    asyncio.run(serve_http(server, listen(("127.0.0.1", port), "--port")))
