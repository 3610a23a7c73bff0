"""Several keys on one server: their limits, their rights and their shares."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.support.server import CHAT, Server, chat_body, user, wait_until

SLOW = {"messages": user("SLOW"), "max_tokens": 900, "ignore_eos": True}
OPTIONS = {
    "admin": "",
    "light": "",
    "pair": "concurrent-requests=2",
    "frugal": "tokens-per-minute=60",
    "bursty": "tokens-per-minute=60",
    "guest": "reload=no metrics=no",
}


def key_of(name):
    return name.ljust(16, "0")


def bearer(name):
    return {"Authorization": f"Bearer {key_of(name)}"}


@pytest.fixture(scope="module")
def team(tiny, tmp_path_factory):
    keys = tmp_path_factory.mktemp("team") / "keys"
    keys.write_text("".join(f"{name} {key_of(name)} {each}\n" for name, each in OPTIONS.items()))
    flags = "--api-key-file", keys, "--graph-queue-size", 2, "--max-waiting", 20
    hook = "--logits-processor", "tests.support.hooks:faulty"
    limits = "--max-wait-seconds", 600, "--max-step-seconds", 5
    with Server(tiny, *flags, *hook, *limits, headers=bearer("admin")) as server:
        server.as_key = lambda name, **f: server.request(CHAT, chat_body(**f), headers=bearer(name))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def clients(team):
    """Opens slow requests, and closes them after the test."""

    def connect(name, **fields):
        before = open_requests(team)
        connection = stack.enter_context(team.connect(headers=bearer(name), **SLOW | fields))
        wait_until(lambda: open_requests(team) > before)
        return connection

    with ExitStack() as stack:
        yield connect
    wait_until(team.is_idle)


def open_requests(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def test_a_key_that_fills_the_line_neither_shuts_another_out_nor_makes_it_queue(team, clients):
    first, *_ = (clients("admin") for _ in range(22))
    assert team.chat().error(429)["code"] == "server_overloaded"
    assert team.request("/tokenize", {"prompt": "Hi"}, headers=bearer("light")).status == 200
    with ThreadPoolExecutor() as threads:
        light = threads.submit(team.as_key, "light")
        wait_until(lambda: team.metric("num_requests_waiting") == 21)
        ended = team.metric("http_requests_total", route=CHAT)
        first.close()
        assert light.result().status == 200
    wait_until(lambda: team.metric("http_requests_total", route=CHAT) == ended + 2)


def test_priority_orders_a_keys_own_requests(team, clients):
    first, *_ = (clients("admin") for _ in range(5))
    with ThreadPoolExecutor() as threads:
        urgent = threads.submit(team.chat, priority=-1)
        wait_until(lambda: team.metric("num_requests_waiting") == 4)
        ended = team.metric("http_requests_total", route=CHAT)
        first.close()
        assert urgent.result().status == 200
    wait_until(lambda: team.metric("http_requests_total", route=CHAT) == ended + 2)
    assert team.chat(priority="high").error(400)["param"] == "priority"


def test_a_key_is_held_to_its_concurrent_requests(team, clients):
    first, _ = clients("pair"), clients("pair")
    refused = team.as_key("pair")
    assert refused.error(429)["code"] == "rate_limit_exceeded"
    assert refused.headers["Retry-After"] == "1"
    assert team.request("/v1/models", headers=bearer("pair")).status == 200
    first.close()
    wait_until(lambda: team.as_key("pair").status == 200)


def test_a_key_is_held_to_its_tokens_a_minute_and_the_sdks_see_why(team):
    assert "x-ratelimit-limit-tokens" not in team.chat().headers
    started = time.monotonic()
    assert team.as_key("frugal", temperature=9).headers["x-ratelimit-remaining-tokens"] == "60"
    reply = team.as_key("frugal", max_tokens=700, ignore_eos=True)
    used = reply.json["usage"]["total_tokens"]
    assert reply.headers["x-ratelimit-limit-tokens"] == "60"
    assert reply.headers["x-ratelimit-remaining-tokens"] == "0"
    # At this rate a token is a second.
    minutes, seconds = map(int, re.findall(r"\d+", reply.headers["x-ratelimit-reset-tokens"]))
    assert used - (time.monotonic() - started) <= 60 * minutes + seconds <= used

    assert team.request("/v1/config/reload", b"").status == 200
    with pytest.raises(openai.RateLimitError, match="60 tokens a minute") as raised:
        team.client.with_options(api_key=key_of("frugal")).chat.completions.create(
            model=team.name, stream=True, **chat_body()
        )
    assert 300 < int(raised.value.response.headers["Retry-After"]) <= used - 59
    with pytest.raises(anthropic.RateLimitError):
        team.anthropic.with_options(api_key=key_of("frugal")).messages.create(
            model=team.name, messages=user("Hi"), max_tokens=1
        )
    assert team.request("/tokenize", {"prompt": "Hi"}, headers=bearer("frugal")).status == 200


def test_a_waiting_request_counts_against_the_limit_and_is_free_if_it_never_runs(team, clients):
    clients("admin"), clients("admin")
    waiting = clients("bursty")
    assert team.as_key("bursty").error(429)["code"] == "rate_limit_exceeded"
    waiting.close()
    wait_until(lambda: open_requests(team) == 2)
    assert team.as_key("bursty", n=0).headers["x-ratelimit-remaining-tokens"] == "60"


def test_rights_are_withheld_only_from_the_keys_that_say_so(team):
    for path, body in (("/metrics", None), ("/v1/config/reload", b"")):
        refused = team.request(path, body, headers=bearer("guest"))
        assert refused.error(403)["code"] == "insufficient_permissions"
        assert team.request(path, body, headers=bearer("light")).status == 200
    assert team.as_key("guest").status == 200
    wait_until(lambda: re.search(r"route=/metrics .*key=guest .*metrics=no.*127.0.0.1", team.log))


def test_a_process_that_was_stopped_has_not_hung(team, clients):
    clients("admin")
    team.process.send_signal(signal.SIGSTOP)
    time.sleep(6)
    team.process.send_signal(signal.SIGCONT)
    assert team.chat(messages=user("SLOW"), max_tokens=40, ignore_eos=True).status == 200
    assert "hung" not in team.log


def test_a_stream_that_would_wait_too_long_is_refused_as_it_arrives(tiny):
    flags = "--graph-queue-size", 1, "--max-wait-seconds", 1, "--sse-keep-alive-seconds", 1
    with (
        Server(tiny, *flags, "--logits-processor", "tests.support.hooks:faulty") as server,
        server.connect(**SLOW),
    ):
        wait_until(lambda: server.metric("num_requests_running"))
        assert "no slot came in time" in server.chat().error(429)["message"]
        refused = server.chat(stream=True)
        assert "would be about" in refused.error(429)["message"]
        assert refused.headers["Retry-After"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "HTTPS://other.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "http://rebound.example:PORT", "Host": "rebound.example:PORT"}, 403),
        ({"Origin": "http://localhost:PORT"}, 200),
        ({"Origin": "http://[::1]:PORT"}, 200),
        ({"Origin": "http://127.0.0.1:9000", "Host": "127.0.0.1:9000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "vscode-webview://abc"}, 200),
        ({}, 200),
    ],
    ids=str,
)
def test_without_keys_a_foreign_page_cannot_post(tiny_server, headers, status):
    headers = {name: text.replace("PORT", tiny_server.port) for name, text in headers.items()}
    headers["Content-Type"] = "text/plain"
    assert tiny_server.request(CHAT, chat_body(max_tokens=1), headers=headers).status == status
    assert tiny_server.request("/v1/config/reload", b"", headers=headers).status == status


def test_with_keys_the_origin_does_not_matter(team):
    assert team.request(CHAT, chat_body(), headers={"Origin": "null"}).status == 200
