"""Every kind of block on two and four ranks, against one rank."""

from itertools import product

import numpy as np
import pytest
import torch

from tests.llm.sharding.conftest import SHARDABLE
from tests.support.engine import random_prompt
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms
from tests.support.rank_threads import rank_threads

ENDS = [1, 2, 33, 34, 45, 46]
TOKENS = random_prompt(ENDS[-1])
# Between them, these have every kind of block. With four ranks, their KV heads are copied.
QUICK = (
    "biases",
    "gpt_oss",
    "olmo3",
    "deepseek_v3",
    "qwen3_5_moe",
    "nemotron_3",
    "lfm2",
    "gemma4_shared_kv",
)
NAMES = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SHARDABLE]


def logits(folder, build, ranks, bits=16):
    with rank_threads(ranks):
        return our_logits(folder, build, TOKENS, ENDS, bits, threads=1)


@pytest.mark.parametrize("name", NAMES)
def test_ranks_give_the_logits_of_one(checkpoint, name):
    """In float32 over gloo, and on the cpu back end within its own rounding."""
    folder = checkpoint(name)
    exact, alone = (logits(folder, build, 1) for build in (torch.float32, BUILDS[0]))
    for ranks in (2, 4):
        np.testing.assert_allclose(logits(folder, torch.float32, ranks), exact, atol=1e-4, rtol=0)
        assert rms(logits(folder, BUILDS[0], ranks) - alone) < rms(alone - exact)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "build"), list(product(QUICK, BUILDS[1:])))
def test_on_every_build(checkpoint, name, build):
    exact, alone = (logits(checkpoint(name), each, 1) for each in (torch.float32, build))
    assert rms(logits(checkpoint(name), build, 4) - alone) < rms(alone - exact)


@pytest.mark.parametrize("bits", [pytest.param(8, marks=pytest.mark.slow), 4])
def test_weights_that_are_rounded_at_load_lose_no_more_than_on_one_rank(checkpoint, bits):
    folder = checkpoint("biases")
    exact = logits(folder, torch.float32, 1)
    alone, two, four = (rms(logits(folder, BUILDS[0], n, bits) - exact) for n in (1, 2, 4))
    assert max(two, four) < 1.25 * alone
    assert min(two, four) > 1.25 * rms(logits(folder, BUILDS[0], 2) - exact)


@pytest.mark.parametrize(
    "name",
    ["gpt_oss", *(pytest.param(n, marks=pytest.mark.slow) for n in ("llama4_scout", "olmo3"))],
)
def test_on_the_hpu_back_end(checkpoint, name):
    exact = logits(checkpoint(name), torch.float32, 1)
    np.testing.assert_allclose(logits(checkpoint(name), "hpu", 2), exact, atol=1e-4, rtol=0)
