"""Headless stock browsers, and a tab that notes all that its page asks for or complains of."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

DEADLINE_MS = 60_000
PROGRAMS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--disable-gpu",
]
# Playwright itself turns off updates and telemetry. The tests use addresses, and need no names.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "ui.prefersReducedMotion": 1,
}
# Firefox's driver emulates no touch screen, but these bits set what its media queries answer.
_FIREFOX_POINTERS = {"phone": 0b001, "desktop": 0b110}


@contextmanager
def launched(name, size):
    """While this is open its thread has a running event loop, in which no async test can start."""
    expect.set_options(timeout=DEADLINE_MS)
    program = PROGRAMS[name]
    assert program, f"{name} is not on the PATH"
    with sync_playwright() as playwright:
        if name == "chromium":
            browser = playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)
        else:
            pointers = ("ui.primaryPointerCapabilities", "ui.allPointerCapabilities")
            preferences = _FIREFOX_PREFERENCES | dict.fromkeys(pointers, _FIREFOX_POINTERS[size])
            # This channel speaks WebDriver BiDi, and so needs no patched build.
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences
            )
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
        strays = [url for url in urls if not url.startswith((f"{origin}/", "data:"))]
        faults = [text for text in errors if not any(part in text for part in expected)]
        for notes in (urls, errors, expected):
            notes.clear()
        assert not strays, strays
        assert not faults, faults

    # Without a graphics card, animations cost more than the rest of a test.
    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.set_default_timeout(DEADLINE_MS)
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.check, page.expected_errors = check, expected
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    check()
