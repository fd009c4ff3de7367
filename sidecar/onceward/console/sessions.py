"""Who is signed in, and the proof that a form came from one of their pages.

Nothing is stored. A cookie is signed with its credential's token, so it works on every pod that
has the credential, and stops working when that token is withdrawn.
"""

import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from onceward.access import Access, Caller, Denied
from onceward.core.reach import Namings
from onceward.settings.model import Settings

LIFETIME_S = 12 * 3600


@dataclass(frozen=True)
class Session:
    caller: Caller
    csrf: str
    draft_key: str
    """The same for every session of a credential, so that a draft outlives a sign-in."""

    def made_form(self, csrf: str) -> bool:
        return _same(csrf, self.csrf)


class Sessions:
    def __init__(
        self,
        settings: Settings,
        wall: Callable[[], float] = time.time,
        naming: Namings = lambda _: None,
    ) -> None:
        self.access = Access(settings, naming)
        # Browsers share a host's cookies between ports, and each port may be another namespace.
        self.cookie_name = f"onceward-{settings.namespace}"
        self._settings = settings
        self._wall = wall

    def begin(self, token: str) -> str:
        """The cookie for the holder of a token."""
        claim = f"{self._identify(token).name}~{int(self._wall())}~{secrets.token_hex(12)}"
        return f"{claim}~{self._sign(token, 'session', claim)}"

    def of_cookie(self, cookie: str) -> Session | None:
        claim, _, signature = cookie.rpartition("~")
        name, _, rest = claim.partition("~")
        credential = self._settings.credentials.get(name)
        for token in credential.tokens if credential else ():
            if _same(signature, self._sign(token, "session", claim)):
                if self._wall() - int(rest.partition("~")[0]) < LIFETIME_S:
                    return self._session(token, claim)
                return None
        return None

    def of_bearer(self, token: str) -> Session:
        """For a proxy that signs people in and adds their token to each request."""
        return self._session(token, "")

    def _session(self, token: str, claim: str) -> Session:
        caller = self._identify(token)
        return Session(caller, self._sign(token, "form", claim), self._sign(token, "draft", ""))

    def _identify(self, token: str) -> Caller:
        caller = self.access.identify(token)
        if caller is None:
            raise Denied(401, "no credential has this token")
        caller.require("inspect")
        return caller

    def _sign(self, token: str, purpose: str, claim: str) -> str:
        message = f"onceward console {purpose} {self._settings.namespace} {claim}"
        return hmac.new(token.encode(), message.encode(errors="replace"), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
