"""A choice's bias and penalties, applied on the host to its logits in place."""

import numpy as np

from llm.frontend.job import Job
from llm.step import BANNED_LOGIT, Floats, PenaltySettings


def penalty_settings(job: Job) -> PenaltySettings | None:
    """None if the job leaves the logits as they are."""
    repeats = job.repetition_penalty != 1
    is_penalized = job.presence_penalty or job.frequency_penalty or repeats
    if not (job.logit_bias or is_penalized or job.min_tokens):
        return None
    return PenaltySettings(
        repetition=job.repetition_penalty,
        presence=job.presence_penalty,
        frequency=job.frequency_penalty,
        prompt=job.prompt if repeats else job.prompt[:0],
        biased_tokens=job.logit_bias.tokens,
        biases=job.logit_bias.offsets,
        min_tokens=job.min_tokens,
        end_tokens=list(job.end_tokens),
    )


class Penalties:
    """The `cpu` back end's form of the op `adjust_logits`, which touches few of the tokens."""

    def __init__(self, settings: PenaltySettings, vocab_size: int) -> None:
        self._settings = settings
        self._offsets = np.zeros(vocab_size, np.float32)
        self._offsets[settings.biased_tokens] = settings.biases
        self._generated: set[int] = set()
        self._seen = np.unique(settings.prompt)
        self._count = 0

    def apply(self, logits: Floats) -> None:
        settings = self._settings
        if (penalty := settings.repetition) != 1:
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        logits += self._offsets
        if self._count < settings.min_tokens:
            logits[settings.end_tokens] = BANNED_LOGIT

    def observe(self, token: int) -> None:
        settings = self._settings
        self._count += 1
        self._offsets[token] -= settings.frequency
        if token not in self._generated:
            self._generated.add(token)
            self._offsets[token] -= settings.presence
            if settings.repetition != 1:
                self._seen = np.append(self._seen, token)
