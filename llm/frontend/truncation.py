"""Drops a chat's oldest turns until it fits the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import msgspec

from llm.errors import RequestError
from llm.frontend.images.messages import MARK
from llm.frontend.request import INSTRUCTION_ROLES, Chat, Message
from llm.frontend.text.pieces import TokenIds

_MOST_REPLY_ROOM = 4096
# Few texts have more, so the first try usually bounds the search.
_BYTES_A_TOKEN = 8
_MARKUP_BYTES = 16  # For the role and the markers that a template puts around a message.
# An image counts as a text of this size. Its true tokens would need the whole history decoded.
_IMAGE_BYTES = 4096


def prompt_limit(context: int, reply_tokens: int) -> int:
    """Returns the most tokens that a shortened prompt may have, so that the reply has room."""
    return context - max(1, min(reply_tokens, context // 4, _MOST_REPLY_ROOM))


def encode_truncated(chat: Chat, encode: Callable[[Chat], TokenIds], limit: int) -> TokenIds:
    """Encodes as many of the newest turns as fit in `limit` tokens.

    The opening instructions and the newest turn stay even if they alone are over the limit.
    """
    messages = chat.messages
    first = next((i for i, m in enumerate(messages) if m.role not in INSTRUCTION_ROLES), 0)
    offsets = [0, *accumulate(map(_size, messages))]
    # A token has at least one byte, so a stride is at most half of the limit in any language.
    cuts = _stable_cuts(_turn_starts(messages, first), offsets, stride=limit // 2 + 1)

    @cache
    def encode_from(cut: int) -> TokenIds:
        return encode(msgspec.structs.replace(chat, messages=messages[:first] + messages[cut:]))

    def fits(cut: int) -> bool:
        try:
            return len(encode_from(cut)) <= limit
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    # The search widens from the newest turn, so that a huge history is never tokenized whole.
    oldest, fitting, span = len(cuts) - 1, len(cuts) - 1, limit * _BYTES_A_TOKEN
    while fitting:
        oldest = bisect_left(cuts, offsets[-1] - span, hi=fitting, key=offsets.__getitem__)
        if not fits(cuts[oldest]):
            break
        fitting, span = oldest, span * 2
    return encode_from(cuts[bisect_left(cuts, True, oldest, fitting, key=fits)])


def _size(message: Message) -> int:
    texts = (message.content, message.reasoning or "", *(c.arguments for c in message.tool_calls))
    images = len(MARK.findall(message.content))
    return _MARKUP_BYTES + sum(len(text.encode()) for text in texts) + images * _IMAGE_BYTES


def _turn_starts(messages: Sequence[Message], first: int) -> list[int]:
    """Returns where each turn starts: at a user's message, or at the instructions before it."""
    starts, newest_caller = [first], len(messages)
    callers: dict[str | None, int] = {}
    after_instructions = first
    for index, message in enumerate(messages[first:], first):
        if message.role == "user" and index > first:
            starts.append(after_instructions)
        elif message.tool_calls:
            newest_caller = index
            callers |= {call.id: index for call in message.tool_calls}
        elif message.role == "tool":  # A user may speak between a call and its result.
            while starts[-1] > callers.get(message.tool_call_id, newest_caller):
                starts.pop()
        if message.role not in INSTRUCTION_ROLES:
            after_instructions = index + 1
    return starts


def _stable_cuts(starts: list[int], offsets: list[int], stride: int) -> list[int]:
    """Returns the first turn to start in each `stride` bytes, and the newest turn.

    They are counted from the chat's start, so they stay where they are as it grows. One cut then
    serves several requests in a row, and these find their prefix in the cache.
    """
    firsts = {offsets[start] // stride: start for start in reversed(starts)}
    return sorted({*firsts.values(), starts[-1]})
