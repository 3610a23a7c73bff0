"""Headless Chromium, and a tab that notes all that its page asks for or complains of."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

DEADLINE_MS = 60_000
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--disable-gpu",
]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="no chromium is on PATH")


@contextmanager
def chromium():
    """While this is open its thread has a running event loop, in which no async test can start."""
    expect.set_options(timeout=DEADLINE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def watched_page(browser, origin, **options):
    """Fails if the page calls another origin, throws, or logs an error.

    That is checked at the end, and by `page.check()`. Chromium itself logs each failed request, so
    a test adds a part of each line that it causes to `page.expected_errors`.
    """
    urls, errors, expected = [], [], []

    def check():
        strays = [url for url in urls if not url.startswith(f"{origin}/")]
        faults = [text for text in errors if not any(part in text for part in expected)]
        for notes in (urls, errors, expected):
            notes.clear()
        assert not strays, strays
        assert not faults, faults

    with browser.new_context(**options) as context:
        context.set_default_timeout(DEADLINE_MS)
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.check, page.expected_errors = check, expected
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    check()
