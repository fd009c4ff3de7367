"""A form that was not taken, kept in a cookie so that its answer is a page that can be reloaded.

The store cannot keep it, since the store may be what is down, and the next request may reach
another sidecar. Each page has a cookie of its own, signed so that only the console can write it.
"""

import hmac
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode

import msgspec

SIGN_OUT = "/sign-out"
MAX_COOKIE_BYTES = 2400
"""A request can carry those of three nested pages, and proxies often allow 8 kB for them all."""


class Draft(msgspec.Struct, array_like=True):
    path: str
    """Where the form was sent."""
    fields: list[tuple[str, str]]
    status: int
    reason: str
    unsent: bool = False
    """It was not judged, and so is offered again as it was."""
    in_doubt: bool = False


def cookie_name(page: str) -> str:
    return f"onceward-draft-{zlib.crc32(page.encode()):x}"


def pointer_name(page: str) -> str:
    """A cookie that names the page. It goes only to `SIGN_OUT`, which gets no page's draft."""
    return f"{cookie_name(page)}-page"


def seal(draft: Draft, key: str) -> str:
    """It ends with its signature, after a dot."""
    packed = urlsafe_b64encode(zlib.compress(msgspec.json.encode(draft))).decode().rstrip("=")
    return f"{packed}.{_signature(packed, key)}"


def unseal(cookie: str, key: str) -> Draft | None:
    packed, _, signature = cookie.partition(".")
    if not (cookie.isascii() and hmac.compare_digest(signature, _signature(packed, key))):
        return None
    return msgspec.json.decode(zlib.decompress(urlsafe_b64decode(packed + "==")), type=Draft)


def _signature(packed: str, key: str) -> str:
    return hmac.new(key.encode(), packed.encode(), "sha256").hexdigest()[:32]
