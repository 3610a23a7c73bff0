"""Records the kernel calls of a model's step, without its weights, and adds up their work."""

from collections import defaultdict
from ctypes import addressof
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.task_plans.probe import longest_work, tasks_of
from llm.backends.cpu.context import KernelContext
from llm.backends.cpu.library import Call, KernelLibrary, load_kernels
from llm.backends.cpu.ops import KERNELS
from llm.backends.cpu.state import SharedState, kv_bytes
from llm.backends.rounding import bits_of
from llm.cache.layout import CacheLayout
from llm.layers.attention import Attention
from llm.layers.block import Layer, declared
from llm.layers.decoder import Decoder
from llm.layers.mlp import Mlp
from llm.layers.network import run_layer
from llm.models.config import parse_config
from llm.models.registry import describe
from llm.runner.graphs.buckets import Bucket, ForwardBatch
from llm.step import Chunk, SlotTable
from llm.weights.specs import Matrix, Vector

_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads")
# The layers, and then the sizes.
MODELS = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}
THREADS = (32, 96, 192)
BUILDS = ("amx", "avx512_bf16", "avx2")
# An op matters if it takes at least this share of its step's time.
LEAST_SHARE = 0.02


def _streams(*contexts: int) -> list[Chunk]:
    return [Chunk(slot, context - 1, 1, 1, False) for slot, context in enumerate(contexts)]


STEPS = {
    "1 stream at 1k": _streams(1024),
    "1 stream at 32k": _streams(32768),
    "16 streams at 0.5k to 4k": _streams(*(500 + 233 * (7 * slot % 16) for slot in range(16))),
    "48 tokens from 30k": [Chunk(0, 30720, 48, 1, True)],
    "2,048 tokens from 0": [Chunk(0, 0, 2048, 1, True)],
    "2,048 tokens from 30k": [Chunk(0, 30720, 2048, 1, True)],
}


@dataclass
class Load:
    """Some calls' work, and the work that their threads could have done in the same time."""

    work: int = 0
    capacity: int = 0
    weight_reads: float = 0

    @property
    def busy(self) -> float:
        return self.work / self.capacity


def step_loads(
    build: str, bits: int, model: str, chunks: list[Chunk], threads: int
) -> dict[str, Load]:
    """By op, for all layers together."""
    library, decoder = load_kernels(build), _decoder(model)
    _omit_weights(decoder, library, bits)
    state = SharedState(
        library,
        CacheLayout(decoder.states, partial(kv_bytes, library, 16)),
        SlotTable(len(chunks), max(each.start + each.length for each in chunks), vocab_size=1),
        pages=1,
        vocab_size=decoder.head.outputs,
        threads=threads,
        kv_bits=16,
    )
    state.stage(ForwardBatch(chunks, Bucket(sum(each.length for each in chunks))))
    context = _Recorder(library, state)

    def run_repeated(context: _Recorder, layer: Layer, hidden: Tensor) -> Tensor:
        context.repeats = MODELS[model][0] - 1 if layer is decoder.layers[0] else 1
        return run_layer(context, layer, hidden)

    decoder.forward(context, run_repeated)
    logits = context.view(state.logits, context.logit_rows)
    context.call("sample", logits=logits, request_count=state.step.logit_count)
    names, loads = _matrix_names(decoder), defaultdict[str, Load](Load)
    for kernel, call, repeats in context.calls:
        tasks = tasks_of(build, kernel, call)
        load = loads[names[call.arguments.matrix] if tasks.weight_reads else kernel]
        load.work += repeats * sum(tasks.sizes)
        load.capacity += repeats * threads * longest_work(build, threads, tasks.sizes)
        load.weight_reads = max(load.weight_reads, tasks.weight_reads)
    return dict(loads)


def those_that_matter(loads: dict[str, Load]) -> dict[str, Load]:
    total = sum(load.capacity for load in loads.values())
    return {op: load for op, load in loads.items() if load.capacity >= LEAST_SHARE * total}


class _Recorder(KernelContext):
    """Keeps each call with its kernel's name, and how many calls it stands for."""

    def __init__(self, library: KernelLibrary, state: SharedState) -> None:
        super().__init__(KERNELS, library, state, state.step.token_count, self._keep)
        self.calls: list[tuple[str, Call, int]] = []
        self.repeats = 1

    def call(self, kernel: str, /, **arguments: Any) -> None:
        self._kernel = kernel
        super().call(kernel, **arguments)

    def _keep(self, call: Call) -> None:
        self.calls.append((self._kernel, call, self.repeats))


@cache
def _decoder(model: str) -> Decoder:
    """Two layers: the last, which skips some rows, and one that stands for all the others."""
    sizes = dict(zip(_SIZES, MODELS[model][1:], strict=True))
    return describe(parse_config(_LLAMA | sizes | {"num_hidden_layers": 2}))


def _omit_weights(decoder: Decoder, library: KernelLibrary, bits: int) -> None:
    """Gives each matrix its shape in C, and no panels."""
    for vector in declared(Vector, decoder):
        vector.data = np.empty(0, np.float32)
    for matrix in declared(Matrix, decoder):
        struct = library.structs.Matrix(
            inputs=matrix.inputs,
            outputs=matrix.outputs // 2 if matrix.is_gated else matrix.outputs,
            bits=bits_of(matrix.role, bits),
            is_gated=matrix.is_gated,
        )
        matrix.data = SimpleNamespace(
            struct=struct,
            address=addressof(struct),
            coding=None,
            adapter_index=None,
            has_integers=struct.bits < 16,
            outputs=struct.outputs,
        )


def _matrix_names(decoder: Decoder) -> dict[int, str]:
    """By the address of the matrix's struct."""
    names = {decoder.head: "logits"}
    for attention in declared(Attention, decoder):
        names |= {attention.input: "qkv", attention.output: "output"}
    for mlp in declared(Mlp, decoder):
        names |= {mlp.up: "gate, up", mlp.down: "down"}
    return {matrix.data.address: name for matrix, name in names.items()}
