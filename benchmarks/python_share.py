"""How much of a 16-row decode step is Python's: python -m benchmarks.python_share"""

import time
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import SMOL, WIDTHS, Figures, alternate, markdown
from llm.backends.cpu.thread_pool import ThreadPool
from llm.backends.device import Device
from llm.frontend.job import Job
from llm.loading import load_model
from llm.settings import EngineSettings

ROWS, PROMPT_TOKENS, STEPS = 16, 230, 128


def measure(width: str) -> Figures:
    model = load_model(EngineSettings(model=SMOL, quantization=WIDTHS[width]), Device(), ROWS)
    core, run_calls, in_c = model.engine.core, ThreadPool.run, [0.0]
    prompts = np.random.default_rng(0).integers(100, 40000, (ROWS, PROMPT_TOKENS), np.int32)
    for row, prompt in enumerate(prompts):
        core.begin(model.build_context(row), Job(prompt=prompt, max_tokens=2 * STEPS), print)
    while core.prompt_tokens < prompts.size:
        core.step()

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        run_calls(*arguments)
        in_c[0] += time.perf_counter() - started

    steps, pythons = [], []
    with mock.patch.object(ThreadPool, "run", timed):
        for _ in range(STEPS):
            core.outbox.clear()
            in_c[0], started = 0, time.perf_counter()
            core.step()
            steps.append(time.perf_counter() - started)
            pythons.append(steps[-1] - in_c[0])
    step, python = 1000 * median(steps), 1000 * median(pythons)
    return {"step": step, "python": python, "share": 100 * python / step}


if __name__ == "__main__":
    results = alternate({width: partial(measure, width) for width in WIDTHS}, rounds=1)
    print(markdown(results, {"step": "Step, ms", "python": "Python, ms", "share": "Python, %"}))
