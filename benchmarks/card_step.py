"""The host's CPU time for a 256-row decode step on `cuda`: python -m benchmarks.card_step

It needs no card. The real engine and back end run, on a device whose graphs do nothing.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Lets `cuda` load on a CPU. No kernel ever runs.

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.harness import SMOL, Figures, alternate, markdown
from llm.backends.device import Device, Recording
from llm.frontend.job import Job
from llm.loading import Model, load_model
from llm.ops.sampling import NOT_GIVEN, SampleRows
from llm.ranks.pickling import packed_plans
from llm.ranks.serve import Reply
from llm.runner.executor import Executor
from llm.runner.graphs.policy import GraphKind
from llm.settings import EngineSettings
from llm.step import Chunk, StepResult
from pool.process import prepare_process

ROWS, PROMPT_TOKENS, STEPS, ROUNDS = 256, 1000, 64, 5
PARTS = {"runner": "Runner, ms", "messages": "Messages, ms", "engine": "Engine, ms"}

_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_PENALIZED = _SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
REQUESTS: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "`top_p` and penalties": _PENALIZED,
    "`top_p`, penalties and 5 logprobs": _PENALIZED | {"logprobs": 5},
    "`top_p`, penalties and 20 logprobs": _PENALIZED | {"logprobs": 20},
}


class Stopwatch:
    """Sums the thread's CPU time by part. An inner part's time does not count for the outer one."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self._part, self._since = "", 0.0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        outer = self._switch_to(part)
        yield
        self._switch_to(outer)

    def _switch_to(self, part: str) -> str:
        previous, now = self._part, time.thread_time()
        self.seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous


class InstantCard(Device):
    """Its copies to the card are real, but stay on the host. It gives back random tokens."""

    graphs: GraphKind = "shared"

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch
        self._random = np.random.default_rng(0)
        self._rows = np.empty(0)

    def stage(self, target: Tensor, values: NDArray[Any]) -> Tensor:
        if values.dtype == np.float32 and len(values) == len(SampleRows._fields):
            self._rows = values
        return super().stage(target, values)

    def record(self, run: Callable[[], None]) -> Recording:
        return Recording(lambda: None, nbytes=0)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        if values.ndim < 3:
            return super().download(values)
        with self._watch.timing("card"):
            output = self._random.integers(1000, 30000, values.shape).astype(np.float32)
            output[SampleRows(*self._rows).given[: len(output)] != NOT_GIVEN] = 0
            copied = torch.from_numpy(output)
        return lambda: copied


def step_by_messages(
    runner: Executor, watch: Stopwatch, pipe: tuple[Connection, Connection], *plans: Any
) -> StepResult:
    """Sends what a rank's process is sent and answers, but through a socket to this thread."""
    with watch.timing("messages"):
        pipe[0].send_bytes(pickle.dumps(packed_plans(*plans), pickle.HIGHEST_PROTOCOL))
        received = pipe[1].recv()
        with watch.timing("runner"):
            result, stats = type(runner).step(runner, *received), runner.stats()
        pipe[1].send_bytes(pickle.dumps(Reply((result, stats))))
        del received, result  # Freeing them is a part of this cost.
        answer: StepResult = pipe[0].recv().result[0]
    return answer


def measure(model: Model, watch: Stopwatch, fields: dict[str, Any]) -> Figures:
    """Gives means, since a median would hide the steps that fill pages or collect garbage."""
    core = model.engine.core
    prompts = np.random.default_rng().integers(1000, 30000, (ROWS, PROMPT_TOKENS), np.int32)
    for slot, prompt in enumerate(prompts):
        core.begin(model.build_context(slot), Job(prompt=prompt, max_tokens=1000, **fields), print)
    while not all(each.context.sequence.generated for each in core.members.values()):
        core.step()
        core.outbox.clear()
    vars(core.runner)["step"] = partial(step_by_messages, core.runner, watch, Pipe())
    watch.seconds.clear()
    for _ in range(STEPS):
        with watch.timing("engine"):
            core.step()
            assert len(core.outbox) == ROWS
            core.outbox.clear()
    del vars(core.runner)["step"]
    figures = {part: 1000 * watch.seconds[part] / STEPS for part in PARTS}
    assert len(core.members) == ROWS
    for slot in range(ROWS):
        core.end(slot)
    return figures | {"all": sum(figures.values())}


def main() -> None:
    prepare_process()  # The garbage collector then works as it does in a server.
    settings = EngineSettings(
        model=SMOL,
        backend="cuda",
        device="cpu",
        dtype="float32",
        threads=1,
        max_model_len=2048,
        kv_cache_memory_bytes=16 << 30,  # No page is ever written, so none takes memory.
    )
    watch = Stopwatch()
    model = load_model(settings, InstantCard(watch), ROWS)
    # Prompts are paced by the time of a decode step, so a slow one lets them in at full speed.
    model.engine.core.scheduler.pacer.observe([Chunk(0, 0, 1, 1, is_prompt=False)], seconds=1)
    contenders = {name: partial(measure, model, watch, each) for name, each in REQUESTS.items()}
    print(markdown(alternate(contenders, ROUNDS), PARTS | {"all": "In all, ms"}))


if __name__ == "__main__":
    main()
