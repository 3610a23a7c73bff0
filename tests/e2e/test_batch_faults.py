"""`hotslot batch` when its files or its server go wrong. The server here fails on command."""

import json
import signal
import socket
import threading
import time
from contextlib import closing
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.batch import Batch, chat_line, jsonl
from tests.support.server import CHAT, DEADLINE, wait_until

HANG_UP = None


class Handler(BaseHTTPRequestHandler):
    """Echoes a request's message, once the faults that are listed for it are used up."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"]
        server.seen.append(text)
        server.times.append(time.monotonic())
        server.last = self.path, self.headers["Authorization"], body.get("model")
        server.is_open.wait(DEADLINE)
        faults = server.faults.get(text)
        reply = faults.pop(0) if faults else (200, {}, json.dumps({"echo": text}, indent=2))
        if reply is not HANG_UP:
            status, headers, page = reply
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(page)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(page.encode())

    def log_message(self, *_):
        pass


class Echo(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flags = "--url", self.url
        self.seen, self.times, self.faults, self.is_open = [], [], {}, threading.Event()
        self.is_open.set()


@pytest.fixture
def echo():
    with Echo() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_open.set()
        server.shutdown()


@pytest.fixture
def batch(tmp_path):
    with closing(Batch(tmp_path)) as batch:
        batch.write(lines("a", "b", "c"))
        yield batch


def lines(*names):
    return [chat_line(name, name) for name in names]


def test_bad_lines_are_reported_once_and_can_be_mended(batch, echo):
    admin = chat_line("admin") | {"url": "/v1/config/reload"}
    batch.write([*lines("a"), b"{oops", chat_line("a", "again"), admin, b"{oops", *lines("b")])
    for warnings in (4, 0):
        assert batch.run(*echo.flags) == 4
        assert batch.log.count("WARNING") == warnings
        errors = [(each["custom_id"], each["error"]["message"][:7]) for each in batch.results[:4]]
        assert errors == [
            (None, "Line 2:"),
            (None, "Line 3:"),
            ("admin", "Line 4:"),
            (None, "Line 5:"),
        ]
        assert (batch.count, sorted(echo.seen)) == (6, ["a", "b"])
    batch.output.chmod(0o600)
    batch.write(lines("new", "b", "admin", "a"))
    assert batch.run(*echo.flags) == 0
    assert batch.names == sorted(echo.seen) == ["a", "admin", "b", "new"]
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_a_failure_is_final_until_asked_to_retry(batch, echo):
    echo.faults = {"a": [(500, {}, '{"error": {"message": "No\\u001b"}}')], "b": [(413, {}, "<p>")]}
    assert batch.run(*echo.flags) == 4
    assert "in.jsonl:1: 500 No\n" in batch.log
    assert batch.responses["b"]["body"] == {"error": {"message": "<p>"}}
    assert (batch.run(*echo.flags), len(echo.seen)) == (4, 3)
    assert "2 lines failed in an earlier run; --retry-failed" in batch.log
    assert batch.run(*echo.flags, "--retry-failed") == 0
    assert (batch.names, sorted(echo.seen[3:])) == (["a", "b", "c"], ["a", "b"])


@pytest.mark.parametrize("changed", [lines("a", "c"), [*lines("a", "c"), chat_line("b", "other")]])
def test_an_answer_to_a_line_that_has_changed_stops_the_run(batch, echo, changed):
    batch.run(*echo.flags)
    before = batch.output.read_bytes()
    batch.write(changed)
    assert batch.run(*echo.flags) == 1
    assert "answers 'b', which the input has changed" in batch.log
    assert batch.output.read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"notes", jsonl([{"id": "batch_req_1", "custom_id": "a", "response": None}])]
)
def test_another_programs_file_is_left_alone(batch, echo, content):
    batch.output.write_bytes(content)
    assert batch.run(*echo.flags) == 1
    assert "out.jsonl:1 is no result of hotslot batch" in batch.log
    assert (batch.output.read_bytes(), echo.seen) == (content, [])


def test_the_input_is_never_the_output(batch, echo):
    batch.output.hardlink_to(batch.input)
    assert batch.run(*echo.flags) == 1
    assert "is the input file" in batch.log
    assert batch.input.read_bytes() == jsonl(lines("a", "b", "c"))


def test_a_file_without_a_request_is_refused_before_any_output(batch, echo):
    batch.input.write_text(batch.input.read_text(), encoding="utf-16")
    assert batch.run(*echo.flags) == 1
    assert "holds no request. Line 1: This is not UTF-8" in batch.log
    assert not batch.output.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-i", "absent.jsonl"], "cannot read absent.jsonl"),
        (["-o", "/dev/null"], "is not a plain file"),
        (["-o", "absent/out.jsonl"], "cannot write absent/out.jsonl"),
        (["--url", ""], "not a valid HTTP URL"),
        (["--quantization", "int8"], "--quantization is up to that server"),
        (["--api-key", "a,b"], "takes one key"),
    ],
)
def test_a_bad_start_names_its_cause(batch, echo, flags, cause):
    assert batch.run(*echo.flags, *flags) == 1
    assert cause in batch.log.splitlines()[-1]


def test_replicas_need_a_server(batch):
    assert batch.run("--replicas", 2) == 1
    assert "give its address as --url" in batch.log


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_one_run_at_a_time_writes_an_output(batch, echo, number, status):
    echo.is_open.clear()
    first = batch.start(*echo.flags)
    wait_until(lambda: len(echo.seen) == 3)
    assert batch.run(*echo.flags) == 1
    assert "another hotslot batch is writing" in batch.log
    first.send_signal(number)
    assert first.wait(DEADLINE) == status
    echo.is_open.set()
    assert (batch.run(*echo.flags), batch.names) == (0, ["a", "b", "c"])


def test_a_full_disk_leaves_whole_lines_and_a_rerun_goes_on(batch, echo):
    batch.write(chat_line(name, name * 4000) for name in "abcde")
    echo.is_open.clear()
    process = batch.start(*echo.flags)
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (10_000, 10_000))
    echo.is_open.set()
    assert process.wait(DEADLINE) == 1
    assert "cannot write" in batch.log.splitlines()[-1]
    assert len(batch.results) == 2
    assert (batch.run(*echo.flags), batch.names) == (0, list("abcde"))


def test_enough_requests_are_open_to_fill_a_card(batch, echo):
    batch.write(lines(*map(str, range(260))))
    echo.is_open.clear()
    process = batch.start(*echo.flags)
    wait_until(lambda: len(echo.seen) == 256)
    echo.is_open.set()
    assert (process.wait(DEADLINE), batch.count) == (0, 260)


def test_a_busy_or_broken_server_is_tried_again(batch, echo):
    echo.faults = {
        "a": [(429, {"Retry-After": "1"}, "{}")],
        "b": [(503, {"Retry-After": "soon"}, "<p>"), (502, {}, "")],
        "c": [HANG_UP],
    }
    assert batch.run(*echo.flags) == 0
    assert {name: each["body"]["echo"] for name, each in batch.responses.items()} == {
        name: name for name in "abc"
    }
    first, second = (at for at, text in zip(echo.times, echo.seen, strict=True) if text == "a")
    assert second - first >= 1
    assert batch.log.count("Trying again") == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((429, {"Retry-After": "100000"}, "{}"), "answered 429"),
        ((503, {"Retry-After": formatdate(2**32, usegmt=True)}, "{}"), "answered 503"),
        ((401, {}, "{}"), "give a valid key"),
        ((307, {"Location": "/v1/config/reload"}, ""), "answered 307"),
        ((200, {}, "<p>"), "does not answer in OpenAI's format"),
    ],
)
def test_what_is_no_fault_of_a_line_is_left_for_a_rerun(batch, echo, fault, cause):
    echo.faults = {"b": [fault]}
    assert batch.run(*echo.flags, "--concurrency", 1) == 1
    assert cause in batch.log.splitlines()[-1]
    assert (batch.names, echo.seen) == (["a"], ["a", "b"])
    assert (batch.run(*echo.flags), batch.names) == (0, ["a", "b", "c"])


def test_a_server_that_is_gone_fails_no_line(batch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert batch.run("--url", f"127.0.0.1:{closed.getsockname()[1]}", "--retry-seconds", 0) == 1
    assert "cannot reach" in batch.log.splitlines()[-1]
    assert batch.results == []


def test_the_key_the_model_and_a_proxys_prefix_reach_the_server(batch, echo):
    environment = {"OPENAI_API_KEY": "from-variable\r"}
    assert batch.run("--url", f"{echo.url}/v1/", environment=environment) == 0
    assert echo.last == (CHAT, "Bearer from-variable", None)
    batch.output.unlink()
    flags = "--url", f"{echo.url}/proxy/v1", "--api-key", "from-flag", "--model", "mine"
    assert batch.run(*flags, environment=environment) == 0
    assert echo.last == (f"/proxy{CHAT}", "Bearer from-flag", "mine")
