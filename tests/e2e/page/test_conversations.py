"""Editing, retrying, and the conversations that the browser keeps."""

import random
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.browser import SIZES, watched_page
from tests.support.page import (
    ask,
    button,
    change_next_request,
    finished,
    press_twice,
    reload_conversation,
    saved_titles,
    saying,
    send,
    sent_by,
    show,
    sign_in,
    start_endless_reply,
    wait_until_saved,
)
from tests.support.server import user, wait_until

pytestmark = [pytest.mark.page, pytest.mark.cpu_backend]

FILL_STORAGE = """() => {
  window.put = IDBObjectStore.prototype.put;
  IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError") };
}"""
MAKE_ROOM = "() => { IDBObjectStore.prototype.put = put }"


@contextmanager
def second_tab(page, server, script=""):
    with page.context.new_page() as other:
        other.size = page.size
        other.add_init_script(script)
        sign_in(other, server.url)
        yield other


def open_saved(page, index):
    show(page, "History")
    saved_titles(page).nth(index).click()


def test_editing_an_earlier_message_keeps_the_old_conversation(page, server):
    first, edited = saying(server, "One."), saying(server, "Two.")
    ask(page, first)
    ask(page, "Next.")
    button(page, "Edit").first.click()
    expect(page.get_by_label("Edited text")).to_have_value(first)
    page.keyboard.press("Escape")
    expect(button(page, "Edit").first).to_be_focused()
    page.keyboard.press("Enter")
    page.get_by_label("Edited text").fill(edited)
    assert sent_by(page, lambda: page.keyboard.press("Control+Enter"))["messages"] == user(edited)
    expect(page.locator(".answer")).to_have_text(["Two."])
    expect(page.locator("#notices")).to_contain_text("kept in History")
    expect(saved_titles(page)).to_have_text([edited, first])
    open_saved(page, 1)
    expect(page.locator(".question")).to_have_text([first, "Next."])


def test_retry_after_an_error_takes_the_message_out_of_the_box(page, server):
    page.expected_errors.append("status of 404")
    message = saying(server, "Fine.")
    change_next_request(page, model="gone")
    ask(page, message)
    expect(page.locator("#message")).to_have_value(message)
    button(page, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["Fine."])
    expect(page.locator("#message")).to_have_value("")


def test_a_failed_retry_or_edit_keeps_the_earlier_reply(page, server):
    page.expected_errors.append("status of 404")
    first = saying(server, "One.")
    ask(page, first)
    change_next_request(page, model="gone")
    button(page, "Retry").click()
    expect(page.locator("#notices")).to_contain_text("gone")
    expect(page.locator(".answer")).to_have_text(["One."])
    expect(page.locator("#message")).to_have_value("")
    change_next_request(page, model="gone")
    button(page, "Edit").click()
    page.get_by_label("Edited text").fill("Other.")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#message")).to_have_value("Other.")
    reload_conversation(page)
    expect(page.locator(".question")).to_have_text([first])
    expect(page.locator(".answer")).to_have_text(["One."])


def test_each_conversation_keeps_its_turns_and_settings(page, server):
    first, second = f"<b>A</b> {saying(server, 'One.')}", f"B {saying(server, 'Two.')}"
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    ask(page, first)
    button(page, "New chat").click()
    page.get_by_label("System prompt").fill("")
    ask(page, second)
    reload_conversation(page)
    expect(page.locator(".answer")).to_have_text(["Two."])
    expect(saved_titles(page)).to_have_text([second, first])
    open_saved(page, 1)
    expect(page.locator(".answer")).to_have_text(["One."])
    page.reload()
    expect(page.locator(".answer")).to_have_text(["One."])
    contents = [message["content"] for message in send(page, "More.")["messages"]]
    assert contents == ["Be brief.", first, "One.", "More."]


def test_a_reload_keeps_what_a_running_reply_has_written(page, server):
    saved_reply = """async () => {
      const store = await import("./page/store.js");
      const [{ id }] = await store.listSummaries();
      return (await store.load(id)).turns[0].content;
    }"""
    page.expected_errors.append("net::ERR_")
    start_endless_reply(page, server)
    wait_until(lambda: page.evaluate(saved_reply))
    reload_conversation(page)
    expect(page.locator(".answer")).to_contain_text("onward onward")
    expect(page.locator(".figures")).to_contain_text("Interrupted")


def test_a_deletion_stops_the_reply_lasts_and_can_be_undone(page, server):
    kept = saying(server, "Kept.")
    ask(page, kept)
    button(page, "New chat").click()
    start_endless_reply(page, server)
    show(page, "History")
    press_twice(page, "Delete Go on.")
    expect(saved_titles(page)).to_have_text([kept])
    expect(page.locator("article")).to_have_count(0)
    wait_until(server.is_idle)
    button(page, "Undo").press("Enter")
    expect(saved_titles(page)).to_have_text(["Go on.", kept])
    button(page, "Delete Go on.").press("Enter")
    expect(button(page, "Undo")).to_be_focused()
    page.reload()
    expect(saved_titles(page)).to_have_text([kept])


def test_two_tabs_that_continue_one_conversation_both_keep_theirs(page, server):
    first = saying(server, "One.")
    with second_tab(page, server) as other:
        page.bring_to_front()
        ask(page, first)
        wait_until_saved(page)
        other.bring_to_front()
        open_saved(other, 0)
        finished(other)
        ask(other, "From the second tab.")
        wait_until_saved(other)
    page.bring_to_front()
    ask(page, "From the first tab.")
    expect(page.locator("#notices")).to_contain_text("both versions")
    expect(saved_titles(page)).to_have_count(2)
    for index, tab in [(1, "second"), (0, "first")]:
        open_saved(page, index)
        expect(page.locator(".question")).to_have_text([first, f"From the {tab} tab."])


