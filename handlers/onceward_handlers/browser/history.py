"""Finding a submission in the site's own history, and telling when its absence is proven."""

import secrets
from collections.abc import Callable
from contextlib import suppress

import httpx2
from playwright.async_api import Error, Page

from onceward_handlers.browser.config import History
from onceward_handlers.browser.session import Session, Tab, visible
from onceward_handlers.common.web import MAX_PAGES

_STANDARD_NEXT = "a[rel~=next], link[rel~=next]"


async def find_rows(
    session: Session, account: str, history: History, key: str, url_for: Callable[[str], httpx2.URL]
) -> list[str]:
    """The text of each row that holds the key. Raises if the history cannot tell."""
    async with session.tab(account, url_for(key)) as tab:
        found = await _read_pages(session, tab, history, key)
        # "Nothing found for KEY" holds the key too, and shows itself by doing so for any other.
        unused = secrets.token_hex(16)
        if found and url_for(unused) != url_for(key):
            echoes: list[str] = []
            with suppress(Error, ValueError):  # A page that shows no list repeats nothing.
                await session.visit(tab.page, url_for(unused))
                echoes = await _matches(tab.page, history, unused)
            if echoes:
                raise ValueError("history.rows matches a row that repeats the search; leave it out")
        return found


async def _read_pages(session: Session, tab: Tab, history: History, key: str) -> list[str]:
    found: list[str] = []
    page = tab.page
    for _ in range(MAX_PAGES):
        rows = await _matches(page, history, key)
        if not (found or rows):
            await tab.require_whole()  # Many pages show an empty list until then, or instead.
            if not (rows := await _matches(page, history, key)):
                await _require_list(page, history, key)
        found += rows
        links = page.locator(history.next) if history.next else None
        if not (found or (links and await links.count())):
            links = page.locator(_STANDARD_NEXT)
        if not (links and await links.count()):
            return found
        href = await links.first.get_attribute("href")
        if not (href and await session.visit(page, httpx2.URL(page.url).join(href))):
            raise ValueError("history.next is no link to a page that the account can read")
    raise ValueError(f"the history has more than {MAX_PAGES} pages; narrow its query")


async def _matches(page: Page, history: History, key: str) -> list[str]:
    await page.locator(history.ready).first.wait_for(state="attached")
    rows = page.locator(history.rows).filter(has_text=key)
    return await rows.all_inner_texts()


async def _require_list(page: Page, history: History, key: str) -> None:
    """A selector that a redesign has outdated must not read as an empty list."""
    if history.empty and await visible(page, history.empty).count():
        return
    remedy = "correct history.rows, or name the site's message for no results in history.empty"
    if not await page.locator(history.rows).count():
        raise ValueError(f"the history shows no rows; {remedy}")
    if await page.get_by_text(key).count():
        raise ValueError(f"the history shows the key outside its rows; {remedy}")
