import numpy as np
import pytest

from llm.errors import GenerationError
from llm.runner.sampling.logits_processor import LogitsProcessor


def apply(result):
    logits = np.zeros(3, np.float32)
    LogitsProcessor(lambda tokenizer: lambda *arguments: result, None).apply([], [], logits)
    return logits


def test_minus_infinity_bans_a_token():
    logits = apply([1, -np.inf, 2])
    assert np.isfinite(logits).all()
    assert logits.argsort().tolist() == [1, 0, 2]


@pytest.mark.parametrize("result", [2, [0, 0], [0, np.nan, 0], [0, np.inf, 0], [-np.inf] * 3])
def test_what_cannot_be_sampled_is_the_hooks_fault(result):
    with pytest.raises(GenerationError, match="logits processor"):
        apply(result)
