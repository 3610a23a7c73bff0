"""Puts a chat's images into its messages' text: as marks for the template, or as notes."""

import re
import secrets
from collections.abc import Callable, Mapping
from itertools import count

from msgspec.structs import replace

from llm.errors import RequestError
from llm.frontend.grammar.schema_tree import Json
from llm.frontend.request import UNREAD_IMAGE, Chat, Message

# An image's mark survives whatever rearranges the messages. Users cannot type one: it is secret.
_SECRET = secrets.token_hex(8)
MARK = re.compile(rf"\[{_SECRET} (\d+)\]")


def with_notes(chat: Chat, reason: str) -> Chat:
    """For a model that reads no images. `reason` says why, if it has a tower."""

    def noted(message: Message) -> str:
        if message.role != "tool":
            image = message.images[0]
            refusal = f"This model reads text only, not {image.part_type!r} parts."
            raise RequestError(f"{refusal} {reason}".strip(), image.param)
        return "\n".join(x if isinstance(x, str) else UNREAD_IMAGE for x in message.pieces())

    return _rewritten(chat, noted)


def with_marks(chat: Chat) -> Chat:
    """Each image becomes a mark with its number among the chat's images."""
    numbers = count()

    def marked(message: Message) -> str:
        return "".join(
            each if isinstance(each, str) else f"[{_SECRET} {next(numbers)}]"
            for each in message.pieces()
        )

    return _rewritten(chat, marked)


def with_unread_noted(message: Json, unread: Mapping[int, str]) -> Json:
    """The marks with these numbers become notes with these reasons, each on its own line."""

    def noted(mark: re.Match[str]) -> str:
        if int(mark[1]) not in unread:
            return mark[0]
        text, start, end = mark.string, mark.start(), mark.end()
        before = "\n" if start and text[start - 1] != "\n" else ""
        after = "\n" if end < len(text) and text[end] != "\n" else ""
        return f"{before}[The tool's image was not read. {unread[int(mark[1])]}]{after}"

    return message | {"content": MARK.sub(noted, message["content"])}


def with_image_parts(message: Json) -> Json:
    """Turns a user's text with marks into the list of parts that a template expects.

    Few templates take parts in any other role, so the marks stay there.
    """
    if message["role"] != "user" or len(pieces := MARK.split(message["content"])) == 1:
        return message
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]
    return message | {"content": parts}


def _rewritten(chat: Chat, text_of: Callable[[Message], str]) -> Chat:
    messages = (
        replace(each, content=text_of(each), images=()) if each.images else each
        for each in chat.messages
    )
    return replace(chat, messages=tuple(messages))
