"""The Triton kernels, compiled for real cards at real models' shapes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Cards of capability 8.6 and 8.9 have the least.
LEAST_SHARED_MEMORY = 99 << 10
# Capability 9.0 keeps one more stage of a matmul's operands, and has the room for it.
SHARED_MEMORY = {"80": LEAST_SHARED_MEMORY, "89": LEAST_SHARED_MEMORY, "90": 227 << 10}
KERNELS = {
    "_prepare_and_cache",
    "_attend",
    "_merge",
    "_normalize",
    "_activate",
    "_multiply_assignments",
    "_sum_assignments",
    "_convolve",
    "_scan",
}
QUANTIZED_KERNELS = {"_multiply_quantized", "_dequantize"}
SAMPLING_KERNELS = {"_adjust", "_find_largest", "_find_cut_off", "_draw", "_accept", "_score"}
DEADLINE = 1800


def shared_memory(cache, capability, dtype, tokens, *shapes):
    """The most that each kernel needs. Without `shapes`, for all of them."""
    module = "tests.support.cards.compile_kernels"
    output = subprocess.check_output(
        [sys.executable, "-m", module, capability, dtype, tokens, *shapes],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
        cwd=Path(__file__).parents[3],
        timeout=DEADLINE,
    )
    return json.loads(output)


@pytest.mark.parametrize(
    ("capability", "tokens", "shapes"),
    [
        ("80", "1", ["qwen3_5", "gpt_oss", "q4_k"]),
        ("90", "32,128", ["gemma_4", "deepseek_v3", "nemotron"]),
    ],
)
def test_every_kernel_compiles_within_the_least_shared_memory(capability, tokens, shapes, tmp_path):
    shared = shared_memory(tmp_path, capability, "bfloat16", tokens, *shapes)
    assert set(shared) == KERNELS | (QUANTIZED_KERNELS if "q4_k" in shapes else set())
    assert max(shared.values()) <= LEAST_SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_for_every_shape_and_size_of_step(capability, tmp_path):
    shared = shared_memory(tmp_path, capability, "bfloat16", "1,32,128,256,2048")
    assert set(shared) == KERNELS | QUANTIZED_KERNELS | SAMPLING_KERNELS
    assert shared.pop("_multiply_assignments") <= SHARED_MEMORY[capability]
    assert max(shared.values()) <= LEAST_SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_widest_heads_and_codes_fit_in_float32_too(capability, tmp_path):
    shapes = ["llama_8b", "gemma_2", "gemma_4", "deepseek_v3", "gpt_oss", "other_forms"]
    shared = shared_memory(tmp_path, capability, "float32", "128", *shapes)
    assert max(shared.values()) <= LEAST_SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_sampling_kernels_compile_for_a_real_vocabulary(capability, tmp_path):
    shared = shared_memory(tmp_path, capability, "float32", "1", "sampling")
    assert set(shared) == SAMPLING_KERNELS
    assert max(shared.values()) <= LEAST_SHARED_MEMORY
