"""The parts of a message's content that all formats have."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from app.wire.encoding import encode_given
from app.wire.gil import long_call
from llm.errors import RequestError
from llm.frontend.request import UNREAD_NOTE, Image

Value = TypeVar("Value")

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA = ("image", "audio", "video", "file", "document")
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *+[\w-]++=[^;\s]*+;?)*+\s*")
_LONGEST_BILLING_HEADER = 4096


def needed(value: Value | None, param: str) -> Value:
    """For a field that only some kinds of an object must have."""
    if value is None:
        raise RequestError(f"{param} is missing.", param)
    return value


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    # A tool may return anything in these two, and that must not get its conversation refused.
    image_url: Any = None  # A URL. In chat completions, an object with `url` and `detail`.
    detail: Any = None

    @property
    def is_text(self) -> bool:
        return self.type in (*_TEXT_PARTS, "refusal")

    def image(self, param: str) -> Image | None:
        """None for any other part, and for an image that is named by a file's id."""
        if self.type not in _IMAGE_PARTS or not isinstance(url := self._url(), str):
            return None
        detail = self.image_url.get("detail") if isinstance(self.image_url, dict) else None
        is_low_detail = (detail or self.detail) == "low"
        return Image(url=url, is_low_detail=is_low_detail, param=param, part_type=self.type)

    def _url(self) -> object:
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url

    def piece(self, param: str, is_result: bool) -> str | Image:
        """For a part of a user's message, or of a tool's result."""
        return self.image(param) or (self.read_in_result(param) if is_result else self.read(param))

    def read(self, param: str) -> str:
        if self.type in _IMAGE_PARTS:
            raise RequestError(
                f"Here the model reads text only, not this {self.type!r} part. An image needs a "
                "URL or base64 data, in this API's own form, and stands directly in a user's "
                "message or a tool's result.",
                param,
            )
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
        return UNREAD_NOTE.format(kind=kind)


class Joined(NamedTuple):
    """A message's text, and the images that stand in it."""

    text: str
    images: tuple[Image, ...] = ()

    def after(self, prefix: str) -> "Joined":
        moved = (replace(image, offset=len(prefix) + image.offset) for image in self.images)
        return Joined(prefix + self.text, tuple(moved))


def join_pieces(pieces: Iterable[str | Image]) -> Joined:
    """A line break goes between two texts, but not beside an image."""
    texts, images, length, follows_text = [], [], 0, False
    for piece in pieces:
        if isinstance(piece, Image):
            images.append(replace(piece, offset=length))
        else:
            texts += ["\n", piece] if follows_text else [piece]
            length += len(piece) + (1 if follows_text else 0)
        follows_text = isinstance(piece, str)
    return Joined("".join(texts), tuple(images))


def join_with_images(content: str | Sequence[Part], param: str, is_result: bool = False) -> Joined:
    """Joins the parts of a user's message, or those of a tool's result."""
    if isinstance(content, str):
        return Joined(content)
    return join_pieces(part.piece(f"{param}[{i}]", is_result) for i, part in enumerate(content))


def join_parts(content: str | Sequence[Part], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.read(f"{param}[{i}]") for i, part in enumerate(content))


def join_result(content: str | Sequence[Part], param: str) -> str:
    """Joins parts within a tool's result, with a note in place of each that is not text."""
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
