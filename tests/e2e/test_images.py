"""Images in the three protocols, from data URLs and from a server of the test's own."""

import base64
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from llm.frontend.request import UNREAD_IMAGE
from tests.support.server import Server, user
from tests.support.vision import SMOL_VLM, data_url, make_vision_checkpoint, picture, saved

FILE = saved(picture())
URL, OTHER = data_url(FILE), data_url(picture(seed=1))
TEXT = {"type": "text", "text": "What is it?"}
MOST_BYTES = 1 << 20


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("Location", rest if kind == "to" else self.path)
        self.end_headers()
        while kind == "endless" or (kind == "slow" and not time.sleep(0.2)):
            try:
                self.wfile.write(bytes(1 << 16 if kind == "endless" else 1))
            except OSError:
                return
        self.wfile.write(FILE)

    def log_message(self, *_):
        pass


def serve_files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as host:
        host.paths, host.domain = [], f"127.0.0.1:{host.server_port}"
        host.url = f"http://{host.domain}"
        threading.Thread(target=host.serve_forever, args=(0.02,)).start()
        yield host
        host.shutdown()


allowed = pytest.fixture(serve_files, scope="module", name="allowed")
forbidden = pytest.fixture(serve_files, scope="module", name="forbidden")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(scope="module")
def server(folder, allowed):
    flags = ["--allowed-media-domains", allowed.domain, "--max-body-bytes", MOST_BYTES]
    with Server(folder, *flags) as server:
        yield server
        assert "Traceback" not in server.log


def image(url, **more):
    return {"type": "image_url", "image_url": {"url": url} | more}


def anthropic_image(file):
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def chat(server, messages):
    reply = server.client.chat.completions.create(
        model=server.name, messages=messages, max_tokens=8, temperature=0
    )
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(server, items, **fields):
    return server.client.responses.create(
        model=server.name, input=items, max_output_tokens=8, temperature=0, **fields
    )


def response(server, items):
    reply = respond(server, items)
    return reply.output_text, reply.usage.input_tokens


def message(server, messages):
    reply = server.anthropic.messages.create(
        model=server.name, messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    counted = server.anthropic.messages.count_tokens(model=server.name, messages=messages)
    return reply.content[0].text, counted.input_tokens


INPUT_IMAGE = {"type": "input_image", "image_url": URL, "detail": "auto"}
INPUT_TEXT = TEXT | {"type": "input_text"}


def test_the_three_protocols_show_the_model_the_same_image(server):
    expected = chat(server, user([image(URL), TEXT]))
    assert response(server, user([INPUT_IMAGE, INPUT_TEXT])) == expected
    assert message(server, user([anthropic_image(FILE), TEXT])) == expected
    other = chat(server, user([image(OTHER), TEXT]))
    assert other != expected
    assert other[1] == expected[1]


def test_a_tools_result_may_hold_an_image(server):
    def in_chat(url):
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "a", "content": [TEXT, image(url)]}
        return chat(server, [*user("Look"), {"role": "assistant", "tool_calls": [call]}, result])

    expected = in_chat(URL)
    assert in_chat(OTHER) != expected
    items = [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [INPUT_TEXT, INPUT_IMAGE]},
    ]
    assert response(server, [*user("Look"), *items]) == expected
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT, anthropic_image(FILE)]}
    turns = [*user("Look"), {"role": "assistant", "content": [use]}, *user([result])]
    assert message(server, turns) == expected


def with_result(server, *parts):
    """The prompt of a chat in which a tool has returned these parts."""
    messages = [*user("Look"), {"role": "tool", "content": list(parts)}]
    tokens = server.request("/tokenize", {"messages": messages}).json["tokens"]
    return server.request("/detokenize", {"tokens": tokens}).json["prompt"]


def without_reasons(prompt):
    return re.sub(r"\[The tool's image was not read\. .+\]", UNREAD_IMAGE, prompt)


def test_a_tools_image_that_cannot_be_read_becomes_a_note(server, allowed, forbidden):
    expected = with_result(server, TEXT, TEXT | {"text": UNREAD_IMAGE}, TEXT, image(URL))
    urls = [f"{forbidden.url}/unseen", f"{allowed.url}/missing", f"{allowed.url}/endless", "a.png"]
    urls += [URL[:600], data_url(b"<svg></svg>"), data_url(saved(picture(), "BMP")), 5, None]
    for url in urls:
        assert without_reasons(with_result(server, TEXT, image(url), TEXT, image(URL))) == expected
    assert "answered with status 404" in with_result(server, image(urls[1]))
    assert "not a JPEG, PNG, WebP or GIF" in with_result(server, image(urls[5]))
    assert not forbidden.paths
    result = {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(b"<svg/>")]}
    output = {"type": "function_call_output", "output": [INPUT_IMAGE | {"image_url": urls[5]}]}
    expected = chat(server, [{"role": "tool", "content": [image(urls[5])]}])
    assert message(server, user([result])) == response(server, [output]) == expected


