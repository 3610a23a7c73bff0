"""Compiles the kernels that real passes launch, for a card that is absent: ... CAPABILITY

Prints the most shared memory that each needs. Triton's interpreter must be off.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from llm.models.spec import ModelSpec
from triton.backends.compiler import GPUTarget

from llm.backends.cuda.kernels.attention import attend
from llm.backends.cuda.kernels.experts import multiply_picks
from llm.backends.cuda.kernels.rope_cache import rope_and_cache
from llm.backends.cuda.kernels.rowwise import activate, rms_norm

LLAMA_8B = ModelSpec(
    **{"layers": (), "hidden": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128},
    **{"vocab_size": 1, "norm_epsilon": 1e-5, "tied_embeddings": False},
    **{"activation": "silu", "attention_scale": 0.09},
)
GEMMA_1B = replace(LLAMA_8B, heads=4, kv_heads=1, head_dim=256, activation="gelu_tanh")
PHI_3 = replace(LLAMA_8B, kv_heads=32, head_dim=96)


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_all():
    indices, picks = torch.empty(4, dtype=torch.int32), torch.empty(256, dtype=torch.long)
    rope = torch.empty(1, 128)
    for spec, tokens, window, rope_table, norms, dtype in [
        *((LLAMA_8B, tokens, None, rope, None, torch.bfloat16) for tokens in (1, 32, 128)),
        (GEMMA_1B, 128, 512, rope, torch.empty(512), torch.bfloat16),
        (PHI_3, 1, 2047, None, None, torch.float32),
    ]:
        qkv, cache = torch.empty(tokens, 1, dtype=dtype), [torch.empty(1, dtype=dtype)] * 2
        rope_and_cache(qkv, cache, indices, indices, rope_table, norms, spec)
        attend(qkv, cache, indices, indices, window, spec)
        activate(bf16(1, 2 * 14336), spec.activation)
    rms_norm(bf16(1, 4096), torch.empty(4096), 1e-5)
    for tokens in (1, 128):
        multiply_picks(bf16(tokens, 1024), bf16(8 * 512, 1024), picks[: 2 * tokens], picks[:8])


def main():
    shared, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        assert f".target sm_{sys.argv[1]}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    triton.runtime.driver.set_active(AbsentCard())
    triton.JITFunction.run = compile_only
    launch_all()
    print(json.dumps(shared))


if __name__ == "__main__":
    main()
