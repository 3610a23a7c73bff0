"""Turns a request for embeddings or scores into jobs, or refuses it before it takes a slot."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from llm.errors import RequestError
from llm.frontend.abandonment import stop_if_abandoned
from llm.frontend.job import Job
from llm.frontend.pooled_output import PooledOutput
from llm.frontend.request import Pair, Pooling, RawPrompt, Request
from llm.frontend.text.input_template import InputTemplate
from llm.frontend.text.pieces import UnbrokenTextError
from llm.frontend.text.vocabulary import Vocabulary
from llm.weights.pooling_config import PoolingConfig

# A long text is tokenized only as far as it can be used. The first try takes this many characters
# for each token that fits.
_CHARACTERS_A_TOKEN = 8
# Cutting a text may change this many of the tokens before the cut.
_UNSETTLED_TOKENS = 128


_Tokenize = Callable[[str, str], list[int]]  # From a prefix and a text.


class _Input(NamedTuple):
    tokens: list[int]
    second_start: int | None = None


class PoolingJobs:
    def __init__(
        self,
        config: PoolingConfig,
        vocabulary: Vocabulary,
        *,
        max_model_len: int,
        output_width: int,
        has_token_types: bool,
    ) -> None:
        self.task = config.task
        self._width = min(config.dimensions or output_width, output_width)
        self._config = config
        self._vocabulary = vocabulary
        self._max_model_len = max_model_len
        self._output_width = output_width
        self._has_token_types = has_token_types
        self._template = InputTemplate.of(vocabulary.tokenizer, is_pair=config.task == "score")
        # The tokens that part a pair's texts, each with its spelling as plain text.
        self._spellings = {
            token: vocabulary.encode(text[:1]) + vocabulary.encode(text[1:])
            for text, token in vocabulary.special_tokens.items()
            if token in self._template.tokens
        }

    def __str__(self) -> str:
        config = self._config
        if config.task == "score":
            return f"scores pairs, as {'sigmoids' if config.has_activation else 'logits'}"
        length = ", normalized" if config.has_activation else ""
        return f"embeds in {self._width} dimensions, with {config.mode} pooling{length}"

    def prepare(self, request: Request, pooling: Pooling) -> list[Job]:
        """Makes a job for each prompt. It is slow, so call it on a worker thread."""
        output, limit = self._output(pooling), self._limit(pooling)
        tokenize = lru_cache(2)(partial(self._tokenize, limit=limit))  # Pairs repeat a query.
        jobs = []
        for index, prompt in enumerate(request.prompts):
            stop_if_abandoned()
            assert isinstance(prompt, RawPrompt)
            cut = None if pooling.truncate_to is None else limit
            try:
                if isinstance(prompt, Pair):
                    tokens, second_start = self._pair(prompt, tokenize, cut, pooling)
                else:
                    tokens, second_start = self._single(prompt, tokenize, cut)
            except UnbrokenTextError as error:
                raise error.refusal(prompt.param) from None
            self._check(tokens, index, prompt.param)
            jobs.append(
                Job(
                    prompt=np.array(tokens, np.int32),
                    max_tokens=0,
                    cache_scope=request.cache_scope,
                    tenant=request.tenant,
                    priority=request.priority,
                    pooled_output=output,
                    second_start=second_start if self._has_token_types else None,
                )
            )
        return jobs

    def _output(self, pooling: Pooling) -> PooledOutput:
        if (width := pooling.dimensions or self._width) > self._output_width:
            message = f"dimensions can be at most {self._output_width} with this model."
            raise RequestError(message, "dimensions")
        asked = pooling.has_activation
        if not (self._config.has_activation if asked is None else asked):
            return PooledOutput(width=width, activation="none")
        return PooledOutput(
            width=width, activation="unit_length" if self.task == "embed" else "sigmoid"
        )

    def _limit(self, pooling: Pooling) -> int:
        """The most tokens that an input may have."""
        if pooling.truncate_to in (None, Pooling.WHOLE_CONTEXT):
            return self._max_model_len
        fewest = len(self._template.tokens) + 1
        if not fewest <= pooling.truncate_to <= self._max_model_len:
            raise RequestError(
                f"With this model, truncate_prompt_tokens must be from {fewest} to "
                f"{self._max_model_len}, or {Pooling.WHOLE_CONTEXT} for the most.",
                "truncate_prompt_tokens",
            )
        return pooling.truncate_to

    def _single(self, prompt: RawPrompt, tokenize: _Tokenize, cut: int | None) -> _Input:
        opening, _, closing = self._template.parts
        if isinstance(prompt.content, str):
            tokens = tokenize(self._config.prefix, prompt.content)
            if prompt.add_special_tokens:
                tokens = opening + tokens + closing
        else:
            tokens = list(prompt.content)
        if cut is None or len(tokens) <= cut:
            return _Input(tokens)
        # A model may pool its closing token, so that stays.
        ending = closing if closing and tokens[-len(closing) :] == closing else []
        return _Input(tokens[: cut - len(ending)] + ending)

    def _pair(self, pair: Pair, tokenize: _Tokenize, cut: int | None, pooling: Pooling) -> _Input:
        assert isinstance(pair.content, str)
        query = self._as_text(tokenize(self._config.prefix, pair.query))
        document = self._as_text(tokenize("", pair.content))[: pooling.document_tokens]
        if cut is not None:
            room = max(0, cut - len(self._template.tokens))
            kept = _kept_of_first(len(query), len(document), room)
            query, document = query[:kept], document[: room - kept]
        opening, middle, closing = self._template.parts
        second_start = self._template.second_start(len(query))
        return _Input(opening + query + middle + document + closing, second_start)

    def _as_text(self, tokens: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(tokens):
            return tokens
        return list(chain.from_iterable(self._spellings.get(token, [token]) for token in tokens))

    def _tokenize(self, prefix: str, text: str, limit: int) -> list[int]:
        """Returns a text's tokens. Of a long text it gives only the first, but over `limit`."""
        enough = limit + _UNSETTLED_TOKENS
        end = enough * _CHARACTERS_A_TOKEN
        while True:
            start = prefix + text[:end]
            tokens = self._vocabulary.pieces.encode(
                start.lower() if self._config.lowers_case else start
            )
            if end >= len(text) or len(tokens) > enough:
                return tokens[:enough].tolist()
            end *= 4

    def _check(self, tokens: list[int], index: int, param: str) -> None:
        if not tokens:
            raise RequestError(f"The input at index {index} is empty.", param)
        if len(tokens) > self._max_model_len:
            raise RequestError(
                f"This model's maximum context length is {self._max_model_len} tokens, and the "
                f"input at index {index} has more. Shorten it, or have it cut with "
                f"truncate_prompt_tokens: {Pooling.WHOLE_CONTEXT}.",
                param,
                "context_length_exceeded",
            )
        self._vocabulary.check(tokens, param)


def _kept_of_first(first: int, second: int, room: int) -> int:
    """How many tokens the first of two texts keeps. The longer one is cut first."""
    half = room // 2 if first <= second else room - room // 2
    return min(first, max(half, room - second))
