"""One choice of a request, ready for the engine: tokenized, checked, with every default filled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from llm.frontend.events import Echo, Event, Finished, Usage
from llm.frontend.grammar.compiler import Grammar
from llm.frontend.pooled_output import PooledOutput
from llm.frontend.syntax.formats import ReplySyntax
from llm.media import Media
from llm.step import Adapter, Tokens


class LogitBias:
    """Holds a bias as arrays, which the engine's thread copies quickly even for every token."""

    def __init__(self, offsets: Mapping[int, float]) -> None:
        self.tokens = np.fromiter(offsets, np.int32)
        self.offsets = np.fromiter(offsets.values(), np.float32)

    def __len__(self) -> int:
        return len(self.tokens)


_NO_BIAS = LogitBias({})


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    prompt: Tokens
    max_tokens: int
    media: Media | None = None
    choice: int = 0  # Its index among all the request's choices.
    sibling: int = 0  # Its index among the choices for its prompt.
    min_tokens: int = 0
    adapter: Adapter | None = None
    cache_scope: str = ""
    tenant: str = ""
    priority: int = 0

    temperature: float = 0  # 0 is greedy.
    top_p: float = 1
    top_k: int = 2**31 - 1
    min_p: float = 0
    seed: int = 0
    logit_bias: LogitBias = _NO_BIAS
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1

    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    shows_special_tokens: bool = False
    continues_text: bool = False  # The reply continues the prompt, so its first space is kept.
    syntax: ReplySyntax = field(default_factory=ReplySyntax)
    grammar: Grammar | None = None
    reasoning_budget: int | None = None

    echo: str | None = None  # The prompt's text, if it is to be sent back.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    pooled_output: PooledOutput | None = None  # It ends with the prompt's embedding or score.
    second_start: int | None = None  # Where the tokens of type 1 start.

    @property
    def needs_model(self) -> bool:
        return self.max_tokens > 0 or self.prompt_logprobs is not None or bool(self.pooled_output)

    def as_choices(self, prompt_index: int, n: int) -> list["Job"]:
        return [replace(self, choice=prompt_index * n + each, sibling=each) for each in range(n)]

    def usage(self, cached: int = 0, generated: int = 0, reasoning: int = 0) -> Usage:
        if self.sibling:
            return Usage(completion_tokens=generated, reasoning_tokens=reasoning)
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=cached,
            completion_tokens=generated,
            reasoning_tokens=reasoning,
        )

    def events_without_model(self) -> list[Event]:
        echo = Echo(choice=self.choice, text=self.echo or "", packed_tokens=self.prompt.tobytes())
        return [echo, Finished(self.choice, "length", self.usage(), prompt_length=len(self.prompt))]
