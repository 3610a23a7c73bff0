"""Two ranks on stand-ins for cards, with their collectives inside graphs and compiled layers."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch

from tests.llm.sharding.conftest import SHARDABLE
from tests.support.cards.collectives import run_rank
from tests.support.engine import random_prompt
from tests.support.logits import our_logits, rms
from tests.support.models import make_small

TOKENS, ENDS = random_prompt(15), [13, 14, 15]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tolerance"), [("nvidia", 1e-4), ("gaudi", 0.05), ("compiled_gaudi", 0.05)]
)
def test_both_hold_the_same_graphs_and_give_the_logits_of_one_rank(tmp_path, kind, tolerance):
    # With a choice of experts, rounding now and then sends a token to another one.
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 1}
    folder = make_small(tmp_path / "model", **SHARDABLE["mixtral"] | experts)
    exact = our_logits(folder, torch.float32, TOKENS, ENDS)
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        arguments = (2, kind, folder, tmp_path / "store", TOKENS, ENDS)
        ranks = [processes.submit(run_rank, index, *arguments) for index in range(2)]
        (logits, graphs, steps), (other_logits, other_graphs, _) = (x.result() for x in ranks)
    assert rms(logits - exact) < tolerance * exact.std()
    assert np.array_equal(logits, other_logits)
    assert graphs == other_graphs
    assert steps["decode"]["replay"] == 2
    assert steps["prefill"]["eager" if kind == "nvidia" else "replay"] == 1
