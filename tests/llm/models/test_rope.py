"""RoPE scalings that change how long a model's context is."""

import numpy as np
import pytest
import torch

from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.engine import Harness, job, random_prompt
from tests.support.families import real_shape, yarn
from tests.support.logits import transformers_logits
from tests.support.models import make_small

FP32 = {"backend": "torch", "dtype": "float32"}
PHI_4_MINI = real_shape(
    "phi3",
    hidden_size=128,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=128,
    tie_word_embeddings=True,
    max_position_embeddings=131072,
    original_max_position_embeddings=4096,
    sliding_window=262144,
    rope_parameters={
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 48,
        "long_factor": np.geomspace(1, 48, 48).tolist(),
    },
)


def test_longrope_follows_each_requests_length_and_keeps_their_caches_apart(tmp_path):
    folder, long = make_small(tmp_path, **PHI_4_MINI), random_prompt(4100)
    with Harness(folder, slots=1, **FP32) as harness:
        assert harness.engine.core.runner.capacity.max_model_len == 131072
        for prompt in (long[:160], long, long[:600]):
            [result] = harness.run(job(prompt, max_tokens=1))
            exact = transformers_logits(folder, torch.float32, prompt, [len(prompt)], "sdpa")
            np.testing.assert_allclose(result.logits, exact, atol=1e-3)


def test_yarn_allows_a_context_beyond_the_configs_own(tmp_path):
    config = {"max_position_embeddings": 32768, "rope_parameters": yarn(1e6, 4.0, 32768)}
    folder = make_small(tmp_path, "qwen2", **config)

    def context(**settings):
        loader = RunnerLoader(EngineSettings(model=str(folder), **settings), Device())
        return loader.load(slot_count=1).capacity.max_model_len

    assert context() == 32768
    assert context(max_model_len=131072) == 131072
    with pytest.raises(LoadError, match="limit is 131072"):
        context(max_model_len=131073)
