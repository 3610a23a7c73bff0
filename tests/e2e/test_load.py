import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL
from tests.support.server import HOTSLOT, Server, user, wait_until

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def one_slot():
    with Server(
        SMOL, "--graph-queue-size", 1, "--max-waiting", 1, "--sse-keep-alive-seconds", 1
    ) as server:
        yield server


def test_a_client_that_leaves_frees_its_slot_and_blocks(one_slot, stream):
    before = one_slot.metric("generation_tokens_total")
    with one_slot.connect(stream=stream, **ENDLESS):
        wait_until(lambda: one_slot.metric("generation_tokens_total") > before)
    wait_until(one_slot.is_idle)
    assert one_slot.metric("generation_tokens_total") - before < 4000


def test_a_client_that_leaves_the_line_gives_up_its_place(one_slot, stream):
    with one_slot.connect(**ENDLESS):
        wait_until(lambda: one_slot.metric("num_requests_running"))
        with one_slot.connect(stream=stream):
            wait_until(lambda: one_slot.metric("num_requests_waiting"))
            refused = one_slot.chat(stream=stream)
        wait_until(lambda: not one_slot.metric("num_requests_waiting"))
        assert one_slot.metric("num_requests_running") == 1
    assert refused.error(429)["code"] == "server_overloaded"
    assert refused.headers["Retry-After"]
    wait_until(one_slot.is_idle)


def test_a_stream_in_the_line_gets_comments(one_slot):
    with one_slot.connect(stream=True, **ENDLESS) as busy:
        received = busy.recv(4096)
        with one_slot.connect(stream=True) as waiting, waiting.makefile("rb") as lines:
            assert next(lines).startswith(b"HTTP/1.1 200")
            comments = (line for line in lines if line.startswith((b":", b"data:")))
            assert [next(comments), next(comments)] == [b": keep-alive\n"] * 2
            busy.close()
            assert b"data: [DONE]\n" in lines
    assert b"keep-alive" not in received
    wait_until(one_slot.is_idle)


def test_a_list_of_prompts_takes_turns_on_one_slot(one_slot):
    body = {"prompt": ["One", "Two", "One"], "max_tokens": 3, "temperature": 0}
    first, second, third = one_slot.request("/v1/completions", body).json["choices"]
    assert first["text"] == third["text"] != second["text"]
    assert one_slot.chat(n=2).error(400)["param"] == "n"


def test_nothing_of_one_request_reaches_the_next(one_slot):
    plain = one_slot.chat().content
    # It leaves with half a character and half a stop string held, amid a step.
    messy = {"logit_bias": {10813: 100}, "stop": plain[:3], "temperature": 2, "top_k": 5}
    messy |= {"guided_regex": "😀+", "logprobs": True, "frequency_penalty": -2}
    for _ in range(5):
        with one_slot.connect(stream=True, **messy, **ENDLESS) as connection:
            assert any(
                b"logprob" in line and b"bytes" in line for line in connection.makefile("rb")
            )
        assert one_slot.chat().content == plain
    assert one_slot.chat(stop=plain + "@").content == one_slot.chat().content == plain
    assert one_slot.metric("slots_built_total") == 1
    assert "ERROR" not in one_slot.log


@pytest.mark.cpu_backend
def test_streams_move_and_health_answers_during_a_long_prompt(smol):
    with smol.connect(stream=True, **ENDLESS), ThreadPoolExecutor() as threads:
        wait_until(lambda: smol.metric("num_requests_running"))
        steps = smol.metric("steps_total", phase="prefill")
        late = threads.submit(smol.chat, messages=user(" river" * 2500), max_tokens=1)
        wait_until(lambda: smol.metric("num_requests_running") == 2 or late.done())
        tokens = smol.metric("generation_tokens_total")
        assert smol.request("/health").status == 200
        assert not late.done()
        assert late.result().status == 200
        chunks = smol.metric("steps_total", phase="prefill") - steps
        assert chunks >= 3
        assert smol.metric("generation_tokens_total") - tokens >= chunks - 1
    assert smol.metric("steps_total", phase="prefill", path="bypass") > 0
    wait_until(smol.is_idle)


@pytest.mark.cpu_backend
def test_many_requests_at_once_get_the_answers_they_get_alone(smol):
    def ask(index):
        text = f"<|im_end|> Say {index % 4}."
        return smol.chat(messages=user(text), max_tokens=4, temperature=1, seed=index % 4).content

    alone = [ask(index) for index in range(4)]
    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(ask, range(64))) == alone * 16


@pytest.mark.cpu_backend
def test_metrics_count_a_request(smol):
    counts = {
        "prompt_tokens_total": 31,
        "generation_tokens_total": 3,
        "prefix_cache_queries_total": 31,
        "prefix_cache_hits_total": 0,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 2,
        "e2e_request_latency_seconds_count": 1,
        "steps_total": 3,
        "slots_built_total": 0,
    }
    wait_until(smol.is_idle)
    before = {name: smol.metric(name, model_name=SMOL) for name in counts}
    smol.chat(max_tokens=3)
    assert {name: smol.metric(name) - before[name] for name in counts} == counts
    assert smol.metric("graph_bytes") > 0
    assert smol.metric("slots", state="free") == smol.metric("slots_built_total")


def test_bench_measures_a_server(tiny_server):
    def bench(*flags):
        command = [HOTSLOT, "bench", tiny_server.url, *flags]
        return subprocess.run(command, capture_output=True, text=True)

    results = json.loads(bench("--json").stdout)
    assert list(results) == ["solo", "chat", "long", "prefix", "stall"]
    chat = results["chat"]
    assert chat["output_tokens"] == 32 * 128
    assert (
        0 < chat["inter_token_p50_ms"] <= chat["inter_token_p90_ms"] <= chat["inter_token_p99_ms"]
    )
    assert results["long"]["prompt_tokens"] == 4000
    assert "p99" in bench("--only", "solo").stdout
    refused = bench("--model", "other")
    assert refused.returncode == 1
    assert "404" in refused.stderr
