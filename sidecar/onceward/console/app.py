"""The console as an ASGI application: its routes, and the checks that stand before them all.

A form changes something only through a decision that counts once however often it is sent. Taken
or not, it leads back to its page, which a reload only reads. One that was not taken comes along as
a draft, so that nothing typed is lost.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from importlib.resources import files

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from onceward.access import Denied, check_origin
from onceward.app.backend import Backend
from onceward.console import budgets, decisions, inbox, letters, lookups, pages, pauses, stalled
from onceward.console.drafts import SIGN_OUT, Draft, pointer_name
from onceward.console.offers import Offers
from onceward.console.sessions import Session, Sessions
from onceward.console.visit import Visit, read_form, status_of
from onceward.errors import BadInput, NotRecorded, OncewardError, before_writing
from onceward.runtime.telemetry import log

HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_OWN_PATH = re.compile(r"/(?:[a-z]+(?:/[0-9a-z-]+){0,2})?(?:\?[\w=&%+.~-]*)?", re.ASCII)

View = Callable[[Visit], Awaitable[Response]]


def build_console(backend: Backend) -> Starlette:
    """It can be mounted at any path. The backend's store must be open before it is asked."""
    console = _Console(backend)
    route = console.route
    return Starlette(
        routes=[
            route("GET", "/", inbox.show, tenants=True),
            route("GET", "/overview", pages.overview, tenants=True),
            route("GET", "/actions", pages.actions, tenants=True),
            route("GET", "/actions/{id}", pages.action, tenants=True),
            route("POST", "/actions/{id}/{verb}", decisions.decide, tenants=True),
            route("POST", "/recheck", decisions.recheck, tenants=True),
            route("POST", "/retry", decisions.retry, tenants=True),
            route("GET", "/stalled", stalled.show, tenants=True),
            route("POST", "/stalled", stalled.retry, tenants=True),
            route("GET", "/incidents", pages.incidents),
            route("GET", "/budgets", budgets.show),
            route("GET", "/lookups", lookups.show),
            route("GET", "/pauses", pauses.show),
            route("POST", "/pause", pauses.pause),
            route("POST", "/resume", pauses.resume),
            route("GET", "/dead", letters.listing),
            route("GET", "/dead/{id}", letters.show),
            route("POST", "/dead/{verb}", letters.decide),
            route("POST", "/dead/{id}/{verb}", letters.decide),
            route("POST", "/sign-in", console.sign_in, public=True),
            route("POST", SIGN_OUT, console.sign_out, tenants=True, store=False),
            route("GET", "/console.css", _asset("console.css", "text/css"), public=True),
            route("GET", "/icon.svg", _asset("icon.svg", "image/svg+xml"), public=True),
            route("GET", "/{path:path}", console.no_page, tenants=True, store=False),
        ]
    )


