"""Logprobs, from the model's logits as they are before any bias, penalty or filter."""

import numpy as np

from llm.frontend.events import Candidate, Logprobs
from llm.frontend.text.vocabulary import Vocabulary
from llm.step import Floats

FLOOR = -9999.0


def read_logprobs(
    logits: Floats, token: int, count: int, vocabulary: Vocabulary, is_end: bool = False
) -> Logprobs:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum()))

    def candidate(token: int, rank: int) -> Candidate:
        logprob = max(FLOOR, float(shifted[token]) - log_total)
        return Candidate(token, vocabulary.token_bytes(token), logprob, rank)

    likeliest = []
    if count:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        likeliest = contenders[np.argsort(-logits[contenders], kind="stable")][:count].tolist()
    return Logprobs(
        candidate(token, 1 + int(np.count_nonzero(logits > logits[token]))),
        tuple(candidate(each, rank) for rank, each in enumerate(likeliest, 1)),
        is_end,
    )
