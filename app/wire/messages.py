"""The parts of a message's content that all formats have."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from app.wire.encoding import encode_given
from app.wire.gil import long_call
from llm.errors import RequestError

Value = TypeVar("Value")

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = ("image", "audio", "video", "file", "document")
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *+[\w-]++=[^;\s]*+;?)*+\s*")
_LONGEST_BILLING_HEADER = 4096


def needed(value: Value | None, param: str) -> Value:
    """For a field that only some kinds of an object must have."""
    if value is None:
        raise RequestError(f"{param} is missing.", param)
    return value


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    @property
    def is_text(self) -> bool:
        return self.type in (*_TEXT_PARTS, "refusal")

    def read(self, param: str) -> str:
        if not self.is_text:
            raise RequestError(f"This model reads text only, not {self.type[:40]!r} parts.", param)
        field = "refusal" if self.type == "refusal" else "text"
        if (text := getattr(self, field)) is None:
            raise RequestError(f"A {self.type} part needs its '{field}' field.", param)
        return str(text)

    def read_in_result(self, param: str) -> str:
        """Returns the text, or a note in place of a part that the model cannot read.

        A client cannot take back what its tool returned, so a refusal would end the conversation.
        """
        if self.is_text:
            return self.read(param)
        kind = next((kind for kind in _MEDIA if kind in self.type), "other")
        return f"[The tool returned {kind} content here, which this model cannot read.]"


def join_parts(content: str | Sequence[Part], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.read(f"{param}[{i}]") for i, part in enumerate(content))


def join_result(content: str | Sequence[Part], param: str) -> str:
    """Joins the parts of a tool's result, with a note in place of each that is not text."""
    if isinstance(content, str):
        return content
    return "\n".join(part.read_in_result(f"{param}[{i}]") for i, part in enumerate(content))


def without_billing_header(system: str) -> str:
    """Drops the stamp that Anthropic's agents put first. It changes, so no prefix would match."""
    stamp = _BILLING_HEADER.match(system, endpos=_LONGEST_BILLING_HEADER)
    return system[stamp.end() :] if stamp else system


def arguments_text(arguments: dict[str, Any], param: str) -> str:
    """Writes a call's arguments as models do, with a space after each comma and colon."""
    data = encode_given(arguments, param)
    with long_call():
        return msgspec.json.format(data, indent=0).decode()
