"""Renders a chat with the model's template, and tokenizes it."""

import inspect
import re
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from llm.errors import LoadError, RequestError, first_line
from llm.frontend.grammar.schema_tree import Json
from llm.frontend.images.prompt import PromptImages
from llm.frontend.nesting import json_keys
from llm.frontend.request import Chat
from llm.frontend.text.conversation import fitted, with_tools_as_text
from llm.frontend.text.template import ChatTemplate
from llm.frontend.text.template_messages import (
    plain_definition,
    template_messages,
    tool_definition,
)

# The renderer passes these names itself, so no template variable may have one.
_RENDERER_NAMES = {"self", "messages", "conversations"}
_PROBE = "Probing"
_CACHED_TEMPLATES = 8
# transformers keeps a typed control token as text by putting it between two private characters. A
# template that prints a list, or ASCII JSON, escapes those, and the token would come alive.
_OPENING_MARK = r"\\+(?:U000f0000|udb80\\+udc00)"
_ESCAPED_MARKS = re.compile(
    rf"(?<!\\){_OPENING_MARK}((?:(?!{_OPENING_MARK}).){{1,200}}?)\\+(?:U000f0001|udb80\\+udc01)"
)


class ChatEncoder:
    """Turns chats into tokens.

    `renderer` is transformers' tokenizer. `source` replaces the model's own template.
    """

    def __init__(self, renderer: Any, source: str | None = None) -> None:
        self._renderer = renderer
        added = [token.content for token in renderer.added_tokens_decoder.values()]
        self._added_token = re.compile("|".join(re.escape(t) for t in added if t.strip()) or "(?!)")
        arguments = inspect.signature(renderer.apply_chat_template).parameters
        names = _RENDERER_NAMES | set(arguments) | set(renderer.special_tokens_map)
        self._reserved = names - {"documents"}  # The renderer hands these on to the template.
        self._learnt = lru_cache(_CACHED_TEMPLATES)(partial(ChatTemplate, renderer))
        self.template = self.tool_template = None
        if source or renderer.chat_template:
            self.template, self.tool_template = self._read(source)

    def template_for(self, chat: Chat) -> ChatTemplate:
        if chat.template is not None:
            return self._read(chat.template)[bool(chat.tools)]
        if not (template := self.tool_template if chat.tools else self.template):
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "model",
            )
        return template

    def encode(
        self, chat: Chat, template: ChatTemplate, images: PromptImages | None = None
    ) -> list[int]:
        if reserved := sorted(self._reserved & chat.template_variables.keys()):
            raise RequestError(
                f"'{reserved[0]}' is not a template variable: it belongs to the renderer.",
                "chat_template_kwargs",
            )
        messages, tools = list(chat.messages), chat.tools
        self._check_keys([tool.parameters for tool in tools], "tools")
        if tools and not template.shows_tools:
            messages, tools = with_tools_as_text(messages, tools, template.calls.example), ()
        conversation = template_messages(fitted(messages, template.abilities), template.style)
        self._check_keys(conversation, chat.param)
        self._check_keys(chat.template_variables, "chat_template_kwargs")
        if images:
            conversation = images.shape(conversation, template)
        render = partial(self._render, chat, template, images, conversation)
        with suppress(RequestError):
            return render([tool_definition(tool) for tool in tools] or None)
        # Some templates fail on a schema that leaves a keyword out, or without a list of tools.
        return render([plain_definition(tool) for tool in tools])

    def _render(
        self,
        chat: Chat,
        template: ChatTemplate,
        images: PromptImages | None,
        conversation: list[Json],
        tools: list[Json] | None,
    ) -> list[int]:
        renderer, variables = self._renderer, template.variables(chat.template_variables)
        try:
            # This is what `sanitize_control_tokens` does, but for the repair in between.
            [conversation], tools, _, variables = renderer._mark_chat_inputs(
                template.source, [conversation], tools, None, variables, True, False
            )
            text = renderer.apply_chat_template(
                conversation,
                tools=tools,
                chat_template=template.source,
                add_generation_prompt=chat.ending == "new_reply",
                continue_final_message=chat.ending == "continue",
                tokenize=False,
                **variables,
            )
            text = _ESCAPED_MARKS.sub(self._remarked, text)
            text = images.expand(text) if images else text
            encoded = renderer(text, add_special_tokens=False, sanitize_control_tokens=True)
        except Exception as error:  # A template is a program: it can raise anything.
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", chat.param
            ) from error
        return list(encoded["input_ids"])

    def _remarked(self, escaped: re.Match[str]) -> str:
        is_token = self._added_token.fullmatch(escaped[1])
        return f"\U000f0000{escaped[1]}\U000f0001" if is_token else escaped[0]

    def _read(self, source: str | None) -> tuple[ChatTemplate, ChatTemplate]:
        """Returns the templates for chats without tools and with them. Some models ship two."""
        find = self._renderer.get_chat_template
        plain, for_tools = self._learnt(find(source)), self._learnt(find(source, tools=[{}]))
        return plain, for_tools if for_tools.shows_tools else plain

    def _check_keys(self, value: Any, param: str) -> None:
        """Refuses control tokens in JSON keys, since the renderer escapes only those in values."""
        for key in json_keys(value, param):
            if token := self._added_token.search(key):
                raise RequestError(f"A JSON key holds the control token {token[0]}.", param)


def read_template(setting: str, renderer: Any) -> str:
    """Reads and checks `--chat-template`, which names a file or is the template itself."""
    try:
        source = setting if "{" in setting else Path(setting).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(
            f"cannot read the chat-template as a Jinja file: {first_line(error)}"
        ) from error
    if re.match(r'\s*\{\s*"chat_template"\s*:', source):
        raise LoadError("the chat-template is JSON; give the Jinja that is inside it")
    try:
        probe = [{"role": "user", "content": _PROBE}]
        text = renderer.apply_chat_template(probe, chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        raise LoadError(
            f"chat-template, line {error.lineno}: {error.message} (it must be Jinja)"
        ) from error
    except Exception:  # A valid template may refuse this particular chat.
        return source
    if _PROBE not in text:
        raise LoadError(
            "the chat-template drops the user's message; it must be Jinja over messages"
        )
    return source
