"""One browser tab and one server for many tests, since a new one takes long to start."""

import os

import pytest

from tests.support.browser import PROGRAMS, SIZES, launched, watched_page
from tests.support.page import PREPARATION, PageServer, sign_in, wait_for_model

# `make test-page` sets this. Beside other tests, the browser must close with its file.
IS_MATRIX = "TEST_PAGE_MATRIX" in os.environ
SCOPE = "session" if IS_MATRIX else "module"
MATRIX = [f"{name}-{size}" for name in PROGRAMS for size in SIZES]
CLEAR_CHAT = """async () => {
  document.getElementById("new-chat").click();
  document.querySelector("nav [value=chat]").click();
  document.querySelector("#show-settings[aria-expanded=true]")?.click();
  for (const form of document.forms) form.reset();
  document.getElementById("settings").dispatchEvent(new Event("input"));
  // A reply that was running saves itself as it stops.
  while (document.getElementById("send").textContent === "Stop") {
    await new Promise(requestAnimationFrame);
  }
  const store = await import("./page/store.js");
  for (const { id } of await store.listSummaries()) await store.remove(id);
  new BroadcastChannel("hotslot-history").postMessage(null);
  window.sent = [];
}"""


@pytest.fixture(scope=SCOPE, params=MATRIX if IS_MATRIX else MATRIX[:1])
def setup(request):
    name, size = request.param.split("-")
    if not (PROGRAMS[name] or IS_MATRIX):
        pytest.skip(f"no {name} is on the PATH")
    return name, size


@pytest.fixture(scope=SCOPE)
def browser(setup):
    with launched(*setup) as browser:
        yield browser


@pytest.fixture(scope=SCOPE)
def server(tmp_path_factory):
    with PageServer(tmp_path_factory.mktemp("page")) as server:
        yield server


def restore(server):
    if is_needed := server.is_altered or server.process.poll() is not None:
        server.restart()
    return is_needed


@pytest.fixture(scope=SCOPE)
def tab(setup, browser, server):
    restore(server)
    name, size = setup
    with watched_page(browser, server.url, **SIZES[size]) as page:
        page.browser_name, page.size, page.is_altered = name, size, False
        page.context.add_init_script(PREPARATION)
        page.expected_errors.append("status of 401")
        sign_in(page, server.url)
        page.check()
        yield page
        page.expected_errors.append("net::ERR_")  # The last test may have ended the server.


@pytest.fixture
def page(tab, server):
    """An empty chat, with nothing saved.

    A reload is slow, so it is left to follow the tests that set `page.is_altered`.
    """
    tab.evaluate(CLEAR_CHAT)
    if restore(server) or tab.is_altered:
        tab.expected_errors.extend(["net::ERR_", "status of 401", "status of 503"])
        tab.reload()
        wait_for_model(tab)
        tab.check()
    tab.is_altered = False
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.check()
