"""Fill-in-the-middle, through `suffix` and through /infill as editors send it."""

import json

import pytest

from tests.support.server import wait_until

PREFIX = "def area(width, height):\n    rectangle_area = w"
SUFFIX = "\n    return rectangle_area\n"
GAP = {"input_prefix": PREFIX, "input_suffix": SUFFIX, "temperature": 0, "n_predict": 32}


def infill(server, **fields):
    reply = server.request("/infill", GAP | fields)
    assert reply.status == 200, reply.text
    return reply.json


def test_the_middle_ends_by_itself_and_is_the_same_on_both_routes(granite):
    body = {"prompt": PREFIX, "suffix": SUFFIX, "temperature": 0, "max_tokens": -1}
    [choice] = granite.request("/v1/completions", body).json["choices"]
    assert choice["finish_reason"] == "stop"
    assert choice["text"].splitlines()[0] == "idth * height"
    chunks = granite.request("/v1/completions", body | {"stream": True}).chunks
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    result = infill(granite, input_prefix=PREFIX[:-4], prompt=PREFIX[-4:], n_predict=-1)
    assert (result["content"], result["stop_type"]) == (choice["text"], "eos")


@pytest.mark.parametrize(
    ("use", "module"), [("math.sqrt(2)", "math"), ("random.randint(1, 6)", "random")]
)
def test_the_middle_depends_on_the_suffix(granite, use, module):
    body = {"prompt": "import", "suffix": f"\n\nprint({use})\n", "stop": "\n", "temperature": 0}
    assert granite.request("/v1/completions", body).json["choices"][0]["text"] == f" {module}"


def test_a_stream_has_the_same_text_and_ends_with_the_result(granite):
    whole = infill(granite, stop=["*"])
    assert (whole["stop_type"], whole["stopping_word"]) == ("word", "*")
    reply = granite.request("/infill", GAP | {"stop": ["*"], "stream": True})
    *chunks, last = map(json.loads, reply.payloads)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert not any(chunk["stop"] for chunk in chunks)
    assert (last["stop"], last["content"]) == (True, "")
    assert last["tokens_predicted"] == whole["tokens_predicted"]


def test_an_editor_caches_its_other_files_and_the_model_reads_them(granite):
    text = "".join(f"LIMIT_{i} = {i}\n" for i in range(20)) + "HOME_PORT = 48213\n"
    extra = {"input_extra": [{"filename": "ports.py", "text": text, "time": [1, 2]}]}
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "samplers": []}
    assert infill(granite, **extra, **empty, n_predict=0, response_fields=[""]) == {}
    wanted = ["content", "timings/prompt_n", "timings/predicted_per_second", "tokens_cached"]
    result = infill(
        granite,
        **extra,
        input_prefix="from ports import HOME_PORT\n\n",
        prompt="assert HOME_PORT ==",
        input_suffix="\n",
        id_slot=0,
        n_predict=4,
        stop=[],
        samplers=["top_k", "top_p", "infill"],
        cache_prompt=True,
        t_max_prompt_ms=500,
        response_fields=wanted,
    )
    assert set(result) == set(wanted)
    assert "48213" in result["content"]
    assert result["timings/prompt_n"] < result["tokens_cached"] - 128


def test_no_tokens_are_returned_when_none_are_asked_for(granite):
    result = infill(granite, n_predict=0)
    assert (result["content"], result["tokens_predicted"]) == ("", 0)


def test_the_reply_ends_at_a_line_with_too_little_indentation(granite):
    lines = {"guided_regex": r"a\n    b\n\t\t\t\tc\n  d+", "n_predict": 2000, "ignore_eos": True}
    result = infill(granite, **lines, n_indent=4)
    assert (result["content"], result["stop_type"]) == ("a\n    b\n\t\t\t\tc\n  ", "limit")
    wait_until(granite.is_idle)


def test_the_time_limit_ends_a_reply_only_after_its_first_line(granite):
    lines = {"guided_regex": r"1 2 3 4\n(5 )+", "ignore_eos": True}
    assert infill(granite, **lines, t_max_predict_ms=1)["content"] == "1 2 3 4\n"


def test_several_completions_come_as_a_list(granite):
    results = infill(granite, n_cmpl=2, n_predict=3)
    assert [(each["index"], each["tokens_predicted"]) for each in results] == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ({"lora": [{"id": 0, "scale": 0.5}]}, "lora"),
        ({"n_probs": 3}, "n_probs"),
    ],
)
def test_a_bad_field_is_named(granite, fields, param):
    assert granite.request("/infill", GAP | fields).error(400)["param"] == param


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"echo": True}, {"prompt_logprobs": 0}])
def test_what_cannot_go_with_a_suffix_is_refused(granite, fields):
    body = {"prompt": PREFIX, "suffix": SUFFIX} | fields
    assert granite.request("/v1/completions", body).error(400)["param"] == "suffix"


def test_a_model_without_the_tokens_says_so(tiny_server, stream):
    error = tiny_server.request("/infill", GAP | {"stream": stream}).error(400)
    assert "no fill-in-the-middle tokens" in error["message"]
