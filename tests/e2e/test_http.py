"""What clients and proxies do at the level of HTTP."""

import http.client
import json
import socket

import pytest
from backports import zstd

from tests.support.server import CHAT, Reply, chat_body, user

ZSTD = {"Content-Encoding": "zstd"}


def send_raw(server, data):
    with socket.create_connection(("127.0.0.1", int(server.port))) as connection:
        connection.sendall(data)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return Reply(response.status, response.headers, response.read().decode())


def test_a_zstd_body_is_decoded(tiny_server):
    body = zstd.compress(json.dumps(chat_body()).encode())
    assert tiny_server.request(CHAT, body, headers=ZSTD).content == tiny_server.chat().content
    assert "encoded" in tiny_server.request(CHAT, b"not zstd", headers=ZSTD).error(400)["message"]


def test_the_size_limit_counts_the_decoded_body(tiny_server):
    body = zstd.compress(b" " * (33 << 20))
    assert tiny_server.request(CHAT, body, headers=ZSTD).error(413)["code"] == "request_too_large"


def test_a_header_may_have_64_kib(tiny_server):
    assert tiny_server.request("/v1/models", headers={"Cookie": "a" * 65_500}).status == 200
    error = tiny_server.request("/v1/models", headers={"Cookie": "a" * 65_600}).error(400)
    assert "65536 bytes" in error["message"]


@pytest.mark.parametrize(
    "data",
    [
        b"Hello there\r\n\r\n",
        b"GET /\xff\x00 HTTP/1.1\r\nHost: a\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: a\r\nAuthorization secret-key\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: many\r\n\r\n",
    ],
)
def test_invalid_http_gets_an_error_object_and_stays_out_of_the_log(tiny_server, data):
    assert send_raw(tiny_server, data).error(400)["code"] == "invalid_http"
    assert "secret-key" not in tiny_server.log
    assert "Traceback" not in tiny_server.log


def test_the_routes_are_served_without_their_version(tiny_server):
    request = tiny_server.request
    assert request("/chat/completions", chat_body()).content == tiny_server.chat().content
    assert request("/completions", {"prompt": "Hi", "max_tokens": 1}).json["choices"]
    assert request("/responses", {"input": "Hi", "max_output_tokens": 16}).json["output"]
    message = {"model": tiny_server.name, "messages": user("Hi"), "max_tokens": 1}
    assert request("/messages", message).json["type"] == "message"
    assert request("/messages", {}).json["type"] == "error"
    for path in ("/models", "/models/", "/v1/models/"):
        assert request(path).json == request("/v1/models").json
    assert request("/models/no-such-model").error(404)["code"] == "model_not_found"
    assert tiny_server.metric("http_requests_total", route="/models/{name}", status="404") == 1


def test_an_agents_probe_is_answered(tiny_server):
    assert tiny_server.request("/api/hello", method="HEAD").status == 200
