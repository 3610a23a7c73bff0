import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.forking import ForkedCommand
from tests.support.models import GRANITE
from tests.support.server import DEADLINE, HOTSLOT, Server, kill_with_children, user


def error_line(*arguments, start=subprocess.Popen):
    """Runs a command that must fail, and returns the one line in which it says why."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = start(
            [HOTSLOT, *map(str, arguments)], stderr=log, cwd=Path.cwd(), env={**os.environ}
        )
        try:
            assert process.wait(DEADLINE) != 0
        finally:
            kill_with_children(process)
        lines = Path(log.name).read_text().splitlines()
    [line] = (line for line in lines if " INFO " not in line)
    assert line.startswith("hotslot: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--port", "eighty"], "'eighty'"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--port", 0, "--graph-queue-size", "-2"], "'-2'"),
        (["--port", 0, "./no/such/folder"], "./no/such/folder is neither a folder"),
        (["--port", 0, "--logits-processor", "absent:hook"], "absent:hook"),
        (["--ssl-certfile", __file__], "give a PEM certificate"),
        (["--allowed-origins", "example.com"], "https://example.com"),
    ],
)
def test_a_bad_start_is_one_line(arguments, cause):
    assert cause in error_line("serve", *arguments, start=ForkedCommand)


def test_a_missing_device_is_one_line_even_after_torch_is_imported():
    line = error_line("serve", "--port", 0, "--device", "hpu")
    assert "the device hpu needs habana-torch-plugin" in line


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in error_line("serve", "--port", port)


def test_bench_with_no_server_is_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        said = error_line("bench", f"127.0.0.1:{closed.getsockname()[1]}")
        assert re.search("cannot reach .*: no server listens there", said)


def test_the_default_model_answers_and_sigterm_ends_cleanly():
    with Server(GRANITE, is_fresh=True) as server:
        assert "Loading weights" in server.log
        for row in ("Device +cpu", "Context +[1-9]", r"Pool +\d+ slots \(AUTO\)", "Memory +[1-9]"):
            assert re.search(row, server.log)
        [curl] = re.findall(r"curl +(curl .*)", server.log)
        assert json.loads(subprocess.check_output(curl, shell=True))["choices"][0]["message"]
        reply = server.chat(messages=user("What is the capital of France?"), max_tokens=30)
        assert "Paris" in reply.content
        assert reply.json["choices"][0]["finish_reason"] == "stop"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(DEADLINE) == 0
        assert "Traceback" not in server.log
