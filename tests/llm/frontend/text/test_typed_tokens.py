"""Typed control tokens stay text, however the text is sliced."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from llm.frontend.request import Chat, Message
from llm.frontend.text import patterns
from llm.frontend.text.patterns import SlicedPattern
from llm.frontend.text.prompt import ChatEncoder
from tests.support.tokenizer_kinds import runs, tokenizer_of

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
ROLES = ("user", "assistant", "user")
UNITS = ("<s>", "</s>", "<", "s>", "<left>", "a", " ", "\n", "\\", "\U000f0000", "\U000f0001")


@pytest.fixture(scope="module", autouse=True)
def small_slices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patterns, "_SLICE_CHARACTERS", 5)
        yield


def encoder_of(kind, template):
    renderer = PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(kind), chat_template=template)
    encoder = ChatEncoder(renderer)

    def encode(*texts):
        chat = Chat(tuple(Message(role, text) for role, text in zip(ROLES, texts, strict=False)))
        return encoder.encode(chat, encoder.template).tolist()

    return renderer, encode


@pytest.mark.parametrize("kind", ["llama-bpe", "first space", "prepended space", "wordpiece"])
def test_the_tokens_are_those_of_transformers(kind):
    renderer, encode = encoder_of(kind, TEMPLATE)
    for seed in range(60):
        texts = [runs(f"{seed} {index}", 8, 3, UNITS) for index in range(3)]
        messages = [{"role": r, "content": text} for r, text in zip(ROLES, texts, strict=True)]
        expected = renderer.apply_chat_template(messages, sanitize_control_tokens=True)
        assert encode(*texts) == expected["input_ids"], seed


@pytest.mark.parametrize(
    "printed",
    ["[text]", "text | tojson(ensure_ascii=true)", "[text] | string | tojson | tojson"],
)
def test_a_template_that_escapes_the_marks_brings_no_token_alive(printed):
    template = f"{{% set text = messages[0].content %}}{{{{ {printed} }}}}"
    renderer, encode = encoder_of("llama-bpe", template)
    for seed in range(40):
        text = "\\" * random.Random(seed).choice([0, 1, 200]) + "<s>" + runs(seed, 8, 3, UNITS[:-2])
        tokens = encode(text)
        assert not set(tokens) & renderer.added_tokens_decoder.keys()
        messages = [{"role": "user", "content": text}]
        assert renderer.decode(tokens) == renderer.apply_chat_template(messages, tokenize=False)


@given(st.sets(st.text("ab.", min_size=1, max_size=7), max_size=6), st.text("ab.", max_size=40))
def test_a_sliced_search_finds_the_longest_words_as_one_search_does(words, text):
    longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    found = [match.span() for match in SlicedPattern.of_words(words).find_all(text)]
    assert found == [match.span() for match in re.finditer(longest_first, text)]
