"""The page's main paths, against a server whose model says what it is told to.

`make test` runs only this file of the folder, so that one worker starts one browser and one server.
"""

import html
import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from tests.support.browser import SIZES, watched_page
from tests.support.markdown_cases import LITERALS, MARKDOWN, mixed_replies
from tests.support.page import (
    KEY,
    MODEL,
    ask,
    button,
    change_next_request,
    finished,
    pasted,
    reload_conversation,
    saying,
    send,
    sent_by,
    show,
    sign_in,
    start_endless_reply,
    wait_for_model,
)
from tests.support.server import CHAT, user, wait_until

pytestmark = pytest.mark.cpu_backend


def test_a_key_is_asked_for_and_all_works_by_keyboard(page, server):
    page.expected_errors.append("status of 401")
    button(page, "Forget key").press("Enter")
    for problem, key in [("needs an API key", "wrong"), ("refused that key", f" {KEY} ")]:
        expect(page.get_by_role("alert")).to_contain_text(problem)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.insert_text(key)
        page.keyboard.press("Enter")
    wait_for_model(page)
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

    page.keyboard.insert_text(saying(server, "Hello."))
    for key in ["Shift+Enter", "x", "Tab", "Tab", "Tab"]:
        page.keyboard.press(key)
    expect(button(page, "Send")).to_be_focused()
    expect(button(page, "Send")).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    expect(finished(page).locator(".answer")).to_have_text("Hello.")
    assert page.locator(".question").inner_text().endswith(".\nx")


def test_a_reply_is_markdown_with_folded_reasoning_and_its_speed(page, server):
    answer = "# Plan\n\n- **one**\n  - `two`\n\n```py\nx = 1\n```"
    message = saying(server, f"<think>\nIt is easy.\n</think>\n\n{answer}")
    send(page, message)
    turn = finished(page)
    parts = turn.locator("h3, li > p strong, li li code, pre code")
    expect(parts).to_have_text(["Plan", "one", "two", "x = 1"])
    expect(turn.get_by_text("It is easy.")).to_be_hidden()
    turn.get_by_text("Reasoning").press("Enter")
    expect(turn.get_by_text("It is easy.")).to_be_visible()
    usage = server.chat(messages=user(message), max_tokens=99).json["usage"]
    speed, count, _ = turn.locator(".figures span").all_inner_texts()
    assert re.fullmatch(r"[\d,]+\.\d tokens/s", speed)
    assert count == f"{usage['completion_tokens']} tokens"
    button(page, "Copy reply").press("Enter")
    assert pasted(page) == answer

    history = [*user(message), {"role": "assistant", "content": answer}]
    assert send(page, "More.")["messages"] == [*history, *user("More.")]
    button(page, "New chat").click()
    expect(button(page, "Send")).to_be_visible()
    assert send(page, message)["messages"] == user(message)
    expect(page.locator("article")).to_have_count(1)


def test_markup_and_scripts_in_the_output_stay_text(page, server):
    markup = [
        "<script>window.ran = 1</script>",
        '<img src=x onerror="window.ran = 1">',
        "</div><style>*{color:red}</style> &lt;",
        "[a](javascript:window.ran=1) [b](data:text/html,x) [c](//localhost/)",
    ]
    image = f"![d]({server.url}/image.png)"
    text = "\n".join([*markup, image, "```<i>", markup[0]])
    requested = []
    page.route("**/{x,image.png}", lambda route: requested.append(route.request.url))
    send(page, f"{markup[1]} {saying(server, f'<think>{markup[0]}</think>{text}')}")
    turn = finished(page)
    assert turn.locator(".answer > p").inner_text() == "\n".join([*markup, "Image: d"])
    expect(turn.locator("pre")).to_have_text(markup[0])
    expect(turn.locator("details p")).to_have_text(markup[0])
    expect(turn.locator(".question")).to_contain_text(markup[1])
    expect(turn.locator("a")).to_have_attribute("href", f"{server.url}/image.png")
    expect(turn.locator("script, img, style, i")).to_have_count(0)
    assert (page.evaluate("window.ran"), requested) == (None, [])
    # And if the page itself ever slipped, the browser would refuse.
    page.expected_errors.extend(["TrustedHTML", "require-trusted-types-for"])
    assert page.evaluate("try { document.body.innerHTML = '<b>' } catch (e) { e.name }") == (
        "TypeError"
    )


RENDER = """async ([texts, size, isEnded]) => {
  const { Markdown } = await import("./page/markdown.js");
  return texts.map((text) => {
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    for (let at = 0; at < text.length; at += size) markdown.write(text.slice(at, at + size));
    if (isEnded) markdown.end();
    for (const node of root.querySelectorAll("figcaption")) node.remove();
    const html = root.innerHTML.replace(/<\\/?(span|figure)[^>]*>/g, "");
    return html.replace(/ (tabindex|title|target|rel)="[^"]*"/g, "");
  });
}"""


