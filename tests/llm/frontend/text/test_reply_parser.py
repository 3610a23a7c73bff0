import json
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from llm.frontend.request import Tool, ToolUse
from tests.support.replies import Meaning, answering, frontend, parse
from tests.support.templates import MISTRAL, SHAPES

NAMES = ("get", "get_all", "name")
TOOLS = [Tool(name, "", {"properties": {"a": {"type": "string"}, "b": {}}}) for name in NAMES]
FRAGMENTS = ["a", " ", "\n", "<", "</", "<tool", "[TOOL_", "<|", "{", "}", '"', "\\", "é"]

fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
arguments = st.fixed_dictionaries(
    {}, optional={"a": fragments, "b": st.lists(fragments, max_size=2)}
)
cuts = st.sets(st.integers(0, 300))


@st.composite
def replies(draw):
    """A syntax, a reply written in it, and what the reply means."""
    front, template = frontend(has_markers=False), draw(st.sampled_from(list(SHAPES.values())))
    mode = draw(st.sampled_from(["auto", "required"]))
    job = front.job(template, TOOLS, tool_use=ToolUse(mode))
    syntax = job.syntax
    call = st.tuples(st.sampled_from(NAMES), arguments)
    most = 2 if syntax.calls.separators else 1
    calls = draw(st.lists(call, min_size=syntax.must_call, max_size=most))
    thought = draw(fragments) if syntax.reasoning else ""
    takes_text = not calls or (
        mode == "auto" and syntax.calls.triggers and "<|call|>" not in template
    )
    text = f"x{draw(fragments)}x" if takes_text else ""
    reply = front.written(template, TOOLS, answering(*calls, text=text, thought=thought))
    written = [(name, json.dumps(each, ensure_ascii=False)) for name, each in calls]
    return job, reply, Meaning(thought.strip(), text, written)


@settings(max_examples=200)
@given(replies(), cuts)
def test_a_reply_means_the_same_however_it_is_cut(reply, cuts):
    job, text, meaning = reply
    assert parse(job, text, cuts) == parse(job, text, range(len(text))) == meaning


@settings(max_examples=200)
@given(replies(), st.integers(0, 100), fragments, cuts, st.booleans())
def test_so_does_one_that_breaks_off_or_goes_astray(reply, length, astray, cuts, is_open):
    job, text = reply[0], reply[1][:length] + astray
    is_open &= job.syntax.reasoning is not None
    job = replace(job, syntax=replace(job.syntax, starts_thinking=is_open))
    assert parse(job, text, cuts) == parse(job, text) == parse(job, text, range(len(text)))


@given(fragments, cuts)
def test_a_reply_that_never_thinks_is_untouched(text, cuts):
    job = frontend().job(MISTRAL)
    assert parse(job, text, cuts) == Meaning(text=text)
