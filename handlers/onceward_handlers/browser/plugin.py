"""Filling in a form, submitting it once, and finding it in the site's own history."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, suppress
from typing import Any

import httpx2
from playwright.async_api import Page, Route
from pydantic import BaseModel

from onceward import Context, Handler, NotApplied, Rejected, Resource, effect, resource
from onceward_handlers.browser.config import Form, Place, Site, Submission
from onceward_handlers.browser.history import find_rows
from onceward_handlers.browser.network import Network, show
from onceward_handlers.browser.session import Session, Tab, visible
from onceward_handlers.common import template
from onceward_handlers.common.actions import Payload, cap
from onceward_handlers.common.config import by_provider
from onceward_handlers.common.outcomes import Ambiguous, Meaning
from onceward_handlers.common.web import Answer

_MAX_TEXT_CHARS = 300
# Here `applied` only lets the page see the answer, and the page decides. A 307 or 308 is not
# among them, since it asks for a second write.
_SHOWN: dict[int, Meaning] = dict.fromkeys((202, 301, 302, 303, 400, 422), "applied")
_PASSWORD_FIELD = re.compile(rb"<input[^<>]*\stype=[\"']?password", re.IGNORECASE)
_TOO_LONG = """(it, text) => {
    const limit = (it.control ?? it).maxLength;
    return limit >= 0 && text.length > limit;
}"""


class Submitted(BaseModel):
    text: str
    """What the site showed: its confirmation, or the row in its history."""


def build(section: Any) -> Iterator[Handler]:
    for name, site in by_provider(Site, section).items():
        network = Network(site)
        session = _session(site, network)
        for type, action in site.actions.items():
            yield _declare(type, action, name, network, session)


def _session(site: Site, network: Network) -> Resource[Session]:
    async def chromium() -> AsyncIterator[Session]:
        session = Session(site, network)
        try:
            yield session
        finally:
            await session.close()

    made = resource(chromium)
    made.alive(Session.is_alive)
    return made


def _declare(
    type: str, action: Submission, provider: str, network: Network, session: Resource[Session]
) -> Handler:
    form, history, web = action.form, action.history, network.site

    def address(place: Place, values: template.Values) -> httpx2.URL:
        path = template.fill_path(place.path, values)
        return web.at(path, template.fill_pairs(place.query, values))

    async def find(key: str, payload: Payload) -> list[Submitted]:
        if not history:
            return []

        def url_for(sought: str) -> httpx2.URL:
            return address(history, template.values_of(payload, sought))

        rows = await find_rows(session(), payload["account"], history, key, url_for)
        return [Submitted(text=_short(text)) for text in rows]

    async def send_form(values: template.Values, account: str) -> Submitted:
        async with AsyncExitStack() as stack:
            url, before_click = address(form, values), None
            try:
                async with asyncio.timeout(action.timeout * 2 / 3):
                    tab = await stack.enter_async_context(session().tab(account, url))
                    target = web.at(template.fill_path(form.posts_to or form.path, values))
                    await _fill_in(tab.page, form, values)
                    held, before_click = tab.hold_write(target.path), tab.passed_on
                    await tab.page.locator(form.click).click(no_wait_after=True)
                    route = await held
            except Exception as error:
                if before_click is not None and tab.passed_on > before_click:
                    doubt = "a read that followed the click may have saved the form"
                    raise Ambiguous(f"{_cause(error)}; {doubt}") from None
                raise NotApplied(f"before the form was sent: {_cause(error)}") from None
            return await _send(session(), network, tab, route, form, url)

    @effect(provider=provider, timeout=action.timeout, settle=action.settle)
    @action.takes_payload
    async def submit(key: str, payload: Payload) -> Submitted | None:
        try:
            return await send_form(template.values_of(payload, key), payload["account"])
        except Rejected:
            with suppress(Exception):  # A site can save a form, and then show an error.
                if found := await find(key, payload):
                    return found[0]
            raise

    if history:
        submit.lookup(proves_absence=history.proves_absence)(find)

    async def run(ctx: Context, payload: Payload) -> Submitted | None:
        for path in (form.path, form.posts_to, history and history.path):
            template.fill_path(path or "", template.values_of(payload, "key"))
        return await ctx.perform(submit, payload)

    cap(submit, action.budgets, action.fields)
    return action.declare(type, run, uses=[*network.clients, session], lane="account")


async def _fill_in(page: Page, form: Form, values: template.Values) -> None:
    for selector, text in template.fill_pairs(form.fill, values).items():
        if await page.locator(selector).evaluate(_TOO_LONG, text):  # It could lose the key.
            raise ValueError(f"the field {selector} would cut its text short")
        await page.locator(selector).fill(text)
    for selector, option in template.fill_pairs(form.select, values).items():
        await page.locator(selector).select_option(option)
    for selector in form.tick:
        await page.locator(selector).check()
    for name, sign in (("applied", form.applied), ("rejected", form.rejected)):
        if sign and await visible(page, sign).count():
            raise ValueError(f"form.{name} matches before the click, so it would prove nothing")


async def _send(
    session: Session, network: Network, tab: Tab, route: Route, form: Form, form_url: httpx2.URL
) -> Submitted:
    """Let the held write out, and believe the page only where the answer bears it out."""
    page, by_script = tab.page, not route.request.is_navigation_request()
    early = by_script and await visible(page, form.applied).count()
    answer = await network.write(route.request)
    answer.require_applied(_SHOWN | form.statuses)
    # A script may take any answer for a success, or not wait for one.
    if early:
        raise Ambiguous("form.applied matched before the site had answered")
    if by_script and _is_login_form(answer):
        raise Ambiguous("the site answered with a login form")
    await show(route, answer)
    submitted = await _outcome(session, page, form)
    if answer.status >= 400 and answer.status not in form.statuses:
        raise Ambiguous(f"the page showed a success after HTTP {answer.status}")
    if by_script and 300 <= answer.status < 400 and not await session.visit(page, form_url):
        raise Ambiguous("the site answered with a redirect, and the account is logged out")
    return submitted


def _is_login_form(answer: Answer) -> bool:
    is_page = "html" in answer.headers.get("content-type", "")
    return is_page and bool(_PASSWORD_FIELD.search(answer.body))


async def _outcome(session: Session, page: Page, form: Form) -> Submitted:
    applied = visible(page, form.applied)
    rejected = visible(page, form.rejected) if form.rejected else None
    await (applied.or_(rejected) if rejected else applied).first.wait_for(timeout=0)
    # A success can quote text that `rejected` matches, above its own confirmation.
    await page.wait_for_load_state("domcontentloaded")
    if await session.asks_to_log_in(page):
        raise Ambiguous("the site answered with a login form")
    if texts := await applied.all_inner_texts():
        return Submitted(text=_short(texts[0]))
    if rejected and (texts := await rejected.all_inner_texts()):
        raise Rejected(_short(texts[0]))
    raise Ambiguous("the page's message went away before it was read")


def _short(text: str) -> str:
    return " ".join(text.split())[:_MAX_TEXT_CHARS]


def _cause(error: Exception) -> str:
    """Without the rest of Playwright's log, which quotes what was typed."""
    first, *log = str(error).splitlines() or ["no request to posts_to was made in time"]
    awaited = [line.strip(" -") for line in log if "waiting for locator" in line]
    return " ".join([first, *awaited[:1]])
