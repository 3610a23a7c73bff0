"""The host's CPU time for a 256-row decode step on `cuda`: python -m benchmarks.card_step

It needs no card. The real engine and back end run, on a device whose graphs do nothing.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Lets `cuda` load on a CPU. No kernel ever runs.

import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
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
from llm.ranks.pickling import packed_plans, packed_result
from llm.runner.graphs.policy import GraphKind
from llm.settings import EngineSettings
from llm.step import Chunk

ROWS, PROMPT_TOKENS, STEPS, ROUNDS = 256, 1000, 64, 5

_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_PENALIZED = _SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
REQUESTS: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "`top_p` and penalties": _PENALIZED,
    "`top_p`, penalties and 5 logprobs": _PENALIZED | {"logprobs": 5},
    "`top_p`, penalties and 20 logprobs": _PENALIZED | {"logprobs": 20},
}


class InstantCard(Device):
    """Its copies are real, but stay on the host. It gives back random tokens."""

    graphs: GraphKind = "shared"

    def __init__(self) -> None:
        self._tokens = torch.randint(1000, 30000, (2 * ROWS, 32, 2)).float()
        self._rows = 0

    def stage(self, target: Tensor, values: NDArray[Any]) -> Tensor:
        if values.dtype == np.float32 and len(values) == len(SampleRows._fields):
            self._rows = np.count_nonzero(SampleRows(*values).given == NOT_GIVEN)
        return super().stage(target, values)

    def record(self, run: Callable[[], None]) -> Recording:
        return Recording(lambda: None, nbytes=0)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        if values.ndim < 3:
            return super().download(values)
        copied = self._tokens[: len(values), : values.shape[1]].clone()
        copied[self._rows :] = 0
        return lambda: copied


def measure(model: Model, fields: dict[str, Any]) -> Figures:
    core, seconds = model.engine.core, defaultdict[str, list[float]](list)
    prompts = np.random.default_rng().integers(1000, 30000, (ROWS, PROMPT_TOKENS), np.int32)
    for slot, prompt in enumerate(prompts):
        core.begin(model.build_context(slot), Job(prompt=prompt, max_tokens=1000, **fields), print)
    while not all(each.context.sequence.generated for each in core.members.values()):
        core.step()
    untimed = core.runner.step

    def timed(*plans: Any) -> Any:
        started = time.thread_time()
        result = untimed(*plans)
        ended = time.thread_time()
        pickle.loads(pickle.dumps((packed_plans(*plans), packed_result(result))))
        seconds["runner"].append(ended - started)
        seconds["pickling"].append(time.thread_time() - ended)
        return result

    vars(core.runner)["step"] = timed
    for _ in range(STEPS):
        core.outbox.clear()
        started = time.thread_time()
        core.step()
        whole = time.thread_time() - started
        seconds["engine"].append(whole - seconds["runner"][-1] - seconds["pickling"][-1])
    del vars(core.runner)["step"]
    assert len(seconds["runner"]) == STEPS
    assert len(core.outbox) == ROWS
    for slot in range(ROWS):
        core.end(slot)
    return {part: 1000 * median(each) for part, each in seconds.items()}


def main() -> None:
    settings = EngineSettings(
        model=SMOL,
        backend="cuda",
        device="cpu",
        dtype="float32",
        threads=1,
        max_model_len=2048,
        kv_cache_memory_bytes=16 << 30,  # No page is ever written, so none takes memory.
    )
    model = load_model(settings, InstantCard(), ROWS)
    # Prompts are paced by the time of a decode step, so a slow one lets them in at full speed.
    model.engine.core.scheduler.pacer.observe([Chunk(0, 0, 1, 1, is_prompt=False)], seconds=1)
    contenders = {name: partial(measure, model, fields) for name, fields in REQUESTS.items()}
    columns = {"runner": "Runner, ms", "pickling": "Pickling, ms", "engine": "Engine, ms"}
    print(markdown(alternate(contenders, ROUNDS), columns))


if __name__ == "__main__":
    main()
