"""Renders messages with the model's chat template, and tokenizes them."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from llm.errors import LoadError, RequestError, first_line
from llm.request import Message, Request, ToolCall

MAX_NESTING = 64

# What the renderer passes to the template or its helpers, beside its own arguments.
_RENDERER_NAMES = {"self", "messages", "conversations"}


class PromptEncoder:
    """Safe to share between threads: nothing changes the tokenizer once it is loaded."""

    def __init__(self, folder: Path) -> None:
        try:
            self._renderer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer: Tokenizer = self._renderer.backend_tokenizer
        except Exception as error:
            raise LoadError(f"cannot load the tokenizer: {first_line(error)}") from error
        # Without its files, transformers builds a tokenizer of the special tokens alone.
        if self.tokenizer.get_vocab_size() <= len(self._renderer.added_tokens_decoder):
            raise LoadError("the tokenizer has no vocabulary: tokenizer.json is missing")
        # Otherwise the first request does this, while other threads may be encoding.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.end_token: int | None = self._renderer.eos_token_id
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        added = [token.content for token in self._renderer.added_tokens_decoder.values()]
        self._added_token = re.compile("|".join(re.escape(t) for t in added if t.strip()) or "(?!)")
        arguments = inspect.signature(self._renderer.apply_chat_template).parameters
        self._reserved = _RENDERER_NAMES | set(arguments) | set(self._renderer.special_tokens_map)

    def fewest_tokens(self, request: Request) -> int:
        """A lower bound that costs nothing, to refuse a huge prompt without tokenizing it."""
        characters = sum(
            len(message.content) + sum(len(call.arguments) for call in message.tool_calls)
            for message in request.messages
        )
        return characters // self._longest_token

    def encode(self, request: Request) -> list[int]:
        template = self._template(request)
        if reserved := sorted(self._reserved & request.template_variables.keys()):
            raise RequestError(
                f"'{reserved[0]}' is not a template variable: it belongs to the renderer.",
                "chat_template_kwargs",
            )
        knows_developer = re.search("""['"]developer['"]""", template) is not None
        turns = [_turn(message, knows_developer) for message in request.messages]
        self._check_keys(turns, "messages")
        self._check_keys(request.template_variables, "chat_template_kwargs")
        try:
            tokens: list[int] = self._renderer.apply_chat_template(
                turns,
                chat_template=template,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
                **request.template_variables,
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", "messages"
            ) from error
        if not tokens:
            raise RequestError("The chat template made an empty prompt.", "messages")
        return tokens

    def _template(self, request: Request) -> str:
        if request.chat_template is None and self._renderer.chat_template is None:
            raise RequestError("This model has no chat template.", "model")
        template: str = self._renderer.get_chat_template(request.chat_template)
        return template

    def _check_keys(self, value: Any, param: str) -> None:
        """The renderer keeps control tokens in values as text, but not those in keys."""
        for key in _keys(value, param):
            if token := self._added_token.search(key):
                raise RequestError(f"A JSON key holds the control token {token[0]}.", param)


def _keys(value: Any, param: str, depth: int = 0) -> Iterator[str]:
    if depth > MAX_NESTING:
        raise RequestError(f"JSON is nested more than {MAX_NESTING} levels deep.", param)
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, param, depth + 1)


def _turn(message: Message, knows_developer: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not knows_developer else message.role
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls],
    }
    return {"role": role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _call(call: ToolCall) -> dict[str, Any]:
    """Templates expect arguments as an object; what is not one stays as it was sent."""
    arguments: dict[str, Any] | str
    try:
        arguments = msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        arguments = call.arguments
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
