"""Every family and option on a random checkpoint, against transformers in fp32."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm.cache.specs import RecurrentState
from llm.errors import LoadError
from llm.layers.block import declared
from llm.layers.moe import Moe
from llm.models.config import read_config
from llm.models.registry import describe
from llm.weights.checkpoint import Checkpoint
from tests.support.engine import random_prompt
from tests.support.families import OTHERS, VARIANTS
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import make_small

# Long chunks, and single tokens across the edges of pages, windows and attention chunks.
ENDS = [1, 2, 33, *range(98, 103), 255, 256, 257, *range(310, 321, 2)]
TOKENS = random_prompt(ENDS[-1])
# Rounding now and then sends a token to another expert, in transformers too.
MOST_REROUTED = 2
# For each width of weights: a multiple of the yardstick, and a share of the logits' spread.
MOST_QUANTIZED_ERROR = {8: (4.5, 0.08), 4: (45, 0.65)}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    folder = make_small(tmp_path_factory.mktemp(request.param), **VARIANTS[request.param])
    exact = transformers_logits(folder, torch.float32, TOKENS, ENDS)
    decoder = describe(read_config(Checkpoint(str(folder))))

    def error(logits):
        errors = sorted(map(rms, logits - exact))
        return rms(errors[:-MOST_REROUTED] if declared(Moe, decoder) else errors)

    def logits(build, bits=16):
        # On models this small a second thread mostly waits, so only the best build gets one.
        threads = 2 if (build, bits) == (BUILDS[0], 16) else 1
        return our_logits(folder, build, TOKENS, ENDS, bits, threads=threads)

    yardstick = error(transformers_logits(folder, torch.bfloat16, TOKENS, ENDS))
    return SimpleNamespace(
        logits=logits, decoder=decoder, exact=exact, error=error, yardstick=yardstick
    )


def test_the_definitions_give_transformers_logits(model):
    ours = model.logits(torch.float32)
    np.testing.assert_allclose(ours, model.exact, atol=1e-4, rtol=0)


def test_the_hpu_back_end_gives_them_too_unless_a_layer_is_recurrent(model):
    if declared(RecurrentState, model.decoder):
        with pytest.raises(LoadError, match=r"needs the op causal_conv.* the hpu back end lacks"):
            model.logits("hpu")
    else:
        ours = model.logits("hpu")
        np.testing.assert_allclose(ours, model.exact, atol=1e-4, rtol=0)


def test_every_build_is_as_close_to_fp32_as_transformers_bf16_is(model):
    for build in BUILDS:
        assert model.error(model.logits(build)) <= model.yardstick, build


def test_the_error_of_quantized_weights_fits_their_width(model):
    for bits, (multiple, share) in MOST_QUANTIZED_ERROR.items():
        error = model.error(model.logits(BUILDS[0], bits))
        assert error <= min(multiple * model.yardstick, share * model.exact.std()), bits


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_architectures_run_on_transformers_classes(model_type, tmp_path):
    folder = make_small(tmp_path, model_type, **OTHERS[model_type])
    tokens, ends = random_prompt(100), [1, 2, 33, 99, 100]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, ends), exact, atol=1e-3)
