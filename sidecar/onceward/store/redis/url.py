"""Reads the Redis URL. No message here quotes it, since it may hold a password."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from onceward.errors import SetupError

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
