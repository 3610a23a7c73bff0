"""A large body means what a small one does, and is refused before its values are built."""

import gc
import json
import sys
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.wire.anthropic.request import decode_messages
from app.wire.chat.request import decode_chat
from app.wire.completions.request import decode_completion
from app.wire.responses.request import decode_responses
from app.wire.token_ids import MAX_PROMPTS, MAX_TOKEN_IDS
from app.wire.tokenize import decode_detokenize
from llm.errors import RequestError
from llm.frontend import value_count
from llm.frontend.abandonment import Abandoned, run_until
from llm.frontend.value_count import MAX_FIELDS, MAX_KEYS, MAX_VALUES, PIECE_BYTES, count_values

HI = [{"role": "user", "content": "Hi"}]
ARRAYS = "[" + "[]," * MAX_VALUES + "[]]"
TEXT = st.text('"\\,:[{ aé')
JSON = st.recursive(
    st.none() | st.integers(-99, 99) | TEXT,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXT, inner, min_size=1),
    max_leaves=12,
)


def body_of(fields, large=""):
    """Puts the JSON `large` in the place of the string LARGE."""
    return json.dumps(fields).replace('"LARGE"', large).encode()


def chat_request(data):
    return decode_chat(data).to_request()


def completion_request(data):
    return decode_completion(data).to_request()


def outcome(decode, data):
    try:
        return decode(data)
    except RequestError as error:
        return error.param, str(error)


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def values_inside(value):
    if isinstance(value, dict):
        return sum(2 + values_inside(each) for each in value.values())
    return sum(1 + values_inside(each) for each in value) if isinstance(value, list) else 0


