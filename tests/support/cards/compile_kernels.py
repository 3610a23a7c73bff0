"""Compiles the kernels that real models launch, for a card that is absent.

Arguments: CAPABILITY DTYPE TOKENS[,TOKENS...] SHAPE... It prints the most shared memory that each
kernel needs. Triton's interpreter must be off.
"""

import json
import sys
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from llm.backends.cuda.kernels.quantized import _dequantized, look_up
from llm.backends.cuda.sampler import KernelSampler
from llm.backends.cuda.weights import PackingStore
from llm.backends.device import Device
from llm.backends.tensors.sample_rows import RowTable
from llm.cache.specs import KvState, RecurrentState, Window
from llm.ops.activation import IDENTITY, SIGMOID, SILU, Activation, gate
from llm.ops.attention import AttentionSpec, QueryScaling, attention
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import linear
from llm.ops.moe import ExpertsSpec, Routing, experts
from llm.ops.norm import Norm, rms_norm
from llm.ops.scan import ScanSpec, gated_delta_rule, mamba2_scan
from llm.step import SlotTable
from tests.support.cards.forms import random_weight, stored_matrix
from tests.support.cards.ops import OpRig, matrix, rope, vector


def floats(count):
    return vector(torch.empty(count))


def rows(tokens, width):
    return torch.empty(tokens, width, dtype=DTYPE)


def plain_context(tokens):
    return OpRig([RecurrentState(pieces=1, piece_floats=1)]).kernel_context([], tokens)


def attend(tokens, heads, kv_heads, dim, window=None, latent=None, reads_only=False, **options):
    state = KvState(
        kv_heads=kv_heads,
        key_dim=dim,
        value_dim=latent or dim,
        window=window,
        values_in_keys=bool(latent),
    )
    spec = AttentionSpec(heads=heads, state=state, scale=0.1, **options)
    context = OpRig([state], [spec], dtype=DTYPE).kernel_context([], tokens)
    keys = None if reads_only else rows(tokens, kv_heads * dim)
    attention(context, spec, rows(tokens, heads * dim), keys, None if latent else keys)


def packed(form, outputs, inputs, count=1, **options):
    """No kernel runs, so one row stands for all the weights. Without a form, it is dense."""
    weight = random_weight(form, 1, inputs) if form else rows(1, inputs)
    parts = [weight] if form else [weight, random_weight("Q8_0", 1, inputs)]
    spec = stored_matrix([parts], PackingStore(Device(), DTYPE), **options)
    sections = [spec.data.sections[0]._replace(outputs=slice(0, outputs))]
    return replace(spec, outputs=outputs, count=count, data=spec.data._replace(sections=sections))


def multiply_quantized(tokens, form, outputs=4096, inputs=4096):
    spec = packed(form, outputs, inputs)
    # A longer step would multiply here, on the CPU.
    linear(plain_context(tokens), rows(min(tokens, 256), inputs), spec)
    look_up(spec, torch.zeros(tokens, dtype=torch.int32))
    _dequantized(spec.data.sections[0], 0, 64, DTYPE)


def mix(
    tokens, count, active, hidden, width, activation, has_bias=False, weighs_inputs=False, form=None
):
    def stack(outputs, inputs, is_gated=False):
        if form:
            return packed(form, outputs, inputs, count, has_bias=has_bias, is_gated=is_gated)
        # No kernel runs, so one row stands for all the weights.
        weight = rows(1, inputs).expand(count * outputs, -1)
        return matrix(weight, rows(1, outputs)[0] if has_bias else None, count, is_gated)

    is_gated = activation.kind != "relu2"
    spec = ExpertsSpec(
        up=stack(2 * width if is_gated else width, hidden, is_gated),
        down=stack(hidden, width),
        activation=activation,
        weighs_inputs=weighs_inputs,
    )
    routing = Routing(torch.zeros(tokens, active, dtype=torch.long), torch.empty(tokens, active))
    x = rows(tokens, hidden)
    experts(plain_context(tokens), x, routing, spec, x)


def convolve(tokens, channels, taps, activation, bias=None):
    state = RecurrentState(pieces=taps - 1, piece_floats=channels)
    weight = floats(taps * channels)
    spec = ConvSpec(taps=taps, weight=weight, bias=bias, activation=activation, state=state)
    causal_conv(OpRig([state]).kernel_context([], tokens), rows(tokens, channels), spec)


def scan(tokens, op, heads, key_heads, key_dim, value_dim):
    spec = ScanSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        decay_rates=floats(heads),
        step_bias=floats(heads),
        state=RecurrentState(pieces=heads, piece_floats=key_dim * value_dim),
    )
    context = OpRig([spec.state]).kernel_context([], tokens)
    keys, steps = rows(tokens, key_heads * key_dim), rows(tokens, heads)
    last = floats(heads) if op is mamba2_scan else steps
    op(context, spec, keys, keys, rows(tokens, heads * value_dim), steps, last)


def normalize(tokens, width, group=None, adds=False):
    x = rows(tokens, width)
    rms_norm(plain_context(tokens), x, Norm(floats(width), 1e-6, group), x if adds else None)


