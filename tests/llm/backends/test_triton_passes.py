"""Whole passes on the Triton kernels in the interpreter, against the `torch` back end."""

import numpy as np
import pytest
import torch

from tests.support.cards.workload import prompt
from tests.support.families import VARIANTS
from tests.support.logits import our_logits
from tests.support.models import make_small

# A sigmoid's exponential may overflow, and the interpreter's NumPy warns of that.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

QUICK = ["biases", "qwen3_5_moe", "gemma4_moe", "deepseek_v3"]


@pytest.mark.parametrize(
    "variant",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS],
)
def test_whole_passes_match_the_reference(variant, tmp_path):
    folder, tokens, ends = make_small(tmp_path, **VARIANTS[variant]), prompt(3), [2, 3]
    expected = our_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "cuda", tokens, ends), expected, atol=1e-4)