@given(JSON, st.integers(1, 9))
def test_values_and_keys_are_counted_wherever_a_piece_ends(value, piece_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(value_count, "PIECE_BYTES", piece_bytes)
        assert count_values(json.dumps(value).encode(), 10_000) == values_inside(value)


@pytest.mark.parametrize(
    ("decode", "fields"),
    [
        (chat_request, {"messages": HI, "max_tokens": 2.0, "stop": None, "logit_bias": {"1": 2}}),
        (chat_request, {}),
        (chat_request, {"messages": []}),
        (chat_request, {"messages": [*HI, {"role": "nobody"}]}),
        (chat_request, {"messages": [{"content": "Hi"}]}),
        (chat_request, {"messages": HI, "reasoning_effort": "most"}),
        (chat_request, {"messages": HI, "response_format": {"type": "yaml"}}),
        (chat_request, {"messages": HI, "logit_bias": {"a": 1}}),
        (chat_request, {"messages": HI, "logit_bias": {"1": 101}}),
        (chat_request, {"messages": HI, "bad_words": ["a"]}),
        (chat_request, {"messages": HI, "modalities": ["text"], "best_of": 1.0, "audio": None}),
        (completion_request, {"prompt": "Hi"}),
        (completion_request, {"prompt": [1, 2.0, 10**7, -1]}),
        (completion_request, {"prompt": ["a,b", [1, 2], [], ""]}),
        (decode_detokenize, {"tokens": []}),
        (decode_detokenize, {"tokens": "a"}),
        (decode_messages, {"messages": HI, "tools": [{"name": "f", "input_schema": {}}]}),
        (decode_responses, {"input": HI, "text": {"format": {"type": "xml"}}}),
    ],
)
def test_a_large_unknown_field_changes_neither_the_request_nor_the_error(decode, fields):
    padded = body_of(fields | {"unknown": "LARGE"}, ARRAYS)
    assert outcome(decode, padded) == outcome(decode, body_of(fields))


@pytest.mark.parametrize(
    ("decode", "fields", "param"),
    [
        (chat_request, {"chat_template_kwargs": {"a": "LARGE"}}, "chat_template_kwargs"),
        (chat_request, {"tools": [{"function": {"parameters": {"a": "LARGE"}}}]}, "tools"),
        (chat_request, {"messages": [{"role": "user", "content": "LARGE"}]}, "messages"),
        (chat_request, {"guided_json": f'{{"enum": {ARRAYS}}}'}, "guided_json"),
        (chat_request, {"bad_words": "LARGE"}, "bad_words"),
        (chat_request, {"messages": [{"role": "nobody"}], "unknown": "LARGE"}, "messages[0].role"),
        (completion_request, {"prompt": "LARGE"}, "prompt"),
        (decode_detokenize, {"tokens": "LARGE"}, "tokens"),
        (decode_messages, {"system": "LARGE"}, "system"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_too_many_values_are_refused_by_name_before_they_are_built(decode, fields, param):
    data = body_of({"messages": HI} | fields, ARRAYS)
    (named, _), peak = with_peak(lambda: outcome(decode, data))
    assert named == param
    assert peak < 5 * len(data)  # Building them takes 20 times the body.


def test_the_fields_of_a_request_share_the_limit_on_values():
    half = [0] * (MAX_VALUES // 2)
    fields = {"messages": HI, "chat_template_kwargs": {"a": half}}
    assert chat_request(body_of(fields)).prompts[0].template_variables == {"a": half}
    assert outcome(chat_request, body_of(fields | {"documents": [{"a": half}]}))[0] == "documents"


def test_only_top_level_keys_count_as_fields():
    names = ",".join(['"a":{"b":":"}'] * (MAX_FIELDS - 1))
    most = b'{"tokens":[1],%b}' % names.encode()
    assert decode_detokenize(most)[1].prompts[0].content == (1,)
    assert "top level" in outcome(decode_detokenize, most[:-1] + b',"a":0}')[1]


def test_a_large_value_adds_no_work_for_the_collector_and_is_freed_without_it():
    data = body_of({"messages": HI, "chat_template_kwargs": {"a": [{"b": [[]]}] * 50_000}})
    decode_chat(data)
    gc.collect()
    tracked, blocks = len(gc.get_objects()), sys.getallocatedblocks()
    body = decode_chat(data)
    assert sys.getallocatedblocks() > blocks + 100_000
    assert len(gc.get_objects()) < tracked + 1000
    del body
    assert sys.getallocatedblocks() < blocks + 1000
    assert gc.isenabled()


def test_floats_of_any_size_keep_their_value_but_none_is_infinite():
    fields = {"messages": HI, "chat_template_kwargs": {"a": "LARGE"}}
    [chat] = chat_request(body_of(fields, "[1e308, 5e-324, 0.1, 2.0]")).prompts
    assert repr(chat.template_variables["a"]) == "[1e+308, 5e-324, 0.1, 2.0]"
    assert outcome(chat_request, body_of(fields, "1e309"))[0] == "chat_template_kwargs"


def test_long_numbers_count_by_their_digits():
    numbers = f"[{','.join(['9' * 4000] * 300)}]"
    data = body_of({"messages": HI, "chat_template_kwargs": {"a": "LARGE"}}, numbers)
    assert outcome(chat_request, data)[0] == "chat_template_kwargs"


def test_the_most_messages_with_calls_fit_beside_a_bias_on_every_token():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": '{"a": [1, 2, 3]}'},
    ]
    bias = dict.fromkeys(range(262_144), 1)
    request = chat_request(body_of({"messages": turn * 10_000, "logit_bias": bias}))
    assert len(request.prompts[0].messages) == 20_000
    assert request.sampling.logit_bias == bias


def test_a_prompt_may_have_the_most_token_ids_and_no_more():
    ids = [n % 50_000 for n in range(MAX_TOKEN_IDS)]
    assert completion_request(body_of({"prompt": ids})).prompts[0].content == tuple(ids)
    assert outcome(completion_request, body_of({"prompt": [*ids, 0]}))[0] == "prompt"
    assert outcome(completion_request, body_of({"prompt": ["a", [*ids, 0]]}))[0] == "prompt[1]"


def test_the_most_prompts_of_ids_are_beyond_the_limit_on_values_and_share_their_integers():
    prompts = [[1000] * 300] * MAX_PROMPTS
    built = completion_request(body_of({"prompt": prompts})).prompts
    assert [list(prompt.content) for prompt in built] == prompts
    assert built[0].content[0] is built[-1].content[-1]
    assert outcome(completion_request, body_of({"prompt": [*prompts, [1]]}))[0] == "prompt"


def test_a_bias_cannot_have_keys_that_share_a_hash():
    data = body_of({"messages": HI, "logit_bias": {0: 1, 2**61 - 1: 1}})
    assert outcome(chat_request, data)[0] == "logit_bias"


def test_long_salts_stay_apart_and_are_short_in_the_request():
    salts = ("a" * PIECE_BYTES + end for end in "aab")
    one, same, other = (chat_request(body_of({"messages": HI, "cache_salt": s})) for s in salts)
    assert one.cache_scope == same.cache_scope != other.cache_scope
    assert len(one.cache_scope) < 100


def test_decoding_stops_once_its_client_has_left():
    data, abandoned = body_of({"messages": HI * 19_000}), threading.Event()
    body = run_until(abandoned, lambda: decode_chat(data))
    abandoned.set()
    for work in (lambda: decode_chat(data), body.to_request):
        with pytest.raises(Abandoned):
            run_until(abandoned, work)


def test_a_field_may_have_only_so_many_keys():
    def body(keys):
        variables = dict.fromkeys(map(str, range(keys)), "a:b")
        messages = [{"role": "user", "content": "Hi"}]
        return body_of({"messages": messages, "chat_template_kwargs": variables})

    assert len(decode_chat(body(MAX_KEYS)).chat_template_kwargs) == MAX_KEYS
    with pytest.raises(RequestError, match="JSON keys in chat_template_kwargs"):
        decode_chat(body(MAX_KEYS + 1))
