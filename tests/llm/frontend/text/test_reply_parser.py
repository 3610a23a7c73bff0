import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from llm.frontend.events import CallArguments, CallStart, Reasoning, Text
from llm.frontend.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReplySyntax
from llm.frontend.text.reply_parser import ReplyParser

NAMES = ("get", "get_all", "name")
FRAGMENTS = ["a", " ", "\n", "<", "</", "think>", "<tool", "[TOOL_", "{", "}", '"', "\\", "é"]

fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
arguments = st.dictionaries(
    fragments, fragments | st.dictionaries(fragments, fragments), max_size=2
)
cuts = st.sets(st.integers(0, 300))


def parse(syntax, text, cuts=()):
    """The reasoning, the text and the calls."""
    parser = ReplyParser()
    parser.reset(syntax)
    spans = pairwise([0, *sorted(cuts), None])
    pieces = [piece for start, end in spans for piece in parser.feed(text[start:end])]
    reasoning, content, calls = "", "", []
    for piece in pieces + parser.flush():
        match piece:
            case Reasoning(part):
                reasoning += part
            case Text(part):
                content += part
            case CallStart(_, name):
                calls.append([name, ""])
            case CallArguments(index, part):
                calls[index][1] += part
    return reasoning, content, calls


@st.composite
def replies(draw):
    """A syntax, a reply written in it, and what the reply means."""
    tools, thinks = draw(st.sampled_from(TOOL_FORMATS)), draw(st.sampled_from(REASONING_FORMATS))
    mode = draw(st.sampled_from(["auto", "required", "beside_a_schema"]))
    syntax = ReplySyntax(
        reasoning=thinks,
        starts_thinking=draw(st.booleans()),
        calls=tools,
        tool_names=NAMES,
        must_call=mode == "required",
        text_before_calls=mode == "auto" and bool(tools.opener),
    )
    plain = fragments.filter(lambda text: "think>" not in text.replace("athink>", ""))
    thought = draw(plain)
    text = ("" if syntax.starts_thinking else thinks.opener) + thought + thinks.closer
    call = st.tuples(st.sampled_from(NAMES), arguments.map(json.dumps)).map(list)
    calls = draw(st.lists(call, min_size=syntax.must_call, max_size=3 if tools.separator else 1))
    content = draw(plain) if syntax.text_before_calls or not calls else ""
    text += content
    if calls:
        written = (tools.head(name) + given + tools.after_arguments for name, given in calls)
        text += tools.opener + tools.start + (tools.separator or "").join(written) + tools.end
    return syntax, text, (thought.strip(), content.strip() if calls else content.lstrip(), calls)


@settings(max_examples=300)
@given(replies(), cuts)
def test_a_reply_means_the_same_however_it_is_cut(reply, cuts):
    syntax, text, meaning = reply
    assert parse(syntax, text, cuts) == parse(syntax, text, range(len(text))) == meaning


@settings(max_examples=300)
@given(replies(), st.integers(0, 100), fragments, cuts)
def test_so_does_one_that_breaks_off_or_goes_astray(reply, length, astray, cuts):
    syntax, text = reply[0], reply[1][:length] + astray
    assert parse(syntax, text, cuts) == parse(syntax, text) == parse(syntax, text, range(len(text)))


@given(fragments, cuts)
def test_a_reply_that_never_thinks_is_untouched(text, cuts):
    syntax = ReplySyntax(reasoning=REASONING_FORMATS[1])
    assert parse(syntax, text, cuts) == ("", text, [])
