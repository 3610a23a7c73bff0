"""Renders events as a chat completion, or as its chunks."""

import secrets
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Raw

from app.wire.encoding import encoded
from app.wire.reply import ChoiceEvent, ChoicesReply, Json, finish_reason
from llm.frontend.events import (
    CallArguments,
    CallStart,
    Finished,
    Logprobs,
    Piece,
    Reasoning,
    Started,
    Text,
    Token,
)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _choice(self, index: int, events: list[ChoiceEvent]) -> Json:
        tokens = [event for event in events if isinstance(event, Token)]
        fields = _merge([piece for token in tokens for piece in token.pieces])
        calls = fields.get("tool_calls", [])
        for call in calls:
            del call["index"]
        empty = {"role": "assistant", "content": None if calls else "", "refusal": None}
        logprobs = _logprobs(each for token in tokens for each in token.logprobs)
        return {
            "index": index,
            "message": empty | fields,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": finish_reason(events),
        }

    def _deltas(self, event: Started | ChoiceEvent) -> list[Json]:
        if isinstance(event, Token) and (event.pieces or event.logprobs):
            logprobs = _logprobs(event.logprobs) if event.logprobs else None
            return [_delta(event.choice, _merge(event.pieces), logprobs)]
        if isinstance(event, Started):
            opening = {"role": "assistant", "content": ""}
            return [_delta(choice, opening) for choice in range(self._choices)]
        if isinstance(event, Finished):
            return [_delta(event.choice, {}, reason=event.reason)]
        return []


class FunctionCallReply(ChatReply):
    """Answers a request that has the legacy `functions`, whose one call is in `function_call`."""

    def _choice(self, index: int, events: list[ChoiceEvent]) -> Json:
        return _as_legacy(super()._choice(index, events), "message")

    def _deltas(self, event: Started | ChoiceEvent) -> list[Json]:
        return [_as_legacy(choice, "delta") for choice in super()._deltas(event)]


def _as_legacy(choice: Json, field: str) -> Json:
    if calls := choice[field].pop("tool_calls", None):
        choice[field]["function_call"] = calls[0]["function"]
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice


def _delta(
    index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _merge(pieces: list[Piece]) -> Json:
    """Joins pieces into the fields of a message or a delta."""
    if len(pieces) == 1 and isinstance(pieces[0], Text):  # As for nearly every streamed token.
        return {"content": pieces[0].text}
    texts: defaultdict[str, list[str]] = defaultdict(list)
    names: dict[int, str] = {}
    arguments: defaultdict[int, list[str]] = defaultdict(list)
    for piece in pieces:
        match piece:
            case Text(text):
                texts["content"].append(text)
            case Reasoning(text):
                # vLLM's field, and the older name that it shares with DeepSeek and llama.cpp.
                texts["reasoning"].append(text)
                texts["reasoning_content"].append(text)
            case CallStart(index, name):
                names[index], arguments[index] = name, []
            case CallArguments(index, text):
                arguments[index].append(text)
    fields: Json = {field: "".join(parts) for field, parts in texts.items()}
    if arguments:
        fields["tool_calls"] = [_call(i, names.get(i), "".join(a)) for i, a in arguments.items()]
    return fields


def _call(index: int, name: str | None, arguments: str) -> Json:
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    function = {"name": name, "arguments": arguments}
    call_id = f"call_{secrets.token_hex(12)}"
    return {"index": index, "id": call_id, "type": "function", "function": function}


def _logprobs(positions: Iterable[Logprobs]) -> Json:
    content = [token_logprobs(position) for position in positions if not position.is_end]
    return {"content": content, "refusal": None}


def token_logprobs(position: Logprobs) -> Raw:
    likeliest = list(map(_candidate, position.top_data, position.top_logprobs))
    chosen = _candidate(position.chosen.data, position.chosen.logprob)
    return encoded(chosen | {"top_logprobs": likeliest})


def _candidate(data: bytes, logprob: float) -> Json:
    token = data.decode(errors="backslashreplace")
    return {"token": token, "logprob": logprob, "bytes": list(data)}
