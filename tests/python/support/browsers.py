"""Drives the gateway's page in headless Chromium."""

import contextlib
import shutil
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 740}
PATIENCE_MS = 60_000
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    """Playwright keeps an event loop in this thread meanwhile, so hold it for one module only."""
    path = shutil.which("chromium") or pytest.skip("put `chromium` on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser,
    ):
        yield browser


class Visitor:
    """A tab of its own browser profile. It notes script errors and requests to other origins."""

    def __init__(self, browser, gateway, **options):
        self.gateway, self.origin = gateway, gateway.url
        self.context = browser.new_context(**{"viewport": LAPTOP} | options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.requests, self.errors = [], []
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", self._note)
        self.main = self.page.get_by_role("main")

    def _note(self, message):
        is_failed_call = "/-/api/" in message.location["url"]  # The page explains those itself.
        if message.type in ("error", "warning") and not is_failed_call:
            self.errors.append(message.text)

    def open(self, view="", **parameters):
        self.page.goto(f"{self.origin}/#/{view}?{urlencode(parameters, quote_via=quote)}")
        return self

    def find(self, role, name):
        return self.page.get_by_role(role, name=name, exact=True)

    def rows(self, table):
        return self.find("table", table).locator("tbody tr")

    def fact(self, term):
        return self.main.locator(f"dt:text-is('{term}') + dd")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tab_to(self, target):
        expect(target).to_be_visible()
        for _ in range(60):
            self.press("Tab")
            if target.evaluate("it => it === document.activeElement"):
                return
        pytest.fail(f"the Tab key does not reach {target}")

    def use_token(self, token):
        self.main.get_by_label("Access token").fill(token)
        self.press("Enter")

    def download(self, path):
        with self.page.expect_download() as started:
            self.find("link", path).click()
        return started.value

    def node_count(self):
        return self.page.evaluate("document.querySelectorAll('*').length")

    def scrolls_sideways(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")

    def leave(self):
        self.context.close()
        assert not self.errors, self.errors
        outside = [url for url in self.requests if not url.startswith(f"{self.origin}/")]
        assert not outside, outside
