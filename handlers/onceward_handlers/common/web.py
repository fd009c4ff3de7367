"""One configured HTTP destination: no retries, no redirects, no other host, bounded answers."""

import asyncio
import json
import math
import re
import ssl
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from email.utils import mktime_tz, parsedate_tz
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Annotated, Any, Literal, Self

import httpx2
import msgspec
from pydantic import AfterValidator, Field, SecretStr, TypeAdapter, model_validator

from onceward import NotApplied, Secret, resource
from onceward_handlers.common import outcomes
from onceward_handlers.common.config import CaFile, Closed, is_loopback

MAX_PAGES = 200
"""A lookup with more pages than this fails, since a part of a list proves nothing."""

_MAX_CONNECT_S = 5.0
_DATE_SLACK_S = 2.0  # A `Date` has whole seconds, and servers renew it once a second.
# A server that closes an idle connection just as it is reused makes a send ambiguous.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=100, keepalive_expiry=1)
# A `ProxyError` is a refused tunnel, which comes before any of the request.
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_SECRET: TypeAdapter[SecretStr] = TypeAdapter(Secret)
_QUOTED = r'"(?:\\.|[^"\\])*+"'
_LINK = re.compile(rf'<([^<>]*)>((?:{_QUOTED}|[^",<])*+)')
_LINK_PARAMETER = re.compile(rf";\s*+([^\s=;]++)\s*+=\s*+({_QUOTED}|[^;]*)")
_WEB_PAGE = re.compile(rb"<(!doctype html|html)[\s>]", re.IGNORECASE)
_CACHE_STATUS = re.compile(r"(.*-)?cache(-status)?")
_HIT = re.compile(r"\b(hit|stale|updating)\b", re.IGNORECASE)

to_json = msgspec.json.Encoder(decimal_format="number").encode
JSON = {"content-type": "application/json"}
FORM = {"content-type": "application/x-www-form-urlencoded"}


def _web_address(text: str) -> str:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or url.fragment or "${" in text:
        raise ValueError("give a fixed URL that starts with https:// or http://")
    if url.userinfo:
        raise ValueError("a URL cannot hold credentials; give them in their own fields")
    return text


def fit_for_header(value: str) -> str:
    if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value):
        raise ValueError("a header's value must be one line of ASCII with no space around it")
    return value


def _secret_for_header(secret: SecretStr) -> SecretStr:
    fit_for_header(secret.get_secret_value())
    return secret


Url = Annotated[str, AfterValidator(_web_address)]
ResponseBytes = Annotated[int, Field(ge=1, le=64 * 1024 * 1024)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(str.lower)]
HeaderSecret = Annotated[Secret, AfterValidator(_secret_for_header)]


class Auth(Closed):
    bearer: HeaderSecret | None = None
    username: str | None = None
    password: Secret | None = None
    headers: dict[HeaderName, HeaderSecret] = Field(default={})

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password go together")
        if self.bearer and self.username:
            raise ValueError("give either bearer, or username and password")
        return self

    def as_headers(self) -> dict[str, str]:
        headers = {name: value.get_secret_value() for name, value in self.headers.items()}
        if credential := headers.get("authorization", "").partition(" ")[2].strip():
            _SECRET.validate_python(credential)  # A provider echoes it without its scheme.
        if self.bearer:
            headers["authorization"] = f"Bearer {self.bearer.get_secret_value()}"
        if self.password:
            pair = f"{self.username}:{self.password.get_secret_value()}"
            # As a secret of its own, the encoded form is blanked out of errors too.
            encoded = _SECRET.validate_python(b64encode(pair.encode()).decode())
            headers["authorization"] = f"Basic {encoded.get_secret_value()}"
        return headers


class Destination(Closed):
    url: Url
    insecure: bool = False
    ca_file: CaFile | None = None
    proxy: Url | None = None
    max_response_bytes: ResponseBytes = 4 * 1024 * 1024

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        url = httpx2.URL(self.url)
        if url.scheme == "https" or self.insecure:
            return self
        if not is_loopback(url.host):
            raise ValueError("url is not encrypted; use https://, or set insecure: true")
        if self.proxy and not is_loopback(httpx2.URL(self.proxy).host):
            raise ValueError("url is not encrypted, and proxy is elsewhere; use https://")
        return self


