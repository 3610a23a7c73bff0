"""Whole models in quantized safetensors, against transformers on the same weights in float32."""

from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from llm.errors import LoadError
from llm.weights.checkpoint import Checkpoint
from tests.support.families import VARIANTS, draw_like_trained
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import make_small
from tests.support.packers import SCHEMES, is_projection, quantize_model

TOKENS, ENDS = list(range(5, 290, 15)), [12, 19]
WIDTHS = {"hidden_size": 160, "intermediate_size": 96, "edit": draw_like_trained}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
EXPERT_WIDTH = {"moe_intermediate_size": 64}
# With a choice of experts, rounding now and then sends a token to another one.
ALL_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 5}
MODELS = {
    "dense": VARIANTS["qwen2"] | HEADS,
    "experts": VARIANTS["qwen3_moe"] | HEADS | EXPERT_WIDTH | ALL_EXPERTS,
    "phi3": VARIANTS["phi3"] | HEADS | {"partial_rotary_factor": 0.5},
    "latent": VARIANTS["deepseek_v3"] | EXPERT_WIDTH | {"q_lora_rank": 64, "kv_lora_rank": 64},
    "granite": VARIANTS["granite_moe"] | HEADS,
    "qwen3_vl": VARIANTS["qwen3_vl_moe"] | EXPERT_WIDTH,
    "gpt_oss": VARIANTS["gpt_oss"],
    "llama4": VARIANTS["llama4_maverick"] | {"intermediate_size_mlp": 96},
}
QUICK = {("dense", "awq"), ("experts", "gptq_act_order"), ("experts", "modelopt_nvfp4")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @cache
    def make(model):
        config = MODELS[model] | WIDTHS
        if model in ("gpt_oss", "llama4"):  # Only the family tells the axes of a square stack.
            config["intermediate_size"] = config["hidden_size"]
        return make_small(tmp_path_factory.mktemp(model), **config)

    return make


def is_stack(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj", "put_linear.weight"))


def assert_same_logits(quantized, expected):
    """The cpu back end rounds the activations, which the torch back end in float32 does not."""
    for build, tolerance in ((torch.float32, 1e-4), (BUILDS[0], 0.06)):
        actual = our_logits(quantized, build, TOKENS, ENDS)
        assert rms(actual - expected) < tolerance * rms(expected), build


def check(quantized, reference):
    assert_same_logits(quantized, transformers_logits(reference, torch.float32, TOKENS, ENDS))


@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        pytest.param(model, scheme, marks=() if (model, scheme) in QUICK else pytest.mark.slow)
        for model, schemes in {
            "dense": SCHEMES.keys() - {"mxfp4"},
            "experts": SCHEMES.keys() - {"mxfp4"},
            "phi3": ["awq", "gptq_act_order"],
            "latent": ["fp8", "gptq_act_order", "compressed_int4"],
        }.items()
        for scheme in sorted(schemes)
    ],
)
def test_logits(original, model, scheme, tmp_path):
    check(*quantize_model(original(model), tmp_path, SCHEMES[scheme]))


@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        ("llama4", "fbgemm_fp8"),
        pytest.param("llama4", "fp8", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "fp8", marks=pytest.mark.slow),
        pytest.param("granite", "compressed_fp8_channels", marks=pytest.mark.slow),
    ],
)
def test_logits_with_stacked_experts(original, model, scheme, tmp_path):
    folder = original(model)
    stacks = [x for name, x in load_file(folder / "model.safetensors").items() if is_stack(name)]
    assert stacks
    # Qwen3-VL's may be saved either way. A stack of ups is first or last by its hidden size.
    is_transposed = model == "llama4" or any(x.shape[1:] == (160, 128) for x in stacks)

    def is_chosen(name):
        return is_stack(name) or ("visual" not in name and is_projection(name))

    check(*quantize_model(folder, tmp_path, SCHEMES[scheme], is_chosen, is_transposed))


@torch.no_grad()
def test_gpt_oss_equals_transformers_on_the_same_file(original, tmp_path):
    quantized, _ = quantize_model(original("gpt_oss"), tmp_path, SCHEMES["mxfp4"], is_stack, True)
    model = AutoModelForCausalLM.from_pretrained(
        quantized,
        dtype=torch.float32,
        quantization_config=Mxfp4Config(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
    ).float()
    expected = model(torch.tensor([TOKENS])).logits[0, torch.tensor(ENDS) - 1]
    assert_same_logits(quantized, expected.numpy())


@pytest.mark.slow
def test_a_quantized_embedding_and_output_matrix(original, tmp_path):
    def is_chosen(name):
        return name.endswith(("embed_tokens.weight", "lm_head.weight"))

    check(*quantize_model(original("dense"), tmp_path, SCHEMES["compressed_int4"], is_chosen))


@pytest.mark.parametrize("model", ["gpt_oss", "latent"])
def test_a_load_reads_no_stack_and_no_header_again_for_each_matrix(original, model, monkeypatch):
    folder = original(model)
    opened = mock.Mock(wraps=safe_open)
    monkeypatch.setattr("llm.weights.safetensors_source.safe_open", opened)
    with mock.patch.object(Checkpoint, "read", autospec=True, side_effect=Checkpoint.read) as read:
        our_logits(folder, torch.float32, TOKENS, ENDS)
    # Latent attention reads one matrix for its keys, and again for its values.
    assert max(Counter(call.args[1] for call in read.call_args_list).values()) <= 2
    assert opened.call_count == 2


def test_a_scale_that_changes_the_inputs_is_not_skipped(original, tmp_path):
    quantized, _ = quantize_model(original("dense"), tmp_path, SCHEMES["modelopt_nvfp4"])
    path, name = quantized / "model.safetensors", "model.layers.0.mlp.up_proj.pre_quant_scale"
    save_file(load_file(path) | {name: torch.ones(160)}, path)
    with pytest.raises(LoadError, match="pre_quant_scale"):
        our_logits(quantized, torch.float32, TOKENS, ENDS)


def test_the_transformers_back_end_refuses_quantized_weights(original, tmp_path):
    quantized, _ = quantize_model(original("dense"), tmp_path, SCHEMES["modelopt_fp8"])
    with pytest.raises(LoadError, match="quantized"):
        our_logits(quantized, "transformers", TOKENS, ENDS)