def test_a_tools_download_leaves_room_for_a_users(server, allowed):
    result = {"role": "tool", "content": [image(f"{allowed.url}/endless")]}
    assert server.chat(messages=[result, *user([image(f"{allowed.url}/cat.png")])]).status == 200


def test_of_a_tools_downloads_the_oldest_make_way(server, allowed):
    stale, fresh = image(f"{allowed.url}/endless"), image(f"{allowed.url}/cat.png")
    expected = with_result(server, TEXT | {"text": UNREAD_IMAGE}, image(URL))
    found = without_reasons(with_result(server, stale, fresh))
    assert found == expected.replace("]<", "]\n<")
    results = [{"role": "tool", "content": [each]} for each in (stale, fresh)]
    tokens = server.request("/tokenize", {"messages": results}).json["tokens"]
    assert "<global-img>" in server.request("/detokenize", {"tokens": tokens}).json["prompt"]


def test_of_too_many_images_a_tools_oldest_become_notes(server):
    prompt = with_result(server, *[image(data_url(picture(4, 4)), detail="low")] * 502)
    assert prompt.count(UNREAD_IMAGE) == 2
    assert prompt.count("<global-img>") == 500
    assert prompt.rindex(UNREAD_IMAGE) < prompt.index("<global-img>")


def test_a_text_model_neither_counts_nor_stores_a_tools_images(tiny_server):
    assert with_result(tiny_server, *[image("data:,")] * 501).count(UNREAD_IMAGE) == 501
    output = {"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}
    stored = respond(tiny_server, [output])
    [item] = tiny_server.request(f"/v1/responses/{stored.id}/input_items").json["data"]
    assert item["output"] == UNREAD_IMAGE


@pytest.mark.parametrize("detail", ["medium", 3, {}])
def test_an_unknown_detail_is_the_default(server, detail):
    text = TEXT | {"detail": detail}
    usual = with_result(server, TEXT, image(URL))
    assert with_result(server, text, image(URL, detail=detail)) == usual


def test_a_stored_response_keeps_its_image_and_the_next_turn_encodes_nothing(server):
    content = [INPUT_TEXT, INPUT_IMAGE | {"image_url": data_url(picture(seed=2))}]
    first = respond(server, user(content))
    encoded = server.metric("encoded_images_total")
    second = respond(server, "And now?", previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32
    assert server.metric("encoded_images_total") == encoded > 0
    [item] = server.request(f"/v1/responses/{first.id}/input_items").json["data"]
    assert item["content"] == content


def test_truncation_drops_old_images_with_their_turns(server):
    reply = {"role": "assistant", "content": "A picture. " * 20}
    turns = [*user([INPUT_IMAGE]), reply] * 30 + user([INPUT_IMAGE, INPUT_TEXT])
    error = server.request("/v1/responses", {"input": turns}).error(400)
    assert error["code"] == "context_length_exceeded"
    assert 200 < respond(server, turns, truncation="auto").usage.input_tokens < 1024


def test_low_detail_takes_fewer_tokens(server):
    low, high = (chat(server, user([image(URL, detail=each)]))[1] for each in ("low", "high"))
    assert low < high / 2


def test_a_typed_image_token_stays_text(server):
    def count(*content):
        tokens = server.request("/tokenize", {"messages": user(list(content))}).json["tokens"]
        return server.request("/detokenize", {"tokens": tokens}).json["prompt"], len(tokens)

    (plain, fewer), (typed, more) = count(image(URL)), count(TEXT | {"text": "<image>"}, image(URL))
    assert typed == plain.replace("user\n", "user\n<image>")
    assert more > fewer + 1


@pytest.mark.parametrize(
    ("messages", "param", "words"),
    [
        (user([TEXT, image(URL[:600])]), "messages[0].content[1]", "cannot be decoded"),
        (user([image("cat.png")]), "messages[0].content[0]", "must begin with data:"),
        (user([{"type": "image_url"}]), "messages[0].content[0]", "needs a URL"),
        ([{"role": "system", "content": [image(URL)]}], "messages[0].content[0]", "user's message"),
        (user([image("data:,")] * 501), "messages", "500 images"),
    ],
    ids=["broken", "path", "no URL", "system", "too many"],
)
def test_a_bad_image_is_refused_before_the_stream(server, messages, param, words):
    error = server.chat(messages=messages, stream=True).error(400)
    assert error["param"] == param
    assert words in error["message"]


def test_an_allowed_host_is_fetched_from_through_redirects(server, allowed):
    expected = chat(server, user([image(URL)]))
    for path in ("/cat.png", "/to//to//cat.png"):
        assert chat(server, user([image(allowed.url + path)])) == expected
    block = {"type": "image", "source": {"type": "url", "url": f"{allowed.url}/cat.png"}}
    assert message(server, user([block])) == expected


def test_a_signed_url_is_sent_as_it_is_written(server, allowed):
    path = "/a%2Cb%40c.png?se=15%3A00&credential=AK%2F20270102"
    for url in (allowed.url + path, f"{allowed.url}/to/{path}"):
        assert server.chat(messages=user([image(url)])).status == 200
        assert allowed.paths[-1] == path
    assert server.chat(messages=user([image(f"{allowed.url}/a cät.png#top")])).status == 200
    assert allowed.paths[-1] == "/a%20c%C3%A4t.png"


def test_other_servers_fields_for_images_are_refused(server):
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    assert server.chat(**options).status == 200
    error = server.chat(messages=user([image(URL)]), **options).error(400)
    assert error["param"] == "mm_processor_kwargs"
    error = server.chat(messages=[{"role": "user", "content": "a", "images": ["AA=="]}]).error(400)
    assert error["param"] == "messages[0].images"
    assert server.chat(lora_path="sql").error(400)["param"] == "lora_path"


def test_no_other_host_is_asked(server, allowed, forbidden):
    other_name = f"http://localhost:{allowed.server_port}/unseen"
    for url in (
        f"{forbidden.url}/unseen",
        f"{allowed.url}/to/{forbidden.url}/unseen",
        f"http://{allowed.domain}@{forbidden.domain}/unseen",
        other_name,
        f"{allowed.url}/to/{other_name}",
    ):
        error = server.chat(messages=user([image(url)])).error(400)
        assert "allowed-media-domains" in error["message"]
        assert error["param"] == "messages[0].content[0]"
    assert not forbidden.paths
    assert "/unseen" not in allowed.paths


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("missing", "status 404"),
        pytest.param("a" * 20_000, "more than 16384 characters", id="long"),
        ("loop", "more than 3 times"),
        ("endless", f"may total {MOST_BYTES} bytes"),
        pytest.param("slow", "within 20 seconds", marks=pytest.mark.slow),
    ],
)
def test_a_fetch_has_limits(server, allowed, path, words):
    reply = server.chat(messages=user([image(f"{allowed.url}/{path}")]))
    assert words in reply.error(400)["message"]


