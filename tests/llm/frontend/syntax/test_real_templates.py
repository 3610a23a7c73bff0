"""Real chat templates, from the folder that CHAT_TEMPLATES names.

What is expected comes from transformers and from each template's own output, never from our probes.
"""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken

from llm.frontend.request import Message, Tool, ToolCall
from llm.frontend.text.template_messages import tool_definition
from llm.weights.tokenizer import load_tokenizer
from tests.support.models import SMOL, folder_of
from tests.support.replies import Frontend, parse

FOLDER = os.environ.get("CHAT_TEMPLATES")
FILES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []
pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="CHAT_TEMPLATES names no folder of chat templates"),
    pytest.mark.parametrize("path", FILES or [None], ids=lambda path: path and path.stem),
]

ARGUMENTS = {"city": 'Oslo "N"', "days": 3, "metric": True, "tags": ["a", "b c"]}
TYPES = {"city": "string", "days": "integer", "metric": "boolean", "tags": "array"}
PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in TYPES.items()}
PROPERTIES["tags"]["items"] = {"type": "string"}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [Tool("get_weather", "Tells the weather.", SCHEMA)]
ASK = {"role": "user", "content": "What is there?"}
THOUGHT = "Oslo is far north."


@cache
def front():
    """Has the tags that models keep as tokens. Others, such as `</parameter>`, stay text."""
    tags = r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]"
    tags += r"|</?(?:think|tool_call|arg_\w+|\w+:\w+|sep)>"
    found = {tag for path in FILES for tag in re.findall(tags, path.read_text())}
    tokenizer = load_tokenizer(folder_of(SMOL))
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in sorted(found)], True)
    tokenizer.eos_token = "<|endoftext|>"
    return Frontend(tokenizer)


def render(path, *messages, tools=TOOLS, **options):
    """Returns transformers' rendering, or "" if the template fails."""
    try:
        return front().tokenizer.apply_chat_template(
            list(messages),
            tools=list(map(tool_definition, tools)) or None,
            chat_template=path.read_text(),
            **{"tokenize": False} | options,
        )
    except Exception:
        return ""


def calling(path, **fields):
    """Returns a message with a call that the template shows, or skips the test."""
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        function = {"name": "get_weather", "arguments": arguments}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]} | fields
        text = render(path, ASK, message).rpartition(ASK["content"])[2]
        if "get_weather" in text and "Oslo" in text and "{'city'" not in text:
            return message
    return pytest.skip("The template renders no call.")


def reply_to(path, message, **variables):
    """Returns the template's text for the message, from where it parts from the prompt."""
    prompt = render(path, ASK, add_generation_prompt=True, **variables).rpartition(ASK["content"])[
        2
    ]
    text = render(path, ASK, message, **variables).rpartition(ASK["content"])[2]
    words = [re.findall(r"<[^<>]+>|\w+|(?s:.)", each) for each in (prompt, text)]
    shared = next(
        (n for n, (a, b) in enumerate(zip(*words, strict=False)) if a != b), len(words[0])
    )
    reply = words[1][shared:]
    return "".join(reply[1:] if reply[:1] == words[0][-1:] else reply)


def job_for(path, messages):
    return front().job(path.read_text(), TOOLS, messages)


def test_the_tool_prompt_is_transformers_own(path):
    call = calling(path)
    if "Tells the weather." not in render(path, ASK):
        pytest.skip("The template lists no tools.")
    ours = [Message(**ASK)]
    ours.append(
        Message(
            "assistant", "", None, (ToolCall("abcdefghi", "get_weather", json.dumps(ARGUMENTS)),)
        )
    )
    ours.append(Message("tool", "Cold.", tool_call_id="abcdefghi"))
    theirs = [ASK, call, {"role": "tool", "content": "Cold.", "tool_call_id": "abcdefghi"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
    for count in (1, 3):
        assert job_for(path, ours[:count]).prompt.tolist() == render(
            path, *theirs[:count], **options
        )


def test_a_call_comes_back(path):
    reply = reply_to(path, calling(path))
    tokens = front().vocabulary.encode(reply)
    job = front().job(path.read_text(), TOOLS)
    script = iter(tokens)

    def choose(mask):
        """Follows the template until the turn's own end, which the grammar does not know."""
        token = next(script, front().end)
        token = token if mask[token // 8] & 1 << token % 8 else front().end
        assert mask[token // 8] & 1 << token % 8, (front().tokenizer.decode(list(script)), reply)
        return token

    assert front().generate(job, choose).parsed_calls == [("get_weather", ARGUMENTS)]
    assert parse(job, reply, range(len(reply))) == parse(job, reply)


def test_reasoning_comes_back(path):
    message = {"role": "assistant", "content": "Cold.", "reasoning_content": THOUGHT}
    switch = {"enable_thinking": True, "thinking": True}
    if THOUGHT not in render(path, ASK, message, **switch):
        message = calling(path, reasoning_content=THOUGHT)
    if THOUGHT not in (reply := reply_to(path, message, **switch)):
        pytest.skip("The template renders no reasoning.")
    job = front().job(path.read_text(), TOOLS, variables=switch)
    meaning = parse(job, reply, range(len(reply)))
    assert meaning.reasoning == THOUGHT
    assert meaning.calls or meaning.text.startswith("Cold.")


def test_every_message_of_an_agent_reaches_the_model(path):
    if not render(path, ASK):
        pytest.skip("The template renders nothing here.")
    calls = tuple(ToolCall(f"call_{n}", "get_weather", f'{{"city": "Word{n}"}}') for n in (4, 5))
    messages = [
        *(Message("system", "Word0"), Message("developer", "Word1")),
        *(Message("user", "Word2"), Message("user", "Word3")),
        Message("assistant", "On it.", tool_calls=calls, reasoning="Hm."),
        *(Message("tool", f"Word{n + 2}", tool_call_id=f"call_{n}") for n in (4, 5)),
        *(Message("user", "Word8"), Message("assistant", "Word9")),
        *(Message("system", "Word10"), Message("user", "Word11")),
    ]
    loose = {"properties": {"a": {"type": "array"}, "b": {"anyOf": [{"type": "null"}]}, "c": {}}}
    loose["properties"]["d"] = {"type": "object", "properties": {"e": {"type": "object"}}}
    job = front().job(
        path.read_text(), [*TOOLS, Tool("loose", None, loose), Tool("bare")], messages
    )
    prompt = front().tokenizer.decode(job.prompt.tolist())
    assert {int(n) for n in re.findall(r"Word(\d+)", prompt)} == set(range(12))
    assert "Tells the weather." in prompt
