"""The Triton kernels: against the reference in the interpreter, and compiled for real cards."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from llm.backends.reference.paged import PagedStep

from llm.backends.cuda.inputs import InputBuffer
from llm.backends.cuda.kernels.attention import attend
from llm.backends.cuda.kernels.experts import multiply_picks
from llm.backends.device import Device
from llm.step import PAGE_TOKENS, Chunk, SlotTable
from tests.support.cards.compile_kernels import LLAMA_8B
from tests.support.cards.workload import prompt
from tests.support.families import VARIANTS
from tests.support.logits import our_logits
from tests.support.models import make_small
from tests.support.server import DEADLINE

# Cards of capability 8.6 and 8.9 have the least.
LEAST_SHARED_MEMORY = 99 << 10


@pytest.mark.parametrize(
    "variant", ["biases", "phi3", "gemma3", "qwen3_moe", "granite_4_no_rope", "granite_4_moe"]
)
def test_whole_passes_match_the_reference(variant, tmp_path):
    folder, tokens, ends = make_small(tmp_path, **VARIANTS[variant]), prompt(10), [9, 10]
    expected = our_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "cuda", tokens, ends), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("spans", "heads", "window"),
    [
        ([(1100, 1), (0, 1)], 2, None),
        ([(255, 1), (64, 11), (0, 2)], 6, 70),
        ([(300, 1), (33, 90), (0, 31)], 6, None),
        ([(200, 70)], 2, 40),
        ([(31, 2)], 34, None),
    ],
)
def test_attention_on_shuffled_blocks_reads_nothing_stale(spans, heads, window):
    torch.manual_seed(0)
    spec = replace(LLAMA_8B, heads=heads, kv_heads=2, head_dim=20, attention_scale=0.5)
    rows = SlotTable(3, 36 * PAGE_TOKENS, 1)
    rows.block_tables[:] = np.random.default_rng(0).permutation(108).reshape(3, 36)
    chunks = [Chunk(row, start, length, 1, True) for row, (start, length) in enumerate(spans)]
    step, tokens = PagedStep(Device(), rows, chunks), sum(length for _, length in spans)
    cache = torch.full((2, 108 * PAGE_TOKENS, 2, 20), torch.nan).unbind()
    for each, places in ((each, places) for each in cache for places in step._cache_places):
        each[places] = torch.randn(len(places), 2, 20)
    qkv = torch.randn(tokens + 1, heads + 4, 20)
    expected = step.attend(qkv[:-1].split([heads, 2, 2], 1), cache, 0.5, window).flatten(1)
    buffer = InputBuffer(Device(), spec, rows, 108, tokens + 1)
    buffer.stage(chunks, tokens + 1)
    inputs = buffer.views(tokens + 1)
    found = attend(qkv.flatten(1), cache, inputs.tiles, inputs.blocks, window, spec)
    torch.testing.assert_close(found[:-1], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("counts", [[17, 0, 1, 32, 0], [0, 130, 70]])
def test_experts_with_no_picks_or_several_tiles_of_them(counts):
    torch.manual_seed(0)
    counts = torch.tensor(counts)
    picks = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(counts.sum())]
    inputs, stack = torch.randn(len(picks) // 2, 70), torch.randn(len(counts), 66, 70)
    stack[counts == 0] = torch.nan
    expected = (stack[picks] @ inputs.repeat_interleave(2, 0)[..., None])[..., 0]
    found = multiply_picks(inputs, stack.flatten(0, 1), picks.argsort(), counts)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.cards.compile_kernels", capability],
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
            cwd=Path(__file__).parents[3],
            stdout=subprocess.PIPE,
        )
        for capability in ("80", "90")
    ]
    for output in [process.communicate(timeout=DEADLINE)[0] for process in processes]:
        shared = json.loads(output)
        assert len(shared) == 6
        assert max(shared.values()) <= LEAST_SHARED_MEMORY
