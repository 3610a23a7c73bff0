"""Keys, origins, the log, and clients that misbehave."""

import contextlib
import json
import socket

import openai
import pytest

from app.config.live import LiveConfig
from app.http.connections import Connections
from app.http.routes import build_app
from app.state import ServerState
from pool.catalog import Catalog
from tests.support.models import make_checkpoint
from tests.support.server import CHAT, DEADLINE, Server, chat_body, user, wait_until
from tests.support.settings import resolved_config

ORIGIN = "https://chat.example"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_bytes(
        b"\xef\xbb\xbf# The team\r\nana  secret-0123456789-a\r\n\r\nbo\tsecret-0123456789-b\r\n"
    )
    return path


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, keys):
    with Server(
        make_checkpoint(tmp_path_factory.mktemp("guarded"), max_position_embeddings=4096),
        *("--api-key-file", keys, "--allowed-origins", f"{ORIGIN}/", "--log-format", "json"),
        *("--client-timeout-seconds", 2, "--max-body-bytes", "128K", "--graph-queue-size", 2),
        *("--logits-processor", "tests.support.hooks:faulty"),
        environment={"HOTSLOT_API_KEY": "secret-c"},
        headers=bearer("secret-c"),
        is_fresh=True,  # JSON logs turn the progress bars off before tqdm is imported.
    ) as server:
        yield server
        assert "secret" not in server.log
        assert "Traceback" not in server.log


def log_line(server, request_id):
    def find():
        lines = map(json.loads, server.log.splitlines())
        return [line for line in lines if line.get("id") == request_id]

    [line] = wait_until(find)
    return line


OPEN = {"/": 200, "/page/a": 404, "/health": 200, "/v2/health/ready": 200, "/v2/health/live": 200}
OPEN |= {"/api/hello": 200}


def test_every_route_but_health_and_the_page_needs_a_key(guarded):
    state = ServerState(Catalog(), LiveConfig(lambda files: resolved_config()))
    routes = build_app(state, Connections(int)).router.routes()
    registered_routes = [(r.method, r.resource.canonical.format(name="a")) for r in routes]
    assert len(registered_routes) > 20
    for method, path in [*registered_routes, ("GET", "/no/such/route"), ("OPTIONS", CHAT)]:
        for key in (
            "",
            "Bearer secret-",
            "Bearer secret-0123456789-aa",
            "Basic secret-0123456789-a",
            "Bearer é",
        ):
            reply = guarded.request(path, method=method, headers={"Authorization": key})
            assert reply.status == OPEN.get(path, 401), path
    assert reply.error(401)["code"] == "invalid_api_key"
    assert reply.headers["WWW-Authenticate"] == "Bearer"
    with pytest.raises(openai.AuthenticationError):
        guarded.client.models.list()
    assert guarded.client.with_options(api_key="secret-0123456789-b").models.list().data
    by_other_header = {"Authorization": "", "x-api-key": "secret-0123456789-a"}
    assert guarded.request("/v1/models", headers=by_other_header).status == 200