def test_a_repeated_url_is_fetched_once_and_counted_each_time(server, allowed):
    copies = [image(f"{allowed.url}/repeated")] * (MOST_BYTES // len(FILE) + 1)
    refusal = server.chat(messages=user(copies)).error(400)["message"]
    assert f"may total {MOST_BYTES} bytes" in refusal
    assert allowed.paths.count("/repeated") == 1


def test_a_requests_pixels_are_limited_even_if_it_only_counts_tokens(server):
    large = [image(data_url(Pillow.new("1", (5000, 5000))), detail="low")] * 41
    refusal = server.request("/tokenize", {"messages": user(large)}).error(400)["message"]
    assert "may total 1000000000 pixels" in refusal
    prompt = without_reasons(with_result(server, *large))
    assert prompt.count(UNREAD_IMAGE) == 1
    assert prompt.index(UNREAD_IMAGE) < prompt.index("<global-img>")


def test_a_text_model_fetches_nothing(tiny_server, forbidden):
    remote = image(f"{forbidden.url}/unseen")
    assert "text only" in tiny_server.chat(messages=user([remote])).error(400)["message"]
    assert tiny_server.chat(messages=[{"role": "tool", "content": [remote]}]).status == 200
    assert not forbidden.paths


@pytest.mark.replicas
def test_a_replica_reads_images_as_a_local_model_does(server, folder, allowed):
    expected = chat(server, user([image(URL), TEXT]))
    flags = ["--replicas", 1, "--allowed-media-domains", allowed.domain]
    with Server(folder, *flags, is_fresh=True) as remote:
        for url in (URL, f"{allowed.url}/cat.png"):
            assert chat(remote, user([image(url), TEXT])) == expected
        assert "decoded" in remote.chat(messages=user([image(URL[:600])])).error(400)["message"]


def test_the_model_list_says_that_the_model_reads_images(server):
    assert server.request("/v1/models").json["data"][0]["reads_images"] is True


def test_a_model_whose_tower_cannot_load_serves_text(folder, tmp_path):
    for path in folder.iterdir():
        if path.name != "preprocessor_config.json":
            (tmp_path / path.name).symlink_to(path)
    with Server(tmp_path) as server:
        assert server.chat().status == 200
        assert "reads_images" not in server.request("/v1/models").json["data"][0]
        refusal = server.chat(messages=user([image(URL)])).error(400)["message"]
        assert refusal.endswith("not loaded: the model has no preprocessor_config.json.")
        assert server.log.count("serves text only") == 1


@pytest.mark.slow
def test_smolvlm_reads_a_sign_and_fetches_from_no_host_by_default(forbidden):
    sign = Pillow.new("RGB", (800, 180), "white")
    ImageDraw.Draw(sign).text((200, 30), "HARBOR", "black", ImageFont.load_default(100))
    question = TEXT | {"text": "Which word is this?"}
    with Server(SMOL_VLM) as server:
        text, _ = chat(server, user([image(data_url(saved(sign, "JPEG"))), question]))
        assert "harbor" in text.lower()
        error = server.chat(messages=user([image(f"{forbidden.url}/unseen")])).error(400)
        assert "allowed-media-domains" in error["message"]
    assert not forbidden.paths
