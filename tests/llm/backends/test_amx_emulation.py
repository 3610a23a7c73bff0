"""The emulation that tests the amx build on other processors, against the real instructions."""

import pytest
import torch

from llm.ops.linear import linear
from tests.support.kernels import BUILDS
from tests.support.ops import Kernels, random_matrix

pytestmark = pytest.mark.skipif("amx" not in BUILDS, reason="this processor has no AMX")


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("rows", [1, 5, 16, 75])
def test_a_matmul_has_the_same_bits(bits, rows):
    args = (linear, torch.randn(rows, 1410), random_matrix(70, 1410))
    real, emulated = (Kernels(build, bits=bits, threads=2) for build in ("amx", "amx_emulated"))
    assert torch.equal(emulated.run(*args), real.run(*args))
