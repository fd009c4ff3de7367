"""One sidecar on real servers and one browser, shared by the tests of this package."""

import uuid

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.desk import SETTINGS, TOKENS, Desk
from tests.support.chromium import QUIET_FLAGS, chromium_path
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
    path = chromium_path()
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_FLAGS)


@pytest.fixture
def visit(browser, desk):
    """Opens a page in a new browser profile, signed in through the form unless `name` is None."""
    contexts = []

    def open_page(name, path="/", **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.goto(desk.url + path)
        if name:
            page.get_by_label("Token").fill(TOKENS[name])
            page.get_by_role("button", name="Sign in").click()
            expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
