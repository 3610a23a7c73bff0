"""Chat requests as older clients, and clients of other servers, write them."""

import json

import pytest

from tests.support.schemas import CLOCK, WEATHER
from tests.support.server import CHAT, user
from tests.support.templates import MISTRAL, TAGGED_OSLO, TAGGED_TIME

COMPLETIONS = "/v1/completions"
FUNCTIONS = [WEATHER["function"], CLOCK["function"]]
OSLO = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
SHOWS_THOUGHTS = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}"


def prompt(server, messages, **fields):
    reply = server.request("/tokenize", {"messages": messages} | fields)
    assert reply.status == 200, reply.text
    return server.tokenizer.decode(reply.json["tokens"])


def history(function, result):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    return [*user("Hi"), call, {"role": "tool", "tool_call_id": "1", "content": result}]


def test_arguments_may_be_an_object_and_a_result_null(scripted):
    as_object = OSLO | {"arguments": {"city": "Oslo"}}
    assert prompt(scripted, history(as_object, None)) == prompt(scripted, history(OSLO, ""))


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_the_turns_reasoning(scripted, part):
    parts = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes"}]
    turn = {"role": "assistant", "content": parts}
    assert prompt(scripted, [turn], chat_template=SHOWS_THOUGHTS) == "(Hm.)Yes"


def test_a_billing_header_that_a_gateway_passed_on_is_dropped(scripted):
    stamped = "x-anthropic-billing-header: cc_version=9.9; cch=ccc33;\nBe brief."
    messages = [{"role": "system", "content": stamped}, *user(stamped)]
    assert prompt(scripted, messages, chat_template=SHOWS_THOUGHTS) == f"()Be brief.(){stamped}"


def test_thinking_can_be_switched_and_capped(scripted, stream):
    def reasoning(thinking):
        messages = user(scripted.script("<think> a a a b</think>c"))
        return scripted.ask(
            stream, messages=messages, max_tokens=20, thinking=thinking
        ).only.reasoning

    assert reasoning({"type": "enabled"}) == reasoning(True) == "a a a b"
    assert reasoning({"type": "enabled", "budget_tokens": 3}) == "a a"
    assert reasoning({"type": "disabled"}) == reasoning(False) == ""


def test_thinking_is_switched_on_in_a_template_that_has_it_off(scripted):
    def switch(**fields):
        return prompt(scripted, user("Hi"), chat_template="={{ enable_thinking }}", **fields)

    assert (switch(), switch(thinking=True)) == ("=", "=True")
    assert switch(thinking=True, reasoning_effort="none") == "=False"


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_token_limit_may_be_a_float_or_off(scripted, field):
    def say(limit):
        messages = user(scripted.script("a" + " a" * 20))
        return scripted.request(CHAT, {"messages": messages, field: limit})

    assert say(2.0).content == "a a"
    assert say(-1).content == "a" + " a" * 20
    assert [say(wrong).error(400)["param"] for wrong in (0, -2, 2.5)] == [field] * 3


def test_n_predict_limits_a_text_completion(scripted):
    def count(limit):
        body = {"prompt": scripted.script(" a" * 20), "n_predict": limit}
        return scripted.request(COMPLETIONS, body).json["choices"][0]["text"].count("a")

    assert (count(3), count(-1)) == (3, 20)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_repeat_penalty_is_the_repetition_penalty(smol, path):
    def send(**fields):
        question = "What is the capital of France? The capital of France is"
        given = {"messages": user(question)} if path == CHAT else {"prompt": question}
        return smol.request(path, given | {"temperature": 0, "max_tokens": 6} | fields)

    penalized = send(repeat_penalty=9, repeat_last_n=-1).json["choices"]
    assert penalized == send(repetition_penalty=9).json["choices"]
    assert penalized != send(repeat_penalty=1, repeat_last_n=64).json["choices"]
    assert send(repeat_penalty=9, repeat_last_n=64).error(400)["param"] == "repeat_last_n"
    assert send(repeat_penalty=9, repetition_penalty=2).error(400)["param"] == "repeat_penalty"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_grammar_and_json_schema_constrain_the_answer(scripted, path):
    def send(**fields):
        question = scripted.script("no")
        chat = {"messages": user(question), "thinking": False}
        given = chat if path == CHAT else {"prompt": question}
        return scripted.request(path, given | fields)

    def say(**fields):
        [choice] = send(**fields).json["choices"]
        return choice["message"]["content"] if path == CHAT else choice["text"]

    grammar, schema = 'root ::= "yes" "!"{2}', {"enum": ["yes"]}
    assert say(grammar="") == "no"
    assert say(grammar=grammar) == "yes!!"
    assert say(json_schema=schema) == '"yes"'
    assert send(grammar="root ::= missing").error(400)["param"] == "grammar"
    assert send(grammar=grammar, json_schema=schema).error(400)["param"] == "json_schema"


