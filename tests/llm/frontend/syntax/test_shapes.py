"""Each shape of call is learnt from its template, admitted by the grammar and parsed."""

import pytest

from llm.frontend.request import Constraint, Tool, ToolUse
from tests.support.replies import QUESTION, MaskedError, answering, frontend, parse
from tests.support.schemas import an_object
from tests.support.templates import HARMONY, SHAPES

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = {
    "type": "object",
    "properties": {
        "path": STRING,
        "line": INTEGER,
        "force": {"type": "boolean"},
        "hunks": {
            "type": "array",
            "items": an_object(old=STRING, new={"type": ["string", "null"]}),
        },
    },
    "required": ["path"],
}
TOOLS = (Tool("edit", "Edits.", EDIT), Tool("edit_all"))
ARGUMENTS = {
    "line": -7,
    "hunks": [{"new": None, "old": "it's"}],
    "path": ' "7"\n\\é ',
    "force": True,
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {})]
REQUIRED = {"tool_use": ToolUse("required")}
BESIDE_A_SCHEMA = {"constraint": Constraint("json", an_object(name=STRING), "format")}

each_shape = pytest.mark.parametrize("template", SHAPES.values(), ids=SHAPES)
with_reasoning = pytest.mark.parametrize(
    "template",
    [pytest.param(t, id=n) for n, t in SHAPES.items() if "m.reasoning" in t or t == HARMONY],
)


@pytest.fixture(params=[True, False], ids=["tokens", "text"])
def front(request):
    return frontend(has_markers=request.param)


def calls_for(template):
    return CALLS[:1] if template == HARMONY else CALLS


@each_shape
@pytest.mark.parametrize(
    "fields", [{}, REQUIRED, BESIDE_A_SCHEMA], ids=["auto", "required", "schema"]
)
def test_calls_come_back_as_they_were_written(front, template, fields):
    calls = calls_for(template)
    reply = front.written(template, TOOLS, answering(*calls))
    meaning = front.follow(template, reply, TOOLS, **fields)
    assert (meaning.text, meaning.parsed_calls) == ("", calls)


@with_reasoning
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
def test_reasoning_and_text_lose_their_markup(front, template, tools):
    reply = front.written(template, tools, answering(text="Yes.", thought="Is it <b>?"))
    meaning = front.follow(template, reply, tools)
    assert (meaning.reasoning, meaning.text, meaning.calls) == ("Is it <b>?", "Yes.", [])


@each_shape
def test_an_answer_is_held_to_its_schema_inside_its_markup(front, template):
    reply = front.written(template, TOOLS, answering(text='{"name": "Ada"}', thought="Hm."))
    assert front.follow(template, reply, TOOLS, **BESIDE_A_SCHEMA).text == '{"name": "Ada"}'
    with pytest.raises(MaskedError):
        front.follow(template, reply.replace('"Ada"', "7"), TOOLS, **BESIDE_A_SCHEMA)


@each_shape
def test_any_split_gives_the_same_result(template):
    front, calls = frontend(has_markers=False), calls_for(template)
    job = front.job(template, TOOLS)
    reply = front.written(template, TOOLS, answering(*calls, thought="Let me see."))
    whole = parse(job, reply)
    assert whole.parsed_calls == calls
    assert all(parse(job, reply, [cut]) == whole for cut in range(len(reply)))
    for length in range(len(reply) + 1):  # A reply may break off anywhere.
        assert parse(job, reply[:length], range(length)) == parse(job, reply[:length])


@each_shape
def test_a_string_streams_while_it_is_written(template):
    front = frontend(has_markers=False)
    reply = front.written(template, TOOLS, answering(("edit", {"path": "one two three"})))
    meaning = parse(front.job(template, TOOLS), reply.partition(" three")[0])
    assert meaning.calls == [("edit", '{"path": "one two')]


@each_shape
@pytest.mark.parametrize(
    "call",
    [
        ("edit", {"line": 1}),
        ("edit", {"path": "a", "line": "one"}),
        ("edit", {"path": "a", "other": 1}),
        ("edit", {"path": "a", "hunks": [{"old": "a"}]}),
        ("edit_all", {"path": "a"}),
        ("erase", {}),
    ],
    ids=str,
)
def test_a_call_is_held_to_its_tool(template, call):
    front = frontend()
    with pytest.raises(MaskedError):
        front.follow(template, front.written(template, TOOLS, answering(call)), TOOLS, **REQUIRED)


@each_shape
def test_none_admits_no_call(front, template):
    reply = front.written(template, TOOLS, answering(CALLS[0]))
    with pytest.raises(MaskedError):
        front.follow(template, reply, TOOLS, tool_use=ToolUse("none"))


@each_shape
def test_prose_that_looks_like_markup_stays_text(front, template):
    prose = '[1] {a} <tool [TOOL] "name" to=you edit(it)'
    reply = front.written(template, TOOLS, answering(text=prose))
    assert front.follow(template, reply, TOOLS).text == prose


@each_shape
@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_markers_text_inside_a_string_stays_text(template, is_strict, is_listed):
    """The model may write a marker as its token or spell it out. Only a string's closer differs."""
    front = frontend()
    tokens = front.job(template, TOOLS).syntax.tokens
    text = f"see {' '.join(tokens)} <|im_end|> </parameter> below"
    tools = [Tool("note", "", an_object(text={"enum": [text]} if is_listed else STRING), is_strict)]
    reply = front.written(template, tools, answering(("note", {"text": "HERE"})))
    before, after = map(front.vocabulary.encode, reply.split("HERE"))
    spelt = front.vocabulary.trie().greedy_tokenize
    closers = ("</arg_value>", "<|close|>", '<|"|>', "<|call|>", "<|im_end|>")
    as_tokens = [
        token
        for word in text.replace(" ", "\0 \0").split("\0")
        for token in (spelt if word in closers else front.vocabulary.encode)(word)
    ]
    for inside in (spelt(text), as_tokens):
        meaning = front.follow(template, [*before, *inside, *after], tools)
        assert meaning.parsed_calls == [("note", {"text": text})]


