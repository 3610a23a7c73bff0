"""Our logits against transformers' in fp32, with transformers' own bf16 as the yardstick."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engine import random_prompt
from tests.support.families import OTHERS, VARIANTS
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import GPT2, GRANITE, GRANITE_MOE, SMOL, folder_of, make_small

SHORT = [*range(10, 200, 19), 201, 202]
LONG = [*range(2005, 2050, 6), 2048, 2049, 2050]


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def real_text(folder, length):
    return AutoTokenizer.from_pretrained(folder).encode(topics["types"][:20000])[:length]


@cache
def references(model):
    folder = folder_of(model)
    tokens = real_text(folder, LONG[-1])
    exact, rounded = (
        transformers_logits(folder, dtype, tokens, SHORT + LONG, attention="sdpa")
        for dtype in (torch.float32, torch.bfloat16)
    )
    return tokens, exact, rounded


@pytest.mark.parametrize("build", [BUILDS[0], *map(slow, BUILDS[1:])])
@pytest.mark.parametrize("model", [SMOL, slow(GRANITE)])
def test_real_models_are_as_close_to_fp32_as_bf16_is(model, build):
    tokens, exact, rounded = references(model)
    parts = {"short": slice(len(SHORT)), "long": slice(len(SHORT), None)}
    if (model, build) == (GRANITE, "portable"):  # It would take minutes.
        del parts["long"]
    ours = our_logits(folder_of(model), build, tokens, SHORT + LONG * ("long" in parts))
    for name, part in parts.items():
        error, yardstick = rms(ours[part] - exact[part]), rms((rounded - exact)[part])
        print(f"{model} {build} {name}: RMS error {error:.4f}, transformers' bf16 {yardstick:.4f}")
        assert error <= yardstick


@pytest.mark.parametrize("model", [SMOL, slow(GRANITE)])
def test_the_torch_back_end_matches_real_models(model):
    tokens, exact, rounded = references(model)
    in_fp32 = our_logits(folder_of(model), torch.float32, tokens, SHORT + LONG)
    np.testing.assert_allclose(in_fp32, exact, atol=0.005)
    short = slice(len(SHORT))
    in_bf16 = our_logits(folder_of(model), torch.bfloat16, tokens, SHORT)
    assert rms(in_bf16 - exact[short]) <= 1.5 * rms((rounded - exact)[short])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_and_option_on_odd_shapes(variant, tmp_path):
    folder = make_small(tmp_path, **VARIANTS[variant])
    assert (folder / "model.safetensors.index.json").exists() == (variant == "sharded")
    tokens, ends = random_prompt(600), [1, 2, 33, 255, 256, 257, 599, 600]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    yardstick = rms(transformers_logits(folder, torch.bfloat16, tokens, ends) - exact)
    for backend in ("torch", "hpu"):
        np.testing.assert_allclose(our_logits(folder, backend, tokens, ends), exact, atol=1e-3)
    for build in BUILDS:
        assert rms(our_logits(folder, build, tokens, ends) - exact) <= yardstick, build


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_architectures_run_on_transformers_classes(model_type, tmp_path):
    folder = make_small(tmp_path, model_type, **OTHERS[model_type])
    tokens, ends = random_prompt(100), [1, 2, 33, 99, 100]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, ends), exact, atol=1e-3)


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