def check_drawing(page, cases):
    for size, is_ended in [(999, True), (1, True), (3, False)]:
        drawn = page.evaluate(RENDER, [list(cases), size, is_ended])
        assert dict(zip(cases, drawn, strict=True)) == cases


def test_markdown_is_the_same_however_it_is_cut_and_before_it_ends(tab):
    check_drawing(tab, MARKDOWN)


def test_arithmetic_names_paths_globs_and_latex_lose_no_character(tab):
    check_drawing(tab, {text: f"<p>{html.escape(text, quote=False)}</p>" for text in LITERALS})
    check_drawing(tab, mixed_replies(seed=0, count=150))


def test_the_work_of_markdown_grows_no_faster_than_the_text(tab):
    drawn_characters = """async (text) => {
      const { Markdown } = await import("./page/markdown.js");
      const root = document.createElement("div");
      const [markdown, observer] = [new Markdown(root), new MutationObserver(() => {})];
      observer.observe(root, { childList: true, subtree: true });
      let drawn = 0;
      for (const piece of text.match(/.{1,20}/gs)) {
        markdown.write(piece);
        for (const { addedNodes } of observer.takeRecords())
          for (const node of addedNodes) drawn += node.textContent.length;
      }
      return drawn;
    }"""
    for unit, count in [("- an *item*\n", 500), ("```\n" + "code\n" * 500, 1), ("word ", 10_000)]:
        short, long = (tab.evaluate(drawn_characters, unit * count * n) for n in (1, 3))
        assert 2 * short < long < 4 * short
    [deep] = tab.evaluate(RENDER, [["> " * 5000 + "*a " * 5000 + "a* " * 5000], 99_999, True])
    assert (deep.count("<blockquote>"), deep.count("<em>")) == (16, 16)


def test_a_model_that_repeats_one_character_does_not_freeze_the_page(tab):
    # A pattern that backtracks over such a run would take many minutes.
    runs = {" " * 1_000_000: "", "~" * 1_000_000 + "^": f"<p>{'~' * 1_000_000}^</p>"}
    assert tab.evaluate(RENDER, [list(runs), 2_000_000, True]) == list(runs.values())


def test_only_filled_controls_are_sent(page, server):
    message = saying(server, "One two three four.")
    plain = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
    assert send(page, message) == plain | {"messages": user(message)}
    finished(page)
    button(page, "New chat").click()
    button(page, "Settings").click()
    values = {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "2", "Top p": "7"}
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    button(page, "Settings (4)").click()
    page.locator("#message").fill(message)
    button(page, "Send").click()
    expect(page.get_by_label("Top p")).to_be_focused()
    expect(page.locator("article")).to_have_count(0)

    page.get_by_label("Top p").fill("0.5")
    messages = [{"role": "system", "content": "Be brief."}, *user(message)]
    sampling = {"temperature": 0, "top_p": 0.5, "max_completion_tokens": 2}
    assert send(page, message) == plain | sampling | {"messages": messages}
    expect(finished(page).locator(".answer")).to_have_text("One two")
    expect(page.locator(".figures")).to_contain_text("Reached the token limit")


def test_enter_that_ends_a_composition_sends_nothing(page):
    page.locator("#message").fill("にほん")
    enter = {"key": "Enter", "ctrlKey": page.size == "phone"}
    for event in [{"isComposing": True}, {"keyCode": 229}]:
        page.locator("#message").dispatch_event("keydown", enter | event)
    expect(page.locator("article")).to_have_count(0)
    page.locator("#message").dispatch_event("keydown", enter)
    expect(page.locator("article")).to_have_count(1)


def test_the_copied_command_gives_a_shell_the_same_request(page, server):
    page.is_altered = True
    page.evaluate("delete Navigator.prototype.clipboard")  # As over plain HTTP.
    awkward = 'it\'s "$HOME" `id` $(id) !! \\n \\\nJSON\n\x7f é🙂 '
    body = send(page, awkward + saying(server, "Fine."))
    finished(page)
    button(page, "Copy as curl").press("Enter")
    expect(page.locator("footer button").last).to_be_focused()
    command = pasted(page)
    assert KEY not in command
    assert "\x7f" not in command

    # A function in curl's place shows what the shell would give it.
    spy = 'curl() { printf "%s\\0" "$@"; cat; }\n'
    environment = {"PATH": os.environ["PATH"], "HOTSLOT_API_KEY": KEY}
    output = subprocess.check_output(["sh", "-c", spy + command], env=environment, text=True)
    *arguments, data = output.split("\0")
    assert json.loads(data) == body
    assert arguments == [
        *("-N", server.url + CHAT, "-H", "Content-Type: application/json"),
        *("-H", f"Authorization: Bearer {KEY}", "--data-binary", "@-"),
    ]


