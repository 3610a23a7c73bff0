"""`hotslot chat`, in a pipe and at a terminal."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.server import DEADLINE, HOTSLOT, user, wait_until

CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
DIM, PASTE_ON = "\x1b[2m", "\x1b[?2004h"
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\x7f\tb"
HARMLESS = "a]0;title[2J2J\tb"
ENVIRONMENT = {"OPENAI_API_KEY": "secret", "TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull}


def piece(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def assistant(text):
    return [{"role": "assistant", "content": text}]


class Script(BaseHTTPRequestHandler):
    """Echoes the last message, unless that names a way to misbehave."""

    def do_GET(self):
        if self.headers["Authorization"] == "Bearer secret":
            self.answer(200, {"data": [{"id": "first"}, {"id": "second"}]})
        else:
            self.answer(401, {"error": {"message": "No."}})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        text = body["messages"][-1]["content"]
        if text == "overflow":
            error = {"message": "Too\nlong.", "code": "context_length_exceeded"}
            self.answer(400, {"error": error})
            return
        self.send_response(200)
        if text == "drop":
            self.send_header("Content-Length", "9999")
        self.end_headers()
        self.send(piece(reasoning="Hmm.", reasoning_content="Hmm."), piece(content="Echo: "))
        match text:
            case "cut" | "drop":
                pass
            case "garble":
                self.send({"choices": 1})
            case "fail":
                self.send({"error": {"message": f"It broke\n{HOSTILE}"}})
            case "hang":
                self.rfile.read()
                self.server.client_left.set()
            case _:
                usage = {"prompt_tokens": 1, "completion_tokens": 3}
                content = HOSTILE if text == "hostile" else text
                self.send(piece(content=content), piece("stop"), {"choices": [], "usage": usage})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def send(self, *chunks):
        self.wfile.write("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Script) as server:
        server.url = f"127.0.0.1:{server.server_port}"
        server.bodies, server.client_left = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def piped(url, text, *flags, stdout=subprocess.PIPE, **environment):
    return subprocess.run(
        [HOTSLOT, "chat", url, *flags],
        input=text.encode(),
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | ENVIRONMENT | environment,
        timeout=DEADLINE,
    )


class Terminal:
    def __init__(self, url, *flags, **environment):
        self._keyboard, device = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", HOTSLOT, "chat", url, *flags],  # So that Ctrl-C is a signal.
            stdin=device,
            stdout=device,
            stderr=device,
            env=os.environ | ENVIRONMENT | environment,
        )
        os.close(device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def type(self, keys, until="\n(\x1b\\S*)?> $"):
        """Returns what appears, by default up to the next prompt."""
        os.write(self._keyboard, keys.encode())
        shown = b""
        while not re.search(until.encode(), shown):
            assert select.select([self._keyboard], [], [], DEADLINE)[0], shown
            shown += os.read(self._keyboard, 4096)
        return shown.decode().replace("\r\n", "\n")

    def is_waiting(self):
        """Python's readline notices a signal only if it comes during the wait for a key."""
        return ") S " in Path(f"/proc/{self.process.pid}/stat").read_text()

    def leave(self, keys):
        os.write(self._keyboard, keys.encode())
        return self.process.wait(DEADLINE)


def test_a_pipe_gets_what_the_real_server_answers(tiny_server):
    result = piped(tiny_server.url, "Hi\n", "--temperature", "0", "--max-tokens", "8")
    assert result.returncode == 0
    assert result.stdout.decode().rstrip("\n") == tiny_server.chat().content.rstrip("\n")
    assert result.stderr == b"hotslot: the reply stopped at the token limit\n"


def test_a_pipe_is_one_message_and_gets_the_answer_alone_without_torch(scripted):
    result = piped(scripted.url, "two\nlinés\n", PYTHONPROFILEIMPORTTIME="1")
    assert (result.returncode, result.stdout.decode()) == (0, "Echo: two\nlinés\n")
    [body] = scripted.bodies
    assert set(body) == {"model", "messages", "stream", "stream_options"}
    assert (body["model"], body["messages"]) == ("first", user("two\nlinés"))
    imported = set(result.stderr.decode().split())
    assert imported & {"aiohttp", "torch", "transformers"} == {"aiohttp"}


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("Hi", ["--api-key", "wrong"], "401: give a valid key with --api-key or OPENAI_API_KEY"),
        ("cut", [], "the reply was cut off"),
        (" \n", [], "stdin holds no message"),
    ],
)
def test_a_failure_in_a_pipe_is_one_line_and_a_status(scripted, text, flags, cause):
    result = piped(scripted.url, text, *flags)
    [line] = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert cause in line


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [("", "cannot reach http://127.0.0.1:"), ("ftp://", "not a valid"), ("a:b@", "not both")],
)
def test_an_address_that_leads_to_no_server_is_one_line(prefix, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = piped(f"{prefix}127.0.0.1:{closed.getsockname()[1]}", "Hi")
    [line] = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (1, b"")
    assert cause in line


def test_a_reader_may_leave_early(scripted):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        result = piped(scripted.url, "Hi", stdout=stdout)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_conversation_with_editing_pasting_and_commands(scripted):
    system = [{"role": "system", "content": "Be brief."}]
    flags = ["--system", "Be brief.", "--model", "second", "--temperature", "0.5"]
    with Terminal(scripted.url, *flags) as terminal:
        assert PASTE_ON in terminal.type("")
        shown = terminal.type(f"ne{CTRL_A}o\r")
        assert f"{DIM}Hmm.\x1b[0m\n\nEcho: one\n" in shown
        assert shown.count("Hmm.") == 1
        assert re.search(r"\[3 tokens, [\d.]+ tokens/s, first in [\d.]+ s\]", shown)
        terminal.type(f"{UP} more\r")
        history = [*system, *user("one"), *assistant("Echo: one"), *user("one more")]
        assert scripted.bodies[-1]["messages"] == history
        assert "/clear" in terminal.type("/help\r")
        terminal.type("\r")
        terminal.type("/clear\r")
        terminal.type("\x1b[200~/a\r\tb\x1b[201~\r")
        assert scripted.bodies[-1]["messages"] == [*system, *user("/a\n\tb")]
        assert [(b["model"], b["temperature"]) for b in scripted.bodies] == [("second", 0.5)] * 3
        assert terminal.leave("/quit\r") == 0


def test_the_conversation_survives_errors_and_ctrl_c(scripted):
    failures = {
        "overflow": "answered 400: Too long. /clear makes room.",
        "fail": "the reply failed: It broke a]0;title[2J2J  b",
        "cut": "the reply was cut off before its end",
        "drop": "the reply was cut off before its end",
        "garble": "does not answer in OpenAI's format",
    }
    with Terminal(scripted.url, NO_COLOR="1") as terminal:
        terminal.type("")
        shown = terminal.type("hostile\r")
        assert f"Hmm.\n\nEcho: {HARMLESS}\n" in shown
        assert DIM not in shown
        for text, cause in failures.items():
            [line] = re.findall(r"hotslot: .*", terminal.type(f"{text}\r"))
            assert cause in line

        terminal.type("hang\r", until="Echo: ")
        terminal.type(CTRL_C)
        assert scripted.client_left.wait(DEADLINE)
        terminal.type("never sent", until="never sent")
        wait_until(terminal.is_waiting)
        terminal.type(CTRL_C)

        terminal.type("last\r")
        history = [*user("hostile"), *assistant(f"Echo: {HOSTILE}"), *user("hang")]
        assert scripted.bodies[-1]["messages"] == [*history, *assistant("Echo: "), *user("last")]
        assert terminal.leave(CTRL_D) == 0
