"""The ways in which published checkpoints differ from what `save_pretrained` writes today."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm.errors import LoadError
from tests.support.engine import random_prompt
from tests.support.families import OTHER_WRAPPERS, VARIANTS
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms, transformers_logits
from tests.support.models import edit_json, make_small

TOKENS, ENDS = random_prompt(20), [1, 10, 19, 20]


def rewrite(folder, change):
    """`change` maps the stored tensors to others, which must differ in a name or a shape."""
    path = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = {name: tensor.contiguous().clone() for name, tensor in change(dict(stored)).items()}
    assert {n: t.shape for n, t in changed.items()} != {n: t.shape for n, t in stored.items()}
    save_file(changed, path, metadata={"format": "pt"})


def adding(*names):
    return lambda tensors: tensors | {name: torch.ones(3) for name in names}


def renaming(*changes):
    def rename(name):
        for pattern, replacement in changes:
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def stacking(**modules):
    """Turns experts that are stored one by one into the named stacks of their `modules`."""

    def stack(tensors):
        owners = {name.split(".experts.0.")[0] for name in tensors if ".experts.0." in name}
        for owner in owners:
            numbers = re.findall(rf"{owner}\.experts\.(\d+)", " ".join(tensors))
            for stacked, parts in modules.items():
                experts = [
                    torch.cat([tensors.pop(f"{owner}.experts.{i}.{part}.weight") for part in parts])
                    for i in sorted(set(map(int, numbers)))
                ]
                tensors[f"{owner}.experts.{stacked}"] = torch.stack(experts)
        return tensors

    return stack


def transposing_experts(tensors):
    return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}


GATED_STACKS = stacking(gate_up_proj=["gate_proj", "up_proj"], down_proj=["down_proj"])
LAYOUTS = {
    "stacked experts": ("qwen3_5_moe", GATED_STACKS),
    "stacked experts beside shared ones": ("deepseek_v3", GATED_STACKS),
    "stacked experts of LFM2": ("lfm2_moe", stacking(gate_up_proj=["w1", "w3"], down_proj=["w2"])),
    "stacked experts without gates": (
        "nemotron_3",
        stacking(up_proj=["up_proj"], down_proj=["down_proj"]),
    ),
    "transposed experts": ("qwen3_vl_moe", transposing_experts),
    "model for backbone": ("nemotron_h", renaming((r"^backbone\.", "model."))),
    "the newer root of a wrapper": (
        "ministral3",
        renaming(
            (r"^language_model\.model\.", "model.language_model."),
            (r"^language_model\.lm_head", "lm_head"),
            (r"^(vision_tower|multi_modal_projector)", r"model.\1"),
        ),
    ),
    "MTP of Qwen": ("qwen3_5", adding("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")),
    "MTP of Nemotron": ("nemotron_3", adding("mtp.layers.0.eh_proj.weight")),
    "MTP of DeepSeek": ("deepseek_v3", adding("model.layers.2.shared_head.head.weight")),
    "MTP of GLM": ("glm4_moe", adding("model.layers.2.eh_proj.weight")),
    "MTP of GLM Flash": ("glm4_flash", adding("model.layers.2.embed_tokens.weight")),
    "keys and values of sharing layers": (
        "gemma4_shared_kv",
        adding(*(f"model.layers.3.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm"))),
    ),
    "audio": ("gemma4_moe", adding("model.audio_tower.x.weight", "model.embed_audio.x.weight")),
    "RoPE's frequencies": ("tied", adding("model.layers.0.self_attn.rotary_emb.inv_freq")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_gives_the_same_logits(layout, tmp_path):
    variant, change = LAYOUTS[layout]
    folder = make_small(tmp_path, **VARIANTS[variant])
    expected = our_logits(folder, BUILDS[0], TOKENS, ENDS)
    rewrite(folder, change)
    np.testing.assert_array_equal(our_logits(folder, BUILDS[0], TOKENS, ENDS), expected)


@pytest.mark.parametrize(("variant", "wrapper"), OTHER_WRAPPERS.items())
def test_a_text_model_runs_inside_its_other_wrappers(variant, wrapper, tmp_path):
    folder = make_small(tmp_path, **VARIANTS[variant], wrapper=wrapper)
    exact = transformers_logits(folder, torch.float32, TOKENS, ENDS)
    if wrapper["model_type"] == "kimi_k25":
        # transformers saves the text model's layers under the name that only the tower's have.
        rewrite(
            folder, renaming((r"^language_model\.model\.blocks", "language_model.model.layers"))
        )
    np.testing.assert_allclose(our_logits(folder, torch.float32, TOKENS, ENDS), exact, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),  # The config has one MTP layer.
        ("gemma4", "model.layers.1.self_attn.v_proj.weight"),  # Its keys serve as values.
        ("qwen3_vl", "model.audio_tower.x.weight"),  # This family has no such tower.
        ("tied", "model.layers.0.mlp.up_proj.weight_scale"),
    ],
)
def test_any_other_unread_tensor_is_refused(variant, name, tmp_path):
    rewrite(make_small(tmp_path, **VARIANTS[variant]), adding(name))
    with pytest.raises(LoadError, match=f"hold {name}, which"):
        our_logits(tmp_path, BUILDS[0], TOKENS, ENDS)


@pytest.mark.parametrize("variant", ["sharded", "qwen3_vl", "ministral3"])
def test_a_stored_output_matrix_is_used_although_the_config_is_tied(variant, tmp_path):
    folder = make_small(tmp_path, **VARIANTS[variant])
    untied = transformers_logits(folder, torch.float32, TOKENS, ENDS)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    exact = transformers_logits(folder, torch.float32, TOKENS, ENDS)
    np.testing.assert_array_equal(exact, untied)
    np.testing.assert_allclose(our_logits(folder, torch.float32, TOKENS, ENDS), exact, atol=1e-4)
    assert rms(our_logits(folder, BUILDS[0], TOKENS, ENDS) - exact) <= 0.03 * exact.std()


def test_each_expert_of_each_layer_has_its_own_biases(tmp_path):
    def leave_only_biases(model):
        for layer in model.model.layers:
            experts = layer.mlp.experts
            experts.gate_up_proj.zero_()
            experts.gate_up_proj_bias.normal_()
            experts.down_proj_bias.normal_()

    # With every expert in use, no rounding can tip the router's choice.
    all_active = {"num_local_experts": 4, "num_experts_per_tok": 4}
    folder = make_small(tmp_path, **VARIANTS["gpt_oss"] | all_active | {"edit": leave_only_biases})
    exact = transformers_logits(folder, torch.float32, TOKENS, ENDS)
    assert rms(our_logits(folder, BUILDS[0], TOKENS, ENDS) - exact) <= 0.02 * exact.std()


def test_a_bias_that_only_one_layer_lacks_is_named(tmp_path):
    folder, name = make_small(tmp_path, attention_bias=True), "model.layers.1.self_attn.q_proj.bias"
    tensors = load_file(folder / "model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(LoadError, match=f"lack {name}"):
        our_logits(folder, "torch", [5, 6], [2])
