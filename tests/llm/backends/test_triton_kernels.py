"""The Triton kernels in the interpreter, against the ops' definitions."""

import numpy as np
import pytest
import torch

from tests.support.cards.workload import prompt
from tests.support.families import VARIANTS
from tests.support.logits import our_logits
from tests.support.models import make_small


@pytest.mark.parametrize(
    "variant", ["biases", "phi3", "gemma3", "qwen3_moe", "granite_4_no_rope", "granite_4_moe"]
)
def test_whole_passes_match_the_reference(variant, tmp_path):
    folder, tokens, ends = make_small(tmp_path, **VARIANTS[variant]), prompt(10), [9, 10]
    expected = our_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "cuda", tokens, ends), expected, atol=1e-4)
