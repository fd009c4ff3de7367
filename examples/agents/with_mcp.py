"""An MCP client asks for one refund twice, and once more after its server has restarted."""

import asyncio
import sys

from local_shop import local_shop
from mcp import Client, StdioServerParameters


async def main(url: str) -> None:
    arguments = ["-m", "onceward", "mcp", "--url", url]
    server = StdioServerParameters(command=sys.executable, args=arguments)
    for calls in (["call-1", "call-2"], ["call-3"]):
        async with Client(server) as client:
            for call in calls:
                result = await client.call_tool("shop_refund", {"order": "A-1042", "cents": 1999})
                print(call, result.content[0].text)


with local_shop() as url:
    asyncio.run(main(url))
