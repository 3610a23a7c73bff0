"""Renders a chat with the model's template, and tokenizes it."""

import inspect
import re
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError

from llm.errors import LoadError, RequestError, first_line
from llm.frontend.nesting import json_keys
from llm.frontend.request import Chat, Message
from llm.frontend.text.template import ChatTemplate
from llm.frontend.text.template_messages import (
    template_message,
    tool_definition,
    with_tools_as_text,
)

# The renderer passes these names itself, so no template variable may have one.
_RENDERER_NAMES = {"self", "messages", "conversations"}
_PROBE = "Probing"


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
        self.template = self._read(source) if source or renderer.chat_template else None

    def template_for(self, chat: Chat) -> ChatTemplate:
        if chat.template is not None:
            return self._read(chat.template)
        if self.template is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "model",
            )
        return self.template

    def encode(self, chat: Chat, template: ChatTemplate) -> list[int]:
        if reserved := sorted(self._reserved & chat.template_variables.keys()):
            raise RequestError(
                f"'{reserved[0]}' is not a template variable: it belongs to the renderer.",
                "chat_template_kwargs",
            )
        messages = [m if template.knows_developer else _as_system(m) for m in chat.messages]
        tools = [tool_definition(tool) for tool in chat.tools]
        self._check_keys(tools, "tools")
        if template.tool_format:
            id_length = template.tool_format.id_length
            conversation = [template_message(message, id_length) for message in messages]
        else:
            conversation = list(map(template_message, with_tools_as_text(messages, chat.tools)))
            tools = []
        self._check_keys(conversation, chat.param)
        self._check_keys(chat.template_variables, "chat_template_kwargs")
        try:
            tokens: list[int] = self._renderer.apply_chat_template(
                conversation,
                tools=tools or None,
                chat_template=template.with_tools if tools else template.source,
                add_generation_prompt=chat.ending == "new_reply",
                continue_final_message=chat.ending == "continue",
                sanitize_control_tokens=True,
                return_dict=False,
                **chat.template_variables,
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", chat.param
            ) from error
        return tokens

    def _read(self, source: str | None) -> ChatTemplate:
        find = self._renderer.get_chat_template
        return ChatTemplate(self._renderer, find(source), find(source, tools=[{}]))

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
        raise LoadError(f"cannot read the chat-template: {first_line(error)}") from error
    if re.match(r'\s*\{\s*"chat_template"\s*:', source):
        raise LoadError("the chat-template is JSON; give the Jinja that is inside it")
    try:
        probe = [template_message(Message("user", _PROBE))]
        text = renderer.apply_chat_template(probe, chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        raise LoadError(f"chat-template, line {error.lineno}: {error.message}") from error
    except Exception:  # A valid template may refuse this particular chat.
        return source
    if _PROBE not in text:
        raise LoadError(
            "the chat-template drops the user's message; it must be Jinja over messages"
        )
    return source


def _as_system(message: Message) -> Message:
    is_developer = message.role == "developer"
    return msgspec.structs.replace(message, role="system") if is_developer else message
