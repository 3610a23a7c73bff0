"""Picks the back end for a model, a device and the settings."""

import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from llm.backends.cpu.topology import default_threads
from llm.backends.device import Device
from llm.backends.tensors.backend import kv_bytes
from llm.backends.tensors.weights import matrix_bytes
from llm.cache.specs import KvState
from llm.errors import LoadError, UnsupportedError
from llm.layers.decoder import Decoder
from llm.layers.network import Network
from llm.layers.sharding import shard_decoder
from llm.models.config import ModelConfig
from llm.models.registry import describe_network
from llm.ops.table import OpTable
from llm.rank import Rank
from llm.runner.backend import Backend
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint
from llm.weights.specs import Matrix

log = logging.getLogger(__name__)

WEIGHT_BITS = {"none": 16, "int8": 8, "int4": 4}
KV_BITS = {"auto": 16, "int8": 8}
DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Storage(NamedTuple):
    """How many bytes a back end keeps things in."""

    matrix_bytes: Callable[[Matrix, int], int]  # For a dense matrix that is rounded to some bits.
    kv_bytes: Callable[[KvState], int]
    activation_bytes: int
    has_codes: bool  # It quantizes, and keeps quantized files as they are.
    sharing_ranks: int  # How many ranks keep theirs in the same memory.
    samples_on_card: bool = False


class Selection(NamedTuple):
    decoder: Network | None  # None on the transformers fallback.
    build: Callable[[Checkpoint], Backend[Any]]  # Reads the weights.
    storage: Storage | None = None  # For the decoder.
    runs_towers: bool = False


def select_backend(
    settings: EngineSettings, device: Device, config: ModelConfig, rank: Rank | None = None
) -> Selection:
    """Refuses a model or a setting that the back end cannot run. Needs no weights.

    With a `rank`, the selection is of that rank's part of the model.
    """
    decoder, missing = _describe_unless_fallback(settings, config)
    name: str = settings.backend
    if name == "auto":
        name = device.kind if decoder else "transformers"
        if config.pooling and device.is_accelerator:
            name = "torch"
    if config.pooling and name not in ("cpu", "torch"):
        raise LoadError(f"the {name} back end can only generate; leave --backend out")
    _refuse_settings(name, settings, device, config)
    if rank and rank.count > 1:
        decoder = _part_of_rank(decoder, config, missing, rank)
    threads, dtype = settings.threads or default_threads(), DTYPES[settings.dtype]
    torch.set_num_threads(threads)
    # Each is imported only when chosen: `transformers` takes seconds, and `cuda` needs Triton.
    if not decoder:
        from llm.backends.transformers_classes import TransformersBackend

        _refuse_unfit_fallback(config, missing)
        build = partial(TransformersBackend, config=config, device=device, dtype=dtype)
        return Selection(None, build)
    if name == "cpu":
        from llm.backends.cpu.backend import CpuBackend, refuse_unfit_shapes
        from llm.backends.cpu.comparison import choose_kernels
        from llm.backends.cpu.packing import packed_bytes
        from llm.backends.cpu.state import kv_bytes as packed_kv_bytes

        library = choose_kernels(settings.instruction_set)
        bits = WEIGHT_BITS[settings.quantization]
        _refuse_missing_ops(name, CpuBackend.kernels, decoder)
        refuse_unfit_shapes(decoder, library)
        kv_bits = KV_BITS[settings.kv_cache_dtype]
        build_on_cpu = partial(
            CpuBackend,
            decoder=decoder,
            library=library,
            threads=threads,
            bits=bits,
            kv_bits=kv_bits,
        )
        storage = Storage(
            matrix_bytes=partial(packed_bytes, library),
            kv_bytes=partial(packed_kv_bytes, library, kv_bits),
            activation_bytes=torch.float32.itemsize,
            has_codes=True,
            sharing_ranks=decoder.rank.count,
        )
        return Selection(decoder, build_on_cpu, storage, runs_towers=True)
    dtype = dtype or torch.bfloat16
    arguments: dict[str, Any] = {"device": device, "dtype": dtype}
    kind: Any
    if name == "cuda":
        from llm.backends.cuda.backend import CudaBackend as kind

        arguments["max_step_tokens"] = settings.max_num_batched_tokens
        arguments["bits"] = WEIGHT_BITS[settings.quantization]
    elif name == "hpu":
        from llm.backends.hpu.backend import StaticBackend as kind
    else:
        from llm.backends.reference import TorchBackend as kind
    _refuse_missing_ops(name, kind.kernels, decoder)
    storage = Storage(
        matrix_bytes=partial(matrix_bytes, dtype),
        kv_bytes=partial(kv_bytes, dtype),
        activation_bytes=dtype.itemsize,
        has_codes=name == "cuda",
        sharing_ranks=1 if device.is_accelerator else decoder.rank.count,
        samples_on_card=device.is_accelerator,
    )
    build_tensors = partial(kind, decoder=decoder, **arguments)
    return Selection(decoder, build_tensors, storage, runs_towers=name == "torch")


