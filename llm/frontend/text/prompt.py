"""Renders a chat with the model's template, and tokenizes it."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _compile_jinja_template

from llm.errors import LoadError, RequestError, first_line
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.grammar.schema_tree import Json
from llm.frontend.images.prompt import PromptImages
from llm.frontend.request import MAX_GRAMMAR_BYTES, Chat
from llm.frontend.text.conversation import fitted, with_tools_as_text
from llm.frontend.text.pieces import TokenIds
from llm.frontend.text.template import ChatTemplate, needs_parts
from llm.frontend.text.template_messages import (
    in_parts,
    plain_definition,
    template_messages,
    tool_definition,
)
from llm.frontend.text.typed_tokens import TypedTokens, marked
from llm.frontend.value_count import count_values

# The renderer passes these names itself, so no template variable may have one.
_RENDERER_NAMES = {"self", "messages", "conversations"}
_PROBE = "Probing"
_CACHED_TEMPLATES = 8
# transformers copies every value twice, and a template prints them in one call that holds the GIL.
MAX_TEMPLATE_VALUES = 1 << 18


class ChatEncoder:
    """Turns chats into tokens.

    `renderer` is transformers' tokenizer. `source` replaces the model's own template.
    """

    def __init__(self, renderer: Any, source: str | None = None) -> None:
        self._renderer = renderer
        self._typed = TypedTokens(renderer.backend_tokenizer)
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
        self,
        chat: Chat,
        template: ChatTemplate,
        most: int | None = None,
        images: PromptImages | None = None,
    ) -> TokenIds:
        """Raises `TooManyTokensError` once it has over `most` tokens and more text to go."""
        text = self._text(chat, template, images)
        return self._typed.encode(images.expand(text) if images else text, most, chat.param)

    def _text(self, chat: Chat, template: ChatTemplate, images: PromptImages | None) -> str:
        if reserved := sorted(self._reserved & chat.template_variables.keys()):
            raise RequestError(
                f"'{reserved[0]}' is not a template variable: it belongs to the renderer.",
                "chat_template_kwargs",
            )
        messages, tools = list(chat.messages), chat.tools
        self._typed.check_keys([tool.parameters for tool in tools], "tools")
        self._typed.check_keys(chat.template_variables, "chat_template_kwargs")
        _refuse_too_many_values(chat)
        if tools and not template.shows_tools:
            messages, tools = with_tools_as_text(messages, tools, template.calls.example), ()
        conversation = template_messages(fitted(messages, template.abilities), template.style)
        self._typed.check_keys(conversation, chat.param)
        if images:
            conversation = images.shape(conversation, template)
        if template.needs_parts:
            conversation = in_parts(conversation)
        render = partial(self._render, chat, template, conversation)
        with suppress(RequestError):
            return render([tool_definition(tool) for tool in tools] or None)
        # Some templates fail on a schema that leaves a keyword out, or without a list of tools.
        return render([plain_definition(tool) for tool in tools])

    def _render(
        self, chat: Chat, template: ChatTemplate, conversation: list[Json], tools: list[Json] | None
    ) -> str:
        variables = template.variables(chat.template_variables)
        try:
            _make_stoppable(template.source)
            text: str = self._renderer.apply_chat_template(
                marked(conversation, template.control_pattern),
                tools=marked(tools, template.control_pattern),
                chat_template=template.source,
                add_generation_prompt=chat.ending == "new_reply",
                continue_final_message=chat.ending == "continue",
                tokenize=False,
                **marked(variables, template.control_pattern),
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", chat.param
            ) from error
        return text

    def _read(self, source: str | None) -> tuple[ChatTemplate, ChatTemplate]:
        """Returns the templates for chats without tools and with them. Some models ship two."""
        find = self._renderer.get_chat_template
        plain, for_tools = self._learnt(find(source)), self._learnt(find(source, tools=[{}]))
        return plain, for_tools if for_tools.shows_tools else plain


def _refuse_too_many_values(chat: Chat) -> None:
    """It counts the calls' arguments before they are decoded."""
    tools = msgspec.json.encode([tool.parameters for tool in chat.tools])
    texts = [call.arguments.encode() for message in chat.messages for call in message.tool_calls]
    texts.append(msgspec.json.encode(chat.template_variables))
    if len(tools) > MAX_GRAMMAR_BYTES:  # Schemas within their own limit are always taken.
        texts.append(tools)
    if sum(count_values(text, MAX_TEMPLATE_VALUES) for text in texts) > MAX_TEMPLATE_VALUES:
        raise RequestError(
            f"The calls' arguments, the template variables and the tools may hold "
            f"{MAX_TEMPLATE_VALUES} JSON values and keys in all.",
            chat.param,
            "context_length_exceeded",
        )


def _make_stoppable(source: str) -> None:
    """Lets a rendering be abandoned. Some templates take time quadratic in the messages."""

    def checked(look_up: Callable[[Any, Any], Any], value: Any, key: Any) -> Any:
        stop_if_abandoned()
        return look_up(value, key)

    # transformers caches the compiled template, which has an environment of its own.
    environment = _compile_jinja_template(source).environment
    for name in ("getattr", "getitem"):
        vars(environment).setdefault(name, partial(checked, getattr(environment, name)))


def read_template(setting: str, renderer: Any) -> str:
    """Reads and checks `--chat-template`, which names a file or is the template itself."""
    try:
        source = setting if "{" in setting else Path(setting).expanduser().read_text("utf-8-sig")
    except FileNotFoundError as error:
        raise LoadError(
            f"cannot read the chat-template: there is no file {setting}. No template is built in, "
            "so give a Jinja file, or leave it out for the model's own"
        ) from error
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
    if _PROBE not in text and not needs_parts(renderer, source):
        raise LoadError(
            "the chat-template drops the user's message; it must be Jinja over messages"
        )
    return source
