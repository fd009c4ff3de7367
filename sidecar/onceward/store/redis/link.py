"""Connections to one server: its URL, login and TLS, and whether it is durable enough (R13)."""

import asyncio
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple
from urllib.parse import unquote

from onceward.errors import SetupError
from onceward.settings.redis import RedisSettings
from onceward.settings.security import read_password, tls_context
from onceward.store.redis.connection import (
    AuthenticationError,
    Connection,
    RedisError,
    ResponseError,
    Streams,
    connect,
    error_code,
)

_URL = re.compile(
    r"redis(?P<tls>s?)(?:\+(?P<kind>sentinel|cluster))?://"
    r"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?(?P<hosts>[^/@?#]+)(?:/(?P<path>[^@?#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ip6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_FORMS = (
    "Write redis://[USER:PASSWORD@]HOST[:PORT][/DB], redis+sentinel://HOST:PORT,HOST:PORT/SERVICE "
    "or redis+cluster://HOST:PORT,HOST:PORT, with rediss for TLS."
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class RedisUrl:
    seeds: tuple[Address, ...]
    tls: bool
    cluster: bool
    service: str | None
    """The name that the Sentinels at `seeds` know the primary by."""
    db: int
    user: str | None = field(repr=False)
    password: str | None = field(repr=False)


def parse_url(text: str) -> RedisUrl:
    url = _URL.fullmatch(text.strip())
    if url is None:
        options = "?" in text.rpartition("@")[2]
        raise _bad("takes no ?options; use the --redis-* settings" if options else "is not valid")
    kind = url["kind"]
    seeds = tuple(
        _address(h, 26379 if kind == "sentinel" else 6379) for h in url["hosts"].split(",")
    )
    if len(seeds) > 1 and not kind:
        raise _bad("names several hosts, but neither Sentinel nor Cluster")
    service, db = None, (url["path"] or "").rstrip("/")
    if kind == "sentinel":
        service, _, db = db.partition("/")
        if not service:
            raise _bad("names no Sentinel service")
    if not re.fullmatch("[0-9]{0,5}", db):
        raise _bad("has a database that is not a number")
    return RedisUrl(
        seeds=seeds,
        tls=bool(url["tls"]),
        cluster=kind == "cluster",
        service=service and unquote(service),
        db=int(db or 0),
        user=unquote(url["user"] or "") or None,
        password=unquote(url["password"] or "") or None,
    )


def _address(text: str, default_port: int) -> Address:
    host = _HOST.fullmatch(text)
    if host is None or not 0 < (port := int(host["port"] or default_port)) < 65536:
        raise _bad("has a host or port that is not valid")
    return Address(host["ip6"] or host["name"], port)


def _bad(problem: str) -> SetupError:
    return SetupError(f"The --redis URL {problem}. {_FORMS}")


_CREDENTIAL_FILES = ("redis_password_file", "redis_tls_cert", "redis_tls_key")


class Link(Connection):
    """One connection, and what was last learned about the server at its other end.

    It never reconnects by itself, since another server might answer.
    """

    def __init__(self, address: Address, streams: Streams) -> None:
        super().__init__(streams)
        self.address = address
        self.server = ""
        """The server's run id, which every restart changes."""
        self.promoted = False
        """Under `fsync`, whether the server has been a replica since it started."""
        self.must_wait = False
        """Whether a reply is durable only after WAITAOF."""
        self.pipelines_wait = True
        """Whether WAITAOF is sent with its script, rather than after the script's reply."""
        self.checked_at = float("-inf")

    async def info(self) -> dict[str, str]:
        lines = (await self.ask("INFO")).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)


