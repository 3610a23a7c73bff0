import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import jsonschema
import pytest

from tests.support.protocol import read_stream, read_whole
from tests.support.schemas import (
    BOUNDED,
    CITY,
    FLAGS,
    FOREIGN,
    TOWARDS_NULL,
    TREE,
    an_object,
    as_format,
    tool,
)
from tests.support.server import CHAT, chat_body, user

ASK = {"messages": user("Reply in JSON."), "max_tokens": 200} | TOWARDS_NULL


def strictly(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}


@pytest.mark.parametrize("schema", [TREE, FLAGS, BOUNDED], ids=["tree", "flags", "bounded"])
def test_a_reply_follows_its_schema(tiny_server, schema):
    choice = tiny_server.both_ways(response_format=as_format(schema), **ASK)
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.content), schema)


@pytest.mark.parametrize("space", [" ", "\n", "\t", "    "])
def test_whitespace_is_bounded(tiny_server, tokenizer, space):
    bias = dict.fromkeys(tokenizer.encode(space), 100)
    choice = tiny_server.both_ways(response_format=as_format(FLAGS), **ASK | {"logit_bias": bias})
    jsonschema.validate(json.loads(choice.content), FLAGS)
    assert max(map(len, re.findall(r"\s+", choice.content))) <= 8


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": as_format({"$ref": "#/$defs/Gone"})}, "Gone"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "schema"),
        ({"response_format": strictly({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": strictly({"not": {"type": "string"}})}, "not"),
        ({"response_format": strictly({"type": "string", "format": "odd"})}, "odd"),
        ({"response_format": as_format({"type": "integer", "minimum": 2, "maximum": 1})}, "minim"),
        ({"response_format": as_format(json.loads('{"items":' * 70 + "{}" + "}" * 70))}, "nested"),
        ({"response_format": strictly({"enum": [1, 2**53 + 1]})}, "enum holds"),
        ({"response_format": strictly({"const": {"id": [2**60]}})}, "const holds"),
        ({"response_format": {"type": "json_object", "json_schema": {}}}, "json_schema"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"guided_grammar": 'root ::= "a"\n' * 513}, "512 rules"),
        ({"guided_json": "{oops"}, "guided_json"),
        ({"guided_regex": "a" * (2 << 20)}, "bytes"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "give one"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(smol, stream, fields, cause):
    error = smol.chat(stream=stream, **fields).error(400)
    assert cause in error["message"]
    assert error["param"].startswith(next(iter(fields)))


def test_a_remote_ref_is_not_fetched(smol):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        smol.chat(response_format=as_format(schema)).error(400)
        smol.chat(tools=[tool("f", an_object(a=schema), strict=True)]).error(400)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_json_object_gives_an_object_whatever_the_prompt(granite):
    fields = {"messages": user("Say hello, in prose."), "response_format": {"type": "json_object"}}
    assert isinstance(json.loads(granite.both_ways(max_tokens=100, **fields).content), dict)
    assert granite.both_ways(max_tokens=1, **fields).finish_reason == "length"


@pytest.mark.cpu_backend
def test_each_request_in_a_batch_keeps_its_own_mask(tiny_server):
    kinds = [{}, {"guided_regex": "[0-9]{9}"}, {"response_format": as_format(CITY)}, {"top_k": 3}]

    def ask(index):
        fields = {"max_tokens": 3 + index % 12, "temperature": 1, "seed": 1} | kinds[index % 4]
        return tiny_server.ask(index % 5 == 0, **fields).only

    alone = [ask(index) for index in range(12)]
    with ThreadPoolExecutor(7) as threads:
        assert list(threads.map(ask, range(48))) == alone * 4


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_non_ascii_comes_out_as_plain_characters(tiny_server, stream, ensure_ascii):
    def choice(**fields):
        body = chat_body(stream=stream, stream_options={"include_usage": True}, **ASK, **fields)
        reply = tiny_server.request(CHAT, json.dumps(body, ensure_ascii=ensure_ascii).encode())
        return (read_stream(reply.chunks) if stream else read_whole(reply.json)).only

    _, arguments = choice(tools=[tool("f", FOREIGN)], tool_choice="required").calls[0]
    for text in (choice(response_format=as_format(FOREIGN)).content, arguments):
        jsonschema.validate(json.loads(text), FOREIGN)
        assert "\\" not in text


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{3}/[a-c]é", r"\d{3}/[a-c]é"),
        ("choice", ['a"b', "c\\d\n", "小"], r'a"b|c\\d\n|小'),
        ("grammar", 'root ::= "x" digit digit\ndigit ::= [0-9]', r"x\d\d"),
        ("grammar", 'start: "y" /[0-9]/', r"y\d"),
        ("grammar", '\ufeffroot ::= "z"\r\n', "z"),
        ("json", {"type": "NULL", "$schema": "https://json-schema.org/draft-07/schema#"}, "null"),
        ("json", {"$ref": "#/$defs/Ö[1]", "$defs": {"Ö[1]": {"const": 3}}, "required": None}, "3"),
        ("json", {"enum": [], "nullable": True}, "null"),
        ("json", {"enum": [1, 2]}, "[12]"),
        ("json", '{"const": true}', "true"),
    ],
)
def test_vllms_constraint_fields_are_honoured_in_both_spellings(tiny_server, kind, value, pattern):
    choice = tiny_server.both_ways(structured_outputs={kind: value}, max_tokens=20)
    assert re.fullmatch(pattern, choice.content)
    assert choice.finish_reason == "stop"
    assert tiny_server.both_ways(**{f"guided_{kind}": value}, max_tokens=20) == choice


def test_digits_in_a_regex_are_ascii(tiny_server, tokenizer):
    bias = dict.fromkeys(tokenizer.encode("٣"), 100)
    assert tiny_server.both_ways(guided_regex=r"\d{2}", logit_bias=bias).content.isascii()


def test_an_object_of_very_many_optional_properties(tiny_server):
    schema = {"type": "object", "properties": {f"p{n}": {"const": n} for n in range(3000)}}
    assert tiny_server.ask(False, response_format=as_format(schema)).only.content.startswith("{")


def test_200_sampled_replies_and_strict_calls_all_validate(tiny_server):
    schemas = {"tree": TREE, "flags": FLAGS, "bounded": BOUNDED, "foreign": FOREIGN}
    tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]

    def finished(seed):
        fields = ASK | {"n": 20, "temperature": 1, "seed": seed}
        if seed % 2:
            calling = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
            choices = tiny_server.ask(False, **fields, **calling).choices
            return [c.parsed_calls[0] for c in choices if c.finish_reason == "tool_calls"]
        name = list(schemas)[seed // 2 % 4]
        choices = tiny_server.ask(False, **fields, response_format=as_format(schemas[name])).choices
        return [(name, json.loads(c.content)) for c in choices if c.finish_reason == "stop"]

    results = list(islice((result for seed in range(30) for result in finished(seed)), 200))
    assert len(results) == 200
    for name, value in results:
        jsonschema.validate(value, schemas[name])
