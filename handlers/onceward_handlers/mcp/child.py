"""A server that runs as our child, and never outlives us.

The SDK's transport leaves a child running after `kill -9`, where it could carry out a call after
that call was written off. It also lets the child's log past the blanking of secrets.
"""

import asyncio
import json
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE
from typing import Any

import anyio
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from onceward_handlers.mcp.config import Server

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
_MAX_LOG_CHARS = 2000
_EXIT_S = 0.3
_GUARD = """
read _
kill -s TERM -- "-$0"
for _ in 1 2 3 4 5 6 7 8 9 10; do kill -s 0 -- "-$0" || exit; sleep 0.05; done
kill -s KILL -- "-$0"
"""
"""Ends a process group once its own input has a line or is closed, as it is at our death."""

log = logging.getLogger("onceward.mcp")


class Child:
    def __init__(self, name: str, server: Server) -> None:
        self._name, self._server = name, server
        self._last_output: deque[str] = deque(maxlen=5)
        self._output_ended = False
        lines = [line for it in server.env.values() for line in it.get_secret_value().splitlines()]
        self._secrets = sorted((it for it in lines if len(it) >= 6), key=len, reverse=True)

    @property
    def last_output(self) -> str:
        return " | ".join(self._last_output)

    @property
    def is_running(self) -> bool:
        return not self._output_ended and self._process.returncode is None

    async def kill(self) -> None:
        """With whatever it has started."""
        self._output_ended = True
        assert self._guard.stdin
        if not self._guard.stdin.is_closing():
            self._guard.stdin.write(b"\n")  # A process that was forked keeps the pipe open.
        self._guard.stdin.close()
        await self._guard.wait()

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[tuple[Any, Any]]:
        server, self._output_ended = self._server, False
        env = {name: it.get_secret_value() for name, it in server.env.items()}
        self._process = process = await asyncio.create_subprocess_exec(
            *map(os.path.expanduser, server.command or ()),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=get_default_environment() | env,
            cwd=server.cwd,
            start_new_session=True,
            limit=MAX_MESSAGE_BYTES,
        )
        assert process.stdin and process.stdout and process.stderr
        guard = ["/bin/sh", "-c", _GUARD, str(process.pid)]
        self._guard = await asyncio.create_subprocess_exec(
            *guard, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        stdin, stdout = process.stdin, process.stdout
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()

        async def receive(line: bytes) -> None:
            if message := _message_in(line):
                with suppress(anyio.BrokenResourceError):
                    await deliver.send(SessionMessage(message))
            else:  # Many servers print a banner.
                await self._log(line)

        async def read() -> None:
            with deliver:
                await _each_line(stdout, receive)
                self._output_ended = True

        async def write() -> None:
            with collect, suppress(OSError, RuntimeError):  # It has died, which `read` reports.
                async for it in collect:
                    text = it.message.model_dump_json(by_alias=True, exclude_unset=True)
                    stdin.write(text.encode() + b"\n")
                    await stdin.drain()

        tasks = [
            *map(asyncio.create_task, (read(), write(), _each_line(process.stderr, self._log)))
        ]
        try:
            with incoming, outgoing:
                yield incoming, outgoing
        finally:
            stdin.close()
            try:
                await asyncio.wait([tasks[0], tasks[2]], timeout=_EXIT_S)
            finally:
                for task in tasks:
                    task.cancel()
                await self.kill()

    async def _log(self, line: bytes) -> None:
        text = line.decode(errors="replace")
        for secret in self._secrets:  # The log may be that of an application, which blanks nothing.
            text = text.replace(secret, "***")
        if text := text.strip()[:_MAX_LOG_CHARS]:
            self._last_output.append(text)
            log.info("%s: %s", self._name, text)


def _message_in(line: bytes) -> types.JSONRPCMessage | None:
    """An answer that cannot be read becomes an error, so that its call does not wait for it."""
    with suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    with suppress(ValueError, RecursionError):
        match json.loads(line.decode(errors="replace")):
            case {"jsonrpc": "2.0", "id": id, **rest} if "method" not in rest:
                why = "the answer is not valid JSON-RPC in UTF-8, or holds half of a character"
                error = types.ErrorData(code=types.PARSE_ERROR, message=why)
                return types.JSONRPCError(jsonrpc="2.0", id=id, error=error)
    return None


async def _each_line(
    stream: asyncio.StreamReader, take: Callable[[bytes], Awaitable[None]]
) -> None:
    while not stream.at_eof():
        try:
            await take(await stream.readline())
        except ValueError:
            await take(b"(a line of more than %d bytes)" % MAX_MESSAGE_BYTES)
        except OSError:
            return
