"""Logprobs, from the model's logits as they are before any bias, penalty or filter."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from llm.frontend.events import Candidate, Logprobs
from llm.frontend.text.vocabulary import Vocabulary
from llm.step import Floats

FLOOR = -9999.0


class ScoreRequest(NamedTuple):
    """Asks for a token's logprob and rank in a row of logits, and for the row's top k."""

    logits: Floats
    token: int
    top_count: int


class Scores(NamedTuple):
    """A token's logprob is its logit, less `largest`, less `log_total`."""

    largest: float
    log_total: float  # NaN if a logit is NaN, or the largest is not finite.
    rank: int
    likeliest: list[int]  # Of equal logits, the lower id comes first.


Scorer = Callable[[list[ScoreRequest]], list[Scores]]


@runtime_checkable
class HasScoreKernel(Protocol):
    """A back end with a faster version of `score_rows`."""

    def score_rows(self, requests: list[ScoreRequest]) -> list[Scores]: ...


def score_rows(requests: list[ScoreRequest]) -> list[Scores]:
    """The op's definition: the oracle in tests, and the fallback for other back ends."""
    return [_score_row(request) for request in requests]


def scorer_for(backend: object) -> Scorer:
    return backend.score_rows if isinstance(backend, HasScoreKernel) else score_rows


def to_logprobs(
    request: ScoreRequest, scores: Scores, vocabulary: Vocabulary, is_end: bool = False
) -> Logprobs:
    def candidate(token: int, rank: int) -> Candidate:
        # With the floor first, it also replaces a NaN.
        logprob = max(FLOOR, request.logits.item(token) - scores.largest - scores.log_total)
        return Candidate(token, vocabulary.token_bytes(token), logprob, rank)

    likeliest = tuple(candidate(token, rank) for rank, token in enumerate(scores.likeliest, 1))
    return Logprobs(candidate(request.token, scores.rank), likeliest, is_end)


def _score_row(request: ScoreRequest) -> Scores:
    logits, token, count = request
    largest = logits.max()
    likeliest = []
    if count:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        likeliest = contenders[np.argsort(-logits[contenders], kind="stable")][:count].tolist()
    return Scores(
        largest=float(largest),
        log_total=float(np.log(np.exp(logits - largest).sum())),
        rank=1 + int(np.count_nonzero(logits > logits[token])),
        likeliest=likeliest,
    )
