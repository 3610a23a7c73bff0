import numpy as np

from llm.runner.sampling.penalties import Penalties, penalty_settings
from tests.support.engine import job


def penalized(generated, **fields):
    penalties = Penalties(penalty_settings(job([0, 1], **fields)), vocab_size=5)
    for token in generated:
        penalties.observe(token)
    logits = np.array([4, -4, 4, 4, 4], np.float32)
    penalties.apply(logits)
    return logits.tolist()


def test_presence_and_frequency_count_generated_tokens_only():
    assert penalized([2, 3, 3], presence_penalty=1, frequency_penalty=0.5) == [4, -4, 2.5, 2, 4]


def test_repetition_counts_the_prompt_too_and_comes_before_the_bias():
    assert penalized([3, 3], repetition_penalty=2, logit_bias={0: 10}) == [12, -8, 4, 2, 4]
