"""GGUF files give their checkpoints' logits, and what cannot be honoured is refused by name."""

import math
import random
import re
from functools import cache

import numpy as np
import pytest
import torch

from llm.errors import LoadError
from llm.models.config import parse_config
from llm.models.registry import describe
from llm.weights.gguf.source import GgufSource
from llm.weights.quantized import Quantized
from llm.weights.reader import check_tensor_names
from tests.support.engine import random_prompt
from tests.support.families import EXPERTS, GRANITE_4, GROUPED, MLA, SHARED_EXPERT, yarn
from tests.support.gguf_models import BLOCK_SHAPE, convert, exact_in_q8_0, write_model
from tests.support.kernels import BUILDS
from tests.support.logits import our_logits, rms
from tests.support.models import make_small

ENDS = [1, 20, 40]
TOKENS = random_prompt(ENDS[-1])
MODELS = {
    "llama": {"model_type": "llama", "attention_bias": True},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 16,
    },
    "granitehybrid": {
        **GRANITE_4 | EXPERTS,
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "hidden_size": 64,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
    },
    "qwen35moe": {
        **SHARED_EXPERT,
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
        # With three value heads for a key head, their order is not its own inverse.
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "deepseek2": {
        **MLA | GROUPED,
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "rope_parameters": yarn(1e4, 8.0, 128, mscale=0.7, mscale_all_dim=0.7),
    },
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Gives a model's metadata and tensors in GGUF's form, and its checkpoint's logits."""

    @cache
    def make(name):
        options = BLOCK_SHAPE | MODELS[name] | {"edit": exact_in_q8_0}
        folder = make_small(tmp_path_factory.mktemp(name), **options)
        return *convert(folder), logits(folder)

    return make


@pytest.fixture
def changed(originals, tmp_path):
    """Writes a model with other keys and tensors. None removes one."""

    def write(name, keys=(), tensors=(), tensor_type="F32"):
        old_keys, old_tensors, _ = originals(name)
        keys, tensors = (
            {key: value for key, value in each.items() if value is not None}
            for each in (old_keys | dict(keys), old_tensors | dict(tensors))
        )
        return write_model(tmp_path / "model.gguf", keys, tensors, tensor_type)

    return write


def logits(path, build=torch.float32):
    return our_logits(path, build, TOKENS, ENDS, threads=1)


def assert_same(path, exact):
    np.testing.assert_allclose(logits(path), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_file_gives_its_checkpoints_logits(originals, changed, name):
    path, (*_, exact) = changed(name, tensor_type="Q8_0"), originals(name)
    assert_same(path, exact)
    # The median, since rounding now and then sends a token to another expert.
    assert np.median([rms(row) for row in logits(path, BUILDS[0]) - exact]) < 0.1 * exact.std()
    source = GgufSource(path)
    matrices = [each for each in source.tensor_names() if re.search(r"(proj|w\d)\.weight", each)]
    assert {type(source.read(each)) for each in matrices} == {Quantized}


def test_matrices_that_the_converter_fused_are_taken_apart(originals, changed):
    _, tensors, exact = originals("qwen35moe")
    fused = {}
    for whole, parts, dim in [
        ("0.attn_qkv_gate", ["0.attn_qkv", "0.attn_gate"], 0),
        ("0.ssm_beta_alpha", ["0.ssm_beta", "0.ssm_alpha"], 0),
        ("0.ffn_gate_up_exps", ["0.ffn_gate_exps", "0.ffn_up_exps"], 1),
        ("1.attn_qkv", ["1.attn_q", "1.attn_k", "1.attn_v"], 0),
    ]:
        names = [f"blk.{part}.weight" for part in parts]
        fused[f"blk.{whole}.weight"] = torch.cat([tensors[name] for name in names], dim)
        fused |= dict.fromkeys(names)
    assert_same(changed("qwen35moe", tensors=fused, tensor_type="Q8_0"), exact)


def test_latent_attention_loads_in_its_older_form(originals, changed):
    keys, tensors, exact = originals("deepseek2")
    older_keys, older_tensors = {}, {}
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        older_keys |= {key: keys[f"{key}_mla"], f"{key}_mla": None}
    for block in ("blk.0", "blk.1"):
        names = [f"{block}.attn_k_b.weight", f"{block}.attn_v_b.weight"]
        whole = torch.cat([tensors[names[0]].mT, tensors[names[1]]], dim=1).flatten(0, 1)
        older_tensors |= dict.fromkeys(names) | {f"{block}.attn_kv_b.weight": whole}
    assert_same(changed("deepseek2", older_keys, older_tensors), exact)


def test_multi_token_prediction_layers_are_left_unread(originals, changed):
    keys = {
        "deepseek2.block_count": 3,
        "deepseek2.nextn_predict_layers": 1,
        "deepseek2.feed_forward_length": [96, 96, 32],
    }
    path = changed("deepseek2", keys, {"blk.2.nextn.enorm.weight": torch.ones(64)})
    assert_same(path, originals("deepseek2")[2])


def test_towers_in_the_same_file_are_left_unread(originals, changed):
    keys = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 1}
    towers = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight"), torch.ones(8))
    assert_same(changed("gemma3", keys, towers), originals("gemma3")[2])


def test_an_embedder_does_not_pass_for_a_model_that_generates(originals, changed):
    assert_same(changed("llama", {"llama.pooling_type": 0}), originals("llama")[2])
    with pytest.raises(LoadError, match="pooling_type = 3 marks an embedder"):
        GgufSource(changed("llama", {"llama.pooling_type": 3}))


def test_keys_that_older_files_lack_have_defaults(originals, changed):
    keys = ("rope.freq_base", "rope.dimension_count", "attention.key_length")
    assert_same(changed("llama", {f"llama.{key}": None for key in keys}), originals("llama")[2])


def test_rope_freqs_divides_the_frequencies(originals, changed):
    """These divisors turn a base of 100 into the original's 10,000."""
    divisors = 100 ** (torch.arange(8) / 8)
    path = changed("llama", {"llama.rope.freq_base": 100.0}, {"rope_freqs.weight": divisors})
    assert_same(path, originals("llama")[2])


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, "the architecture 'rwkv7' is not supported"),
        ({"general.architecture": "a\n" * 999}, {}, r"the architecture 'a\\na.{60,80} is not"),
        ({"general.architecture": [1]}, {}, r"the architecture \[1\]"),
        ({"general.architecture": None}, {}, "lacks general.architecture"),
        ({"general.architecture": "clip"}, {}, r"multimodal projector \(mmproj\)"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv = 8.0 is not supp"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version = 1 is not supported"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal = False is not supp"),
        ({"llama.rope.scaling.type": "other"}, {}, "type = 'other' is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope_factors_short.weight does not hold"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count = 8 is not supported"),
        ({"llama.embedding_length": None}, {}, "lacks llama.embedding_length"),
        ({"llama.embedding_length": "64"}, {}, "embedding_length = '64' is not valid"),
        ({"llama.attention.key_length": 1 << 16}, {}, "key_length = 65536 is not valid"),
        ({"llama.attention.head_count": [4, 2]}, {}, "differs between layers"),
        ({"llama.attention.head_count": [4]}, {}, "one value for each of 2 layers"),
        ({"llama.block_count": 1000}, {}, "no tensors for layer 2"),
        ({"llama.rope.freq_base": math.nan}, {}, "freq_base = nan is not valid"),
        ({}, {"blk.0.attn_q.scale": torch.ones(1)}, "the tensor blk.0.attn_q.scale is not supp"),
        ({}, {"blk.0.post_attention_norm.weight": torch.ones(64)}, "hold the same weights"),
        ({}, {"token_embd.weight": None}, "lacks the matrix token_embd.weight"),
        ({}, {"rope_freqs.weight": torch.zeros(8)}, "does not hold 8 positive numbers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changed, keys, tensors, cause):
    with pytest.raises(LoadError, match=f"^cannot load model.gguf: .*{cause}.*$"):
        GgufSource(changed("llama", keys, tensors))


@pytest.mark.parametrize("name", MODELS)
def test_a_wrong_value_or_shape_is_refused_in_one_line_or_loads(originals, changed, name):
    keys, tensors, _ = originals(name)
    values = [None, 0, 1, 3, -1, 1 << 17, 1 << 40, 0.5, math.inf, True, "x", [0, 0], [1.5], ["x"]]
    shapes = [(1,), (3,), (64,), (3, 5), (5, 1), (5, 3, 2), (2, 2, 2, 2)]
    choose, refusals = random.Random(0).choice, []
    ours = [key for key in keys if not key.startswith(("tokenizer.", "general."))]
    no_tokenizer = {key: None for key in keys if key.startswith("tokenizer.")}
    for _ in range(12):
        for key_edits, tensor_edits in (
            ({choose(ours): choose(values)}, {}),
            ({}, {choose(list(tensors)): torch.ones(choose(shapes))}),
        ):
            try:
                source = GgufSource(changed(name, no_tokenizer | key_edits, tensor_edits))
                weights = describe(parse_config(source.config())).weights
                check_tensor_names(weights, source.tensor_names())
                for each in source.tensor_names():
                    source.read(each)
            except LoadError as error:
                refusals.append(str(error))
    assert refusals
    assert not [each for each in refusals if "\n" in each]