class Dialer:
    def __init__(self, settings: RedisSettings) -> None:
        if settings.redis is None:
            raise SetupError("No Redis is set. Give --redis URL, or --embedded to run without one.")
        self.url = parse_url(settings.redis.get_secret_value())
        self._settings = settings
        self._secrets = {self.url.password} if self.url.password else set()
        if self.url.password and settings.redis_password_file:
            raise SetupError("Both --redis and --redis-password-file give a password. Keep one.")
        self._tls_files = settings.redis_tls_ca, settings.redis_tls_cert, settings.redis_tls_key
        self._check_tls_files()

    async def dial(self, address: Address, *, sentinel: bool = False) -> Link:
        url = self.url
        if sentinel:
            user, password = None, self._read_password("redis_sentinel_password_file")
        else:
            user, password = url.user, url.password or self._read_password("redis_password_file")
        link = Link(address, await connect(*address, self._tls()))
        try:
            if user:
                await link.ask("AUTH", user, password or "")  # A user may have `nopass`.
            elif password:
                await link.ask("AUTH", password)
            if url.db and not sentinel:
                await link.ask("SELECT", url.db)
        except BaseException as error:
            await link.close()
            if isinstance(error, AuthenticationError):
                raise refused_login(address, sentinel=sentinel) from None
            if isinstance(error, ResponseError):
                raise SetupError(
                    f"Redis at {address} refused the connection: {self.describe(error)}. Check "
                    "the user, password and database in --redis. A Cluster has only database 0."
                ) from None
            raise
        return link

    def describe(self, error: BaseException) -> str:
        """The error in words, without any password that a server may have echoed."""
        text = str(error) or "no answer in time"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.partition(", with args beginning")[0].rstrip(". ")

    def _read_password(self, setting: str) -> str | None:
        if (path := getattr(self._settings, setting)) is None:
            return None
        password = read_password(setting, path)
        self._secrets.add(password)
        return password

    def _tls(self) -> ssl.SSLContext | None:
        if any(self._tls_files):  # They are read anew, so that a renewed one is picked up.
            return tls_context("redis", *self._tls_files)
        return self._system_tls if self.url.tls else None

    @cached_property
    def _system_tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _check_tls_files(self) -> None:
        ca, cert, key = self._tls_files
        if not (ca or cert or key):
            return
        if not self.url.tls:
            raise SetupError("Redis TLS files are set, but --redis has no TLS. Write rediss://.")
        if key and not cert:
            raise SetupError("redis_tls_key is set but redis_tls_cert is not. Set both.")
        tls_context("redis", ca, cert, key)


async def is_open_to_all(settings: RedisSettings, key: str) -> bool:
    """Whether Redis lets a client with no login at this key, although the settings give one.

    Adding an ACL user leaves the user `default` as it was.
    """
    url = Dialer(settings).url
    if url.service or not (url.password or settings.redis_password_file):
        return False
    dialer = Dialer(settings.model_copy(update=dict.fromkeys(_CREDENTIAL_FILES)))
    dialer.url = replace(url, user=None, password=None)
    with suppress(SetupError, RedisError, OSError):
        async with asyncio.timeout(settings.redis_timeout):
            link = await dialer.dial(url.seeds[0])
            try:
                await link.ask("EXISTS", key)
            except ResponseError as error:
                return error_code(error) == "MOVED"  # Only one who is let in is told that.
            finally:
                await link.close()
            return True
    return False


def refused_login(address: Address, *, sentinel: bool = False) -> SetupError:
    if sentinel:
        return SetupError(
            f"The Sentinel at {address} refused the login. Check --redis-sentinel-password-file."
        )
    return SetupError(
        f"Redis at {address} refused the login. "
        "Check the user and password in --redis, or --redis-password-file."
    )


Durability = Literal["fsync", "journal", "none"]

AFTER_A_LOSS = (
    "Nothing is sent, since an action that it forgot could be sent twice. Stop every sidecar. Then "
    "restore Redis from its latest append-only file; or check recent actions at their providers "
    "and run `onceward reopen --accept-loss`. A namespace under --durability journal recovers by "
    "itself."
)
SLOW_FSYNC = (
    "Each commit waits for Redis to sync its disk, which under `appendfsync everysec` takes up to "
    "a second. That is safe but slow. Set `appendfsync always`, or use --durability journal."
)
_HAS_REPLICAS = (
    "This Redis has replicas. One that is promoted may lack acknowledged writes, so --durability "
    "fsync then stops all sends. With automatic failover, use --durability journal."
)


