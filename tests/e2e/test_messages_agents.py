"""What agents that speak Anthropic's protocol send beyond plain messages and tools."""

import re

import anthropic
import jsonschema
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from pydantic import TypeAdapter

from app.wire.anthropic.builtin_tools import builtin_definition
from app.wire.anthropic.context_edits import CLEARED_RESULT
from tests.support.server import user, wait_until

PATH = "/v1/messages"
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
TOOL_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
CLEAR_USES, CLEAR_THINKING = "clear_tool_uses_20250919", "clear_thinking_20251015"
# Shows all that the model is given, old reasoning included.
VERBATIM = (
    "{% for t in tools or [] %}offer:{{ t.function.name }} {{ t.function.description }}|"
    "{% endfor %}{% for m in messages %}"
    "{{ m.role }}:{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}|{% endfor %}"
)
# The Messages API has no route that returns a prompt, but a template's refusal is quoted.
TELLING = (
    "{% if messages[0].content == 'Go' %}{% set shown %}" + VERBATIM + "{% endset %}"
    "{{ raise_exception(shown | replace('\n', '|')) }}{% endif %}" + VERBATIM
)


def text(words):
    return {"type": "text", "text": words}


def assistant(*blocks):
    return [{"role": "assistant", "content": list(blocks)}]


def system(*blocks, **fields):
    return [{"role": "system", "content": list(blocks), **fields}]


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def round_trip(name, result, *before, arguments=None):
    call = {"type": "tool_use", "id": "same", "name": name, "input": arguments or {}}
    answer = {"type": "tool_result", "tool_use_id": "same", "content": result}
    return [*assistant(*before, call), *user([answer])]


def refusal(server, messages, **fields):
    reply = server.request(PATH, {"messages": messages, "max_tokens": 1} | fields)
    assert reply.status == 400, reply.text
    return reply.json["error"]["message"]


def prompt(server, messages=(), **fields):
    """Returns what the template is given, with a bar for each line break."""
    message = refusal(server, [*user("Go"), *messages], chat_template=TELLING, **fields)
    assert "template refused" in message
    return message


def offered(server, tools, messages=(), **fields):
    return re.findall(r"offer:(\w+) ", prompt(server, messages, tools=tools, **fields))


def test_a_changing_billing_header_leaves_the_prefix_cached(scripted):
    def usage(stamp, as_blocks):
        lines = [f"x-anthropic-billing-header: cc_version=9.9; cch={stamp};", "Be exact. " * 60]
        return scripted.anthropic.beta.messages.create(
            model=scripted.name,
            max_tokens=1,
            system=list(map(text, lines)) if as_blocks else "\n".join(lines),
            messages=user("Hi"),
        ).usage

    first = usage("aaa11", as_blocks=True)
    assert first.input_tokens > 180
    for later in (usage("ccc33", as_blocks=True), usage("ddd44", as_blocks=False)):
        assert later.input_tokens <= 32
        total = later.input_tokens + later.cache_read_input_tokens
        assert total == first.input_tokens + first.cache_read_input_tokens


def test_hosted_tools_are_left_out_and_logged(scripted):
    hosted = [
        WEB_SEARCH,
        {"type": "web_fetch_20260318", "name": "web_fetch", "allowed_callers": ["code"]},
        {"type": "code_execution_20250825", "name": "code_execution"},
        {"type": "advisor_20260301"},
    ]
    assert offered(scripted, [*hosted, tool("own")]) == ["own"]
    line = "Left out hosted tools: advisor, code_execution, web_fetch, web_search"
    wait_until(lambda: line in scripted.log)
    named = {"type": "tool", "name": "web_search"}
    assert "hosted tool" in refusal(scripted, user("Hi"), tools=hosted, tool_choice=named)
    assert "no tool" in refusal(scripted, user("Hi"), tools=hosted, tool_choice={"type": "any"})


def test_a_hosted_tools_old_blocks_are_skipped(scripted):
    call = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a"}}
    page = {"type": "web_search_result", "title": "T", "url": "u", "encrypted_content": "e"}
    ran = {"type": "code_execution_result", "stdout": "1", "content": []}
    blocks = [
        call,
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "code_execution_tool_result", "tool_use_id": "s", "content": ran},
    ]
    with_them, without = (
        prompt(scripted, [*assistant(*old, text("Found.")), *user("More")]) for old in (blocks, [])
    )
    assert with_them == without


@pytest.mark.parametrize(
    ("kind", "question", "wanted"),
    [
        ({"type": "bash_20250124", "name": "bash"}, "Run the command ls -la", "ls -la"),
        (
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            "Show me the file /srv/notes.txt",
            "/srv/notes.txt",
        ),
    ],
    ids=["bash", "text_editor"],
)
def test_a_trained_model_calls_a_built_in_tool(granite, kind, question, wanted):
    message = granite.anthropic.messages.create(
        model=granite.name,
        max_tokens=60,
        messages=user(question),
        tools=[kind, WEB_SEARCH],
        extra_body={"temperature": 0},
    )
    [call] = message.content
    assert call.name == kind["name"]
    assert wanted in call.input.values()


