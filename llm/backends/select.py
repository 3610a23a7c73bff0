"""Picks the back end for a model, a device and the settings."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from llm.backends.cpu.backend import CpuBackend
from llm.backends.cpu.library import load_kernels
from llm.backends.device import Device
from llm.backends.hpu.backend import StaticBackend
from llm.backends.reference.backend import TorchBackend
from llm.errors import LoadError
from llm.hardware import usable_threads
from llm.models.families import describe, is_native
from llm.runner.backend import Backend
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint

WEIGHT_BITS = {"none": 16, "int8": 8, "int4": 4}
_DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}


def choose_backend(
    settings: EngineSettings, device: Device, config: Any, context: int
) -> Callable[[Checkpoint], Backend[Any]]:
    """Refuses what it can before the weights are fetched."""
    name: str = settings.backend
    if name == "auto":
        name = device.kind if is_native(config) else "transformers"
    _refuse_what_it_lacks(name, settings, device, config)
    threads, dtype = settings.threads or usable_threads(), _DTYPES[settings.dtype]
    torch.set_num_threads(threads)
    if name == "transformers":
        from llm.backends.transformers_classes import TransformersBackend  # Takes seconds.

        return partial(TransformersBackend, config=config, device=device, dtype=dtype)
    spec, dtype = describe(config, context), dtype or torch.bfloat16
    if name == "cpu":
        kernels, bits = load_kernels(settings.instruction_set), WEIGHT_BITS[settings.quantization]
        return partial(CpuBackend, spec=spec, kernels=kernels, threads=threads, bits=bits)
    if name == "cuda":
        from llm.backends.cuda.backend import CudaBackend  # Needs Triton.

        most = settings.max_num_batched_tokens
        return partial(CudaBackend, spec=spec, device=device, dtype=dtype, max_step_tokens=most)
    kind = StaticBackend if name == "hpu" else TorchBackend
    return partial(kind, spec=spec, device=device, dtype=dtype)


def _refuse_what_it_lacks(name: str, settings: EngineSettings, device: Device, config: Any) -> None:
    graphs = "separate" if name == "cpu" else device.graphs if name == device.kind else "none"
    for setting, applies, holder in (
        ("quantization", name == "cpu", "the cpu back end"),
        ("instruction_set", name == "cpu", "the cpu back end"),
        ("max_graph_capture_tokens", graphs != "none", "a back end with graphs on its device"),
        ("graph_memory_bytes", graphs in ("separate", "shared"), "graphs that hold memory"),
    ):
        if getattr(settings, setting) in (None, "none"):
            continue
        flag = setting.replace("_", "-")
        if not applies:
            chooser = (
                f"{config.model_type} models get" if settings.backend == "auto" else "you chose"
            )
            raise LoadError(
                f"{flag} applies to {holder} only, and {chooser} the {name} back end on the "
                f"device {device.name}"
            )
        if settings.enforce_eager and "graph" in setting:
            raise LoadError(f"{flag} cannot go with enforce-eager, which captures no graphs")
    if name in ("cpu", "cuda") and device.kind != name and not _is_interpreted(name, settings):
        hint = ", unless with TRITON_INTERPRET=1 and --dtype float32" if name == "cuda" else ""
        raise LoadError(f"the {name} back end does not run on the device {device.kind}{hint}")
    if settings.dtype == "float32" and name == "cpu":
        raise LoadError("the cpu back end has no float32; --backend torch has")
    if settings.dtype == "float32" and name == device.kind == "hpu":
        raise LoadError("the hpu back end has no float32 on a Gaudi; with --device cpu it has")


def _is_interpreted(name: str, settings: EngineSettings) -> bool:
    """Triton's interpreter runs kernels on the CPU, but it cannot multiply in bfloat16."""
    if (name, settings.device, settings.dtype) != ("cuda", "cpu", "float32"):
        return False
    return bool(find_spec("triton") and import_module("triton").knobs.runtime.interpret)
