"""What probing a chat template has shown: the messages that it takes, and the model's syntax."""

import re
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

from llm.frontend.request import Message, ToolCall
from llm.frontend.syntax.conventions import call_writer, with_variants
from llm.frontend.syntax.formats import TAGGED_JSON, CallFormat, ReasoningFormat
from llm.frontend.syntax.learn_calls import learn_calls
from llm.frontend.syntax.learn_text import learn_answer, learn_reasoning
from llm.frontend.syntax.markup import MARKER
from llm.frontend.syntax.probes import (
    ASK,
    DESCRIPTION,
    IDS,
    NAMES,
    NUMBER_KEY,
    QUESTION,
    RESULT,
    TEXT,
    THOUGHT,
    Prober,
    calling,
)
from llm.frontend.text.conversation import Abilities
from llm.frontend.text.patterns import SlicedPattern
from llm.frontend.text.template_messages import CallStyle

_ARGUMENTS = {NUMBER_KEY: 1}
_CALL = calling(_ARGUMENTS)
_RESULTS = tuple(Message("tool", RESULT, tool_call_id=each) for each in IDS)
_WITH_IMAGE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
_STYLES = [
    CallStyle(ids=ids, arguments=arguments, names_results=names_results)
    for ids in ("given", "short", "named")
    for names_results in (False, True)
    for arguments in ("decoded", "text")
]


class ChatTemplate:
    """`renderer` is transformers' tokenizer."""

    def __init__(self, renderer: Any, source: str) -> None:
        self.needs_parts = needs_parts(renderer, source)
        prober = Prober(renderer, source, CallStyle(), needs_parts=self.needs_parts)
        prompt = prober.render(ASK, is_prompt=True)
        if not prompt:
            prober = replace(prober, tools=())
        lists_tools = DESCRIPTION in prompt
        found = _with_calls(prober)
        if not found and lists_tools:
            declared = getattr(renderer, "response_template", None)
            # A template that writes calls has a syntax of its own, whatever the vocabulary holds.
            has_own = NAMES[0] in prober.after_question(_CALL)
            tokens = () if has_own else {*renderer.added_tokens_encoder, *MARKER.findall(source)}
            if writer := call_writer(prompt, tokens, declared):
                found = _with_calls(replace(prober, source=writer + source))
        prober, self.reasoning, calls = found or (prober, learn_reasoning(prober), None)
        self.answer = learn_answer(prober, self.reasoning)
        self.calls = TAGGED_JSON
        if calls:
            self.calls, self.answer = with_variants(prober, calls, self.answer, self.reasoning)
        self.source = prober.source
        self._renderer = renderer
        self.style = prober.style
        if self.calls.parameters and self.style.arguments == "decoded":
            self.style = replace(self.style, arguments="object")
        self.shows_tools = lists_tools and calls is not None
        self.abilities = _abilities(prober, calls is not None)
        self.with_image = prober.render_given([_WITH_IMAGE])  # How it shows a list of parts.
        self.text_tokens = self._added_tokens(renderer, self.reasoning, self.answer)
        self.call_tokens = self._added_tokens(renderer, self.reasoning, self.answer, self.calls)

    @cached_property
    def control_pattern(self) -> SlicedPattern:
        """Raises if the template is not valid Jinja."""
        return SlicedPattern.of_words(self._renderer._get_control_tokens(self.source))

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """Some templates call the thinking switch `thinking`."""
        if "enable_thinking" not in given or "enable_thinking" in self.source:
            return given
        return {"thinking": given["enable_thinking"]} | given

    def _added_tokens(self, renderer: Any, *formats: Any) -> list[str]:
        """Returns those in the formats' markup, and the template's others that decode to text."""
        markup = str([astuple(each) for each in formats if each])
        return [
            token.content
            for token in renderer.added_tokens_decoder.values()
            if repr(token.content)[1:-1] in markup
            or (not token.special and token.content in self.source)
        ]

    def __str__(self) -> str:
        calls = " ".join(self.calls.example.split()) if self.abilities.calls else "by instruction"
        reasoning = f"reasoning in {self.reasoning.opener}" if self.reasoning else "no reasoning"
        return f"tool calls {calls}; {reasoning}"


def needs_parts(renderer: Any, source: str) -> bool:
    """Whether the template drops a message's text, unless that is in a list of parts."""
    plain = Prober(renderer, source, CallStyle(), tools=())
    listing = replace(plain, needs_parts=True)
    return QUESTION not in plain.render(ASK) and QUESTION in listing.render(ASK)


def _with_calls(prober: Prober) -> tuple[Prober, ReasoningFormat | None, CallFormat] | None:
    """Finds the first style in which the template writes calls that can be learnt."""
    for styled in (replace(prober, style=style) for style in _STYLES):
        if _takes_any_call(styled):
            reasoning = learn_reasoning(styled)
            if calls := learn_calls(styled, reasoning):
                return styled, reasoning, calls
    return None


def _takes_any_call(prober: Prober) -> bool:
    """Clients' ids are of any length. A template that takes no results gets them as text."""
    call = Message("assistant", "", tool_calls=(ToolCall("1", NAMES[0], "{}"),))
    result = Message("tool", RESULT, tool_call_id="1")
    named = replace(prober, style=replace(prober.style, names_results=True))
    results = [result] if named.render(ASK, call, result) else []
    return bool(prober.render(ASK, call, *results) and prober.render(ASK, _CALL))


def _abilities(prober: Prober, has_calls: bool) -> Abilities:
    # A template may need variables that only a request brings. It then gets chats as they are.
    is_opaque = QUESTION not in prober.render(ASK, is_prompt=True)

    def shows(word: str, *messages: Message) -> bool:
        return is_opaque or word in prober.render(*messages, is_prompt=True)

    def takes(role: str) -> bool:
        return shows(TEXT, Message(role, TEXT), ASK)

    def takes_later(role: str) -> bool:
        """Some templates keep only the last instruction."""
        first = [Message(role, THOUGHT)] if takes(role) else []
        messages = (*first, ASK, Message("assistant", RESULT), Message(role, TEXT), ASK)
        return shows(TEXT, *messages) and (not first or shows(THOUGHT, *messages))

    # Many templates print any role, but the model knows only those that the template names.
    knows_developer = re.search("""['"]developer['"]""", prober.source) is not None
    pair = prober.after_question(calling(_ARGUMENTS, _ARGUMENTS), *_RESULTS)
    both = calling(_ARGUMENTS, text=TEXT, thought=THOUGHT)
    return Abilities(
        system=takes("system"),
        later_system=takes_later("system"),
        developer=knows_developer and takes("developer"),
        later_developer=knows_developer and takes_later("developer"),
        repeated_roles=takes("user"),
        calls=has_calls,
        parallel_calls=all(name in pair for name in NAMES),
        text_with_calls=NAMES[0] in prober.after_question(calling(_ARGUMENTS, text=TEXT)),
        text_and_thought_with_calls=shows(QUESTION, ASK, both, _RESULTS[0]),
        results=has_calls and shows(RESULT, ASK, _CALL, _RESULTS[0]),
        user_after_result=shows(QUESTION, ASK, _CALL, _RESULTS[0], ASK),
    )