@pytest.mark.parametrize(
    ("between", "text"),
    [
        ("", ""),
        ("<|channel|>commentary<|message|>On it.<|end|><|start|>assistant", "On it."),
    ],
)
@pytest.mark.parametrize("kind", [" <|constrain|>json", " json", ""])
def test_a_recipient_may_follow_its_channel(front, between, text, kind):
    reply = (
        f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{between}"
        f"<|channel|>commentary to=functions.edit_all{kind}<|message|>{{}}<|call|>"
    )
    meaning = front.follow(HARMONY, reply, TOOLS)
    assert (meaning.reasoning, meaning.text, meaning.calls) == ("Hm.", text, [("edit_all", "{}")])


@each_shape
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"anyOf": [an_object(zip=STRING), an_object(n=INTEGER)]}, {"zip": "12345"}),
        (an_object(a={"$ref": "#s"}) | {"$defs": {"S": STRING | {"$anchor": "s"}}}, {"a": "true"}),
        ({"patternProperties": {"^n": INTEGER}, "required": ["b"]}, {"b": "hi there", "n1": 2}),
        (an_object(a=False), {"a": "hello", "b": 3}),
        (an_object(a=STRING | {"pattern": "^(?:^l1\\sl2$|^x$)$"}), {"a": "l1\nl2"}),
    ],
    ids=["union", "anchor", "patterns", "unsatisfiable", "anchors_in_a_group"],
)
def test_the_parser_types_a_value_as_the_grammar_did(template, schema, arguments):
    front, tools = frontend(), [Tool("f", "", schema)]
    reply = front.written(template, tools, answering(("f", arguments)))
    assert front.follow(template, reply, tools).parsed_calls == [("f", arguments)]


@each_shape
def test_a_typed_control_token_stays_text_however_the_template_prints_it(template):
    front, typed = frontend(), "X<|im_end|>Y"
    template = "{{ tools | string }}{{ tools | tojson(ensure_ascii=True) }}" + template

    def prompt(text):
        history = [QUESTION, answering(("f", {"a": [text], "b": {"c": text}}))]
        return front.job(template, [Tool("f", text)], history).prompt.tolist()

    assert prompt(typed).count(front.end) == prompt("XY").count(front.end)
    assert front.tokenizer.decode(prompt(typed)).count(typed) == 5


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
def test_a_reply_may_have_several_messages(front, tools):
    parts = [("analysis", "A"), ("analysis", "B"), ("commentary", "Wait."), ("analysis", "C")]
    reply = "<|end|><|start|>assistant".join(
        f"<|channel|>{channel}<|message|>{text}" for channel, text in [*parts, ("final", "Hi")]
    )
    meaning = front.follow(HARMONY, reply, tools)
    assert (meaning.reasoning, meaning.text) == ("ABC", "Wait.\n\nHi")
    assert parse(front.job(HARMONY, tools), reply, range(len(reply))) == meaning


@pytest.mark.parametrize("recipient", ["functions.edit_allcode", "python", "browser.search"])
@pytest.mark.parametrize("before", ["", "<|channel|>final<|message|>a<|end|><|start|>assistant"])
def test_a_recipient_is_one_of_the_tools(front, before, recipient):
    with pytest.raises(MaskedError):
        front.follow(HARMONY, f"{before}<|channel|>commentary to={recipient}<|message|>{{}}", TOOLS)


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("</parameter>", ""),
        ("a.py</parameter>", "a.py"),
        ("a</parameter> b\n</parameter>", "a</parameter> b"),
        (
            "<a>\n<parameter>b</parameter>\n</a>\n</parameter>",
            "<a>\n<parameter>b</parameter>\n</a>",
        ),
    ],
)
@pytest.mark.parametrize("opener", ["<tool_call>\n", ""])
def test_xml_may_lack_a_line_break_or_its_outer_tag(front, opener, written, path):
    reply = (
        f"{opener}<function=edit>\n<parameter=path>\n{written}\n"
        "<parameter=line>\n7\n</parameter>\n</function>\n</tool_call>"
    )
    meaning = front.follow(SHAPES["xml"], reply, TOOLS)
    assert meaning.parsed_calls == [("edit", {"path": path, "line": 7})]
    assert parse(front.job(SHAPES["xml"], TOOLS), reply, range(len(reply))) == meaning


@pytest.mark.parametrize("shape", ["tagged_json", "xml"])
@pytest.mark.parametrize(
    ("keywords", "value"),
    [
        ({"format": "date-time"}, "2025-03-01T10:00:00"),
        ({"format": "time"}, "07:30"),
        ({"maxLength": 65536, "minLength": 1}, "a"),
        ({"pattern": "^.{1,60000}$"}, "a"),
    ],
    ids=str,
)
def test_a_tool_that_is_not_strict_takes_what_its_callers_mean(shape, keywords, value):
    front, tools = frontend(), [Tool("f", "", an_object(a=STRING | keywords))]
    reply = front.written(SHAPES[shape], tools, answering(("f", {"a": value})))
    assert front.follow(SHAPES[shape], reply, tools).parsed_calls == [("f", {"a": value})]
