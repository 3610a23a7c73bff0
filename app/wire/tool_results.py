"""Puts tools' results in the order of their calls. Most templates show the model no ids."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from llm.errors import RequestError
from llm.frontend.request import Message


def in_call_order(messages: Iterable[Message], param: str) -> Iterator[Message]:
    places: dict[str | None, int] = {}
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if not is_result:
            ids = [call.id for call in run[-1].tool_calls]
            can_tell_apart = len(ids) > 1 and all(ids) and len(set(ids)) == len(ids)
            places = {each: place for place, each in enumerate(ids) if can_tell_apart}
        elif places and any(answered := [result.tool_call_id for result in run]):
            if strays := [each for each in answered if each not in places]:
                stray = strays[0] and strays[0][:100]
                message = f"A result has the id {stray!r}, unlike every call before it."
                raise RequestError(message, param)
            run.sort(key=lambda result: places[result.tool_call_id])
        yield from run
