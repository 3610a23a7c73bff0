"""Logits for a fixed text, from our back ends and from transformers."""

from itertools import pairwise

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from llm.backends.cpu.backend import CpuBackend
from llm.backends.device import Device
from llm.backends.select import choose_backend
from llm.engine.capacity import Capacity
from llm.models.config import read_config
from llm.models.families import describe
from llm.runner.graphs.assembly import warm_dispatcher
from llm.settings import EngineSettings
from llm.step import Chunk, SlotTable, blocks_for
from llm.weights.checkpoint import Checkpoint
from tests.support.kernels import kernels_for


def open_backend(folder, build, length, blocks, bits=16, row_count=1):
    """`build` is a build of the C kernels, a dtype for the torch back end, or a back end's name."""
    checkpoint = Checkpoint(str(folder))
    checkpoint.fetch_weights()
    config, dtype = read_config(checkpoint), "float32"
    if isinstance(build, torch.dtype):
        build, dtype = "torch", str(build).removeprefix("torch.")
    if build in ("torch", "transformers", "hpu", "cuda"):
        settings = EngineSettings(device="cpu", backend=build, dtype=dtype, threads=2)
        backend = choose_backend(settings, Device(), config, length)(checkpoint)
    else:
        backend = CpuBackend(checkpoint, describe(config, length), kernels_for(build), 2, bits)
    rows = SlotTable(row_count, length, config.vocab_size)
    backend.allocate(rows, blocks)
    return backend, rows


def eager_dispatcher(backend, rows, blocks):
    length = rows.tokens.shape[1]
    settings = EngineSettings(max_num_batched_tokens=length)
    return warm_dispatcher(settings, backend, rows.count, Capacity(blocks, length, graph_bytes=0))


def our_logits(folder, build, tokens, ends, bits=16):
    """The logits after each of `ends` tokens, computed chunk by chunk in shuffled blocks."""
    blocks = blocks_for(len(tokens))
    backend, rows = open_backend(folder, build, len(tokens), blocks, bits)
    rows.tokens[0] = tokens
    rows.block_tables[0] = np.random.default_rng(0).permutation(blocks)
    chunks = [Chunk(0, a, b - a, 1, a == 0 or b - a > 1) for a, b in pairwise([0, *ends])]
    run = eager_dispatcher(backend, rows, blocks).run
    return np.stack([backend.view(run([chunk]), 0).copy() for chunk in chunks])


@torch.no_grad()
def transformers_logits(folder, dtype, tokens, ends, attention="eager"):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
    )
    output = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(ends) - 1, use_cache=False)
    return output.logits[0].float().numpy()


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
