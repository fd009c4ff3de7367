"""Which sidecar to call, and as whom."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict
from urllib.parse import urlsplit

from onceward.errors import SetupError

if TYPE_CHECKING:
    import httpx2

    from onceward.client import inprocess

DEFAULT_URL = "http://127.0.0.1:8473"


class Options(TypedDict, total=False):
    token: str | None
    """The default is $ONCEWARD_TOKEN. An empty one sends none."""
    token_file: str | os.PathLike[str] | None
    """Read before each request, so it can be rotated. The default is $ONCEWARD_TOKEN_FILE."""
    retry_for: float
    """Seconds for which a sidecar that is down or overloaded is tried again. The default is 30."""


class Target(Protocol):
    """An `Embedded`, or a client of one, which serves in place of a URL."""

    _to: "Connection"


Address = str | Target | None


class Connection:
    def __init__(self, url: Address, options: Options) -> None:
        self.server: inprocess.Server | None = None
        """The sidecar, if it is in this process."""
        self.name = ""
        if not isinstance(url, str | None):
            self.server, self.name, url = url._to.server, url._to.name, url._to.url
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}")
        self.url: str = (url or os.environ.get("ONCEWARD_URL") or DEFAULT_URL).rstrip("/")
        self.name = self.name or self.url
        self._retry_for_s = options.get("retry_for", 30.0)
        self._token, self._token_file = options.get("token"), options.get("token_file")
        if self._token is None and self._token_file is None and not self.server:
            self._token = os.environ.get("ONCEWARD_TOKEN")
            self._token_file = os.environ.get("ONCEWARD_TOKEN_FILE")
        if self._token and self._token_file:
            raise SetupError("there is both a token and a token file; give one")
        if not _is_base_url(self.url):
            raise SetupError(f"the sidecar's URL must look like {DEFAULT_URL}, with no password")

    @property
    def retry_for_s(self) -> float:
        return 0 if self.server and not self.server._is_open() else self._retry_for_s

    def headers(self) -> dict[str, str]:
        token = self._token or ""
        if self._token_file:
            try:
                raw = Path(self._token_file).expanduser().read_bytes()
                token = raw.decode(json.detect_encoding(raw), "replace")
            except (OSError, RuntimeError) as error:  # The second is for an unknown `~user`.
                cause = getattr(error, "strerror", error)
                raise SetupError(f"cannot read the token in {self._token_file}: {cause}") from None
        token = token.strip()
        if not all("!" <= char <= "~" for char in token):  # An HTTP library would quote it.
            raise SetupError("the token holds a space or a character that is not ASCII")
        return {"authorization": f"Bearer {token}"} if token else {}

    def http(self) -> "httpx2.Client | inprocess.Http":
        import httpx2  # Here, since it takes far longer to import than all the rest.

        if not self.server:
            return httpx2.Client(**self._http_options())
        from onceward.client.inprocess import Http

        return Http(self.server)

    def async_http(self) -> "httpx2.AsyncClient | inprocess.AsyncHttp":
        import httpx2

        if not self.server:
            return httpx2.AsyncClient(**self._http_options())
        from onceward.client.inprocess import AsyncHttp

        return AsyncHttp(self.server)

    def _http_options(self) -> dict[str, Any]:
        """A proxy from the environment would see the token, and could not reach localhost."""
        import ssl

        import httpx2

        # For plain HTTP it trusts nothing, which spares loading every root certificate. Otherwise
        # $SSL_CERT_FILE must count, which `trust_env=False` alone would turn off.
        plain = self.url.startswith("http:")
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else httpx2.create_ssl_context()
        return {"trust_env": False, "limits": httpx2.Limits(max_connections=None), "verify": trust}


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = "@" not in parts.netloc and not parts.query and parts.port != 0
    except ValueError:
        return False
    return plain and parts.scheme in ("http", "https") and bool(parts.hostname)
