"""Logits for a fixed text, from our back ends and from transformers."""

from itertools import pairwise

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from llm.backends.cpu.backend import CpuBackend
from llm.backends.reference.backend import TorchBackend
from llm.engine.rows import Chunk, Rows, blocks_for
from llm.models.checkpoint import Checkpoint
from llm.models.families import describe
from tests.support.kernels import kernels_for


def open_backend(folder, build, rows, blocks):
    """`build` is a build of the C kernels, or a dtype for the torch back end."""
    checkpoint = Checkpoint(str(folder))
    checkpoint.fetch_weights()
    spec = describe(checkpoint.read_json("config.json"))
    if isinstance(build, torch.dtype):
        backend = TorchBackend(checkpoint, spec, build, threads=2)
    else:
        backend = CpuBackend(checkpoint, spec, kernels_for(build), threads=2)
    backend.allocate(rows, blocks)
    return backend


def our_logits(folder, build, tokens, ends):
    """The logits after each of `ends` tokens, computed chunk by chunk in shuffled blocks."""
    rows, blocks = Rows(1, len(tokens)), blocks_for(len(tokens))
    backend = open_backend(folder, build, rows, blocks)
    rows.tokens[0] = tokens
    rows.block_tables[0] = np.random.default_rng(0).permutation(blocks)
    chunks = [Chunk(0, start, end - start, True, True) for start, end in pairwise([0, *ends])]
    return np.stack([np.asarray(backend.run_eager([chunk])[0]).copy() for chunk in chunks])


@torch.no_grad()
def transformers_logits(folder, dtype, tokens, ends):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    output = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(ends) - 1, use_cache=False)
    return output.logits[0].float().numpy()


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
