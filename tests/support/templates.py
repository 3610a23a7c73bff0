"""Small chat templates in the manner of each family, and a checkpoint with their tokens."""

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.models import SMOL_VOCAB, make_checkpoint

_PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜"]
_PLAIN_MARKERS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_SPECIAL_MARKERS = [
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|open|>", "<|close|>", "<|sep|>"),
    *("<|calls|>", "<|/calls|>", "<|item|>", "<|args|>", "<|/item|>", "<|text|>", "<|/text|>"),
]
ROOM_FOR_MARKERS = 64


def _template(call, opening="", before_calls="", after_calls="", text="{{ m.content }}"):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + text + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + before_calls + "{% endif %}"
        "{% for c in m.tool_calls or [] %}"
        "{% set name = c.function.name %}{% set given = c.function.arguments %}"
        "{% set arguments = given | tojson %}"
        + call
        + "{% endfor %}{% if m.tool_calls %}"
        + after_calls
        + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _each(parameter):
    return "{% for k, v in given | items %}" + parameter + "{% endfor %}"


def _thinking(opener, closer, text="{{ m.content }}"):
    thought = opener + "{{ m.reasoning_content }}" + closer
    return "{% if m.reasoning_content %}" + thought + "{% endif %}" + text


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

_BARE = "{{ v if v is string else v | tojson }}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | items %}{{ k }}:{{ show(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON = "{{ name }}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}" + _COMMA) + ")" + _COMMA
_TYPE = (
    "{{ 'string' if v is string else 'object' if v is mapping else 'array' if v is iterable"
    " else 'null' if v is none else 'boolean' if v is boolean else 'number' }}"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|im_end|>"
    "{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# One template for each shape that calls take. Each writes every value so that it can be read back.
SHAPES = {
    "tagged_json": _template(_TAGGED, text=_thinking("<think>\n", "\n</think>\n\n")),
    "bare_json": LLAMA,
    "name_then_id": _template(
        _NINE + "[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]{{ arguments }}"
    ),
    "numbered_list": _template(
        '\n    {"n": "{{ loop.index0 }}", "tool": "{{ name }}", "with": {{ arguments }}}'
        "{{ '' if loop.last else ',' }}",
        before_calls="<|calls|>[",
        after_calls="]<|/calls|>",
        text=_thinking(
            "<think>", "</think>", "{% if m.content %}<|text|>{{ m.content }}<|/text|>{% endif %}"
        ),
    ),
    "name_in_id": _template(
        "<|item|>{{ c.id }}<|args|>{{ arguments }}<|/item|>",
        before_calls="<|calls|>",
        after_calls="<|/calls|>",
    ),
    "arguments_as_text": _template("{{ '<|item|>' + name + '\n```json\n' + given + '\n```' }}"),
    "xml": _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        text=_thinking("<think>\n", "\n</think>\n\n"),
    ),
    "xml_with_python": _template(
        '<invoke name="{{ name }}">' + _each('<arg name="{{ k }}">{{ v }}</arg>') + "</invoke>"
    ),
    "xml_with_cdata": _template(
        '<invoke name="{{ name }}">'
        + _each(
            '<arg name="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>'
            "{% else %}" + _BARE + "{% endif %}</arg>"
        )
        + "</invoke>"
    ),
    "key_and_value": _template(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "string_attribute": _template(
        '<｜DSML｜invoke name="{{ name }}">\n'
        + _each(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + _BARE
            + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        before_calls="<｜DSML｜calls>\n",
        after_calls="</｜DSML｜calls>",
    ),
    "type_attribute": _template(
        '<|open|>call tool="{{ name }}"<|sep|>'
        + _each(f'<|open|>arg key="{{{{ k }}}}" type="{_TYPE}"<|sep|>{_BARE}<|close|>arg<|sep|>')
        + "<|close|>call<|sep|>",
        before_calls="<|open|>tools<|sep|>",
        after_calls="<|close|>tools<|sep|>",
        text=_thinking(
            "<|open|>think<|sep|>",
            "<|close|>think<|sep|>",
            "<|open|>reply<|sep|>{{ m.content }}<|close|>reply<|sep|>",
        ),
    ),
    "quote_token": _GEMMA_VALUE
    + _template(
        "<|tool_call>call:{{ name }}{{ show(given) }}<tool_call|>",
        text=_thinking("<|channel>thought\n", "\n<channel|>"),
    ),
    "python": _template(
        _PYTHON, before_calls="<|tool_call_start|>[", after_calls="]<|tool_call_end|>"
    ),
    "bare_python": _template(_PYTHON, before_calls="[", after_calls="]"),
    "channels": HARMONY,
}


def add_markers(tokenizer):
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _PLAIN_MARKERS])
    tokenizer.add_tokens([AddedToken(m, special=True) for m in _SPECIAL_MARKERS], True)
    return tokenizer


def make_marked_checkpoint(folder):
    make_checkpoint(folder, vocab_size=SMOL_VOCAB + ROOM_FOR_MARKERS, max_position_embeddings=4096)
    tokenizer = add_markers(AutoTokenizer.from_pretrained(folder))
    tokenizer.save_pretrained(folder)
    return tokenizer