def test_a_reader_who_scrolls_up_is_left_there_and_escape_stops(page, server):
    log = page.get_by_role("log")
    start_endless_reply(page, server)
    wait_until(lambda: log.evaluate("log => log.scrollTop") > 100)
    height = log.evaluate("log => { log.scrollTop = 10; return log.scrollHeight }")
    wait_until(lambda: log.evaluate("log => log.scrollHeight") > height + 50)
    assert log.evaluate("log => log.scrollTop") == 10

    page.keyboard.press("Escape")
    expect(finished(page).locator(".figures")).to_contain_text(re.compile("tokens/s.*Stopped"))
    wait_until(server.is_idle)
    assert send(page, "More.")["messages"][1]["content"].startswith(" onward onward")


def test_an_error_shows_its_cause_and_gives_the_message_back(page, server):
    page.expected_errors.append("status of 404")
    failing = f"RAISE {saying(server, 'One two three four.')}"
    send(page, failing)
    turn = finished(page)
    cause = json.loads(server.chat(messages=user(failing), stream=True).payloads[-1])["error"]
    expect(turn.get_by_role("alert")).to_have_text(cause["message"])
    expect(turn.locator(".answer")).to_have_text("One two")
    expect(page.locator("#message")).to_have_value(failing)

    change_next_request(page, model="gone")
    assert send(page, "Hi")["messages"] == user("Hi")
    cause = server.chat(model="gone").error(404)
    expect(finished(page).get_by_role("alert")).to_have_text(f"{cause['message']} (HTTP 404)")
    expect(page.locator("#message")).to_have_value("Hi")


def test_the_live_half_follows_the_server(page, server):
    server.chat(messages=user("long " * 200), max_tokens=1)
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(server.connect(max_tokens=None, **server.endless))
        wait_until(lambda: server.metric("num_requests_waiting") == 2)
        page.locator("#message").fill("Me too.")
        button(page, "Send").click()
        show(page, "Server")
        expect(page.locator("#waiting")).to_have_text("3 waiting")
        expect(page.locator("#line i")).to_have_count(3)
        expect(page.locator("#slots")).to_have_text("2 of 2 busy")
        expect(page.locator("#slot-cells .hot")).to_have_count(2)
        expect(page.locator("#cache-bar .hot")).to_be_visible()
        expect(page.locator("#output")).to_have_text(re.compile(r"^[1-9][\d,]* tokens a second"))
        show(page, "Chat")
        expect(page.get_by_text("Waiting for a free slot")).to_be_in_viewport(ratio=1)
        button(page, "Stop").click()
        expect(page.locator("#message")).to_have_value("Me too.")
    wait_until(server.is_idle)
    for phase in ("prefill", "decode"):
        paths = ("replay", "bypass", "eager")
        counts = [f"{server.metric('steps_total', phase=phase, path=p):,.0f}" for p in paths]
        expect(page.locator(f"[data-phase={phase}] td")).to_have_text(["", *counts])
    expect(page.locator("#slots")).to_have_text("0 of 2 busy")
    expect(page.locator("#cache")).to_have_text("0% in use")
    expect(page.locator("#replicas")).to_be_hidden()


def test_a_large_server_and_a_model_between_replicas(page, server):
    page.is_altered = True
    registry = CollectorRegistry()
    slots = Gauge("hotslot_slots", "", ["model_name", "state"], registry=registry)
    replicas, least = (
        Gauge(f"hotslot_{name}", "", ["model_name"], registry=registry)
        for name in ("replicas", "min_replicas")
    )
    for model, busy, free, serving in [(MODEL, 1000, 3096, 16), ("other", 0, 0, 0)]:
        slots.labels(model, "busy").set(busy)
        slots.labels(model, "free").set(free)
        replicas.labels(model).set(serving)
        least.labels(model).set(16)
    models = {"data": [{"id": name, "max_model_len": 8} for name in ("other", MODEL)]}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.route("**/metrics", lambda route: route.fulfill(body=generate_latest(registry)))
    expect(page.locator("#slots")).to_have_text("1,000 of 4,096 busy")
    expect(page.locator("#slot-cells i")).to_have_count(256)
    expect(page.locator("#slot-cells .hot")).to_have_count(63)

    page.get_by_label("Model").select_option("other")
    expect(page.locator("#replicas")).to_have_text("Replicas serving: 0 of 16")
    expect(page.locator("#slots")).to_have_text("0 of 0 busy")
    assert "NaN" not in page.locator("#live").inner_text()

    models["data"].append({"id": "adapter", "parent": MODEL, "max_model_len": 9})
    page.reload()
    page.get_by_label("Model").select_option("adapter")
    expect(page.locator("#context")).to_have_text("9-token context")
    expect(page.locator("#slots")).to_have_text("1,000 of 4,096 busy")