def test_only_allowed_origins_get_cors_headers(guarded, tiny_server):
    def preflight(server, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        asked["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
        return server.request(CHAT, method="OPTIONS", headers=asked)

    allowed = preflight(guarded, ORIGIN)
    assert allowed.status == 204
    assert allowed.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    refused = guarded.request(CHAT, chat_body(), headers={"Origin": ORIGIN} | bearer("wrong"))
    streamed = guarded.request(CHAT, chat_body(stream=True), headers={"Origin": ORIGIN})
    assert (refused.status, streamed.status) == (401, 200)
    for reply in (allowed, refused, streamed):
        assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN
    for reply in (preflight(guarded, f"{ORIGIN}.evil"), preflight(tiny_server, ORIGIN)):
        assert reply.error(403)
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_keys_share_no_prefix_and_have_their_own_usage(guarded):
    body = chat_body(messages=user("private " * 100), max_tokens=3, ignore_eos=True)
    replies = [
        guarded.request(CHAT, body, headers=bearer(f"secret-0123456789-{key}")) for key in "aab"
    ]
    usages = [reply.json["usage"] for reply in replies]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert cached == [0, 128, 0]
    [prompt] = {usage["prompt_tokens"] for usage in usages}
    line = log_line(guarded, replies[1].headers["X-Request-Id"])
    assert replies[1].json["id"].endswith(line["id"])
    expected = {"key": "ana", "status": 200, "route": CHAT, "prompt_tokens": prompt}
    assert line.items() >= (expected | {"cached_tokens": 128, "completion_tokens": 3}).items()
    assert line["slot_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert "private" not in guarded.log
    assert guarded.metric("key_tokens_total", key="ana", kind="prompt") == 2 * prompt
    assert guarded.metric("key_tokens_total", key="bo", kind="completion") == 3
    assert guarded.metric("key_requests_total", key="ana") == 2
    assert guarded.metric("request_queue_time_seconds_count") >= 3


def test_a_key_is_withdrawn_without_a_restart(guarded, keys):
    original = keys.read_bytes()
    keys.write_text("ana\nbo secret-0123456789-b")
    wait_until(lambda: "keys.txt:1: give a name" in guarded.log)
    assert guarded.request("/v1/models", headers=bearer("ana")).status == 401
    keys.write_text("ana secret-0123456789-a\ncy secret-0123456789-d")
    wait_until(
        lambda: guarded.request("/v1/models", headers=bearer("secret-0123456789-d")).status == 200
    )
    assert guarded.request("/v1/models", headers=bearer("secret-0123456789-b")).status == 401
    keys.write_bytes(original)
    assert guarded.request("/v1/config/reload", b"").status == 200


def test_a_client_that_stops_reading_is_dropped_and_others_go_on(guarded):
    bulky = {"stream": True, "logprobs": True, "top_logprobs": 20}
    with guarded.connect(**bulky, **ENDLESS) as stalled:
        assert guarded.chat().status == 200
        wait_until(lambda: '"status": 499' in guarded.log)
        wait_until(guarded.is_idle)
        assert b"[DONE]" not in read_to_the_end(stalled)


def read_to_the_end(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            received += piece
    return received


def test_silent_and_malformed_connections_are_dropped(guarded):
    def opened(data):
        connection = socket.create_connection(("127.0.0.1", int(guarded.port)), timeout=DEADLINE)
        connection.sendall(data.encode())
        return connection

    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer secret-0123456789-a\r\n"
    silent, headless, bodiless, malformed = map(
        opened,
        ["", head, f"{head}Content-Length: 9\r\n\r\n{{", f"{head}secret-0123456789-a\r\n\r\n"],
    )
    assert read_to_the_end(silent) == read_to_the_end(headless) == b""
    with bodiless:
        assert bodiless.recv(99).startswith(b"HTTP/1.1 408")
    assert guarded.request(CHAT, chat_body(), headers={"Content-Encoding": "gzip"}).error(400)
    assert b" 400 " in read_to_the_end(malformed)


def test_large_bodies_share_a_limit_that_small_ones_are_free_of(guarded):
    padding = "x" * (127 << 10)
    hogs = [guarded.connect(user=padding, n=2, messages=user("SLOW"), **ENDLESS) for _ in range(16)]
    wait_until(lambda: guarded.metric("num_requests_waiting") == 15)
    assert guarded.chat(user=padding).error(429)
    assert guarded.request("/tokenize", {"prompt": "x" * (60 << 10)}).status == 200
    large, other = {"prompt": "x", "user": padding}, bearer("secret-0123456789-a")
    assert guarded.request("/tokenize", large).status == 429
    assert guarded.request("/tokenize", large, headers=other).status == 200
    for connection in hogs:
        connection.close()
    wait_until(guarded.is_idle)
    assert guarded.chat(user=padding).status == 200


def test_a_stored_response_is_private_to_its_key(guarded):
    mine, theirs = ({"Authorization": "", "x-api-key": f"secret-0123456789-{k}"} for k in "ab")
    body = {"input": "Hi", "max_output_tokens": 1}
    stored = guarded.request("/v1/responses", body, headers=mine).json
    path, item = f"/v1/responses/{stored['id']}", {"id": stored["output"][0]["id"]}
    for headers, (used, found) in ((theirs, (400, 404)), (mine, (200, 200))):
        for fields in ({"previous_response_id": stored["id"]}, {"input": [item]}):
            assert guarded.request("/v1/responses", body | fields, headers=headers).status == used
        for method in ("GET", "DELETE"):
            assert guarded.request(path, method=method, headers=headers).status == found
