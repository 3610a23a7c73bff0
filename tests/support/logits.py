"""Logits for a fixed text, from our back ends and from transformers."""

from itertools import pairwise

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from llm.backends.cpu.backend import CpuBackend
from llm.backends.reference.backend import TorchBackend
from llm.backends.transformers_classes import TransformersBackend
from llm.engine.rows import Chunk, Rows, blocks_for
from llm.models.checkpoint import Checkpoint
from llm.models.config import read_config
from llm.models.families import describe
from tests.support.kernels import kernels_for


def open_backend(folder, build, length, blocks, bits=16):
    """`build` is a build of the C kernels, a dtype for the torch back end, or "transformers"."""
    checkpoint = Checkpoint(str(folder))
    checkpoint.fetch_weights()
    config = read_config(checkpoint)
    if build == "transformers":
        backend = TransformersBackend(checkpoint, config, torch.float32, threads=2)
    elif isinstance(build, torch.dtype):
        backend = TorchBackend(checkpoint, describe(config, length), build, threads=2)
    else:
        backend = CpuBackend(checkpoint, describe(config, length), kernels_for(build), 2, bits)
    rows = Rows(1, length, config.vocab_size)
    backend.allocate(rows, blocks)
    return backend, rows


def our_logits(folder, build, tokens, ends, bits=16):
    """The logits after each of `ends` tokens, computed chunk by chunk in shuffled blocks."""
    blocks = blocks_for(len(tokens))
    backend, rows = open_backend(folder, build, len(tokens), blocks, bits)
    rows.tokens[0] = tokens
    rows.block_tables[0] = np.random.default_rng(0).permutation(blocks)
    chunks = [Chunk(0, start, end - start, 1, True) for start, end in pairwise([0, *ends])]
    return np.stack([backend.view(backend.run_eager([chunk]), 0).copy() for chunk in chunks])


@torch.no_grad()
def transformers_logits(folder, dtype, tokens, ends, attention="eager"):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
    )
    output = model(torch.tensor([tokens]), logits_to_keep=torch.tensor(ends) - 1, use_cache=False)
    return output.logits[0].float().numpy()


def rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
