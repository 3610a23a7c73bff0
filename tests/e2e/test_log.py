"""What the log says, and what happens when it cannot be written."""

import http.client
import json
import os
import re
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

from tests.support.forking import ForkedCommand
from tests.support.server import (
    CHAT,
    DEADLINE,
    HOTSLOT,
    Server,
    chat_body,
    kill_with_children,
    user,
    wait_until,
)

PRIVATE = "zq7private"
TOOL = {"type": "function", "function": {"name": PRIVATE}}


def line_of(server, reply):
    pattern = f"(?m)^.* id={reply.headers['X-Request-Id']} .*$"
    return wait_until(lambda: re.search(pattern, server.log))[0]


def test_a_line_has_the_date_the_finish_reason_and_the_clients_id(tiny_server):
    body, headers = chat_body(ignore_eos=True, n=2), {"X-Request-Id": "job-7"}
    reply = tiny_server.request(CHAT, body, headers=headers)
    assert reply.json["id"].endswith(reply.headers["X-Request-Id"])
    line = line_of(tiny_server, reply)
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO Request ", line)
    assert {"client_request_id=job-7", "finish_reason=length"} <= set(line.split())


def test_a_clients_id_is_cut_and_cannot_forge_a_field(tiny_server):
    hostile = 'a" status=200\t\x9b' + "b" * 5000
    line = line_of(
        tiny_server, tiny_server.request("/v1/models", headers={"X-Request-Id": hostile})
    )
    logged, _ = json.JSONDecoder().raw_decode(line.partition("client_request_id=")[2])
    assert logged == hostile.replace("\x9b", "?")[:128]
    assert line.isprintable()


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        (CHAT, {"model": PRIVATE}, '"The model [...] is not served here.'),
        (CHAT, {"messages": [{"role": PRIVATE, "content": "a"}]}, "param=messages[0].role"),
        (CHAT, {"tools": [TOOL, TOOL]}, '"Two tools are named [...]."'),
        (CHAT, {"tools": [{"type": PRIVATE}]}, "Invalid enum value [...]."),
        (CHAT, {"guided_regex": f"({PRIVATE}"}, "cannot be enforced"),
        (CHAT, {"guided_json": {"$ref": f"#/{PRIVATE}"}}, "cannot be enforced"),
        (CHAT, {"messages": user(f"{PRIVATE} " * 4000)}, "context length is 4096 tokens"),
        ("/v1/messages", {"tools": [{"type": PRIVATE, "name": "a"}]}, "is not supported"),
        ("/v1/responses", {"previous_response_id": PRIVATE}, "previous_response_not_found"),
        (f"/{PRIVATE}?key={PRIVATE}", {}, 'reason="Not Found"'),
    ],
)
def test_a_refusal_is_explained_without_the_clients_text(tiny_server, path, fields, said):
    base = {"input": "Hi"} if path == "/v1/responses" else chat_body()
    reply = tiny_server.request(path, base | fields)
    assert 400 <= reply.status < 500
    assert said in line_of(tiny_server, reply)
    assert PRIVATE not in tiny_server.log


def test_a_stream_that_fails_after_its_200_is_explained(scripted):
    reply = scripted.chat(stream=True, messages=user("RAISE"), ignore_eos=True)
    assert reply.status == 200
    line = line_of(scripted, reply)
    assert "status=500" in line
    assert "logits processor failed" in line


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x16\x03\x01 zq7private\r\n\r\n", "may be speaking TLS"),
        (b"GET / HTTP/1.1\r\nAuthorization zq7private\r\n\r\n", "Its headers or"),
        (b"GET /" + b"zq7private" * 900 + b" HTTP/1.1\r\n\r\n", "a URL 8190"),
    ],
    ids=["tls", "header", "url"],
)
def test_invalid_http_is_explained(tiny_server, data, reason):
    before = len(tiny_server.log)
    with socket.create_connection(("127.0.0.1", int(tiny_server.port))) as connection:
        connection.sendall(data)
        assert b" 400 " in connection.recv(100)
    assert re.search(f"Refused invalid HTTP status=400 .*{reason}", tiny_server.log[before:])
    assert PRIVATE not in tiny_server.log


