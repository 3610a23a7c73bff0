"""Whole layers on the kernels: at the widths of a 70B model, and on many threads."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from llm.cache.specs import KvState, RecurrentState
from llm.layers.attention import Attention
from llm.layers.block import Residual, declared
from llm.layers.mlp import Mlp
from llm.layers.moe import Moe
from llm.layers.network import run_layer
from llm.ops.activation import SILU
from llm.ops.attention import AttentionSpec
from llm.ops.conv import ConvSpec, causal_conv
from llm.ops.linear import head_linear
from llm.ops.moe import ExpertsSpec, RouterSpec
from llm.ops.norm import Norm
from llm.ops.rows import split
from llm.ops.scan import ScanSpec, gated_delta_rule
from llm.weights.specs import Linear, Matrix
from tests.support.dequantize import dequantized_weights
from tests.support.kernels import BUILDS
from tests.support.ops import (
    Kernels,
    by_definition,
    randn,
    random_matrix,
    random_rope,
    row_errors,
    vector,
    whole_texts,
)

DISTINCT_ROWS = 61


@dataclass
class RepeatedRows:
    """A huge weight whose rows are drawn from a few, so that it is quick to make and multiply."""

    rows: Tensor
    picks: Tensor

    def to(self, dtype):
        return self.rows.to(dtype).index_select(0, self.picks)

    @classmethod
    def __torch_function__(cls, function, types, args, kwargs=None):
        assert function is functional.linear
        x, weight, _ = args
        return (x @ weight.rows.T)[:, weight.picks]


def huge_matrix(outputs, inputs, **options):
    picks = torch.randint(DISTINCT_ROWS, [outputs])
    picks[:DISTINCT_ROWS] = torch.arange(DISTINCT_ROWS)
    weight = RepeatedRows(randn(DISTINCT_ROWS, inputs, spread=inputs**-0.5), picks)
    return Matrix(inputs=inputs, outputs=outputs, layouts=(), data=Linear(weight), **options)


def dense_layer(make_matrix, hidden, intermediate, heads, kv_heads, dim):
    spec = AttentionSpec(
        heads=heads,
        state=KvState(kv_heads=kv_heads, key_dim=dim, value_dim=dim),
        scale=dim**-0.5,
        rope=random_rope(dim // 2),
    )
    attention = Attention(
        spec=spec,
        input=make_matrix((heads + 2 * kv_heads) * dim, hidden),
        output=make_matrix(hidden, heads * dim),
    )
    mlp = Mlp(
        up=make_matrix(2 * intermediate, hidden, is_gated=True),
        down=make_matrix(hidden, intermediate),
        activation=SILU,
    )
    norm = Norm(vector(1 + 0.3 * torch.randn(hidden)), 1e-5)
    return Residual(block=attention, norm=norm), Residual(block=mlp, norm=norm)


@pytest.mark.parametrize(
    ("build", "bits"),
    [
        (BUILDS[0], 16),
        *(pytest.param(build, 16, marks=pytest.mark.slow) for build in BUILDS[1:]),
        *(pytest.param(build, bits, marks=pytest.mark.slow) for build in BUILDS for bits in (8, 4)),
    ],
)
def test_a_layer_of_a_70b_model(build, bits):
    layer = dense_layer(huge_matrix, hidden=8192, intermediate=28672, heads=64, kv_heads=8, dim=128)
    kernels, x, cuts = Kernels(build, layer, bits=bits), randn(17, 8192), [(13, 1), (3,)]
    actual = kernels.run_in_steps(run_layer, layer, x, cuts=cuts)
    for matrix in declared(Matrix, layer) if bits < 16 else ():
        decoded = dequantized_weights(kernels, matrix, outputs=DISTINCT_ROWS)
        matrix.data.weight.rows = decoded[:DISTINCT_ROWS]
    expected = by_definition(run_layer, layer, x, chunks=whole_texts(map(sum, cuts)))
    # What remains is the rounding of activations, to 8 bits or to bf16.
    bound = 0.025 if bits < 16 else 0.01
    if (build, bits) == ("avx2", 8):
        bound = 0.03  # Its inputs have a coarser scale; see PAIRS_SATURATE in kernels/dot.h.
    assert row_errors(actual - x, expected - x).max() < bound


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("build", BUILDS)
def test_64_threads_give_the_same_bits_as_one(build, bits):
    def forward(context, layer, conv, scan, stack, x):
        x = causal_conv(context, run_layer(context, layer, x), conv)
        x = gated_delta_rule(context, scan, *split(context, x, 14, 14, 30, 6, 6))
        return head_linear(context, x, stack)

    experts = ExpertsSpec(
        up=random_matrix(180, 70, count=5, is_gated=True),
        down=random_matrix(70, 90, count=5),
        activation=SILU,
    )
    moe = Moe(router=random_matrix(5, 70), routing=RouterSpec(experts=5, active=2), experts=experts)
    dense = dense_layer(random_matrix, hidden=70, intermediate=1100, heads=10, kv_heads=2, dim=14)
    conv = ConvSpec(
        taps=4,
        weight=vector(torch.randn(4, 70)),
        bias=None,
        activation=SILU,
        state=RecurrentState(pieces=3, piece_floats=70),
    )
    scan = ScanSpec(
        heads=6,
        key_heads=1,
        key_dim=14,
        value_dim=5,
        decay_rates=vector(torch.rand(6)),
        step_bias=vector(torch.randn(6)),
        state=RecurrentState(pieces=6, piece_floats=70),
    )
    stack = random_matrix(7, 10, count=3, role="precise")
    specs, x = ((*dense, Residual(block=moe)), conv, scan, stack), randn(160, 70)
    one, many = (
        Kernels(build, specs, bits=bits, threads=threads).run_in_steps(
            forward, *specs, x, cuts=[(100, 1), (33, 25), (1,)]
        )
        for threads in (1, 64)
    )
    assert torch.equal(one, many)
