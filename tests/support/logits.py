"""Logits for a fixed text, from our back ends and from transformers."""

import random
from itertools import pairwise

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from llm.backends.device import Device
from llm.check.stepper import Stepper
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.kernels import using_build

TENSOR_BACKENDS = ("torch", "transformers", "hpu", "cuda")
QUANTIZATIONS = {16: "none", 8: "int8", 4: "int4"}


def open_runner(folder, build, length, bits=16, slots=1, **settings):
    """`build` is a build of the C kernels, a dtype for the torch back end, or a back end's name."""
    if isinstance(build, torch.dtype):
        settings |= {"backend": "torch", "dtype": str(build).removeprefix("torch.")}
    elif build in TENSOR_BACKENDS:
        settings |= {"backend": build, "dtype": "float32"}
    else:
        settings |= {"backend": "cpu", "quantization": QUANTIZATIONS[bits]}
    sizes = {"max_model_len": length, "max_num_batched_tokens": length, "threads": 2}
    defaults = {"device": "cpu", "enforce_eager": True} | sizes
    settings = EngineSettings(model=str(folder), **defaults | settings)
    with using_build(build if settings.backend == "cpu" else None):
        return RunnerLoader(settings, Device()).load(slots)


def scattered_stepper(runner):
    """Its cache hands out pages in a random order."""
    stepper = Stepper(runner)
    pool = stepper._cache.pool
    pool._empty = random.Random(0).sample(range(pool.size), pool.size)
    pool._first_untouched = pool.size
    return stepper


def our_logits(folder, build, tokens, ends, bits=16, **settings):
    """The logits after each of `ends` tokens, computed chunk by chunk in scattered pages."""
    stepper = scattered_stepper(open_runner(folder, build, len(tokens), bits, **settings))
    stepper.begin(0, np.array(tokens, np.int32))
    return np.concatenate([stepper.step(stepper.chunk(0, b - a)) for a, b in pairwise([0, *ends])])


@torch.no_grad()
def transformers_logits(folder, dtype, tokens, ends, attention="eager"):
    is_wrapper = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    model = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
    )
    output = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(ends) - 1, use_cache=False)
    return output.logits[0].float().numpy()


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
