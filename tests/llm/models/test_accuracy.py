"""Real models' logits against transformers' in fp32, with its own bf16 as the yardstick."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import GPT2, GRANITE, GRANITE_MOE, SMOL, folder_of

SHORT = [*range(10, 200, 19), 201, 202]
LONG = [*range(2005, 2050, 6), 2048, 2049, 2050]
CONTEXTS = {"short": SHORT, "long": LONG}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def real_text(folder, length):
    return AutoTokenizer.from_pretrained(folder).encode(topics["types"][:20000])[:length]


@cache
def references(model, context):
    folder, ends = folder_of(model), CONTEXTS[context]
    tokens = real_text(folder, ends[-1])
    exact, rounded = (
        transformers_logits(folder, dtype, tokens, ends, attention="sdpa")
        for dtype in (torch.float32, torch.bfloat16)
    )
    return tokens, exact, rms(rounded - exact)


@pytest.mark.parametrize("build", [BUILDS[0], *map(slow, BUILDS[1:])])
@pytest.mark.parametrize("context", ["short", slow("long")])
@pytest.mark.parametrize("model", [SMOL, slow(GRANITE)])
def test_real_models_are_as_close_to_fp32_as_bf16_is(model, context, build):
    if (model, context, build) == (GRANITE, "long", "portable"):
        pytest.skip("it would take minutes")
    tokens, exact, yardstick = references(model, context)
    error = rms(our_logits(folder_of(model), build, tokens, CONTEXTS[context]) - exact)
    print(f"{model} {build} {context}: RMS error {error:.4f}, transformers' bf16 {yardstick:.4f}")
    assert error <= yardstick


@pytest.mark.parametrize("context", ["short", slow("long")])
@pytest.mark.parametrize("model", [SMOL, slow(GRANITE)])
def test_the_torch_back_end_matches_real_models(model, context):
    tokens, exact, _ = references(model, context)
    ours = our_logits(folder_of(model), torch.float32, tokens, CONTEXTS[context])
    np.testing.assert_allclose(ours, exact, atol=0.005)


@pytest.mark.parametrize("model", [SMOL, slow(GRANITE)])
def test_the_torch_back_end_in_bf16_rounds_about_as_transformers_does(model):
    tokens, exact, yardstick = references(model, "short")
    ours = our_logits(folder_of(model), torch.bfloat16, tokens, SHORT)
    assert rms(ours - exact) <= 1.5 * yardstick


def test_real_gpt2():
    folder = folder_of(GPT2)
    tokens = real_text(folder, SHORT[-1])
    exact = transformers_logits(folder, torch.float32, tokens, SHORT)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, SHORT), exact, atol=0.005)


@pytest.mark.slow
def test_a_real_mixture_of_experts():
    folder = folder_of(GRANITE_MOE)
    tokens, ends = real_text(folder, 96), list(range(2, 97, 2))
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    yardstick = rms(transformers_logits(folder, torch.bfloat16, tokens, ends) - exact)
    error = rms(our_logits(folder, BUILDS[0], tokens, ends) - exact)
    print(f"{GRANITE_MOE}: RMS error {error:.4f}, transformers' bf16 {yardstick:.4f}")
    assert error <= yardstick