@pytest.mark.parametrize(
    ("field", "neutral", "active"),
    [
        ("dry_multiplier", 0.0, 5),
        ("xtc_probability", 0, 0.5),
        ("top_n_sigma", -1.0, 1),
        ("dynatemp_range", 0, 0.5),
        ("adaptive_target", -1, 0.5),
        ("min_keep", 0, 5),
        ("n_probs", 0, 3),
        ("samplers", [], ["top_k", "temperature"]),
        ("repetition_detection", None, {"max_pattern_size": 4}),
    ],
)
def test_a_sampler_that_is_not_built_is_refused_unless_it_is_off(scripted, field, neutral, active):
    for path, body in ((CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Hi"})):
        body |= {"max_tokens": 1, "dry_base": 1.75, "xtc_threshold": 0.1}
        assert scripted.request(path, body | {field: neutral}).status == 200
        assert scripted.request(path, body | {field: active}).error(400)["param"] == field


def legacy_reply(server, stream, messages, **fields):
    fields |= {"model": server.name, "messages": messages, "max_tokens": 60, "temperature": 0}
    if not stream:
        return server.client.chat.completions.create(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def test_a_round_trip_with_legacy_functions(granite, stream):
    question = user("What is the weather in Oslo?")
    choice = legacy_reply(granite, stream, question, functions=FUNCTIONS[:1])
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"role": "function", "name": call.name, "content": "It is 17 degrees and foggy."}
    messages = [*question, choice.message, result]
    answer = legacy_reply(granite, stream, messages, functions=FUNCTIONS[:1])
    assert ("17" in answer.message.content, answer.finish_reason) == (True, "stop")


def test_function_call_steers_the_one_call_of_a_legacy_reply(scripted, stream):
    def called(words, **fields):
        messages = user(scripted.script(words))
        choice = legacy_reply(scripted, stream, messages, functions=FUNCTIONS, **fields)
        call = choice.message.function_call
        return call and (call.name, json.loads(call.arguments))

    assert called(f"{TAGGED_TIME}\n{TAGGED_OSLO}") == ("get_time", {})
    assert called(TAGGED_OSLO, function_call={"name": "get_time"}) == ("get_time", {})
    assert called(TAGGED_OSLO, function_call="none") is None


def test_a_legacy_history_gives_the_prompt_of_tools(scripted):
    call = {"role": "assistant", "content": None, "function_call": OSLO}
    legacy = [*user("Hi"), call, {"role": "function", "name": "get_weather", "content": "Fog"}]
    modern = prompt(scripted, history(OSLO, "Fog"), tools=[WEATHER, CLOCK])
    assert prompt(scripted, legacy, functions=FUNCTIONS) == modern
    ids = "{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    template = MISTRAL + "{% if messages | length == 3 %}" + ids + "{% endif %}"
    call_id, result_id = prompt(scripted, legacy, chat_template=template).split()[-2:]
    assert call_id.endswith(result_id)
    assert scripted.chat(functions=FUNCTIONS, tools=[WEATHER]).error(400)["param"] == "functions"
    assert scripted.chat(functions=[{"name": "a b"}]).error(400)["param"] == "functions[0].name"
    assert scripted.chat(function_call={"name": "f"}).error(400)["param"] == "function_call"


DOCUMENTS = [{"doc_id": 1, "title": "Harbour", "text": "The ferry to Vaxö leaves at 14:35."}]


def test_a_trained_model_answers_from_documents(granite):
    question = user("When does the ferry to Vaxö leave?")
    assert "14:35" in granite.chat(messages=question, documents=DOCUMENTS, max_tokens=30).content


def test_documents_are_refused_by_a_template_that_would_skip_them(smol, stream):
    assert smol.chat(documents=DOCUMENTS, stream=stream).error(400)["param"] == "documents"
    assert smol.chat(documents=[], stream=stream).status == 200


KEEP = {"type": "clear_tool_uses_20250919", "keep": {"type": "all", "value": 1}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "x", "tools": []}}


@pytest.mark.parametrize(
    ("path", "fields", "values"),
    [
        (CHAT, {"messages": [{"role": "x"}]}, "system developer user assistant tool function"),
        (CHAT, {"tool_choice": "any"}, "auto none required"),
        (CHAT, {"tool_choice": "a - at `$.b"}, "auto none required"),
        (CHAT, {"tool_choice": {"type": "any"}}, "function allowed_tools"),
        (CHAT, {"tool_choice": ALLOWED}, "auto required"),
        (COMPLETIONS, {"response_format": {"type": "x"}}, "text json_object json_schema"),
        (
            "/v1/responses",
            {"reasoning": {"effort": 'x"'}},
            "none minimal low medium high xhigh max",
        ),
        ("/v1/messages", {"tool_choice": {"type": "required"}}, "auto any tool none"),
        ("/v1/messages", {"context_management": {"edits": [KEEP]}}, "tool_uses"),
    ],
)
def test_a_value_outside_an_enum_is_told_the_allowed_ones(scripted, path, fields, values):
    message = scripted.request(path, fields).json["error"]["message"]
    listed = message.partition("It must be one of ")[2].removesuffix(".")
    assert sorted(listed.split(", ")) == sorted(map(repr, values.split()))
