"""`hotslot serve` with a runner that answers at once."""

import asyncio
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from typing import Any
from unittest import mock

import numpy as np

from app import cli
from benchmarks.harness import SMOL
from llm.engine.core import EngineCore
from llm.runner.executor import Executor
from llm.step import SamplePlan, ScoreColumns, StepPlan, StepResult
from llm.weights.checkpoint import Checkpoint


def whole_tokens() -> list[int]:
    """Returns the vocabulary in a random order, less the tokens that release no text alone."""
    tokenizer = Checkpoint(SMOL).tokenizer().backend_tokenizer
    tokens = np.random.default_rng(0).permutation(tokenizer.get_vocab_size()).tolist()
    return [each for each in tokens if (text := tokenizer.decode([each])) and "\ufffd" not in text]


class InstantRunner:
    """An `Executor` that computes nothing, and runs ahead as a card does.

    It has the real runner's slots and cache layout.
    """

    def __init__(self, real: Executor) -> None:
        self._real = real
        self._tokens = cycle(whole_tokens())
        self.traits = replace(real.traits, runs_ahead=True, stops_early=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def step(
        self, plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
    ) -> StepResult:
        samples, counts = sampling.samples if sampling else (), self.slots.top_logprobs.tolist()
        tokens = list(islice(self._tokens, len(samples)))
        slots = [each.slot for each in samples if counts[each.slot] >= 0]
        if not slots:
            return StepResult(tokens)
        listed: list[int] = []
        for request, token in zip(samples, tokens, strict=True):
            if (count := counts[request.slot]) >= 0:
                listed += [token, *islice(self._tokens, count)]
        logprobs = ScoreColumns(
            tokens=np.array(listed),
            logprobs=np.array(listed) / -7919,
            ranks=np.ones(len(slots), np.int32),
            lengths=1 + self.slots.top_logprobs[slots],
        )
        return StepResult(tokens, logprobs=logprobs, logprob_slots=slots)


class StepByStep:
    """Stands in for the event throttle, so that no write can carry two steps' events.

    The engine may work on the next step while the event loop writes this one.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_written = threading.Semaphore()

    def post(self, deliver: Callable[[], None], is_urgent: bool) -> None:
        self._is_written.acquire()
        self._loop.call_soon_threadsafe(self._deliver, deliver)

    def _deliver(self, deliver: Callable[[], None]) -> None:
        deliver()
        self._loop.call_soon(self._is_written.release)  # The streams that it woke run first.


def main() -> None:
    def core(runner: Executor, *rest: Any) -> EngineCore:
        return EngineCore(InstantRunner(runner), *rest)

    mock.patch("llm.loading.EngineCore", core).start()
    if sys.argv.pop(1) == "step-by-step":
        mock.patch("pool.local_model.EventThrottle", StepByStep).start()
    cli.main()


if __name__ == "__main__":
    main()
