"""Our logits against transformers' in fp32, with transformers' own bf16 as the yardstick."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engine import random_prompt
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import GPT2, GRANITE, GRANITE_MOE, SMOL, folder_of, make_checkpoint

SHORT = [*range(10, 200, 19), 201, 202]
LONG = [*range(2005, 2050, 6), 2048, 2049, 2050]

GRANITE_SCALES = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.4,
    "logits_scaling": 2,
    "hidden_size": 70,
}
GRANITE_4 = GRANITE_SCALES | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 50,
    "mamba_n_heads": 10,
    "mamba_d_head": 14,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 7,
    "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
}
PHI_3 = {"pad_token_id": 0, "original_max_position_embeddings": 128}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 270, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 34}
OTHERS = {
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0},
    "gpt_neox": {},
    "olmo2": {},
    "starcoder2": {"sliding_window": 40},
    "llama": {"hidden_act": "relu"},
}
VARIANTS = {
    "sharded": {"shard_size": "100KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no_grouping": {"num_key_value_heads": 5},
    "wide_heads": {"head_dim": 256, "initializer_range": 0.05},
    "llama3_rope": {"rope_parameters": LLAMA_3},
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "yarn_rope": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
        }
    },
    "longrope": {"model_type": "phi3", **PHI_3, "rope_parameters": LONG_ROPE},
    "mistral": {"model_type": "mistral", "sliding_window": 50},
    "qwen2": {"model_type": "qwen2", **SECOND_LAYER_SLIDES},
    "qwen3": {"model_type": "qwen3"},
    "phi3": {"model_type": "phi3", **PHI_3, "sliding_window": 300, "partial_rotary_factor": 0.6},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 20,
    },
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen3_moe": {"model_type": "qwen3_moe", **QWEN_EXPERTS, "mlp_only_layers": [0]},
    "qwen3_moe_normalized": {"model_type": "qwen3_moe", **QWEN_EXPERTS, "norm_topk_prob": True},
    "granite_moe": {"model_type": "granitemoe", **GRANITE_SCALES, **EXPERTS},
    "granite_4_moe": {"model_type": "granitemoehybrid", **GRANITE_4 | EXPERTS},
    "granite": {"model_type": "granite", **GRANITE_SCALES},
    "granite_4": {"model_type": "granitemoehybrid", "position_embedding_type": "rope", **GRANITE_4},
    "granite_4_no_rope": {"model_type": "granitemoehybrid", **GRANITE_4},
}


def real_text(folder, length):
    return AutoTokenizer.from_pretrained(folder).encode(topics["types"][:20000])[:length]


@cache
def references(model):
    folder = folder_of(model)
    tokens = real_text(folder, LONG[-1])
    exact, rounded = (
        transformers_logits(folder, dtype, tokens, SHORT + LONG, attention="sdpa")
        for dtype in (torch.float32, torch.bfloat16)
    )
    return tokens, exact, rounded


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_real_models_are_as_close_to_fp32_as_bf16_is(model, build):
    tokens, exact, rounded = references(model)
    parts = {"short": slice(len(SHORT)), "long": slice(len(SHORT), None)}
    if (model, build) == (GRANITE, "portable"):  # It would take minutes.
        del parts["long"]
    ours = our_logits(folder_of(model), build, tokens, SHORT + LONG * ("long" in parts))
    for name, part in parts.items():
        error, yardstick = rms(ours[part] - exact[part]), rms((rounded - exact)[part])
        print(f"{model} {build} {name}: RMS error {error:.4f}, transformers' bf16 {yardstick:.4f}")
        assert error <= yardstick


@pytest.mark.parametrize("model", [SMOL, GRANITE])
def test_the_torch_back_end_matches_real_models(model):
    tokens, exact, rounded = references(model)
    in_fp32 = our_logits(folder_of(model), torch.float32, tokens, SHORT + LONG)
    np.testing.assert_allclose(in_fp32, exact, atol=0.005)
    short = slice(len(SHORT))
    in_bf16 = our_logits(folder_of(model), torch.bfloat16, tokens, SHORT)
    assert rms(in_bf16 - exact[short]) <= 1.5 * rms((rounded - exact)[short])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_and_option_on_odd_shapes(variant, tmp_path):
    folder = make_checkpoint(tmp_path, **VARIANTS[variant])
    assert (folder / "model.safetensors.index.json").exists() == (variant == "sharded")
    tokens, ends = random_prompt(600), [1, 2, 33, 255, 256, 257, 599, 600]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    yardstick = rms(transformers_logits(folder, torch.bfloat16, tokens, ends) - exact)
    np.testing.assert_allclose(our_logits(folder, torch.float32, tokens, ends), exact, atol=1e-3)
    for build in BUILDS:
        assert rms(our_logits(folder, build, tokens, ends) - exact) <= yardstick, build


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_architectures_run_on_transformers_classes(model_type, tmp_path):
    folder = make_checkpoint(tmp_path, model_type, **OTHERS[model_type])
    tokens, ends = random_prompt(100), [1, 2, 33, 99, 100]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, ends), exact, atol=1e-3)


def test_real_gpt2():
    folder = folder_of(GPT2)
    tokens = real_text(folder, SHORT[-1])
    exact = transformers_logits(folder, torch.float32, tokens, SHORT)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, SHORT), exact, atol=0.005)


def test_a_real_mixture_of_experts():
    folder = folder_of(GRANITE_MOE)
    tokens, ends = real_text(folder, 96), list(range(2, 97, 2))
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    yardstick = rms(transformers_logits(folder, torch.bfloat16, tokens, ends) - exact)
    error = rms(our_logits(folder, BUILDS[0], tokens, ends) - exact)
    print(f"{GRANITE_MOE}: RMS error {error:.4f}, transformers' bf16 {yardstick:.4f}")
    assert error <= yardstick
