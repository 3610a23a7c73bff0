"""A choice's bias and penalties, applied to its logits in place."""

import numpy as np

from llm.frontend.job import Job
from llm.step import BANNED_LOGIT, Floats, Tokens


class Penalties:
    def __init__(self, job: Job, vocab_size: int) -> None:
        self._job = job
        self._offsets = np.zeros(vocab_size, np.float32)
        self._offsets[job.logit_bias.tokens] = job.logit_bias.offsets
        self._generated: set[int] = set()
        self._seen: Tokens = np.unique(
            job.prompt if job.repetition_penalty != 1 else job.prompt[:0]
        )
        self._count = 0

    @staticmethod
    def is_needed(job: Job) -> bool:
        penalized = job.presence_penalty or job.frequency_penalty or job.repetition_penalty != 1
        return bool(job.logit_bias or penalized or job.min_tokens)

    def apply(self, logits: Floats) -> None:
        job = self._job
        if job.repetition_penalty != 1:
            seen, penalty = logits[self._seen], job.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        logits += self._offsets
        if self._count < job.min_tokens:
            logits[list(job.end_tokens)] = BANNED_LOGIT

    def observe(self, token: int) -> None:
        job = self._job
        self._count += 1
        self._offsets[token] -= job.frequency_penalty
        if token not in self._generated:
            self._generated.add(token)
            self._offsets[token] -= job.presence_penalty
            if job.repetition_penalty != 1:
                self._seen = np.append(self._seen, token)
