"""Every vision family against transformers: on a random checkpoint, and on real weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from tests.support.engine import Harness
from tests.support.kernels import BUILDS
from tests.support.logits import rms
from tests.support.models import folder_of
from tests.support.vision import (
    DOCLING,
    FAMILIES,
    SMOL_VLM,
    job_for,
    make_vision_checkpoint,
    picture,
    processor_of,
    reference_logits,
    transformers_inputs,
)

# The second image lies across the edge of attention's first span of keys.
PIECES = ("Look: ", picture(90, 50), " and again" * 60, picture(41, 77, seed=1), "What differs?")
# The others differ from these in little.
QUICK = ("idefics3", "qwen3_vl", "gemma3", "mistral3", "gemma4_small")


def answer(folder, pieces, **settings):
    with Harness(folder, slots=1, enforce_eager=True, **settings) as harness:
        job = job_for(harness, *pieces)
        [result] = harness.run(job)
    return job.prompt.tolist(), result


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FAMILIES],
)
def model(request, tmp_path_factory):
    folder = make_vision_checkpoint(tmp_path_factory.mktemp(request.param), request.param)
    inputs = transformers_inputs(processor_of(folder, request.param), *PIECES)
    return SimpleNamespace(folder=folder, inputs=inputs)


def assert_as_near_as_bfloat16(folder, inputs, result):
    exact, rounded = (
        reference_logits(folder, dtype, inputs, result.tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rms(result.logits - exact) < 1.25 * rms(rounded - exact)


def test_the_definitions_give_transformers_tokens_and_logits(model):
    prompt, result = answer(model.folder, PIECES, backend="torch", dtype="float32")
    assert prompt == model.inputs["input_ids"][0].tolist()
    exact = reference_logits(model.folder, torch.float32, model.inputs, result.tokens)
    np.testing.assert_allclose(result.logits, exact, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "build", [BUILDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in BUILDS[1:])]
)
def test_the_kernels_are_as_near_as_transformers_in_bfloat16(model, build):
    _, result = answer(model.folder, PIECES, build=build)
    assert_as_near_as_bfloat16(model.folder, model.inputs, result)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL_VLM, DOCLING])
@pytest.mark.parametrize("count", [1, 2])
def test_real_weights_give_transformers_logits(name, count):
    folder = folder_of(name)
    pieces = (*(picture(800, 150, seed) for seed in range(count)), "What do you see?")
    inputs = transformers_inputs(AutoProcessor.from_pretrained(folder), *pieces)
    prompt, result = answer(folder, pieces)
    assert prompt == inputs["input_ids"][0].tolist()
    assert_as_near_as_bfloat16(folder, inputs, result)
