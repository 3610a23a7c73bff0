"""Renders events as llama.cpp's reply to /infill, or as its chunks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from app.wire.infill.request import InfillBody
from app.wire.reply import Json, Reply, ReplyName
from llm.frontend.events import Event, Finished, Started, Text, Token
from llm.frontend.request import Request


@dataclass
class _Choice:
    texts: list[str] = field(default_factory=list)
    tokens: int = 0
    first_token_at: float = 0
    has_new_line: bool = False
    indent: int | None = None  # Of a new line, while it has only whitespace.
    is_over: bool = False
    last_chunk: Json = field(default_factory=dict)

    def before_outdent(self, text: str, least: int) -> str:
        """Returns the text up to the first line that is indented by less than `least`."""
        for position, character in enumerate(text):
            if self.indent is not None and character in " \t":
                self.indent += 1
            elif self.indent is not None and self.indent < least:
                return text[:position]
            else:
                self.has_new_line |= character == "\n"
                self.indent = 0 if character == "\n" else None
        return text


class InfillReply(Reply):
    """Applies the limits on indentation and time. Leaving the events cancels the request."""

    def __init__(self, name: ReplyName, request: Request, body: InfillBody, context: int) -> None:
        self._model, self._count, self._body, self._context = name.model, request.n, body, context
        self._begin(prompt_tokens=0)

    @property
    def is_cut(self) -> bool:
        return self._was_cut and all(choice.is_over for choice in self._choices)

    def whole(self) -> Json | list[Json]:
        """Returns a list if several completions were asked for."""
        results = [
            self._selected(choice.last_chunk | {"content": "".join(choice.texts)})
            for choice in self._choices
        ]
        return results if self._count > 1 else results[0]

    def chunks(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            if isinstance(event, Started):
                self._begin(event.prompt_tokens)
            elif isinstance(event, Token) and not self._choices[event.choice].is_over:
                yield from self._take(event)
            elif isinstance(event, Finished) and not self._choices[event.choice].is_over:
                self._cached_tokens += event.usage.cached_tokens
                kind = "limit" if event.reason == "length" else "word" if event.stop else "eos"
                yield self._end(event.choice, kind, event.stop)

    def _begin(self, prompt_tokens: int) -> None:
        self._choices = [_Choice() for _ in range(self._count)]
        self._prompt_tokens, self._cached_tokens = prompt_tokens, 0
        self._started_at = time.perf_counter()
        self._was_cut = False

    def _take(self, token: Token) -> list[Json]:
        choice, body, now = self._choices[token.choice], self._body, time.perf_counter()
        choice.first_token_at = choice.first_token_at or now
        if body.only_caches:
            return []
        choice.tokens += 1
        text = "".join(piece.text for piece in token.pieces if isinstance(piece, Text))
        choice.texts.append(kept := choice.before_outdent(text, body.n_indent or 0))
        chunks = [self._chunk(token.choice, kept)] if kept else []
        is_late = 0 < (body.t_max_predict_ms or 0) < (now - choice.first_token_at) * 1000
        if kept != text or (is_late and choice.has_new_line):
            self._was_cut = True
            chunks.append(self._end(token.choice, "limit"))
        return chunks

    def _chunk(self, index: int, text: str) -> Json:
        return {
            "index": index,
            "content": text,
            "stop": False,
            "tokens_predicted": self._choices[index].tokens,
            "tokens_evaluated": self._prompt_tokens,
        }

    def _end(self, index: int, kind: str, word: str | None = None) -> Json:
        choice, now = self._choices[index], time.perf_counter()
        choice.is_over = True
        first_token_at, total = choice.first_token_at or now, self._prompt_tokens + choice.tokens
        computed = self._prompt_tokens - self._cached_tokens
        choice.last_chunk = self._chunk(index, "") | {
            "stop": True,
            "model": self._model,
            "stop_type": kind,
            "stopping_word": word or "",
            "has_new_line": choice.has_new_line,
            "truncated": kind == "limit" and total >= self._context,
            "tokens_cached": total,  # In llama.cpp, all that the cache holds afterwards.
            "timings": _timings("prompt", computed, first_token_at - self._started_at)
            | _timings("predicted", choice.tokens, now - first_token_at),
        }
        return self._selected(choice.last_chunk)

    def _selected(self, result: Json) -> Json:
        """Applies `response_fields`, in which `timings/prompt_n` names a nested field."""
        if not (wanted := self._body.response_fields):
            return result
        nested = {f"timings/{name}": value for name, value in result["timings"].items()}
        return {name: value for name, value in (result | nested).items() if name in wanted}


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
