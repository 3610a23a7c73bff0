"""Picks the back end for a model and its settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from llm.backends.base import Backend
from llm.backends.cpu.backend import CpuBackend
from llm.backends.cpu.library import load_kernels
from llm.backends.reference.backend import TorchBackend
from llm.errors import LoadError
from llm.hardware import usable_threads
from llm.models.checkpoint import Checkpoint
from llm.models.families import describe, is_native
from llm.settings import EngineSettings

WEIGHT_BITS = {"none": 16, "int8": 8, "int4": 4}
_DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}


def choose_backend(
    settings: EngineSettings, config: Any, context: int
) -> Callable[[Checkpoint], Backend[Any]]:
    """Refuses what it can before the weights are fetched."""
    if settings.device not in ("auto", "cpu"):
        raise LoadError(f"there is no back end for the device '{settings.device}'; use cpu")
    name: str = settings.backend
    if name == "auto":
        name = "cpu" if is_native(config) else "transformers"
    threads, dtype = settings.threads or usable_threads(), _DTYPES[settings.dtype]
    if name == "cpu":
        if dtype == torch.float32:
            raise LoadError(
                "the cpu back end has no float32; --backend torch has, without quantization"
            )
        kernels = load_kernels(settings.instruction_set)
        spec, bits = describe(config, context), WEIGHT_BITS[settings.quantization]
        return partial(CpuBackend, spec=spec, kernels=kernels, threads=threads, bits=bits)
    if settings.instruction_set or settings.quantization != "none":
        flag = "instruction-set" if settings.instruction_set else "quantization"
        reason = f"{config.model_type} models run on" if settings.backend == "auto" else "you chose"
        raise LoadError(f"{flag} applies to the cpu back end only, and {reason} the {name} one")
    if name == "torch":
        spec = describe(config, context)
        return partial(TorchBackend, spec=spec, dtype=dtype or torch.bfloat16, threads=threads)
    from llm.backends.transformers_classes import TransformersBackend  # Takes seconds.

    return partial(TransformersBackend, config=config, dtype=dtype, threads=threads)