def multiply(tokens, width, gates, activation):
    gate(plain_context(tokens), rows(tokens, width), rows(tokens, gates), activation)


def sample(tokens, vocab):
    """With everything that a graph has, and then without penalties and masks."""
    sampler = KernelSampler(Device(), SlotTable(1, 1, vocab), vocab, has_static_shapes=True)
    logits, table = torch.empty(1, vocab), RowTable(1)
    sampler._download_adjusted(logits, table)
    table.needs = sampler._everything
    sampler._run_eagerly(table, logits, logits)


def head_norms(dim, *kinds):
    return {f"{kind}_norm": floats(dim) for kind in kinds}


SHAPES = {
    "llama_8b": [
        partial(attend, heads=32, kv_heads=8, dim=128, rope=rope(64)),
        partial(normalize, width=4096),
        partial(multiply, width=14336, gates=14336, activation=SILU),
    ],
    "phi_3": [partial(attend, heads=32, kv_heads=32, dim=96, window=Window(2047), rope=rope(48))],
    "gemma_2": [partial(attend, heads=16, kv_heads=8, dim=256, rope=rope(128), soft_cap=50.0)],
    "llama_4": [
        partial(attend, heads=40, kv_heads=8, dim=128, window=Window(8192, is_chunked=True)),
        partial(
            attend,
            heads=40,
            kv_heads=8,
            dim=128,
            query_scaling=QueryScaling(strength=0.1, period=8192, offset=1),
        ),
        partial(
            mix, count=16, active=1, hidden=5120, width=8192, activation=SILU, weighs_inputs=True
        ),
    ],
    "lfm2": [partial(convolve, channels=2048, taps=3, activation=IDENTITY)],
    "qwen3_5": [
        partial(
            attend, heads=16, kv_heads=2, dim=256, rope=rope(32), **head_norms(256, "query", "key")
        ),
        partial(convolve, channels=8192, taps=4, activation=SILU),
        partial(scan, op=gated_delta_rule, heads=32, key_heads=16, key_dim=128, value_dim=128),
        partial(normalize, width=4096, group=128),
        partial(multiply, width=512, gates=1, activation=SIGMOID),
    ],
    "gemma_4": [
        partial(
            attend,
            heads=32,
            kv_heads=4,
            dim=512,
            rope=rope(64, 256),
            **head_norms(512, "query", "key", "value"),
        ),
        partial(normalize, width=5376, adds=True),
        partial(multiply, width=256, gates=256, activation=Activation("gelu_tanh")),
    ],
    "gemma_4_shared_cache": [
        partial(attend, heads=8, kv_heads=1, dim=256, window=Window(512), reads_only=True)
    ],
    "gpt_oss": [
        partial(
            attend,
            heads=64,
            kv_heads=8,
            dim=64,
            window=Window(128),
            rope=rope(32),
            sinks=floats(64),
        ),
        partial(
            mix,
            count=32,
            active=4,
            hidden=2880,
            width=2880,
            activation=Activation("silu", slope=1.702, limit=7.0, up_offset=1.0),
            has_bias=True,
        ),
    ],
    "deepseek_v3": [
        partial(
            attend, heads=128, kv_heads=1, dim=576, latent=512, rope=rope(32), key_norm=floats(512)
        ),
    ],
    "deepseek_v3_experts": [
        partial(mix, count=256, active=8, hidden=7168, width=2048, activation=SILU)
    ],
    "nemotron": [
        partial(convolve, channels=6144, taps=4, activation=SILU, bias=floats(6144)),
        partial(scan, op=mamba2_scan, heads=64, key_heads=8, key_dim=128, value_dim=64),
        partial(mix, count=512, active=22, hidden=1024, width=2688, activation=Activation("relu2")),
    ],
    "sampling": [partial(sample, vocab=151936)],
    "other_vocabularies": [partial(sample, vocab=vocab) for vocab in (32000, 50257, 262144)],
    "q4_k": [partial(multiply_quantized, form="Q4_K")],
    "mxfp4_experts": [
        partial(
            mix,
            count=32,
            active=4,
            hidden=2880,
            width=2880,
            activation=SILU,
            has_bias=True,
            form="MXFP4",
        )
    ],
    "other_forms": [
        partial(multiply_quantized, form=form)
        for form in ("Q3_K", "Q6_K", "IQ4_XS", "F16", "zero_points", "fp8", "nvfp4", None)
    ],
}


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def main():
    shared, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        assert f".target sm_{sys.argv[1]}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        if "quantize" in kernel.name:
            assert ".ftz" not in kernel.asm["ptx"], "codes are multiplied as subnormal floats"
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    triton.runtime.driver.set_active(AbsentCard())
    triton.JITFunction.run = compile_only
    for shape in sys.argv[4:] or SHAPES:
        for run in SHAPES[shape]:
            for tokens in sys.argv[3].split(","):
                run(int(tokens))
    print(json.dumps(shared))


if __name__ == "__main__":
    DTYPE = getattr(torch, sys.argv[2])
    main()