def failover_error(what: str) -> SetupError:
    return SetupError(
        f"{what} can fail over to a replica that lacks acknowledged writes, which "
        "--durability fsync does not survive. Use --durability journal."
    )


async def check_server(link: Link, durability: Durability, warn: Callable[[str], None]) -> None:
    """Refuse an unsafe server, and note on the link who it is and how to wait for its disk."""
    info = await link.info()
    where = f"Redis at {link.address}"
    version = tuple(int(part) for part in info.get("redis_version", "0").split(".")[:2])
    if info.get("role") == "slave":
        raise ResponseError("it is a replica, and only the primary will do")
    if lacks := list(_lacks(info, version, durability)):
        raise SetupError(f"{where} {' It also '.join(lacks)}")
    link.server = info.get("run_id", "")
    if durability != "fsync":
        return
    if info.get("cluster_enabled") != "1":  # A Cluster may move a slot by replicating it.
        link.promoted = info.get("total_net_repl_input_bytes", "0") != "0"
    if info.get("connected_slaves", "0") != "0":
        if info.get("cluster_enabled") == "1":
            raise failover_error("A Redis Cluster with replicas")
        warn(_HAS_REPLICAS)
    config = await _read_config(link)
    policy = config.get(b"appendfsync", b"").decode()
    syncs_now = policy == "always" and config.get(b"no-appendfsync-on-rewrite") == b"no"
    # While the first append-only file is being written, replies do not wait for the disk.
    building = "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled"))
    link.must_wait = not syncs_now or (building and version >= (7, 2))
    # An idle 7.2 answers a pipelined WAITAOF only at its next timer tick, 100 ms later.
    link.pipelines_wait = int(info.get("valkey_version", str(version[0])).partition(".")[0]) >= 8
    if policy == "no" or (link.must_wait and version < (7, 2)):
        raise SetupError(
            f"{where} cannot confirm that a write is on disk. Set `appendfsync always` and "
            "`no-appendfsync-on-rewrite no`, or use --durability journal."
        )
    if policy == "everysec":
        warn(SLOW_FSYNC)


def _lacks(info: dict[str, str], version: tuple[int, ...], durability: Durability) -> Iterator[str]:
    """All at once, since a managed service may need a new instance for each."""
    if version < (7, 0):
        yield f"is version {info.get('redis_version')}. Upgrade to 7.2 or later."
    if unsaid := [name for name in ("role", "maxmemory_policy") if name not in info]:
        yield (
            f"gives no {' or '.join(unsaid)} in INFO, so it cannot be trusted to keep a record. "
            "Connect to Redis itself, not to a proxy or a serverless cache."
        )
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield (
            f"has maxmemory-policy {policy}, so it may evict the record that prevents a "
            "duplicate. Set `maxmemory-policy noeviction`; on a managed service, in its parameters."
        )
    if durability == "journal" and not info.get("run_id"):
        yield (
            "gives no run_id in INFO, so a failover would go unseen. Connect to Redis itself, not "
            "through a proxy."
        )
    if durability == "fsync" and info.get("aof_enabled") != "1":
        yield (
            "has no append-only file, so a restart would forget what was sent. "
            "Set `appendonly yes` and `appendfsync always`, or use --durability journal."
        )


async def _read_config(link: Link) -> dict[bytes, bytes]:
    """Empty where CONFIG is denied, as on most managed servers."""
    try:
        flat = await link.ask("CONFIG", "GET", "appendfsync", "no-appendfsync-on-rewrite")
    except ResponseError:
        return {}
    return dict(zip(flat[::2], flat[1::2], strict=True))
