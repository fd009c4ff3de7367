"""Finds the primary that holds a slot, keeps checked connections to it, and hears its signals.

redis-py's Sentinel and Cluster clients retry and change connections unseen. A script and its
WAITAOF must share one connection to a server whose identity is known, so routing is done here.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress

import structlog
from msgspec import DecodeError, msgpack

from onceward.errors import SetupError
from onceward.settings.redis import RedisSettings
from onceward.store.redis.connection import AuthenticationError, RedisError
from onceward.store.redis.link import (
    Address,
    Dialer,
    Durability,
    Link,
    check_server,
    failover_error,
    refused_login,
)
from onceward.store.redis.outbox import Marks
from onceward.store.shared import Mailbox

SLOTS = 16384
MAX_LINKS = 16
"""To one server. Further calls wait their turn."""
RECHECK_S = 60.0
"""How long a server's settings are trusted, since CONFIG SET can change them."""

_Route = tuple[int, int, Address]


class Servers:
    def __init__(
        self, settings: RedisSettings, durability: Durability, has_key: bool, moving: bool
    ) -> None:
        self.dialer = Dialer(settings)
        self.timeout_s = settings.redis_timeout
        self.cluster = self.dialer.url.cluster
        """Certain once a route has been found."""
        self.durability = durability
        self.has_key, self.moving = has_key, moving
        self.marks: Marks | None = None
        self._seeds = list(self.dialer.url.seeds)
        self._routes: list[_Route] = []
        self._finding = asyncio.Lock()
        self._failing: set[Address] = set()
        self._idle: defaultdict[Address, list[Link]] = defaultdict(list)
        self._turns: defaultdict[Address, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_LINKS)
        )
        self._warned: set[str] = set()
        self.closed = False
        if self.dialer.url.service and durability == "fsync":
            raise failover_error("Redis under Sentinel")

    def __str__(self) -> str:
        return ",".join(map(str, self.dialer.url.seeds))

    async def primary(self, slot: int) -> Address:
        if address := self._route(slot):
            return address
        async with self._finding:
            while (address := self._route(slot)) is None:
                self._routes = await self._find_routes(slot)
        return address

    def _route(self, slot: int) -> Address | None:
        return next((to for first, last, to in self._routes if first <= slot <= last), None)

    async def distrust(self, address: Address | None) -> None:
        """After a failure, find this server's slots anew and drop its idle links.

        Calls to other servers go on meanwhile.
        """
        if address is None:
            return
        others = [route for route in self._routes if route[2] != address]
        if address in self._failing and others != self._routes:
            # It was named again, and failed again. That seed may have missed a failover.
            self._seeds.append(self._seeds.pop(0))
        self._routes = others
        self._failing.add(address)
        for link in self._idle.pop(address, ()):
            await link.close()

    def forget_routes(self) -> None:
        """Ask anew who the primaries are. One that was deposed may still answer."""
        self._routes = []

    async def borrow(self, address: Address) -> Link:
        """A checked link for one caller, who must `give_back` or `discard` it."""
        await self._turns[address].acquire()
        link = None
        try:
            idle = self._idle[address]
            link = idle.pop() if idle else await self.dialer.dial(address)
            now = asyncio.get_running_loop().time()
            if now - link.checked_at > RECHECK_S:
                await check_server(link, self.durability, self.warn_once)
                link.checked_at = now
        except BaseException:
            if link is None:
                self._turns[address].release()
            else:
                await self.discard(link)
            raise
        return link

    async def give_back(self, link: Link) -> None:
        self._turns[link.address].release()
        self._failing.discard(link.address)
        if self.closed:
            await link.close()
        else:
            self._idle[link.address].append(link)

    async def discard(self, link: Link) -> None:
        """Close a link on which a reply may still be due."""
        self._turns[link.address].release()
        await link.close()

    async def close(self) -> None:
        self.closed = True
        while self._idle:
            for link in self._idle.popitem()[1]:
                await link.close()

    def warn_once(self, advice: str) -> None:
        if advice not in self._warned:
            self._warned.add(advice)
            structlog.get_logger().warning(advice, redis=str(self))

    async def _find_routes(self, slot: int) -> list[_Route]:
        """From the first seed that knows who serves this slot."""
        failure: Exception = ConnectionError()
        for seed in list(self._seeds):
            # Go to the back first, so that a seed that hangs is not the first one asked next time.
            self._seeds.sort(key=seed.__eq__)
            try:
                async with asyncio.timeout(self.timeout_s / min(2 * len(self._seeds), 8)):
                    routes = await self._ask_seed(seed, slot)
            except (RedisError, OSError, SetupError) as error:
                if not isinstance(failure, SetupError):
                    failure = error
            else:
                self._seeds.sort(key=seed.__ne__)
                return routes
        raise failure

    async def _ask_seed(self, seed: Address, slot: int) -> list[_Route]:
        service = self.dialer.url.service
        link = await self.dialer.dial(seed, sentinel=bool(service))
        try:
            info = await link.info()
            is_sentinel = "sentinel" in (info.get("redis_mode"), info.get("server_mode"))
            if is_sentinel != bool(service):
                raise SetupError(
                    f"{seed} is {'' if is_sentinel else 'not '}a Sentinel. Write "
                    "redis+sentinel://HOST:PORT/SERVICE for Sentinels, else redis://HOST:PORT."
                )
            if service:
                return [(0, SLOTS - 1, await _ask_sentinel(link, service))]
            if info.get("cluster_enabled") == "1":
                self.cluster = True
                return await self._ask_cluster(link, slot)
            if self.cluster:
                raise SetupError(f"Redis at {seed} is not a Cluster. Write redis://{seed}.")
            return [(0, SLOTS - 1, seed)]
        except AuthenticationError:
            raise refused_login(seed, sentinel=bool(service)) from None
        finally:
            await link.close()

    async def _ask_cluster(self, link: Link, slot: int) -> list[_Route]:
        routes = []
        members = list(self.dialer.url.seeds)
        for first, last, *nodes in await link.ask("CLUSTER", "SLOTS"):
            if len(nodes) > 1 and self.durability == "fsync":
                raise failover_error("A Redis Cluster with replicas")
            # A node that does not know its own name is reached the way this one was.
            addresses = [
                Address((host or b"").decode().strip("?") or link.address.host, port)
                for host, port, *_ in nodes
            ]
            routes.append((first, last, addresses[0]))
            members += addresses
        if not any(first <= slot <= last for first, last, _ in routes):
            raise RedisError(f"no node of the Cluster serves slot {slot}")
        staying = [seed for seed in self._seeds if seed in members]
        self._seeds = list(dict.fromkeys(staying + members))
        return routes


async def _ask_sentinel(link: Link, service: str) -> Address:
    found = await link.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
    if not found:
        raise SetupError(
            f"The Sentinel at {link.address} monitors no service {service!r}. "
            "End --redis with the name from its `sentinel monitor` line."
        )
    return Address(found[0].decode(), int(found[1]))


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