def _trust(destination: Destination) -> ssl.SSLContext | Literal[True]:
    if destination.ca_file:
        return ssl.create_default_context(cafile=destination.ca_file)
    if httpx2.URL(destination.url).scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Spares reading the system's certificates.
    return True


def client_for(destination: Destination, connect_s: float) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        verify=_trust(destination),
        proxy=destination.proxy,
        trust_env=False,
        limits=_LIMITS,
        timeout=httpx2.Timeout(None, connect=connect_s),  # The sidecar bounds the rest.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


def excerpt(text: str) -> str:
    start = " ".join(text[:4096].split())
    # Cut between words, so that a credential that is echoed stays whole and is blanked out.
    # Compact JSON has no space, so a word also ends at a quote.
    if len(start) > 300:
        start = start[: max(start.rfind(" ", 0, 300), start.rfind('"', 0, 300), 0)]
    return start


def _next_link(response: httpx2.Response) -> str | None:
    """By RFC 8288. The client's own reading overlooks some links, and so would end a list early."""
    for link in _LINK.finditer(response.headers.get("link", "")):
        for name, value in _LINK_PARAMETER.findall(link[2]):
            if name.lower() == "rel" and "next" in value.strip("\"' ").lower().split():
                return link[1]
    return response.links.get("next", {}).get("url")  # It takes a URL with no angle brackets.


@dataclass(frozen=True)
class Answer:
    url: httpx2.URL
    status: int
    headers: httpx2.Headers
    next_link: str | None
    _encoding: str
    _body: bytes
    _flaw: str
    """Why the body is not whole. The status still counts."""

    @property
    def body(self) -> bytes:
        if self._flaw:
            raise ValueError(self._flaw)
        return self._body

    def json(self) -> Any:
        body, encoding = self.body, self._encoding
        try:
            # Given bytes, `json.loads` reads UTF-8, or what a byte order mark names.
            source = body if encoding == "utf-8" else body.decode(encoding).removeprefix("\ufeff")
            return json.loads(source, parse_float=Decimal)
        except (ValueError, RecursionError):
            raise ValueError(f"the answer (HTTP {self.status}) is not JSON") from None

    def __str__(self) -> str:
        start = excerpt(self._body[:4096].decode(errors="replace"))
        return f"HTTP {self.status}: {start}".removesuffix(": ")

    def require_applied(self, declared: Mapping[int, outcomes.Meaning]) -> None:
        outcomes.require_applied(self.status, self.headers, str(self), declared)

    def require_no_failure(self) -> None:
        """Gateways answer 200 with a sign-in page, and many APIs answer 200 with an error."""
        try:
            failed = outcomes.reports_failure(self.json())
        except ValueError:
            failed = bool(_WEB_PAGE.search(self._body))
        if failed and self.status == 200:
            raise outcomes.Ambiguous(f"the answer is a web page or reports an error: {self}")

    def expect(self, status: int) -> Self:
        if self.status != status:
            raise outcomes.Ambiguous(str(self))
        return self


