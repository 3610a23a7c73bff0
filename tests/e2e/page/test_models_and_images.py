"""The page on a server with two models, of which one reads images."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import SIZES, watched_page
from tests.support.page import (
    PREPARATION,
    ask,
    button,
    finished,
    reload_conversation,
    send,
    sent_by,
    wait_for_model,
)
from tests.support.server import Server
from tests.support.vision import data_url, make_vision_checkpoint, picture, saved

pytestmark = [pytest.mark.page, pytest.mark.cpu_backend]

# A driver cannot put a file on the system's clipboard, or drag one in from outside.
HAND_OVER = """(target, [type, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const event = new Event(type, { bubbles: true, cancelable: true });
  return !target.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


@pytest.fixture(scope="session")
def two_models(tmp_path_factory, tiny):
    folder = make_vision_checkpoint(tmp_path_factory.mktemp("seeing"), "idefics3")
    folders, path = {"seeing": folder, "plain": tiny}, tmp_path_factory.mktemp("two") / "a.toml"

    def write(*names):
        tables = [
            f'[models.{name}]\nmodel = "{folders[name]}"\n'
            f'served_model_name = ["{name}", "also-{name}"]\n'
            for name in names
        ]
        path.with_suffix(".new").write_text("threads = 1\ngraph_queue_size = 1\n" + "".join(tables))
        path.with_suffix(".new").replace(path)

    def serve(*names):
        write(*names)
        assert server.request("/v1/config/reload", b"").status < 300

    write(*folders)
    with Server(None, "--config", path) as server:
        server.serve = serve
        yield server


@pytest.fixture
def page(setup, browser, two_models):
    two_models.serve("seeing", "plain")
    _, size = setup
    with watched_page(browser, two_models.url, **SIZES[size]) as page:
        page.size = size
        page.add_init_script(PREPARATION)
        page.goto(f"{two_models.url}/")
        wait_for_model(page, "seeing")
        button(page, "Settings").click()
        page.get_by_label("Max tokens").fill("3")
        button(page, "Settings (1)").click()
        yield page


def hand_over(page, event, name, file):
    target = page.locator("#message" if event == "paste" else "#log")
    assert target.evaluate(HAND_OVER, [event, name, list(file)]), "the page ignored the event"


def pick(page, name, file):
    payload = {"name": name, "mimeType": "image/png", "buffer": file}
    page.locator("input[type=file]").set_input_files(payload)


def image_urls(message):
    return [part["image_url"]["url"] for part in message["content"] if "image_url" in part]


def test_replies_name_their_model_and_a_change_is_announced(page, two_models):
    ask(page, "One.")
    page.locator("#model").select_option("plain")
    expect(page.locator("#notices")).to_contain_text("The next reply comes from plain.")
    assert send(page, "Two.")["model"] == "plain"
    reload_conversation(page)
    expect(page.locator("#model")).to_have_value("plain")
    two_models.serve("seeing")
    notice = "plain is no longer served. The next reply comes from seeing."
    expect(page.get_by_text(notice)).to_be_in_viewport()
    ask(page, "Three.")
    expect(page.locator(".author")).to_have_text(["seeing", "plain", "seeing"])


def test_the_live_view_follows_an_alias_to_its_model(page, two_models):
    listed = two_models.request("/v1/models").json["data"]
    aliases = {model["id"]: model["alias_of"] for model in listed if "alias_of" in model}
    assert aliases == {"also-seeing": "seeing", "also-plain": "plain"}
    page.locator("#model").select_option("also-plain")
    ask(page, "One.")
    steps = two_models.metric("steps_total", model_name="plain", phase="decode", path="replay")
    expect(page.locator("[data-phase=decode] td").nth(1)).to_have_text(f"{steps:.0f}")
    expect(page.locator("#first-token-note")).to_contain_text("Mean of")
    expect(page.get_by_role("status")).to_have_text("Live")


def test_images_are_pasted_dropped_picked_sent_and_saved(page):
    files = [saved(picture(seed=seed)) for seed in range(4)]
    hand_over(page, "paste", "a.png", files[0])
    hand_over(page, "dragover", "b.png", files[1])
    hand_over(page, "drop", "b.png", files[1])
    pick(page, "c.png", files[2])
    pick(page, "d.png", files[3])
    button(page, "Remove d.png").click()
    [message] = send(page, "What are these?")["messages"]
    assert image_urls(message) == [data_url(file) for file in files[:3]]
    expect(finished(page).locator(".figures")).to_contain_text("tokens/s")
    expect(page.locator("#composer img")).to_have_count(0)

    reload_conversation(page)
    expect(page.get_by_alt_text("b.png")).to_have_js_property("naturalWidth", 60)
    button(page, "Edit").click()
    button(page, "Remove a.png").click()
    [edited] = sent_by(page, button(page, "Send again").click)["messages"]
    assert edited["content"] == message["content"][1:]


def test_a_large_image_is_shrunk_and_another_file_is_refused(page):
    pick(page, "notes.png", b"Only text.")
    expect(page.locator("#notices")).to_contain_text("notes.png is not an image")
    pick(page, "large.png", saved(Image.new("RGBA", (4096, 2048))))
    [url] = image_urls(send(page, "")["messages"][0])
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert (image.size, image.getpixel((9, 9))) == ((2896, 1448), (255, 255, 255))
    expect(finished(page).locator(".figures")).to_contain_text("tokens/s")


def test_a_model_that_reads_no_images_is_not_sent_any(page):
    page.locator("#model").select_option("plain")
    hand_over(page, "paste", "a.png", saved(picture()))
    notice = page.get_by_text("plain does not read images. Remove the images, or choose seeing.")
    expect(notice).to_be_in_viewport()
    button(page, "Dismiss").last.click()
    button(page, "Send").click()
    expect(notice).to_be_in_viewport()
    page.locator("#model").select_option("seeing")
    ask(page, "And now?")
    page.locator("#model").select_option("plain")
    page.locator("#message").fill("More.")
    button(page, "Send").click()
    expect(page.locator("#notices")).to_contain_text("start a new chat, or choose seeing")
    assert page.evaluate("sent.length") == 1
