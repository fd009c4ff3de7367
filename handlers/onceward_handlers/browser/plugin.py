"""Filling in a form, submitting it once, and finding it in the site's own history."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Any

import httpx2
from playwright.async_api import Locator, Page, Route
from pydantic import BaseModel

from onceward import Context, Handler, NotApplied, Rejected, Resource, effect, resource
from onceward_handlers.browser.config import Form, History, Place, Site, Submission
from onceward_handlers.browser.network import Network, show
from onceward_handlers.browser.session import Session, Tab
from onceward_handlers.common import template
from onceward_handlers.common.actions import Payload
from onceward_handlers.common.config import by_provider
from onceward_handlers.common.outcomes import Ambiguous, Meaning
from onceward_handlers.common.web import MAX_PAGES

_MAX_TEXT_CHARS = 300
# Here `applied` only lets the page see the answer, and the page decides. A 307 or 308 is not
# among them, since it asks for a second write.
_SHOWN: dict[int, Meaning] = dict.fromkeys((202, 301, 302, 303, 400, 422), "applied")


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

    return resource(chromium)


def _declare(
    type: str, action: Submission, provider: str, network: Network, session: Resource[Session]
) -> Handler:
    form, history, web = action.form, action.history, network.site

    def address(place: Place, values: template.Values) -> httpx2.URL:
        path = template.fill_path(place.path, values)
        return web.at(path, template.fill_pairs(place.query, values))

    @effect(provider=provider, timeout=action.timeout, settle=action.settle)
    async def submit(key: str, payload: Payload) -> Submitted | None:
        values = template.values_of(payload, key)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(action.timeout * 2 / 3):
                    opening = session().tab(payload["account"], address(form, values))
                    tab = await stack.enter_async_context(opening)
                    target = web.at(template.fill_path(form.posts_to or form.path, values))
                    route = await _fill_in(tab, form, values, target)
            except Exception as error:  # The tab has let no write out.
                raise NotApplied(f"before the form was sent: {_cause(error)}") from None
            answer = await network.write(route.request)
            answer.require_applied(_SHOWN | form.statuses)
            await show(route, answer)
            return await _outcome(tab.page, form)

    if history:

        @submit.lookup(proves_absence=history.proves_absence)
        async def find(key: str, payload: Payload) -> list[Submitted]:
            url = address(history, template.values_of(payload, key))
            async with session().tab(payload["account"], url) as tab:
                return await _read_history(session(), tab, history, key)

    async def run(ctx: Context, payload: Payload) -> Submitted | None:
        for path in (form.path, form.posts_to, history and history.path):
            template.fill_path(path or "", template.values_of(payload, "key"))
        return await ctx.perform(submit, payload)

    return action.declare(type, run, uses=[*network.clients, session], lane="account")


async def _fill_in(tab: Tab, form: Form, values: template.Values, target: httpx2.URL) -> Route:
    """Returns the request that the click made, which has not left the browser."""
    page = tab.page
    for selector, text in template.fill_pairs(form.fill, values).items():
        await page.locator(selector).fill(text)
    for selector, option in template.fill_pairs(form.select, values).items():
        await page.locator(selector).select_option(option)
    for selector in form.tick:
        await page.locator(selector).check()
    for name, sign in (("applied", form.applied), ("rejected", form.rejected)):
        if sign and await _visible(page, sign).count():
            raise ValueError(f"form.{name} matches before the click, so it would prove nothing")
    held = tab.hold_write(target.path)
    await page.locator(form.click).click(no_wait_after=True)
    return await held


async def _outcome(page: Page, form: Form) -> Submitted:
    applied = _visible(page, form.applied)
    rejected = _visible(page, form.rejected) if form.rejected else None
    await (applied.or_(rejected) if rejected else applied).first.wait_for(timeout=0)
    # A success can quote text that `rejected` matches, above its own confirmation.
    await page.wait_for_load_state("domcontentloaded")
    if texts := await applied.all_inner_texts():
        return Submitted(text=_short(texts[0]))
    if rejected and (texts := await rejected.all_inner_texts()):
        raise Rejected(_short(texts[0]))
    raise Ambiguous("the page's message went away before it was read")


def _visible(page: Page, selector: str) -> Locator:
    """Many pages hold both messages all along, and show one."""
    return page.locator(selector).filter(visible=True)


async def _read_history(session: Session, tab: Tab, history: History, key: str) -> list[Submitted]:
    found, page = [], tab.page
    for _ in range(MAX_PAGES):
        await page.locator(history.ready).first.wait_for(state="attached")
        rows = page.locator(history.rows).filter(has_text=key)
        found += [Submitted(text=_short(text)) for text in await rows.all_inner_texts()]
        if tab.failed_read and not found:  # Many pages show an empty list then.
            raise ValueError(f"the history page could not read {tab.failed_read}")
        link = page.locator(history.next).first if history.next else None
        if link is None or not await link.count():
            return found
        href = await link.get_attribute("href")
        if not (href and await session.visit(page, httpx2.URL(page.url).join(href))):
            raise ValueError("history.next is no link to a page that the account can read")
    raise ValueError(f"the history has more than {MAX_PAGES} pages; narrow its query")


def _short(text: str) -> str:
    return " ".join(text.split())[:_MAX_TEXT_CHARS]


def _cause(error: Exception) -> str:
    """Without the rest of Playwright's log, which quotes what was typed."""
    first, *log = str(error).splitlines() or ["no request to posts_to was made in time"]
    awaited = [line.strip(" -") for line in log if "waiting for locator" in line]
    return " ".join([first, *awaited[:1]])