class Web:
    """List `client` in the `uses=` of whatever calls this."""

    def __init__(self, destination: Destination, timeout: float, auth: Auth | None = None) -> None:
        # Giving up well before a send's deadline keeps an unreachable host from being ambiguous.
        connect_s = min(_MAX_CONNECT_S, timeout / 2)
        self.url = httpx2.URL(destination.url)
        self._limit = destination.max_response_bytes
        self._clock_lag_s = 0.0
        # A cache on the way would answer a lookup with the list as it was before the send.
        self._headers = {"user-agent": "onceward", "cache-control": "no-cache"}
        self._headers |= auth.as_headers() if auth else {}

        async def http_client() -> AsyncIterator[httpx2.AsyncClient]:
            async with client_for(destination, connect_s) as client:
                yield client

        self.client = resource(http_client)

    def at(self, path: str, query: Mapping[str, str] | None = None) -> httpx2.URL:
        """The URL of a path, already percent-encoded, below the configured one."""
        base = self.url.raw_path.decode().partition("?")[0].rstrip("/")
        url = self.url.copy_with(path=base + path) if path else self.url
        return url.copy_merge_params(query) if query else url

    def owns(self, url: httpx2.URL) -> bool:
        own = self.url
        same = (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port)
        return same and not url.userinfo

    async def write(
        self, method: str, url: httpx2.URL, headers: Mapping[str, str], body: bytes
    ) -> Answer:
        """Raises `NotApplied` if no connection was made."""
        try:
            return await self._exchange(method, url, headers, body)
        except NEVER_SENT as error:
            cause = str(error) or "it took too long"
            raise NotApplied(f"no connection to {self.url.netloc.decode()}: {cause}") from None

    async def read(
        self,
        method: str,
        url: httpx2.URL,
        headers: Mapping[str, str] = {},
        body: bytes = b"",
        *,
        may_be_old: re.Pattern[str] | None = None,
    ) -> Answer:
        """Raises `Cached` for an answer from before this call, unless its type `may_be_old`."""
        began = time.monotonic()
        answer = await self._exchange(method, url, headers, body)
        if may_be_old and may_be_old.match(answer.headers.get("content-type", "")):
            return answer
        _refuse_old_copy(answer.headers, time.monotonic() - began)
        lag_s = _date_lag_s(answer.headers)
        if lag_s <= self._clock_lag_s + _DATE_SLACK_S:
            self._clock_lag_s = min(self._clock_lag_s, lag_s)
            return answer
        # An old `Date` comes from a cache or from a slow clock, and only the clock moves on.
        await asyncio.sleep(_DATE_SLACK_S)
        again = await self._exchange(method, url, headers, body)
        _refuse_old_copy(again.headers, time.monotonic() - began)
        if again.headers.get("date") == answer.headers["date"]:
            raise Cached(f"Date: {answer.headers['date']}")
        self._clock_lag_s = _date_lag_s(again.headers)
        return again

    async def _exchange(
        self, method: str, url: httpx2.URL, headers: Mapping[str, str], body: bytes
    ) -> Answer:
        if not self.owns(url):
            raise ValueError(f"{url.netloc.decode()} is not the configured host")
        merged = httpx2.Headers(self._headers)
        merged.update(headers)
        merged["accept-encoding"] = "identity"
        received, flaw = bytearray(), ""
        async with self.client().stream(method, url, headers=merged, content=body) as response:
            try:
                async for chunk in response.aiter_bytes():
                    received += chunk
                    if len(received) > self._limit:
                        flaw = f"the answer is larger than max_response_bytes ({self._limit})"
                        break
            except httpx2.RequestError as error:
                flaw = f"the answer broke off ({type(error).__name__})"
        status, link, encoding = response.status_code, _next_link(response), response.encoding
        return Answer(
            url, status, response.headers, link, encoding or "utf-8", bytes(received), flaw
        )


class Cached(Exception):
    """The answer is older than the request for it, so it may lack what was written since."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"a cache answered with an old copy ({sign}); exempt this URL from it")


def _refuse_old_copy(headers: Mapping[str, str], waited_s: float) -> None:
    """A cache may ignore `no-cache`."""
    if ages := re.findall(r"\d+", headers.get("age", "")):
        if max(map(float, ages)) > math.ceil(waited_s):
            raise Cached(f"Age: {headers['age']}")
        return
    for name, value in headers.items():  # nginx, for one, reports a hit and no age.
        if _CACHE_STATUS.fullmatch(name) and _HIT.search(value):
            raise Cached(f"{name}: {value}")


def _date_lag_s(headers: Mapping[str, str]) -> float:
    """How far the answer's `Date` is behind our clock."""
    date = parsedate_tz(headers.get("date", ""))
    return max(time.time() - mktime_tz(date), 0) if date else 0
