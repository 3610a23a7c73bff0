"""What a user does on the web page, and the server that the page's tests share."""

import time

from playwright.sync_api import expect

from tests.support.hooks import script
from tests.support.models import edit_json
from tests.support.server import Server, wait_until
from tests.support.templates import QWEN, make_marked_checkpoint

KEY = "a-key-for-the-page"
MODEL = 'tiny "<b>", a\\n} 1'
# Makes the page poll sooner, and notes its chat requests, which Firefox's driver does not show.
PREPARATION = """{
  const [wait, call] = [setTimeout, fetch];
  window.setTimeout = (callback, delay) => wait(callback, Math.min(delay, 200));
  window.sent = [];
  window.fetch = (url, options) => {
    if (!options?.body) return call(url, options);
    sent.push(JSON.parse(options.body));
    const body = JSON.stringify({ ...sent.at(-1), ...window.changes });
    window.changes = {};
    return call(url, { ...options, body });
  };
}"""

_SECOND_CLICK = """({ x, y }) => document.elementFromPoint(x, y).dispatchEvent(
  new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true }))"""


class PageServer(Server):
    """Its model says what it is told to, and it can start again on the same port."""

    def __init__(self, folder):
        self._folder, self.port = folder, 0
        self.tokenizer = make_marked_checkpoint(folder)
        self.endless = {"logit_bias": {str(self.tokenizer.encode(" onward")[0]): 100}}
        # So long that an endless reply never ends by itself.
        edit_json(folder / "config.json", max_position_embeddings=65536)
        self._start()

    def restart(self, *flags, key=KEY):
        self.__exit__()
        self._start(*flags, key=key)
        self.__enter__()

    def _start(self, *flags, key=KEY):
        self.is_altered = bool(flags) or key != KEY
        super().__init__(
            self._folder,
            *("--served-model-name", MODEL, "--chat-template", QWEN, "--graph-queue-size", 2),
            *("--max-graph-capture-tokens", 64, "--threads", 1, "--port", self.port, *flags),
            *("--logits-processor", "tests.support.hooks:scripted"),
            environment={"HOTSLOT_API_KEY": key},
            headers={"Authorization": f"Bearer {key}"},
        )


def sign_in(page, url):
    page.goto(f"{url}/")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    wait_for_model(page)


def wait_for_model(page, model=MODEL):
    page.locator("#live[data-state=live]").wait_for(state="attached")
    assert page.locator("#model").input_value() == model


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press_twice(page, name):
    """A double click, or on Chromium's phone a double tap."""
    target = button(page, name)
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
    if page.browser_name == "firefox":
        # Firefox's driver counts every click as a first one.
        target.click()
        page.evaluate(_SECOND_CLICK, point)
    elif page.size == "phone":
        time.sleep(0.5)  # Or the last test's taps and these could be one gesture.
        devtools, start = page.context.new_cdp_session(page), time.time()
        # With their own times, the taps are close together however busy the machine is.
        for step, (kind, points) in enumerate([("touchStart", [point]), ("touchEnd", [])] * 2):
            touch = {"type": kind, "touchPoints": points, "timestamp": start + 0.05 * step}
            devtools.send("Input.dispatchTouchEvent", touch)
    else:
        target.dblclick()


def show(page, part):
    """A wide screen shows all parts at once, and has no such button."""
    if button(page, part).is_visible():
        button(page, part).click()


def saying(server, text):
    return script(server.tokenizer.encode(text))


def sent_by(page, action):
    """Returns the body of the request that the action makes."""
    count = page.evaluate("sent.length")
    action()
    return wait_until(lambda: page.evaluate("(count) => sent[count]", count))


def send(page, message):
    page.locator("#message").fill(message)
    key = "Control+Enter" if page.size == "phone" else "Enter"
    return sent_by(page, lambda: page.keyboard.press(key))


def finished(page):
    page.locator("article:last-child[aria-busy=false]").wait_for()
    return page.locator("article").last


def ask(page, message):
    send(page, message)
    return finished(page)


def change_next_request(page, **fields):
    page.evaluate("(fields) => { window.changes = fields }", fields)


def start_endless_reply(page, server):
    change_next_request(page, **server.endless)
    send(page, "Go on.")
    expect(page.locator(".answer").last).to_contain_text("onward onward")


def pasted(page):
    page.locator("#message").press("Control+V")
    return page.locator("#message").input_value()


def saved_titles(page):
    return page.locator("#conversations a span")


def wait_until_saved(page):
    """The store runs its calls in order, so a listing returns after every earlier save."""
    page.evaluate("import('./page/store.js').then((store) => store.listSummaries())")


def reload_conversation(page):
    wait_until_saved(page)
    page.reload()
    finished(page)
    page.locator("#live[data-state=live]").wait_for(state="attached")
