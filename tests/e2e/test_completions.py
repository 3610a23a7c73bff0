"""/v1/completions, /tokenize and /detokenize."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import GPT2, SMOL, folder_of
from tests.support.schemas import WEATHER
from tests.support.server import Server, user

TEXT = "The capital of France is"


def post(server, **fields):
    return server.request("/v1/completions", {"prompt": TEXT, "temperature": 0} | fields)


def complete(server, **fields):
    """The choices, checked to be the same streamed and not."""
    reply = post(server, **fields)
    assert reply.status == 200, reply.text
    joined = {}
    for chunk in post(server, stream=True, **fields).chunks:
        [part] = chunk["choices"]
        if (choice := joined.setdefault(part["index"], part)) is not part:
            assert choice["finish_reason"] is None
            choice["finish_reason"] = part["finish_reason"]
            choice["text"] += part["text"]
            for key, values in (part["logprobs"] or {}).items():
                choice["logprobs"][key] += values
    assert [joined[index] for index in sorted(joined)] == reply.json["choices"]
    return reply.json["choices"]


def test_the_sdk_completes_text(smol):
    reply = smol.client.completions.create(model=SMOL, prompt=TEXT, temperature=0, logprobs=2)
    assert reply.choices[0].text.startswith(" Paris")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 16)


def test_a_prompt_may_be_text_or_tokens_alone_or_in_a_list(smol, tokenizer):
    def texts(prompt, **fields):
        return [choice["text"] for choice in complete(smol, prompt=prompt, max_tokens=3, **fields)]

    [france], [other] = texts(TEXT), texts("One, two,")
    assert texts(tokenizer.encode(TEXT)) == [france]
    assert texts([tokenizer.encode("One, two,"), tokenizer.encode(TEXT)]) == [other, france]
    assert texts([TEXT, "One, two,"], n=2) == [france, france, other, other]
    assert texts(tokenizer.encode(TEXT), echo=True) == [TEXT + france]
    assert post(smol, prompt=[TEXT] * 40, n=2, max_tokens=1).json["usage"]["total_tokens"] == 280


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.cpu_backend
def test_echo_scores_a_prompt_even_if_it_is_cached(smol, tokenizer, max_tokens):
    text = " ".join(f"Day {day} was é{'warm' if day % 3 else 'cold'}." for day in range(25))
    tokens = tokenizer.encode(text)
    [choice] = complete(smol, prompt=text, echo=True, logprobs=1, max_tokens=max_tokens)
    logprobs = choice["logprobs"]
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert len(logprobs["tokens"]) == len(tokens) + max_tokens > 150
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    model = AutoModelForCausalLM.from_pretrained(folder_of(SMOL), dtype=torch.float32)
    exact = model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
    expected = [None, *(float(exact[at, token]) for at, token in enumerate(tokens[1:]))]
    assert logprobs["token_logprobs"][: len(tokens)] == pytest.approx(expected, abs=0.25)


def test_prompt_logprobs_in_vllms_shape(smol, tokenizer):
    [choice] = complete(smol, prompt_logprobs=2, max_tokens=1)
    first, *scored = choice["prompt_logprobs"]
    assert (first, choice["text"], choice["logprobs"]) == (None, " Paris", None)
    for token, position in zip(tokenizer.encode(TEXT)[1:], scored, strict=True):
        assert position[str(token)]["decoded_token"] == tokenizer.decode(token)
        assert [each["rank"] for each in position.values()][:2] == [1, 2]


def test_equal_prompts_without_a_seed_get_their_own_draws(smol):
    choices = post(smol, prompt=[TEXT] * 3, temperature=2, ignore_eos=True).json["choices"]
    assert len({choice["text"] for choice in choices}) == 3


def test_constraints_and_stops_apply(smol):
    assert complete(smol, guided_choice=[" Rome", " Oslo"])[0]["text"] in (" Rome", " Oslo")
    assert complete(smol, stop="is")[0]["text"] == " Par"
    assert complete(smol, stop="<|im_start|>", logit_bias={1: 100})[0]["finish_reason"] == "stop"


def test_a_prompt_that_fills_the_context_can_be_scored(tiny_server):
    fields = {"prompt": [5] * 4096, "echo": True, "logprobs": 0}
    reply = post(tiny_server, max_tokens=0, **fields).json
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == 4096
    assert post(tiny_server, max_tokens=1, **fields).error(400)["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a", " word" * 9000]}, "prompt"),
        ({"prompt": ["a"] * 5000}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_field_is_named(smol, stream, fields, param):
    assert post(smol, stream=stream, **fields).error(400)["param"] == param


def test_detokenize_undoes_tokenize(smol, tokenizer):
    text = "naïve 😀<|im_end|>" + " word" * 9000
    reply = smol.request("/tokenize", {"prompt": text}).json
    tokens = tokenizer.encode(text)
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 8192}
    assert smol.request("/detokenize", {"tokens": tokens}).json == {"prompt": text}
    assert smol.request("/tokenize", {"prompt": ""}).json["tokens"] == []
    assert smol.request("/detokenize", {"tokens": [2**40]}).error(400)["param"] == "tokens"
    assert smol.request("/detokenize", {"tokens": [], "model": "other"}).error(404)
    assert smol.request("/tokenize", {}).error(400)["param"] == "prompt"


def test_tokenize_counts_a_chat_as_the_chat_route_does(smol):
    reply = smol.request("/tokenize", {"messages": user("Hi"), "tools": [WEATHER]})
    assert reply.json["count"] == smol.prompt_tokens(user("Hi"), tools=[WEATHER])


@pytest.mark.cpu_backend
def test_gpt2_is_batched_on_transformers_classes_and_has_no_chat():
    def answer(prompt):
        return post(server, prompt=prompt, max_tokens=12).json["choices"][0]["text"]

    prompts = ["One, two, three, four,", "Monday, Tuesday, Wednesday,", "A B C D E F"]
    with Server(GPT2) as server, ThreadPoolExecutor() as threads:
        alone = list(map(answer, prompts))
        assert alone[0].startswith(" five, six")
        steps = server.metric("steps_total")
        assert list(threads.map(answer, prompts)) == alone
        assert server.metric("steps_total") - steps < steps
        assert "no chat template" in server.chat().error(400)["message"]
