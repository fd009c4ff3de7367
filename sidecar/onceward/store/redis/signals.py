"""Subscribes to the signals that scripts publish."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from msgspec import DecodeError, msgpack

from onceward.errors import SetupError
from onceward.store.redis.connection import RedisError
from onceward.store.redis.link import Link
from onceward.store.redis.servers import Servers
from onceward.store.shared import Mailbox

QUIET_S = 15.0
"""After this much silence, the server is asked whether it is still there."""
RECONNECT_S = 0.25
MAX_RECONNECT_S = 2.0

_decode_names = msgpack.Decoder(list[str]).decode


class Subscription:
    """One channel's connection, which this process's listeners share while there are any.

    A Cluster passes every message to every node, so the node of any one slot will do.
    """

    def __init__(self, servers: Servers, channel: str, slot: int) -> None:
        self._servers = servers
        self._channel = channel
        self._slot = slot
        self._mailboxes: list[Mailbox] = []
        self._subscribed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def listen(self) -> AsyncIterator[list[str]]:
        mailbox = Mailbox()
        self._mailboxes.append(mailbox)
        self.start()
        try:
            await self._subscribed.wait()
            while True:
                yield await mailbox.take()
        finally:
            self._mailboxes.remove(mailbox)
            if not self._mailboxes:
                await self.close()

    def tell(self, names: list[str]) -> None:
        """Signal this process's listeners alone."""
        for mailbox in self._mailboxes:
            mailbox.tell(names)

    def start(self) -> None:
        if self._mailboxes and self._task is None and not self._servers.closed:
            self._task = asyncio.create_task(self._stay_subscribed(), name=self._channel)

    async def close(self) -> None:
        task, self._task = self._task, None
        self._subscribed.clear()
        if task is not None:
            task.cancel()
            await asyncio.wait([task])

    async def _stay_subscribed(self) -> None:
        servers = self._servers
        pause_s = RECONNECT_S
        while True:
            address = link = None
            try:
                async with asyncio.timeout(servers.timeout_s):
                    address = await servers.primary(self._slot)
                    link = await servers.dialer.dial(address)
                    await link.ask("SUBSCRIBE", self._channel)
                pause_s = RECONNECT_S
                for mailbox in self._mailboxes:
                    mailbox.tell_missed()
                self._subscribed.set()
                await self._pass_on(link)
            except (RedisError, OSError, SetupError):
                # The store's calls meet the same fault, and report it.
                self._subscribed.clear()
                await servers.distrust(address)
            finally:
                if link is not None:
                    await link.close()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, MAX_RECONNECT_S)

    async def _pass_on(self, link: Link) -> None:
        while True:
            try:
                async with asyncio.timeout(QUIET_S):
                    message = await link.read()
            except TimeoutError:
                async with asyncio.timeout(self._servers.timeout_s):
                    message = await link.ask("PING")
            if isinstance(message, RedisError):
                raise message
            if message[0] == b"message":
                with suppress(DecodeError):  # Anyone may publish on a channel.
                    self.tell(_decode_names(message[2]))
