"""The images' health check, as Docker runs it. tests/e2e/test_ovms.py runs it against TLS."""

import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.server import run_health_check


@pytest.mark.parametrize(
    ("status", "result"), [(200, (0, "")), (503, (1, "/health answers 503\n"))]
)
def test_only_a_200_is_healthy(status, result):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        assert run_health_check(server.server_port) == result


def test_a_server_that_is_still_loading_is_not_healthy():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        status, message = run_health_check(bound.getsockname()[1])
    assert status == 1
    assert "refused" in message
