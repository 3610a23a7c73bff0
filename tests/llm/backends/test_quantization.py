"""Every build and width of the kernels, against the torch back end in fp32."""

from functools import cache

import numpy as np
import pytest
import torch

from tests.support.engine import random_prompt
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms
from tests.support.models import make_checkpoint

TOKENS, ENDS = random_prompt(60), [1, 2, 13, 40, 60]
# As a share of the logits' spread.
MOST_ERROR = {16: 0.02, 8: 0.07, 4: 0.4}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Tied, with biases, a column of zeros, and small weights for an input that is huge."""

    def edit(model):
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[3] *= 50
            layer.mlp.gate_proj.weight[:, 3] /= 50
            layer.mlp.up_proj.weight[:, 3] /= 50
            layer.mlp.down_proj.weight[:, 5] = layer.self_attn.o_proj.weight[7] = 0

    config = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    return make_checkpoint(tmp_path_factory.mktemp("uneven"), edit=edit, **config)


@cache
def exact(folder):
    return our_logits(folder, torch.float32, TOKENS, ENDS)


@pytest.mark.parametrize("bits", MOST_ERROR)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("model", ["tiny", "tiny_experts", "uneven"])
def test_the_error_fits_the_width(model, build, bits, request):
    folder = request.getfixturevalue(model)
    errors = our_logits(folder, build, TOKENS, ENDS, bits) - exact(folder)
    # The median, since rounding now and then sends a token to another expert.
    assert np.median([rms(error) for error in errors]) <= MOST_ERROR[bits] * np.std(exact(folder))


@pytest.mark.parametrize("huge", [3e19, float("inf"), float("nan")])
def test_a_huge_weight_in_an_unused_row_spoils_nothing_else(tmp_path, huge):
    def edit(model):
        model.model.embed_tokens.weight[0, 3] = huge

    assert 0 not in TOKENS
    folder = make_checkpoint(tmp_path, edit=edit, tie_word_embeddings=False)
    errors = our_logits(folder, BUILDS[0], TOKENS, ENDS, 8) - exact(folder)
    assert rms(errors) <= MOST_ERROR[8] * np.std(exact(folder))