def test_with_storage_blocked_the_chat_works_and_says_so(page, server):
    block = """for (const name of ["indexedDB", "sessionStorage"]) {
      Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError") } })
    }"""
    with second_tab(page, server, block) as other:
        expect(ask(other, saying(server, "Fine.")).locator(".answer")).to_have_text("Fine.")
        expect(other.locator("#notices")).to_contain_text("conversations are not saved")
        assert len(send(other, "More.")["messages"]) == 3


def test_with_storage_full_nothing_is_lost_once_there_is_room(page, server):
    first = saying(server, "One.")
    ask(page, first)
    wait_until_saved(page)
    page.evaluate(FILL_STORAGE)
    ask(page, "Second.")
    expect(page.locator("#notices")).to_contain_text("storage is full")
    page.evaluate(MAKE_ROOM)
    ask(page, "Third.")
    expect(page.locator("#notices")).to_be_empty()
    reload_conversation(page)
    expect(page.locator(".question")).to_have_text([first, "Second.", "Third."])


def test_with_storage_full_history_keeps_what_is_left_and_a_deletion_saves_it(page, server):
    page.is_altered = True
    old, first, edited = (saying(server, text) for text in ("Old.", "One.", "Two."))
    ask(page, old)
    wait_until_saved(page)
    button(page, "New chat").click()
    page.evaluate(FILL_STORAGE)
    ask(page, first)
    ask(page, "Next.")
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill(edited)
    button(page, "Send again").click()
    expect(page.locator(".answer")).to_have_text(["Two."])
    finished(page)
    expect(saved_titles(page)).to_have_text([edited, first, old])
    open_saved(page, 1)
    expect(page.locator(".question")).to_have_text([first, "Next."])
    marks = page.locator("#conversations").get_by_text("Not saved")
    expect(marks).to_have_count(2)

    page.evaluate(MAKE_ROOM)
    show(page, "History")
    button(page, f"Delete {old}").click()
    expect(marks).to_have_count(0)
    reload_conversation(page)
    expect(page.locator(".question")).to_have_text([first, "Next."])
    expect(saved_titles(page)).to_have_count(2)


def test_a_damaged_conversation_is_not_mixed_with_the_open_one(page, server):
    ask(page, saying(server, "One."))
    page.evaluate("""async () => {
      const store = await import("./page/store.js");
      await store.save({ id: "damaged", revision: 0, turns: [{ message: { text: "Damaged" } }] });
      location.hash = "damaged";
    }""")
    expect(page.locator("#notices")).to_contain_text("That conversation is damaged")
    expect(page.locator("article")).to_have_count(0)
    assert send(page, "More.")["messages"] == user("More.")


def test_a_conversation_opens_even_if_it_is_chosen_during_a_save(page, server):
    first = saying(server, "One.")
    ask(page, first)
    expect(saved_titles(page)).to_have_text([first])
    button(page, "New chat").click()
    # The page tells other tabs of a save just before it ends it.
    page.evaluate("""() => {
      const [link, channel] = [document.querySelector("#conversations a"), BroadcastChannel];
      const { postMessage } = channel.prototype;
      channel.prototype.postMessage = () => {
        channel.prototype.postMessage = postMessage;
        queueMicrotask(() => link.click());
      };
    }""")
    change_next_request(page, **server.endless)
    send(page, "Go on.")
    expect(page.locator(".question")).to_have_text([first])


def test_a_retry_that_is_refused_lets_the_running_reply_go_on(page, server):
    change_next_request(page, max_tokens=1)
    ask(page, "One.")
    button(page, "Settings").click()
    start_endless_reply(page, server)
    page.get_by_label("Temperature").fill("5")
    button(page, "Retry").first.press("Enter")
    expect(page.locator("#settings-problem")).to_contain_text("Temperature must be")
    assert page.locator("#send").inner_text() == "Stop"


def test_a_retry_keeps_a_later_message_that_has_no_reply(page, server):
    page.expected_errors.append("status of 404")
    first = saying(server, "One.")
    ask(page, first)
    change_next_request(page, model="gone")
    ask(page, "Next.")
    page.locator("#message").fill("")
    button(page, "Retry").first.click()
    expect(saved_titles(page)).to_have_count(2)
    finished(page)
    wait_until_saved(page)
    open_saved(page, 1)
    expect(page.locator(".question")).to_have_text([first, "Next."])


def test_the_browsers_own_quota_is_reported_as_full_storage(browser, page, server):
    if page.browser_name == "firefox":
        pytest.skip("Firefox's driver cannot set a quota")
    with watched_page(browser, server.url, **SIZES[page.size]) as other:
        other.expected_errors.append("status of 401")
        quota = {"origin": server.url, "quotaSize": 20_000}
        other.context.new_cdp_session(other).send("Storage.overrideQuotaForOrigin", quota)
        sign_in(other, server.url)
        other.locator("#message").fill(random.Random(0).randbytes(40_000).hex(" "))
        other.expected_errors.append("status of 400")  # It does not fit the context either.
        button(other, "Send").click()
        expect(other.locator("#notices")).to_contain_text("storage is full")
