"""`hotslot batch` on real engines. test_batch_faults.py covers bad files and failing servers."""

import os
import signal
from contextlib import closing

import psutil
import pytest
from openai.types.chat import ChatCompletion

from tests.support.batch import Batch, chat_line
from tests.support.hooks import GATE_VARIABLE
from tests.support.server import CHAT, DEADLINE, user, wait_until

FAULTY = "--logits-processor", "tests.support.hooks:faulty"


@pytest.fixture
def batch(tmp_path):
    with closing(Batch(tmp_path)) as batch:
        yield batch


def test_a_batch_killed_three_times_ends_with_every_line_exactly_once(batch, small, tmp_path):
    # The last line lasts until the gate opens, so no run can finish before its kill.
    names, gate = [f"line-{number:03}" for number in range(90)], tmp_path / "gate"
    held = chat_line("the last", "GATE", max_tokens=-1)
    batch.write([*(chat_line(name, "SLOW", max_tokens=1) for name in names), held])
    flags, environment = (small, *FAULTY, "--max-num-seqs", 2), {GATE_VARIABLE: str(gate)}
    kept = b""
    for count in (10, 30, 50):
        process = batch.start(*flags, environment=environment)
        wait_until(lambda: batch.count >= count)  # noqa: B023
        running = psutil.Process(process.pid)
        assert not running.children()
        assert not [each for each in running.net_connections("all") if each.laddr]
        process.kill()
        assert process.wait(DEADLINE) == -signal.SIGKILL
        assert batch.output.read_bytes().startswith(kept)
        kept = batch.output.read_bytes().rpartition(b"\n")[0]
    gate.touch()
    assert batch.run(*flags, environment=environment) == 0
    assert batch.names == [*names, "the last"]
    assert batch.output.read_bytes().startswith(kept)
    assert {response["status_code"] for response in batch.responses.values()} == {200}
    assert "Lines: 91 succeeded, 0 failed, 0 left" in batch.log

    assert batch.run(*flags) == 0
    assert batch.count == 91
    assert "Loading" not in batch.log


@pytest.mark.parametrize("has_server", [True, False], ids=["url", "own"])
def test_each_route_answers_as_it_does_over_http(batch, tiny_server, has_server):
    short = {"temperature": 0, "max_tokens": 5}
    requests = {
        CHAT: ("choices", {"messages": user("Hi"), **short}),
        "/v1/completions": ("choices", {"prompt": "Once", **short}),
        "/v1/messages": ("content", {"messages": user("Hi"), **short}),
        "/v1/responses": ("status", {"input": "Hi", "max_output_tokens": 16, "temperature": 0}),
        "/tokenize": ("tokens", {"prompt": "Once upon"}),
        "/v1/nothing": ("error", {}),
        "/v3/chat/completions": ("error", {"messages": user("Hi"), "model": "other"}),
    }
    batch.write(
        {"custom_id": url, "url": url, "body": body | {"stream": True}}
        for url, (_, body) in requests.items()
    )
    # Keys guard a port, and a full line only makes a batch wait.
    own = tiny_server.name, "--api-key", "secret", "--max-num-seqs", 4, "--max-waiting", 0
    assert batch.run(*(("--url", tiny_server.url) if has_server else own)) == 4
    for url, (field, body) in requests.items():
        direct, response = tiny_server.request(url, body), batch.responses[url]
        assert response["status_code"] == direct.status
        assert response["body"][field] == direct.json[field]
    chat = batch.responses[CHAT]
    assert ChatCompletion.model_validate(chat["body"]).id.endswith(chat["request_id"])
    assert {tuple(each) for each in batch.results} == {("id", "custom_id", "response", "error")}
    assert "in.jsonl:7: 404 The model 'other' is not served here" in batch.log
    assert "\r" not in batch.log
    assert " Request " not in batch.log


def test_an_engine_that_dies_ends_the_run_and_fails_no_line(batch, small):
    batch.write([chat_line("a"), chat_line("b", "DIE"), chat_line("c")])
    flags = small, *FAULTY, "--concurrency", 1, "--retry-seconds", 2 * DEADLINE
    assert batch.start(*flags).wait(DEADLINE) == 1
    assert batch.names == ["a"]
    assert "run the same command again" in batch.log.splitlines()[-1]


def test_ctrl_c_ends_the_open_requests(batch, small, tmp_path):
    batch.write([chat_line("held", "GATE", max_tokens=-1), chat_line("quick")])
    process = batch.start(small, *FAULTY, environment={GATE_VARIABLE: os.fspath(tmp_path / "gate")})
    wait_until(lambda: batch.count)
    process.send_signal(signal.SIGINT)
    assert process.wait(DEADLINE) == 130
    assert batch.names == ["quick"]
    assert batch.log.endswith("Lines: 1 succeeded, 0 failed, 1 left\n")
    assert "Traceback" not in batch.log
