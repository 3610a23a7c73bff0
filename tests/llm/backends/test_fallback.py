"""The `transformers` back end, on small random checkpoints."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.olmo2 import modeling_olmo2

from llm.backends.device import Device
from llm.errors import LoadError
from llm.runner_loading import RunnerLoader
from llm.settings import EngineSettings
from tests.support.cards.tape import tensors_in
from tests.support.engine import random_prompt
from tests.support.families import OTHERS, VARIANTS
from tests.support.logits import open_runner, our_logits, scattered_stepper, transformers_logits
from tests.support.models import edit_json, make_small

# transformers multiplies experts only in widths that are multiples of 16 bytes.
EXPERT_WIDTHS = {"gpt_oss": {"intermediate_size": 32}, "gemma4_moe": {"moe_intermediate_size": 32}}
# In bfloat16, rounding alone changes its logits by about a fifth of their spread.
GEMMA_4 = {"num_hidden_layers": 12, "head_dim": 256, "hidden_size_per_layer_input": 0}


def loader(folder, **settings):
    settings = {"backend": "transformers", "device": "cpu", "max_model_len": 64} | settings
    return RunnerLoader(EngineSettings(model=str(folder), **settings), Device())


def assert_gives_transformers_logits(folder):
    tokens, ends = random_prompt(150), [1, 33, 90, 149, 150]
    exact = transformers_logits(folder, torch.float32, tokens, ends)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, ends), exact, atol=1e-3)


def add_tensor(folder, name, tensor):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: tensor}, path, metadata={"format": "pt"})


@pytest.mark.parametrize("variant", ["ministral3", "qwen3_vl", "gemma4_moe"])
def test_a_wrapper_runs_its_text_model(variant, tmp_path):
    assert_gives_transformers_logits(
        make_small(tmp_path, **VARIANTS[variant] | EXPERT_WIDTHS.get(variant, {}))
    )


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(VARIANTS["gpt_oss"] | EXPERT_WIDTHS["gpt_oss"], id="sinks"),
        pytest.param(VARIANTS["gemma4_shared_kv"], id="shared_keys"),
        pytest.param({"sliding_window": 20}, id="a_window_that_the_class_ignores"),
        pytest.param({"model_type": "nemotron"}, id="no_arguments_handed_down"),
    ],
)
def test_attention_follows_the_class(config, tmp_path):
    assert_gives_transformers_logits(make_small(tmp_path, **config))


def test_windowed_layers_get_a_cache_group_of_their_own(tmp_path):
    runner = loader(make_small(tmp_path, "gemma2", **OTHERS["gemma2"])).load(1)
    assert {group.name for group in runner.backend.cache_layout.groups} == {"paged", "window_40"}


def test_a_tied_config_uses_a_stored_output_matrix_that_differs(tmp_path):
    folder = make_small(tmp_path, "olmo2", tie_word_embeddings=False)
    tokens = random_prompt(5)
    untied = transformers_logits(folder, torch.float32, tokens, [5])
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_allclose(our_logits(folder, "transformers", tokens, [5]), untied, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 1}, "hold model.layers.1.* which config.json has no use for"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 92}, r"down_proj.weight has shape \[70, 90\].* \[70, 92\]"),
    ],
)
def test_weights_that_do_not_match_the_config_are_named(changes, cause, tmp_path):
    edit_json(make_small(tmp_path, "olmo2") / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        loader(tmp_path).load(1)


@pytest.mark.parametrize("name", ["vision_tower.weight", "model.layers.0.rotary_emb.inv_freq"])
def test_towers_and_what_the_class_ignores_may_stay_unread(name, tmp_path):
    add_tensor(make_small(tmp_path, "olmo2"), name, torch.ones(7))
    assert_gives_transformers_logits(tmp_path)


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        ({"model_type": "distilbert"}, "no class for generating text"),
        ({"model_type": "falcon"}, "FalconForCausalLM, whose attention is built in"),
        ({"model_type": "bert"}, "attention that is not causal"),
        ({"model_type": "jamba"}, "Mamba or linear attention layers"),
        ({"model_type": "llama4_text"}, "chunked attention layers"),
        ({"model_type": "olmo2", "hidden_act": "made_up"}, "its class rejects .*made_up"),
    ],
)
def test_what_cannot_run_is_refused_from_the_config_alone(config, feature, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(LoadError, match=f"the transformers back end does not support .*{feature}"):
        loader(tmp_path)


def test_a_refusal_also_names_what_the_own_blocks_lack(tmp_path):
    config = {"model_type": "llama4_text", "hidden_act": "relu"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"the activation 'relu', and .* chunked attention"):
        loader(tmp_path, backend="auto")


@pytest.mark.parametrize("seed", range(2))
def test_the_probe_tolerates_a_model_that_magnifies_rounding(seed, tmp_path):
    def redraw(model):
        torch.manual_seed(seed)
        for matrix in (each for each in model.parameters() if each.ndim == 2):
            matrix.normal_(std=0.15)

    folder = make_small(tmp_path, "gemma4_text", **GEMMA_4, edit=redraw)
    assert loader(folder).load(1).backend.description == "transformers, bfloat16"


@pytest.mark.parametrize("shift", [1, -1])
def test_the_probe_refuses_even_faint_mixing_outside_attention(shift, tmp_path, monkeypatch):
    forward = modeling_olmo2.Olmo2MLP.forward
    folder = make_small(tmp_path, "olmo2")
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda mlp, x: forward(mlp, x + x.roll(shift, 1) / 1000)
    )
    with pytest.raises(LoadError, match="mixes tokens outside its attention"):
        loader(folder).load(1)


def test_the_probe_refuses_attention_that_differs_from_ours(tmp_path, monkeypatch):
    eager = modeling_olmo2.eager_attention_forward

    def seeing_ahead(module, q, k, v, mask, **options):
        return eager(module, q, k, v, None, **options)

    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", seeing_ahead)
    with pytest.raises(LoadError, match="other answers on paged attention"):
        loader(make_small(tmp_path, "olmo2")).load(1)


def test_a_class_that_makes_its_own_mask_is_refused(tmp_path):
    with pytest.raises(LoadError, match="DogeAttention makes its own mask"):
        loader(make_small(tmp_path, "doge")).load(1)


class LargestTensor(TorchDispatchMode):
    """Counts only new tensors, since a view of the cache is as large as the cache."""

    values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and not op._schema.is_mutable:
            self.values = max([self.values, *(each.numel() for each in tensors_in(result))])
        return result


@pytest.mark.parametrize("variant", ["gemma2", "gpt_oss"])
def test_memory_is_linear_in_the_context(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.ops.attention._MOST_SCORES", 1 << 16)  # So a short text is long.
    stepper = scattered_stepper(
        open_runner(
            make_small(tmp_path, **VARIANTS[variant] | EXPERT_WIDTHS.get(variant, {})),
            "transformers",
            1000,
            slots=2,
        )
    )

    def largest_tensor(slot, length):
        stepper.begin(slot, np.array(random_prompt(length, seed=slot), np.int32))
        with LargestTensor() as largest:
            stepper.step(stepper.chunk(slot, length))
        return largest.values

    assert 0 < largest_tensor(0, 1000) <= 4 * largest_tensor(1, 250)
