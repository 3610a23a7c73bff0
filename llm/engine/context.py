"""The execution context: all that one request needs for itself. Built once, then reused."""

import hashlib

from tokenizers import Tokenizer

from llm.engine.rows import Rows
from llm.engine.sequence import Sequence
from llm.events import Event, Finished, FinishReason, Text, Usage
from llm.job import Job
from llm.text.detokenizer import Detokenizer
from llm.text.stop import StopMatcher


def random_draw(seed: int, choice: int, position: int) -> float:
    """Uniform in [0, 1). It has no state, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class ExecutionContext:
    """Any thread may build one; only the engine's thread calls its methods."""

    def __init__(self, rows: Rows, row: int, tokenizer: Tokenizer) -> None:
        self.row = row
        self.sequence = Sequence(rows, row)
        self._rows = rows
        self._draws = rows.sampling["draw"]
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher()
        self._job: Job | None = None

    def begin(self, job: Job) -> None:
        self._job = job
        self.sequence.reset(job.prompt)
        self._stops.reset(job.stop)
        self._rows.sampling[self.row] = (job.temperature, job.top_p, job.min_p, job.top_k, 0)
        self._rows.logit_bias[self.row] = job.logit_bias
        self._rows.abandoned[self.row] = False
        self._draw_next(job)

    def clear(self) -> None:
        self._job = None
        self._rows.logit_bias[self.row] = None
        self._detokenizer.reset()
        self._stops.reset(())

    def accept(self, token: int) -> list[Event]:
        job, sequence = self._job, self.sequence
        assert job is not None
        sequence.append(token)
        is_end = token in job.end_tokens
        text = "" if is_end else self._stops.feed(self._detokenizer.feed(token))
        if not self._stops.stopped:
            if not is_end and sequence.generated < job.max_tokens:
                self._draw_next(job)
                return [Text(text)]
            text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        reason: FinishReason = "stop" if is_end or self._stops.stopped else "length"
        usage = Usage(sequence.prompt_length, sequence.cached_tokens or 0, sequence.generated)
        return [Text(text), Finished(reason, usage)]

    def _draw_next(self, job: Job) -> None:
        if job.temperature:
            self._draws[self.row] = random_draw(job.seed, 0, self.sequence.length)
