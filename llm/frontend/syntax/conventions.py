"""What models write, but their templates do not show. Each is told by its shape or its tokens."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from llm.frontend.syntax.formats import AnswerFormat, CallFormat, ReasoningFormat
from llm.frontend.syntax.markup import ID, MARKER
from llm.frontend.syntax.probes import NAMES, NUMBER_KEY, TEXT, Prober, calling

# Jinja that writes the call `f`.
_JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_NUMBERED_CALL = (
    "functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
)
_PYTHON_CALL = (
    "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}="
    "{{ v | tojson if v is iterable else v }}{{ '' if loop.last else ', ' }}{% endfor %})"
)
# Jinja that moves each message's calls into its content, before the template sees it.
_PRELUDE = (
    "{%% set written = namespace(messages=[]) %%}{%% for m in messages %%}"
    "{%% set content %%}{{ m.content }}{%% for call in m.tool_calls or [] %%}"
    "{%% set f = call.function %%}{{ %s if loop.first else %s }}%s{{ %s if loop.last }}"
    "{%% endfor %%}{%% endset %%}"
    "{%% set rest = m | items | rejectattr('0', 'eq', 'tool_calls') | list %%}"
    "{%% set written.messages = written.messages + [dict(rest, content=content)] %%}"
    "{%% endfor %%}{%% set messages = written.messages %%}\n"
)
_ID_MEMBER = re.compile(
    rf',\s*"\w+":\s*"{ID}"|"\w+":\s*"{ID}",\s*|(?:{MARKER.pattern}){ID}(?={MARKER.pattern})'
)
_FINAL_CHANNEL = re.compile(rf"({MARKER.pattern})final({MARKER.pattern})")


def call_writer(prompt: str, tokens: Collection[str], response_template: Any) -> str | None:
    """Returns Jinja to put before a template that lists tools but writes no call that we can read.

    The syntax is the one that the tokenizer declares, that the tool prompt asks for, or that
    `tokens` has the markers of.
    """
    declared = (response_template or {}).get("fields", {}).get("tool_calls", {})
    opener, closer, content = (declared.get(key) for key in ("open", "close", "content"))
    if isinstance(opener, str) and isinstance(closer, str):
        if content == "python-call-list":
            return _prelude(f"{opener}[", ", ", _PYTHON_CALL, f"]{closer}")
        if content == "json" and declared.get("repeats"):
            return _prelude(opener, closer + opener, _JSON_CALL, closer)
    if "<tool_call>" in prompt:
        return _prelude(
            "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", _JSON_CALL, "\n</tool_call>"
        )
    if "<|tool_calls_section_begin|>" in tokens:
        begin, end = "<|tool_call_begin|>", "<|tool_call_end|>"
        start, last = f"<|tool_calls_section_begin|>{begin}", f"{end}<|tool_calls_section_end|>"
        return _prelude(start, end + begin, _NUMBERED_CALL, last)
    if "<|tool_call_start|>" in tokens or "<|tool_list_start|>" in prompt:
        return _prelude("<|tool_call_start|>[", ", ", _PYTHON_CALL, "]<|tool_call_end|>")
    if "<|tool_call|>" in tokens or "<|tool_call|>" in prompt:
        return _prelude("<|tool_call|>[", ", ", _JSON_CALL, "]")
    return None


def _prelude(start: str, separator: str, call: str, end: str) -> str:
    start, separator, end = (
        json.dumps(each, ensure_ascii=False) for each in (start, separator, end)
    )
    return _PRELUDE % (start, separator, call, end)


def with_variants(
    prober: Prober, calls: CallFormat, answer: AnswerFormat, reasoning: ReasoningFormat | None
) -> tuple[CallFormat, AnswerFormat]:
    calls = _with_list_separator(_with_optional_ids(calls))
    calls = _with_other_starts(calls, prober.renderer.added_tokens_encoder)
    # An end's last marker may be the turn's own, which the model's end token replaces.
    shorter = (re.sub(rf"\s*(?:{MARKER.pattern})$", "", end) for end in calls.ends)
    # Parameters, unlike a JSON object, need some markup to show that they are over.
    kept = filter(None, shorter) if calls.parameters else shorter
    calls = replace(calls, ends=_unique(*calls.ends, *kept))
    final, recipient = _FINAL_CHANNEL.match(answer.openers[0]), re.search("to=.*", calls.starts[0])
    if reasoning and reasoning.reopens_turn and final and recipient:
        return _with_channels(calls, answer, reasoning, final, recipient[0])
    return _with_text_inside(prober, calls, answer)


def _with_other_starts(calls: CallFormat, tokens: Collection[str]) -> CallFormat:
    start = calls.starts[0]
    if not calls.triggers:
        # Models echo the `type` of the tool's definition, or announce the call with a token.
        starts = [start, start.replace('{"name"', '{"type": "function", "name"')]
        starts += ["<|python_tag|>" + each for each in starts if "<|python_tag|>" in tokens]
        return replace(calls, starts=_unique(*calls.starts, *starts))
    inner = start.removeprefix(calls.triggers[0]).lstrip()
    if calls.parameters and re.fullmatch(r"<\w+=", inner):  # Models forget the tag around it.
        return replace(calls, starts=(*calls.starts, inner), triggers=(*calls.triggers, inner))
    return calls


def _with_optional_ids(calls: CallFormat) -> CallFormat:
    """A template shows the id of a past call, but the model may never have written one."""
    starts, after_name, separators, ends = (
        _unique(*markups, *(_ID_MEMBER.sub("", each) for each in markups))
        for markups in (calls.starts, calls.after_name, calls.separators, calls.ends)
    )
    return replace(calls, starts=starts, after_name=after_name, separators=separators, ends=ends)


def _with_list_separator(calls: CallFormat) -> CallFormat:
    """A JSON list can hold several calls, even if the template writes only one."""
    item = re.search(r"\[\s*(\{.*)", calls.starts[-1], re.DOTALL)
    if calls.parameters or not item or not calls.ends[-1].startswith("}]"):
        return calls
    return replace(calls, separators=_unique(*calls.separators, f"}}, {item[1]}"))


def _with_text_inside(
    prober: Prober, calls: CallFormat, answer: AnswerFormat
) -> tuple[CallFormat, AnswerFormat]:
    """Some starts are a pair of markers around the text before a call. Models may omit them."""
    reply = prober.reply(calling({NUMBER_KEY: 1}, text=TEXT)).partition(NAMES[0])[0]
    opener, found, after = reply.partition(TEXT)
    closer = MARKER.match(after)
    if not (found and closer and MARKER.fullmatch(opener) and calls.starts[0] == opener + after):
        return calls, answer
    bare = after[closer.end() :]
    if not bare.startswith(("{", "[")):
        return calls, answer
    return (
        replace(calls, starts=_unique(*calls.starts, bare, opener + bare)),
        replace(answer, openers=_unique(*answer.openers, opener)),
    )


def _with_channels(
    calls: CallFormat,
    answer: AnswerFormat,
    reasoning: ReasoningFormat,
    final: re.Match[str],
    recipient: str,
) -> tuple[CallFormat, AnswerFormat]:
    """In Harmony, a call's recipient may stand before or after its channel.

    Templates write the first and models the second. Text on the calls' channel may come before.
    """
    channel, message = final.groups()
    commentary, analysis = f"{channel}commentary", reasoning.opener.removesuffix(message)
    starts = (recipient, f"{commentary} {recipient}", f"{analysis} {recipient}")
    types = [kind + message for kind in ("", " json", " <|constrain|>json", " code")]
    types.append(f"<|constrain|>json{message}")
    later = [reasoning.closer + each for each in (f" {recipient}", *starts[1:])]
    calls = replace(
        calls,
        starts=_unique(*starts, *later),
        triggers=tuple(each.partition("to=")[0] + "to=" for each in later),
        after_name=_unique(*calls.after_name, *types, *(commentary + each for each in types)),
    )
    openers = (*(f"{channel}final{each}" for each in types), commentary + message)
    return calls, replace(answer, openers=openers)


def _unique(*markups: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(markups))
