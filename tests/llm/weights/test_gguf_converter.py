"""Every family as llama.cpp's own converter writes it, against transformers on the original.

Set LLAMA_CPP to a folder with llama.cpp's source. The weights are ones that Q8_0 holds exactly.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm.weights.gguf.source import GgufSource
from llm.weights.quantized import Quantized
from tests.support.engine import random_prompt
from tests.support.families import LONG_ROPE, OTHER_WRAPPERS, VARIANTS
from tests.support.gguf_models import BLOCK_SHAPE, exact_in_q8_0
from tests.support.logits import our_logits, transformers_logits
from tests.support.models import edit_json, make_small

LLAMA_CPP = os.environ.get("LLAMA_CPP")
pytestmark = pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source")

ENDS = [1, 33, 140]
TOKENS = random_prompt(ENDS[-1])
FILES = {"bf16": ["--outtype", "bf16"], "q8_0": ["--outtype", "q8_0", "--fuse-qkv"]}
WIDTHS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "intermediate_size_mlp": 128,
    "moe_intermediate_size": 128,
    "shared_intermediate_size": 160,
    "shared_expert_intermediate_size": 160,
    "moe_shared_expert_intermediate_size": 160,
    "moe_latent_size": 32,
    "hidden_size_per_layer_input": 32,
    "q_lora_rank": 96,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}
LLAMA_4 = {"num_hidden_layers": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
# The converter drops or cannot take these options, so they get values like the published ones.
PUBLISHED = {
    "mistral": {"sliding_window": None},
    "qwen2": NO_WINDOW,
    "no_grouping": {"num_key_value_heads": 4},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3_next": {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False},
    "granite_4": {"num_experts_per_tok": 0},
    "granite_4_moe": {"position_embedding_type": "rope"},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": SIX_LAYERS | {"query_pre_attn_scalar": 16},
    "gemma3_wrapped": SIX_LAYERS,
    "gpt_oss": {"swiglu_limit": 7.0},
    "llama4_scout": LLAMA_4 | {"attn_scale": 0.1},
    "llama4_maverick": LLAMA_4 | {"attn_scale": 0.1, "num_local_experts": 128},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "nemotron_h": {"time_step_limit": (0.0, float("inf"))},
    "granite_4_mamba": {"head_dim": 16},
    "granite_4_no_rope": {"layer_types": ["mamba", "attention"]},
    "glm4_flash": {"first_k_dense_replace": 1},
    "longrope": {
        "rope_parameters": LONG_ROPE
        | {"short_factor": [1.0] * 7 + [1.5], "long_factor": [*LONG_ROPE["long_factor"], 9.0]}
    },
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 50},
}
MODELS = {name: each | PUBLISHED.get(name, {}) for name, each in VARIANTS.items()}
MODELS |= {
    "lfm2_vl": MODELS["lfm2"]
    | {"wrapper": OTHER_WRAPPERS["lfm2"], "architectures": ["Lfm2ForCausalLM"]},
    "olmo2": {"model_type": "olmo2"},
}


def make_original(folder, options):
    widths = {name: width for name, width in WIDTHS.items() if options.get(name)}
    make_small(folder, **BLOCK_SHAPE | options | widths | {"edit": exact_in_q8_0})
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":  # The converter knows the published names.
        kinds = ["mamba" if "linear" in kind else "attention" for kind in config["layer_types"]]
        edit_json(folder / "config.json", layer_types=kinds)
    if config["model_type"] == "qwen3_vl_moe":  # Its experts were published transposed.
        tensors = load_file(path := folder / "model.safetensors")
        experts = {name: each.mT for name, each in tensors.items() if ".experts." in name}
        save_file(tensors | {name: each.contiguous() for name, each in experts.items()}, path)
    if config["model_type"].startswith(("qwen3_5", "qwen3_next")):
        return ["--no-mtp"]
    return []


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """A folder for each of the models that were selected."""
    root, lines = tmp_path_factory.mktemp("converted"), []
    ours = (each for each in request.session.items if each.module is request.module)
    for name in sorted({each.callspec.params["name"] for each in ours}):
        more = make_original(root / name, MODELS[name])
        for kind, arguments in FILES.items():
            output = ["--outfile", str(root / f"{name}-{kind}.gguf")]
            lines.append(json.dumps([str(root / name), "--no-lazy", *output, *arguments, *more]))
    script = Path(__file__).parents[2] / "support" / "run_converter.py"
    command = [sys.executable, "-P", script, LLAMA_CPP]
    subprocess.run(command, input="\n".join(lines), text=True, check=True, timeout=1800)
    return root


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_the_originals_logits(converted, name):
    error = converted / name / "error.txt"
    assert not error.exists(), error.read_text()
    exact = transformers_logits(converted / name, torch.float32, TOKENS, ENDS)
    for kind in FILES:
        ours = our_logits(converted / f"{name}-{kind}.gguf", torch.float32, TOKENS, ENDS, threads=1)
        np.testing.assert_allclose(ours, exact, atol=2e-4, rtol=0, err_msg=kind)
    source = GgufSource(converted / f"{name}-q8_0.gguf")
    projections = [each for each in source.tensor_names() if each.endswith("_proj.weight")]
    assert projections
    assert all(isinstance(source.read(each), Quantized) for each in projections)
