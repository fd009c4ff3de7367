"""Chromium, the accounts that are logged in with it, and pages that cannot write unasked."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx2
from playwright.async_api import (
    Browser,
    BrowserContext,
    Error,
    Page,
    Playwright,
    Route,
    WebSocketRoute,
    async_playwright,
)

from onceward_handlers.browser.config import Site
from onceward_handlers.common.web import Web

# Without these, Chromium calls its maker's servers at every start.
_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync")
_MAX_LOGIN_CHECK_MS = 3000


class Tab:
    """A page whose reads go to the site. Its one awaited write is held; any other is refused."""

    def __init__(self, page: Page, site: Site, web: Web) -> None:
        self.page = page
        self.logging_in = False
        self._web = web
        self._reads = {web.at(path).path for path in site.reads_by_post}
        self._others = {_origin(httpx2.URL(url)) for url in site.also_load_from}
        self._awaited: tuple[str, asyncio.Future[Route]] | None = None

    def hold_write(self, path: str) -> "asyncio.Future[Route]":
        self._awaited = path, asyncio.get_running_loop().create_future()
        return self._awaited[1]

    async def guard(self, route: Route) -> None:
        url, reads = httpx2.URL(route.request.url), route.request.method in ("GET", "HEAD")
        own = self._web.owns(url)
        if own and not reads and self._awaited and self._awaited[0] == url.path:
            (_, held), self._awaited = self._awaited, None
            if not held.done():
                held.set_result(route)
                return
        harmless = reads or self.logging_in or (own and url.path in self._reads)
        with suppress(Error):  # The page has been closed.
            if harmless and (own or _origin(url) in self._others):
                await route.continue_()
            else:
                await route.abort("aborted")  # Unlike other errors, this leaves the page as it is.


class Session:
    """Chromium starts at the first use, and again after a crash."""

    def __init__(self, site: Site, web: Web) -> None:
        self._site, self._web = site, web
        self._driver: Playwright | None = None
        self._browser: Browser | None = None
        self._contexts: dict[str, BrowserContext] = {}
        self._starting = asyncio.Lock()
        self._logins: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._pages = asyncio.Semaphore(site.max_pages)

    async def close(self) -> None:
        async with self._starting:
            if self._browser:
                with suppress(Error):
                    await self._browser.close()
            if self._driver:
                await self._driver.stop()

    @asynccontextmanager
    async def tab(self, account: str, url: httpx2.URL) -> AsyncIterator[Tab]:
        """A page at `url`, on which the account is seen to be logged in."""
        if account not in self._site.accounts:
            raise LookupError(f"this sidecar serves the lane {account} but has no such account")
        async with self._pages:
            # A send that runs out of time must not leave a browser half started.
            page = await (await asyncio.shield(self._context(account))).new_page()
            try:
                tab = Tab(page, self._site, self._web)
                await page.route("**/*", tab.guard)
                if not await self.visit(page, url):
                    async with self._logins[account]:
                        await self._log_in(tab, account, url)
                yield tab
            finally:
                with suppress(Error):
                    await page.close()

    async def visit(self, page: Page, url: httpx2.URL) -> bool:
        """Whether the page loads and shows the account as logged in."""
        response = await page.goto(str(url))
        if response and not (response.ok or response.status in (401, 403)):
            raise ValueError(f"{url.path} answered HTTP {response.status}")
        site = self._site
        logged_in = page.locator(site.logged_in)
        either = logged_in.or_(page.locator(site.login.password)) if site.login else logged_in
        with suppress(Error):
            await either.first.wait_for(state="attached", timeout=_MAX_LOGIN_CHECK_MS)
        return bool(response and response.ok and await logged_in.count())

    async def _log_in(self, tab: Tab, name: str, url: httpx2.URL) -> None:
        page, login, account = tab.page, self._site.login, self._site.accounts[name]
        if not (login and account.username and account.password):
            raise PermissionError(f"the account {name} is logged out; renew its storage_state")
        # Another page may have logged in while this one waited.
        if not await self.visit(page, self._web.at(login.path, login.query)):
            await page.locator(login.username).fill(account.username)
            await page.locator(login.password).fill(account.password.get_secret_value())
            tab.logging_in = True
            await page.locator(login.click).click()
            await page.locator(self._site.logged_in).first.wait_for(state="attached")
            tab.logging_in = False
        if not await self.visit(page, url):
            raise PermissionError(f"the account {name} cannot open {url.path}")

    async def _context(self, account: str) -> BrowserContext:
        site = self._site
        async with self._starting:
            if not (self._browser and self._browser.is_connected()):
                self._contexts.clear()
                self._driver = self._driver or await async_playwright().start()
                self._browser = await self._driver.chromium.launch(
                    executable_path=site.chromium,
                    args=[*_QUIET, "--disable-quic", "--disable-gpu"],
                    chromium_sandbox=site.sandbox,
                    proxy={"server": site.proxy} if site.proxy else None,
                )
            if account not in self._contexts:
                context = await self._browser.new_context(
                    storage_state=site.accounts[account].storage_state,
                    service_workers="block",
                    accept_downloads=False,
                )
                # Sooner than a send's deadline, so that the error names what was waited for.
                context.set_default_timeout(site.shortest_timeout * 1000 / 3)
                # Each tab's own guard comes first. These are for pop-ups, and for sockets.
                await context.route("**/*", lambda route: route.abort())
                await context.route_web_socket("**/*", _leave_unconnected)
                self._contexts[account] = context
            return self._contexts[account]


def _leave_unconnected(_: WebSocketRoute) -> None:
    """A routed socket reaches no server unless it is told to."""


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