class _Console:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sessions = Sessions(backend.settings, naming=backend.engine.key_rules.cached)
        self._forms: list[re.Pattern[str]] = []

    def route(
        self,
        method: str,
        path: str,
        view: View,
        *,
        public: bool = False,
        tenants: bool = False,
        store: bool = True,
    ) -> Route:
        """With `tenants`, the view keeps to the caller's scopes, and so is served under them.

        Without `store`, it works while the store is down.
        """

        async def endpoint(request: Request) -> Response:
            visit = Visit(request, self._backend)
            try:
                response = await self._guarded(visit, view, public, tenants, store)
            except BadInput as refusal:
                response = _refused(visit, refusal)
            except NotRecorded as error:
                response = _failed(visit, 503, error.cause)
            except OncewardError as error:
                response = _failed(visit, 503, str(error), in_doubt=True)
            except ClientDisconnect:
                response = Response(status_code=400)
            except Exception as error:
                log.error("a console page failed", path=path, exc_info=error)
                response = _failed(
                    visit, 500, "the console failed, and its log has the cause", in_doubt=True
                )
            response.headers.update(HEADERS)
            return response

        route = Route(path, endpoint, methods=[method])
        if method == "POST":
            self._forms.append(route.path_regex)
        return route

    async def _guarded(
        self, visit: Visit, view: View, public: bool, tenants: bool, store: bool
    ) -> Response:
        request = visit.request
        self._sessions.access.check_host(request.headers)
        posted = visit.posted
        if posted:  # A link from a pager or a ticket may lead to any page that only reads.
            check_origin(request.headers)
            visit.form = await read_form(request)
        if public:
            return await view(visit)
        visit.session = self._session(request)
        if visit.session is None:
            late = Denied(401, "your session has ended, so nothing was done; sign in again")
            here = visit.here(draft=visit.asked("draft")).removeprefix(visit.url(""))
            then = here if store or not posted else "/"
            return visit.page("sign_in", late if posted else None, then=then, status=401)
        visit.caller.require_served(tenants)
        if posted and not visit.session.made_form(visit.typed("csrf")):
            reason = "this form is not from your session, but was opened before you last signed in"
            return _failed(visit, 403, reason)
        if not posted:
            visit.restore_draft()
            if visit.draft and visit.draft.unsent:
                return visit.page("unsent")
        if store and (posted or visit.caller.may("operate")):
            engine = self._backend.engine
            with before_writing() if posted else nullcontext():
                visit.offers = Offers(engine, await engine.key_rules.types())
        return await view(visit)

    async def no_page(self, visit: Visit) -> Response:
        if any(it.match(visit.path) for it in self._forms):
            return visit.redirect(visit.form_page)
        raise BadInput("not_found", "the console has no such page")

    def _session(self, request: Request) -> Session | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._sessions.of_bearer(token.strip())
        return self._sessions.of_cookie(request.cookies.get(self._sessions.cookie_name, ""))

    async def sign_in(self, visit: Visit) -> Response:
        then = visit.typed("then") if _OWN_PATH.fullmatch(visit.typed("then")) else "/"
        try:
            cookie = self._sessions.begin(visit.typed("token"))
        except Denied as refusal:
            log.warning("a sign-in to the console was refused", reason=str(refusal))
            return visit.page("sign_in", refusal, then=then)
        # With 307 the browser takes the form that was interrupted to its own address again.
        response = RedirectResponse(visit.url(then), 307 if visit.fields else 303)
        visit.set_cookie(response, self._sessions.cookie_name, cookie, "/")
        return response

    async def sign_out(self, visit: Visit) -> Response:
        response = visit.redirect("/")
        response.delete_cookie(self._sessions.cookie_name, path=visit.url("/"))
        for name, page in visit.request.cookies.items():
            if _OWN_PATH.fullmatch(page) and name == pointer_name(page):
                visit.delete_draft(response, page)
        return response


def _asset(name: str, media_type: str) -> View:
    async def serve(_: Visit) -> Response:
        content = files("onceward.console").joinpath("static", name).read_bytes()
        return Response(content, media_type=media_type)

    return serve


def _refused(visit: Visit, refusal: BadInput) -> Response:
    """A form's page cannot show the refusal if that page is itself missing or forbidden."""
    status, reason = status_of(refusal), str(refusal)
    if visit.posted and visit.session and visit.fields and status not in (401, 403, 404):
        draft = Draft(visit.path, visit.fields, status, reason)
        if response := visit.lead_back(draft):
            return response
    return visit.page("trouble", status=status, code=status, reason=reason)


def _failed(visit: Visit, status: int, reason: str, *, in_doubt: bool = False) -> Response:
    if not (visit.posted and visit.session and visit.fields):
        return visit.page("trouble", status=status, code=status, reason=reason)
    visit.draft = Draft(visit.path, visit.fields, status, reason, True, in_doubt)
    return visit.lead_back(visit.draft) or visit.page("unsent")
