"""Cases that need a model built for them, served with the pool off."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.models import SMOL_VOCAB, make_checkpoint
from tests.support.server import Server, text_of, user

POISON = 2644  # " cat"
BREAKS = "a\u2028b\u2029c\u0085d"
NAME = 'odd\n"name"'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def poison(model):
        model.model.embed_tokens.weight[POISON] = float("nan")

    folder = make_checkpoint(tmp_path_factory.mktemp("contrived"), edit=poison)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([BREAKS])
    tokenizer.save_pretrained(folder)
    flags = ["--max-model-len", 100, "--trust-request-chat-template", "--served-model-name", NAME]
    with Server(folder, *flags, environment={"OVMS_GRAPH_QUEUE_OFF": "1"}) as server:
        yield server


def test_unicode_line_breaks_are_escaped(server):
    reply = server.chat(stream=True, logit_bias={SMOL_VOCAB: 100}, max_tokens=2)
    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert text_of(map(json.loads, lines[:-1])) == BREAKS * 2


def test_a_failure_after_the_200_ends_the_stream_with_an_error(server):
    reply = server.chat(stream=True, logit_bias={POISON: 100})
    *chunks, last = map(json.loads, reply.payloads)
    assert (reply.status, text_of(chunks)) == (200, " cat")
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert last["error"].keys() == {"message", "type", "param", "code"}
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.client.chat.completions.create(model=NAME, messages=user(" cat"), stream=True))
    server.chat(logit_bias={POISON: 100}).error(500)
    assert server.chat().status == 200


@pytest.mark.parametrize("max_tokens", [1_000_000, 10**30, None])
def test_the_reply_is_clamped_to_the_context(server, max_tokens):
    reply = server.chat(max_tokens=max_tokens, logit_bias={100: 100}).json
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (100, "length")


def test_a_prompt_must_leave_room_for_one_token(server):
    assert server.chat(messages=user(" word" * 69)).json["usage"]["completion_tokens"] == 1
    assert server.chat(messages=user(" word" * 70)).error(400)["code"] == "context_length_exceeded"


def test_a_trusted_template_applies_to_its_own_request_only(server):
    built = server.metric("slots_built_total", model_name=NAME)
    assert server.prompt_tokens(user("Hi"), chat_template="{{ messages[0].content }}") == 1
    assert server.prompt_tokens(user("Hi")) == 31
    assert server.metric("slots_built_total") == built + 4


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('Alternate!') }}", "Alternate!"), ("{% if", "template")],
)
def test_a_templates_refusal_is_a_400_with_its_cause(server, stream, template, cause):
    assert cause in server.chat(chat_template=template, stream=stream).error(400)["message"]
