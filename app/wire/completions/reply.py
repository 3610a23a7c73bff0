"""Renders events as a text completion, or as its chunks."""

from msgspec import Raw

from app.wire.completions.request import CompletionBody
from app.wire.encoding import encoded
from app.wire.reply import ChoiceEvent, ChoicesReply, Json, ReplyName, finish_reason
from llm.frontend.events import Candidate, Echo, Logprobs, Started, Text, Token
from llm.frontend.request import Request


class CompletionReply(ChoicesReply):
    """A chunk has the shape of a whole choice, so one function renders both."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, name: ReplyName, request: Request, body: CompletionBody) -> None:
        super().__init__(name, request, body.includes_usage)
        self._body = body
        self._offsets = [0] * self._choices

    def _deltas(self, event: Started | ChoiceEvent) -> list[Json]:
        if isinstance(event, Started):
            return []
        is_silent = isinstance(event, Token) and not (event.pieces or event.logprobs)
        return [] if is_silent else [self._choice(event.choice, [event])]

    def _choice(self, index: int, events: list[ChoiceEvent]) -> Json:
        body, extra = self._body, {}
        texts: list[str] = []
        positions: list[Logprobs] = []
        for event in events:
            if isinstance(event, Token):
                texts += (piece.text for piece in event.pieces if isinstance(piece, Text))
                positions += event.logprobs
            elif isinstance(event, Echo):
                if body.echo:
                    texts.append(event.text)
                    positions += event.logprobs
                if body.prompt_logprobs is not None:
                    extra["prompt_logprobs"] = _by_token_id(event.logprobs, body.prompt_logprobs)
        logprobs = None
        if body.logprobs is not None:
            logprobs = self._logprobs(index, positions, body.logprobs)
            if body.echo and isinstance(events[0], Echo):  # Nothing predicts the first token.
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        choice = {"index": index, "text": "".join(texts), "logprobs": logprobs}
        return choice | {"finish_reason": finish_reason(events)} | extra

    def _logprobs(self, index: int, positions: list[Logprobs], count: int) -> Json:
        offsets = []
        for position in positions:
            offsets.append(self._offsets[index])
            self._offsets[index] += _characters_begun(position.chosen.data)
        return {
            "tokens": [_spelling(position.chosen) for position in positions],
            "token_logprobs": [position.chosen.logprob for position in positions],
            "top_logprobs": [
                encoded({_spelling(each): each.logprob for each in _candidates(position, count)})
                for position in positions
            ],
            "text_offset": offsets,
        }


def _by_token_id(positions: tuple[Logprobs, ...], count: int) -> list[Raw | None]:
    """vLLM's shape."""
    return [None] + [
        encoded({str(each.token): _ranked(each) for each in _candidates(position, count)})
        for position in positions[1:]
    ]


def _ranked(token: Candidate) -> Json:
    return {"logprob": token.logprob, "rank": token.rank, "decoded_token": _spelling(token)}


def _candidates(position: Logprobs, count: int) -> tuple[Candidate, ...]:
    return (*position.likeliest[:count], position.chosen)


def _spelling(candidate: Candidate) -> str:
    try:
        return candidate.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.data)


def _characters_begun(data: bytes) -> int:
    return sum(not 0x80 <= byte < 0xC0 for byte in data)