def test_the_memory_tool_has_the_commands_that_the_sdk_runs():
    schema = builtin_definition("memory_20250818").schema
    jsonschema.Draft202012Validator.check_schema(schema)
    commands = TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    names = {command["properties"]["command"]["const"] for command in commands}
    assert set(schema["properties"]["command"]["enum"]) == names
    assert schema["properties"].keys() == {key for each in commands for key in each["properties"]}


@pytest.mark.parametrize(
    ("version", "can_undo", "has_insert_text"),
    [("20250124", True, False), ("20250429", False, False), ("20250728", False, True)],
)
def test_each_version_of_the_editor_has_its_own_commands(version, can_undo, has_insert_text):
    properties = builtin_definition(f"text_editor_{version}").schema["properties"]
    assert ("undo_edit" in properties["command"]["enum"]) == can_undo
    assert ("insert_text" in properties) == has_insert_text


DEFERRED = [tool("one", defer_loading=True), tool("two", defer_loading=True)]


def test_a_deferred_tool_is_offered_once_it_is_referred_to(scripted):
    def found(name):
        return round_trip("find", [{"type": "tool_reference", "tool_name": name}])

    tools = [*DEFERRED, tool("find")]
    assert offered(scripted, tools) == ["find"]
    assert offered(scripted, tools, found("two")) == ["find", "two"]
    assert offered(scripted, tools, found("two") + found("one")) == ["find", "two", "one"]
    assert "The tool two can now be called." in prompt(scripted, found("two"), tools=tools)
    assert offered(scripted, tools, round_trip("one", "ok")) == ["find", "one"]
    assert offered(scripted, tools, tool_choice={"type": "tool", "name": "two"}) == ["find", "two"]
    assert "'three' is not in tools" in refusal(scripted, found("three"), tools=tools)


def test_deferred_tools_are_all_offered_if_no_search_can_run(scripted):
    assert offered(scripted, [TOOL_SEARCH, *DEFERRED, tool("own")]) == ["one", "two", "own"]
    assert offered(scripted, DEFERRED) == ["one", "two"]


def test_a_system_message_can_add_and_remove_tools(scripted):
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    tools = [*DEFERRED, tool("own")]
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("x")}}
    changes = system(change("addition", "two"), change("removal", "own"), inline)
    assert offered(scripted, tools, changes) == ["two", "x"]
    assert "system:" not in prompt(scripted, changes, tools=tools)
    restored = [*changes, *system(change("addition", "own"))]
    assert offered(scripted, tools, restored) == ["own", "two", "x"]


def test_a_system_message_keeps_its_place_and_can_set_the_effort(scripted):
    turns = [*assistant(text("Yes")), *user("More"), *system(text("In French."))]
    assert prompt(scripted, turns).endswith("user:More|system:In French.|")
    later = [*user("Hi"), {"role": "system", "output_config": {"effort": "low"}}]
    template = "{{ raise_exception('Effort ' ~ reasoning_effort ~ ' ' ~ enable_thinking) }}"
    fields = {"output_config": {"effort": "max"}, "chat_template": template}
    assert "Effort max False" in refusal(scripted, user("Hi"), **fields)
    assert "Effort low True" in refusal(scripted, later, thinking={"type": "adaptive"}, **fields)


def test_documents_and_search_results_are_text(scripted):
    plain = {"type": "text", "media_type": "text/plain", "data": "Body"}
    document = {"type": "document", "source": plain, "title": "T", "context": "C"}
    chunks = {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}}
    hit = {"type": "search_result", "source": "wiki/1", "title": "W", "content": [text("Hit")]}
    blocks = [document, chunks, hit | {"citations": {"enabled": True}}]
    shown = (
        "<document>|Title: T|Context: C|Body|</document>|<document>|A|B|</document>|"
        "<search_result>|Title: W|Source: wiki/1|Hit|</search_result>|"
    )
    assert prompt(scripted, [*assistant(text("Yes")), *user(blocks)]).endswith(f"user:{shown}")
    assert prompt(scripted, round_trip("find", blocks)).endswith(f"tool:{shown}")


