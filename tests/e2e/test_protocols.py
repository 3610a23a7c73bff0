"""The three protocols side by side, through their official SDKs, with a trained model."""

import json

import anthropic
import pytest

from tests.support.schemas import CITY, WEATHER
from tests.support.server import user

SYSTEM, QUESTION = "Answer briefly.", "Why is the sky blue?"
ASK_WEATHER, REPORT = "What is the weather in Oslo?", "It is 17 degrees and foggy."
FUNCTION = WEATHER["function"]
OSLO = ("get_weather", {"city": "Oslo"})
GREEDY = {"extra_body": {"temperature": 0}}


def by_chat(server, stream, messages, **fields):
    fields |= {"model": server.name, "messages": messages, "max_tokens": 40, **GREEDY}
    if not stream:
        return server.client.chat.completions.create(**fields).choices[0].message
    with server.client.chat.completions.stream(**fields) as events:
        return events.until_done().current_completion_snapshot.choices[0].message


def by_responses(server, stream, **fields):
    fields |= {"model": server.name, "max_output_tokens": 40, **GREEDY}
    if not stream:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as events:
        return list(events)[-1].response


def by_messages(server, stream, **fields):
    fields |= {"model": server.name, "max_tokens": 40, **GREEDY}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@pytest.mark.cpu_backend
def test_one_prompt_gives_one_text(smol):
    texts, prompt_tokens = set(), set()
    for stream in (False, True):
        chat = [{"role": "system", "content": SYSTEM}, *user(QUESTION)]
        response = by_responses(smol, stream, instructions=SYSTEM, input=QUESTION)
        message = by_messages(smol, stream, system=SYSTEM, messages=user(QUESTION))
        texts |= {by_chat(smol, stream, chat).content, response.output_text}
        texts |= {block.text for block in message.content}
        prompt_tokens.add(response.usage.input_tokens)
        prompt_tokens.add(message.usage.input_tokens + message.usage.cache_read_input_tokens)
    [text] = texts
    assert "blue" in text
    counted = smol.anthropic.messages.count_tokens(
        model=smol.name, system=SYSTEM, messages=user(QUESTION)
    )
    assert prompt_tokens == {counted.input_tokens}


def test_a_tool_round_trip_by_chat(granite, stream):
    called = by_chat(granite, stream, user(ASK_WEATHER), tools=[WEATHER])
    [call] = called.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == OSLO
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    messages = [*user(ASK_WEATHER), called, result]
    assert "17" in by_chat(granite, stream, messages, tools=[WEATHER]).content


def test_a_tool_round_trip_by_responses(granite, stream):
    tools = [{"type": "function", **FUNCTION}]
    called = by_responses(granite, stream, input=ASK_WEATHER, tools=tools)
    [call] = called.output
    assert (call.name, json.loads(call.arguments)) == OSLO
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    handed_on = {"input": [result], "previous_response_id": called.id}
    sent_again = {"input": [*user(ASK_WEATHER), call, result]}
    answer = by_responses(granite, stream, tools=tools, **(handed_on if stream else sent_again))
    assert "17" in answer.output_text


def test_a_tool_round_trip_by_messages(granite, stream):
    tools = [{"name": "get_weather", "description": FUNCTION["description"], "input_schema": CITY}]
    called = by_messages(granite, stream, messages=user(ASK_WEATHER), tools=tools)
    [call] = called.content
    assert ((call.name, call.input), called.stop_reason) == (OSLO, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    messages = [*user(ASK_WEATHER), {"role": "assistant", "content": [call]}, *user([result])]
    answer = by_messages(granite, stream, messages=messages, tools=tools)
    assert ("17" in answer.content[0].text, answer.stop_reason) == (True, "end_turn")


def test_anthropics_tool_runner(granite):
    @anthropic.beta_tool(description=FUNCTION["description"], input_schema=CITY)
    def get_weather(city: str) -> str:
        return REPORT

    runner = granite.anthropic.beta.messages.tool_runner(
        model=granite.name, max_tokens=40, messages=user(ASK_WEATHER), tools=[get_weather], **GREEDY
    )
    assert "17" in runner.until_done().content[0].text


def test_the_order_of_parallel_results_changes_nothing(tiny_server):
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in "ab"]
    first, second = ({"role": "tool", "tool_call_id": each, "content": each} for each in "ab")
    before = [*user("Hi"), {"role": "assistant", "tool_calls": calls}]
    one, other = (
        tiny_server.request("/tokenize", {"messages": [*before, *results]}).json["tokens"]
        for results in ([first, second], [second, first])
    )
    assert one == other
