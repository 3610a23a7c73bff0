"""For every route, the largest legal bodies and those just past a limit.

The statuses are those of a model with tools, documents and fill-in-the-middle, a context of
`CONTEXT` tokens, and the default limits. `pooling_cases` need models named `embed` and `rerank`.
"""

import gzip
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from llm.frontend.request import MAX_CHARACTERS

CONTEXT = 4096
VOCABULARY = 49_152  # The model has at least this many tokens.
BODY_BYTES = 32 << 20
# Stands for the id of the response to a case's `stored` body, without its `resp_`.
STORED_ID = "STORED_ID"

# The documented limits are repeated here, so that lowering one in the server fails a case.
_MESSAGES, _TOOLS, _PROMPTS, _TOKEN_IDS, _VALUES, _LEVELS = 20_000, 1024, 4096, 1 << 21, 1 << 20, 64
_FIELDS = 1 << 19
_TEMPLATE_VALUES = 1 << 18
_FULL = BODY_BYTES - (64 << 10)
_NEARLY_ALL_VALUES, _NEARLY_ALL_KEYS = _VALUES - 1000, 300_000 - 100
_HALFWAY = b"1.00000000000000011102230246251565"  # Between two floats.
_HI = [{"role": "user", "content": "Hi"}]

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    path: str
    shape: str
    status: int
    body: Callable[[], bytes] | None  # Builds it. Without one, the request is a GET.
    leaves: bool = False  # It would run for minutes, so its client leaves after the first event.
    stored: Callable[[], bytes] | None = None  # A response to create first.
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.path} {self.shape}"


def _many(item: Any, count: int | None = None) -> Raw:
    """Returns an array of `count` copies, or of as many as fill a body."""
    encoded = msgspec.json.encode(item)
    count = count or _FULL // (len(encoded) + 1)
    return Raw(b"[%b%b]" % ((encoded + b",") * (count - 1), encoded))


def _keys(count: int, value: bytes = b"0") -> Raw:
    return Raw(b"{%b}" % b",".join(b'"%d":%b' % (key, value) for key in range(count)))


def _nested(levels: int) -> Raw:
    return Raw(b"[" * levels + b"]" * levels)


