"""Renders small chats whose words are easy to find again, to see what a template does with them."""

from dataclasses import dataclass
from typing import Any

import msgspec

from llm.frontend.request import Message, Tool, ToolCall
from llm.frontend.syntax.formats import ParameterKinds, ValueKinds
from llm.frontend.syntax.markup import common_prefix
from llm.frontend.text.template_messages import (
    CallStyle,
    in_parts,
    template_messages,
    tool_definition,
)

QUESTION, TEXT, THOUGHT, RESULT = "Probequestion", "Probetext", "Probethought", "Proberesult"
DESCRIPTION, VALUE = "Probedescription", "probevalue"
NAMES = ("probe_alpha", "probe_beta")
# Some templates show only the last nine characters of an id.
IDS = ("call_probeida1", "call_probeidb2")
# The keys are in alphabetical order, since some templates sort them.
STRING_KEY, NUMBER_KEY, OTHER_KEY, LIST_KEY = "keyalpha", "keybeta", "keydelta", "keygamma"
_LONGEST_HEADER = 256

_PROPERTIES: dict[str, dict[str, Any]] = {
    STRING_KEY: {"type": "string"},
    NUMBER_KEY: {"type": "integer"},
    OTHER_KEY: {"type": "integer"},
    LIST_KEY: {"type": "object", "additionalProperties": {"type": "string"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {key: each | {"description": "A key."} for key, each in _PROPERTIES.items()},
    "required": [],
}
TOOLS = tuple(Tool(name, DESCRIPTION, _SCHEMA) for name in NAMES)
KINDS: ParameterKinds = {None: ValueKinds(), STRING_KEY: ValueKinds(frozenset({"string"}))}
ASK = Message("user", QUESTION)


def calling(*arguments: dict[str, Any], text: str = "", thought: str | None = None) -> Message:
    """Returns an assistant's message with a call for each set of arguments."""
    calls = tuple(
        ToolCall(IDS[index], NAMES[index], msgspec.json.encode(each).decode())
        for index, each in enumerate(arguments)
    )
    return Message("assistant", text, tool_calls=calls, reasoning=thought)


@dataclass(frozen=True)
class Prober:
    """`renderer` is transformers' tokenizer. A chat that the template refuses renders as ""."""

    renderer: Any
    source: str
    style: CallStyle
    tools: tuple[Tool, ...] = TOOLS
    needs_parts: bool = False

    def render(self, *messages: Message, is_prompt: bool = False) -> str:
        return self.render_given(template_messages(messages, self.style), is_prompt)

    def render_given(self, conversation: list[dict[str, Any]], is_prompt: bool = False) -> str:
        try:
            text: str = self.renderer.apply_chat_template(
                in_parts(conversation) if self.needs_parts else conversation,
                tools=[tool_definition(tool) for tool in self.tools] or None,
                chat_template=self.source,
                add_generation_prompt=is_prompt,
                tokenize=False,
            )
        except Exception:  # A template is a program: it can raise anything.
            return ""
        return text

    def after_question(self, *messages: Message, is_prompt: bool = False) -> str:
        return self.render(ASK, *messages, is_prompt=is_prompt).rpartition(QUESTION)[2]

    def reply(self, message: Message) -> str:
        """Returns what a model would write after the prompt to give this message, and beyond."""
        prompt, text = self.after_question(is_prompt=True), self.after_question(message)
        text = text.removeprefix(common_prefix(prompt, text))
        # A template may put a closing instruction before the prompt's header and not the reply's.
        repeated = (size for size in range(_LONGEST_HEADER, 1, -1) if prompt.endswith(text[:size]))
        return text[next(repeated, 0) :]