def test_the_first_model_that_can_chat_is_chosen(page):
    page.is_altered = True
    models = [{"id": "embedder", "task": "embed"}, {"id": MODEL, "max_model_len": 8}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    page.reload()
    expect(page.get_by_label("Model")).to_have_value(MODEL)


def test_a_hidden_tab_does_not_poll(page):
    page.is_altered = True
    # With the page's timers in hand, a poll is due exactly when the test says.
    page.evaluate("""() => {
      window.timers = [];
      window.setTimeout = (callback) => timers.push(callback);
    }""")
    wait_until(lambda: page.evaluate("timers.length"))
    polls = page.evaluate("""async () => {
      let polls = 0;
      window.fetch = () => new Promise(() => polls++);
      const pollsOnce = async (hidden) => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        timers.pop()?.();
        await new Promise(requestAnimationFrame);
        return polls;
      };
      return [await pollsOnce(true), await pollsOnce(false)];
    }""")
    assert polls == [0, 1]


CONTRAST = """(pairs) => pairs.map((pair) => {
  const style = getComputedStyle(document.documentElement);
  const paint = document.createElement("canvas").getContext("2d");
  const [a, b] = pair.map((name) => {
    paint.fillStyle = style.getPropertyValue(`--${name}`);
    const [red, green, blue] = paint.fillStyle.match(/\\w\\w/g).map((hex) =>
      ((parseInt(hex, 16) / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  });
  return Math.max(a / b, b / a);
})"""


def test_both_themes_are_readable(page):
    if page.browser_name == "firefox":
        pytest.skip("Firefox's driver cannot change the colour scheme")
    inks, grounds = ("ink", "muted", "accent", "bad"), ("paper", "panel", "field")
    pairs = [["on-accent", "accent"], *([ink, ground] for ink in inks for ground in grounds)]
    for scheme, is_bright in [("dark", False), ("light", True)]:
        page.emulate_media(color_scheme=scheme)
        ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", ground)[0]) > 128) == is_bright
        assert min(page.evaluate(CONTRAST, pairs)) >= 4.5


def test_a_phone_behind_a_proxy_with_a_path_prefix(browser, tab, server):
    if tab.browser_name == "firefox":
        pytest.skip("Firefox's driver neither taps nor gives a proxy the body of a request")

    def proxy(route):
        _, prefix, path = route.request.url.partition("/llm/")
        assert prefix, route.request.url
        route.fulfill(response=route.fetch(url=f"{server.url}/{path}"))

    overflowing = """[...document.querySelectorAll("html, #log, #live")]
      .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"""
    with watched_page(browser, server.url, **SIZES["phone"]) as page:
        page.expected_errors.append("status of 401")
        page.route("**/*", proxy)
        sign_in(page, f"{server.url}/llm")
        page.locator("#message").fill(saying(server, f"{'x' * 80}\n```\n{'=' * 80}"))
        page.locator("#message").press("Enter")
        expect(page.locator("#message")).to_have_value(re.compile(r"\n$"))
        button(page, "Send").tap()
        expect(finished(page).locator("pre")).to_have_text("=" * 80)
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        expect(page.locator("#slots")).to_be_hidden()
        assert page.evaluate(overflowing) == []
        button(page, "Server").tap()
        expect(page.locator("#slots")).to_be_in_viewport(ratio=1)
        assert page.evaluate(overflowing) == []
        page.goto("about:blank")  # Or a last poll could come after the proxy has gone.
        page.unroute_all(behavior="ignoreErrors")


def test_a_message_is_edited_and_retried_and_survives_a_reload(page, server):
    first, edited = saying(server, "One."), saying(server, "<think>Hm.</think>**Two.**")
    ask(page, first)
    button(page, "Edit").click()
    page.get_by_label("Edited text").fill(edited)
    for name in ("Send again", "Retry"):
        assert sent_by(page, button(page, name).click)["messages"] == user(edited)
        expect(finished(page).locator("strong")).to_have_text("Two.")
    before = page.locator("#turns").text_content()
    assert before.count(MODEL) == 1
    reload_conversation(page)
    assert page.locator("#turns").text_content() == before
    assert send(page, "More.")["messages"][1] == {"role": "assistant", "content": "**Two.**"}


# The last, so that `make test` need not start the server again.
def test_a_server_that_goes_away_is_reported(page, server):
    page.expected_errors.append("net::ERR_")
    start_endless_reply(page, server)
    server.process.kill()
    expect(finished(page).get_by_role("alert")).to_contain_text("connection was lost")
    expect(page.get_by_role("status")).to_have_text("The server cannot be reached.")
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
    page.locator("#message").press("Control+Enter")
    expect(finished(page).get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator(".question")).to_have_text(["Go on."])
    expect(page.locator("#message")).to_have_value("Go on.")
