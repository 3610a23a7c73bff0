import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import SMOL, folder_of
from tests.support.schemas import CITY, as_format
from tests.support.server import user, wait_until

CAT, DOG, END = 2644, 2767, 2
STORY = user("Tell me a story about a river and the town beside it, at some length, please.")


def test_a_seed_repeats_and_no_seed_does_not(tiny_server, stream):
    def answers(*seeds):
        return {
            tiny_server.ask(stream, temperature=2, seed=seed, ignore_eos=True).only.content
            for seed in seeds
        }

    assert len(answers(-7, -7)) == 1
    assert len(answers(1, 2)) == len(answers(None, None)) == 2


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-6}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_filters_are_greedy(tiny_server, fields):
    wide = {"temperature": 2, "top_k": 10**20}
    assert tiny_server.both_ways(**wide | fields) == tiny_server.both_ways()


def test_logit_bias_forces_a_token(smol, tokenizer):
    [token] = tokenizer.encode(" cat")
    assert smol.chat(logit_bias={token: 100}, temperature=1, max_tokens=3).content == " cat" * 3


def test_bytes_are_exact_inside_a_character(smol):
    choice = smol.both_ways(logit_bias={10813: 100}, logprobs=True, max_tokens=1)
    assert [(each["bytes"], each["top_logprobs"]) for each in choice.logprobs] == [([240, 159], [])]


@pytest.mark.parametrize(
    "fields",
    [{}, {"top_p": 0.1, "temperature": 1, "seed": 1}, {"response_format": as_format(CITY)}],
)
def test_top_logprobs_are_whole_finite_and_best_first(smol, fields):
    choice = smol.both_ways(logprobs=True, top_logprobs=20, **fields)
    assert b"".join(bytes(each["bytes"]) for each in choice.logprobs).decode() == choice.content
    for position in choice.logprobs:
        values = [each["logprob"] for each in position["top_logprobs"]]
        assert values == sorted(values, reverse=True)
        assert len(values) == 20
        assert -9999 <= position["logprob"] <= values[0] <= 0
        assert sum(map(math.exp, values)) <= 1.0001


@pytest.mark.cpu_backend
def test_logprobs_are_the_models_own(smol, tokenizer):
    [position] = smol.both_ways(
        logprobs=True, top_logprobs=2, max_tokens=1, logit_bias={CAT: 100}, temperature=0.5
    ).logprobs
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder_of(SMOL), dtype=torch.float32)
    exact = model(torch.tensor([prompt])).logits[0, -1].detach().log_softmax(0)
    best = position["top_logprobs"][0]
    assert (position["token"], best["token"]) == (" cat", tokenizer.decode(exact.argmax()))
    expected = pytest.approx([float(exact[CAT]), float(exact.max())], abs=0.2)
    assert [position["logprob"], best["logprob"]] == expected


def test_logprobs_do_not_give_a_stop_string_away(smol):
    tokens = [each["token"] for each in smol.both_ways(logprobs=True).logprobs]
    choice = smol.both_ways(logprobs=True, stop=tokens[3] + tokens[4])
    assert [each["token"] for each in choice.logprobs] == tokens[:3]


@pytest.mark.parametrize("seed", [None, 5])
def test_several_choices_differ_and_repeat_only_with_a_seed(tiny_server, stream, seed):
    fields = {"messages": STORY, "temperature": 1, "seed": seed, "ignore_eos": True}
    first, second = (tiny_server.ask(stream, n=4, **fields) for _ in range(2))
    assert len(first.choices) == 4
    assert len({choice.content for choice in first.choices}) > 1
    assert (first.choices == second.choices) == (seed is not None)
    assert first.usage["prompt_tokens"] == tiny_server.prompt_tokens(STORY)
    assert first.usage["completion_tokens"] == 4 * 8


def test_choices_share_their_prompts_blocks(smol):
    hits = smol.metric("prefix_cache_hits_total")
    usage = smol.ask(False, n=4, messages=user("Shared by four choices. " * 40)).usage
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    shared = (usage["prompt_tokens"] - 1) // 32 * 32
    assert smol.metric("prefix_cache_hits_total") - hits == 3 * shared


def test_all_choices_stop_when_the_client_leaves(smol, stream):
    before = smol.metric("generation_tokens_total")
    with smol.connect(stream=stream, n=5, max_tokens=8000, ignore_eos=True):
        wait_until(lambda: smol.metric("num_requests_running") == 5)
    wait_until(smol.is_idle)
    assert smol.metric("generation_tokens_total") - before < 8000


@pytest.mark.parametrize(
    ("fields", "changes"),
    [({"frequency_penalty": 2}, True), ({"presence_penalty": 2}, False)],
    ids=json.dumps,
)
def test_only_the_frequency_penalty_grows(smol, fields, changes):
    content = smol.both_ways(logit_bias={CAT: 40}, max_tokens=30, **fields).content
    assert (content != " cat" * 30) == changes


def test_the_repetition_penalty_is_transformers(smol, tokenizer):
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder_of(SMOL), dtype=torch.float32)
    tokens = model.generate(**prompt, max_new_tokens=6, repetition_penalty=2.0, do_sample=False)
    content = smol.both_ways(messages=STORY, repetition_penalty=2, max_tokens=6).content
    assert content == tokenizer.decode(tokens[0, -6:])
    assert content != smol.both_ways(messages=STORY, max_tokens=6).content


@pytest.mark.parametrize("fields", [{"logit_bias": {END: 100}}, {"stop_token_ids": [CAT]}])
def test_min_tokens_holds_off_every_end_token(smol, stream, fields):
    answer = smol.ask(stream, min_tokens=3, **{"logit_bias": {CAT: 100}} | fields)
    assert (answer.usage["completion_tokens"], answer.only.finish_reason) == (4, "stop")
    assert " cat" not in answer.only.content


def test_the_final_message_can_be_continued(smol):
    messages = [*user("Count."), {"role": "assistant", "content": "One, two, three,"}]
    choice = smol.both_ways(messages=messages, continue_final_message=True, max_tokens=3)
    assert choice.content == " four, five"
    refused = smol.chat(messages=messages, continue_final_message=True, guided_regex="One.*")
    assert refused.error(400)["param"] == "messages"
