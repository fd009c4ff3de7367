"""Common checks, for an `@effect.check` to return.

Each tells whether what the agent read still holds. By default a change makes the action
`Obsolete`: pass `otherwise=Stale(...)` where it should be held and repaired instead. Each raises
when it cannot tell, which holds the action.
"""

import asyncio
import hashlib
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onceward.core import jsonvalue
from onceward.plugins.signals import Clear, Duration, Obsolete, Stale, to_ms

if TYPE_CHECKING:
    import httpx2

__all__ = ["etag_unchanged", "field_unchanged", "file_unchanged", "max_age"]

_MAX_BODY_BYTES = 1024 * 1024
_MAX_AHEAD_S = 60
_GONE = (404, 410)
_FRESH = {"Cache-Control": "no-cache"}

Verdict = Clear | Stale | Obsolete


async def etag_unchanged(
    client: "httpx2.AsyncClient", url: str, etag: str, *, otherwise: Stale | Obsolete | None = None
) -> Verdict:
    """The resource still has the ETag that the agent saw. Quotes and a `W/` do not matter."""
    async with client.stream("GET", url, headers=_FRESH, follow_redirects=False) as response:
        if response.status_code in _GONE:
            return otherwise or Obsolete("the resource is gone")
        _require_ok(response)
    if "etag" not in response.headers:
        raise LookupError("the resource has no ETag; use field_unchanged")
    if _bare(response.headers["etag"]) != _bare(etag):
        return otherwise or Obsolete("the resource changed since it was read")
    return Clear({"etag": _bare(etag)})


async def field_unchanged(
    client: "httpx2.AsyncClient",
    url: str,
    field: str,
    value: Any,
    *,
    otherwise: Stale | Obsolete | None = None,
) -> Verdict:
    """A field of a JSON resource of up to 1 MiB still has this value. `a.0.b` reaches inside."""
    body = bytearray()
    async with client.stream("GET", url, headers=_FRESH, follow_redirects=False) as response:
        if response.status_code in _GONE:
            return otherwise or Obsolete("the resource is gone")
        _require_ok(response)
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                raise ValueError(f"the resource is larger than {_MAX_BODY_BYTES} bytes")
    found = jsonvalue.loads(bytes(body))
    try:
        for name in field.split("."):
            found = found[int(name)] if isinstance(found, list) else found[name]
    except (LookupError, TypeError, ValueError):
        raise LookupError(f"the resource has no field {field}") from None
    if jsonvalue.canonical(found) != jsonvalue.canonical(value):
        return otherwise or Obsolete(f"{field} changed since it was read")
    return Clear({field: found})


async def file_unchanged(
    path: str | PathLike[str], sha256: str, *, otherwise: Stale | Obsolete | None = None
) -> Verdict:
    """The file still has this SHA-256, in hex."""

    def read() -> str:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if await asyncio.to_thread(read) != sha256.strip().lower().removeprefix("sha256:"):
        return otherwise or Obsolete(f"{Path(path).name} changed since it was read")
    return Clear({"sha256": sha256})


def max_age(
    observed_at: datetime, limit: Duration, *, otherwise: Stale | Obsolete | None = None
) -> Verdict:
    """The evidence was observed no longer ago than this."""
    if observed_at.utcoffset() is None:
        raise ValueError("observed_at needs a time zone")
    age_s, limit_s = (datetime.now(UTC) - observed_at).total_seconds(), to_ms(limit, "limit") / 1000
    if age_s < -_MAX_AHEAD_S:
        raise ValueError("observed_at is in the future")
    if age_s > limit_s:
        return otherwise or Obsolete(f"its evidence is more than {limit_s:g} s old")
    return Clear({"observed_at": observed_at})


def _require_ok(response: "httpx2.Response") -> None:
    if response.status_code != 200:
        raise ConnectionError(f"the resource answered {response.status_code}")


def _bare(etag: str) -> str:
    return etag.strip().removeprefix("W/").strip('"')