def refuse_unfit_ranks(settings: EngineSettings, config: ModelConfig) -> None:
    decoder, missing = _describe_unless_fallback(settings, config)
    _part_of_rank(decoder, config, missing, Rank(count=settings.tensor_parallel_size))


def _describe_unless_fallback(
    settings: EngineSettings, config: ModelConfig
) -> tuple[Network | None, str | None]:
    """Returns the model's blocks, or else any feature that they lack for it."""
    if settings.backend == "transformers":
        return None, None
    try:
        return describe_network(config), None
    except UnsupportedError as missing:
        if config.pooling:
            raise LoadError(f"hotslot cannot {config.pooling.task} with {missing}") from missing
        if settings.backend != "auto":
            raise LoadError(
                f"the {settings.backend} back end does not support {missing}; "
                "--backend transformers may run this model"
            ) from missing
        return None, str(missing)


def _part_of_rank(
    network: Network | None, config: ModelConfig, missing: str | None, rank: Rank
) -> Decoder:
    """Refuses a model that cannot be split among this many ranks."""
    if isinstance(network, Decoder):
        return shard_decoder(network, rank)
    start = "tensor-parallel-size must be 1"
    if config.pooling:
        raise LoadError(f"{start} for a model that is served to {config.pooling.task}")
    reason = f", which runs this model since hotslot's own kernels do not support {missing}"
    raise LoadError(f"{start} on the transformers back end{reason if missing else ''}")


def _refuse_unfit_fallback(config: ModelConfig, missing: str | None) -> None:
    """`missing` is the feature for which hotslot's own blocks passed the model on."""
    from llm.backends.transformers_classes import refuse_unfit

    passed_on = f"hotslot's own kernels do not support {missing}"
    try:
        refuse_unfit(config)
    except UnsupportedError as unfit:
        reason = f"the transformers back end does not support {unfit}"
        reasons = f"{passed_on}, and {reason}" if missing else reason
        raise LoadError(f"'{config.model_type}' cannot run: {reasons}") from unfit
    if missing:
        log.info("%s, so transformers' classes run it", passed_on)


def _refuse_missing_ops(name: str, kernels: OpTable, decoder: Network) -> None:
    if missing := [op.name for op in decoder.ops if not kernels.has(op)]:
        raise LoadError(
            f"this model needs the op {' and '.join(missing)}, which the {name} back end lacks"
        )


def _refuse_settings(
    name: str, settings: EngineSettings, device: Device, config: ModelConfig
) -> None:
    graphs = "separate" if name == "cpu" else device.graphs if name == device.kind else "none"
    for setting, applies, holder in (
        ("quantization", name in ("cpu", "cuda"), "the cpu and cuda back ends"),
        ("kv_cache_dtype", name == "cpu", "the cpu back end"),
        ("instruction_set", name == "cpu", "the cpu back end"),
        ("prompt_cache_dir", name == "cpu", "the cpu back end"),
        ("max_graph_capture_tokens", graphs != "none", "a back end with graphs on its device"),
        ("graph_memory_bytes", graphs in ("separate", "shared"), "graphs that hold memory"),
    ):
        if getattr(settings, setting) in (None, "none", "auto"):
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
    if settings.prompt_cache_bytes and not settings.prompt_cache_dir:
        raise LoadError("prompt-cache-bytes needs prompt-cache-dir")
    if settings.dtype == "float32" and name == "cpu":
        raise LoadError("the cpu back end has no float32; --backend torch has")
    if settings.dtype == "float32" and name == device.kind == "hpu":
        raise LoadError("the hpu back end has no float32 on a Gaudi; with --device cpu it has")


def _is_interpreted(name: str, settings: EngineSettings) -> bool:
    """Triton's interpreter runs kernels on the CPU, but it cannot multiply in bfloat16."""
    if (name, settings.device, settings.dtype) != ("cuda", "cpu", "float32"):
        return False
    return bool(find_spec("triton") and import_module("triton").knobs.runtime.interpret)
