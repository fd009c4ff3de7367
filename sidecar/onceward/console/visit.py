"""One request to the console, and the page that answers it."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any
from urllib.parse import parse_qsl, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from onceward.access import Caller, Denied
from onceward.app.backend import Backend
from onceward.app.serving import STATUSES, read_within
from onceward.console import drafts, formats
from onceward.console.drafts import Draft
from onceward.console.offers import Offers
from onceward.console.sessions import LIFETIME_S, Session
from onceward.core.change import MAX_TEXT_CHARS
from onceward.core.identity import external_key
from onceward.core.narration import narrate
from onceward.core.outbox import event_id
from onceward.core.pauses import Halts
from onceward.core.record import Record
from onceward.core.rules.operator import Decision
from onceward.errors import BadInput
from onceward.runtime.search import Search, waiting_since_ms
from onceward.runtime.tenantsearch import TenantSearch

PAGE = 50
MAX_FORM_BYTES = 1024 * 1024
_MAX_FORM_FIELDS = 1000
_FORM_PAGES = {"/pause": "/pauses", "/resume": "/pauses", "/stalled": "/stalled"}

Form = ImmutableMultiDict[str, str]


@dataclass
class Visit:
    request: Request
    backend: Backend
    session: Session | None = None
    form: Form = field(default_factory=Form)
    offers: Offers | None = None
    """There for an operator, and for every form."""
    draft: Draft | None = None
    """The form that was not taken, if this page answers one."""
    _put_back: set[str] = field(default_factory=set)

    @property
    def caller(self) -> Caller:
        assert self.session, "only the pages for signing in are served without a session"
        return self.session.caller

    @cached_property
    def search(self) -> Search:
        if self.caller.scopes:
            return TenantSearch(self.backend.engine, self.caller, self.backend.notary.secret)
        return Search(self.backend.engine, self.caller)

    @property
    def posted(self) -> bool:
        return self.request.method == "POST"

    @property
    def now_ms(self) -> int:
        return self.backend.engine.clock.now_ms()

    def asked(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()

    def typed(self, name: str) -> str:
        return self.form.get(name, "").strip()

    @property
    def limit(self) -> int:
        return whole_number(self.asked("limit") or str(PAGE), "limit")

    def decision(self, revision: int | None = None) -> Decision:
        why = self.typed("why").replace("\r\n", "\n")
        if not why:
            raise BadInput("invalid_payload", "say why; the history keeps it")
        if len(why) > MAX_TEXT_CHARS:
            raise BadInput("too_large", f"a reason can have {MAX_TEXT_CHARS} characters")
        return Decision(self.caller.name, why, revision)

    @property
    def fields(self) -> list[tuple[str, str]]:
        """What a page carries along so that the form can be sent again."""
        return [it for it in self.form.multi_items() if it[0] not in ("csrf", "token", "then")]

    @property
    def texts(self) -> list[str]:
        """The fields that a person typed in. No answer to a form may drop them."""
        return [it for it in self.form if it.partition(".")[0] in ("why", "result")]

    def kept(self, name: str) -> str:
        """What was typed, for a field that shows it again. The page lists any other text."""
        self._put_back.add(name)
        return self.typed(name)

    @property
    def left_over(self) -> list[str]:
        return [it for it in self.texts if it not in self._put_back]

    @property
    def path(self) -> str:
        return self.request.url.path.removeprefix(self.url(""))

    @property
    def verb(self) -> str:
        """The last word of the address to which the draft was sent."""
        return self.draft.path.rpartition("/")[2] if self.draft else ""

    @property
    def form_page(self) -> str:
        """The page of the form that is sent to this address."""
        return _FORM_PAGES.get(self.path) or self.path.rpartition("/")[0] or "/"

    async def record(self, id: str) -> Record:
        return await self.caller.record(self.backend.engine, id)

    async def halts(self) -> Halts:
        """Without the pauses of the types that the caller may not see."""
        halts = await self.backend.operations.halts()
        for decisions in (halts.pauses, halts.resumed):
            for target in list(decisions):
                kind, _, name = target.partition(":")
                if kind == "type" and not self.caller.covers(name):
                    del decisions[target]
        return halts

    def url(self, path: str, /, **query: object) -> str:
        given = urlencode({name: it for name, it in query.items() if it}, errors="replace")
        return f"{self.request.scope.get('root_path', '')}{path}{'?' if given else ''}{given}"

    def here(self, **changes: object) -> str:
        """This page with another query."""
        return self.url(self.path, **{**self.request.query_params, "draft": "", **changes})

    def redirect(self, path: str, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)

    def done(self, **query: object) -> Response:
        """Lead on from a form that was taken. Its page's draft would then mislead."""
        response = self.redirect(self.form_page, **query)
        self.delete_draft(response, self.form_page)
        return response

    def delete_draft(self, response: Response, page: str) -> None:
        response.delete_cookie(drafts.cookie_name(page), path=self.url(page))
        response.delete_cookie(drafts.pointer_name(page), path=self.url(drafts.SIGN_OUT))

    def lead_back(self, draft: Draft) -> Response | None:
        """To the form's page. None if the draft is too large for a cookie."""
        assert self.session
        cookie, page = drafts.seal(draft, self.session.draft_key), self.form_page
        if len(cookie) > drafts.MAX_COOKIE_BYTES:
            return None
        response = self.redirect(page, draft=cookie[-8:])
        self.set_cookie(response, drafts.cookie_name(page), cookie, page)
        self.set_cookie(response, drafts.pointer_name(page), page, drafts.SIGN_OUT)
        return response

    def restore_draft(self) -> None:
        assert self.session
        cookie = self.request.cookies.get(drafts.cookie_name(self.path), "")
        if cookie and cookie[-8:] == self.asked("draft"):
            self.draft = drafts.unseal(cookie, self.session.draft_key)
            self.form = Form(self.draft.fields if self.draft else [])

    def set_cookie(self, response: Response, name: str, value: str, path: str) -> None:
        secure = self.request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            name, value, LIFETIME_S, path=self.url(path), secure=secure, httponly=True
        )

    def page(self, template: str, refusal: BadInput | None = None, **values: Any) -> Response:
        """With a refusal or a draft, the page shows why, and its forms keep what was typed."""
        status, reason = (status_of(refusal), str(refusal)) if refusal else (200, "")
        if self.draft:
            status, reason = self.draft.status, "" if self.draft.unsent else self.draft.reason
        status = values.pop("status", status)
        html = _templates().get_template(f"{template}.html")
        text = html.render(visit=self, url=self.url, refusal=reason, **values)
        return HTMLResponse(text.encode(errors="backslashreplace"), status)


def status_of(refusal: BadInput) -> int:
    return refusal.status if isinstance(refusal, Denied) else STATUSES.get(refusal.code, 400)


def whole_number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise BadInput("invalid_payload", f"{what} must be a whole number; open the page again")
    return int(text)


async def read_form(request: Request) -> Form:
    body = await read_within(request, MAX_FORM_BYTES, f"a form can hold {MAX_FORM_BYTES} bytes")
    try:
        return Form(parse_qsl(body.decode(), max_num_fields=_MAX_FORM_FIELDS, errors="strict"))
    except ValueError:
        raise BadInput("invalid_payload", "this is not a form of the console") from None


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("onceward.console"),
        autoescape=True,
        finalize=formats.visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    for function in (*formats.FILTERS, narrate, waiting_since_ms):
        templates.filters[function.__name__] = function
    templates.globals.update(external_key=external_key, event_id=event_id)
    templates.globals.update(ALARMS=formats.ALARMS, SENDS=formats.SENDS)
    return templates
