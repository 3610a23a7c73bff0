"""A request made ready for the engine: tokenized, checked, and with every default filled in."""

import secrets
from dataclasses import dataclass

import numpy as np

from llm.engine.rows import LogitBias, Tokens
from llm.errors import RequestError
from llm.models.generation import GenerationDefaults
from llm.request import Request
from llm.text.prompt import PromptEncoder

# Below this, dividing by the temperature loses the logits' precision.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class Job:
    prompt: Tokens
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    top_k: int
    min_p: float
    seed: int
    logit_bias: LogitBias | None
    stop: tuple[str, ...]
    end_tokens: frozenset[int]


@dataclass(frozen=True)
class JobFactory:
    encoder: PromptEncoder
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int

    def prepare(self, request: Request) -> Job:
        """Raises `RequestError` for everything that can be refused. Slow: use a worker thread."""
        asked, defaults = request.sampling, self.defaults
        logit_bias = self._logit_bias(asked.logit_bias)
        prompt = self._prompt(request)
        room = self.max_model_len - len(prompt)
        temperature = defaults.temperature if asked.temperature is None else asked.temperature
        top_p = defaults.top_p if asked.top_p is None else asked.top_p
        top_k = defaults.top_k if asked.top_k is None else asked.top_k
        greedy = temperature < _GREEDY_BELOW or top_p == 0 or top_k == 1
        return Job(
            prompt=prompt,
            max_tokens=min(request.max_tokens or room, room),
            temperature=0 if greedy else temperature,
            top_p=top_p,
            top_k=top_k if 0 < top_k < self.vocab_size else self.vocab_size,
            min_p=defaults.min_p if asked.min_p is None else asked.min_p,
            seed=secrets.randbits(64) if asked.seed is None else asked.seed,
            logit_bias=logit_bias,
            stop=request.stop,
            end_tokens=frozenset() if request.ignore_eos else defaults.end_tokens,
        )

    def _prompt(self, request: Request) -> Tokens:
        if (fewest := self.encoder.fewest_tokens(request)) >= self.max_model_len:
            raise self._too_long(f"at least {fewest}")
        prompt = np.array(self.encoder.encode(request), dtype=np.int32)
        if len(prompt) >= self.max_model_len:
            raise self._too_long(str(len(prompt)))
        if (highest := int(prompt.max())) >= self.vocab_size:
            token = self.encoder.tokenizer.id_to_token(highest)
            raise RequestError(f"The model has no embedding for the token {token}.", "messages")
        return prompt

    def _too_long(self, count: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, including the "
            f"reply. However, your messages resulted in {count} tokens.",
            "messages",
            "context_length_exceeded",
        )

    def _logit_bias(self, bias: dict[int, float]) -> LogitBias | None:
        for token in bias:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"logit_bias names token {token}; ids run from 0 to {self.vocab_size - 1}.",
                    "logit_bias",
                )
        if not bias:
            return None
        return LogitBias(np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32))
