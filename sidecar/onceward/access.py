"""Who is calling over HTTP, and what each role may do (R14)."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Literal

from onceward.core.reach import Namings, Reach
from onceward.core.record import Record
from onceward.errors import BadInput
from onceward.runtime.engine import Engine, no_action
from onceward.settings.http import HttpSettings, Role
from onceward.settings.security import is_loopback

Permission = Literal[
    "propose", "read", "cancel", "inspect", "approve", "operate", "report", "incident", "drain"
]
"""`inspect` is the console's view of every action. `operate` is every other operator's decision."""

PERMISSIONS: dict[Role, tuple[Permission, ...]] = {
    "agent": ("propose", "read", "cancel"),
    "viewer": ("read", "inspect"),
    "approver": ("read", "inspect", "approve"),
    "operator": ("read", "inspect", "cancel", "operate", "incident", "drain"),
    "provider": ("report",),
    "monitor": ("incident",),
    "drain": ("drain",),
}

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Denied(BadInput):
    """`status` is 401 where the caller is not known, and 403 where it may not do this."""

    def __init__(self, status: Literal[401, 403], reason: str) -> None:
        super().__init__("unauthorized", reason)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Caller(Reach):
    role: Role

    def may(self, permission: Permission) -> bool:
        return permission in PERMISSIONS[self.role]

    def require(self, permission: Permission) -> None:
        if not self.may(permission):
            roles = " or ".join(role for role, may in PERMISSIONS.items() if permission in may)
            raise Denied(403, f"{self.name} has the role {self.role}, and this needs {roles}")

    def require_served(self, tenants: bool) -> None:
        """A route or a page serves a credential with scopes only if it says so."""
        if self.scopes and not tenants:
            self.require_every_type("this")

    async def record(self, engine: Engine, id: str) -> Record:
        """The one way from an id to an action. Outside the caller's scopes there is none."""
        record = await engine.record(id)
        if not self.has(record.handler_type, record.scope):
            raise no_action(id)
        if record.tombstone:
            self.require_every_type("an action past its retention")
        self.require_type(record.handler_type)
        return record


LOCAL_AGENT = Caller(name="local", role="agent")


class Access:
    """Header mappings are by lower-case name."""

    def __init__(self, settings: HttpSettings, naming: Namings = lambda _: None) -> None:
        self._hosts = {"localhost", *settings.http_hosts}
        self._callers = [
            (
                _digest(token),
                Caller(name=name, role=it.role, types=it.types, scopes=it.scopes, naming=naming),
            )
            for name, it in settings.credentials.items()
            for token in it.tokens
        ]
        # The listener decides, since a service mesh makes every peer look local.
        self._open = not self._callers and is_loopback(settings.http_address[0])

    def identify(self, token: str) -> Caller | None:
        """Takes the same time whichever token it is, and however much of it is right."""
        digest, found = _digest(token), None
        for known, caller in self._callers:
            if hmac.compare_digest(digest, known):
                found = caller
        return found

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """The holder of the bearer token, or the local agent where no token is needed."""
        if self._open and not any(name in headers for name in _PROXY_HEADERS):
            return LOCAL_AGENT
        if not self._callers:
            raise Denied(401, "off loopback a caller needs a credential; configure `credentials`")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Denied(401, "send a credential's token as `Authorization: Bearer TOKEN`")
        caller = self.identify(token.strip())
        if caller is None:
            raise Denied(401, "no credential has this token")
        return caller

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Refuse a page that has pointed its own host name at this address."""
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in self._hosts and _address(name) is None:
            raise Denied(403, f"the host {name[:100]!r} is not served; list it in `http_hosts`")


def check_origin(headers: Mapping[str, str]) -> None:
    """Refuse what a browser sends on behalf of another origin's page, even on the same host."""
    if site := headers.get("sec-fetch-site"):
        own = site in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        host = headers.get("host", "").lower()
        own = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
    if not own:
        raise Denied(403, "a web page of another origin may not call Onceward")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()
