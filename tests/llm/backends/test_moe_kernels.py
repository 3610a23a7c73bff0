"""Routers and experts on every build and at every width, against their definitions."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from llm.ops import moe
from llm.ops.activation import IDENTITY, SILU, Activation
from llm.ops.moe import ExpertGroups, ExpertsSpec, RouterSpec, experts, route
from tests.support.dequantize import dequantized_inputs, dequantized_weights
from tests.support.kernels import BUILDS
from tests.support.ops import (
    Kernels,
    assert_close,
    by_definition,
    randn,
    random_matrix,
    row_errors,
    vector,
)

pytestmark = pytest.mark.parametrize("build", BUILDS)

COUNT = 24
ROUTERS = {
    "softmax": lambda: {},
    "unnormalized": lambda: {"is_normalized": False, "scale": 2.5},
    "one_active": lambda: {"active": 1, "scoring": "sigmoid", "is_normalized": False},
    "all_active": lambda: {"active": COUNT},
    "sigmoid": lambda: {"scoring": "sigmoid", "epsilon": 0.1, "scale": 2.5},
    "biased": lambda: {"scoring": "sigmoid", "bias": vector(0.3 * torch.randn(COUNT))},
    "expert_scales": lambda: {"expert_scales": vector(1 + torch.rand(COUNT))},
    "grouped": lambda: {"groups": ExpertGroups(count=6, kept=2, ranked_by=1)},
    "grouped_below_zero": lambda: {
        "scoring": "sigmoid",
        "bias": vector(0.3 * torch.randn(COUNT) - 2),
        "groups": ExpertGroups(count=4, kept=2, ranked_by=2),
    },
}
CLAMPED_SWIGLU = Activation("silu", slope=1.702, limit=1.5, up_offset=1)
EXPERTS = {
    "gated": {"is_gated": True, "activation": SILU},
    "ungated": {"is_gated": False, "activation": Activation("relu2")},
    "biased": {"is_gated": True, "has_bias": True, "activation": CLAMPED_SWIGLU},
    "weighed_inputs": {"is_gated": True, "activation": SILU, "weighs_inputs": True},
}


def mixture(context, x, router_logits, router, spec, onto=None, scale=1.0):
    return experts(context, x, route(context, router_logits, router), spec, onto, scale)


def random_experts(count, is_gated, has_bias=False, **options):
    stack = {"count": count, "has_bias": has_bias}
    up = random_matrix(2 * 90 if is_gated else 90, 70, is_gated=is_gated, **stack)
    return ExpertsSpec(up=up, down=random_matrix(70, 90, **stack), **options)


def routing_args(router_logits, router):
    """Each expert returns 1 in its own column, so the mixture shows each one's weight."""
    down = random_matrix(COUNT, 2, count=COUNT, has_bias=True)
    down.data.weight.zero_()
    down.data.bias.copy_(torch.eye(COUNT).flatten())
    spec = ExpertsSpec(up=random_matrix(2, 2, count=COUNT), down=down, activation=IDENTITY)
    return mixture, randn(len(router_logits), 2), router_logits, router, spec


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_chooses_and_weighs_the_experts(name, build):
    router = RouterSpec(**{"experts": COUNT, "active": 3} | ROUTERS[name]())
    args = routing_args(2 * torch.randn(40, COUNT), router)
    torch.testing.assert_close(Kernels(build).run(*args), by_definition(*args), rtol=2e-6, atol=0)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_that_saturate_are_still_ranked(scoring, build):
    router = RouterSpec(experts=COUNT, active=3, scoring=scoring)
    args = routing_args(200 + torch.randn(9, COUNT), router)
    assert_close(Kernels(build).run(*args), by_definition(*args))


def test_a_token_of_nans_spoils_no_other(build):
    router_logits = torch.randn(9, COUNT)
    args = routing_args(router_logits, RouterSpec(experts=COUNT, active=3))
    expected = by_definition(*args)
    router_logits[0] = torch.nan
    actual = Kernels(build).run(*args)
    assert actual[0].isnan().all()
    assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_match_their_definition_on_the_rounded_operands(name, bits, build):
    kernels, spec = Kernels(build, bits=bits), random_experts(5, **EXPERTS[name])

    def multiply(x, stack, expert):
        weight, bias = (each if each is None else each.chunk(5)[expert] for each in stack.data)
        x = x.bfloat16().float() if kernels.rounding else x
        if bits < 16:
            weight = dequantized_weights(kernels, stack, expert)
            x = dequantized_inputs(kernels, stack, x, expert)
        return functional.linear(x, weight, bias)

    router, errors = RouterSpec(experts=5, active=2), []
    for rows, onto in [(1, None), (110, randn(110, 70, spread=0.1))]:
        # One expert gets several blocks of rows, and one gets none.
        router_logits = torch.randn(rows, 5) + torch.tensor([0, -100, 0, 3, 0])
        args = (mixture, randn(rows, 70), router_logits, router, spec, onto, 0.7)
        with mock.patch.object(moe, "_multiply", multiply):
            errors.append(row_errors(kernels.run(*args), by_definition(*args)))
    # In a few rows, a hidden value lies so near a tie that it is rounded the other way.
    assert torch.cat(errors).quantile(0.9) < 2e-6
    assert torch.cat(errors).max() < 5e-3
