"""Conversations, long contexts and texts that outgrow their RoPE, through a real engine."""

import numpy as np
import pytest
import torch

from tests.support.engine import Harness, job, random_prompt
from tests.support.families import VARIANTS
from tests.support.logits import transformers_logits
from tests.support.models import make_small


@pytest.mark.parametrize("variant", ["qwen3_5", "granite_4_mamba", "lfm2", "gemma4"])
def test_ten_turns_each_recompute_at_most_64_shared_tokens_and_give_the_same_bits(
    variant, tmp_path
):
    folder = make_small(tmp_path, **VARIANTS[variant] | {"max_position_embeddings": 2048})
    prompt, shared, recomputed = random_prompt(99), 0, []
    with Harness(folder) as harness:
        for turn in range(10):
            [result] = harness.run(last := job(prompt, 70 + turn, temperature=1, seed=turn))
            recomputed.append(shared - result.usage.cached_tokens)
            # A template keeps the reply, or drops it and the marker that opened it, as reasoning.
            history = [*prompt, *result.tokens] if turn % 2 else prompt[:-3]
            prompt, shared = [*history, 7, *random_prompt(20 + turn, turn + 1)], len(history)
    assert all(0 <= tokens <= 64 for tokens in recomputed), recomputed
    with Harness(folder) as fresh:
        assert fresh.run(last)[0].same_as(result)


def test_at_32k_tokens_a_sliding_layer_holds_only_its_window(tmp_path):
    length, window, held = 32768, 128, []
    shape = {"num_attention_heads": 1, "head_dim": 32, "max_position_embeddings": length + 2}
    config = VARIANTS["gemma3"] | shape | {"sliding_window": window}
    with Harness(make_small(tmp_path, **config), slots=1) as harness:
        accept = harness.contexts[0].accept

        def note_and_accept(*arguments):
            held.append(harness.engine.stats().cache_bytes)
            return accept(*arguments)

        harness.contexts[0].accept = note_and_accept
        harness.run(job(random_prompt(length), 2))
    token_bytes = 2 * 32 * 2  # A key and a value, in bf16.
    assert held == [
        {"paged": length * token_bytes, "window_128": window * token_bytes},
        {"paged": (length + 32) * token_bytes, "window_128": (window + 32) * token_bytes},
    ]


@pytest.mark.parametrize("speculation", ["off", "ngram"])
def test_longrope_follows_each_requests_length_as_it_grows(speculation, tmp_path):
    folder, few = make_small(tmp_path, **VARIANTS["longrope"]), dict.fromkeys([50, 60], 99)
    prompt = random_prompt(110)  # The short factors end at 128 tokens.
    with Harness(folder, backend="torch", dtype="float32", speculation=speculation) as harness:
        [result] = harness.run(job(prompt, 24, logit_bias=few))
        text = [*prompt, *result.tokens]
        other = random_prompt(100, seed=1)
        cached = [
            harness.run(job(each, 1))[0].usage.cached_tokens
            for each in (text, prompt, other, other + prompt)
        ]
    for length in (110, 128, 129, 133):
        [expected] = transformers_logits(folder, torch.float32, text[:length], [length])
        np.testing.assert_allclose(result.logits[length - 110][100:], expected[100:], atol=1e-3)
    # Pages that were computed with one set of factors never serve the other.
    assert cached == [128, 96, 0, 0]
