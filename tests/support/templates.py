"""Small chat templates in the manner of each family, and a checkpoint with their tokens."""

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.models import SMOL_VOCAB, make_checkpoint

_PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_SPECIAL_MARKERS = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>"]


def _template(call, opening="", before_calls=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + before_calls + "{% endif %}"
        "{% for c in m.tool_calls or [] %}"
        "{% set name = c.function.name %}{% set arguments = c.function.arguments | tojson %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_TAGGED = '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments }}}\n</tool_call>'
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}"

TAGGED_OSLO = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TAGGED_TIME = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'

QWEN = _template(_TAGGED, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
ALWAYS_THINKS = _template(_TAGGED, "<think>\n")
LLAMA = _template('{"name": "{{ name }}", "parameters": {{ arguments }}}')
MISTRAL = _template(_NINE + "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}", "{# [THINK] #}")
MISTRAL_LIST = _template(
    _NINE + '{"name": "{{ name }}", "arguments": {{ arguments }}}]', before_calls="[TOOL_CALLS] ["
)


def make_marked_checkpoint(folder):
    make_checkpoint(folder, vocab_size=SMOL_VOCAB + 16, max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _PLAIN_MARKERS])
    tokenizer.add_tokens([AddedToken(m, special=True) for m in _SPECIAL_MARKERS], True)
    tokenizer.save_pretrained(folder)
    return tokenizer
