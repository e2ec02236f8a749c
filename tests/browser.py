"""A real browser, for the pages that the product makes."""

import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]


@pytest.fixture
def page():
    """A Chromium tab. `page.requested` lists its requests, and no script may fail in it."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        tab, errors = browser.new_page(), []
        tab.requested = []
        tab.on("request", lambda request: tab.requested.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert not errors


def fits_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
