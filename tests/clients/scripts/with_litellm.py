"""LiteLLM, through each of its providers that can reach hotslot."""

import json
import os

import litellm
from errands import CAPITAL, LIMITS, MODEL, PERSON, WEATHER, Person, get_weather, report

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": get_weather.__name__,
        "description": get_weather.__doc__,
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


def user(text):
    return [{"role": "user", "content": text}]


def completion(target):
    reply = litellm.completion(messages=user(CAPITAL), **target, **LIMITS)
    return {"text": reply.choices[0].message.content, "usage": reply.usage.model_dump()}


def stream(target):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(litellm.completion(messages=user(CAPITAL), **options, **target, **LIMITS))
    pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices]
    return {"pieces": list(filter(None, pieces)), "usage": chunks[-1].usage.model_dump()}


def tool(target):
    messages, options = user(WEATHER), {"tools": [WEATHER_TOOL], **target, **LIMITS}
    chunks = list(litellm.completion(messages=messages, stream=True, **options))
    request = litellm.stream_chunk_builder(chunks).choices[0].message
    messages.append(request)
    calls = []
    for call in request.tool_calls:
        arguments = json.loads(call.function.arguments)
        calls.append([call.function.name, arguments])
        answer = get_weather(**arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})
    reply = litellm.completion(messages=messages, **options)
    return {"calls": calls, "text": reply.choices[0].message.content}


def structured(target):
    reply = litellm.completion(messages=user(PERSON), response_format=Person, **target, **LIMITS)
    return json.loads(reply.choices[0].message.content)


def responses(target):
    options = {"input": CAPITAL, "temperature": 0, "max_output_tokens": 64, **target}
    events = litellm.responses(stream=True, **options)
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    return {"pieces": pieces, "text": litellm.responses(**options).output_text}


def target_for(provider, vendor):
    return {
        "model": f"{provider}/{MODEL}",
        "api_base": os.environ[f"{vendor}_BASE_URL"],
        "api_key": os.environ[f"{vendor}_API_KEY"],
    }


targets = {
    "openai": target_for("openai", "OPENAI"),
    "hosted_vllm": target_for("hosted_vllm", "OPENAI"),
    "anthropic": target_for("anthropic", "ANTHROPIC"),
}
report(targets, completion, stream, tool, structured, responses)
