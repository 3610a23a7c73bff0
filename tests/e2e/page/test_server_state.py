"""What the page says as the server stops, restarts, changes its key or runs out of context."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import KEY, ask, button, change_next_request, saying, show, wait_for_model
from tests.support.server import wait_until

pytestmark = [pytest.mark.page, pytest.mark.cpu_backend]


def test_the_time_to_first_token_is_the_servers(page, server):
    def totals():
        metric = server.scrape()
        return [metric(f"time_to_first_token_seconds_{part}") for part in ("sum", "count")]

    ask(page, saying(server, "Hi."))
    page.reload()
    expect(page.locator("#first-token-note")).to_contain_text("since start")
    before = totals()
    for _ in range(2):
        server.chat(max_tokens=1)
    show(page, "Server")
    expect(page.locator("#first-token-note")).to_have_text("Mean of 2 replies, last minute")
    mean = (totals()[0] - before[0]) / 2
    shown = f"{mean * 1000:,.0f} ms" if mean < 1 else f"{mean:.1f} s"
    expect(page.locator("#first-token")).to_have_text(shown)
    expect(page.locator("#first-token-bars .hot").first).to_be_visible()


def test_a_shutdown_is_shown_even_where_a_proxy_hides_the_metrics(page):
    page.is_altered = True
    page.expected_errors.extend(["status of 404", "status of 503"])
    page.route("**/metrics", lambda route: route.fulfill(status=404))
    expect(page.get_by_role("status")).to_have_text("The metrics are hidden")
    body = {"error": {"message": "The server is shutting down."}}
    page.route("**/health", lambda route: route.fulfill(status=503, json=body))
    expect(page.get_by_role("status")).to_have_text("The server is shutting down.")


def test_a_shutdown_and_a_restart_with_a_context_that_fills(page, server):
    page.expected_errors.extend(["net::ERR_", "status of 503", "status of 400"])
    expect(page.locator("#context")).to_have_text("65,536-token context")
    with server.connect(max_tokens=None, **server.endless):
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.terminate()
        expect(page.get_by_role("status")).to_have_text("The server is shutting down.")
        expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
    server.restart("--max-model-len", 99)
    expect(page.locator("#context")).to_have_text("99-token context")
    expect(page.get_by_role("status")).to_have_text("Live")

    expect(ask(page, "word " * 200).locator(".advice")).to_contain_text("Shorten it")
    change_next_request(page, **server.endless)
    expect(ask(page, "Go on.").locator(".advice")).to_contain_text("Start a new chat")
    turn = ask(page, "More.")
    expect(turn.get_by_role("alert")).to_contain_text(re.compile("99 tokens.*HTTP 400"))
    expect(turn.locator(".advice")).to_contain_text("Start a new chat")


def test_a_key_that_is_replaced_leaves_the_focus_in_the_message(page, server):
    page.expected_errors.extend(["net::ERR_", "status of 401"])
    page.locator("#message").press_sequentially("Half a ")
    server.restart(key="another-key")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.keyboard.type("sentence")
    expect(page.locator("#message")).to_have_value("Half a sentence")
    expect(page.get_by_label("API key")).to_have_value("")
    page.get_by_label("API key").fill("another-key")
    button(page, "Use key").click()
    wait_for_model(page)
    expect(page.locator("#message")).to_be_focused()
    page.evaluate(
        "(key) => sessionStorage.setItem('hotslot-api-key', key)", KEY
    )  # For the next test.
