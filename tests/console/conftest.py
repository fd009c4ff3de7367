"""One sidecar on real servers and one browser, shared by the tests of this package."""

import uuid

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.desk import SETTINGS, TOKENS, Desk
from tests.support.chromium import QUIET_FLAGS, lean_chromium
from tests.support.provider import Provider
from tests.support.sidecars import PATIENCE_S, Fleet


@pytest.fixture(scope="package")
def desk(kafka, redis_url, tmp_path_factory):
    namespace, folder = f"t{uuid.uuid4().hex[:12]}", tmp_path_factory.mktemp("console")
    with (
        Provider() as provider,
        Fleet(kafka, redis_url, namespace, folder, provider, **SETTINGS) as fleet,
        httpx2.Client(trust_env=False, timeout=PATIENCE_S) as http,
    ):
        yield Desk(fleet, provider, http)


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, in async tests' way.
def browser():
    path = lean_chromium()
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


@pytest.fixture(scope="module")
def idle_tabs(browser):
    """Each has a profile of its own. They are reused, since a new one takes about a second."""
    return []


@pytest.fixture
def visit(browser, idle_tabs, desk):
    """Opens a page with no cookie but that of a new session, and with none if `name` is None."""
    tabs = []

    def open_page(name, path="/", viewport=None):
        tabs.append(page := idle_tabs.pop() if idle_tabs else browser.new_context().new_page())
        page.context.set_default_timeout(PATIENCE_S * 1000)
        page.context.clear_cookies()
        page.set_viewport_size(viewport or {"width": 1280, "height": 720})
        if name:
            page.request.post(f"{desk.url}/sign-in", form={"token": TOKENS[name]}, max_redirects=0)
        page.goto(desk.url + path)
        return page

    yield open_page
    idle_tabs += tabs
