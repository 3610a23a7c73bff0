"""The message box, the settings and the reasoning fold."""

import pytest
from playwright.sync_api import expect

from tests.support.page import (
    ask,
    button,
    change_next_request,
    finished,
    press_twice,
    saying,
    send,
    show,
    start_endless_reply,
    wait_for_model,
)

pytestmark = [pytest.mark.page, pytest.mark.cpu_backend]


def test_a_double_click_on_send_does_not_stop_the_reply(page, server):
    change_next_request(page, **server.endless)
    page.locator("#message").fill("Go on.")
    press_twice(page, "Send")
    expect(page.locator(".answer")).to_contain_text("onward " * 20)
    expect(button(page, "Stop")).to_be_visible()


def test_a_double_click_on_stop_does_not_send_the_draft(page, server):
    start_endless_reply(page, server)
    page.locator("#message").fill("A draft")
    press_twice(page, "Stop")
    expect(finished(page).locator(".figures")).to_contain_text("Stopped")
    expect(page.locator("#message")).to_have_value("A draft")
    assert page.evaluate("sent.length") == 1


def test_a_held_enter_on_send_is_one_press(page, server):
    change_next_request(page, **server.endless)
    page.locator("#message").fill("Go on.")
    button(page, "Send").focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator(".answer")).to_contain_text("onward " * 20)
    expect(button(page, "Stop")).to_be_visible()


def test_a_bad_setting_is_named_with_its_range(page):
    whole = "a whole number from -9,007,199,254,740,991 to 9,007,199,254,740,991"
    page.locator("#message").fill("Hi")
    button(page, "Settings").click()
    for label, value, rule in [
        ("Temperature", "5", "a number from 0 to 2"),
        ("Temperature", "warm", "a number from 0 to 2"),
        ("Seed", "1.5", whole),
        ("Repetition penalty", "0", "a number from 0.01 to 100"),
        ("Max tokens", "1,000", "a whole number of at least 1"),
    ]:
        page.get_by_label(label).fill(value)
        button(page, "Send").click()
        expect(page.get_by_text(f"{label} must be {rule}.")).to_be_in_viewport()
        expect(page.get_by_label(label)).to_be_focused()
        expect(page.get_by_label(label)).to_be_in_viewport(ratio=0.5)
        page.get_by_label(label).fill("")
    assert page.evaluate("sent.length") == 0
    page.get_by_label("Temperature").fill(" 0,5")
    assert send(page, "Hi")["temperature"] == 0.5


def test_after_back_the_settings_that_are_sent_are_those_shown(page, server):
    button(page, "Settings").click()
    page.get_by_label("Max tokens").fill("2")
    button(page, "Settings (1)").click()
    expect(page.get_by_text("Max tokens 2")).to_be_visible()
    # A page with this listener is loaded again, which is when a browser restores its fields.
    page.evaluate("addEventListener('unload', () => {})")
    page.expected_errors.append("status of 401")  # A bare image makes Chromium ask for a favicon.
    page.goto(f"{server.url}/page/icon.svg")
    page.go_back()
    wait_for_model(page)
    limit = send(page, saying(server, "One two three.")).get("max_completion_tokens")
    expect(page.locator("#settings-summary")).to_have_text(f"Max tokens {limit}" if limit else "")
    expect(page.locator("#show-settings")).to_have_text("Settings (1)" if limit else "Settings")


def test_reasoning_stays_unfolded_while_it_streams(page, server):
    turn = page.locator("article")
    send(page, saying(server, f"<think>{'2*3*4 is **24**. ' * 30}</think>Done."))
    expect(turn.locator("details p")).to_be_hidden()
    turn.get_by_text("Reasoning").click()
    expect(finished(page).locator(".answer")).to_have_text("Done.")
    assert turn.locator("details p").inner_text() == " ".join(["2*3*4 is 24."] * 30)
    turn.get_by_text("Reasoning").click()
    expect(turn.locator("details p")).to_be_hidden()


def test_no_part_of_the_page_scrolls_sideways(page, server):
    overflowing = """[...document.querySelectorAll("html, #log, #live, #history")]
      .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"""
    ask(page, "y" * 90 + saying(server, f"{'x' * 80} ${'z' * 80}$\n```\n{'=' * 80}"))
    button(page, "Edit").click()
    for part in ("History", "Server", "Chat"):
        show(page, part)
        assert page.evaluate(overflowing) == []
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