def test_a_file_gets_lines_of_progress_and_no_bar(tiny_server):
    assert "INFO Progress: Loading weights, 0 of " in tiny_server.engine_log
    assert "%|" not in tiny_server.engine_log


@pytest.fixture
def piped(small, tmp_path):
    """A server whose log is a pipe, which has been read up to the line with its address."""
    os.mkfifo(fifo := tmp_path / "log")
    command = [HOTSLOT, "serve", str(small), "--port", "0", "--graph-queue-size", "2"]
    command += ["--logits-processor", "tests.support.hooks:faulty"]
    process = ForkedCommand(command, SimpleNamespace(name=fifo), os.curdir, dict(os.environ))
    try:
        with fifo.open() as pipe:
            port = next(
                found[1] for line in pipe if (found := re.search(r" on http.*:(\d+)", line))
            )
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)) as client:

                def ask(path, body=None):
                    # In the log, each of these letters takes six bytes.
                    headers = {"X-Request-Id": "é".encode() * 128}
                    client.request(
                        "POST" if body else "GET", path, body and json.dumps(body), headers
                    )
                    return client.getresponse().read().decode()

                yield SimpleNamespace(process=process, pipe=pipe, ask=ask)
    finally:
        kill_with_children(process)


def dropped_lines(piped):
    return float(re.search(r"(?m)^hotslot_log_lines_dropped_total (.*)", piped.ask("/metrics"))[1])


def flood(piped):
    """Makes more lines than the pipe and the backlog hold. Returns how many."""
    for _ in range(1400):
        assert "data" in piped.ask("/v1/models")
    assert dropped_lines(piped)
    return 1400


def test_lines_that_nobody_reads_are_dropped_and_counted_and_the_last_words_get_out(piped):
    made, dropped, written = flood(piped), dropped_lines(piped), 0
    for line in piped.pipe:
        if "Dropped" in line:
            break
        written += "INFO Request" in line
    assert f"WARNING Dropped {dropped:.0f} log lines" in line
    assert written + dropped == made
    flood(piped)
    assert "error" in piped.ask(CHAT, chat_body(messages=user("DIE")))
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(piped.pipe.readlines)
        piped.process.terminate()
        assert piped.process.wait(DEADLINE) == 1
        assert rest.result()[-1].startswith("hotslot: an engine died or hung")


@pytest.mark.parametrize("has_reader_left", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_log_that_cannot_be_written_does_not_hold_the_exit(piped, has_reader_left):
    if has_reader_left:
        piped.pipe.close()
        piped.ask("/v1/models")
        wait_until(lambda: dropped_lines(piped))
    else:
        flood(piped)
    piped.process.terminate()
    assert piped.process.wait(DEADLINE) == 0


def test_running_out_of_file_descriptors_is_one_line_and_passes(small):
    with Server(small, "--graph-queue-size", 2) as server, ExitStack() as open_sockets:
        assert server.chat().status == 200
        process = psutil.Process(server.process.pid)
        _, hard = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 5, hard))

        def exhaust():
            for _ in range(50):
                open_sockets.enter_context(server.connect(is_whole=False))

        exhaust()
        wait_until(lambda: "Too many open files" in server.log)
        open_sockets.close()
        assert server.chat().status == 200
        exhaust()
        server.process.terminate()
        wait_until(lambda: "Shutting down" in server.log)
        open_sockets.close()
        assert server.process.wait(DEADLINE) == 0
        assert server.log.count("Too many open files") == 1
        assert "Traceback" not in server.log


def with_closed(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", HOTSLOT, "serve", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("redirection", "lines"), [(">&-", 1), ("<&- >&- 2>&-", 0)])
def test_a_closed_stream_changes_nothing_about_a_bad_start(redirection, lines):
    process = with_closed(redirection, "--port", "eighty")
    assert len(process.communicate(timeout=DEADLINE)[1].splitlines()) == lines
    assert process.returncode == 1


@pytest.mark.slow
def test_with_stdout_closed_sigterm_exits_with_0(small):
    process = with_closed(">&-", small, "--port", 0)
    try:
        assert any(" on http" in line for line in process.stderr)
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=DEADLINE)[1]
        assert process.returncode == 0
    finally:
        kill_with_children(process)