@pytest.mark.parametrize(
    "source",
    [
        {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="},
        {"type": "content", "content": [{"type": "image"}]},
    ],
    ids=["pdf", "image"],
)
def test_any_other_document_is_refused_unless_a_tool_returned_it(scripted, source):
    document = {"type": "document", "source": source}
    assert "reads text only" in refusal(scripted, user([document]))
    assert "this model cannot read" in prompt(scripted, round_trip("read", [document]))


def five_uses():
    names = ["read", "note", "read", "read", "read"]
    trips = (round_trip(n, f"R{i} " * 40, arguments={"at": i}) for i, n in enumerate(names))
    return [turn for trip in trips for turn in trip]


def uses(count):
    return {"type": "tool_uses", "value": count}


def tokens(count):
    return {"type": "input_tokens", "value": count}


@pytest.mark.parametrize(
    ("edit", "results", "inputs"),
    [
        ({}, "01234", "01234"),
        ({"trigger": uses(5)}, "01234", "01234"),
        ({"trigger": uses(4)}, "234", "01234"),
        ({"trigger": uses(0), "keep": uses(9)}, "01234", "01234"),
        ({"trigger": uses(0), "keep": uses(0)}, "", "01234"),
        ({"trigger": uses(0), "keep": uses(1), "exclude_tools": ["note"]}, "14", "01234"),
        ({"trigger": uses(0), "clear_tool_inputs": True}, "234", "234"),
        ({"trigger": uses(0), "clear_tool_inputs": ["note"]}, "234", "0234"),
    ],
)
def test_old_tool_uses_are_cleared(scripted, edit, results, inputs):
    # Counting renders the prompt too, so the template must tell only of an edited one.
    is_edited = results != "01234"
    template = TELLING.replace("'Go'", f"'Go' and ('cleared' in messages | string) == {is_edited}")
    fields = {"context_management": {"edits": [{"type": CLEAR_USES} | edit]}}
    shown = refusal(scripted, [*user("Go"), *five_uses()], chat_template=template, **fields)
    assert "".join(re.findall(r"tool:R(\d)", shown)) == results
    assert "".join(re.findall(r'"at": (\d)', shown)) == inputs
    assert shown.count(CLEARED_RESULT) == 5 - len(results)


def edited(server, stream, messages, *edits):
    """Returns the applied edits and the tokens saved, once count_tokens and the reply agree."""
    api = server.anthropic.beta.messages
    fields = {
        "model": server.name,
        "messages": messages,
        "context_management": {"edits": list(edits)},
        "extra_body": {"chat_template": VERBATIM},
    }
    if stream:
        with api.stream(max_tokens=1, **fields) as events:
            message = events.get_final_message()
    else:
        message = api.create(max_tokens=1, **fields)
    counted, usage = api.count_tokens(**fields), message.usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    applied = message.context_management.applied_edits
    saved = counted.context_management.original_input_tokens - counted.input_tokens
    assert saved == sum(edit.cleared_input_tokens for edit in applied)
    return applied, counted.context_management.original_input_tokens


def test_the_token_thresholds_of_an_edit_are_exact(scripted, stream):
    def apply(**fields):
        return edited(scripted, stream, [*user("Hi"), *five_uses()], {"type": CLEAR_USES} | fields)

    [edit], original = apply(trigger=tokens(1))
    assert (edit.cleared_tool_uses, edit.cleared_input_tokens > 100) == (2, True)
    assert apply(trigger=tokens(original))[0] == []
    enough = tokens(edit.cleared_input_tokens)
    assert apply(trigger=tokens(original - 1), clear_at_least=enough)[0] == [edit]
    assert apply(trigger=tokens(1), clear_at_least=tokens(enough["value"] + 1))[0] == []


def test_old_thinking_is_cleared_by_whole_turns(scripted, stream):
    thought = {"type": "thinking", "thinking": " a" * 10, "signature": "x"}
    turn = [*round_trip("read", "R " * 40, thought), *assistant(thought, text("Done")), *user("On")]

    def apply(*edits):
        return edited(scripted, stream, [*user("Hi"), *turn * 3], *edits)[0]

    def cleared(**fields):
        edits = apply({"type": CLEAR_THINKING} | fields)
        return [(edit.cleared_thinking_turns, edit.cleared_input_tokens) for edit in edits]

    assert cleared() == [(2, 40)]
    assert cleared(keep={"type": "thinking_turns", "value": 2}) == [(1, 20)]
    assert cleared(keep="all") == cleared(keep={"type": "all"}) == []
    both = apply(
        {"type": CLEAR_THINKING}, {"type": CLEAR_USES, "trigger": uses(1), "keep": uses(1)}
    )
    assert [edit.type for edit in both] == [CLEAR_THINKING, CLEAR_USES]


def test_an_edit_can_make_a_conversation_fit(scripted):
    messages = [*user("Hi"), *round_trip("read", "word " * 5000), *round_trip("read", "ok")]
    assert "prompt is too long" in refusal(scripted, messages)
    edit = {"type": CLEAR_USES, "trigger": tokens(4000), "keep": uses(1)}
    [applied], _ = edited(scripted, False, messages, edit)
    assert applied.cleared_input_tokens > 4900


def test_a_long_prompt_is_refused_in_the_words_that_agents_parse(scripted, stream):
    api, fields = (
        scripted.anthropic.messages,
        {"model": scripted.name, "messages": user(" a" * 5000)},
    )
    count = api.count_tokens(**fields).input_tokens
    with pytest.raises(anthropic.BadRequestError) as raised:
        api.create(max_tokens=1, stream=stream, **fields)
    message = raised.value.body["error"]["message"]
    assert message.startswith(f"prompt is too long: {count} tokens > 4095 maximum")
    assert refusal(scripted, user("a " * 10**6)).startswith("prompt is too long. ")
    partly_counted = refusal(scripted, user("1 " * 50_000))
    assert partly_counted.startswith("prompt is too long. ")
    assert "at least 16384 tokens" in partly_counted