def _text(nbytes: int, unit: str = "word ") -> str:
    return unit * (nbytes // (len(msgspec.json.encode(unit)) - 2))


def _case(path: str, base: Json, shape: str, status: int, fields: Callable[[], Json]) -> Case:
    return Case(path, shape, status, lambda: msgspec.json.encode(base | fields()))


def _of_any_route(path: str, base: Json) -> Iterator[Case]:
    case = partial(_case, path, base)
    yield case("unknown text", 200, lambda: {"unknown": _text(_FULL)})
    yield case("unknown arrays", 200, lambda: {"unknown": _many([])})
    yield case("just over the size", 413, lambda: {"unknown": "a" * BODY_BYTES})
    yield case("endless nesting", 400, lambda: {"unknown": _nested(_FULL // 2)})


def _of_generating(path: str, base: Json) -> Iterator[Case]:
    case = partial(_case, path, base)
    yield case("bias on every token", 200, lambda: {"logit_bias": _keys(VOCABULARY, b"0.5")})
    yield case("millions of biases", 400, lambda: {"logit_bias": _keys(2_500_000)})
    yield case("arrays in a schema", 400, lambda: {"guided_json": {"enum": _many([])}})
    yield case("arrays in a refused field", 400, lambda: {"bad_words": _many([])})


@dataclass(frozen=True)
class _Format:
    """How one format writes a conversation."""

    field: str
    part: str
    tool: Callable[[str, Any], Json]  # From a name and a schema.
    call: Callable[[Any], list[Json]]  # A call with these arguments, and its result.


_CHAT = _Format(
    field="messages",
    part="text",
    tool=lambda name, schema: {"function": {"name": name, "parameters": schema}},
    call=lambda given: [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": given}}]},
        {"role": "tool", "content": "1"},
    ],
)
_ANTHROPIC = _Format(
    field="messages",
    part="text",
    tool=lambda name, schema: {"name": name, "input_schema": schema},
    call=lambda given: [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": given}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "1"}]},
    ],
)
_RESPONSES = _Format(
    field="input",
    part="input_text",
    tool=lambda name, schema: {"type": "function", "name": name, "parameters": schema},
    call=lambda given: [
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": given},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ],
)


def _of_conversations(path: str, base: Json, form: _Format, only_counts: bool) -> Iterator[Case]:
    case, past_context = partial(_case, path, base), 200 if only_counts else 400

    def said(content: Any) -> Json:
        return {form.field: [{"role": "user", "content": content}]}

    def parts(count: int | None) -> Json:
        return said(_many({"type": form.part, "text": ""}, count))

    def calls(messages: int) -> Json:
        return {form.field: (_HI + form.call({"a": 1}) * (messages // 2))[:messages]}

    def tools(count: int, properties: int) -> Json:
        schema = {"type": "object", "properties": _keys(properties, b'{"type":"string"}')}
        return {"tools": [form.tool(f"f{number}", schema) for number in range(count)]}

    yield case("most messages, with calls", past_context, lambda: calls(_MESSAGES))
    yield case("a message too many", 400, lambda: calls(_MESSAGES + 1))
    yield case("a million messages", 400, lambda: {form.field: _many(_HI[0])})
    yield case("most parts", past_context, lambda: parts(_NEARLY_ALL_KEYS // 2))
    yield case("a million parts", 400, lambda: parts(None))
    yield case("most tools", past_context, lambda: tools(_TOOLS, 6))
    yield case("a tool too many", 400, lambda: tools(_TOOLS + 1, 6))
    yield case("250,000 tools", 400, lambda: tools(250_000, 1))
    yield case("a body of text", 400, lambda: said(_text(_FULL)))
    yield case(
        "most values in arguments",
        past_context,
        lambda: {form.field: _HI + form.call({"a": _many(0.1, _TEMPLATE_VALUES - 1000)})},
    )
    yield case(
        "most objects in arguments",
        past_context,
        lambda: {form.field: _HI + form.call({"a": _many({"a": 1}, _TEMPLATE_VALUES // 3 - 500)})},
    )
    yield case(
        "too many values in arguments",
        400,
        lambda: {form.field: _HI + form.call({"a": _many(0.1, _NEARLY_ALL_VALUES)})},
    )


def _of_chat(path: str, base: Json) -> Iterator[Case]:
    case = partial(_case, path, base)
    deep = _nested(_LEVELS - 2)

    def variable(value: Any) -> Json:
        return {"chat_template_kwargs": {"unread": value}}

    def said(text: str, role: str = "user") -> Json:
        return {"messages": [{"role": role, "content": text}]}

    def calls(count: int | None) -> Json:
        made = _many({"function": {"name": "f"}}, count)
        return {"messages": [*_HI, {"role": "assistant", "tool_calls": made}]}

    def as_text(value: Any) -> str:
        return msgspec.json.encode({"enum": value}).decode()

    yield case("two million words", 400, lambda: said("1 " * 2_000_000))
    yield case("a body of escapes", 400, lambda: said(_text(_FULL, '\\"\n')))
    yield case("a body of wide text", 400, lambda: said(_text(_FULL) + "🦙"))
    stamp = "x-anthropic-billing-header:"
    yield case("an endless stamp", 400, lambda: said(stamp + _text(_FULL, " a=b;"), "system"))
    yield case("most calls", 400, lambda: calls(_NEARLY_ALL_KEYS // 2))
    yield case("a million calls", 400, lambda: calls(None))
    yield case("arrays in a variable", 400, lambda: variable(_many([])))
    yield case("most arrays in a variable", 400, lambda: variable(_many([], _VALUES // 2 - 500)))
    yield case("most keys in a variable", 400, lambda: variable(_keys(_NEARLY_ALL_KEYS)))
    yield case("too many keys in a variable", 400, lambda: variable(_keys(_VALUES // 2 - 500)))
    yield case("most deep values in a variable", 400, lambda: variable(_many(deep, 16_000)))
    yield case("deepest variable", 200, lambda: variable(_nested(_LEVELS)))
    yield case("too deep a variable", 400, lambda: variable(_nested(_LEVELS + 1)))
    yield case("long numbers in a variable", 400, lambda: variable(_many(Raw(b"9" * 4000))))
    slow = Raw(b"1e308")  # Few numbers take longer to read.
    yield case("most floats in a variable", 400, lambda: variable(_many(slow, _NEARLY_ALL_VALUES)))
    yield case("biases of many digits", 400, lambda: {"logit_bias": _keys(500_000, _HALFWAY)})
    yield case("arrays in a schema's text", 400, lambda: {"guided_json": as_text(_many([]))})
    yield case(
        "arrays in a call's text", 400, lambda: {"messages": _HI + _CHAT.call(as_text(_many([])))}
    )
    rules = "".join(f"r{number}: r{number + 1}\n" for number in range(20_000))
    yield case(
        "a chain of rules", 400, lambda: {"guided_grammar": f'start: r0\n{rules}r20000: "a"'}
    )
    yield case("most choices", 400, lambda: {"guided_choice": _many("ab", _NEARLY_ALL_VALUES)})
    yield case("millions of choices", 400, lambda: {"guided_choice": _many("ab")})
    yield case("millions of stop tokens", 400, lambda: {"stop_token_ids": _many(1000)})
    yield case("most unknown fields", 200, lambda: dict.fromkeys(map(str, range(_FIELDS - 2))))
    yield case("a field too many", 400, lambda: dict.fromkeys(map(str, range(_FIELDS - 1))))
    yield case("unknown keys", 200, lambda: {"unknown": _keys(2_500_000)})
    yield case("unknown numbers", 200, lambda: {"unknown": _many(0)})
    yield case("a bad enum beside arrays", 400, lambda: {"unknown": _many([])} | said("Hi", "x"))
    yield case("a body of salt", 200, lambda: {"cache_salt": _text(_FULL, "é")})
    yield case("a body of a model's name", 404, lambda: {"model": _text(_FULL, "é")})
    yield case(
        "biases with one hash",
        400,
        lambda: {"logit_bias": {str(n * (2**61 - 1)): 1 for n in range(100_000)}},
    )
    gzipped = {"Content-Encoding": "gzip"}
    arrays = case("", 400, lambda: variable(_many([]))).body
    assert arrays
    yield Case(path, "gzip of arrays", 400, lambda: gzip.compress(arrays(), 1), headers=gzipped)
    yield Case(path, "gzip of a gigabyte", 413, _gzip_of_a_gigabyte, headers=gzipped)


def _gzip_of_a_gigabyte() -> bytes:
    return gzip.compress(b" " * BODY_BYTES) * 32


def _of_completions(path: str, base: Json) -> Iterator[Case]:
    case, echoed = partial(_case, path, base), {"max_tokens": 0, "echo": True}

    def prompts(token: int, count: int = _PROMPTS) -> Json:
        length = min(_FULL // count // len(f"{token},") - 1, CONTEXT - 32)
        return {"prompt": _many(_many(token, length), count)}

    def left(shape: str, fields: Callable[[], Json]) -> Case:
        streamed = base | {"stream": True, "max_tokens": 16}
        return Case(path, shape, 200, lambda: msgspec.json.encode(streamed | fields()), leaves=True)

    yield case("most token ids", 200, lambda: echoed | {"prompt": _many(1000, _TOKEN_IDS)})
    yield case("an id too many", 400, lambda: echoed | {"prompt": _many(1000, _TOKEN_IDS + 1)})
    yield case("a body of token ids", 400, lambda: {"prompt": _many(0)})
    yield case("millions of prompts", 400, lambda: {"prompt": _many([])})
    yield case("a prompt too many", 400, lambda: prompts(300, _PROMPTS + 1))
    yield case("most prompts of ids, echoed", 200, lambda: echoed | prompts(300))
    yield case("most prompts of ids, streamed", 200, lambda: echoed | prompts(7) | {"stream": True})
    yield case("echoed logprobs", 200, lambda: echoed | prompts(300, 1) | {"logprobs": 20})
    yield left("most prompts of ids", lambda: prompts(300))
    yield left(
        "most prompts, with a bias and a regex",
        lambda: {
            "prompt": ["a"] * _PROMPTS,
            "logit_bias": _keys(VOCABULARY, b"1"),
            "guided_regex": "[a-z ]+",
            "ignore_eos": True,
        },
    )


def _of_responses(path: str, base: Json) -> Iterator[Case]:
    case = partial(_case, path, base)
    following = {"previous_response_id": f"resp_{STORED_ID}", "truncation": "auto"}
    reference = {"type": "item_reference", "id": f"item_{STORED_ID}_in0"}

    def body(fields: Json) -> Callable[[], bytes]:
        return lambda: msgspec.json.encode(base | fields)

    def history(messages: int) -> Callable[[], bytes]:
        def build() -> bytes:
            turn = {"role": "user", "content": _text((MAX_CHARACTERS - (1 << 20)) // messages)}
            return body({"input": [turn] * messages + _HI, "truncation": "auto"})()

        return build

    def unread_tool() -> Json:
        """A later tool of the same name hides it from the model, but the reply repeats it."""
        schema = {"examples": _many([], _VALUES // 2 - 500)}
        tool = _RESPONSES.tool("f", schema) | {"description": _text(_FULL - (2 << 20))}
        later = {"type": "additional_tools", "tools": [_RESPONSES.tool("f", {})]}
        return {"tools": [tool], "input": [later, *_HI]}

    def allowed_tools() -> Json:
        tools = [_RESPONSES.tool(f"f{number}", {}) for number in range(_TOOLS)]
        space = {"type": "namespace", "name": "n"}
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [space] * _TOOLS}
        return {"tools": [space | {"tools": tools}], "tool_choice": choice}

    def grammar() -> Json:
        lark = {"type": "grammar", "syntax": "lark", "definition": "start: " + '"a"' * 80_000}
        return {"tools": [{"type": "custom", "name": "f", "format": lark}]}

    yield case("a body of repeated tools", 200, unread_tool)
    yield case("a body of repeated tools, streamed", 200, lambda: unread_tool() | {"stream": True})
    yield case("most allowed tools in namespaces", 400, allowed_tools)
    yield case("most grammar", 400, grammar)
    yield Case(path, "after the longest", 200, body(following), stored=history(_MESSAGES - 10))
    many = body({"input": [reference] * _MESSAGES})
    yield Case(path, "references to one long item", 400, many, stored=history(1))
    items = f"{path}/resp_{STORED_ID}/input_items?limit=100"
    yield Case(items, "of the longest", 200, None, stored=history(_MESSAGES - 10))
    yield Case(items, "of long items", 200, None, stored=history(99))


def _of_edits(path: str, base: Json) -> Iterator[Case]:
    def edited() -> Json:
        edits = [
            {
                "type": "clear_tool_uses_20250919",
                "trigger": {"type": "tool_uses", "value": 1},
                "keep": {"type": "tool_uses", "value": keep},
            }
            for keep in range(8, 0, -1)
        ]
        messages = _HI + _ANTHROPIC.call({}) * (_MESSAGES // 2 - 1)
        return {"messages": messages, "context_management": {"edits": edits}}

    yield _case(path, base, "most edits of most messages", 200, edited)


def _of_infill(path: str, base: Json) -> Iterator[Case]:
    case = partial(_case, path, base)

    def files(count: int | None, nbytes: int) -> Json:
        return {"input_extra": _many({"text": _text(nbytes)}, count)}

    yield case("most files", 200, lambda: files(1024, 8000))
    yield case("a file too many", 400, lambda: files(1025, 8000))
    yield case("millions of files", 400, lambda: files(None, 0))
    yield case("longest prefix", 200, lambda: {"input_prefix": _text(MAX_CHARACTERS - 1000)})
    yield case("a body of text", 400, lambda: {"input_prefix": _text(_FULL)})
    yield case("millions of samplers", 400, lambda: {"samplers": _many("top_k")})


def _run_of(unit: str) -> Json:
    return {"prompt": unit * MAX_CHARACTERS}


def _of_tokenizer() -> Iterator[Case]:
    case = partial(_case, "/tokenize", {})
    yield case("longest text", 200, lambda: {"prompt": _text(MAX_CHARACTERS, "1 ")})
    for name, unit in {"spaces": " ", "one word": "a", "digits": "7", "Chinese": "漢"}.items():
        yield case(f"longest run of {name}", 200, partial(_run_of, unit))
    yield case("a character too many", 400, lambda: {"prompt": "a" * (MAX_CHARACTERS + 1)})
    case = partial(_case, "/detokenize", {})
    yield case("most token ids", 200, lambda: {"tokens": _many(1000, _TOKEN_IDS)})
    yield case("an id too many", 400, lambda: {"tokens": _many(1000, _TOKEN_IDS + 1)})
    yield case("a body of token ids", 400, lambda: {"tokens": _many(300)})


def _of_inputs(path: str, base: Json, field: str) -> Iterator[Case]:
    case = partial(_case, path, base)
    yield case("most inputs", 200, lambda: {field: _many("a", _PROMPTS)})
    yield case("an input too many", 400, lambda: {field: _many("a", _PROMPTS + 1)})
    yield case("millions of inputs", 400, lambda: {field: _many("")})
    yield case("a body of text", 400, lambda: {field: [_text(_FULL)]})
    yield case("a body of text, cut", 200, lambda: {field: [_text(_FULL)], "truncate": True})
    yield case("a body of token ids", 400, lambda: {field: _many(1000)})


def _of_pairs(path: str, base: Json, field: str) -> Iterator[Case]:
    case = partial(_case, path, base | {"truncate_prompt_tokens": 8})

    def repeated(characters: int) -> Json:
        return {field: _text(characters, "a "), "documents": _many("a", _PROMPTS)}

    longest = MAX_CHARACTERS // (_PROMPTS - 1)
    yield case("longest query for most inputs", 200, lambda: repeated(longest))
    yield case("a longer query for most inputs", 400, lambda: repeated(longest + 2))
    yield case("a body of a query for most inputs", 400, lambda: repeated(_FULL))


def pooling_cases() -> Iterator[Case]:
    base: Json = {"model": "embed", "input": "Hi"}
    yield from _of_any_route("/v1/embeddings", base)
    yield from _of_inputs("/v1/embeddings", base, "input")
    queries = {"/v1/rerank": "query", "/v2/rerank": "query", "/v1/score": "text_1"}
    for path, query in queries.items():
        base = {"model": "rerank", query: "Hi", "documents": ["Hi"]}
        yield from _of_any_route(path, base)
        yield from _of_inputs(path, base, "documents")
        yield from _of_pairs(path, base, query)


def cases() -> Iterator[Case]:
    chat, responses = {"messages": _HI, "max_tokens": 1}, {"input": "Hi", "max_output_tokens": 1}
    generating: dict[str, Json] = {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": responses,
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/infill": {"input_prefix": "a", "input_suffix": "b", "max_tokens": 1},
    }
    bases = generating | {
        "/v1/messages/count_tokens": chat,
        "/v1/responses/input_tokens": responses,
        "/tokenize": chat,
        "/detokenize": {"tokens": [1000]},
    }
    formats = {"/v1/chat/completions": _CHAT, "/tokenize": _CHAT}
    formats |= dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), _ANTHROPIC)
    formats |= dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), _RESPONSES)
    particular = {
        "/v1/chat/completions": _of_chat,
        "/v1/completions": _of_completions,
        "/v1/responses": _of_responses,
        "/v1/messages/count_tokens": _of_edits,
        "/infill": _of_infill,
    }
    for path, base in bases.items():
        yield from _of_any_route(path, base)
        if path in generating:
            yield from _of_generating(path, base)
        if path in formats:
            yield from _of_conversations(path, base, formats[path], path not in generating)
        if path in particular:
            yield from particular[path](path, base)
    yield from _of_tokenizer()
