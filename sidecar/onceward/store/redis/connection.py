"""One connection to Redis: hiredis writes commands and reads replies, on an asyncio stream.

The store must do its own routing and retries (see `servers.py`), so it has no use for a full
client. Importing redis-py would take a tenth of a sidecar's memory.
"""

import asyncio
import socket
from collections.abc import Sequence
from ssl import SSLContext
from typing import Any

import hiredis

Command = Sequence[bytes | str | int]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_READ_BYTES = 64 * 1024
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
"""So that a firewall or a load balancer does not forget an idle connection."""


class RedisError(Exception):
    """The server cannot be used for now."""


class AuthenticationError(RedisError):
    """It wants another login."""


class ResponseError(RedisError):
    """It refused one command. The text starts with its code, such as NOSCRIPT."""


def error_code(reply: object) -> str:
    """Empty for anything but a `ResponseError`."""
    return str(reply).partition(" ")[0] if isinstance(reply, ResponseError) else ""


def _error_of(text: str) -> RedisError:
    if text.startswith(("WRONGPASS", "NOAUTH", "ERR invalid password", "ERR AUTH <password>")):
        return AuthenticationError(text)
    if text.startswith(("LOADING", "ERR max number of clients", "ERR problem with LDAP")):
        return RedisError(text)
    return ResponseError(text)


async def connect(host: str, port: int, tls: SSLContext | None) -> Streams:
    try:
        reader, writer = await asyncio.open_connection(host, port, ssl=tls)
    except (OSError, UnicodeError) as error:
        why = str(error) or "it hung up"
        raise ConnectionError(f"cannot connect to {host}:{port}: {why}") from None
    if not writer.is_closing() and (sock := writer.get_extra_info("socket")):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return reader, writer


class Connection:
    """It has no deadlines and never reconnects. Close it if a reply may still be due."""

    def __init__(self, streams: Streams) -> None:
        self._reader, self._writer = streams
        self._replies = hiredis.Reader(RedisError, _error_of)

    async def send(self, *commands: Command) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection was closed")
        packed = [hiredis.pack_command(tuple(it)) for it in commands]  # type: ignore[arg-type]
        self._writer.write(b"".join(packed))
        await self._writer.drain()

    async def read(self) -> Any:
        """The next reply. A `ResponseError` is returned, so that later replies are still read."""
        while (reply := self._replies.gets()) is False:
            if not (data := await self._reader.read(_READ_BYTES)):
                raise ConnectionResetError("the server closed the connection")
            self._replies.feed(data)
        if isinstance(reply, RedisError) and not isinstance(reply, ResponseError):
            raise reply
        return reply

    async def ask(self, *command: bytes | str | int) -> Any:
        await self.send(command)
        if isinstance(reply := await self.read(), ResponseError):
            raise reply
        return reply

    async def close(self) -> None:
        self._writer.close()
